//! Handing a request to one node, and to the next when that one fails or is slow.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU32, AtomicUsize, Ordering},
    },
    time::Duration,
};

use dunlin_gossip::{Call, Contact, Liveness, first_success, first_success_until, seam::Lane};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep, timeout_at};

use super::Files;
use crate::{Epoch, Error, FilePath, Result, Ring, ring::RegisterArc};

/// A node that has not answered yet is asked so often whether it is still able to, and has so long
/// to say. The two, and what the next node then waits for it, are what a frozen node costs a write.
const CHECK_EVERY: Duration = Duration::from_millis(150);
const CHECK_TIMEOUT: Duration = Duration::from_millis(250);
/// How long even an able node may take before the next is asked as well. Sooner would only have
/// two busy nodes outbid each other.
const PATIENCE: Duration = Duration::from_millis(1500);
const CALL_TIMEOUT: Duration = Duration::from_secs(15);
const MAX_LATENCY: Duration = Duration::from_secs(1);

/// How long this peer's requests have lately taken. When all are slow, a slow node is no sign of a
/// fault, and asking a second would only make the swarm slower still.
#[derive(Clone, Default)]
pub(super) struct Latency(Arc<parking_lot::Mutex<Duration>>);

impl Latency {
    /// No single request lifts it past [`CHECK_TIMEOUT`].
    fn note(&self, taken: Duration) {
        let mut usual = self.0.lock();
        *usual = (*usual * 3 + taken.min(MAX_LATENCY)) / 4;
    }

    fn usual(&self) -> Duration {
        *self.0.lock()
    }
}

/// Answered by [`Files::is_able`].
#[derive(Serialize, Deserialize)]
struct IsAble(String);

impl Call for IsAble {
    const METHOD: &'static str = "file.able";
    type Reply = bool;

    fn lane(&self) -> Lane {
        Lane::Probe
    }
}

pub(super) fn serve(files: &Files) {
    files.rpc.router.on(files, async |files: Files, IsAble(key)| files.is_able(&key));
}

/// An answer, with the ring if the caller's is out of date. That is how clients follow the swarm.
#[derive(Serialize, Deserialize)]
pub struct Routed<T> {
    answer: Result<T>,
    newer_ring: Option<Arc<Ring>>,
}

/// Which of a path's homes a request goes to first.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum First {
    /// The same for everyone, so that writers share its rounds and do not outbid each other.
    InRank,
    /// This node if it is one, which spares a hop.
    Nearest,
}

/// What has become of the sends of one request.
#[derive(Default)]
struct Sends {
    /// Those that may have had an effect, or may yet.
    in_doubt: AtomicUsize,
    /// Those whose nodes were able, and took too long.
    outwaited: AtomicU32,
    silent: parking_lot::Mutex<Vec<(Contact, String)>>,
    /// The last cause that a node gave, which says more than any silence.
    told: parking_lot::Mutex<Option<Error>>,
}

impl Files {
    pub fn routed<T>(&self, callers_epoch: Epoch, answer: Result<T>) -> Routed<T> {
        Routed { answer, newer_ring: self.view.newer_than(callers_epoch) }
    }

    /// Whether a majority of the key's homes seem to be up from here.
    pub fn is_able(&self, key: &str) -> bool {
        let homes = self.view.ring().homes(RegisterArc::of(key.as_bytes()));
        homes.is_met(|home| self.rpc.peers.liveness(home) == Liveness::Up)
    }

    /// Those of the key's homes that say that they [are able](Files::is_able).
    pub async fn able_homes(&self, key: &str) -> Vec<Contact> {
        let (homes, check) = (self.view.ring().home_contacts(key.as_bytes()), &IsAble(key.into()));
        let ask = |home: Contact| async move {
            (self.rpc.call(&home, check, CHECK_TIMEOUT).await == Ok(true)).then_some(home)
        };
        futures::future::join_all(homes.into_iter().map(ask)).await.into_iter().flatten().collect()
    }

    /// Sends a request that changes nothing.
    pub async fn ask<T, C: Call<Reply = Routed<T>>>(
        &self,
        key: &str,
        call: impl Fn(Epoch) -> C,
    ) -> Result<T> {
        self.route(key, First::InRank, call).await.map_err(|error| match error {
            Error::Unknown(cause) => Error::Unavailable(cause),
            error => error,
        })
    }

    /// Sends a request that any node can answer by itself.
    pub(super) async fn ask_anyone<T, C: Call<Reply = Routed<T>>>(
        &self,
        key: &str,
        call: impl Fn(Epoch) -> C,
    ) -> Result<T> {
        let (ring, sends) = (self.view.ring(), Sends::default());
        let (nodes, call) =
            (self.rpc.peers.live_first(ring.rank_for(key.as_bytes())), call(ring.epoch));
        let send = |node: Contact| {
            self.rpc.peers.doubting_after(
                CHECK_EVERY + CHECK_TIMEOUT,
                node.id,
                self.send(node, &call, &sends),
            )
        };
        let answer = first_success(nodes, CHECK_EVERY, send);
        let answer = timeout_at(self.deadline(), answer).await.ok().and_then(Result::ok);
        answer.ok_or_else(|| Error::too_few("no node answers".into(), &sends.silent.lock()))
    }

    /// Sends a request of a layer above to the node that would batch the path's writes. Beside the
    /// answer it tells whether another send of it may have had an effect, or may yet.
    pub async fn delegate<T, C: Call<Reply = Routed<T>>>(
        &self,
        path: &FilePath,
        call: impl Fn(Epoch) -> C,
    ) -> Result<(T, bool)> {
        let sends = Sends::default();
        let answer = self.route_with(&sends, path.as_str(), First::InRank, call).await?;
        Ok((answer, sends.in_doubt.into_inner() > 1))
    }

    /// The node that requests about `path` go to first.
    pub fn first_home(&self, path: &FilePath) -> Option<Contact> {
        let homes = self.view.ring().home_contacts(&path.name());
        self.rpc.peers.live_first(homes).into_iter().next()
    }

    pub fn is_first_home(&self, path: &FilePath) -> bool {
        self.first_home(path).is_some_and(|home| self.rpc.is_me(home.id))
    }

    /// Sends a request to the homes of `key` until one answers it or the timeout passes. Fails
    /// with `Unknown` unless every send is known to have had no effect.
    pub(super) async fn route<T, C: Call<Reply = Routed<T>>>(
        &self,
        key: &str,
        first: First,
        call: impl Fn(Epoch) -> C,
    ) -> Result<T> {
        self.route_with(&Sends::default(), key, first, call).await
    }

    async fn route_with<T, C: Call<Reply = Routed<T>>>(
        &self,
        sends: &Sends,
        key: &str,
        first: First,
        call: impl Fn(Epoch) -> C,
    ) -> Result<T> {
        let (deadline, mut homes) = (self.deadline(), Vec::new());
        for attempt in 0.. {
            let ring = self.view.ring();
            homes = ring.home_contacts(key.as_bytes());
            homes.sort_by_key(|home| first == First::Nearest && !self.rpc.is_me(home.id));
            let call = call(ring.epoch);
            let send = |node: Contact| {
                (self.send(node.clone(), &call, sends), self.bear_with(node, key, sends))
            };
            match timeout_at(
                deadline,
                first_success_until(self.rpc.peers.live_first(homes.clone()), send),
            )
            .await
            {
                Ok(Ok(answer)) => return Ok(answer),
                Ok(Err(_)) if matches!(*sends.told.lock(), Some(Error::Damaged(_))) => break,
                Ok(Err(_)) if self.is_impatient && attempt > 0 => break,
                Ok(Err(_)) => {
                    let view = self.view.clone();
                    self.rpc.env.spawn(async move { view.ask_for_news().await });
                    self.rpc.env.back_off(attempt).await;
                }
                Err(_) => break,
            }
            // A send that begins at the deadline could only turn "nothing changed" into "unknown".
            if Instant::now() + (self.timeout / 10).min(PATIENCE / 2) >= deadline {
                break;
            }
        }
        let cause = sends.told.lock().take().unwrap_or_else(|| {
            let mut silent = sends.silent.lock();
            homes.retain(|home| silent.iter().all(|(node, _)| node != home));
            silent.extend(homes.into_iter().map(|home| (home, "no answer in time".into())));
            Error::too_few("no majority of its home nodes answered".into(), &silent)
        });
        let is_in_doubt = sends.in_doubt.load(Ordering::Relaxed) > 0;
        Err(if is_in_doubt { Error::Unknown(cause.to_string()) } else { cause })
    }

    /// Returns when `node` had better not be the only one that works on a request about `key`.
    async fn bear_with(&self, node: Contact, key: &str, sends: &Sends) {
        let (began, check) = (Instant::now(), IsAble(key.into()));
        loop {
            sleep(CHECK_EVERY).await;
            let usual = self.latency.usual();
            // If a second able node is slow too, the two are more likely rivals than at fault.
            let patience =
                PATIENCE.max(usual * 6) * (1 + 2 * sends.outwaited.load(Ordering::Relaxed));
            let is_slow = began.elapsed() > patience;
            sends.outwaited.fetch_add(is_slow.into(), Ordering::Relaxed);
            if is_slow || self.rpc.call(&node, &check, CHECK_TIMEOUT.max(usual)).await != Ok(true) {
                // The next request should not wait for this node again.
                return self.rpc.peers.missed(node.id, Instant::now());
            }
        }
    }

    async fn send<T, C: Call<Reply = Routed<T>>>(
        &self,
        node: Contact,
        call: &C,
        sends: &Sends,
    ) -> Result<T, ()> {
        sends.in_doubt.fetch_add(1, Ordering::Relaxed);
        let (began, reply) = (Instant::now(), self.rpc.call(&node, call, CALL_TIMEOUT).await);
        let had_no_effect = match reply {
            Ok(Routed { answer, newer_ring }) => {
                if let Some(ring) = newer_ring {
                    self.view.adopt(ring).await.ok();
                }
                let error = match answer {
                    Ok(answer) => {
                        self.latency.note(began.elapsed());
                        return Ok(answer);
                    }
                    Err(error) => error,
                };
                let had_no_effect = !matches!(error, Error::Unknown(_));
                *sends.told.lock() = Some(error);
                had_no_effect
            }
            Err(error) => {
                let mut silent = sends.silent.lock();
                silent.retain(|(other, _)| *other != node);
                silent.push((node.clone(), error.to_string()));
                !error.may_have_run()
            }
        };
        sends.in_doubt.fetch_sub(had_no_effect.into(), Ordering::Relaxed);
        Err(())
    }
}

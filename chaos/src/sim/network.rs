//! A network that delays, loses, repeats and reorders calls, and can be cut in any direction.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
    time::Duration,
};

use async_trait::async_trait;
use dunlin_gossip::{
    Address, CallError, Router,
    seam::{Lane, Network, Packet},
};
use parking_lot::Mutex;
use tokio::{
    sync::oneshot,
    time::{Instant, sleep, timeout_at},
};

use crate::dice::Dice;

const TRACED_BULK_BYTES: usize = 64;
/// BLAKE3 is several times as fast on a long input as on many short ones.
const TRACED_AT_ONCE: usize = 64 << 10;

/// What befalls each message. A chance is from 0 to 1, and the default is a sound network.
#[derive(Debug, Clone, Copy, Default)]
pub struct Weather {
    /// The chance that it is lost.
    pub loss: f64,
    /// The chance that a request is sent twice.
    pub repeats: f64,
    /// The chance of a delay of up to several seconds.
    pub stalls: f64,
    /// The most that it takes beyond the usual millisecond.
    pub jitter_ms: usize,
}

/// Requests and replies that have arrived.
#[derive(Debug, Clone, Copy, Default)]
#[non_exhaustive]
pub struct Traffic {
    pub messages: u64,
    /// Without the transport's own framing.
    pub bytes: u64,
}

/// When a trap springs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Moment {
    /// The request has arrived, and is being worked on.
    Arrival,
    /// The request has been carried out. Its reply is never sent.
    Reply,
}

fn is_call_of(request: &Packet, method: &str) -> bool {
    memchr::memmem::find(&request.frame, method.as_bytes()).is_some()
}

struct Trap {
    method: &'static str,
    moment: Moment,
    sprung: oneshot::Sender<Address>,
}

#[derive(Default)]
struct State {
    weather: Weather,
    listeners: BTreeMap<Address, Router>,
    /// For each sender, those that do not hear it.
    cuts: BTreeMap<Address, BTreeSet<Address>>,
    traps: Vec<Trap>,
    trace: blake3::Hasher,
    untraced: Vec<u8>,
    traffic: Traffic,
}

impl State {
    fn trace(&mut self) -> &blake3::Hasher {
        self.trace.update(&self.untraced);
        self.untraced.clear();
        &self.trace
    }
}

#[derive(Clone)]
pub struct SimNetwork {
    dice: Dice,
    began: Instant,
    state: Arc<Mutex<State>>,
}

impl SimNetwork {
    pub fn new(dice: Dice) -> Self {
        Self { dice, began: Instant::now(), state: Arc::default() }
    }

    pub fn plug_in(&self, address: Address, router: Router) -> Arc<Endpoint> {
        self.state.lock().listeners.insert(address.clone(), router);
        Arc::new(Endpoint {
            network: self.clone(),
            address,
            is_unplugged: false.into(),
            repeats: 0.into(),
        })
    }

    pub fn set_weather(&self, weather: Weather) {
        self.state.lock().weather = weather;
    }

    pub fn cut(&self, from: &Address, to: &Address) {
        self.state.lock().cuts.entry(from.clone()).or_default().insert(to.clone());
    }

    pub fn heal(&self) {
        self.state.lock().cuts.clear();
    }

    pub fn trap(&self, method: &'static str, moment: Moment) -> oneshot::Receiver<Address> {
        let (sprung, caught) = oneshot::channel();
        self.state.lock().traps.push(Trap { method, moment, sprung });
        caught
    }

    /// A hash of every message so far, with its time and its ends.
    pub fn trace(&self) -> blake3::Hash {
        self.state.lock().trace().finalize()
    }

    pub fn traffic(&self) -> Traffic {
        self.state.lock().traffic
    }

    fn spring(&self, request: &Packet, moment: Moment, at: &Address) -> bool {
        let traps = &mut self.state.lock().traps;
        let matches = |trap: &Trap| trap.moment == moment && is_call_of(request, trap.method);
        let sprung = traps.iter().position(matches).map(|position| traps.remove(position));
        sprung.is_some_and(|trap| trap.sprung.send(at.clone()).is_ok())
    }

    /// Carries a packet one way. A loss is sometimes noticed, as a broken connection is.
    async fn carry(
        &self,
        from: &Address,
        to: &Address,
        packet: &Packet,
    ) -> Result<(), Option<CallError>> {
        let weather = self.state.lock().weather;
        let stall = if self.dice.chance(weather.stalls) {
            self.dice.millis(100..8000)
        } else {
            Duration::ZERO
        };
        sleep(stall + self.dice.millis(1..2 + weather.jitter_ms)).await;

        let mut state = self.state.lock();
        if state.cuts.get(from).is_some_and(|cut_off| cut_off.contains(to)) {
            return Err(None);
        } else if self.dice.chance(weather.loss) {
            return Err(self
                .dice
                .chance(0.7)
                .then(|| CallError::Unanswered("the connection broke".into())));
        }
        let time = self.began.elapsed().as_millis().to_le_bytes();
        // Bulk begins with a hash of the rest, or follows from the frames.
        let bulk = &packet.bulk[..packet.bulk.len().min(TRACED_BULK_BYTES)];
        for part in [&time, from.as_str().as_bytes(), to.as_str().as_bytes(), &packet.frame, bulk] {
            state.untraced.extend_from_slice(part);
        }
        if state.untraced.len() >= TRACED_AT_ONCE {
            state.trace();
        }
        state.traffic.messages += 1;
        state.traffic.bytes += (packet.frame.len() + packet.bulk.len()) as u64;
        Ok(())
    }

    /// The error is `None` if the caller hears nothing at all.
    async fn exchange(
        self,
        from: Address,
        to: Address,
        request: Packet,
    ) -> Result<Packet, Option<CallError>> {
        self.carry(&from, &to, &request).await?;
        let router = self.state.lock().listeners.get(&to).cloned();
        let router = router.ok_or(CallError::Unreachable("connection refused".into()))?;
        self.spring(&request, Moment::Arrival, &to);
        let reply = router.dispatch(request.clone()).await;
        let reply = reply.ok_or(CallError::Unanswered("the connection broke".into()))?;
        if self.spring(&request, Moment::Reply, &to) {
            return Err(None);
        }
        self.carry(&to, &from, &reply).await.map(|()| reply)
    }
}

/// One process's connection to the network.
pub struct Endpoint {
    network: SimNetwork,
    address: Address,
    is_unplugged: AtomicBool,
    repeats: AtomicU64,
}

impl Endpoint {
    /// What it has already sent may still arrive.
    pub fn unplug(&self) {
        self.is_unplugged.store(true, Ordering::Relaxed);
        self.network.state.lock().listeners.remove(&self.address);
    }

    /// How many of its writes the network has repeated behind its back.
    pub fn repeats(&self) -> u64 {
        self.repeats.load(Ordering::Relaxed)
    }
}

#[async_trait]
impl Network for Endpoint {
    async fn call(
        &self,
        to: &Address,
        _: Lane,
        request: Packet,
        deadline: Instant,
    ) -> Result<Packet, CallError> {
        if self.is_unplugged.load(Ordering::Relaxed) {
            return std::future::pending().await;
        }
        // The world's own tasks, so that a message outlives its sender.
        let send = || {
            tokio::spawn(self.network.clone().exchange(
                self.address.clone(),
                to.clone(),
                request.clone(),
            ))
        };
        let repeats = self.network.state.lock().weather.repeats;
        if self.network.dice.chance(repeats) {
            self.repeats.fetch_add(is_call_of(&request, "file.submit").into(), Ordering::Relaxed);
            send();
        }
        match timeout_at(deadline, send()).await {
            Ok(Ok(Ok(reply))) => Ok(reply),
            Ok(Ok(Err(Some(error)))) => Err(error),
            _ => {
                tokio::time::sleep_until(deadline).await;
                Err(CallError::timed_out())
            }
        }
    }
}

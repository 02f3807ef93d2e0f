//! Clients that make up calls, and write down what they are told.

use std::{
    cell::{Cell, RefCell},
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use dunlin_placement::{
    Appended, Condition, Error, FilePath, Name, Result, Standing, Version, Written,
};
use tokio::time::Instant;

use crate::{
    Guarantee, Peer, Swarm, Violation,
    history::{Answer, Content, Event, History, Request},
};

/// Enough of a payload to find it on a disk by.
const TAG_BYTES: usize = 16;
/// The checker tries every order of these, so after that many the contended paths are new ones.
const UNKNOWNS_PER_PATH: usize = 3;
/// A write that took longer may have been replaced, and collected, before it was acknowledged.
const PROMPT: Duration = Duration::from_secs(4);
/// A file that is only ever appended to.
pub const LOG: &str = "/log";

pub struct Workload<'a> {
    swarm: &'a Swarm,
    /// The copies that G1 promises in this swarm however many nodes are down.
    fewest_copies: Cell<usize>,
    pub history: History,
    pub violations: RefCell<Vec<Violation>>,
    /// Every path that a write was ever sent to.
    paths: RefCell<BTreeSet<FilePath>>,
    last_version: Cell<Version>,
    /// The appends to [`LOG`] whose outcome is unknown: each one's place in the history, its tag,
    /// and whether it was deferred and so must land.
    unanswered: RefCell<Vec<(usize, Vec<u8>, bool)>>,
    stale_reads: RefCell<Vec<Content>>,
    /// Writes to contended paths whose outcome is unknown.
    unknowns: Cell<usize>,
    /// It may lose its copy of a write before that is acknowledged.
    bad_disk: Option<usize>,
}

fn path(text: &str) -> FilePath {
    text.parse().expect("the workload's paths are short")
}

impl<'a> Workload<'a> {
    pub fn new(swarm: &'a Swarm, bad_disk: Option<usize>) -> Self {
        Self {
            swarm,
            fewest_copies: Cell::new(if swarm.size() >= 5 { 3 } else { swarm.size().min(2) }),
            history: History::default(),
            violations: RefCell::default(),
            paths: RefCell::default(),
            last_version: Cell::default(),
            unanswered: RefCell::default(),
            stale_reads: RefCell::default(),
            unknowns: Cell::default(),
            bad_disk,
        }
    }

    pub fn violate(&self, guarantee: Guarantee, detail: String) {
        self.violations.borrow_mut().push(Violation::new(guarantee, detail));
    }

    /// Makes one call: on a hot log, on a contended path, or on a path of its own.
    pub async fn step(&self, peer: &Peer) {
        let dice = &self.swarm.dice;
        let (log, contended) = (
            path(LOG),
            path(&format!(
                "{}{}",
                dice.pick(&["/a", "/b/c"]),
                self.unknowns.get() / UNKNOWNS_PER_PATH
            )),
        );
        let name = || dice.chance(0.2).then(|| format!("id{}", dice.within(0..12)));
        let conditions =
            [Condition::Always, Condition::IfAbsent, Condition::IfVersion(self.last_version.get())];
        let bytes = dice.bytes(match dice.within(0..40) {
            0 => dice.within(60_000..140_000),
            1..4 => dice.within(2_000..10_000),
            _ => dice.within(TAG_BYTES..200),
        });
        let content = Content::of(&bytes);
        let (path, request) = match dice.within(0..100) {
            0..6 => return self.append_or_defer(peer, bytes).await,
            6..8 => return self.read_stale(peer).await,
            8..35 => (log, Request::Append(content, name())),
            35..43 => (contended, Request::Append(content, name())),
            43..61 => (contended, Request::Put(content, dice.pick(&conditions))),
            61..66 => (contended, Request::Remove),
            66..68 => (contended, Request::Seal),
            68..76 => (
                path(&format!("/own/{}", self.history.tick())),
                Request::Put(content, Condition::Always),
            ),
            76..80 => return drop(self.read(peer, &log).await),
            80..94 => return drop(self.read(peer, &contended).await),
            _ => return drop(self.list(peer).await),
        };
        self.write(peer, &path, request, &bytes).await.ok();
    }

    pub async fn write(
        &self,
        peer: &Peer,
        path: &FilePath,
        request: Request,
        bytes: &[u8],
    ) -> Result<Written> {
        self.paths.borrow_mut().insert(path.clone());
        let started = Instant::now();
        let (began, repeats) = (self.history.tick(), peer.endpoint.repeats());
        let call = {
            let (peer, path, request, bytes) =
                (peer.clone(), path.clone(), request.clone(), bytes.to_vec());
            async move {
                let files = peer.files();
                match request {
                    Request::Put(_, condition) => {
                        files.put(&path, peer.upload(&path, &bytes).await?, condition).await
                    }
                    Request::Append(_, id) => {
                        files
                            .append(
                                &path,
                                peer.upload(&path, &bytes).await?,
                                id.map(|id| Name::new(&id, 0)),
                            )
                            .await
                    }
                    Request::Seal => files.seal(&path).await,
                    Request::Remove => files.remove(&path).await,
                    Request::Look => Err(Error::Invalid("a look is no write".into())),
                }
            }
        };
        let outcome = inside(peer, call).await;
        let answer = match &outcome {
            Ok(written @ Written { generation, version, offset, length, .. }) => {
                if matches!(request, Request::Put(..) | Request::Append(_, None))
                    && started.elapsed() < PROMPT
                {
                    self.check_copies(path, written, bytes);
                }
                Answer::Written {
                    generation: *generation,
                    version: *version,
                    offset: *offset,
                    length: *length,
                }
            }
            Err(Error::NotFound) => Answer::NotFound,
            Err(Error::Exists) => Answer::Exists,
            Err(Error::Sealed) => Answer::Sealed,
            Err(Error::WrongVersion { found, .. }) => Answer::WrongVersion(*found),
            Err(Error::Unknown(_)) => Answer::Unknown,
            // "Nothing was changed" rests on TCP delivering a send once. This network may not.
            Err(_) if peer.endpoint.repeats() != repeats => Answer::Unknown,
            Err(_) => return outcome,
        };
        if answer == Answer::Unknown && path.as_str() == LOG {
            let place = self.history.events.borrow().len();
            self.unanswered.borrow_mut().push((place, bytes[..TAG_BYTES].to_vec(), false));
        } else if answer == Answer::Unknown {
            self.unknowns.set(self.unknowns.get() + 1);
        }
        self.history.record(path, began, request, answer);
        outcome
    }

    async fn append_or_defer(&self, peer: &Peer, bytes: Vec<u8>) {
        self.paths.borrow_mut().insert(path(LOG));
        let (began, request, tag) = (
            self.history.tick(),
            Request::Append(Content::of(&bytes), None),
            bytes[..TAG_BYTES].to_vec(),
        );
        let caller = peer.clone();
        let answer =
            match inside(peer, async move { caller.append_or_defer(LOG, &bytes).await }).await {
                Ok(Appended::Landed(Written { generation, version, offset, length, .. })) => {
                    Answer::Written { generation, version, offset, length }
                }
                other => {
                    let safe_from = 1 + u8::from(self.bad_disk.is_some());
                    let must_land =
                        matches!(other, Ok(Appended::Deferred { copies }) if copies >= safe_from);
                    self.unanswered.borrow_mut().push((
                        self.history.events.borrow().len(),
                        tag,
                        must_land,
                    ));
                    Answer::Unknown
                }
            };
        self.history.record(&path(LOG), began, request, answer);
    }

    async fn read_stale(&self, peer: &Peer) {
        let caller = peer.clone();
        let read = inside(peer, async move { caller.read_stale(LOG).await }).await;
        self.stale_reads.borrow_mut().extend(read.map(|bytes| Content::of(&bytes)));
    }

    /// G6, by the log's last contents.
    pub fn check_availability(&self, log: &[u8]) {
        for read in self.stale_reads.borrow().iter() {
            if log.get(..read.length as usize).map(Content::of) != Some(*read) {
                self.violate(
                    Guarantee::G6,
                    format!("a stale read of {} bytes is no front of {LOG}", read.length),
                );
            }
        }
        for (_, tag, must_land) in self.unanswered.borrow().iter() {
            if *must_land && memchr::memmem::find(log, tag).is_none() {
                self.violate(Guarantee::G6, format!("a deferred append never joined {LOG}"));
            }
        }
    }

    /// Settles from the log's last contents what became of the appends that got no answer, which
    /// spares the checker a search through all their orders.
    pub fn into_events(self, log: Option<&[u8]>) -> Vec<Event> {
        let mut events = self.history.events.take();
        for (place, tag, _) in self.unanswered.take().into_iter().rev() {
            match log.map(|log| memchr::memmem::find(log, &tag)) {
                Some(Some(offset)) => events[place].answer = Answer::LandedAt(offset as u64),
                Some(None) => drop(events.remove(place)),
                // Progress has failed already. The other paths can still be judged.
                None => {
                    return events.into_iter().filter(|event| event.path.as_str() != LOG).collect();
                }
            }
        }
        events
    }

    /// An eviction alone never does that, but a drain that was asked for at the same time can.
    fn has_been_shrunk_to_four(&self) -> bool {
        (0..self.swarm.size()).filter_map(|node| self.swarm.peer(node)).any(|peer| {
            let ring = peer.store.ring();
            let count = |standing| ring.members.iter().filter(|m| m.standing == standing).count();
            count(Standing::Leaving) > 0 && count(Standing::Full) < 5
        })
    }

    /// Looks at the disks themselves, at the moment of the acknowledgement.
    fn check_copies(&self, path: &FilePath, written: &Written, bytes: &[u8]) {
        let holders = self.swarm.durable_holders(&bytes[..TAG_BYTES]).into_iter();
        let holders: BTreeSet<_> = holders.chain(self.bad_disk).collect();
        if self.has_been_shrunk_to_four() {
            self.fewest_copies.update(|copies| copies.min(2));
        }
        if holders.len() < self.fewest_copies.get().max(written.copies.into()) {
            self.violate(
                Guarantee::G1,
                format!("{written:?} to {path} is fsynced only on nodes {holders:?}"),
            );
        }
    }

    pub async fn read(&self, peer: &Peer, path: &FilePath) -> Result<()> {
        let began = self.history.tick();
        let ends = [0, 1].map(|_| self.swarm.dice.seed());
        let call = {
            let (peer, path) = (peer.clone(), path.clone());
            async move {
                let Some(snapshot) = peer.files().snapshot(&path).await? else { return Ok(None) };
                let [a, b] = ends.map(|end| end % (snapshot.summary.size + 1));
                let range = a.min(b)..a.max(b);
                let reads = futures::join!(
                    peer.read_range(&snapshot, 0..u64::MAX),
                    peer.read_range(&snapshot, range.clone())
                );
                Ok(Some((snapshot.summary, range, reads)))
            }
        };
        let Some((summary, range, (whole, part))) = inside(peer, call).await? else {
            self.history.record(path, began, Request::Look, Answer::NotFound);
            return Ok(());
        };
        self.last_version.set(summary.version);
        let content = whole.as_deref().ok().map(Content::of);
        self.history.record(path, began, Request::Look, Answer::found(&summary, content));
        if whole?.get(range.start as usize..range.end as usize) != Some(&part?) {
            self.violate(
                Guarantee::G4,
                format!("bytes {range:?} of {path} differ from the same bytes read whole"),
            );
        }
        Ok(())
    }

    /// A listing is a look at every path, those that it leaves out included.
    pub async fn list(&self, peer: &Peer) -> Result<()> {
        let (began, lister) = (self.history.tick(), peer.clone());
        let listed = inside(peer, async move { lister.list("/").await }).await?;
        if !listed.is_sorted_by(|a, b| a.0 < b.0) {
            self.violate(Guarantee::G2, "a listing is out of order, or shows a path twice".into());
        }
        let listed: BTreeMap<_, _> = listed.into_iter().collect();
        for path in self.paths().iter().chain(listed.keys()).collect::<BTreeSet<_>>() {
            let answer =
                listed.get(path).map_or(Answer::NotFound, |summary| Answer::found(summary, None));
            self.history.record(path, began, Request::Look, answer);
        }
        Ok(())
    }

    pub fn paths(&self) -> Vec<FilePath> {
        self.paths.borrow().iter().cloned().collect()
    }
}

/// Runs `call` in the peer's own process, so that it dies if that does.
async fn inside<T: Send + 'static>(
    peer: &Peer,
    call: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    let ended = peer.store.rpc().env.spawn(call).await;
    ended.ok().flatten().unwrap_or_else(|| Err(Error::Unknown("the caller was killed".into())))
}

//! A node's hold on the streams that it is asked to keep.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use dunlin_dag::threads;
use dunlin_gossip::{ActorGone, seam::Timestamp};
use dunlin_placement::{Condition, Error as Cause, Version};
use dunlin_query::{Catalog, Error, Table, stream::ObjectId};
use parking_lot::Mutex;
use tokio::{
    sync::{self, oneshot},
    time::Instant,
};

use super::{
    Ledger,
    events::unknown_kind,
    protocol::{Push, Receipt, Submit, Verdict},
    sieve::{Sieve, SieveId},
};
use crate::{
    Result,
    book::{Book, Library},
    folder,
    fragment::ADVICE_LASTS,
    history::History,
};

const MAX_WAITING: usize = 1024;
const MAX_WAITING_BYTES: usize = 16 << 20;
/// Of the pushes in one record, unless one is larger.
const PUSHED_BYTES: usize = 2 << 20;
const FORGET_EVERY: Duration = Duration::from_secs(60);
/// In case a statement has not got as far as fencing the book.
const SIEVE_LASTS: Duration = Duration::from_secs(10);

type Waiting = (Push, oneshot::Sender<Result<Verdict, Cause>>);

pub struct Keepers {
    catalog: Arc<Catalog>,
    library: Library,
    all: Mutex<BTreeMap<ObjectId, Arc<Keeper>>>,
    /// The steward's last word on which streams are sampled.
    sampling: Mutex<(Vec<(ObjectId, f64)>, Instant)>,
}

#[derive(Default)]
struct Keeper {
    waiting: Mutex<Vec<Waiting>>,
    /// Whoever has it commits for all who wait.
    turn: sync::Mutex<Option<Open>>,
}

struct Open {
    table: Arc<Table>,
    book: Book,
    ledger: Ledger,
    history: History,
    /// A moment, by both clocks, and where the log ended then.
    noted: (Instant, Timestamp, u64),
    /// Once a proxy has pushed.
    sifting: Option<Sifting>,
}

/// What the stream's proxies are to do.
struct Sifting {
    sieve: Sieve,
    id: SieveId,
    text: String,
    made: Instant,
}

impl Sifting {
    /// A proxy that has been idle may still go by what it was told long ago.
    fn refuses(&self, push: &Push, sampling: Option<f64>) -> bool {
        let least = sampling.map_or(1.0, |it| it / 2.0);
        push.sieve.is_some_and(|(sieve, share)| sieve != self.id || share < least)
    }
}

impl Open {
    /// Decides what its proxies are to do, and returns how much of the steward's `sampling` stands.
    async fn direct(&mut self, catalog: &Catalog, sampling: Option<f64>) -> Result<Option<f64>> {
        self.sifting.take_if(|it| it.made.elapsed() > SIEVE_LASTS);
        let sifting = match &mut self.sifting {
            Some(sifting) => sifting,
            none => {
                let (sieve, text) = Sieve::of(catalog, &self.table).await?;
                none.insert(Sifting { id: sieve.id(), sieve, text, made: Instant::now() })
            }
        };
        let sampling = sampling.filter(|_| sifting.sieve.may_sample);
        let remark = sampling.map(|it| {
            format!(
                "; they sample about {:.0}%, since every reader sheds",
                10.0 * (10.0 * it).round()
            )
        });
        let decision = sifting.text.clone() + &remark.unwrap_or_default();
        if self.ledger.edge.decision.as_ref() != Some(&decision) {
            tracing::info!(stream = self.table.name, "{decision}");
            self.ledger.edge.decision = Some(decision);
        }
        Ok(sampling)
    }

    async fn commit(&mut self) -> Result<()> {
        self.ledger.store(&mut self.book.header);
        self.book.commit().await
    }

    async fn take(&mut self, all: &Keepers, pushes: &[Waiting]) -> Result<Vec<Verdict>> {
        let mut sampling = None;
        if pushes.iter().any(|(it, _)| it.sieve.is_some()) {
            sampling = self.direct(&all.catalog, all.sampling_of(self.table.id)).await?;
        }
        let (version, before, mut verdicts) =
            (self.book.version, self.book.header.position, Vec::new());
        for (push, _) in pushes {
            let had_awaited = !self.ledger.sources.awaited.is_empty();
            if let Some(sifting) = self.sifting.as_ref().filter(|it| it.refuses(push, sampling)) {
                verdicts.push(Verdict::SiftAgain(sifting.sieve.clone()));
                continue;
            }
            verdicts.push(match self.ledger.take(&mut self.book, &self.table, push).await? {
                Verdict::Landed(receipt) => Verdict::Landed(Receipt { sampling, ..receipt }),
                other => other,
            });
            // A record shows only how things stand at its end, and the next push may begin a round.
            let has_settled = had_awaited && self.ledger.sources.awaited.is_empty();
            if has_settled || self.book.pending_bytes() > 2 * PUSHED_BYTES {
                self.commit().await?;
            }
        }
        // Expiry keeps up with any rate.
        let due_to = 2 * self.book.header.position.0 - before.0;
        while self.ledger.expire(&mut self.book, &self.table).await?
            && self.book.header.position.0 < due_to
        {
            self.commit().await?;
        }
        self.commit().await?;
        // A record would have shown by its condition that the verdicts are current.
        if self.book.version == version {
            let condition = Condition::IfVersion(version);
            self.book.store().files().check(&self.book.path, condition).await?;
        }
        Ok(verdicts)
    }

    /// Returns whether there is more to do.
    async fn tend(&mut self, catalog: &Catalog) -> Result<bool> {
        let (noted, then, end) = self.noted;
        if noted.elapsed() > FORGET_EVERY {
            self.ledger.forget(&mut self.book, (then, end)).await?;
            self.noted = (Instant::now(), catalog.store.rpc().env.now(), self.book.end);
        }
        let has_more = self.ledger.expire(&mut self.book, &self.table).await?;
        self.commit().await?;
        let Some(keep) = self.table.stream().and_then(|it| it.history) else { return Ok(has_more) };
        Ok(self.history.tend(&mut self.book, catalog, &self.table, keep).await? || has_more)
    }
}

impl Keepers {
    pub fn serve(catalog: Arc<Catalog>, library: Library) -> Arc<Self> {
        let sampling = Mutex::new((Vec::new(), Instant::now()));
        let keepers = Arc::new(Self { catalog, library, all: Mutex::default(), sampling });
        keepers.library.store.rpc().router.on(
            &keepers,
            async |all: Arc<Self>, Submit(epoch, push)| {
                let verdict = threads::run(all.clone().push(push)).await;
                all.library
                    .store
                    .files()
                    .routed(epoch, verdict.unwrap_or_else(|panic| Err(Cause::Unknown(panic))))
            },
        );
        keepers
    }

    pub fn advise(&self, sampling: Vec<(ObjectId, f64)>) {
        *self.sampling.lock() = (sampling, Instant::now());
    }

    fn sampling_of(&self, stream: ObjectId) -> Option<f64> {
        let (rates, given) = &*self.sampling.lock();
        rates.iter().find(|it| it.0 == stream && given.elapsed() < ADVICE_LASTS).map(|it| it.1)
    }

    fn keeper(&self, id: ObjectId) -> Arc<Keeper> {
        self.all.lock().entry(id).or_default().clone()
    }

    /// `None` if the stream has been dropped.
    async fn open(&self, name: &str, id: ObjectId) -> Result<Option<Open>> {
        let Some(table) = self.catalog.find(name).await?.filter(|it| it.id == id) else {
            return Ok(None);
        };
        let book = Book::open(&self.library, folder::log(&table)?).await?;
        let noted = (Instant::now(), self.library.store.rpc().env.now(), book.end);
        Ok(Some(Open {
            table,
            ledger: Ledger::of(&book.header)?,
            book,
            history: History::default(),
            noted,
            sifting: None,
        }))
    }

    async fn push(self: Arc<Self>, push: Push) -> Result<Verdict, Cause> {
        // Here, so that it does not fail the pushes that would share its record.
        if let Some(kind) = unknown_kind(&push.events) {
            return Err(Cause::Invalid(format!(
                "the node that keeps the stream knows no events of kind {kind}; upgrade it"
            )));
        }
        let (keeper, (reply, mut verdict)) = (self.keeper(push.stream), oneshot::channel());
        match &mut *keeper.waiting.lock() {
            all if all.len() >= MAX_WAITING
                || all.iter().map(|it| it.0.events.len()).sum::<usize>() > MAX_WAITING_BYTES =>
            {
                return Err(Cause::Unavailable("too many pushes wait for the stream".into()));
            }
            all => all.push((push, reply)),
        }
        loop {
            tokio::select! {
                biased;
                verdict = &mut verdict => return verdict.unwrap_or_else(|_| Err(Cause::Unknown(ActorGone.to_string()))),
                mut turn = keeper.turn.lock() => {
                    let (mut bytes, fits) = (0, |bytes: &mut usize, it: &Waiting| {
                        std::mem::replace(bytes, *bytes + it.0.events.len()) < PUSHED_BYTES
                    });
                    let pushes: Vec<_> = keeper.waiting.lock().extract_if(.., |it| fits(&mut bytes, it)).collect();
                    let verdicts = self.commit(&mut turn, &pushes).await;
                    for (number, (_, reply)) in pushes.into_iter().enumerate() {
                        reply.send(verdicts.as_ref().map(|all| all[number].clone()).map_err(Clone::clone)).ok();
                    }
                }
            }
        }
    }

    /// The book is put back only if all goes well.
    async fn commit(
        &self,
        turn: &mut Option<Open>,
        pushes: &[Waiting],
    ) -> Result<Vec<Verdict>, Cause> {
        let Some((first, _)) = pushes.first() else { return Ok(Vec::new()) };
        let (mut held, mut may_retry, mut has_written) = (turn.take(), true, false);
        loop {
            if held.is_none() {
                may_retry = false;
                held = self.open(&first.name, first.stream).await.map_err(|error| match error {
                    Error::Swarm(cause @ Cause::Damaged(_)) => cause,
                    // Whatever has become of its first record, that holds no push.
                    other if has_written => Cause::Unknown(other.to_string()),
                    other => Cause::Unavailable(other.to_string()),
                })?;
            }
            let Some(mut open) = held.take() else {
                return Ok(vec![Verdict::Dropped; pushes.len()]);
            };
            let (version, verdicts) = (open.book.version, open.take(self, pushes).await);
            has_written |= open.book.version != version;
            match verdicts {
                Ok(verdicts) => {
                    *turn = Some(open);
                    return Ok(verdicts);
                }
                // Another node has kept the stream meanwhile.
                Err(Error::Swarm(Cause::WrongVersion { .. } | Cause::NotFound)) if may_retry => {}
                Err(Error::Swarm(cause @ (Cause::Unknown(_) | Cause::Damaged(_)))) => {
                    return Err(cause);
                }
                Err(other) if has_written => return Err(Cause::Unknown(other.to_string())),
                Err(other) => return Err(Cause::Unavailable(other.to_string())),
            }
        }
    }

    /// What the stream's first home does unasked. It has `heard` of that version of the book, and takes
    /// the book only if it `may`.
    pub async fn tend(self: Arc<Self>, table: Arc<Table>, heard: Version, may: bool) -> Result<()> {
        let (keeper, mut has_more) = (self.keeper(table.id), true);
        while has_more {
            // Pushers get their turns between.
            let mut turn = keeper.turn.lock().await;
            let open = match turn.take().filter(|it| it.book.version >= heard) {
                None if may => self.open(&table.name, table.id).await?,
                held => held,
            };
            let Some(mut open) = open else { break };
            has_more = open.tend(&self.catalog).await?;
            *turn = Some(open);
        }
        Ok(())
    }

    /// Lets go of the streams that nobody pushes to here, unless they are `own`.
    pub fn drop_idle(&self, is_own: impl Fn(&Table) -> bool) {
        self.all.lock().retain(|_, keeper| {
            let is_in_use = |it: &Open| !it.book.is_quiet() || is_own(&it.table);
            Arc::strong_count(keeper) > 1
                || keeper.turn.try_lock().is_ok_and(|it| it.as_ref().is_some_and(is_in_use))
        });
    }
}

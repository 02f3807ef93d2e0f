//! The fragments that one node runs.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use dunlin_dag::threads;
use dunlin_gossip::seam::Timestamp;
use dunlin_placement::{Error as Cause, Grant, Version};
use dunlin_query::{Error, Reach, stream::ObjectId};
use futures::FutureExt;
use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::protocol::{Account, Leads, Order, Term, Vouch};
use crate::{
    Result,
    fragment::{self, Liaison, Site, Topic},
    intake::Keepers,
    plan::FragmentId,
    steward::{Advise, Report, Sample, Survey},
};

/// Fragments go on for so long without an order, which outlasts a change of leader.
const LEASE: Duration = Duration::from_secs(5);
const MAX_RETRY_WAIT: Duration = Duration::from_secs(2);
/// A leader that has not ended a turn for so long is taken to be stuck.
const LEADS_FOR: Duration = Duration::from_secs(3);

#[derive(Default)]
struct Running {
    task: Option<AbortOnDropHandle<Option<Result<()>>>>,
    liaison: Arc<Mutex<Liaison>>,
    /// With when it first failed, and when it last did.
    failure: Option<(String, Instant, Instant)>,
    /// When it was last surveyed, and how long its oldest event had waited then.
    surveyed: Option<(Instant, Duration)>,
    decisions: BTreeMap<Topic, (Timestamp, String)>,
}

struct Orders {
    term: Term,
    defined: Version,
    renewed: Instant,
    running: BTreeMap<FragmentId, Running>,
}

/// How one fragment on this node is doing.
pub struct Gauges {
    pub query: String,
    pub fragment: String,
    pub lag: Duration,
    pub events: u64,
    pub shed: u64,
    pub is_failing: bool,
}

pub struct Worker {
    site: Site,
    keepers: Arc<Keepers>,
    bandwidth: Option<u64>,
    tables: Mutex<BTreeMap<ObjectId, Orders>>,
    /// When this node last led each table.
    led: Mutex<BTreeMap<ObjectId, Instant>>,
}

impl Running {
    /// `None` the first time.
    fn sample(&mut self) -> Option<Sample> {
        let mut liaison = self.liaison.lock();
        let (usage, waited) = (std::mem::take(&mut liaison.usage), liaison.waited());
        let (then, before) = self.surveyed.replace((Instant::now(), waited))?;
        Some(Sample { usage, span: then.elapsed(), waited: [before, waited] })
    }

    /// A fragment that has ended starts again only on an order, so two nodes never take turns at one book.
    fn carry_on(&mut self, site: &Site, order: &Order, fragment: FragmentId) {
        self.failure.take_if(|_| self.liaison.lock().is_working);
        if let Some(task) = self.task.take_if(|it| it.is_finished()) {
            self.liaison.lock().is_working = false;
            self.liaison.lock().waiting_since = None;
            let cause = match task.now_or_never() {
                // It has been fenced, or its table has changed.
                Some(Ok(Some(
                    Ok(()) | Err(Error::Swarm(Cause::WrongVersion { .. } | Cause::NotFound)),
                ))) => None,
                Some(Ok(Some(Err(error)))) => Some(error.to_string()),
                _ => Some("it was stopped".into()),
            };
            cause.iter().for_each(|cause| tracing::warn!(table = order.name, %fragment, cause, "a fragment has failed"));
            let since = self.failure.as_ref().map_or(Instant::now(), |(_, since, _)| *since);
            self.failure = cause.map(|cause| (cause, since, Instant::now()));
        }
        let is_due = |(_, since, last): &(_, Instant, Instant)| {
            last.elapsed() >= (*last - *since).min(MAX_RETRY_WAIT)
        };
        if self.task.is_none() && self.failure.as_ref().is_none_or(is_due) {
            let running = fragment::run(
                site.clone(),
                order.name.clone(),
                order.table,
                fragment,
                self.liaison.clone(),
            );
            let task = site.library.store.rpc().env.spawn(async { threads::run(running).await? });
            self.task = Some(AbortOnDropHandle::new(task));
        }
    }
}

impl Worker {
    pub(super) fn serve(site: Site, keepers: Arc<Keepers>, bandwidth: Option<u64>) -> Arc<Self> {
        let worker = Arc::new(Self {
            site,
            keepers,
            bandwidth,
            tables: Mutex::default(),
            led: Mutex::default(),
        });
        let router = &worker.site.library.store.rpc().router;
        router.on(&worker, async |worker: Arc<Self>, order: Order| worker.obey(&order));
        router.on(&worker, async |worker: Arc<Self>, Survey| worker.report());
        router.on(&worker, async |worker: Arc<Self>, advise: Advise| worker.heed(advise));
        router.on(&worker, async |worker: Arc<Self>, Leads(table)| {
            worker.led.lock().contains_key(&table)
        });
        router.on(&worker, async |worker: Arc<Self>, Vouch(leader, table)| {
            worker.site.library.store.rpc().call(&leader, &Leads(table), Vouch::TIMEOUT).await
                == Ok(true)
        });
        worker
    }

    fn obey(&self, order: &Order) -> Option<Vec<Account>> {
        let (mut tables, &Order { term, defined, .. }) = (self.tables.lock(), order);
        let new = || Orders { term, defined, renewed: Instant::now(), running: BTreeMap::new() };
        let orders = tables.entry(order.table).or_insert_with(new);
        if term < orders.term {
            return None;
        }
        orders.running.retain(|id, _| {
            orders.defined == defined && order.fragments.iter().any(|(it, _)| it == id)
        });
        (orders.term, orders.defined, orders.renewed) = (term, defined, Instant::now());
        let now = self.site.library.store.rpc().env.now();
        let account = |&(fragment, trim_to): &(FragmentId, u64)| {
            let running = orders.running.entry(fragment).or_default();
            running.carry_on(&self.site, order, fragment);
            let mut liaison = running.liaison.lock();
            liaison.trim_to = trim_to;
            let decided = std::mem::take(&mut liaison.decisions).into_iter();
            running.decisions.extend(decided.map(|(topic, text)| (topic, (now, text))));
            let failure =
                running.failure.as_ref().map(|(cause, since, _)| (cause.clone(), since.elapsed()));
            Account {
                fragment,
                read_to: liaison.read_to.clone(),
                is_working: liaison.is_working,
                failure,
                move_to: liaison.advice().and_then(|it| it.move_to.as_ref()).map(|it| it.0),
                decisions: running.decisions.clone(),
            }
        };
        Some(order.fragments.iter().map(account).collect())
    }

    fn report(&self) -> Report {
        let mut samples = Vec::new();
        for (table, orders) in &mut *self.tables.lock() {
            let all = orders.running.iter_mut();
            samples.extend(all.filter_map(|(id, it)| Some((*table, *id, it.sample()?))));
        }
        Report { cores: self.site.scheduler.cores, bandwidth: self.bandwidth, samples }
    }

    fn heed(&self, Advise { fragments, sampling }: Advise) {
        self.keepers.advise(sampling);
        for (table, fragment, advice) in fragments {
            if let Some(running) =
                self.tables.lock().get(&table).and_then(|it| it.running.get(&fragment))
            {
                running.liaison.lock().advise(advice);
            }
        }
    }

    /// Of the queries that `grant` may read.
    pub fn gauges(&self, grant: &Grant) -> Vec<Gauges> {
        let (tables, now) = (self.tables.lock(), self.site.library.store.rpc().env.now());
        let gauges = |(fragment, running): (&FragmentId, &Running)| {
            let liaison = running.liaison.lock();
            let table = liaison
                .table
                .as_ref()
                .filter(|it| it.query().is_some() && it.admit(grant, Reach::Read).is_ok())?;
            Some(Gauges {
                query: table.name.clone(),
                fragment: fragment.to_string(),
                lag: liaison.behind_since.map(|since| since.until(now)).unwrap_or_default(),
                events: liaison.events,
                shed: liaison.shed,
                is_failing: running.failure.is_some(),
            })
        };
        tables.values().flat_map(|it| &it.running).filter_map(gauges).collect()
    }

    pub(super) fn note_leading(&self, table: ObjectId, is_leading: bool) {
        match is_leading {
            true => self.led.lock().insert(table, Instant::now()),
            false => self.led.lock().remove(&table),
        };
    }

    pub(super) fn stop_forsaken(&self) {
        self.tables.lock().retain(|_, orders| orders.renewed.elapsed() < LEASE);
        self.led.lock().retain(|_, when| when.elapsed() < LEADS_FOR);
    }
}

//! What Prometheus is told. A scrape asks no other node, so it costs the same in any swarm.

use std::{fmt, sync::atomic::AtomicU64};

use dunlin_placement::{Grant, Outlook};
use prometheus_client::{
    encoding::text::{encode_eof, encode_registry},
    metrics::{
        counter::{ConstCounter, Counter},
        family::Family,
        gauge::{ConstGauge, Gauge},
        histogram::{Histogram, exponential_buckets},
    },
    registry::Registry,
};
use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

use super::{Gateway, Shared};

pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

type Labels = Vec<(&'static str, String)>;

/// Of one gateway.
#[derive(Clone, Default)]
pub struct Counts {
    pub connections: Gauge,
    pub refused_connections: Counter,
    pub received_bytes: Counter,
    pub sent_bytes: Counter,
}

pub struct Metrics {
    registry: Registry,
    counts: Vec<Counts>,
    requests: Family<Labels, Counter>,
    seconds: Family<Labels, Histogram, fn() -> Histogram>,
}

impl Metrics {
    pub fn new() -> Self {
        let mut registry = Registry::with_prefix("dunlin");
        let requests = Family::default();
        let seconds = Family::new_with_constructor(
            (|| Histogram::new(exponential_buckets(0.001, 4.0, 9))) as fn() -> _,
        );
        registry.register("requests", "Requests that were answered", requests.clone());
        registry.register("request_seconds", "Time until an answer began", seconds.clone());
        let open = Family::<Labels, Gauge>::default();
        let [refused, received, sent] =
            std::array::from_fn(|_| Family::<Labels, Counter>::default());
        let counts = Gateway::ALL.iter().map(|gateway| vec![("gateway", gateway.to_string())]).map(
            |labels| Counts {
                connections: open.get_or_create_owned(&labels),
                refused_connections: refused.get_or_create_owned(&labels),
                received_bytes: received.get_or_create_owned(&labels),
                sent_bytes: sent.get_or_create_owned(&labels),
            },
        );
        let counts = counts.collect();
        registry.register("connections", "Connections that are open", open);
        registry.register("refused_connections", "Connections beyond max_connections", refused);
        registry.register("received_bytes", "Bodies of requests", received);
        registry.register("sent_bytes", "Bodies of answers", sent);
        Self { registry, counts, requests, seconds }
    }

    pub fn of(&self, gateway: Gateway) -> Counts {
        self.counts[gateway as usize].clone()
    }

    pub fn note(&self, gateway: Gateway, operation: &str, status: u16, seconds: f64) {
        let mut labels = vec![("gateway", gateway.to_string()), ("operation", operation.into())];
        self.seconds.get_or_create(&labels).observe(seconds);
        labels.push(("status", status.to_string()));
        self.requests.get_or_create(&labels).inc();
    }
}

/// This process's resident bytes, and its processor time in seconds.
fn process() -> Option<(u64, f64)> {
    let (mut system, me) = (System::new(), sysinfo::get_current_pid().ok()?);
    let wanted = ProcessRefreshKind::nothing().with_memory().with_cpu().without_tasks();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[me]), false, wanted);
    system.process(me).map(|it| (it.memory(), it.accumulated_cpu_time() as f64 / 1e3))
}

impl Shared {
    fn register_fragments(&self, registry: &mut Registry, grant: &Grant) {
        let [lag, failing, shed] =
            std::array::from_fn(|_| Family::<Labels, Gauge<f64, AtomicU64>>::default());
        let events = Family::<Labels, Counter>::default();
        for it in self.peer.fragments.iter().flat_map(|it| it.gauges(grant)) {
            let labels = vec![("query", it.query), ("fragment", it.fragment)];
            lag.get_or_create(&labels).set(it.lag.as_secs_f64());
            failing.get_or_create(&labels).set(u8::from(it.is_failing).into());
            shed.get_or_create(&labels).set(it.shed as f64);
            events.get_or_create(&labels).inc_by(it.events);
        }
        registry.register(
            "query_lag_seconds",
            "Age of the oldest event that a fragment here has yet to commit",
            lag,
        );
        registry.register(
            "query_failing",
            "Whether a fragment here has failed, and not yet worked again",
            failing,
        );
        registry.register(
            "query_shed",
            "Events that a fragment here has shed, and has yet to take in",
            shed,
        );
        registry.register("query_events", "Events that a fragment here has written", events);
    }

    pub async fn scrape(&self, grant: &Grant) -> Result<String, fmt::Error> {
        let Outlook { ring, doubted, is_available, own } = self.peer.store.outlook().await;
        let (mut now, process) = (Registry::with_prefix("dunlin"), process());
        let mut gauge = |name: &str, help: &str, value: u64| {
            now.register(name, help, ConstGauge::new(value as f64))
        };
        gauge(
            "available",
            "Whether every path has a majority, as seen from here",
            is_available.into(),
        );
        gauge("members", "Nodes in the swarm", ring.members.len() as u64);
        gauge(
            "members_unreachable",
            "Nodes that are suspect or down, as seen from here",
            doubted as u64,
        );
        gauge("settled", "Whether no node is joining or leaving", ring.is_settled().into());
        gauge("epoch", "Changes of the ring", ring.epoch.0);
        gauge(
            "waiting_requests",
            "Requests that wait for memory, or for their turn to run a script",
            self.room.waiting.get() as u64,
        );
        gauge("memory_limit_bytes", "The setting memory", self.limits.memory_bytes as u64);
        if let Some(((bytes, work), me)) =
            own.zip(self.peer.store.contact().and_then(|me| ring.member(me.id)))
        {
            gauge("stored_bytes", "What this node stores", bytes);
            gauge("capacity_bytes", "The most that it will store", me.capacity_bytes);
            gauge("extents", "Extents that it holds", work.extents);
            gauge("extents_damaged", "Its copies that are known to be bad", work.damaged);
            gauge(
                "extents_under_replicated",
                "Extents that it knows to lack copies",
                work.backlog.under_replicated,
            );
            gauge(
                "extents_misplaced",
                "Its copies that belong on other nodes",
                work.backlog.misplaced,
            );
            gauge(
                "appends_deferred",
                "Appends that wait here for a majority",
                work.backlog.deferred,
            );
            gauge(
                "appends_undelivered",
                "Deferred appends in the swarm that could not join their file",
                work.undelivered,
            );
        }
        if let Some((bytes, seconds)) = process {
            gauge("resident_bytes", "Memory of this process", bytes);
            now.register(
                "cpu_seconds",
                "Processor time of this process",
                ConstCounter::new(seconds),
            );
        }
        self.register_fragments(&mut now, grant);
        let calls = ConstCounter::new(self.peer.store.rpc().router.calls());
        now.register("calls", "Calls that other nodes and clients have made of it", calls);
        let mut text = String::new();
        [&now, &self.metrics.registry]
            .into_iter()
            .try_for_each(|it| encode_registry(&mut text, it))?;
        encode_eof(&mut text).map(|()| text)
    }
}

//! A real swarm as the harness sees it from outside: whether it is up, whole, and at rest.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeSet,
    fs,
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use dunlin::{FsckOptions, NodeStatus, Peer, Status};
use tokio::time::{Instant, sleep};

use super::{
    disks,
    nodes::{Nodes, VETERAN, name},
};
use crate::{
    history::{Disks, Gauge, Recorder, Rest},
    workload::Caller,
};

/// For anything that the swarm must do by itself, once nothing hinders it.
const PATIENCE: Duration = Duration::from_secs(240);
const POLL: Duration = Duration::from_millis(100);
const SEARCH_DISKS_EVERY: Duration = Duration::from_millis(500);
const COPIES: u64 = 3;

pub struct Swarm<'a> {
    pub nodes: &'a Nodes,
    /// The harness's own client.
    pub peer: Peer,
    size: usize,
    /// Nodes whose copies may vanish at any moment, by no fault of the swarm's.
    pub excused: RefCell<BTreeSet<usize>>,
    searched: Cell<Instant>,
}

/// Tries `attempt` until it succeeds, and otherwise says `what` did not happen.
pub async fn eventually<T>(what: &str, attempt: impl AsyncFn() -> Result<T>) -> Result<T> {
    let began = Instant::now();
    loop {
        match attempt().await {
            Err(error) if began.elapsed() > PATIENCE => bail!("{what} in {PATIENCE:?}: {error:#}"),
            Err(_) => sleep(POLL).await,
            done => return done,
        }
    }
}

fn summary(status: &Status) -> String {
    let Status { settled, under_replicated, misplaced, deferred, .. } = status;
    let nodes = Vec::from_iter(
        status.nodes.iter().map(|node| format!("{} is {:?}", node.addr, node.state)),
    );
    format!(
        "{}; settled: {settled}; {under_replicated} under-replicated, {misplaced} misplaced, {deferred} deferred",
        nodes.join(", ")
    )
}

impl<'a> Swarm<'a> {
    pub async fn found(nodes: &'a Nodes, size: usize) -> Result<Self> {
        nodes.start(VETERAN)?;
        let connect = async || match nodes.has_ended(VETERAN) {
            true => Ok(None),
            false => nodes.client().await.map(Some),
        };
        let said = || fs::read_to_string(nodes.log(VETERAN)).unwrap_or_default();
        let peer = eventually("no node came up", connect).await?;
        let peer =
            peer.with_context(|| format!("the first node did not start\n{}", said().trim()))?;
        (1..size).try_for_each(|node| nodes.start(node))?;
        let swarm = Self {
            nodes,
            peer,
            size,
            excused: RefCell::default(),
            searched: Instant::now().into(),
        };
        swarm.await_health().await.map(|()| swarm)
    }

    /// The node as a member that answers.
    pub async fn member(&self, node: usize) -> Result<NodeStatus> {
        let (status, address) = (self.peer.status().await?, self.nodes.address(node));
        let answers = |member: &NodeStatus| member.addr == address && member.bytes.is_some();
        status
            .nodes
            .into_iter()
            .find(answers)
            .with_context(|| format!("{} does not answer", name(node)))
    }

    pub async fn await_answers(&self, nodes: &[usize]) -> Result<()> {
        for node in nodes {
            eventually("a node did not come back", async || self.member(*node).await).await?;
        }
        Ok(())
    }

    /// Waits until every node is up, none is joining or leaving, and every extent has its copies.
    pub async fn await_health(&self) -> Result<()> {
        let is_healthy = async || {
            let status = self.peer.status().await?;
            let is_complete = status.nodes.len() == self.nodes.in_use().len();
            ensure!(status.healthy && is_complete && status.deferred == 0, "{}", summary(&status));
            let problems = self.peer.fsck(FsckOptions::default()).await?.problems;
            ensure!(problems.is_empty(), "{:?}", problems.first());
            Ok(())
        };
        eventually("the swarm did not mend itself", is_healthy).await
    }

    /// Waits until nothing is left to repair, deliver or collect.
    pub async fn rest(&self) -> Rest {
        let (began, quick) = (Instant::now(), FsckOptions::default);
        let look = async |options| self.look(options).await.unwrap_or_else(Rest::unseen);
        loop {
            // The scrub must find rot by itself, so copies are verified only when all else is well.
            let rest = match look(quick()).await {
                rest if rest.is_reached() => look(quick().deep()).await,
                rest => rest,
            };
            if rest.is_reached() || began.elapsed() > PATIENCE {
                return rest;
            }
            sleep(10 * POLL).await;
        }
    }

    async fn look(&self, options: FsckOptions) -> Result<Rest> {
        let (fsck, status) = (self.peer.fsck(options).await?, self.peer.status().await?);
        let held: u64 = status.nodes.iter().filter_map(|node| node.extents).sum();
        let channels =
            |node| disks::files_in(&self.nodes.dir(node).join("channels")).count() as u64;
        let problems = &fsck.problems[..fsck.problems.len().min(3)];
        Ok(Rest {
            deferred: status.deferred,
            lost: fsck.lost,
            unrepaired: fsck.under_replicated + fsck.corrupt,
            garbage: held.saturating_sub(COPIES * fsck.extents) + status.misplaced,
            channels: self.nodes.slots().map(channels).sum(),
            detail: format!("{held} copies of {} extents are held; {problems:?}", fsck.extents),
        })
    }

    pub fn gauge(&self, recorder: &Recorder) {
        let gauge = |node| {
            let process = format!("/proc/{}", self.nodes.pid(node)?.as_raw_nonzero());
            let status = fs::read_to_string(format!("{process}/status")).ok()?;
            let kib = status
                .lines()
                .find_map(|line| line.strip_prefix("RssAnon:")?.split_whitespace().next());
            let memory_bytes = kib?.parse::<u64>().ok()? << 10;
            let open_files = fs::read_dir(format!("{process}/fd")).ok()?.count() as u64;
            Some(Gauge { at: recorder.now(), node, memory_bytes, open_files })
        };
        recorder.history().gauges.extend(self.nodes.slots().filter_map(gauge));
    }
}

impl Caller for (Peer, &Swarm<'_>) {
    fn files(&self) -> dunlin::Files {
        self.0.files()
    }

    /// Whether the bytes have been synced cannot be seen from here. The simulator checks that.
    async fn find_on_disks(&self, tag: &[u8]) -> Option<Disks> {
        let Swarm { nodes, size, excused, searched, .. } = self.1;
        searched.set((searched.get().elapsed() > SEARCH_DISKS_EVERY).then(Instant::now)?);
        let (mut holders, folders) =
            (excused.borrow().clone(), Vec::from_iter(nodes.slots().map(|n| nodes.dir(n))));
        // Twice if need be, since a copy may have moved behind the search.
        let (tag, everywhere) = (tag.to_vec(), nodes.slots().chain(nodes.slots()));
        let search = move || {
            let mut found = BTreeSet::new();
            for node in everywhere {
                if found.len() < COPIES as usize && disks::has_lately_stored(&folders[node], &tag) {
                    found.insert(node);
                }
            }
            found
        };
        holders.extend(tokio::task::spawn_blocking(search).await.ok()?);
        holders.extend(excused.borrow().iter());
        Some(Disks {
            holders: holders.into_iter().collect(),
            promised: if *size >= 5 { 3 } else { 2 },
        })
    }
}

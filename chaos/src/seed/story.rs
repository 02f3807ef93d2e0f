//! One seed's story: work under faults, a power cut on every node, and then the reckoning.

use std::{cell::Cell, time::Duration};

use anyhow::Result;
use dunlin_placement::Standing;
use futures::future::join_all;
use tokio::time::{Instant, sleep};

use super::{Options, Run, Shuffles, jobs, nemesis::Nemesis};
use crate::{
    Peer, Setup, Swarm,
    check::{Limits, check_call},
    dice::Dice,
    history::{Disks, Recorder},
    workload::{Caller, Clients, Workload},
};

pub const CALLS: usize = 220;
const CALLERS: usize = 6;
/// Of those, the ones that use a node's own handle, and so die with it.
const EMBEDDED_CALLERS: usize = 3;

pub struct Story<'a> {
    seed: u64,
    options: &'a Options,
    setup: Setup,
    workload: Workload,
    has_jobs: bool,
    /// Its faults stay within G5's limits, so no call may fail.
    is_gentle: bool,
    /// The longest that a caller rests between calls.
    pause_ms: usize,
}

/// What G1 is checked by: the synced part of each disk, at the moment of an acknowledgement.
struct Inspector<'a> {
    swarm: &'a Swarm,
    /// The copies that G1 promises in this swarm however many nodes are down.
    fewest_copies: Cell<usize>,
    /// It may lose its copy of a write before that is acknowledged.
    bad_disk: Option<usize>,
}

impl Caller for (Peer, &Inspector<'_>) {
    fn files(&self) -> dunlin::Files {
        self.0.library.files()
    }

    async fn host<T: Send + 'static>(
        &self,
        call: impl Future<Output = T> + Send + 'static,
    ) -> Option<T> {
        self.0.store.rpc().env.spawn(call).await.ok().flatten()
    }

    fn repeats(&self) -> u64 {
        self.0.endpoint.repeats()
    }

    async fn find_on_disks(&self, tag: &[u8]) -> Option<Disks> {
        let Inspector { swarm, fewest_copies, bad_disk } = self.1;
        // G1 lets a swarm of four take two copies. An eviction alone never shrinks one to that, but
        // a drain that was asked for at the same time can.
        let is_shrunk_to_four = |peer: Peer| {
            let ring = peer.store.ring();
            let count = |standing| ring.members.iter().filter(|m| m.standing == standing).count();
            count(Standing::Leaving) > 0 && count(Standing::Full) < 5
        };
        if (0..swarm.size()).filter_map(|node| swarm.peer(node)).any(is_shrunk_to_four) {
            fewest_copies.update(|copies| copies.min(2));
        }
        let mut holders = swarm.durable_holders(tag);
        holders.extend(bad_disk.filter(|node| !holders.contains(node)));
        Some(Disks { holders, promised: fewest_copies.get() })
    }
}

impl<'a> Story<'a> {
    pub fn new(seed: u64, options: &'a Options) -> Self {
        let dice = Dice::of(seed, "story");
        let seconds = |choices: &[u64]| Duration::from_secs(dice.pick(choices));
        let mut setup =
            Setup::new(options.nodes.unwrap_or(dice.pick(&[1, 2, 3, 3, 3, 4, 5, 5, 5, 7])));
        let is_gentle = dice.chance(0.2) && Limits::tolerated(setup.nodes) > 0;
        let has_jobs = seed % 4 == 3 || options.runs_jobs;
        setup.zones = dice.within(1..4);
        setup.disks_ignore_syncs = options.disks_ignore_syncs;
        setup.settings.extent_bytes = dice.pick(&[4 << 10, 100 << 10]);
        setup.settings.gc_after = seconds(&[1, 1, 20]);
        setup.settings.repair_after = seconds(&[1, 10]);
        setup.settings.evict_after = seconds(if is_gentle { &[3000] } else { &[5, 3000] });
        setup.settings.scrub_every = seconds(&[20]);
        if has_jobs {
            let millis = dice.pick(&[1..20, 50..1500, 1..6000]);
            (setup.programs, setup.max_jobs) = (Shuffles::programs(seed, millis), 3);
            (setup.settings.job_retention, setup.settings.extent_bytes) =
                (jobs::RETENTION, 4 << 10);
        }
        let pause_ms =
            dice.pick(if is_gentle || has_jobs { &[600, 1200] } else { &[2, 40, 300, 1500, 4000] });
        let workload = dice.weighted(&[
            (Workload::Mixed, 7),
            (Workload::Register, 1),
            (Workload::Append, 1),
            (Workload::List, 1),
        ]);
        Self { seed, options, setup, workload, has_jobs, is_gentle, pause_ms }
    }

    pub fn nodes(&self) -> usize {
        self.setup.nodes
    }

    pub async fn tell(&self, recorder: &Recorder, run: &mut Run) -> Result<()> {
        let swarm = Swarm::found(self.seed, self.setup.clone()).await?;
        let mut nemesis = Nemesis::new(&swarm, recorder, self.seed, self.options.only.clone());
        let outcome = self.unfold(&swarm, recorder, &mut nemesis).await;
        (run.trace, run.steps) = (swarm.network.trace().into(), std::mem::take(&mut nemesis.steps));
        outcome
    }

    async fn unfold(
        &self,
        swarm: &Swarm,
        recorder: &Recorder,
        nemesis: &mut Nemesis<'_>,
    ) -> Result<()> {
        let fewest_copies = Cell::new(if swarm.size() >= 5 { 3 } else { swarm.size().min(2) });
        let bad_disk = nemesis.bad_disk.filter(|_| !self.is_gentle);
        let inspector = Inspector { swarm, fewest_copies, bad_disk };
        let mut clients = Clients::new(recorder, self.workload, Dice::of(self.seed, "calls"));
        clients.longest_delay = Duration::from_secs(if self.is_gentle { 1 } else { 40 });
        let mut callers = vec![None; if self.is_gentle { 0 } else { EMBEDDED_CALLERS }];
        while callers.len() < CALLERS {
            callers.push(Some(swarm.new_client().await?));
        }
        let mut jobs = if self.has_jobs { jobs::prepare(swarm).await? } else { Vec::new() };

        let (dice, calls) = (Dice::of(self.seed, "pauses"), self.options.calls.unwrap_or(CALLS));
        let (began, working) = (Instant::now(), Cell::new(CALLERS));
        let calling = join_all(callers.iter().map(async |client| {
            while clients.calls_in_this_round() < calls {
                sleep(dice.millis(1..self.pause_ms)).await;
                if let Some(peer) =
                    client.clone().or_else(|| swarm.peer(dice.within(0..swarm.size())))
                {
                    clients.step(&(peer, &inspector)).await;
                }
            }
            working.update(|callers| callers - 1);
        }));
        let submitting = join_all(jobs.iter_mut().map(|job| job.submit(swarm, recorder)));
        let is_over = || match self.has_jobs {
            true => began.elapsed() > jobs::FAULTS_LAST,
            false => working.get() == 0,
        };
        let striking = async {
            match self.is_gentle {
                true => nemesis.take_a_few_down(is_over).await?,
                false => nemesis.rage(20 + self.pause_ms.min(600), is_over).await,
            }
            nemesis.cut_all_power_and_relent().await
        };
        futures::join!(calling, submitting, striking).2?;
        // A swarm that does not keep what it acknowledges may take very long to fail otherwise.
        if recorder.history().calls.iter().any(|call| check_call(call).is_some()) {
            return Ok(());
        }

        let onlooker = swarm.new_client().await?;
        for job in jobs {
            let job = job.reckon(&onlooker, recorder).await?;
            recorder.history().jobs.push(job);
        }
        // Long enough for every stalled message to land, or for the jobs' records to expire.
        sleep(if self.has_jobs { jobs::RETENTION / 2 } else { Duration::from_secs(10) }).await;
        let rest = swarm.rest().await;
        recorder.history().rest = Some(rest);
        let peers =
            [onlooker].into_iter().chain(swarm.members().into_iter().map(|node| swarm.via(node)));
        clients.reckon(&Vec::from_iter(peers.map(|peer| (peer, &inspector)))).await
    }
}

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use async_trait::async_trait;
use dunlin_chaos::{Moment, Peer, Setup, Shuffles, Swarm, simulate_with};
use dunlin_dag::{
    Context, Failure, Graph, Job, JobId, Output, Product, Program, Report, Stage, State, Vertex,
    VertexState,
};
use dunlin_placement::{Attributes, Condition, Error, FilePath, Grant};
use futures::{StreamExt, TryStreamExt};
use tokio::time::{Instant, advance, sleep, timeout};

use crate::{SECOND, brisk};

const JOB: JobId = JobId(7);

/// Sleeps for as many seconds as its code says, and then fails if that is odd.
struct Doze;

#[async_trait]
impl Program for Doze {
    async fn run(&self, context: Arc<Context>) -> Result<Product, Failure> {
        sleep(SECOND * context.code()[0].into()).await;
        match context.code()[0] % 2 {
            0 => Ok(Product::default()),
            _ => Err(Failure::Crashed("out of sorts".into())),
        }
    }
}

fn dozing(seconds: u8, vertices: usize) -> Graph {
    let vertices = vec![Vertex::default(); vertices];
    let stage =
        Stage { program: "doze".into(), code: vec![seconds].into(), vertices, ..Stage::default() };
    Graph { stages: vec![stage], ..Graph::default() }
}

/// Each vertex of `Shuffles` takes a second.
fn setup(nodes: usize) -> Setup {
    let mut setup = brisk(nodes);
    setup.settings.extent_bytes = 4096;
    setup.programs = Shuffles::programs(0, 1000..1001);
    setup.programs.insert("doze".into(), Arc::new(Doze));
    setup
}

async fn submit(peer: &Peer, numbers: usize, is_detached: bool) -> Result<(Shuffles, Job)> {
    let shuffles = Shuffles { folder: "/job".into(), numbers };
    peer.put(&shuffles.path("in"), &shuffles.input()).await?;
    let mut graph = shuffles.graph(&peer.store, true).await?;
    graph.is_detached = is_detached;
    graph.results.retain(|_| !is_detached);
    Ok((shuffles, Job::submit(&peer.store, JOB, graph).await?))
}

async fn check(swarm: &Swarm, shuffles: &Shuffles) -> Result<()> {
    let mut outputs = Vec::new();
    for path in shuffles.outputs() {
        assert_eq!(swarm.snapshot(&path).await?.summary.version.0, 1);
        outputs.push(swarm.read(&path).await?);
    }
    shuffles.check(&outputs)
}

async fn report_once(swarm: &Swarm, holds: impl Fn(&Report) -> bool) -> Result<Report> {
    loop {
        match dunlin_dag::inspect(&swarm.store, JOB).await? {
            report if holds(&report) => return Ok(report),
            _ => sleep(SECOND / 100).await,
        }
    }
}

fn has_channel_files(swarm: &Swarm) -> bool {
    (0..swarm.size())
        .flat_map(|node| swarm.file_names(node))
        .any(|name| name.starts_with("channels"))
}

#[test]
fn whichever_step_a_node_dies_in_the_outputs_appear_whole_and_once() {
    for (method, moment) in [
        ("job.submit", Moment::Reply),
        ("vertex.order", Moment::Arrival),
        ("channel.fetch", Moment::Arrival),
        ("job.nudge", Moment::Arrival),
        ("job.ask", Moment::Reply),
    ] {
        simulate_with(&setup(5), async |swarm| {
            let victim = swarm.trap(method, moment);
            let job = async {
                let (shuffles, job) = submit(swarm, 2000, false).await?;
                job.wait(|_| {}).await?;
                check(swarm, &shuffles).await
            };
            let (killed, checked) =
                futures::join!(async { victim.await.map(|node| swarm.kill(node)) }, job);
            killed.and(checked)
        });
    }
}

#[test]
fn two_leaders_are_lost_and_each_is_replaced_within_three_seconds_with_nothing_else_redone() {
    simulate_with(&setup(5), async |swarm| {
        let (shuffles, job) = submit(swarm, 8000, true).await?;
        let (mut lost, mut survivors) = (Vec::new(), Vec::new());
        for is_killed in [true, false] {
            let report =
                report_once(swarm, |report| report.stages[0].done > survivors.len() + 5).await?;
            let (leader, began) = (swarm.node_with(report.leader), Instant::now());
            if is_killed {
                swarm.kill(leader)
            } else {
                swarm.isolate(&[leader])
            }
            lost.push(report.leader);
            let done = report.stages[0]
                .vertices
                .iter()
                .enumerate()
                .filter(|(_, v)| v.state == VertexState::Done);
            survivors = done
                .filter(|(_, v)| v.node != Some(report.leader))
                .map(|(n, v)| (n, v.attempts))
                .collect();

            sleep(3 * SECOND - SECOND / 10).await;
            let journal =
                swarm.via(swarm.members().into_iter().find(|node| *node != leader).unwrap());
            let successor = dunlin_dag::inspect(&journal.store, JOB).await?;
            assert!(
                !lost.contains(&successor.leader) && began.elapsed() < 3 * SECOND,
                "{:?}",
                began.elapsed()
            );
            assert_eq!(successor.managers.iter().filter(|node| !lost.contains(node)).count(), 3);
        }
        let report = job.wait(|_| {}).await?;
        for (number, attempts) in survivors {
            assert_eq!(
                report.stages[0].vertices[number].attempts, attempts,
                "vertex {number} ran again"
            );
        }
        check(swarm, &shuffles).await
    });
}

#[test]
fn a_job_reads_its_input_again_after_that_was_merged_and_replaced_and_all_nodes_restarted() {
    let mut setup = setup(3);
    setup.programs = Shuffles::programs(0, 40_000..40_001);
    simulate_with(&setup, async |swarm| {
        let shuffles = Shuffles { folder: "/job".into(), numbers: 200 };
        let input = shuffles.path("in");
        let pieces =
            async || anyhow::Ok(swarm.files().locate(&swarm.snapshot(&input).await?).await?.len());
        for lines in shuffles.input().chunks(200) {
            swarm.append(&input, lines).await?;
        }
        let (mut graph, before) = (shuffles.graph(&swarm.store, true).await?, pieces().await?);
        (graph.is_detached, graph.results) = (true, Vec::new());
        Job::submit(&swarm.store, JOB, graph).await?.accepted().await?;
        sleep(19 * SECOND).await;
        assert!(pieces().await? < before, "it was not merged under the job");
        swarm.put(&input, b"other numbers\n").await?;
        sleep(19 * SECOND).await;

        (0..3).for_each(|node| swarm.cut_power(node));
        swarm.start_all();
        swarm.settle().await?;
        Job::watch(&swarm.store, JOB).wait(|_| {}).await?;
        check(swarm, &shuffles).await
    });
}

#[test]
fn a_worker_that_dies_after_some_consumers_have_finished_loses_and_repeats_nothing() {
    let mut setup = setup(5);
    setup.programs = Shuffles::programs(0, 1..3000);
    simulate_with(&setup, async |swarm| {
        let (shuffles, job) = submit(swarm, 3000, false).await?;
        let report = report_once(swarm, |report| report.stages[1].done > 0).await?;
        let running =
            report.stages[1].vertices.iter().find(|vertex| vertex.state == VertexState::Running);
        swarm.kill(swarm.node_with(running.and_then(|vertex| vertex.node).unwrap()));
        job.wait(|_| {}).await?;
        check(swarm, &shuffles).await
    });
}

#[test]
fn a_leader_that_is_killed_at_any_moment_of_its_commit_leaves_one_new_version() {
    for millis in (0..120).step_by(12) {
        simulate_with(&setup(3), async |swarm| {
            let (shuffles, job) = submit(swarm, 3, false).await?;
            let report = report_once(swarm, |report| {
                report.stages.iter().all(|stage| stage.done == stage.width)
            })
            .await?;
            sleep(Duration::from_millis(millis)).await;
            swarm.kill(swarm.node_with(report.leader));
            job.wait(|_| {}).await?;
            check(swarm, &shuffles).await
        });
    }
}

#[test]
fn a_put_that_a_frozen_leader_makes_after_its_output_was_published_and_purged_is_not_applied() {
    simulate_with(&setup(3), async |swarm| {
        let path = "/out".parse()?;
        let (terms, rows) =
            (swarm.files().intend(&path).await?, swarm.upload(&path, b"rows").await?);
        swarm.files().put_as(terms, &path, rows.clone()).await??;
        swarm.remove("/out").await?;
        swarm.come_to_rest().await?;
        assert_eq!(swarm.heads(0), 0);
        assert!(matches!(swarm.files().put_as(terms, &path, rows).await?, Err(Error::Unknown(_))));
        assert_eq!(swarm.list("/").await?, []);
        Ok(())
    });
}

#[test]
fn a_leader_that_is_cut_off_in_its_commit_does_not_bring_back_what_was_removed_since() {
    for millis in (0..60).step_by(20) {
        simulate_with(&setup(5), async |swarm| {
            let (shuffles, job) = submit(swarm, 3, true).await?;
            let report = report_once(swarm, |report| {
                report.stages.iter().all(|stage| stage.done == stage.width)
            })
            .await?;
            sleep(Duration::from_millis(millis)).await;
            swarm.isolate(&[swarm.node_with(report.leader)]);
            job.wait(|_| {}).await?;
            check(swarm, &shuffles).await?;
            for path in shuffles.outputs() {
                swarm.remove(&path).await?;
            }
            swarm.heal();
            sleep(90 * SECOND).await;
            assert_eq!(swarm.list("/job/").await?.len(), 1, "only the input is left");
            Ok(())
        });
    }
}

#[test]
fn a_job_outlives_its_submitter_a_long_outage_and_the_collection_of_its_input() {
    let mut setup = setup(3);
    setup.settings.job_retention = 400 * SECOND;
    simulate_with(&setup, async |swarm| {
        let submitter = swarm.new_client().await?;
        let (shuffles, _job) = submit(&submitter, 20_000, true).await?;
        swarm.kill_client(&submitter);
        swarm.put(&shuffles.path("in"), b"other\n").await?;
        sleep(10 * SECOND).await;
        (0..3).for_each(|node| swarm.cut_power(node));
        sleep(200 * SECOND).await;
        swarm.start_all();
        swarm.settle().await?;
        Job::watch(&swarm.store, JOB).wait(|_| {}).await?;
        check(swarm, &shuffles).await?;

        sleep(410 * SECOND).await;
        assert_eq!(dunlin_dag::inspect(&swarm.store, JOB).await.err(), Some(Error::NotFound));
        Ok(swarm.come_to_rest().await?)
    });
}

#[test]
fn a_cancelled_job_publishes_nothing_and_frees_its_channels_and_its_input() {
    simulate_with(&setup(3), async |swarm| {
        let (_, job) = submit(swarm, 4000, true).await?;
        report_once(swarm, |report| report.stages[0].done > 3).await?;
        assert!(has_channel_files(swarm));
        assert!(matches!(dunlin_dag::cancel(&swarm.store, JOB).await?.state, State::Cancelled));
        assert!(matches!(job.wait(|_| {}).await, Err(Failure::Cancelled)));
        sleep(SECOND).await;
        assert!(!has_channel_files(swarm));
        assert_eq!(swarm.list("/.dunlin/pins/").await?, []);
        assert_eq!(swarm.list("/").await?.len(), 1);
        Ok(())
    });
}

#[test]
fn a_result_that_is_lost_in_mid_read_and_comes_out_different_is_an_error() {
    simulate_with(&setup(5), async |swarm| {
        let shuffles = Shuffles { folder: "/job".into(), numbers: 400 };
        swarm.put(&shuffles.path("in"), &shuffles.input()).await?;
        for (id, has_begun) in [(JobId(1), false), (JobId(2), true)] {
            let job =
                Job::submit(&swarm.store, id, shuffles.graph(&swarm.store, false).await?).await?;
            let report = job.wait(|_| {}).await?;
            if has_begun {
                job.result(0).next().await.unwrap()?;
            }
            swarm.kill(swarm.node_with(report.stages[1].vertices[3].node.unwrap()));
            match job.result(0).try_collect::<Vec<_>>().await {
                Ok(messages) => {
                    shuffles.check(&[messages.join(&b'\n')]).map(|()| assert!(!has_begun))?
                }
                Err(error) => assert!(error.to_string().contains("a rerun gave others"), "{error}"),
            }
        }
        Ok(())
    });
}

#[test]
fn a_vertex_that_always_fails_ends_the_job_with_its_own_error() {
    simulate_with(&setup(3), async |swarm| {
        let failure =
            Job::submit(&swarm.store, JOB, dozing(1, 1)).await?.wait(|_| {}).await.unwrap_err();
        assert_eq!(failure.to_string(), "out of sorts");
        let vertex = &dunlin_dag::inspect(&swarm.store, JOB).await?.stages[0].vertices[0];
        assert_eq!((vertex.state, vertex.attempts), (VertexState::Failed, 3));
        Ok(())
    });
}

#[test]
fn a_job_whose_output_can_never_be_written_fails() {
    simulate_with(&setup(3), async |swarm| {
        let (mut graph, path) = (dozing(0, 1), "/out".parse::<FilePath>()?);
        let (intent, _) = swarm.files().intend(&path).await?;
        let label = vec![0; 769 << 10].into();
        graph.outputs.push(Output { label, ..Output::new(path, intent, Vec::new()) });
        let job = Job::submit(&swarm.store, JOB, graph).await?;
        let failure = timeout(20 * SECOND, job.wait(|_| {})).await?.unwrap_err();
        assert!(failure.to_string().contains("label is at most"), "{failure}");
        Ok(())
    });
}

#[test]
fn a_report_that_cannot_be_read_does_not_hide_the_other_jobs() {
    simulate_with(&setup(3), async |swarm| {
        let graph = Graph { is_detached: true, ..dozing(0, 1) };
        let job = Job::submit(&swarm.store, JOB, graph).await?;
        timeout(20 * SECOND, job.wait(|_| {})).await??;
        let path: FilePath = format!("/.dunlin/jobs/{}", JobId(8)).parse()?;
        let ended = Attributes { ttl: Some(3600 * SECOND), ..Attributes::default() };
        let garbled = swarm.files().payload(&path, b"no report", ended).await?;
        swarm.files().put(&path, garbled, Condition::IfAbsent).await?;
        let listed = dunlin_dag::list(&swarm.store, 10, &Grant::default()).await?;
        assert_eq!(Vec::from_iter(listed.iter().map(|report| report.id)), [JOB]);
        Ok(())
    });
}

#[test]
fn a_small_job_passes_a_large_one_and_past_the_limits_jobs_queue_and_are_refused() {
    let mut setup = setup(1);
    setup.max_jobs = 2;
    simulate_with(&setup, async |swarm| {
        let submit =
            |id, seconds, vertices| Job::submit(&swarm.store, JobId(id), dozing(seconds, vertices));
        let _large = submit(1, 100, 20).await?;
        sleep(5 * SECOND).await;
        let began = Instant::now();
        submit(2, 0, 3).await?.wait(|_| {}).await?;
        assert!(began.elapsed() < SECOND);

        sleep(SECOND).await;
        let (second, queued, _last) =
            (submit(3, 100, 1).await?, submit(4, 0, 1).await?, submit(5, 0, 1).await?);
        assert!(
            matches!(submit(6, 0, 1).await, Err(Error::Unavailable(cause)) if cause.contains("queue"))
        );
        sleep(5 * SECOND).await;
        assert!(matches!(dunlin_dag::inspect(&swarm.store, JobId(4)).await?.state, State::Queued));
        drop(second);
        Ok(queued.wait(|_| {}).await.map(drop)?)
    });
}

#[test]
fn a_job_is_taken_though_its_first_offer_is_lost_and_any_two_nodes_then_die() {
    for dead in (0..5).flat_map(|one| (0..one).map(move |other| [one, other])) {
        simulate_with(&setup(5), async |swarm| {
            let client = swarm.new_client().await?;
            swarm.isolate(&[0, 1, 2, 3, 4]);
            let faults = async {
                sleep(SECOND / 10).await;
                swarm.heal();
                dead.into_iter().for_each(|node| swarm.kill(node));
            };
            let (job, ()) = futures::join!(Job::submit(&client.store, JOB, dozing(0, 1)), faults);
            Ok(job?.wait(|_| {}).await.map(drop)?)
        });
    }
}

#[test]
fn a_job_leaves_a_leader_that_reaches_its_submitter_but_no_majority() {
    for has_outputs in [false, true] {
        simulate_with(&setup(5), async |swarm| {
            let shuffles = Shuffles { folder: "/job".into(), numbers: 5000 };
            swarm.put(&shuffles.path("in"), &shuffles.input()).await?;
            let run = async |peer: &Peer, id| {
                let (began, graph) = (Instant::now(), shuffles.graph(&peer.store, has_outputs));
                let job = Job::submit(&peer.store, id, graph.await?).await?;
                anyhow::Ok((job.wait(|_| {}).await?.leader, began.elapsed()))
            };
            let ranked = swarm.store.ring().rank_for(format!("/.dunlin/jobs/{JOB}").as_bytes());
            swarm.isolate(&[swarm.node_with(ranked[0].id), swarm.node_with(ranked[1].id)]);
            // A client that comes later reaches both sides.
            let (leader, taken) = run(&swarm.new_client().await?, JOB).await?;
            let (_, usual) = run(swarm, JobId(8)).await?;
            assert!(ranked[2..].iter().any(|node| node.id == leader));
            assert!(taken < usual + 4 * SECOND, "{taken:?}, against {usual:?}");
            Ok(())
        });
    }
}

#[test]
fn a_job_whose_leader_sees_no_majority_can_be_inspected_and_cancelled() {
    simulate_with(&setup(5), async |swarm| {
        let ranked = swarm.store.ring().rank_for(format!("/.dunlin/jobs/{JOB}").as_bytes());
        swarm.isolate(&[swarm.node_with(ranked[0].id)]);
        let (submitter, onlooker) = (swarm.new_client().await?, swarm.new_client().await?);
        sleep(5 * SECOND).await;
        let _job = Job::submit(&submitter.store, JOB, dozing(60, 1)).await?;
        assert_eq!(dunlin_dag::inspect(&onlooker.store, JOB).await?.leader, ranked[0].id);
        assert!(matches!(dunlin_dag::cancel(&onlooker.store, JOB).await?.state, State::Cancelled));
        Ok(())
    });
}

#[test]
fn a_job_is_seen_through_though_every_peer_stands_still_for_a_minute() {
    for (has_outputs, tenths) in
        [false, true].into_iter().flat_map(|it| [1, 8, 25].map(|n| (it, n)))
    {
        simulate_with(&setup(3), async |swarm| {
            let shuffles = Shuffles { folder: "/job".into(), numbers: 2000 };
            swarm.put(&shuffles.path("in"), &shuffles.input()).await?;
            let graph = shuffles.graph(&swarm.store, has_outputs).await?;
            let job = Job::submit(&swarm.store, JOB, graph).await?;
            let standstill = async {
                sleep(SECOND * tenths / 10).await;
                advance(60 * SECOND).await;
            };
            let (report, ()) = tokio::join!(job.wait(|_| {}), standstill);
            assert!(matches!(report?.state, State::Succeeded));
            if has_outputs { check(swarm, &shuffles).await } else { Ok(()) }
        });
    }
}

use super::*;
use crate::{Stage, Vertex};

fn nodes(ids: &[u64]) -> Vec<Contact> {
    ids.iter()
        .map(|id| Contact { id: NodeId(*id), address: format!("n{id}:1").parse().unwrap() })
        .collect()
}

/// Two scans, near nodes 1 and 2 and near nodes 3 and 2, shuffled into two consumers.
fn schedule() -> Schedule {
    let near = |ids: [u64; 2]| Vertex { near: ids.map(NodeId).into(), ..Vertex::default() };
    let mut graph = Graph::default();
    let scan = graph.add(Stage { vertices: vec![near([1, 2]), near([3, 2])], ..Stage::default() });
    graph.add(Stage {
        inputs: vec![scan],
        vertices: vec![Vertex::default(); 2],
        ..Stage::default()
    });
    Schedule::new(JobId(1), graph, Attempt(0))
}

fn done(digest: u8) -> Ending {
    Ending::Done(Completion {
        product: Product::default(),
        digest: [digest; 32],
        traffic: Traffic::default(),
    })
}

fn end(schedule: &mut Schedule, (_, task): &(Contact, Task), ending: Ending) {
    schedule.ended(task.vertex, task.attempt, ending).unwrap();
}

fn places(tasks: &[(Contact, Task)]) -> Vec<(usize, usize, u64)> {
    tasks.iter().map(|(node, task)| (task.vertex.stage.0, task.vertex.number, node.id.0)).collect()
}

#[test]
fn scans_go_to_their_data_and_consumers_wait_for_all_of_them() {
    let (mut schedule, live) = (schedule(), nodes(&[4, 1, 3, 2]));
    let scans = schedule.start(&live);
    assert_eq!(places(&scans), [(0, 0, 1), (0, 1, 3)]);
    end(&mut schedule, &scans[0], done(0));
    assert_eq!(places(&schedule.start(&live)), []);
    end(&mut schedule, &scans[1], done(0));
    let consumers = schedule.start(&live);
    assert_eq!(places(&consumers), [(1, 0, 4), (1, 1, 1)]);
    assert!(schedule.finished(NodeId(1)).is_none());
    consumers.iter().for_each(|consumer| end(&mut schedule, consumer, done(0)));
    assert!(schedule.finished(NodeId(1)).is_some());
}

#[test]
fn a_vertex_whose_node_is_lost_runs_on_another_holder_and_its_old_attempt_is_ignored() {
    let (mut schedule, live) = (schedule(), nodes(&[4, 1, 3, 2]));
    let scans = schedule.start(&live);
    end(&mut schedule, &scans[0], Ending::NodeLost("refused".into()));
    assert_eq!(places(&schedule.start(&live)), [(0, 0, 2)]);
    scans.iter().for_each(|scan| end(&mut schedule, scan, done(0)));
    assert_eq!(places(&schedule.start(&live)), []);
}

/// Loses a scan's channels after one consumer has finished, and returns what runs after its rerun.
fn after_a_rerun_with(digest: u8) -> Vec<(usize, usize, u64)> {
    let (mut schedule, live) = (schedule(), nodes(&[4, 5, 1, 3, 2]));
    let scans = schedule.start(&live);
    scans.iter().for_each(|scan| end(&mut schedule, scan, done(0)));
    let consumers = schedule.start(&live);
    end(&mut schedule, &consumers[0], done(0));
    end(&mut schedule, &consumers[1], Ending::InputLost(scans[0].1.vertex, scans[0].1.attempt));
    let rerun = schedule.start(&live);
    assert_eq!(places(&rerun), [(0, 0, 2)]);
    end(&mut schedule, &rerun[0], done(digest));
    places(&schedule.start(&live))
}

#[test]
fn finished_consumers_run_again_only_if_a_rerun_wrote_something_else() {
    assert_eq!(after_a_rerun_with(0), [(1, 1, 4)]);
    assert_eq!(after_a_rerun_with(1), [(1, 0, 4), (1, 1, 5)]);
}

#[test]
fn a_programs_own_error_ends_the_job_and_other_setbacks_are_retried_within_bounds() {
    let attempts_until_failure = |ending: Ending| {
        let mut schedule = schedule();
        (1..100).find(|_| {
            let (_, task) = schedule.start(&nodes(&[1])).remove(0);
            schedule.ended(task.vertex, task.attempt, ending.clone()).is_err()
        })
    };
    assert_eq!(attempts_until_failure(Ending::Failed(Failure::program("no"))), Some(1));
    assert_eq!(
        attempts_until_failure(Ending::Failed(Error::Unavailable("no".into()).into())),
        Some(MAX_FAILURES)
    );
    assert_eq!(attempts_until_failure(Ending::NodeLost("no".into())), Some(MAX_ATTEMPTS));
}

proptest::proptest! {
    #[test]
    fn arbitrary_bytes_are_refused_or_make_a_graph_that_can_be_scheduled(
        body in proptest::collection::vec(0..3_u8, 0..24),
    ) {
        let decoded = dunlin_gossip::codec::decode_front::<Graph>(&[vec![1], body].concat()).map(|(graph, _)| graph);
        if let Some(graph) = decoded.ok().filter(|graph| graph.validate().is_ok()) {
            let mut schedule = Schedule::new(JobId(1), graph.clone(), Attempt(0));
            for _ in &graph.stages {
                schedule.start(&nodes(&[1])).iter().for_each(|task| end(&mut schedule, task, done(0)));
            }
            proptest::prop_assert!(schedule.finished(NodeId(1)).is_some());
        }
    }
}

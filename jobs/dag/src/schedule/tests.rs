use dunlin_gossip::Contact;

use super::*;
use crate::{Edge, Input, Product, Reach, Stage, Vertex, task::Task, worker::protocol::Load};

type Started = (Contact, Task);

/// Odd nodes are in one zone, and even ones in another. Each has one slot.
fn sites(ids: &[u64]) -> Vec<Site> {
    let site = |id: &u64| Site {
        contact: Contact { id: NodeId(*id), address: format!("n{id}:1").parse().unwrap() },
        zone: (id % 2).to_string(),
        is_up: true,
        load: Load { slots: 1, demand: 0 },
    };
    ids.iter().map(site).collect()
}

/// Two scans, near nodes 1 and 2 and near nodes 3 and 2, and a stage of two that reads them.
fn graph(edge: Edge) -> Graph {
    let near = |ids: [u64; 2]| Vertex { near: ids.map(NodeId).into(), ..Vertex::default() };
    let mut graph = Graph::default();
    let scan = graph.add(Stage { vertices: vec![near([1, 2]), near([3, 2])], ..Stage::default() });
    graph.add(Stage {
        inputs: vec![Input::new(scan, edge)],
        vertices: vec![Vertex::default(); 2],
        ..Stage::default()
    });
    graph
}

fn schedule(graph: Graph) -> Schedule {
    Schedule::new(graph.into(), Attempt(0))
}

fn completion((node, task): &Started, digest: u8) -> Completion {
    let (product, cost, elapsed) = (Product::default(), Cost::default(), Duration::from_secs(1));
    Completion {
        ticket: task.ticket,
        node: node.clone(),
        digest: Digest::of(&digest),
        sizes: vec![5, 5],
        product,
        cost,
        elapsed,
    }
}

fn finish(schedule: &mut Schedule, started: &[Started], digest: u8) {
    started.iter().for_each(|started| _ = schedule.completed(completion(started, digest), true));
}

/// The stage, the number and the node of each.
fn places(started: &[Started]) -> Vec<(usize, usize, u64)> {
    started
        .iter()
        .map(|(node, task)| (task.ticket.vertex.stage.0, task.ticket.vertex.number, node.id.0))
        .collect()
}

#[test]
fn scans_go_to_their_data_and_consumers_wait_for_all_of_them() {
    let (mut schedule, sites) = (schedule(graph(Edge::Hash)), sites(&[4, 1, 3, 2]));
    let scans = schedule.decide(&sites).start;
    assert_eq!(places(&scans), [(0, 0, 1), (0, 1, 3)]);
    finish(&mut schedule, &scans[..1], 0);
    assert_eq!(places(&schedule.decide(&sites).start), []);
    finish(&mut schedule, &scans[1..], 0);
    let consumers = schedule.decide(&sites).start;
    assert_eq!(places(&consumers), [(1, 0, 1), (1, 1, 3)], "in the producers' zone");
    assert!(!schedule.is_complete());
    finish(&mut schedule, &consumers, 0);
    assert!(schedule.decide(&sites).start.is_empty() && schedule.is_complete());
}

#[test]
fn a_consumer_goes_to_its_producers_node_and_to_its_zone_if_that_is_busy() {
    let (mut schedule, mut sites) = (schedule(graph(Edge::Pointwise)), sites(&[4, 5, 1, 3]));
    let scans = schedule.decide(&sites).start;
    finish(&mut schedule, &scans, 0);
    sites[2].load.demand = 1;
    assert_eq!(places(&schedule.decide(&sites).start), [(1, 0, 5), (1, 1, 3)]);
}

#[test]
fn a_scan_spares_the_holder_that_others_need_and_its_consumer_goes_where_least_was_done() {
    let (mut schedule, mut sites) = (schedule(graph(Edge::Hash)), sites(&[2, 1, 3, 4]));
    sites.iter_mut().for_each(|site| site.zone.clear());
    let scans = schedule.decide(&sites).start;
    assert_eq!(places(&scans), [(0, 0, 1), (0, 1, 2)]);
    finish(&mut schedule, &scans, 0);
    assert_eq!(places(&schedule.decide(&sites).start), [(1, 0, 3), (1, 1, 4)]);
}

#[test]
fn small_partitions_are_merged_and_producers_are_grouped_by_zone() {
    let mut merging = graph(Edge::Hash);
    merging.stages[1].merges_up_to = Some(1000);
    for (graph, partitions) in [(merging, 0..2), (graph(Edge::Nearby(Reach::Zone)), 0..usize::MAX)]
    {
        let (mut schedule, sites) = (schedule(graph), sites(&[1, 3, 2]));
        let scans = schedule.decide(&sites).start;
        finish(&mut schedule, &scans, 0);
        let [(_, only)] = &schedule.decide(&sites).start[..] else {
            panic!("one vertex is enough")
        };
        let read: Vec<_> = only.inputs[0]
            .iter()
            .map(|source| (source.producer, source.partitions.clone()))
            .collect();
        assert_eq!(read, [(0, partitions.clone()), (1, partitions)]);
    }
}

/// Loses a scan's channels after one consumer has finished, and returns what runs after its rerun.
fn after_a_rerun_with(digest: u8) -> Vec<usize> {
    let (mut schedule, sites) = (schedule(graph(Edge::Hash)), sites(&[4, 5, 1, 3, 2]));
    let scans = schedule.decide(&sites).start;
    finish(&mut schedule, &scans, 0);
    let consumers = schedule.decide(&sites).start;
    finish(&mut schedule, &consumers[..1], 0);
    let lost = Setback::InputLost(NodeId(1), "refused".into());
    schedule.undone(consumers[1].0.id, consumers[1].1.ticket, lost).unwrap();
    let rerun = schedule.decide(&sites).start;
    assert_eq!(places(&rerun), [(0, 0, 2)]);
    finish(&mut schedule, &rerun, digest);
    places(&schedule.decide(&sites).start).into_iter().map(|(_, number, _)| number).collect()
}

#[test]
fn finished_consumers_run_again_only_if_a_rerun_wrote_something_else() {
    assert_eq!(after_a_rerun_with(0), [1]);
    assert_eq!(after_a_rerun_with(1), [0, 1]);
}

#[test]
fn a_new_leader_redoes_nothing_whatever_order_it_hears_completions_in() {
    let (mut old, sites) = (schedule(graph(Edge::Hash)), sites(&[1, 2, 3]));
    let scans = old.decide(&sites).start;
    finish(&mut old, &scans, 0);
    let consumers = old.decide(&sites).start;
    let mut new = schedule(graph(Edge::Hash));
    for started in consumers.iter().chain(&scans) {
        new.completed(completion(started, 0), false);
    }
    assert!(new.decide(&sites).start.is_empty() && new.is_complete());
}

#[test]
fn a_straggler_gets_one_duplicate_elsewhere_and_the_loser_is_stopped() {
    let (mut schedule, sites) = (schedule(graph(Edge::Hash)), sites(&[1, 3, 2]));
    let scans = schedule.decide(&sites).start;
    finish(&mut schedule, &scans[..1], 0);
    let slow = scans[1].1.ticket;
    let mut after = |seconds| {
        schedule.note_running(NodeId(3), slow, Duration::from_secs(seconds));
        schedule.decide(&sites).start
    };
    let (early, late, later) = (after(3), after(4), after(60));
    assert_eq!(
        [&early, &late, &later].map(|started| places(started)),
        [vec![], vec![(0, 1, 2)], vec![]]
    );
    finish(&mut schedule, &late, 0);
    assert_eq!(schedule.decide(&sites).stop, [(NodeId(3), slow.attempt)]);
}

#[test]
fn a_certain_error_ends_the_job_and_other_setbacks_are_retried_within_bounds() {
    let attempts_until_failure = |setback: Setback| {
        let mut schedule = schedule(graph(Edge::Hash));
        (1..100).find(|_| {
            (0..MAX_LOSSES).for_each(|_| schedule.tick());
            let (node, task) = schedule.decide(&sites(&[1])).start.remove(0);
            schedule.undone(node.id, task.ticket, setback.clone()).is_err()
        })
    };
    let certain = Failure::Certain { message: "no".into(), detail: Default::default() };
    assert_eq!(attempts_until_failure(Setback::Failed(certain)), Some(1));
    assert_eq!(
        attempts_until_failure(Setback::Failed(Failure::Crashed("no".into()))),
        Some(MAX_FAILURES as u32)
    );
    assert_eq!(
        attempts_until_failure(Setback::InputLost(NodeId(9), "no".into())),
        Some(MAX_LOSSES)
    );
}

proptest::proptest! {
    #[test]
    fn any_graph_that_is_valid_runs_to_its_end(
        stages in proptest::collection::vec((1..5_usize, proptest::collection::vec((0..4_usize, 0..6_usize, 0..6_usize), 0..3), proptest::option::of(0..30_u64)), 0..6),
    ) {
        let edges = [Edge::Pointwise, Edge::Hash, Edge::Broadcast, Edge::Gather, Edge::Nearby(Reach::Node), Edge::Nearby(Reach::Zone)];
        let mut graph = Graph::default();
        for (position, (width, inputs, merges_up_to)) in stages.into_iter().enumerate() {
            let input = |(stage, edge, first): (usize, usize, usize)| Some(Input { stage: StageId(stage.checked_rem(position)?), edge: edges[edge], first: first / 4 });
            let inputs = inputs.into_iter().filter_map(input).collect();
            graph.add(Stage { inputs, vertices: vec![Vertex::default(); width], merges_up_to, ..Stage::default() });
        }
        proptest::prop_assume!(graph.validate().is_ok());
        let mut schedule = schedule(graph);
        for _ in 0..30 {
            let started = schedule.decide(&sites(&[1, 2, 3])).start;
            finish(&mut schedule, &started, 0);
        }
        proptest::prop_assert!(schedule.is_complete());
    }
}

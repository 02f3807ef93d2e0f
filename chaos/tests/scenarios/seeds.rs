use std::{ops::ControlFlow, time::Duration};

use dunlin_chaos::{Guarantee, Options, Run, run_seed, shrink, sweep};

/// Each has failed at some time. Every change of the code deals a seed's luck anew, so a bug that
/// one has found has a scenario as well.
const ONCE_FAILED: [u64; 7] = [58, 239, 767, 878, 879, 1827, 2943];
const ONCE_FAILED_WITH_JOBS: [u64; 2] = [707, 804];

fn assert_passes(run: &Run) {
    if let Some(violation) = &run.violation {
        panic!("{violation}\nreplay: {}", run.history.heading.command);
    }
    assert!(run.history.operations() >= 200 && run.history.faults.len() >= 5, "seed {}", run.seed);
}

#[test]
fn the_guarantees_hold_on_a_fixed_share_of_seeds_and_each_is_put_to_the_test() {
    let mut runs = Vec::new();
    sweep(0..16, &Options::default(), |run| {
        runs.push(run);
        ControlFlow::Continue(())
    });
    runs.iter().for_each(assert_passes);
    assert!(runs.iter().map(|run| run.seed).eq(0..16));
    // The simulator has no dataframes and no streams. A run on real nodes puts those to the test.
    for guarantee in Guarantee::ALL
        .into_iter()
        .filter(|it| ![Guarantee::Transactions, Guarantee::Streams].contains(it))
    {
        let evidence: usize = runs.iter().map(|run| guarantee.evidence(&run.history).0).sum();
        assert!(evidence >= 10, "{guarantee} has hardly been tested");
    }
}

#[test]
fn the_seeds_that_once_failed_pass() {
    let mut options = Options::default();
    ONCE_FAILED.iter().for_each(|seed| assert_passes(&run_seed(*seed, &options)));
    options.runs_jobs = true;
    ONCE_FAILED_WITH_JOBS.iter().for_each(|seed| assert_passes(&run_seed(*seed, &options)));
}

#[test]
fn a_seed_gives_the_same_history_twice_and_another_seed_does_not() {
    let [first, again, other] = [7, 7, 8].map(|seed| run_seed(seed, &Options::default()));
    assert!(first.trace == again.trace && first.history == again.history);
    assert_ne!(other.trace, first.trace);
}

#[test]
fn without_fsync_a_seed_fails_and_shrinks_to_a_few_calls_and_no_faults() {
    let mut options = Options::default();
    (options.disks_ignore_syncs, options.nodes) = (true, Some(3));
    let run = run_seed(0, &options);
    assert!(run.steps.len() >= 5);
    let (short, options) = shrink(run, options, Duration::MAX);
    assert!(short.steps.is_empty() && short.history.calls.len() < 20, "{:?}", short.steps);
    assert_eq!(short.violation.map(|violation| violation.guarantee), Some(Guarantee::G1));
    assert_eq!(run_seed(0, &options).trace, short.trace);
}

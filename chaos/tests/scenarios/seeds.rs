use dunlin_chaos::{Guarantee, Options, run_seed, sweep};

#[test]
fn the_guarantees_hold_on_a_fixed_share_of_seeds() {
    let runs = sweep(0..12, Options::default());
    for run in &runs {
        if let Some(violation) = &run.violation {
            panic!("{violation}\nreplay: dunlin-chaos sim --seed {}", run.seed);
        }
    }
    assert!(runs.iter().map(|run| run.writes).sum::<usize>() > 12 * 50, "too little was written");
}

#[test]
fn a_seed_gives_the_same_trace_twice_and_another_seed_does_not() {
    let trace = |seed| run_seed(seed, Options::default()).trace;
    let first = trace(7);
    assert_eq!(trace(7), first);
    assert_ne!(trace(8), first);
}

#[test]
fn without_fsync_the_simulator_fails() {
    let mut options = Options::default();
    options.disks_ignore_syncs = true;
    for run in sweep(0..2, options) {
        assert_eq!(run.violation.map(|violation| violation.guarantee), Some(Guarantee::G1));
    }
}

#[test]
fn jobs_end_rightly_on_a_fixed_share_of_seeds() {
    let mut options = Options::default();
    options.runs_jobs = true;
    let runs = sweep(0..6, options);
    for run in &runs {
        if let Some(violation) = &run.violation {
            panic!("{violation}\nreplay: dunlin-chaos sim --jobs --seed {}", run.seed);
        }
    }
    assert!(runs.iter().map(|run| run.writes).sum::<usize>() > 6 * 2, "too little was published");
    assert_eq!(run_seed(3, options).trace, runs[3].trace);
}

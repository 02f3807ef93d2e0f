//! Making a failing seed's story shorter.

use std::time::{Duration, Instant};

use super::{Options, Run, run_seed, story::CALLS};

/// Drops steps of the schedule, and then calls, for as long as the same guarantee still breaks and
/// `patience` lasts. Every step has its own dice, so the rest strike as they did.
pub fn shrink(mut run: Run, mut options: Options, patience: Duration) -> (Run, Options) {
    let broken = |run: &Run| run.violation.as_ref().map(|violation| violation.guarantee);
    let (began, seed, guarantee) = (Instant::now(), run.seed, broken(&run));
    let attempt = |options: Options| {
        let run = (began.elapsed() < patience).then(|| run_seed(seed, &options))?;
        (broken(&run) == guarantee).then_some((run, options))
    };
    let mut width = run.steps.len();
    while width > 0 {
        // From the back, where the steps are that came after the damage was done.
        let mut end = run.steps.len();
        while let Some(start) = (end > 0).then(|| end.saturating_sub(width)) {
            let kept = run.steps.iter().take(start).chain(run.steps.iter().skip(end));
            let only = Some(kept.map(|(step, _)| *step).collect());
            if let Some(shorter) = attempt(Options { only, ..options.clone() }) {
                (run, options) = shorter;
            }
            end = start.min(run.steps.len());
        }
        width /= 2;
    }
    while let calls @ 1.. = options.calls.unwrap_or(CALLS) * 2 / 3
        && let Some(shorter) = attempt(Options { calls: Some(calls), ..options.clone() })
    {
        (run, options) = shorter;
    }
    (run, options)
}

//! G8: what a job's submitter was told, against what the job left behind.

use super::{Guarantee, Violation};
use crate::history::{Ending, Job};

pub fn check(job: &Job) -> Option<Violation> {
    let published = job.writes.iter().filter(|writes| **writes > 0).count();
    let flaw = match &job.ending {
        Ending::Never => "does not end",
        _ if job.writes.iter().any(|writes| *writes > 1) => "has written an output twice",
        _ if job.answers.iter().any(|answer| Some(*answer) != job.expected) => {
            "gave an answer that no single process would"
        }
        // One without outputs exists only for its submitter, and may leave no record.
        _ if job.writes.is_empty() => return None,
        Ending::Expired if published == job.writes.len() && job.cancelled != Some(true) => {
            return None;
        }
        Ending::Succeeded if published < job.writes.len() => "has succeeded without an output",
        Ending::Succeeded if job.cancelled == Some(true) => "has succeeded after it was cancelled",
        Ending::Succeeded => return None,
        _ if published > 0 || job.was_told_of_success => "has published, and has not succeeded",
        Ending::Cancelled if job.cancelled.is_none() => "was cancelled by nobody",
        Ending::Failed(_) | Ending::Forgotten if job.was_accepted => "was accepted, and is lost",
        Ending::Expired if job.was_accepted && job.cancelled.is_none() => {
            "was accepted, and is lost"
        }
        _ => return None,
    };
    let answers: Vec<_> = job.answers.iter().map(ToString::to_string).collect();
    let facts = [
        format!("{} to {}: submitted, {}", job.began, job.ended, told(job)),
        format!("it ended as {:?}, and wrote its outputs {:?} times", job.ending, job.writes),
        format!("its answers: {}", answers.join("; ")),
        job.expected.map_or("the first is not a right one".into(), |it| format!("expected: {it}")),
    ];
    let shown = if answers.is_empty() { &facts[..2] } else { &facts };
    Some(Violation::new(Guarantee::G8, format!("job {} {flaw}", job.id)).shown_by(shown))
}

fn told(job: &Job) -> &str {
    match &job.error {
        Some(error) => error,
        None if job.was_told_of_success => "and told of its success",
        None if job.was_accepted => "and accepted",
        None => "and not answered",
    }
}

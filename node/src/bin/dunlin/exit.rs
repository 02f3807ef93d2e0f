//! How a command's outcome becomes a message and an exit code.

use std::io::{self, Write};

use dunlin::ErrorKind;

/// The command's own failures that have a code other than 1.
#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("{0}")]
    WrongCall(String),
    #[error("{0}")]
    Unreachable(String),
    #[error("interrupted")]
    Interrupted,
}

pub fn wrong_call(message: impl Into<String>) -> anyhow::Error {
    Failure::WrongCall(message.into()).into()
}

pub fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}

pub fn kind(error: &anyhow::Error) -> Option<ErrorKind> {
    error.downcast_ref::<dunlin::Error>().map(dunlin::Error::kind)
}

/// Prints the error, if there is one, and returns the exit code.
pub fn report(outcome: anyhow::Result<()>) -> i32 {
    let Some(error) = outcome.err().filter(|error| !is_closed_pipe(error)) else { return 0 };
    writeln!(io::stderr(), "error: {error:#}").ok();
    code(&error)
}

fn code(error: &anyhow::Error) -> i32 {
    match (kind(error), error.downcast_ref::<Failure>()) {
        (Some(ErrorKind::Invalid), _) | (_, Some(Failure::WrongCall(_))) => 2,
        (Some(ErrorKind::ConditionFailed), _) => 3,
        (Some(ErrorKind::Unavailable), _) | (_, Some(Failure::Unreachable(_))) => 4,
        (Some(ErrorKind::Unknown), _) => 5,
        (_, Some(Failure::Interrupted)) => 130,
        _ => 1,
    }
}

/// For a command that fails after it has changed something: exit 4 would say that it has not.
pub fn after_changes(error: anyhow::Error, what_stays: &str) -> anyhow::Error {
    if code(&error) != 4 {
        crate::print::note(what_stays);
        return error;
    }
    let message = format!("{error:#}");
    let lines: Vec<_> = message.lines().filter(|it| !it.contains("nothing was changed")).collect();
    anyhow::anyhow!("{}\n  {what_stays}", lines.join("\n"))
}

/// Runs `work` until Ctrl-C, and then drops it, so that it cleans up after itself.
pub async fn unless_interrupted<T>(
    work: impl Future<Output = anyhow::Result<T>>,
) -> anyhow::Result<T> {
    tokio::select! {
        outcome = work => outcome,
        Ok(()) = stop_signal() => Err(Failure::Interrupted.into()),
    }
}

pub async fn stop_signal() -> io::Result<()> {
    use tokio::signal::unix::{SignalKind, signal};
    let (mut interrupt, mut terminate) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    tokio::select! {
        _ = interrupt.recv() => Ok(()),
        _ = terminate.recv() => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_command_exits_4_after_a_change() {
        let refusal = Failure::Unreachable("no majority\n  nothing was changed".into());
        let error = after_changes(refusal.into(), "one stays");
        assert_eq!(code(&error), 1);
        assert_eq!(error.to_string(), "no majority\n  one stays");
    }
}

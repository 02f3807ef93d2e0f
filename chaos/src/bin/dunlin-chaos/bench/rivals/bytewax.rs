//! Bytewax: one worker, over a file on the local disk. It stores nothing, so it pays for no durability.

use std::{path::Path, process::Command};

use anyhow::{Context, Result, ensure};

use super::output;

fn python(script: &str) -> Command {
    let mut command = Command::new("python3");
    command.args(["-c", script]);
    command
}

pub fn name() -> Option<String> {
    let version =
        output(&mut python("from importlib.metadata import version; print(version('bytewax'))"));
    let version = version
        .inspect_err(|_| eprintln!("Bytewax is left out, since `python3` does not have it"))
        .ok()?;
    Some(format!("Bytewax {}", String::from_utf8_lossy(&version).trim()))
}

/// Events a second. The file has so many.
pub fn rate(file: &Path, events: usize) -> Result<f64> {
    let printed = String::from_utf8(output(python(include_str!("bars.py")).arg(file))?)?;
    let (counted, seconds) =
        printed.trim().split_once(' ').context("Bytewax has printed no figures")?;
    ensure!(counted == events.to_string(), "Bytewax has counted {counted} of {events} events");
    Ok(events as f64 / seconds.parse::<f64>()?)
}

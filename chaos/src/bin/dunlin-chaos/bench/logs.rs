//! A group-by over a made-up access log, against DuckDB with a regular expression.

use std::{
    fs::File,
    io::{BufWriter, Write},
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use dunlin_chaos::sql::Rows;
use rand::{RngExt, SeedableRng, rngs::StdRng};
use serde_json::{Value, json};

use super::{
    Processes,
    queries::{median, seconds},
};

/// A round is short, and two cores are soon disturbed.
const ROUNDS: usize = 9;
const AGENT: &str = "Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/131.0 Safari/537.36";
/// It checks a line's shape as `LogExtractor` does, and takes its path.
const PATTERN: &str = r#"^\S+ \S+ \S+ \[[^\]]+\] "\S+ ([^ ?]*)[^"]*" \d+ \S+"#;
const TOP: &str = "GROUP BY path ORDER BY hits DESC, path LIMIT 10";

fn write_log(path: &Path, bytes: usize) -> Result<()> {
    let (mut file, mut random, mut written) =
        (BufWriter::new(File::create(path)?), StdRng::seed_from_u64(0), 0);
    while written < bytes {
        let second = written / 6000 % 86_400;
        let clock = format!("{:02}:{:02}:{:02}", second / 3600, second / 60 % 60, second % 60);
        let [host, size, page, other] =
            [255, 100_000, 100, 100].map(|limit| random.random_range(1..limit));
        let line = format!(
            "192.0.2.{host} - - [31/Jan/2026:{clock} +0000] \"GET /articles/{}?from={other} HTTP/1.1\" 200 {size} \"https://example.com/articles/{other}\" \"{AGENT}\"\n",
            page * other
        );
        file.write_all(line.as_bytes())?;
        written += line.len();
    }
    Ok(file.flush()?)
}

fn duckdb(folder: &Path) -> Result<String> {
    let lines = "read_csv('whole.log', columns = {line: 'VARCHAR'}, delim = '\t', quote = '', escape = '', header = false, auto_detect = false)";
    let query = format!(
        "SELECT regexp_extract(line, '{PATTERN}', 1) AS path, COUNT(*) AS hits FROM {lines} {TOP}"
    );
    let output = Command::new("duckdb")
        .args(["-csv", "-noheader", "-c", &query])
        .current_dir(folder)
        .output();
    let output = output.context("cannot run `duckdb`, which this benchmark is measured against")?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8(output.stdout)?)
}

pub async fn measure(binary: PathBuf, bytes: usize) -> Result<Value> {
    let (swarm, folder) = (Processes::up(binary, 3, &[])?, tempfile::tempdir()?);
    for (name, bytes) in [("whole.log", bytes), ("tenth.log", bytes / 10)] {
        let local = folder.path().join(name);
        write_log(&local, bytes)?;
        swarm.run(&["put", &local.to_string_lossy(), name])?;
    }
    let peer = swarm.peer().await?;
    let top = async |name: &str| {
        let script = format!("SELECT path, COUNT(*) AS hits FROM '{name}' {TOP}");
        let Rows(rows) = Rows::of(&peer.run(script).await?.collect().await?)?;
        anyhow::Ok(rows.iter().map(|row| row.join(",")).collect::<Vec<_>>())
    };
    let (found, expected) = (top("whole.log").await?, duckdb(folder.path())?);
    ensure!(found.iter().eq(expected.lines()), "the swarm gave {found:?}, and DuckDB {expected:?}");
    let mut times = [const { Vec::new() }; 3];
    for _ in 0..ROUNDS {
        times[0].push(seconds(top("whole.log")).await?);
        times[1].push(seconds(top("tenth.log")).await?);
        times[2].push(seconds(async { duckdb(folder.path()) }).await?);
    }
    let [whole, tenth, peer] = times.map(median);
    Ok(json!({
        "bytes": bytes,
        "seconds": whole,
        "duckdb_seconds": peer,
        "times_as_fast_as_duckdb": peer / whole,
        "times_as_long_as_a_tenth": whole / tenth,
    }))
}

//! A group-by over a made-up access log, against the ways in which DuckDB can read one.

use std::{
    fs::File,
    io::{BufWriter, Write},
    path::Path,
};

use anyhow::{Result, ensure};
use dunlin_chaos::sql::Rows;
use rand::{RngExt, SeedableRng, rngs::StdRng};

use super::{
    Plan,
    figures::{Comparison, Unit, in_turns, seconds},
    machine,
    rivals::duckdb,
};

const AGENT: &str = "Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/131.0 Safari/537.36";
/// It checks a line's shape as `LogExtractor` does, and takes its path.
const PATTERN: &str = r#"^\S+ \S+ \S+ \[[^\]]+\] "\S+ ([^ ?]*)[^"]*" \d+ \S+"#;
const TOP: &str = "GROUP BY path ORDER BY hits DESC, path LIMIT 10";

/// Returns the answer.
fn write_log(path: &Path, bytes: usize) -> Result<Rows> {
    let mut hits = std::collections::BTreeMap::<_, usize>::new();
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
        *hits.entry(format!("/articles/{}", page * other)).or_default() += 1;
    }
    file.flush()?;
    let mut hits = Vec::from_iter(hits);
    hits.sort_by_key(|(_, count)| std::cmp::Reverse(*count));
    Ok(Rows(hits.into_iter().take(10).map(|(path, count)| vec![path, count.to_string()]).collect()))
}

/// The first checks no line, and is right only while each has the same ten fields.
fn ways_of_duckdb() -> [(&'static str, String); 2] {
    let read = |options: &str| {
        format!("read_csv('access.log', header = false, auto_detect = false, {options})")
    };
    let lines = read("columns = {line: 'VARCHAR'}, delim = '\t', quote = '', escape = ''");
    let columns = Vec::from_iter((0..10).map(|number| format!("c{number}: 'VARCHAR'"))).join(", ");
    let fields = read(&format!("columns = {{{columns}}}, delim = ' ', quote = '\"'"));
    [
        ("as CSV", format!("split_part(split_part(c5, ' ', 2), '?', 1) AS path FROM {fields}")),
        ("by a pattern", format!("regexp_extract(line, '{PATTERN}', 1) AS path FROM {lines}")),
    ]
}

pub async fn measure(plan: &Plan, mebibytes: usize) -> Result<Comparison> {
    let (swarm, folder) = (plan.swarm()?, tempfile::tempdir()?);
    let local = folder.path().join("access.log");
    let expected = write_log(&local, mebibytes << 20)?;
    swarm.run(&["put", &local.to_string_lossy(), "access.log"])?;

    // Each with the paths as DuckDB is to find them.
    let mut ways = vec![("Dunlin".to_owned(), None)];
    if let Some(name) = plan.has_rivals().then(duckdb::name).transpose()?.flatten() {
        ways.extend(ways_of_duckdb().map(|(way, paths)| (format!("{name}, {way}"), Some(paths))));
    }
    let top = |from: &str| format!("SELECT path, COUNT(*) AS hits FROM {from} {TOP}");
    let times = in_turns(&mut ways, 3 * plan.rounds(), async |(name, paths), _| {
        let taken = seconds(async {
            let found = match paths {
                None => swarm.query(&top("'access.log'"))?,
                Some(paths) => duckdb::query(folder.path(), &top(&format!("(SELECT {paths})")))?,
            };
            ensure!(found == expected, "{name} gives {found:?}, and not {expected:?}");
            Ok(())
        });
        Ok(1e3 * taken.await?)
    });
    let (times, limit) = (times.await?, plan.limit(|| machine::reading(&local)).await?);
    let work = format!("A group-by over {mebibytes} MiB of access log");
    Ok(Comparison::new(
        work,
        Unit::Milliseconds,
        limit,
        ways.into_iter().map(|(name, _)| name).zip(times),
    ))
}

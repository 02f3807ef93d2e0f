//! What this machine can do with no system in the way, measured in the same run.

use std::{
    fs::File,
    io::{self, Read, Write},
    net::{TcpListener, TcpStream},
    os::unix::fs::FileExt,
    sync::OnceLock,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};

use super::figures::{Limit, median};

pub const MIB: f64 = (1 << 20) as f64;
const COPIES: f64 = 3.0;
const ROUNDS: usize = 3;
const SYNCS: usize = 300;
const EXCHANGES: usize = 2000;
/// Below this share of the cores, whatever the last turn has left to do is taken to be done.
const QUIET_SHARE: f64 = 0.08;
const LOOK_FOR: Duration = Duration::from_millis(250);
const MAX_LOOKS: usize = 40;
const BACKGROUND_LOOKS: usize = 4;

/// Set if the machine was busy before the benchmark began.
static BACKGROUND_SHARE: OnceLock<f64> = OnceLock::new();

/// Bytes that do not compress, and that differ for each seed, since some stores keep equal blocks once.
pub fn noise(seed: usize, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    blake3::Hasher::new().update(&seed.to_le_bytes()).finalize_xof().fill(&mut bytes);
    bytes
}

fn median_rate(amount: f64, mut work: impl FnMut() -> io::Result<()>) -> Result<f64> {
    let round = |_| {
        let began = Instant::now();
        work().map(|()| amount / began.elapsed().as_secs_f64())
    };
    Ok(median((0..ROUNDS).map(round).collect::<io::Result<_>>()?))
}

pub fn writing() -> Result<Limit> {
    let (chunk, mut files) = (noise(0, 16 << 20), Vec::new());
    let rate = median_rate(256.0, || {
        let mut file = tempfile::tempfile()?;
        (0..16).try_for_each(|_| file.write_all(&chunk))?;
        file.sync_all().map(|()| files.push(file))
    });
    Ok(Limit { what: "a third of writing and syncing one file".into(), value: rate? / COPIES })
}

/// Of reading a file that is in the page cache, on every core.
#[cfg(feature = "query")]
pub fn reading(path: &std::path::Path) -> Result<Limit> {
    let cores = thread::available_parallelism()?.get();
    let read =
        || io::copy(&mut io::BufReader::with_capacity(1 << 20, File::open(path)?), &mut io::sink());
    let seconds = median_rate(1.0, || read().map(drop))?.recip();
    let what = "reading its bytes from the page cache, on every core".into();
    Ok(Limit { what, value: 1e3 * seconds / cores as f64 })
}

/// Of writers that each wait for one sync, which they all share.
pub fn syncing(writers: usize) -> Result<Limit> {
    let (file, page): (File, _) = (tempfile::tempfile()?, noise(0, 4096));
    file.write_all_at(&noise(0, SYNCS * page.len()), 0)?;
    file.sync_all()?;
    let sync = |place: usize| file.write_all_at(&page, (place * 4096) as u64).and(file.sync_data());
    let rate = median_rate((SYNCS * writers) as f64, || (0..SYNCS).try_for_each(sync))?;
    Ok(Limit { what: "one sync of 4 KiB in place for all that are in flight".into(), value: rate })
}

/// So many exchanges of a byte for `answer_bytes`, a second.
fn exchanges(count: usize, answer_bytes: usize) -> Result<f64> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let (mut near, (mut far, _)) =
        (TcpStream::connect(listener.local_addr()?)?, listener.accept()?);
    near.set_nodelay(true).and(far.set_nodelay(true))?;
    let mut answer = noise(0, answer_bytes);
    let sent = answer.clone();
    thread::spawn(
        move || while far.read_exact(&mut [0]).and_then(|()| far.write_all(&sent)).is_ok() {},
    );
    let mut exchange = |_| near.write_all(&[0]).and_then(|()| near.read_exact(&mut answer));
    median_rate(count as f64, || (0..count).try_for_each(&mut exchange))
}

pub fn sending() -> Result<Limit> {
    Ok(Limit { what: "plain TCP over loopback".into(), value: 4.0 * exchanges(64, 4 << 20)? })
}

pub fn answering(connections: usize) -> Result<Limit> {
    let began = Instant::now();
    let talks = (0..connections).map(|_| thread::spawn(|| exchanges(EXCHANGES, 4096)));
    for talk in Vec::from_iter(talks) {
        talk.join().ok().context("a thread has panicked")??;
    }
    let value = (connections * ROUNDS * EXCHANGES) as f64 / began.elapsed().as_secs_f64();
    Ok(Limit { what: "bare exchanges of 4 KiB over loopback".into(), value })
}

/// The ticks that all cores have spent at work or waiting for a disk, and in all.
fn ticks() -> Option<(u64, u64)> {
    let stat = std::fs::read_to_string("/proc/stat").ok()?;
    let fields = stat.lines().next()?.split_whitespace().skip(1).take(7);
    let ticks: Vec<u64> = fields.map(|field| field.parse().ok()).collect::<Option<_>>()?;
    let all: u64 = ticks.iter().sum();
    Some((all - ticks.get(3)?, all))
}

/// The share of the cores that is at work during the next moment.
async fn busy_share() -> Option<f64> {
    let (busy_before, all_before) = ticks()?;
    tokio::time::sleep(LOOK_FOR).await;
    let (busy, all) = ticks()?;
    Some(busy.saturating_sub(busy_before) as f64 / all.saturating_sub(all_before).max(1) as f64)
}

/// Notes what other programs take, which no waiting would end. No system may be running yet.
pub async fn note_background() {
    let mut least = 1.0_f64;
    for _ in 0..BACKGROUND_LOOKS {
        least = least.min(busy_share().await.unwrap_or(0.0));
        if least <= QUIET_SHARE {
            return;
        }
    }
    eprintln!("warning: other programs keep {:.0}% of the cores busy", 100.0 * least);
    BACKGROUND_SHARE.set(least).ok();
}

/// Waits until the machine is quiet, so that no system pays for what another does behind its answers.
pub async fn settle() {
    rustix::fs::sync();
    let quiet = QUIET_SHARE + BACKGROUND_SHARE.get().copied().unwrap_or(0.0);
    for _ in 0..MAX_LOOKS {
        if busy_share().await.is_none_or(|share| share <= quiet) {
            return;
        }
    }
}

/// A line of the kernel's status of a process, such as `VmRSS`.
pub fn memory_bytes(process: u64, line: &str) -> Result<u64> {
    let status = std::fs::read_to_string(format!("/proc/{process}/status"))?;
    let found = status.lines().find_map(|it| it.strip_prefix(line)?.split_whitespace().nth(1));
    Ok(1024 * found.context("the kernel reports no memory")?.parse::<u64>()?)
}

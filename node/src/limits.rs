//! The settings that belong to one node, and not to its swarm.

use std::{path::PathBuf, time::Duration};

use bytesize::ByteSize;
use dunlin_placement::Error;
use sysinfo::{MemoryRefreshKind, RefreshKind, System};

const MIN_MEMORY_BYTES: u64 = 16 << 20;
const MAX_SLOTS: usize = 4096;
const MAX_CONNECTIONS: usize = 1_000_000;
const MAX_JOBS: usize = 10_000;
/// Unless told otherwise, a node has no more slots than it has this much memory for.
const SLOT_BYTES: usize = 128 << 20;

#[derive(Debug, Clone)]
#[cfg_attr(not(feature = "gateways"), allow(dead_code))]
pub struct Limits {
    pub memory_bytes: usize,
    slots: Option<usize>,
    /// For continuous queries: cores, and bytes a second.
    pub stream_cores: f64,
    pub stream_bandwidth: Option<u64>,
    pub max_jobs: usize,
    pub max_queued: usize,
    pub allows_programs: bool,
    /// Those that datasets may lie in.
    pub allowed_folders: Vec<PathBuf>,
    /// Of each gateway.
    pub max_connections: usize,
    pub max_body_bytes: u64,
    pub client_timeout: Duration,
}

fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

#[cfg_attr(not(feature = "gateways"), allow(dead_code))]
impl Limits {
    pub const NAMES: [&str; 11] = [
        "memory",
        "slots",
        "stream_cores",
        "stream_bandwidth",
        "max_jobs",
        "max_queued",
        "allow_programs",
        "allow_folders",
        "max_connections",
        "max_body",
        "client_timeout",
    ];

    /// Half the memory of the machine, or of the container.
    pub fn of_this_machine() -> Self {
        let memory = RefreshKind::nothing().with_memory(MemoryRefreshKind::nothing().with_ram());
        let system = System::new_with_specifics(memory);
        let bytes = system.cgroup_limits().map_or(system.total_memory(), |c| c.total_memory);
        Self {
            memory_bytes: (bytes / 2).max(MIN_MEMORY_BYTES) as usize,
            slots: None,
            stream_cores: cores() as f64,
            stream_bandwidth: None,
            max_jobs: 32,
            max_queued: 1024,
            allows_programs: false,
            allowed_folders: Vec::new(),
            max_connections: 1024,
            max_body_bytes: 5 << 30,
            client_timeout: Duration::from_secs(60),
        }
    }

    pub fn slots(&self) -> usize {
        self.slots.unwrap_or((self.memory_bytes / SLOT_BYTES).clamp(1, cores()))
    }

    pub fn channel_bytes(&self) -> usize {
        self.memory_bytes / 8
    }

    /// For the buffers of the gateways' uploads and downloads.
    pub fn transfer_bytes(&self) -> usize {
        self.memory_bytes / 8
    }

    /// For the state of streams and continuous queries that is kept in memory.
    pub fn streams_bytes(&self) -> usize {
        self.memory_bytes / 4
    }

    pub fn vertices_bytes(&self) -> usize {
        self.memory_bytes - self.channel_bytes() - self.transfer_bytes()
    }

    /// `key` is one of [`Limits::NAMES`].
    pub fn set(&mut self, key: &str, value: &str) -> Result<(), Error> {
        let invalid =
            |wanted: &str| Error::Invalid(format!("`{key}` must be {wanted}, not `{value}`"));
        let number = |least: usize, most: usize| {
            let number = value.parse().ok().filter(|number| (least..=most).contains(number));
            number.ok_or_else(|| invalid(&format!("a number from {least} to {most}")))
        };
        let size = |least: u64| {
            let bytes = value.parse::<ByteSize>().ok().map(|size| size.as_u64());
            let bytes = bytes.filter(|bytes| (least..1 << 56).contains(bytes));
            bytes.ok_or_else(|| invalid(&format!("a size of {}MiB or more", least >> 20)))
        };
        match key {
            "slots" => self.slots = Some(number(1, MAX_SLOTS)?),
            "stream_cores" => {
                let share = value.parse().ok().filter(|it: &f64| *it >= 0.01);
                let share = share.ok_or_else(|| invalid("a number of cores, 0.01 or more"))?;
                self.stream_cores = share.min(cores() as f64);
            }
            "stream_bandwidth" => {
                let bytes = value.strip_suffix("/s").unwrap_or(value).parse::<ByteSize>().ok();
                let bytes = bytes.map(|it| it.as_u64()).filter(|it| *it >= 1000);
                let wanted = || invalid("bytes a second, 1kB or more");
                self.stream_bandwidth = Some(bytes.ok_or_else(wanted)?);
            }
            "max_jobs" => self.max_jobs = number(1, MAX_JOBS)?,
            "max_queued" => self.max_queued = number(0, MAX_JOBS)?,
            "allow_programs" => {
                self.allows_programs =
                    value.to_lowercase().parse().map_err(|_| invalid("true or false"))?
            }
            "allow_folders" => {
                self.allowed_folders =
                    std::env::split_paths(value).filter(|_| !value.is_empty()).collect();
                let are_whole = self.allowed_folders.iter().all(|folder| folder.is_absolute());
                are_whole
                    .then_some(())
                    .ok_or_else(|| invalid("paths from `/`, with `:` between them"))?
            }
            "max_connections" => self.max_connections = number(1, MAX_CONNECTIONS)?,
            "max_body" => self.max_body_bytes = size(1 << 20)?,
            "client_timeout" => {
                let span = humantime::parse_duration(value).ok();
                let span = span.filter(|span| (1..=24 * 3600).contains(&span.as_secs()));
                self.client_timeout = span.ok_or_else(|| invalid("a duration from 1s to 24h"))?
            }
            _ => self.memory_bytes = size(MIN_MEMORY_BYTES)? as usize,
        }
        Ok(())
    }
}

//! The settings that belong to one node, and not to its swarm.

use bytesize::ByteSize;
use dunlin_placement::Error;
use sysinfo::{MemoryRefreshKind, RefreshKind, System};

const MIN_MEMORY_BYTES: u64 = 16 << 20;
const MAX_SLOTS: usize = 4096;
const MAX_JOBS: usize = 10_000;
/// Unless told otherwise, a node has no more slots than it has this much memory for.
const SLOT_BYTES: usize = 128 << 20;

#[derive(Debug, Clone, Copy)]
pub struct Limits {
    pub memory_bytes: usize,
    slots: Option<usize>,
    pub max_jobs: usize,
    pub max_queued: usize,
    #[cfg_attr(not(feature = "query"), allow(dead_code))]
    pub allows_programs: bool,
}

impl Limits {
    pub const NAMES: [&str; 5] = ["memory", "slots", "max_jobs", "max_queued", "allow_programs"];

    /// Half the memory of the machine, or of the container.
    pub fn of_this_machine() -> Self {
        let memory = RefreshKind::nothing().with_memory(MemoryRefreshKind::nothing().with_ram());
        let system = System::new_with_specifics(memory);
        let bytes = system.cgroup_limits().map_or(system.total_memory(), |c| c.total_memory);
        Self {
            memory_bytes: (bytes / 2).max(MIN_MEMORY_BYTES) as usize,
            slots: None,
            max_jobs: 32,
            max_queued: 1024,
            allows_programs: false,
        }
    }

    pub fn slots(&self) -> usize {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        self.slots.unwrap_or((self.memory_bytes / SLOT_BYTES).clamp(1, cores))
    }

    /// The rest is divided among the vertices.
    pub fn channel_bytes(&self) -> usize {
        self.memory_bytes / 4
    }

    /// `key` is one of [`Limits::NAMES`].
    pub fn set(&mut self, key: &str, value: &str) -> Result<(), Error> {
        let invalid =
            |wanted: &str| Error::Invalid(format!("`{key}` must be {wanted}, not `{value}`"));
        let number = |least: usize, most: usize| {
            let number = value.parse().ok().filter(|number| (least..=most).contains(number));
            number.ok_or_else(|| invalid(&format!("a number from {least} to {most}")))
        };
        match key {
            "slots" => self.slots = Some(number(1, MAX_SLOTS)?),
            "max_jobs" => self.max_jobs = number(1, MAX_JOBS)?,
            "max_queued" => self.max_queued = number(0, MAX_JOBS)?,
            "allow_programs" => {
                self.allows_programs =
                    value.to_lowercase().parse().map_err(|_| invalid("true or false"))?
            }
            _ => {
                let bytes = value.parse::<ByteSize>().ok().map(|size| size.as_u64());
                let bytes = bytes.filter(|bytes| (MIN_MEMORY_BYTES..1 << 56).contains(bytes));
                self.memory_bytes =
                    bytes.ok_or_else(|| invalid("a size of 16MiB or more"))? as usize;
            }
        }
        Ok(())
    }
}

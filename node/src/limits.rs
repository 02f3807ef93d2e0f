//! The settings that belong to one node, and not to its swarm.

use bytesize::ByteSize;
use dunlin_placement::Error;
use sysinfo::{MemoryRefreshKind, RefreshKind, System};

const MIN_MEMORY_BYTES: u64 = 16 << 20;
const MAX_SLOTS: usize = 4096;

#[derive(Debug, Clone, Copy)]
pub struct Limits {
    pub memory_bytes: usize,
    pub slots: usize,
}

impl Limits {
    pub const NAMES: [&str; 2] = ["memory", "slots"];

    /// Half the memory of the machine, or of the container, and a slot for each core.
    pub fn of_this_machine() -> Self {
        let memory = RefreshKind::nothing().with_memory(MemoryRefreshKind::nothing().with_ram());
        let system = System::new_with_specifics(memory);
        let bytes = system.cgroup_limits().map_or(system.total_memory(), |c| c.total_memory);
        Self {
            memory_bytes: (bytes / 2).max(MIN_MEMORY_BYTES) as usize,
            slots: std::thread::available_parallelism().map_or(1, usize::from),
        }
    }

    /// `key` is one of [`Limits::NAMES`].
    pub fn set(&mut self, key: &str, value: &str) -> Result<(), Error> {
        let invalid = |wanted| Error::Invalid(format!("`{key}` must be {wanted}, not `{value}`"));
        if key == "memory" {
            let bytes = value.parse::<ByteSize>().ok().map(|size| size.as_u64());
            let bytes = bytes.filter(|bytes| (MIN_MEMORY_BYTES..1 << 56).contains(bytes));
            self.memory_bytes = bytes.ok_or_else(|| invalid("a size of 16MiB or more"))? as usize;
        } else {
            let slots = value.parse().ok().filter(|slots| (1..=MAX_SLOTS).contains(slots));
            self.slots = slots.ok_or_else(|| invalid("a number from 1 to 4096"))?;
        }
        Ok(())
    }
}

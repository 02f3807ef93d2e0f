//! The edges of a peer. Each trait has one real implementation here, and one in the simulator.

mod clock;
mod disk;
mod index;
mod network;
mod sled_index;

pub use clock::{Clock, SystemClock, Timestamp};
pub use disk::{Disk, DiskFile, FolderDisk};
pub use index::{Index, IndexChange, KeyRange, MemoryIndex, for_each_row};
pub use network::{Lane, Network, Packet};
pub use sled_index::SledIndex;

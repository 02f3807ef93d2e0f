//! A vertex's output: a run of messages for each partition, kept on its node until the job ends.
//!
//! ```text
//! partition = (length: u32 LE | message)…
//! ```
//!
//! Channels are never synced or copied. Losing one costs a rerun of its vertex.

mod read;
mod write;

use std::ops::Range;

use dunlin_gossip::{Call, seam::Lane};
use serde::{Deserialize, Serialize};

pub use self::{
    read::{Lost, messages},
    write::{ChannelSpace, Channels},
};
use crate::{JobId, task::Attempt};

const FETCH_BYTES: u64 = 512 << 10;
const SMALL_FETCH_BYTES: u64 = 64 << 10;

/// Answered with `bytes` of `partitions`, laid end to end, as bulk. It stops where they do.
#[derive(Clone, Serialize, Deserialize)]
pub struct Fetch {
    pub job: JobId,
    pub attempt: Attempt,
    pub partitions: Range<usize>,
    pub bytes: Range<u64>,
}

impl Call for Fetch {
    const METHOD: &'static str = "channel.fetch";
    type Reply = Result<(), String>;

    fn lane(&self) -> Lane {
        match self.bytes.end - self.bytes.start {
            ..=SMALL_FETCH_BYTES => Lane::Direct,
            _ => Lane::Bulk,
        }
    }
}

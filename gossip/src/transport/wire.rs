//! A packet on a stream: `frame length: u32 | bulk length: u32 | frame | bulk`, little-endian.
//!
//! The lengths are what tell a whole packet from one whose sender died.

use std::io;

use bytes::Bytes;
use futures::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::{Refusal, seam::Packet};

pub const MAX_FRAME_BYTES: usize = 4 << 20;
pub const MAX_BULK_BYTES: usize = 32 << 20;
/// Bulk of up to this size leaves in one write with its frame.
const JOINED_BYTES: usize = 8 << 10;

pub fn check_sizes(frame: usize, bulk: usize) -> Result<(), Refusal> {
    for (part, size, limit) in [("frame", frame, MAX_FRAME_BYTES), ("bulk", bulk, MAX_BULK_BYTES)] {
        if size > limit {
            let cause = format!("its {part} has {size} bytes, and the limit is {limit}");
            return Err(Refusal::Unreadable(cause));
        }
    }
    Ok(())
}

/// The lengths of a packet that has not been read yet, known to be within the limits.
pub struct Lengths {
    frame: u32,
    bulk: u32,
}

impl Lengths {
    pub async fn read(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<Result<Self, Refusal>> {
        let mut header = [0; 8];
        stream.read_exact(&mut header).await?;
        let header = u64::from_le_bytes(header);
        let (frame, bulk) = (header as u32, (header >> 32) as u32);
        Ok(check_sizes(frame as usize, bulk as usize).map(|()| Self { frame, bulk }))
    }

    pub fn bulk(&self) -> u32 {
        self.bulk
    }

    pub async fn read_packet(self, stream: &mut (impl AsyncRead + Unpin)) -> io::Result<Packet> {
        let frame = read_bytes(stream, self.frame).await?;
        Ok(Packet { frame, bulk: read_bytes(stream, self.bulk).await? })
    }
}

async fn read_bytes(stream: &mut (impl AsyncRead + Unpin), length: u32) -> io::Result<Bytes> {
    let mut bytes = vec![0; length as usize];
    stream.read_exact(&mut bytes).await?;
    Ok(bytes.into())
}

pub async fn write(stream: &mut (impl AsyncWrite + Unpin), packet: &Packet) -> io::Result<()> {
    check_sizes(packet.frame.len(), packet.bulk.len()).map_err(io::Error::other)?;
    let header = packet.frame.len() as u64 | (packet.bulk.len() as u64) << 32;
    // Each write is a frame of yamux, which costs more than copying a few bytes.
    let (near, far) =
        packet.bulk.split_at(if packet.bulk.len() <= JOINED_BYTES { packet.bulk.len() } else { 0 });
    stream.write_all(&[&header.to_le_bytes()[..], &packet.frame, near].concat()).await?;
    stream.write_all(far).await?;
    stream.flush().await
}

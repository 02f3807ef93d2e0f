//! What lies between a file's bytes and its text: compression, an encoding, and a kind of line end.

use std::{
    borrow::Cow,
    cell::Cell,
    io::{self, BufRead, Read},
    rc::Rc,
};

use bytes::Bytes;
use encoding_rs::{Encoding, UTF_8};
use encoding_rs_io::DecodeReaderBytesBuilder;
use futures::{StreamExt, TryStreamExt, stream::BoxStream};
use serde::{Deserialize, Serialize};
use tokio::runtime::Handle;

use crate::{Error, bridge};

const CHUNK_BYTES: u64 = 1 << 20;
/// Text shrinks tenfold or so. Past this factor, and the allowance, a file is taken for a bomb.
pub const MAX_INFLATION: u64 = 250;
const INFLATION_ALLOWANCE_BYTES: u64 = 32 << 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Packing {
    Gzip,
    Zstd,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Layout {
    pub packing: Option<Packing>,
    pub max_inflation: u64,
    pub encoding: String,
    pub line_end: u8,
}

impl Packing {
    pub fn of(front: &[u8]) -> Option<Self> {
        match front {
            [0x1f, 0x8b, ..] => Some(Self::Gzip),
            // The second is a skippable frame, with which pzstd begins its files.
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50, 0x2a, 0x4d, 0x18, ..] => Some(Self::Zstd),
            _ => None,
        }
    }

    /// It reads every member, or frame, to the end of the file.
    pub fn unpack<'a>(self, packed: impl BufRead + 'a) -> io::Result<Box<dyn Read + 'a>> {
        Ok(match self {
            Self::Gzip => Box::new(flate2::bufread::MultiGzDecoder::new(packed)),
            Self::Zstd => Box::new(zstd::Decoder::with_buffer(packed)?),
        })
    }
}

pub fn unreadable(error: io::Error) -> Error {
    match error.downcast::<Error>() {
        Ok(beneath) => beneath,
        Err(error) => {
            Error::Failed(format!("it is cut short or damaged, and cannot be unpacked: {error}"))
        }
    }
}

/// A stream of bytes for a thread that may wait, which counts what has been taken.
struct Blocking {
    chunks: BoxStream<'static, Result<Bytes, Error>>,
    rest: Bytes,
    taken: Rc<Cell<u64>>,
}

impl Read for Blocking {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.rest.is_empty() {
            match Handle::current().block_on(self.chunks.try_next()).map_err(io::Error::other)? {
                Some(chunk) => self.rest = chunk,
                None => return Ok(0),
            }
        }
        let length = buffer.len().min(self.rest.len());
        buffer[..length].copy_from_slice(&self.rest.split_to(length));
        self.taken.set(self.taken.get() + length as u64);
        Ok(length)
    }
}

impl Layout {
    pub fn encoding(&self) -> &'static Encoding {
        Encoding::for_label(self.encoding.as_bytes()).unwrap_or(UTF_8)
    }

    /// In such an encoding a byte of a character may look like a quote or a line end.
    pub fn is_transcoded(&self) -> bool {
        self.encoding() != UTF_8 && !self.encoding().is_single_byte()
    }

    pub fn is_streamed(&self) -> bool {
        self.packing.is_some() || self.is_transcoded()
    }

    /// Makes text of each record, and says whether some of its bytes were no characters.
    pub fn record_decoder(&self) -> impl Fn(&[u8]) -> (Cow<'_, str>, bool) + Send + use<> {
        let encoding = if self.is_transcoded() { UTF_8 } else { self.encoding() };
        // Files that were appended to one another each bring their own byte order mark.
        move |record| encoding.decode_with_bom_removal(record)
    }

    /// The whole file, as bytes that can be cut into records.
    pub fn stream(
        &self,
        chunks: BoxStream<'static, Result<Bytes, Error>>,
    ) -> BoxStream<'static, Result<Bytes, Error>> {
        let (layout, chunks) = (self.clone(), chunks.fuse().boxed());
        bridge::from_thread(move |send| {
            let (taken, mut given) = (Rc::new(Cell::new(0)), 0);
            let stored =
                io::BufReader::new(Blocking { chunks, rest: Bytes::new(), taken: taken.clone() });
            let mut text = match layout.packing {
                Some(packing) => packing.unpack(stored).map_err(unreadable)?,
                None => Box::new(stored),
            };
            if layout.is_transcoded() {
                text = Box::new(
                    DecodeReaderBytesBuilder::new().encoding(Some(layout.encoding())).build(text),
                );
            }
            loop {
                let mut chunk = Vec::with_capacity(CHUNK_BYTES as usize);
                given +=
                    text.by_ref().take(CHUNK_BYTES).read_to_end(&mut chunk).map_err(unreadable)?
                        as u64;
                if given.saturating_sub(INFLATION_ALLOWANCE_BYTES)
                    > layout.max_inflation.saturating_mul(taken.get())
                {
                    return Err(Error::Failed(format!(
                        "it inflates more than {0} times; if that is right, give the extractor a max_inflation above {0}",
                        layout.max_inflation
                    )));
                } else if chunk.is_empty() || !send(chunk.into()) {
                    return Ok(());
                }
            }
        })
    }
}

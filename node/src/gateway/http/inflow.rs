//! A request's body on its way in: decompressed, bounded, and given room.

use std::{io, pin::Pin, sync::Arc};

use async_compression::tokio::bufread::{GzipDecoder, ZstdDecoder};
use axum::extract::Request;
use futures::TryStreamExt;
use http::{StatusCode, header};
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio_util::io::StreamReader;

use super::problem::{Problem, Reply};
use crate::{
    Files, Writer,
    error::Doing,
    gateway::{
        Shared,
        headers::text,
        room::{FREE_BYTES, Place},
        visit::{Breach, Visit},
    },
};

const DECODED_AT_ONCE_BYTES: usize = 64 << 10;
pub const MAX_JSON_BYTES: u64 = 16 << 20;
/// 8 MiB, as RFC 9659 has it for HTTP. The format would let a client ask for gigabytes.
const MAX_ZSTD_WINDOW_LOG: u32 = 23;

/// A request's body, with its `Content-Encoding` undone.
pub struct Inflow {
    bytes: Pin<Box<dyn AsyncBufRead + Send>>,
    /// Unless it was compressed, or is chunked.
    pub length: Option<u64>,
    visit: Arc<Visit>,
}

fn unreadable(error: io::Error) -> Problem {
    Problem::invalid(format!("the body cannot be read: {error}"))
}

impl Inflow {
    pub fn of(request: Request) -> Reply<Self> {
        let (visit, length) =
            (Visit::of(request.extensions()), http_body::Body::size_hint(request.body()).exact());
        let coding = text(request.headers(), header::CONTENT_ENCODING)
            .unwrap_or_default()
            .trim()
            .to_lowercase();
        let raw =
            StreamReader::new(request.into_body().into_data_stream().map_err(io::Error::other));
        let bytes: Pin<Box<dyn AsyncBufRead + Send>> = match coding.as_str() {
            "" | "identity" => return Ok(Self { bytes: Box::pin(raw), length, visit }),
            "gzip" | "x-gzip" => {
                let mut decoder = GzipDecoder::new(raw);
                decoder.multiple_members(true);
                Box::pin(BufReader::with_capacity(DECODED_AT_ONCE_BYTES, decoder))
            }
            "zstd" => {
                let window =
                    async_compression::zstd::DParameter::window_log_max(MAX_ZSTD_WINDOW_LOG);
                let mut decoder = ZstdDecoder::with_params(raw, &[window]);
                decoder.multiple_members(true);
                Box::pin(BufReader::with_capacity(DECODED_AT_ONCE_BYTES, decoder))
            }
            _ => {
                return Err(Problem::new(
                    StatusCode::UNSUPPORTED_MEDIA_TYPE,
                    "invalid",
                    "a body is plain, gzip or zstd",
                ));
            }
        };
        Ok(Self { bytes, length: None, visit })
    }

    pub async fn whole(self, most_bytes: u64, what: &str) -> Reply<Vec<u8>> {
        let mut bytes = Vec::new();
        self.bytes.take(most_bytes + 1).read_to_end(&mut bytes).await.map_err(unreadable)?;
        match bytes.len() as u64 > most_bytes {
            true => Err(Problem::new(
                StatusCode::PAYLOAD_TOO_LARGE,
                "too_large",
                format!("{what} is at most {} MiB", most_bytes >> 20),
            )),
            false => Ok(bytes),
        }
    }

    /// Whether it still begins like gzip or zstd.
    pub async fn is_packed(&mut self) -> Reply<bool> {
        let front = self.bytes.fill_buf().await.map_err(unreadable)?;
        Ok(front.starts_with(b"\x1f\x8b") || front.starts_with(b"\x28\xb5\x2f\xfd"))
    }

    /// Returns its last byte. `most_bytes` holds for it as it is decoded too.
    pub async fn pour(mut self, writer: &mut Writer, most_bytes: u64) -> Reply<Option<u8>> {
        let (mut length, mut last) = (0, None);
        while let chunk @ [.., end] = self.bytes.fill_buf().await.map_err(unreadable)? {
            let taken = chunk.len();
            (length, last) = (length + taken as u64, Some(*end));
            if length > most_bytes {
                return Err(Breach::TooLarge(most_bytes).into());
            }
            writer.write(chunk).await?;
            self.bytes.consume(taken);
            self.visit.passed_on();
        }
        Ok(last)
    }

    /// Waits for room to write it to `path`. `times_held` is how many whole copies of it, each of up
    /// to [`MAX_JSON_BYTES`], the caller keeps in memory.
    pub async fn admit(
        &mut self,
        shared: &Shared,
        files: Files,
        path: &str,
        times_held: usize,
    ) -> Reply<(Files, Place)> {
        // A key that may not write takes no room from those that may.
        let path = files.writable(path)?;
        // Most that come packed are a few lines, and should not wait behind large ones.
        if self.length.is_none() {
            let mut front = Vec::new();
            (&mut self.bytes)
                .take(FREE_BYTES as u64 + 1)
                .read_to_end(&mut front)
                .await
                .map_err(unreadable)?;
            self.length = (front.len() <= FREE_BYTES).then_some(front.len() as u64);
            let rest = std::mem::replace(&mut self.bytes, Box::pin(tokio::io::empty()));
            self.bytes = Box::pin(io::Cursor::new(front).chain(rest));
        }
        let window = self.length.map_or(1 << MAX_ZSTD_WINDOW_LOG, |_| 0);
        let held = times_held * self.length.unwrap_or(u64::MAX).min(MAX_JSON_BYTES) as usize;
        let room = shared.room.for_transfer_and(&files, self.length, |_| window + held).await;
        Ok(room.doing(format_args!("write {path}"))?)
    }
}

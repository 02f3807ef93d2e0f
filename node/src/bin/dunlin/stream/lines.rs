//! A file or a pipe, in batches of whole lines.

use std::{
    io::{self, Read},
    time::Duration,
};

use anyhow::{Result, bail};
use encoding_rs_io::DecodeReaderBytesBuilder;
use tokio::{
    sync::mpsc,
    time::{Instant, timeout_at},
};

const CHUNK_BYTES: usize = 64 << 10;
const BATCH_BYTES: usize = 8 << 20;
/// A batch ends when its input pauses for so long, or when it is so old.
const MAX_PAUSE: Duration = Duration::from_millis(5);
const MAX_AGE: Duration = Duration::from_millis(25);

pub struct Lines {
    chunks: mpsc::Receiver<io::Result<Vec<u8>>>,
    /// What has been read and not returned, and the number of its first line.
    text: Vec<u8>,
    line: u64,
}

pub struct Batch {
    pub text: Vec<u8>,
    pub first_line: u64,
    pub has_more: bool,
}

impl Lines {
    pub fn of(input: impl Read + Send + 'static) -> Self {
        let (sender, chunks) = mpsc::channel(BATCH_BYTES / CHUNK_BYTES);
        std::thread::spawn(move || {
            let mut input = DecodeReaderBytesBuilder::new().utf8_passthru(true).build(input);
            let mut buffer = vec![0; CHUNK_BYTES];
            loop {
                let chunk = input.read(&mut buffer).map(|length| buffer[..length].to_vec());
                if chunk.as_ref().is_ok_and(Vec::is_empty) || sender.blocking_send(chunk).is_err() {
                    return;
                }
            }
        });
        Self { chunks, text: Vec::new(), line: 1 }
    }

    /// `None` at the end. The batch is empty if no line has come within `patience`.
    pub async fn next(&mut self, patience: Duration) -> Result<Option<Batch>> {
        let (mut deadline, mut last, mut has_ended) = (Instant::now() + patience, None, false);
        while self.text.len() < BATCH_BYTES && !has_ended {
            let Ok(chunk) = timeout_at(deadline, self.chunks.recv()).await else { break };
            has_ended = chunk.is_none();
            self.text.extend(chunk.transpose()?.unwrap_or_default());
            let now = Instant::now();
            deadline = (now + MAX_PAUSE).min(*last.get_or_insert(now + MAX_AGE));
        }
        let whole = if has_ended {
            self.text.len()
        } else {
            memchr::memrchr(b'\n', &self.text).map_or(0, |end| end + 1)
        };
        if whole == 0 && self.text.len() >= BATCH_BYTES {
            bail!("line {} is longer than 8 MiB; each event goes on a line of its own", self.line);
        }
        let (rest, first_line) = (self.text.split_off(whole), self.line);
        let text = std::mem::replace(&mut self.text, rest);
        self.line += memchr::memchr_iter(b'\n', &text).count() as u64;
        Ok((!has_ended || whole > 0).then(|| Batch {
            text,
            first_line,
            has_more: !self.chunks.is_empty(),
        }))
    }
}

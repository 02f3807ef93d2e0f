//! s3s holds each chunk of an `aws-chunked` body whole, and Go's SDK sends a whole object as one.
//! Where chunks are not signed their framing is free to change, so it is made finer on the way in.

use std::io;

use axum::{body::Body, extract::Request};
use futures::{TryStreamExt, stream};
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt};
use tokio_util::io::StreamReader;

use crate::gateway::headers::text;

const MAX_LINE_BYTES: u64 = 32;

#[derive(Clone, Copy)]
enum At {
    Size,
    /// With so many bytes of the chunk left.
    Data(usize),
    Trailer,
}

pub fn refine(request: &mut Request) {
    if text(request.headers(), "x-amz-content-sha256") == Some("STREAMING-UNSIGNED-PAYLOAD-TRAILER")
    {
        let body = std::mem::take(request.body_mut()).into_data_stream().map_err(io::Error::other);
        let pieces =
            stream::try_unfold((StreamReader::new(body), At::Size), |(mut body, at)| async move {
                io::Result::Ok(next(&mut body, at).await?.map(|(piece, at)| (piece, (body, at))))
            });
        *request.body_mut() = Body::from_stream(pieces);
    }
}

async fn line(body: &mut (impl AsyncBufRead + Unpin)) -> io::Result<String> {
    let mut line = String::new();
    body.take(MAX_LINE_BYTES).read_line(&mut line).await?;
    line.strip_suffix("\r\n").map(String::from).ok_or_else(garbled)
}

fn garbled() -> io::Error {
    io::Error::other("its chunks are garbled or cut short")
}

async fn next(
    body: &mut (impl AsyncBufRead + Unpin),
    mut at: At,
) -> io::Result<Option<(Vec<u8>, At)>> {
    loop {
        at = match at {
            At::Size => {
                match usize::from_str_radix(&line(body).await?, 16).map_err(|_| garbled())? {
                    0 => return Ok(Some(("0\r\n".into(), At::Trailer))),
                    size => At::Data(size),
                }
            }
            At::Data(0) => line(body).await?.is_empty().then_some(At::Size).ok_or_else(garbled)?,
            At::Data(left) => {
                let arrived = body.fill_buf().await?;
                let taken =
                    Some(arrived.len().min(left)).filter(|it| *it > 0).ok_or_else(garbled)?;
                let chunk =
                    [format!("{taken:x}\r\n").as_bytes(), &arrived[..taken], b"\r\n"].concat();
                body.consume(taken);
                return Ok(Some((chunk, At::Data(left - taken))));
            }
            At::Trailer => {
                let rest = body.fill_buf().await?.to_vec();
                body.consume(rest.len());
                return Ok((!rest.is_empty()).then_some((rest, at)));
            }
        }
    }
}

//! A file as an object: its ETag, and what S3 keeps in its label.

use std::{
    ops::Range,
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use dunlin_gossip::codec;
use dunlin_placement::{FilePath, Fingerprint, Snapshot, Summary};
use http::{HeaderMap, header};
use s3s::{
    S3Result,
    dto::{ETag, Timestamp},
    s3_error,
};
use serde::{Deserialize, Serialize};

use super::{Caller, checksum::Checksum, error::ForS3, tags::Tags};
use crate::gateway::headers::text;

pub const CONTENT_HEADERS: [&str; 6] = [
    "cache-control",
    "content-disposition",
    "content-encoding",
    "content-language",
    "content-type",
    "expires",
];
const MAX_METADATA_BYTES: usize = 2 << 10;
const MAX_HEADERS_BYTES: usize = 8 << 10;

/// The label of a file that S3 has written. Any other file has the default.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Traits {
    /// Content headers and user metadata, as they came.
    pub headers: Vec<(String, Bytes)>,
    pub tags: Tags,
    /// It holds for as long as the file's fingerprint does.
    pub making: Making,
}

/// How the bytes were uploaded.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Making {
    pub checksum: Option<Checksum>,
    /// Of a multipart upload: its id, and each part's length and checksum.
    pub upload: Option<String>,
    pub parts: Vec<(u64, Option<Checksum>)>,
}

impl Traits {
    pub fn of_request(headers: &HeaderMap) -> S3Result<Self> {
        let tags = Tags::of_header(text(headers, "x-amz-tagging").unwrap_or_default())?;
        let (mut kept, mut metadata_bytes) = (Vec::new(), 0);
        for (name, value) in headers {
            let (own, mut value) =
                (name.as_str().strip_prefix("x-amz-meta-"), value.as_bytes().to_vec());
            metadata_bytes += own.map_or(0, |own| own.len() + value.len());
            if name == header::CONTENT_ENCODING {
                // That one is of the request, and not of the object.
                let codings = value
                    .split(|byte| *byte == b',')
                    .filter(|it| it.trim_ascii() != b"aws-chunked");
                value = codings.collect::<Vec<_>>().join(&b',').trim_ascii().into();
            }
            if own.is_some() || CONTENT_HEADERS.contains(&name.as_str()) && !value.is_empty() {
                kept.push((name.to_string(), Bytes::from(value)));
            }
        }
        let all_bytes: usize = kept.iter().map(|(name, value)| name.len() + value.len()).sum();
        if metadata_bytes > MAX_METADATA_BYTES || all_bytes > MAX_HEADERS_BYTES {
            return Err(s3_error!(
                MetadataTooLarge,
                "user metadata is at most 2 KiB, and 8 KiB with the content headers"
            ));
        }
        Ok(Self { headers: kept, tags, making: Making::default() })
    }

    pub fn label(&self) -> Bytes {
        codec::encode(self)
    }
}

/// The MD5 that S3 has worked out, where that still holds. Any other file gets a tag that changes
/// with its bytes, and looks like that of a multipart upload, so that no client takes it for an MD5.
pub fn etag(path: &FilePath, file: &Summary) -> ETag {
    etag_of(
        file.fingerprint
            .unwrap_or_else(|| stand_in(path, file.generation.0, file.start..file.size)),
    )
}

/// For a file that has no fingerprint. Within a generation, offsets always hold the same bytes (G3).
pub fn stand_in(path: &FilePath, generation: u64, bytes: Range<u64>) -> Fingerprint {
    let (mut hasher, mut digest) = (blake3::Hasher::new(), [0; 16]);
    hasher.update([generation, bytes.start, bytes.end].map(u64::to_le_bytes).as_flattened());
    hasher.update(path.as_str().as_bytes()).finalize_xof().fill(&mut digest);
    Fingerprint { digest, parts: 1 }
}

pub fn etag_of(Fingerprint { digest, parts }: Fingerprint) -> ETag {
    ETag::Strong(hex::encode(digest) + &if parts > 0 { format!("-{parts}") } else { String::new() })
}

/// Of a file that was trimmed, what is left.
pub fn length(file: &Summary) -> u64 {
    file.size - file.start
}

/// In whole seconds, since clients compare it with dates from headers.
pub fn modified(file: &Summary) -> Timestamp {
    (SystemTime::UNIX_EPOCH + Duration::from_secs(file.modified.0 / 1000)).into()
}

pub struct Object {
    pub snapshot: Snapshot,
    pub traits: Traits,
}

impl Caller {
    pub(super) async fn find(&self, path: &FilePath) -> S3Result<Option<Object>> {
        let Some(snapshot) = self.files().snapshot(path).await.for_s3()? else { return Ok(None) };
        let mut traits: Traits = match self.files().label(&snapshot).await.for_s3()? {
            label if label.is_empty() => Traits::default(),
            label => codec::decode(&label).map_err(|error| {
                s3_error!(InternalError, "its metadata cannot be read: {error}")
            })?,
        };
        if snapshot.summary.fingerprint.is_none() {
            traits.making = Making::default();
        }
        Ok(Some(Object { snapshot, traits }))
    }

    pub(super) async fn object(&self, bucket: &str, key: &str) -> S3Result<Object> {
        match self.find(&self.readable(bucket, key)?).await? {
            Some(object) => Ok(object),
            None => self
                .require_bucket(bucket)
                .await
                .and(Err(s3_error!(NoSuchKey, "there is no such object"))),
        }
    }
}

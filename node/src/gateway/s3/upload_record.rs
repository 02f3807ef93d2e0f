//! What is kept of an unfinished multipart upload.
//!
//! The record is the file `/.dunlin/uploads/BUCKET/ID`, which expires after `upload_retention`. Its
//! label is the upload's [`Plan`], and each [`Part`] is appended to it, encoded.

use std::collections::BTreeMap;

use dunlin_gossip::{codec, seam::Timestamp};
use dunlin_placement::{
    Attributes, Condition, Error as Cause, FilePath, Fingerprint, Intent, Listed, Payload, Snapshot,
};
use futures::{FutureExt, TryStreamExt};
use s3s::{
    S3Result,
    dto::{ChecksumAlgorithm, ChecksumType, ETag},
    s3_error,
};
use serde::{Deserialize, Serialize};

use super::{
    Caller,
    checksum::{self, Algorithm, Checksum},
    error::ForS3,
    object::{Traits, etag_of},
};
use crate::gateway::room::Place;

const FOLDER: &str = "/.dunlin/uploads/";
/// Room for each of 10,000 parts many times over.
const MAX_RECORD_BYTES: u64 = 32 << 20;
const MAX_LISTED: usize = 10_000;
const READ_AT_ONCE: usize = 32;

/// What was settled when the upload was created.
#[derive(Clone, Serialize, Deserialize)]
pub struct Plan {
    pub path: FilePath,
    /// The write that is open in that file's head, for which every part's extents are stored.
    pub intent: Intent,
    pub traits: Traits,
    pub time: Timestamp,
    /// The algorithm, and whether the object's checksum is of its bytes (`FULL_OBJECT`) rather than
    /// of its parts' checksums (`COMPOSITE`).
    pub checksum: Option<(Algorithm, bool)>,
}

#[derive(Serialize, Deserialize)]
pub struct Part {
    pub number: i32,
    pub time: Timestamp,
    pub length: u64,
    pub md5: [u8; 16],
    pub checksum: Checksum,
    pub payload: Payload,
}

impl Part {
    pub fn etag(&self) -> ETag {
        etag_of(Fingerprint { digest: self.md5, parts: 0 })
    }
}

pub struct Record {
    pub file: Snapshot,
    pub plan: Plan,
}

impl Record {
    pub fn id(&self) -> &str {
        self.file.path.as_str().rsplit('/').next().unwrap_or_default()
    }
}

impl Plan {
    pub fn checksum_fields(&self) -> (Option<ChecksumAlgorithm>, Option<ChecksumType>) {
        self.checksum
            .map(|(algorithm, is_whole)| (algorithm.to_string().into(), checksum::kind(is_whole)))
            .unzip()
    }
}

fn garbled(error: codec::DecodeError) -> Cause {
    Cause::Damaged(format!("the upload's record cannot be read: {error}"))
}

impl Caller {
    /// Returns its id. Ids sort by when they were made.
    pub(super) async fn open_record(&self, bucket: &str, plan: &Plan) -> Result<String, Cause> {
        let (env, files) = (&self.peer.store.rpc().env, self.files());
        let id = format!("{:012x}{}", plan.time.0, hex::encode(env.random::<[u8; 12]>()));
        let (path, ttl) = (
            format!("{FOLDER}{bucket}/{id}").parse()?,
            self.peer.store.ring().settings.upload_retention,
        );
        let empty = files
            .payload(&path, &[], Attributes { ttl: Some(ttl), ..Attributes::default() })
            .await?;
        files
            .put(&path, empty.labelled(codec::encode(plan), None)?, Condition::Always)
            .await
            .map(|_| id)
    }

    async fn record_at(&self, path: FilePath) -> Result<Option<Record>, Cause> {
        let Some(file) = self.files().snapshot(&path).await? else { return Ok(None) };
        let plan = codec::decode(&self.files().label(&file).await?).map_err(garbled)?;
        Ok(Some(Record { file, plan }))
    }

    /// Only by way of its object's `path`, so that an id alone is of no use to another key.
    pub(super) async fn record(&self, bucket: &str, path: &FilePath, id: &str) -> S3Result<Record> {
        let place = format!("{FOLDER}{bucket}/{id}").parse().map_err(|_| Cause::Closed).for_s3()?;
        let record = self.record_at(place).await.for_s3()?;
        record.filter(|record| record.plan.path == *path).ok_or(Cause::Closed).for_s3()
    }

    pub(super) async fn uploads_in(&self, bucket: &str) -> S3Result<Vec<Record>> {
        let listing = futures::StreamExt::take(
            self.files().list(&format!("{FOLDER}{bucket}/"), true),
            MAX_LISTED + 1,
        );
        let read =
            |listed: Listed| async move { self.record_at(listed.name().parse()?).await }.boxed();
        let records: Vec<_> =
            listing.map_ok(read).try_buffered(READ_AT_ONCE).try_collect().boxed().await.for_s3()?;
        match records.len() {
            ..=MAX_LISTED => Ok(records.into_iter().flatten().collect()),
            _ => Err(s3_error!(
                InvalidRequest,
                "the bucket has over {MAX_LISTED} unfinished uploads; they expire after `upload_retention`"
            )),
        }
    }

    pub(super) async fn add_part(
        &self,
        Record { file, .. }: &Record,
        part: &Part,
    ) -> Result<(), Cause> {
        if file.summary.size > MAX_RECORD_BYTES {
            return Err(Cause::Invalid("the upload's parts have been replaced too often".into()));
        }
        let entry =
            self.files().payload(&file.path, &codec::encode(part), Attributes::default()).await?;
        match self
            .files()
            .append_if(&file.path, entry, Condition::IfGeneration(file.summary.generation))
            .await
        {
            Err(Cause::NotFound) => Err(Cause::Closed),
            outcome => outcome.map(drop),
        }
    }

    /// The last one of each number.
    pub(super) async fn parts(
        &self,
        record: &Record,
    ) -> Result<(BTreeMap<i32, Part>, Place), Cause> {
        let size = record.file.summary.size;
        let (_, place) = self
            .shared
            .room
            .for_transfer_and(&self.peer.files(), Some(size), |_| 3 * size as usize)
            .await?;
        let bytes =
            self.files().read(&record.file, 0..u64::MAX).try_collect::<Vec<_>>().await?.concat();
        let (mut rest, mut parts) = (&bytes[..], BTreeMap::new());
        while !rest.is_empty() {
            let part: Part;
            (part, rest) = codec::decode_front(rest).map_err(garbled)?;
            parts.insert(part.number, part);
        }
        Ok((parts, place))
    }
}

//! What is kept of an unfinished multipart upload, and the listings of that.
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
    S3Request, S3Response, S3Result,
    dto::{self, *},
    s3_error,
};
use serde::{Deserialize, Serialize};

use super::{
    Caller,
    checksum::{self, Algorithm, Checksum, with_checksum},
    error::ForS3,
    listing::{Question, page_size},
    object::{Traits, etag_of},
    ok, owner,
};
use crate::gateway::room::Place;

const FOLDER: &str = "/.dunlin/uploads/";
/// Room for each of 10,000 parts many times over.
const MAX_RECORD_BYTES: u64 = 32 << 20;
const MAX_LISTED: usize = 10_000;
const READ_AT_ONCE: usize = 32;

#[derive(Clone, Serialize, Deserialize)]
pub struct Plan {
    pub path: FilePath,
    /// The write that is open in that file's head, for which every part's extents are stored.
    pub intent: Intent,
    pub traits: Traits,
    pub time: Timestamp,
    /// With whether the object's is to be of its bytes, and not of its parts' checksums.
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

fn initiator() -> Option<Initiator> {
    owner().map(|Owner { id, display_name }| Initiator { id, display_name })
}

fn standard() -> Option<StorageClass> {
    Some(StorageClass::from_static(StorageClass::STANDARD))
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

    pub(super) async fn list_parts(
        &self,
        request: S3Request<ListPartsInput>,
    ) -> S3Result<S3Response<ListPartsOutput>> {
        let ListPartsInput { bucket, key, upload_id, max_parts, part_number_marker, .. } =
            request.input;
        let (record, most) = (
            self.record(&bucket, &self.readable(&bucket, &key)?, &upload_id).await?,
            page_size(max_parts)?,
        );
        let (mut later, _place) = self.parts(&record).await.for_s3()?;
        later.retain(|number, _| Some(*number) > part_number_marker);
        let listed = |part: &Part| {
            let listed = dto::Part {
                part_number: Some(part.number),
                e_tag: Some(part.etag()),
                size: Some(part.length as i64),
                last_modified: Some(std::time::SystemTime::from(part.time).into()),
                ..Default::default()
            };
            with_checksum!(record.plan.checksum.and(Some(&part.checksum)), listed)
        };
        let parts: Vec<_> = later.values().take(most).map(listed).collect();
        let (checksum_algorithm, checksum_type) = record.plan.checksum_fields();
        ok(ListPartsOutput {
            bucket: Some(bucket),
            key: Some(key),
            upload_id: Some(upload_id),
            is_truncated: Some(later.len() > most),
            max_parts: Some(most as i32),
            part_number_marker: part_number_marker.or(Some(0)),
            next_part_number_marker: parts.last().and_then(|last| last.part_number),
            parts: Some(parts),
            checksum_algorithm,
            checksum_type,
            initiator: initiator(),
            owner: owner(),
            storage_class: standard(),
            ..Default::default()
        })
    }

    pub(super) async fn list_multipart_uploads(
        &self,
        request: S3Request<ListMultipartUploadsInput>,
    ) -> S3Result<S3Response<ListMultipartUploadsOutput>> {
        let ListMultipartUploadsInput {
            bucket,
            prefix,
            delimiter,
            encoding_type: encoding,
            key_marker,
            upload_id_marker,
            max_uploads,
            ..
        } = request.input;
        let (question, most) =
            (Question { bucket, prefix, delimiter, encoding }, page_size(max_uploads)?);
        let listing = question.listing(self, None)?;
        listing.grant.may_list(&listing.prefix).for_s3()?;
        self.require_bucket(&question.bucket).await?;

        // A folder has no id, and no record.
        let (records, mut later) = (self.uploads_in(&question.bucket).await?, BTreeMap::new());
        for (record, path) in records.iter().map(|record| (record, record.plan.path.as_str())) {
            let folder = listing.folder_of(path);
            let (key, record) =
                (question.key_of(folder.unwrap_or(path)), folder.is_none().then_some(record));
            let is_later = Some(key) > key_marker.as_deref()
                || Some(key) == key_marker.as_deref()
                    && upload_id_marker
                        .as_deref()
                        .is_some_and(|it| !it.is_empty() && record.map(Record::id) > Some(it));
            if is_later && path.starts_with(&listing.prefix) && listing.grant.covers(path) {
                later.insert((key, record.map(Record::id)), record);
            }
        }
        let (mut uploads, mut folders, mut last) = (Vec::new(), Vec::new(), (None, None));
        for ((key, id), record) in later.iter().take(most) {
            last = (Some(question.spell(key)), id.map(String::from));
            match record {
                None => folders.push(CommonPrefix { prefix: last.0.clone() }),
                Some(Record { plan, .. }) => uploads.push(MultipartUpload {
                    key: last.0.clone(),
                    upload_id: last.1.clone(),
                    initiated: Some(std::time::SystemTime::from(plan.time).into()),
                    checksum_algorithm: plan.checksum_fields().0,
                    checksum_type: plan.checksum_fields().1,
                    initiator: initiator(),
                    owner: owner(),
                    storage_class: standard(),
                }),
            }
        }
        ok(ListMultipartUploadsOutput {
            uploads: Some(uploads),
            common_prefixes: Some(folders),
            is_truncated: Some(later.len() > most),
            next_key_marker: last.0,
            next_upload_id_marker: last.1,
            key_marker: key_marker.map(|it| question.spell(&it)),
            upload_id_marker,
            max_uploads: Some(most as i32),
            delimiter: question.spelled_delimiter(),
            prefix: question.spelled_prefix(),
            encoding_type: question.encoding.clone(),
            bucket: Some(question.bucket.clone()),
            request_charged: None,
        })
    }
}

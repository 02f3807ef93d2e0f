//! Multipart uploads, which belong to no node.
//!
//! An upload is a write that stays open in the head of its object. Each part's extents are stored
//! for that write, so completing it joins their lists and copies nothing. The head decides between
//! rival completions and an abort, since either closes the write. The extents of an upload that is
//! abandoned are collected when the write runs out.

use dunlin_placement::{Cut, Error as Cause, FilePath, Fingerprint, Summary};
use http::HeaderMap;
use md5::{Digest, Md5};
use s3s::{S3Request, S3Response, S3Result, dto::*, s3_error};

use super::{
    Caller,
    checksum::{self, Algorithm, Checksum, with_checksum},
    conditions::Conditions,
    error::ForS3,
    intake::{Claims, Purpose, Source, Taken},
    listing::url_encoded,
    object::{Making, Traits, etag_of, length},
    ok,
    upload_record::{Part, Plan, Record},
};

const MAX_PARTS: i32 = 10_000;
const MIN_PART_BYTES: u64 = 5 << 20;

/// The digest of the parts' digests, as the request lists them.
fn fingerprint_of(listed: &[CompletedPart]) -> S3Result<Fingerprint> {
    let mut md5 = Md5::new();
    for part in listed {
        let digest = part.e_tag.as_ref().and_then(|etag| hex::decode(etag.value()).ok());
        md5.update(
            digest.ok_or_else(|| s3_error!(InvalidPart, "a part's ETag is missing or garbled"))?,
        );
    }
    Ok(Fingerprint { digest: md5.finalize().into(), parts: listed.len() as u16 })
}

fn check_part(listed: &CompletedPart, part: &Part, is_last: bool) -> S3Result {
    let claimed = match part.checksum.algorithm {
        Algorithm::Crc32 => &listed.checksum_crc32,
        Algorithm::Crc32c => &listed.checksum_crc32c,
        Algorithm::Crc64Nvme => &listed.checksum_crc64nvme,
        Algorithm::Sha1 => &listed.checksum_sha1,
        Algorithm::Sha256 => &listed.checksum_sha256,
    };
    if listed.e_tag.as_ref().map(ETag::value) != Some(part.etag().value())
        || claimed.as_ref().is_some_and(|it| part.checksum.verify(it).is_err())
    {
        Err(s3_error!(InvalidPart, "part {} has another ETag or checksum", part.number))
    } else if part.length < MIN_PART_BYTES && !is_last {
        Err(s3_error!(EntityTooSmall, "part {} is under 5 MiB, and not the last", part.number))
    } else {
        Ok(())
    }
}

impl Caller {
    pub(super) async fn create_multipart_upload(
        &self,
        request: S3Request<CreateMultipartUploadInput>,
    ) -> S3Result<S3Response<CreateMultipartUploadOutput>> {
        let CreateMultipartUploadInput { bucket, key, checksum_algorithm, checksum_type, .. } =
            request.input;
        let (path, traits) =
            (self.target(&bucket, &key).await?, Traits::of_request(&request.headers)?);
        let algorithm: Option<Algorithm> =
            checksum_algorithm.map(|it| it.as_str().parse()).transpose()?;
        let checksum = match (algorithm, checksum_type.as_ref().map(|it| it.as_str())) {
            (None, None) => None,
            (Some(Algorithm::Crc64Nvme), None) => Some((Algorithm::Crc64Nvme, true)),
            (Some(algorithm), Some(ChecksumType::FULL_OBJECT)) if algorithm.crc().is_some() => {
                Some((algorithm, true))
            }
            (Some(algorithm), None | Some(ChecksumType::COMPOSITE))
                if algorithm != Algorithm::Crc64Nvme =>
            {
                Some((algorithm, false))
            }
            _ => {
                return Err(s3_error!(
                    InvalidRequest,
                    "that type of checksum does not go with that algorithm"
                ));
            }
        };
        let settings = self.peer.store.ring().settings.clone();
        // A short lease at first, and the long one once there is a record by which to abort it.
        let intent = self.files().begin(&path, settings.lease()).await.for_s3()?;
        let plan = Plan { path, intent, traits, checksum, time: self.peer.store.rpc().env.now() };
        let (upload_id, (checksum_algorithm, checksum_type)) =
            (Some(self.open_record(&bucket, &plan).await.for_s3()?), plan.checksum_fields());
        let outlasting_the_record = settings.upload_retention + settings.lease();
        self.files().hold(&plan.path, intent, outlasting_the_record).await.for_s3()?;
        ok(CreateMultipartUploadOutput {
            bucket: Some(bucket),
            key: Some(key),
            upload_id,
            checksum_algorithm,
            checksum_type,
            ..Default::default()
        })
    }

    /// Also returns whether the client expects to hear of the part's checksum.
    async fn store_part(
        &self,
        record: &Record,
        number: i32,
        source: Source<'_>,
        headers: &HeaderMap,
    ) -> S3Result<(Part, bool)> {
        if !(1..=MAX_PARTS).contains(&number) {
            return Err(s3_error!(InvalidArgument, "parts are numbered from 1 to {MAX_PARTS}"));
        }
        let (plan, time) = (&record.plan, self.peer.store.rpc().env.now());
        let claims = Claims::of(headers, plan.checksum.map(|(algorithm, _)| algorithm))?;
        let is_named = claims.is_named;
        let Taken { payload, length, md5, checksum } =
            self.take(source, claims, &plan.path, Purpose::PartOf(plan.intent)).await?;
        let part = Part { number, time, length, md5, checksum, payload };
        self.add_part(record, &part).await.for_s3().map(|()| (part, is_named))
    }

    pub(super) async fn upload_part(
        &self,
        request: S3Request<UploadPartInput>,
    ) -> S3Result<S3Response<UploadPartOutput>> {
        let UploadPartInput { bucket, key, upload_id, part_number, body, content_length, .. } =
            request.input;
        let record = self.record(&bucket, &self.writable(&bucket, &key)?, &upload_id).await?;
        let source = Source::Body(body, content_length, request.trailing_headers);
        let (part, is_named) =
            self.store_part(&record, part_number, source, &request.headers).await?;
        ok(with_checksum!(
            is_named.then_some(&part.checksum),
            UploadPartOutput { e_tag: Some(part.etag()), ..Default::default() }
        ))
    }

    pub(super) async fn upload_part_copy(
        &self,
        request: S3Request<UploadPartCopyInput>,
    ) -> S3Result<S3Response<UploadPartCopyOutput>> {
        let UploadPartCopyInput {
            bucket,
            key,
            upload_id,
            part_number,
            copy_source,
            copy_source_range,
            ..
        } = request.input;
        let record = self.record(&bucket, &self.writable(&bucket, &key)?, &upload_id).await?;
        let snapshot = self.copied(&copy_source, &request.headers).await?.snapshot;
        let file = &snapshot.summary;
        let bytes = match copy_source_range.as_deref().map(Range::parse) {
            None => file.start..file.size,
            Some(Ok(Range::Int { first, last: Some(last) })) if last < length(file) => {
                file.start + first..file.start + last + 1
            }
            Some(Ok(Range::Int { last: Some(_), .. })) => {
                return Err(s3_error!(InvalidRange, "the source has {} bytes", length(file)));
            }
            Some(_) => {
                return Err(s3_error!(
                    InvalidArgument,
                    "a source's range is written bytes=FIRST-LAST"
                ));
            }
        };
        let (part, is_named) = self
            .store_part(&record, part_number, Source::File(&snapshot, bytes), &request.headers)
            .await?;
        let result = CopyPartResult {
            e_tag: Some(part.etag()),
            last_modified: Some(std::time::SystemTime::from(part.time).into()),
            ..Default::default()
        };
        ok(UploadPartCopyOutput {
            copy_part_result: Some(with_checksum!(is_named.then_some(&part.checksum), result)),
            ..Default::default()
        })
    }

    /// Returns the object's checksum.
    async fn complete(
        &self,
        record: &Record,
        input: &CompleteMultipartUploadInput,
        listed: &[CompletedPart],
        headers: &HeaderMap,
    ) -> S3Result<Option<Checksum>> {
        let (Plan { path, intent, traits, checksum, .. }, (mut stored, _place)) =
            (&record.plan, self.parts(record).await.for_s3()?);
        let mut parts = Vec::new();
        for wanted in listed {
            let number = wanted.part_number.unwrap_or(0);
            let part = stored
                .remove(&number)
                .ok_or_else(|| s3_error!(InvalidPart, "part {number} was not uploaded"))?;
            check_part(wanted, &part, parts.len() + 1 == listed.len())?;
            parts.push(part);
        }
        let sized: Vec<_> = parts.iter().map(|part| (&part.checksum, part.length)).collect();
        let whole =
            checksum.map(|(algorithm, is_whole)| Checksum::of_parts(algorithm, is_whole, &sized));
        if input
            .mpu_object_size
            .is_some_and(|size| size as u64 != sized.iter().map(|(_, length)| length).sum::<u64>())
        {
            return Err(s3_error!(
                InvalidRequest,
                "the parts do not add up to x-amz-mp-object-size"
            ));
        } else if let Some((algorithm, claimed)) = Algorithm::claimed(headers)? {
            let is_whole = checksum
                .map_or(input.checksum_type == Some(checksum::kind(true)), |(_, is_whole)| {
                    is_whole
                });
            if sized.iter().any(|(part, _)| part.algorithm != algorithm) {
                return Err(s3_error!(
                    InvalidRequest,
                    "the parts were not uploaded with {algorithm}"
                ));
            }
            Checksum::of_parts(algorithm, is_whole, &sized).verify(&claimed)?;
        }

        let described =
            sized.iter().map(|&(sum, length)| (length, checksum.map(|_| sum.clone()))).collect();
        let making =
            Making { checksum: whole.clone(), upload: Some(record.id().into()), parts: described };
        let mut upload = self.files().upload(path, Cut::Anywhere).for_intent(*intent);
        for part in parts {
            upload.join(part.payload).await.for_s3()?;
        }
        let label = Traits { making, ..traits.clone() }.label();
        let payload = upload
            .finish()
            .await
            .for_s3()?
            .labelled(label, Some(fingerprint_of(listed)?))
            .for_s3()?;
        let conditions = Conditions::on(path, headers);
        let test =
            conditions.are_any().then_some(|file: Option<&Summary>| conditions.for_writing(file));
        self.write_if(path, test, |condition| {
            self.files().conclude(path, *intent, payload.clone(), condition)
        })
        .await?;
        Ok(whole)
    }

    /// The checksum of the object at `path`, if that very request has made it already.
    async fn completed(
        &self,
        path: &FilePath,
        id: &str,
        fingerprint: Fingerprint,
    ) -> Option<Option<Checksum>> {
        let object = self.find(path).await.ok()??;
        let making = object.traits.making;
        (making.upload? == id && object.snapshot.summary.fingerprint == Some(fingerprint))
            .then_some(making.checksum)
    }

    pub(super) async fn complete_multipart_upload(
        &self,
        request: S3Request<CompleteMultipartUploadInput>,
    ) -> S3Result<S3Response<CompleteMultipartUploadOutput>> {
        let input @ CompleteMultipartUploadInput { bucket, key, upload_id, .. } = &request.input;
        let path = self.writable(bucket, key)?;
        let all =
            input.multipart_upload.as_ref().and_then(|it| it.parts.as_deref()).unwrap_or_default();
        // A part that was sent twice may be listed twice, and the later one counts.
        let alike = all.chunk_by(|a, b| a.part_number == b.part_number);
        let listed = &alike.filter_map(|parts| parts.last().cloned()).collect::<Vec<_>>();
        if listed.is_empty() {
            return Err(s3_error!(MalformedXML, "an upload has at least one part"));
        } else if !listed.is_sorted_by(|a, b| a.part_number < b.part_number) {
            return Err(s3_error!(
                InvalidPartOrder,
                "parts are listed in the order of their numbers"
            ));
        }
        let (record, outcome) = match self.record(bucket, &path, upload_id).await {
            Ok(record) => (
                Some(record.file.path.clone()),
                self.complete(&record, input, listed, &request.headers).await,
            ),
            Err(error) => (None, Err(error)),
        };
        let checksum = match (outcome, fingerprint_of(listed)) {
            (Ok(checksum), _) => checksum,
            (Err(error), Ok(fingerprint)) => {
                self.completed(&path, upload_id, fingerprint).await.ok_or(error)?
            }
            (Err(error), Err(_)) => return Err(error),
        };
        if let Some(record) = record {
            // If this fails, it expires.
            self.files().remove(&record).await.ok();
        }
        let output = CompleteMultipartUploadOutput {
            location: Some(url_encoded(path.as_str())),
            bucket: Some(bucket.clone()),
            key: Some(key.clone()),
            e_tag: Some(etag_of(fingerprint_of(listed)?)),
            checksum_type: checksum.as_ref().map(Checksum::kind),
            ..Default::default()
        };
        ok(with_checksum!(checksum.as_ref(), output))
    }

    pub(super) async fn abort(&self, Record { file, plan }: &Record) -> S3Result {
        self.files().give_up(&plan.path, plan.intent).await.for_s3()?;
        match self.files().remove(&file.path).await {
            Err(Cause::NotFound) => Ok(()),
            outcome => outcome.for_s3().map(drop),
        }
    }

    pub(super) async fn abort_multipart_upload(
        &self,
        request: S3Request<AbortMultipartUploadInput>,
    ) -> S3Result<S3Response<AbortMultipartUploadOutput>> {
        let AbortMultipartUploadInput { bucket, key, upload_id, .. } = request.input;
        let record = self.record(&bucket, &self.writable(&bucket, &key)?, &upload_id).await?;
        self.abort(&record).await.and(ok(Default::default()))
    }
}

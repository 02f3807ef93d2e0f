//! `ListParts` and `ListMultipartUploads`, from the records of unfinished uploads.

use std::collections::BTreeMap;

use s3s::{
    S3Request, S3Response, S3Result,
    dto::{self, *},
};

use super::{
    Caller,
    checksum::with_checksum,
    error::ForS3,
    listing::{Question, page_size},
    ok, owner,
    upload_record::{Part, Record},
};

fn initiator() -> Option<Initiator> {
    owner().map(|Owner { id, display_name }| Initiator { id, display_name })
}

fn standard() -> Option<StorageClass> {
    Some(StorageClass::from_static(StorageClass::STANDARD))
}

impl Caller {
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

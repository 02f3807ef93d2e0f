//! `GetObject`, `HeadObject` and `GetObjectAttributes`.

use std::ops;

use http::{HeaderMap, HeaderName, HeaderValue, header};
use s3s::{S3Request, S3Response, S3Result, dto::*, s3_error};

use super::{
    Caller,
    checksum::{Checksum, with_checksum},
    conditions::{Conditions, not_modified},
    error::ForS3,
    guard::parameters,
    listing::page_size,
    object::{CONTENT_HEADERS, Object, etag, length, modified},
    ok,
};
use crate::{Reader, gateway::headers::text};

fn set(headers: &mut HeaderMap, name: &str, value: impl AsRef<[u8]>) -> S3Result {
    let pair = name.parse::<HeaderName>().ok().zip(HeaderValue::from_bytes(value.as_ref()).ok());
    let (name, value) =
        pair.ok_or_else(|| s3_error!(InvalidArgument, "that is no value for {name}"))?;
    headers.insert(name, value);
    Ok(())
}

impl Object {
    /// An object that was put whole is its own first part.
    fn part(&self, number: i32) -> S3Result<(ops::Range<u64>, Option<&Checksum>)> {
        let (making, before) =
            (&self.traits.making, usize::try_from(number.saturating_sub(1)).unwrap_or(usize::MAX));
        match making.parts.get(before) {
            Some((length, checksum)) => {
                let start = making.parts[..before].iter().map(|(length, _)| length).sum();
                Ok((start..start + length, checksum.as_ref()))
            }
            None if number == 1 => {
                Ok((0..length(&self.snapshot.summary), making.checksum.as_ref()))
            }
            None => Err(s3_error!(InvalidPart, "the object has no part {number}")),
        }
    }

    /// The bytes that a GET or a HEAD is about, and the headers of its answer.
    fn describe<T>(
        &self,
        request: &S3Request<T>,
        range: Option<Range>,
        part: Option<i32>,
    ) -> S3Result<(ops::Range<u64>, HeaderMap)> {
        let (file, making, mut headers) =
            (&self.snapshot.summary, &self.traits.making, HeaderMap::new());
        let mut date = Vec::new();
        modified(file)
            .format(TimestampFormat::HttpDate, &mut date)
            .map_err(s3s::S3Error::internal_error)?;
        set(&mut headers, "last-modified", date)?;
        set(&mut headers, "etag", format!("\"{}\"", etag(&self.snapshot.path, file).value()))?;
        if !Conditions::on(&self.snapshot.path, &request.headers).for_reading(file)? {
            return Err(not_modified(headers));
        }
        let (bytes, checksum) = match (range, part) {
            (Some(_), Some(_)) => {
                return Err(s3_error!(
                    InvalidRequest,
                    "a request has a range or a part number, not both"
                ));
            }
            (Some(range), None) => (range.check(length(file))?, None),
            (None, Some(number)) => self.part(number)?,
            (None, None) => (0..length(file), making.checksum.as_ref()),
        };

        headers.insert(header::ACCEPT_RANGES, HeaderValue::from_static("bytes"));
        headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("binary/octet-stream"));
        headers.insert(header::CONTENT_LENGTH, (bytes.end - bytes.start).into());
        self.traits.headers.iter().try_for_each(|(name, value)| set(&mut headers, name, value))?;
        for (name, value) in parameters(&request.uri) {
            let overridden =
                name.strip_prefix("response-").filter(|name| CONTENT_HEADERS.contains(name));
            overridden.map_or(Ok(()), |name| set(&mut headers, name, &*value))?;
        }
        if (range.is_some() || part.is_some()) && !bytes.is_empty() {
            set(
                &mut headers,
                "content-range",
                format!("bytes {}-{}/{}", bytes.start, bytes.end - 1, length(file)),
            )?;
        }
        let counts = [
            ("x-amz-tagging-count", self.traits.tags.0.len()),
            ("x-amz-mp-parts-count", part.map_or(0, |_| making.parts.len())),
        ];
        for (name, count) in counts.into_iter().filter(|(_, count)| *count > 0) {
            headers.insert(name, count.into());
        }
        if let Some(checksum) =
            checksum.filter(|_| text(&request.headers, "x-amz-checksum-mode") == Some("ENABLED"))
        {
            set(&mut headers, checksum.algorithm.header(), checksum.to_string())?;
            set(
                &mut headers,
                "x-amz-checksum-type",
                making.checksum.as_ref().unwrap_or(checksum).kind().as_str(),
            )?;
        }
        Ok((file.start + bytes.start..file.start + bytes.end, headers))
    }
}

impl Caller {
    pub(super) async fn get_object(
        &self,
        request: S3Request<GetObjectInput>,
    ) -> S3Result<S3Response<GetObjectOutput>> {
        let GetObjectInput { bucket, key, range, part_number, .. } = &request.input;
        let object = self.object(bucket, key).await?;
        let (bytes, headers) = object.describe(&request, *range, *part_number)?;
        let (files, place) = self
            .shared
            .room
            .for_transfer(&self.peer.files(), Some(bytes.end - bytes.start))
            .await
            .for_s3()?;
        let chunks = self
            .shared
            .download(Reader::new(files, object.snapshot, false).bytes(bytes), place)
            .await
            .for_s3()?;
        let output =
            GetObjectOutput { body: Some(StreamingBlob::wrap(chunks)), ..Default::default() };
        Ok(S3Response::with_headers(output, headers))
    }

    pub(super) async fn head_object(
        &self,
        request: S3Request<HeadObjectInput>,
    ) -> S3Result<S3Response<HeadObjectOutput>> {
        let HeadObjectInput { bucket, key, range, part_number, .. } = &request.input;
        let (_, headers) =
            self.object(bucket, key).await?.describe(&request, *range, *part_number)?;
        Ok(S3Response::with_headers(Default::default(), headers))
    }

    pub(super) async fn get_object_attributes(
        &self,
        request: S3Request<GetObjectAttributesInput>,
    ) -> S3Result<S3Response<GetObjectAttributesOutput>> {
        let GetObjectAttributesInput {
            bucket,
            key,
            object_attributes,
            max_parts,
            part_number_marker,
            ..
        } = request.input;
        let Object { snapshot, traits } = self.object(&bucket, &key).await?;
        let (file, making, most) = (&snapshot.summary, traits.making, page_size(max_parts)?);
        let wants = |name| {
            object_attributes.iter().any(|it| it.as_str().split(',').any(|it| it.trim() == name))
        };
        let part = |(number, (length, checksum)): (i32, &(u64, Option<Checksum>))| {
            with_checksum!(
                checksum.as_ref(),
                ObjectPart {
                    part_number: Some(number),
                    size: Some(*length as i64),
                    ..Default::default()
                }
            )
        };
        let later =
            (1..).zip(&making.parts).filter(|(number, _)| Some(*number) > part_number_marker);
        let parts: Vec<_> = later.clone().take(most).map(part).collect();
        let object_parts = GetObjectAttributesParts {
            is_truncated: Some(later.count() > most),
            max_parts: Some(most as i32),
            next_part_number_marker: parts.last().and_then(|last| last.part_number),
            part_number_marker: part_number_marker.or(Some(0)),
            parts: Some(parts),
            total_parts_count: Some(making.parts.len() as i32),
        };
        ok(GetObjectAttributesOutput {
            checksum: making.checksum.filter(|_| wants("Checksum")).map(|it| it.fields()),
            e_tag: wants("ETag").then(|| etag(&snapshot.path, file)),
            last_modified: Some(modified(file)),
            object_parts: (wants("ObjectParts") && !making.parts.is_empty())
                .then_some(object_parts),
            object_size: wants("ObjectSize").then(|| length(file) as i64),
            storage_class: wants("StorageClass")
                .then(|| StorageClass::from_static(StorageClass::STANDARD)),
            ..Default::default()
        })
    }
}

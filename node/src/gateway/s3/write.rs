//! Putting, appending to and copying objects.

use dunlin_placement::{
    Attributes, Condition, Error as Cause, FilePath, Fingerprint, Summary, Touch,
};
use http::HeaderMap;
use s3s::{S3Request, S3Response, S3Result, dto::*, s3_error};

use super::{
    Caller,
    checksum::{Checksum, with_checksum},
    conditions::{Conditions, conflict, failed},
    error::{self, ForS3},
    intake::{Claims, Purpose, Source, Taken},
    object::{Making, Object, Traits, etag, etag_of, length, modified, stand_in},
    ok,
};

impl Caller {
    /// Creates or replaces an object. Its conditions are tested before the bytes are read too.
    async fn replace(
        &self,
        path: &FilePath,
        source: Source<'_>,
        claims: Claims,
        mut traits: Traits,
        headers: &HeaderMap,
    ) -> S3Result<(ETag, Checksum)> {
        let conditions = Conditions::on(path, headers);
        // A copy of the file itself must not undo what was written to that meanwhile.
        let own = if let Source::File(file, _) = &source {
            (file.path == *path).then_some(file.summary)
        } else {
            None
        };
        let test = |file: Option<&Summary>| match own.is_none_or(|own| file == Some(&own)) {
            true => conditions.for_writing(file),
            false => Err(conflict()),
        };
        let test = (conditions.are_any() || own.is_some()).then_some(test);
        let attributes =
            Attributes { copies: own.map(|own| own.copies).unwrap_or_default(), ttl: None };
        if let Some(test) = &test {
            test(self.summary(path).await?.as_ref())?;
        }
        let Taken { payload, md5, checksum, .. } =
            self.take(source, claims, path, Purpose::Whole(attributes)).await?;
        let fingerprint = Fingerprint { digest: md5, parts: 0 };
        traits.making = Making { checksum: Some(checksum.clone()), ..Making::default() };
        let payload = payload.labelled(traits.label(), Some(fingerprint)).for_s3()?;
        self.write_if(path, test, |condition| self.files().put(path, payload.clone(), condition))
            .await?;
        Ok((etag_of(fingerprint), checksum))
    }

    /// Lands only at `offset`, so a retry cannot land twice. Returns the object's ETag and length.
    async fn append(
        &self,
        path: &FilePath,
        offset: u64,
        source: Source<'_>,
        claims: Claims,
        traits: Traits,
        headers: &HeaderMap,
    ) -> S3Result<(ETag, Checksum, u64)> {
        let before = self.summary(path).await?;
        let test = |file: Option<&Summary>| match file {
            None if offset > 0 => Err(s3_error!(NoSuchKey, "there is no such object")),
            _ if file.map(|it| (it.generation, it.start))
                != before.map(|it| (it.generation, it.start)) =>
            {
                Err(wrong_offset("the object was changed meanwhile".into()))
            }
            Some(file) if length(file) != offset => {
                Err(wrong_offset(format!("the object has {} bytes", length(file))))
            }
            _ => Conditions::on(path, headers).for_writing(file),
        };
        test(before.as_ref())?;
        let has_metadata = !traits.tags.0.is_empty()
            || traits.headers.iter().any(|(name, _)| name.starts_with("x-amz-meta-"));
        if before.is_some() && has_metadata {
            return Err(s3_error!(
                InvalidRequest,
                "an append cannot change an object's metadata or tags"
            ));
        }
        let like_the_file =
            Attributes { copies: before.map(|file| file.copies).unwrap_or_default(), ttl: None };
        let Taken { payload, checksum, .. } =
            self.take(source, claims, path, Purpose::Whole(like_the_file)).await?;
        // A label would replace the one that the object has.
        let payload = match before {
            None => payload.labelled(traits.label(), None).for_s3()?,
            Some(_) => payload,
        };
        let append =
            |condition: Condition| self.files().append_if(path, payload.clone(), condition);
        let written = self.write_if(path, Some(test), append).await?;
        let bytes = written.offset - offset..written.offset + written.length;
        let kept = before.and_then(|file| file.fingerprint).filter(|_| written.length == 0);
        Ok((
            etag_of(kept.unwrap_or(stand_in(path, written.generation.0, bytes))),
            checksum,
            offset + written.length,
        ))
    }

    pub(super) async fn put_object(
        &self,
        request: S3Request<PutObjectInput>,
    ) -> S3Result<S3Response<PutObjectOutput>> {
        let S3Request { input, headers, trailing_headers, .. } = request;
        let path = self.target(&input.bucket, &input.key).await?;
        let (claims, traits) = (Claims::of(&headers, None)?, Traits::of_request(&headers)?);
        let (source, is_named) =
            (Source::Body(input.body, input.content_length, trailing_headers), claims.is_named);
        let (etag, checksum, size) = match input.write_offset_bytes.map(u64::try_from) {
            None => self
                .replace(&path, source, claims, traits, &headers)
                .await
                .map(|(etag, sum)| (etag, sum, None))?,
            Some(Ok(offset)) => self
                .append(&path, offset, source, claims, traits, &headers)
                .await
                .map(|(etag, sum, size)| (etag, sum, Some(size as i64)))?,
            Some(Err(_)) => return Err(wrong_offset("an offset is not negative".into())),
        };
        let checksum_type = (is_named && size.is_none()).then(|| checksum.kind());
        ok(with_checksum!(
            is_named.then_some(&checksum),
            PutObjectOutput { e_tag: Some(etag), size, checksum_type, ..Default::default() }
        ))
    }

    /// The object that a copy reads, if it meets the request's conditions.
    pub(super) async fn copied(
        &self,
        source: &CopySource,
        headers: &HeaderMap,
    ) -> S3Result<Object> {
        let object = match source {
            CopySource::Bucket { bucket, key, version_id }
                if version_id.as_deref().is_none_or(|it| it == "null") =>
            {
                self.object(bucket, key).await?
            }
            _ => {
                return Err(s3_error!(
                    NotImplemented,
                    "versions and access points are not supported"
                ));
            }
        };
        let is_wanted =
            Conditions { headers, prefix: "x-amz-copy-source-", path: &object.snapshot.path }
                .for_reading(&object.snapshot.summary)?;
        is_wanted.then_some(object).ok_or_else(failed)
    }

    pub(super) async fn copy_object(
        &self,
        request: S3Request<CopyObjectInput>,
    ) -> S3Result<S3Response<CopyObjectOutput>> {
        let S3Request { input, headers, .. } = request;
        let path = self.target(&input.bucket, &input.key).await?;
        let Object { snapshot, traits: old } = self.copied(&input.copy_source, &headers).await?;
        let replaces = |directive: Option<&str>| match directive {
            None | Some("COPY") => Ok(false),
            Some("REPLACE") => Ok(true),
            Some(_) => Err(s3_error!(InvalidArgument, "a directive is COPY or REPLACE")),
        };
        let has_new_headers = replaces(input.metadata_directive.as_ref().map(|it| it.as_str()))?;
        let has_new_tags = replaces(input.tagging_directive.as_ref().map(|it| it.as_str()))?;
        if snapshot.path == path
            && !has_new_headers
            && !has_new_tags
            && input.checksum_algorithm.is_none()
        {
            return Err(s3_error!(
                InvalidRequest,
                "a copy of an object onto itself must change its metadata"
            ));
        }
        let new = Traits::of_request(&headers)?;
        let traits = Traits {
            headers: if has_new_headers { new.headers } else { old.headers },
            tags: if has_new_tags { new.tags } else { old.tags },
            making: old.making,
        };
        let (file, checksum) = (&snapshot.summary, traits.making.checksum.clone());
        let (etag, checksum) = if snapshot.path == path && input.checksum_algorithm.is_none() {
            // The bytes stay, and with them whatever is being appended.
            let same_label = Condition::IfLabelled(snapshot.labelled);
            Conditions::on(&path, &headers).for_writing(Some(file))?;
            match self.files().relabel(&path, traits.label(), same_label, Touch::SetTime).await {
                Err(Cause::WrongVersion { .. } | Cause::NotFound) => return Err(conflict()),
                outcome => outcome.for_s3().map(|_| (etag(&path, file), checksum))?,
            }
        } else {
            let inherited =
                checksum.map(|it| it.algorithm).filter(|_| input.checksum_algorithm.is_none());
            let (source, claims) =
                (Source::File(&snapshot, file.start..file.size), Claims::of(&headers, inherited)?);
            self.replace(&path, source, claims, traits, &headers)
                .await
                .map(|(etag, sum)| (etag, Some(sum)))?
        };
        let last_modified = self.summary(&path).await.ok().flatten().as_ref().map(modified);
        let result = CopyObjectResult {
            e_tag: Some(etag),
            last_modified,
            checksum_type: checksum.as_ref().map(Checksum::kind),
            ..Default::default()
        };
        ok(CopyObjectOutput {
            copy_object_result: Some(with_checksum!(checksum.as_ref(), result)),
            ..Default::default()
        })
    }
}

fn wrong_offset(message: String) -> s3s::S3Error {
    error::bad_request("InvalidWriteOffset", message)
}

//! `DeleteObject` and `DeleteObjects`.

use dunlin_placement::{FilePath, Summary};
use futures::{FutureExt, StreamExt, stream};
use s3s::{S3ErrorCode, S3Request, S3Response, S3Result, dto::*, s3_error};

use super::{
    Caller,
    conditions::failed,
    error, intake,
    object::{etag, length, modified},
    ok,
};

const MAX_DELETED: usize = 1000;
const DELETED_AT_ONCE: usize = 32;

/// What a delete may ask of its object.
#[derive(Default)]
struct Expected {
    etag: Option<String>,
    size: Option<i64>,
    modified: Option<Timestamp>,
}

impl Expected {
    fn test(&self, path: &FilePath, file: &Summary) -> S3Result {
        let holds = self.etag.as_ref().is_none_or(|it| it == "*" || it == etag(path, file).value())
            && self.size.is_none_or(|size| size == length(file) as i64)
            && self.modified.as_ref().is_none_or(|time| *time == modified(file));
        holds.then_some(()).ok_or_else(failed)
    }
}

impl Caller {
    /// It is no error if there is none.
    async fn delete(&self, bucket: &str, key: &str, expected: Expected) -> S3Result {
        let path = self.writable(bucket, key)?;
        let has_test =
            expected.etag.is_some() || expected.size.is_some() || expected.modified.is_some();
        let test = has_test.then_some(|file: Option<&Summary>| {
            file.map_or(Err(s3_error!(NoSuchKey)), |it| expected.test(&path, it))
        });
        match self.write_if(&path, test, |condition| self.files().remove_if(&path, condition)).await
        {
            Err(absent) if *absent.code() == S3ErrorCode::NoSuchKey => Ok(()),
            outcome => outcome.map(drop),
        }
    }

    pub(super) async fn delete_object(
        &self,
        request: S3Request<DeleteObjectInput>,
    ) -> S3Result<S3Response<DeleteObjectOutput>> {
        let DeleteObjectInput {
            bucket,
            key,
            if_match,
            if_match_size: size,
            if_match_last_modified_time: modified,
            ..
        } = request.input;
        self.target(&bucket, &key).await?;
        let etag = if_match.map(|it| it.into_etag().map_or("*".into(), ETag::into_value));
        self.delete(&bucket, &key, Expected { etag, size, modified })
            .await
            .and(ok(Default::default()))
    }

    pub(super) async fn delete_objects(
        &self,
        request: S3Request<DeleteObjectsInput>,
    ) -> S3Result<S3Response<DeleteObjectsOutput>> {
        intake::verify_document(&request)?;
        let DeleteObjectsInput { bucket, delete: Delete { objects, quiet }, .. } = request.input;
        self.may_change_within(&bucket)?;
        if objects.len() > MAX_DELETED {
            return Err(s3_error!(MalformedXML, "a request deletes at most {MAX_DELETED} objects"));
        }
        self.keep_bucket(&bucket).await?;
        let delete =
            |ObjectIdentifier { key, version_id, e_tag, size, last_modified_time: modified }| {
                let (bucket, expected) =
                    (&bucket, Expected { etag: e_tag.map(ETag::into_value), size, modified });
                async move {
                    let outcome = match version_id.as_deref() {
                        None | Some("null") => self.delete(bucket, &key, expected).await,
                        Some(_) => Err(s3_error!(NotImplemented, "versions are not supported")),
                    };
                    (Some(key), version_id, outcome)
                }
                .boxed()
            };
        let deleting: Vec<_> = objects.into_iter().map(delete).collect();
        let (mut outcomes, mut deleted, mut errors) =
            (stream::iter(deleting).buffered(DELETED_AT_ONCE), Vec::new(), Vec::new());
        while let Some((key, version_id, outcome)) = outcomes.next().await {
            match outcome.inspect_err(|cause| error::note(cause, &self.visit)) {
                Ok(()) if quiet == Some(true) => {}
                Ok(()) => deleted.push(DeletedObject { key, version_id, ..Default::default() }),
                Err(cause) => errors.push(Error {
                    code: Some(cause.code().as_str().into()),
                    message: cause.message().map(String::from),
                    key,
                    version_id,
                }),
            }
        }
        ok(DeleteObjectsOutput {
            deleted: Some(deleted),
            errors: Some(errors),
            request_charged: None,
        })
    }
}

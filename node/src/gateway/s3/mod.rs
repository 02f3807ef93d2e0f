//! S3. The object `key` of a bucket is the file `/bucket/key`.
//!
//! s3s parses requests and checks signatures. `guard` refuses whatever would be ignored, and gives
//! each request its [`Caller`], whose methods in the other files are the operations.

mod buckets;
mod checksum;
mod chunks;
mod conditions;
mod delete;
mod error;
mod guard;
mod intake;
mod listing;
mod multipart;
mod object;
mod read;
mod tags;
mod upload_listing;
mod upload_record;
mod write;

use std::sync::Arc;

use axum::{body::Body, extract::Request, response::Response};
use dunlin_placement::{FilePath, Files};
use futures::FutureExt;
use http::{StatusCode, header};
use s3s::{
    S3, S3Request, S3Response, S3Result,
    config::{S3Config, StaticConfigProvider},
    dto::*,
    s3_error,
    service::{S3Service, S3ServiceBuilder},
};

use self::{buckets::SeenBuckets, error::ForS3, guard::Guard};
use super::{Shared, listener::Answerer, visit::Visit};
use crate::Peer;

/// Room for 10,000 parts, or for 1,000 of the longest keys.
const MAX_XML_BYTES: usize = 4 << 20;

/// The holder of one key, during one request.
#[derive(Clone)]
struct Caller {
    shared: Arc<Shared>,
    peer: Peer,
    visit: Arc<Visit>,
    buckets: Arc<SeenBuckets>,
}

impl Caller {
    fn files(&self) -> &Files {
        self.peer.store.files()
    }

    /// With [`Caller::writable`], the only way from a name in a request to a file (G9).
    fn readable(&self, bucket: &str, key: &str) -> S3Result<FilePath> {
        let path = format!("/{bucket}/{key}");
        self.peer.grant.may_read(&path).for_s3()?;
        path.parse().map_err(|_| s3_error!(KeyTooLongError))
    }

    fn writable(&self, bucket: &str, key: &str) -> S3Result<FilePath> {
        let path = self.readable(bucket, key)?;
        self.peer.grant.may_write(path.as_str()).for_s3().map(|()| path)
    }
}

struct Operations;

/// Each is answered by the [`Caller`]'s method of the same name. s3s answers the others with
/// `NotImplemented`.
macro_rules! operations {
    ($($name:ident($input:ty) -> $output:ty;)*) => {
        #[async_trait::async_trait]
        impl S3 for Operations {$(
            async fn $name(&self, request: S3Request<$input>) -> S3Result<S3Response<$output>> {
                let caller = request.extensions.get::<Caller>().cloned();
                let caller = caller.ok_or_else(|| s3_error!(AccessDenied))?;
                caller.$name(request).await.inspect_err(|error| error::note(error, &caller.visit))
            }
        )*}
    };
}

operations! {
    list_buckets(ListBucketsInput) -> ListBucketsOutput;
    create_bucket(CreateBucketInput) -> CreateBucketOutput;
    head_bucket(HeadBucketInput) -> HeadBucketOutput;
    delete_bucket(DeleteBucketInput) -> DeleteBucketOutput;
    get_bucket_location(GetBucketLocationInput) -> GetBucketLocationOutput;
    get_bucket_versioning(GetBucketVersioningInput) -> GetBucketVersioningOutput;
    list_objects(ListObjectsInput) -> ListObjectsOutput;
    list_objects_v2(ListObjectsV2Input) -> ListObjectsV2Output;
    list_object_versions(ListObjectVersionsInput) -> ListObjectVersionsOutput;
    get_object(GetObjectInput) -> GetObjectOutput;
    head_object(HeadObjectInput) -> HeadObjectOutput;
    get_object_attributes(GetObjectAttributesInput) -> GetObjectAttributesOutput;
    put_object(PutObjectInput) -> PutObjectOutput;
    copy_object(CopyObjectInput) -> CopyObjectOutput;
    delete_object(DeleteObjectInput) -> DeleteObjectOutput;
    delete_objects(DeleteObjectsInput) -> DeleteObjectsOutput;
    get_object_tagging(GetObjectTaggingInput) -> GetObjectTaggingOutput;
    put_object_tagging(PutObjectTaggingInput) -> PutObjectTaggingOutput;
    delete_object_tagging(DeleteObjectTaggingInput) -> DeleteObjectTaggingOutput;
    create_multipart_upload(CreateMultipartUploadInput) -> CreateMultipartUploadOutput;
    upload_part(UploadPartInput) -> UploadPartOutput;
    upload_part_copy(UploadPartCopyInput) -> UploadPartCopyOutput;
    complete_multipart_upload(CompleteMultipartUploadInput) -> CompleteMultipartUploadOutput;
    abort_multipart_upload(AbortMultipartUploadInput) -> AbortMultipartUploadOutput;
    list_parts(ListPartsInput) -> ListPartsOutput;
    list_multipart_uploads(ListMultipartUploadsInput) -> ListMultipartUploadsOutput;
}

fn ok<T>(output: T) -> S3Result<S3Response<T>> {
    Ok(S3Response::new(output))
}

/// Everything belongs to the swarm.
fn owner() -> Option<Owner> {
    Some(Owner { id: Some("dunlin".into()), display_name: Some("dunlin".into()) })
}

pub fn answerer(shared: &Arc<Shared>) -> Answerer {
    let (mut service, mut config) = (S3ServiceBuilder::new(Operations), S3Config::default());
    let guard = Guard { shared: shared.clone(), buckets: Arc::default() };
    config.xml_max_body_size = MAX_XML_BYTES;
    service.set_config(Arc::new(StaticConfigProvider::new(config.into())));
    service.set_validation(guard.clone());
    service.set_auth(guard.clone());
    service.set_access(guard);
    let service = service.build();
    Arc::new(move |request| answer(service.clone(), request).boxed())
}

async fn answer(service: S3Service, mut request: Request) -> Response {
    let visit = Visit::of(request.extensions());
    let answer = async {
        visit.breach.get().map_or(guard::screen(&request), |_| Err(s3_error!(EntityTooLarge)))?;
        intake::watch_document(&mut request)?;
        chunks::refine(&mut request);
        service
            .call(request.map(s3s::Body::http_body_unsync))
            .await
            .map_err(|_| s3_error!(InternalError))
    };
    let answer = answer.await;
    let answer = visit.breach.get().map_or(answer, |breach| Err(error::of_breach(*breach)));
    let mut response = match answer.or_else(|error| error.to_http_response()) {
        Ok(response) => response.map(Body::new),
        Err(_) => axum::response::IntoResponse::into_response(StatusCode::INTERNAL_SERVER_ERROR),
    };
    if response.status() == StatusCode::OK && response.headers().contains_key(header::CONTENT_RANGE)
    {
        *response.status_mut() = StatusCode::PARTIAL_CONTENT;
    }
    response.headers_mut().insert("x-amz-request-id", visit.id.into());
    if response.status().is_client_error() || response.status().is_server_error() {
        edited(response, "</Error>", &format!("<RequestId>{}</RequestId></Error>", visit.id)).await
    } else if visit.operation.get().is_some_and(|it| it == "GetObjectAttributes") {
        // It is the one answer in which AWS puts no quotes around an ETag.
        edited(edited(response, "<ETag>\"", "<ETag>").await, "\"</ETag>", "</ETag>").await
    } else {
        response
    }
}

/// Changes XML that s3s has written. Users' text in it is escaped, and so is never taken for a tag.
async fn edited(response: Response, old: &str, new: &str) -> Response {
    let (head, body) = response.into_parts();
    let xml = axum::body::to_bytes(body, MAX_XML_BYTES).await.unwrap_or_default();
    Response::from_parts(head, String::from_utf8_lossy(&xml).replace(old, new).into())
}

//! Who is let in, and with which requests.
//!
//! s3s passes over headers and parameters that it does not know, or hands them on to be overlooked.
//! A client that asks for encryption must not be told "done", so only what is listed here passes.

use std::{collections::BTreeSet, sync::Arc};

use http::{HeaderValue, Method, Uri, header};
use s3s::{
    S3Result,
    access::{S3Access, S3AccessContext},
    auth::{S3Auth, SecretKey},
    s3_error,
    validation::NameValidation,
};

use super::{
    Caller,
    buckets::SeenBuckets,
    checksum::Algorithm,
    error::{self, ForS3},
};
use crate::gateway::{Shared, headers::text, visit::Visit};

const MAX_PRESIGNED_SECONDS: u32 = 7 * 24 * 3600;

/// After `x-amz-`, with any value.
const HEADERS: &str = "api-version bypass-governance-retention checksum-algorithm checksum-mode \
    checksum-type content-sha256 date decoded-content-length sdk-checksum-algorithm te trailer user-agent";

const SOURCE: &str = "x-amz-copy-source x-amz-copy-source-if-match x-amz-copy-source-if-modified-since \
    x-amz-copy-source-if-none-match x-amz-copy-source-if-unmodified-since";
const CONDITIONS: &str = "if-match if-none-match if-unmodified-since";
const TRAITS: &str = "x-amz-tagging x-amz-meta-";
const LISTING: &str = "delimiter encoding-type prefix";

/// The headers and parameters that only some operations heed. One that ends in `-` is a prefix.
fn heeded_by(operation: &str) -> &'static [&'static str] {
    match operation {
        "ListBuckets" => &["bucket-region continuation-token max-buckets prefix"],
        "GetBucketLocation" => &["location"],
        "GetBucketVersioning" => &["versioning"],
        "ListObjects" => &[LISTING, "marker max-keys"],
        "ListObjectsV2" => {
            &[LISTING, "continuation-token fetch-owner list-type max-keys start-after"]
        }
        "ListObjectVersions" => &[LISTING, "key-marker max-keys version-id-marker versions"],
        "ListMultipartUploads" => &[LISTING, "key-marker max-uploads upload-id-marker uploads"],
        "ListParts" => &["max-parts part-number-marker uploadId"],
        "GetObjectAttributes" => {
            &["attributes x-amz-max-parts x-amz-object-attributes x-amz-part-number-marker"]
        }
        "GetObjectTagging" | "PutObjectTagging" | "DeleteObjectTagging" => &["tagging"],
        "PutObject" => &[CONDITIONS, TRAITS, "x-amz-write-offset-bytes"],
        // As in AWS, its directives say whether the traits count.
        "CopyObject" => {
            &[CONDITIONS, TRAITS, SOURCE, "x-amz-metadata-directive x-amz-tagging-directive"]
        }
        "DeleteObject" => &["if-match x-amz-if-match-last-modified-time x-amz-if-match-size"],
        "DeleteObjects" => &["delete"],
        // SDKs send the directives of a copy along when it is made in parts.
        "CreateMultipartUpload" => {
            &[TRAITS, "uploads x-amz-metadata-directive x-amz-tagging-directive"]
        }
        "UploadPart" => &["partNumber uploadId"],
        "UploadPartCopy" => &[SOURCE, "partNumber uploadId x-amz-copy-source-range"],
        "CompleteMultipartUpload" => &[CONDITIONS, "uploadId x-amz-mp-object-size"],
        "AbortMultipartUpload" => &["uploadId"],
        _ => &[],
    }
}

fn heeds(operation: &str, name: &str) -> bool {
    let mut known = heeded_by(operation).iter().flat_map(|names| names.split(' '));
    known.any(|it| it == name || it.ends_with('-') && name.starts_with(it))
}

/// These only ask for what is so anyway.
const HEADER_VALUES: [(&str, &str); 5] = [
    ("acl", "private"),
    ("acl", "bucket-owner-full-control"),
    ("bucket-object-lock-enabled", "false"),
    ("object-ownership", "BucketOwnerEnforced"),
    ("storage-class", "STANDARD"),
];

/// Of any operation.
const PARAMETERS: &str = "AWSAccessKeyId Expires Signature X-Amz-Algorithm X-Amz-Content-Sha256 \
    X-Amz-Credential X-Amz-Date X-Amz-Expires X-Amz-Signature X-Amz-SignedHeaders x-id \
    x-amz-checksum-mode x-amz-sdk-checksum-algorithm";

const PARAMETER_VALUES: [(&str, &str); 2] = [
    ("versionId", "null"),
    // JavaScript's SDK puts the checksum of no bytes in every URL that it presigns.
    ("x-amz-checksum-crc32", "AAAAAA=="),
];

#[derive(Clone)]
pub struct Guard {
    pub shared: Arc<Shared>,
    pub buckets: Arc<SeenBuckets>,
}

pub fn parameters(uri: &Uri) -> form_urlencoded::Parse<'_> {
    form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes())
}

/// What s3s must not even begin on.
pub fn screen<B>(request: &http::Request<B>) -> S3Result {
    let begins = |name: header::HeaderName, start: &str| {
        text(request.headers(), name).is_some_and(|it| it.trim().to_lowercase().starts_with(start))
    };
    if request.method() == Method::POST && begins(header::CONTENT_TYPE, "multipart/form-data") {
        // It would hold the whole file in memory, before it asks who sent it.
        Err(s3_error!(NotImplemented, "uploads by an HTML form are not supported: presign a PUT"))
    } else if begins(header::AUTHORIZATION, "aws ") {
        // It would not check the date, so such a request could be replayed for ever.
        Err(s3_error!(NotImplemented, "signature version 2 is supported in presigned URLs only"))
    } else {
        Ok(())
    }
}

fn is_supported(name: &str, value: &HeaderValue) -> bool {
    let has_value = |(known, only): &(&str, &str)| {
        name == *known && value.as_bytes().eq_ignore_ascii_case(only.as_bytes())
    };
    HEADERS.split(' ').any(|known| known == name)
        || name.strip_prefix("checksum-").is_some_and(|it| it.parse::<Algorithm>().is_ok())
        || HEADER_VALUES.iter().any(has_value)
}

/// `None` for version 2, which signs every `x-amz-` header.
fn signed_headers(context: &S3AccessContext<'_>) -> Option<String> {
    let parameter = |wanted: &str| {
        parameters(context.uri()).find(|(name, _)| name == wanted).map(|(_, it)| it.into_owned())
    };
    let of_header = || {
        let (_, rest) = text(context.headers(), "authorization")?.split_once("SignedHeaders=")?;
        rest.split(',').next().map(String::from)
    };
    let names = if parameter("X-Amz-Signature").is_some() {
        parameter("X-Amz-SignedHeaders")
    } else {
        of_header()
    };
    parameter("Signature").is_none().then(|| names.unwrap_or_default())
}

fn check_headers(context: &S3AccessContext<'_>) -> S3Result {
    let (signed, operation) = (signed_headers(context), context.s3_op().name());
    for (name, value) in context.headers().iter().map(|(name, value)| (name.as_str(), value)) {
        let is_signed = signed.as_ref().is_none_or(|signed| signed.split(';').any(|it| it == name));
        let needs_heeding = match name.strip_prefix("x-amz-") {
            // Or whoever has a presigned PUT could add a source, and copy what its signer can read.
            Some(rest) if !is_signed && rest != "content-sha256" => {
                return Err(s3_error!(AccessDenied, "the header {name} is not signed"));
            }
            Some(rest) => !is_supported(rest, value),
            None => {
                !context.method().is_safe() && (name.starts_with("if-") || name == "content-range")
            }
        };
        if needs_heeding && !heeds(operation, name) {
            return Err(s3_error!(
                NotImplemented,
                "{operation} does not support the header {name}, or not with that value"
            ));
        }
    }
    Ok(())
}

/// s3s takes a request with a misspelled one, or one that is newer than it, for a plain PUT or DELETE.
/// Only those of a download are the client's own business.
fn check_parameters(context: &S3AccessContext<'_>) -> S3Result {
    let (operation, mut seen) = (context.s3_op().name(), BTreeSet::new());
    let is_download = matches!(operation, "GetObject" | "HeadObject");
    for (name, value) in parameters(context.uri()) {
        let is_known = PARAMETERS.split(' ').any(|known| known.eq_ignore_ascii_case(&name))
            || PARAMETER_VALUES.contains(&(&name, &value))
            || (name.starts_with("x-amz-") || name.starts_with("content-"))
                && text(context.headers(), &*name) == Some(&value)
            || heeds(operation, &name) && !name.starts_with("x-amz-") && !name.starts_with("if-");
        if !seen.insert(name.clone()) {
            // Version 2 does not sign such a one, though it picks the operation.
            return Err(s3_error!(
                InvalidArgument,
                "the parameter {} is given twice",
                name.escape_debug()
            ));
        } else if name == "X-Amz-Expires"
            && !value.parse().is_ok_and(|it: u32| it <= MAX_PRESIGNED_SECONDS)
        {
            return Err(s3_error!(AccessDenied, "a URL is presigned for a week at most"));
        } else if !is_known && (!is_download || name == "versionId") {
            return Err(s3_error!(
                NotImplemented,
                "{operation} does not support the parameter {}",
                name.escape_debug()
            ));
        }
    }
    Ok(())
}

#[async_trait::async_trait]
impl S3Auth for Guard {
    async fn get_secret_key(&self, access_key: &str) -> S3Result<SecretKey> {
        match self.shared.keyring.peer_of(access_key).await.for_s3()? {
            Some(_) => Ok(self.shared.keyring.secret_of(access_key).into()),
            None => {
                Err(s3_error!(InvalidAccessKeyId, "there is no such access key, or it was revoked"))
            }
        }
    }
}

#[async_trait::async_trait]
impl S3Access for Guard {
    async fn check(&self, context: &mut S3AccessContext<'_>) -> S3Result {
        let visit = Visit::of(context.extensions_mut());
        visit.operation.get_or_init(|| context.s3_op().name().into());
        let unsigned = || {
            s3_error!(AccessDenied, "the request is not signed: `dunlin keys create` makes a key")
        };
        let access_key = visit.key.get_or_init(|| {
            context.credentials().map(|it| it.access_key.clone()).unwrap_or_default()
        });
        let peer = self.shared.keyring.peer_of(access_key).await.for_s3();
        let peer = peer.inspect_err(|error| error::note(error, &visit))?.ok_or_else(unsigned)?;
        check_headers(context).and(check_parameters(context))?;
        let caller =
            Caller { shared: self.shared.clone(), peer, visit, buckets: self.buckets.clone() };
        context.extensions_mut().insert(caller);
        Ok(())
    }
}

/// Any folder at the top is a bucket. Only a new one must have a name that AWS would allow.
impl NameValidation for Guard {
    fn validate_bucket_name(&self, name: &str) -> bool {
        !name.is_empty()
    }
}

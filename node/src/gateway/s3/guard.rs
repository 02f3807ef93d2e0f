//! Who is let in, and with which requests.
//!
//! s3s passes over headers and parameters that it does not know, or hands them on to be overlooked.
//! A client that asks for encryption must not be told "done", so only what is listed here passes.

use std::sync::Arc;

use http::{HeaderMap, HeaderValue, Method, Uri, header};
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
use crate::gateway::{Shared, visit::Visit};

/// After `x-amz-`, with any value.
const HEADERS: &str = "api-version bypass-governance-retention checksum-algorithm checksum-mode \
    checksum-type content-sha256 copy-source copy-source-if-match copy-source-if-modified-since \
    copy-source-if-none-match copy-source-if-unmodified-since copy-source-range date \
    decoded-content-length if-match-last-modified-time if-match-size max-parts \
    metadata-directive mp-object-size object-attributes part-number-marker sdk-checksum-algorithm \
    tagging tagging-directive te trailer user-agent write-offset-bytes";

/// These only ask for what is so anyway.
const HEADER_VALUES: [(&str, &str); 5] = [
    ("acl", "private"),
    ("acl", "bucket-owner-full-control"),
    ("bucket-object-lock-enabled", "false"),
    ("object-ownership", "BucketOwnerEnforced"),
    ("storage-class", "STANDARD"),
];

const PARAMETERS: &str = "AWSAccessKeyId Expires Signature X-Amz-Algorithm X-Amz-Content-Sha256 \
    X-Amz-Credential X-Amz-Date X-Amz-Expires X-Amz-Signature X-Amz-SignedHeaders attributes \
    bucket-region continuation-token delete delimiter encoding-type fetch-owner key-marker list-type \
    location marker max-buckets max-keys max-parts max-uploads part-number-marker partNumber prefix \
    start-after tagging upload-id-marker uploadId uploads version-id-marker versioning versions x-id \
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

pub fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    str::from_utf8(headers.get(name)?.as_bytes()).ok()
}

/// What s3s must not even begin on.
pub fn screen<B>(request: &http::Request<B>) -> S3Result {
    let begins = |name: header::HeaderName, start: &str| {
        text(request.headers(), name.as_str())
            .is_some_and(|it| it.trim().to_lowercase().starts_with(start))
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
        || name.starts_with("meta-")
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
    let signed = signed_headers(context);
    for (name, value) in context.headers() {
        let Some(rest) = name.as_str().strip_prefix("x-amz-") else { continue };
        let is_signed = signed.as_ref().is_none_or(|signed| signed.split(';').any(|it| it == name));
        if !is_supported(rest, value) {
            return Err(s3_error!(
                NotImplemented,
                "the header {name} is not supported, or not with that value"
            ));
        } else if !is_signed && rest != "content-sha256" {
            // Or whoever has a presigned PUT could add a source, and copy what its signer can read.
            return Err(s3_error!(AccessDenied, "the header {name} is not signed"));
        }
    }
    Ok(())
}

/// An unknown one may name an operation that is newer than s3s, which would take it for a plain PUT
/// or DELETE. Only those of a download are the client's own business.
fn check_parameters(context: &S3AccessContext<'_>) -> S3Result {
    let is_download = matches!(context.s3_op().name(), "GetObject" | "HeadObject");
    for (name, value) in parameters(context.uri()) {
        let is_known = PARAMETERS.split(' ').any(|known| known.eq_ignore_ascii_case(&name))
            || PARAMETER_VALUES.contains(&(&name, &value))
            || text(context.headers(), &name) == Some(&value);
        if !is_known && (!is_download || name == "versionId") {
            return Err(s3_error!(
                NotImplemented,
                "{} with the parameter {} is not supported",
                context.s3_op().name(),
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

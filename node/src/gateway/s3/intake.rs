//! A body on its way into extents, checked against all that its request claims. Nothing that fails a
//! check is ever part of a file.

use std::{ops::Range, sync::Arc};

use axum::{body::Body, extract::Request};
use base64::prelude::{BASE64_STANDARD, Engine};
use dunlin_placement::{Attributes, Cut, FilePath, Intent, Payload, Snapshot, Upload};
use futures::{StreamExt, TryStreamExt, stream::BoxStream};
use http::HeaderMap;
use http_body_util::BodyExt;
use md5::{Digest, Md5};
use parking_lot::Mutex;
use s3s::{S3Error, S3Request, S3Result, StdError, TrailingHeaders, dto::StreamingBlob, s3_error};

use super::{
    Caller,
    checksum::{Algorithm, Checksum, Hasher},
    error::{ForS3, bad_request, of_breach},
    guard::parameters,
};
use crate::gateway::{headers::text, visit::Breach};

/// What a request says of its body, and the digests of what has come so far.
pub struct Claims {
    md5: Option<[u8; 16]>,
    checksum: Option<String>,
    has_trailer: bool,
    /// Whether the client has chosen the algorithm, and so expects to hear of it.
    pub is_named: bool,
    digests: (Md5, Hasher),
}

impl Claims {
    /// `required` is the algorithm of the upload that the body is a part of.
    pub fn of(headers: &HeaderMap, required: Option<Algorithm>) -> S3Result<Self> {
        let decode =
            |text| BASE64_STANDARD.decode(text).ok().and_then(|bytes| bytes.try_into().ok());
        let md5 = text(headers, "content-md5")
            .map(|it| decode(it).ok_or_else(|| s3_error!(InvalidDigest)));
        let (sent, checksum) = Algorithm::claimed(headers)?.unzip();
        let named = ["x-amz-trailer", "x-amz-checksum-algorithm", "x-amz-sdk-checksum-algorithm"];
        let named =
            named.iter().find_map(|name| text(headers, *name)).map(str::parse).transpose()?;
        let algorithm = sent.or(named).or(required);
        if let Some(required) = required.filter(|_| algorithm != required) {
            return Err(s3_error!(
                InvalidRequest,
                "the upload was created with {required}, so its parts must have that"
            ));
        }
        Ok(Self {
            md5: md5.transpose()?,
            checksum,
            has_trailer: headers.contains_key("x-amz-trailer"),
            is_named: algorithm.is_some(),
            digests: (Md5::new(), algorithm.unwrap_or_default().hasher()),
        })
    }

    fn update(&mut self, bytes: &[u8]) {
        self.digests.0.update(bytes);
        self.digests.1.update(bytes);
    }

    fn verify(self, trailers: Option<&TrailingHeaders>) -> S3Result<([u8; 16], Checksum)> {
        let (md5, checksum): ([u8; 16], _) =
            (self.digests.0.finalize().into(), self.digests.1.finish());
        let trailers = trailers.and_then(TrailingHeaders::take).unwrap_or_default();
        let trailer = text(&trailers, checksum.algorithm.header());
        if self.has_trailer && trailer.is_none() {
            return Err(s3_error!(IncompleteBody, "the trailer that was announced is missing"));
        } else if self.md5.is_some_and(|claimed| claimed != md5) {
            return Err(s3_error!(
                BadDigest,
                "the MD5 of what was received is {}",
                BASE64_STANDARD.encode(md5)
            ));
        }
        self.checksum
            .as_deref()
            .into_iter()
            .chain(trailer)
            .try_for_each(|it| checksum.verify(it))?;
        Ok((md5, checksum))
    }
}

/// The claims of a request whose XML s3s reads, and does not check.
#[derive(Clone)]
struct Document(Arc<Mutex<Option<Claims>>>);

/// Has the XML of a delete or a tagging hashed as s3s reads it, for [`verify_document`].
pub fn watch_document(request: &mut Request) -> S3Result {
    let has_one = parameters(request.uri()).any(|(name, _)| name == "delete" || name == "tagging");
    // Chunks cannot be told from their framing here.
    if has_one && !request.headers().contains_key("x-amz-decoded-content-length") {
        let document = Document(Mutex::new(Some(Claims::of(request.headers(), None)?)).into());
        request.extensions_mut().insert(document.clone());
        *request.body_mut() =
            Body::new(std::mem::take(request.body_mut()).inspect_frame(move |frame| {
                if let Some((claims, bytes)) = document.0.lock().as_mut().zip(frame.data_ref()) {
                    claims.update(bytes);
                }
            }));
    }
    Ok(())
}

pub fn verify_document<T>(request: &S3Request<T>) -> S3Result {
    match request.extensions.get::<Document>().and_then(|it| it.0.lock().take()) {
        Some(claims) => claims.verify(None).map(drop),
        None => Err(s3_error!(NotImplemented, "XML in aws-chunked framing is not supported")),
    }
}

pub enum Source<'a> {
    /// A request's body, with its announced length and its trailers.
    Body(Option<StreamingBlob>, Option<i64>, Option<TrailingHeaders>),
    /// Offsets of the file.
    File(&'a Snapshot, Range<u64>),
}

/// Which write the bytes are stored for.
pub enum Purpose {
    Whole(Attributes),
    PartOf(Intent),
}

pub struct Taken {
    pub payload: Payload,
    pub length: u64,
    pub md5: [u8; 16],
    pub checksum: Checksum,
}

/// s3s does not export the types of these errors.
fn unreadable(cause: StdError) -> S3Error {
    match cause.to_string() {
        cause if cause.contains("SignatureMismatch") => {
            s3_error!(SignatureDoesNotMatch, "a chunk's signature is wrong")
        }
        cause if cause.contains("Sha256Mismatch") => bad_request(
            "XAmzContentSHA256Mismatch",
            "the body does not have the SHA-256 that was signed".into(),
        ),
        cause => s3_error!(IncompleteBody, "the body cannot be read: {cause}"),
    }
}

impl Caller {
    pub(super) async fn take(
        &self,
        source: Source<'_>,
        mut claims: Claims,
        path: &FilePath,
        purpose: Purpose,
    ) -> S3Result<Taken> {
        let (expected, read_buffers) = match &source {
            Source::Body(_, length, _) => (length.map(|length| length as u64), 0),
            Source::File(_, range) => (Some(range.end - range.start), 1),
        };
        let most = self.shared.limits.max_body_bytes;
        if expected > Some(most) {
            return Err(of_breach(Breach::TooLarge(most)));
        }
        let (files, _place) = self
            .shared
            .room
            .for_transfer_and(&self.peer.files(), expected, |buffer| read_buffers * buffer)
            .await
            .for_s3()?;
        let (mut chunks, trailers): (BoxStream<_>, _) = match source {
            Source::Body(body, _, trailers) => {
                (futures::stream::iter(body).flatten().map_err(unreadable).boxed(), trailers)
            }
            Source::File(file, range) => {
                (files.inner.read(file, range).map(ForS3::for_s3).boxed(), None)
            }
        };
        let upload = files.inner.upload(path, Cut::After(b'\n')).expecting(expected.unwrap_or(0));
        let mut upload: Upload = match purpose {
            Purpose::Whole(attributes) => upload.creating(attributes),
            Purpose::PartOf(intent) => upload.for_intent(intent),
        };
        let mut length = 0;
        while let Some(chunk) = chunks.try_next().await? {
            length += chunk.len() as u64;
            if Some(length) > expected.or(Some(most)) {
                return Err(s3_error!(IncompleteBody, "the body is longer than was announced"));
            }
            claims.update(&chunk);
            upload.write(&chunk).await.for_s3()?;
            self.visit.passed_on();
        }
        // s3s takes a body that is cut between two chunks for a whole one.
        if let Some(expected) = expected.filter(|expected| *expected != length) {
            return Err(s3_error!(
                IncompleteBody,
                "the body has {length} bytes, and not {expected}"
            ));
        }
        let (md5, checksum) = claims.verify(trailers.as_ref())?;
        if let Purpose::PartOf(_) = purpose {
            upload.cut_here().await.for_s3()?;
        }
        Ok(Taken { payload: upload.finish().await.for_s3()?, length, md5, checksum })
    }
}

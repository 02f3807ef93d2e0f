//! Dunlin's errors under S3's codes.

use dunlin_placement::Error as Cause;
use s3s::{S3Error, S3ErrorCode as Code, S3Result};

use crate::{
    Error, ErrorKind,
    gateway::visit::{Breach, Visit},
};

pub trait ForS3<T> {
    fn for_s3(self) -> S3Result<T>;
}

fn error(kind: ErrorKind, message: String) -> S3Error {
    let code = match kind {
        ErrorKind::Invalid => Code::InvalidRequest,
        ErrorKind::NotFound => Code::NoSuchKey,
        ErrorKind::ConditionFailed => Code::PreconditionFailed,
        ErrorKind::Sealed => Code::InvalidObjectState,
        ErrorKind::Denied => Code::AccessDenied,
        // Nothing was changed. After any other error of the server's, a write may have landed.
        ErrorKind::Unavailable | ErrorKind::Stopped => Code::ServiceUnavailable,
        _ => Code::InternalError,
    };
    S3Error::with_message(code, message)
}

impl<T> ForS3<T> for Result<T, Cause> {
    fn for_s3(self) -> S3Result<T> {
        self.map_err(|cause| match cause {
            Cause::Closed => S3Error::with_message(Code::NoSuchUpload, cause.to_string()),
            _ => error(Error::of(cause.clone(), "").kind(), cause.to_string()),
        })
    }
}

impl<T> ForS3<T> for crate::Result<T> {
    fn for_s3(self) -> S3Result<T> {
        self.map_err(|cause| error(cause.kind(), cause.to_string()))
    }
}

pub fn of_breach(breach: Breach) -> S3Error {
    let code = match breach {
        Breach::TooLarge(_) | Breach::HeldWhole => Code::EntityTooLarge,
        Breach::TooSlow => Code::RequestTimeout,
    };
    S3Error::with_message(code, breach.to_string())
}

/// Has an error of this side logged.
pub fn note(error: &S3Error, visit: &Visit) {
    if matches!(error.code(), Code::InternalError | Code::ServiceUnavailable) {
        visit.failure.get_or_init(|| error.message().unwrap_or_default().into());
    }
}

/// With a code that s3s does not have.
pub fn bad_request(code: &'static str, message: String) -> S3Error {
    let mut error = S3Error::with_message(Code::Custom(code.into()), message);
    error.set_status_code(http::StatusCode::BAD_REQUEST);
    error
}

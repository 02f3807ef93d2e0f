//! `If-Match` and its kin. A write tests the file as it was read, and lands only on that version.

use dunlin_placement::{Condition, Error as Cause, FilePath, Summary};
use http::{HeaderMap, StatusCode};
use s3s::{
    S3Error, S3ErrorCode, S3Result,
    dto::{ETag, Timestamp, TimestampFormat},
    s3_error,
};

use super::{
    Caller,
    error::ForS3,
    object::{etag, modified},
};
use crate::gateway::headers::text;

/// A version also changes with the tags, and for a rival that leaves the condition true.
const MAX_TRIES: usize = 8;

pub fn failed() -> S3Error {
    s3_error!(PreconditionFailed, "a condition of the request does not hold")
}

/// The conditions in the headers that begin with `prefix`.
pub struct Conditions<'a> {
    pub headers: &'a HeaderMap,
    pub prefix: &'a str,
    pub path: &'a FilePath,
}

impl<'a> Conditions<'a> {
    pub fn on(path: &'a FilePath, headers: &'a HeaderMap) -> Self {
        Self { headers, prefix: "", path }
    }

    fn header(&self, name: &str) -> Option<&str> {
        text(self.headers, format!("{}{name}", self.prefix))
    }

    /// `None` if there is no such header.
    fn names(&self, header: &str, file: &Summary) -> Option<bool> {
        let (own, tags) = (etag(self.path, file), self.header(header)?.split(',').map(str::trim));
        let is_own = |tag: ETag| {
            if header == "if-match" { tag.strong_cmp(&own) } else { tag.weak_cmp(&own) }
        };
        Some(tags.into_iter().any(|tag| tag == "*" || tag.parse().is_ok_and(is_own)))
    }

    fn is_modified_since(&self, header: &str, file: &Summary) -> Option<bool> {
        Some(
            modified(file)
                > Timestamp::parse(TimestampFormat::HttpDate, self.header(header)?).ok()?,
        )
    }

    /// In the order of RFC 9110, 13.2.2. Returns whether the client's own copy is out of date.
    pub fn for_reading(&self, file: &Summary) -> S3Result<bool> {
        let is_unchanged = self.is_modified_since("if-unmodified-since", file).map(|is| !is);
        self.names("if-match", file)
            .or(is_unchanged)
            .unwrap_or(true)
            .then_some(())
            .ok_or_else(failed)?;
        let is_other = self.names("if-none-match", file).map(|is| !is);
        Ok(is_other.or(self.is_modified_since("if-modified-since", file)).unwrap_or(true))
    }

    pub fn are_any(&self) -> bool {
        ["if-match", "if-none-match", "if-unmodified-since"]
            .iter()
            .any(|name| self.header(name).is_some())
    }

    pub fn for_writing(&self, file: Option<&Summary>) -> S3Result {
        match file {
            Some(file) if self.names("if-none-match", file) == Some(true) => Err(failed()),
            Some(file) => self.for_reading(file).map(drop),
            None if self.header("if-match").is_some() => {
                Err(s3_error!(NoSuchKey, "there is no such object"))
            }
            None => Ok(()),
        }
    }
}

pub fn not_modified(headers: HeaderMap) -> S3Error {
    let mut answer = S3Error::new(S3ErrorCode::NotModified);
    answer.set_status_code(StatusCode::NOT_MODIFIED);
    answer.set_headers(headers);
    answer
}

impl Caller {
    pub(super) async fn summary(&self, path: &FilePath) -> S3Result<Option<Summary>> {
        Ok(self.files().snapshot(path).await.for_s3()?.map(|file| file.summary))
    }

    /// Makes `write` on condition that the file is still as `test` has passed it. With no test it
    /// reads nothing first.
    pub(super) async fn write_if<T, F: Future<Output = Result<T, Cause>>>(
        &self,
        path: &FilePath,
        test: Option<impl Fn(Option<&Summary>) -> S3Result>,
        write: impl Fn(Condition) -> F,
    ) -> S3Result<T> {
        let Some(test) = test else { return write(Condition::Always).await.for_s3() };
        for _ in 0..MAX_TRIES {
            let file = self.summary(path).await?;
            test(file.as_ref())?;
            match write(file.map_or(Condition::IfAbsent, |file| Condition::IfVersion(file.version)))
                .await
            {
                Err(Cause::Exists | Cause::WrongVersion { .. }) => {}
                outcome => return outcome.for_s3(),
            }
        }
        Err(conflict())
    }
}

pub fn conflict() -> S3Error {
    s3_error!(ConditionalRequestConflict, "others keep changing the object; try again")
}

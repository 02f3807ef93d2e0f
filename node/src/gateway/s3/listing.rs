//! A bucket's objects, a page at a time, in each of S3's three spellings.

use dunlin_placement::{Listed, Listing, Summary};
use futures::{StreamExt, TryStreamExt};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use s3s::{S3Request, S3Response, S3Result, dto::*, s3_error};

use super::{
    Caller,
    error::ForS3,
    object::{etag, length, modified},
    ok, owner,
};

const MAX_PAGE: usize = 1000;
const ESCAPED: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'/').remove(b'-').remove(b'_').remove(b'.').remove(b'~');

pub fn url_encoded(text: &str) -> String {
    utf8_percent_encode(text, ESCAPED).to_string()
}

pub fn page_size(wanted: Option<i32>) -> S3Result<usize> {
    let wanted = wanted.map_or(Ok(MAX_PAGE), usize::try_from);
    Ok(wanted
        .map_err(|_| s3_error!(InvalidArgument, "a page's size is not negative"))?
        .min(MAX_PAGE))
}

/// What every listing is asked.
pub struct Question {
    pub bucket: String,
    pub prefix: Option<String>,
    pub delimiter: Option<String>,
    pub encoding: Option<EncodingType>,
}

impl Question {
    /// In terms of paths.
    pub fn listing(&self, caller: &Caller, after: Option<&str>) -> S3Result<Listing> {
        if self.encoding.as_ref().is_some_and(|it| it.as_str() != EncodingType::URL) {
            return Err(s3_error!(InvalidArgument, "the only encoding is url"));
        }
        let path = |key: &str| format!("/{}/{key}", self.bucket);
        Ok(Listing {
            prefix: path(self.prefix.as_deref().unwrap_or_default()),
            delimiter: self.delimiter.clone(),
            // Even with none given, since a file at the bucket's own name and a `/` has no key.
            after: Some(path(after.unwrap_or_default())),
            grant: (*caller.peer.grant).clone(),
            is_stale: false,
        })
    }

    pub fn key_of<'a>(&self, path: &'a str) -> &'a str {
        &path[self.bucket.len() + 2..]
    }

    pub fn spell(&self, text: &str) -> String {
        if self.encoding.is_some() { url_encoded(text) } else { text.into() }
    }

    pub fn spelled_prefix(&self) -> Option<String> {
        Some(self.spell(self.prefix.as_deref().unwrap_or_default()))
    }

    pub fn spelled_delimiter(&self) -> Option<String> {
        self.delimiter.as_deref().filter(|it| !it.is_empty()).map(|it| self.spell(it))
    }
}

struct Page {
    /// Their keys are spelled as was asked.
    objects: Vec<(String, ETag, Summary)>,
    folders: Vec<CommonPrefix>,
    /// The last key or folder, if there are more.
    last: Option<String>,
}

impl Page {
    fn contents(&self, with_owner: bool) -> Option<Vec<Object>> {
        let object = |(key, etag, file): &(String, ETag, Summary)| Object {
            key: Some(key.clone()),
            e_tag: Some(etag.clone()),
            last_modified: Some(modified(file)),
            size: Some(length(file) as i64),
            storage_class: Some(ObjectStorageClass::from_static(ObjectStorageClass::STANDARD)),
            owner: owner().filter(|_| with_owner),
            ..Default::default()
        };
        Some(self.objects.iter().map(object).collect())
    }
}

impl Caller {
    async fn page(&self, question: &Question, after: Option<&str>, most: usize) -> S3Result<Page> {
        let listing = self.files().listing(question.listing(self, after)?);
        let mut found: Vec<_> = listing.take(most + 1).try_collect().await.for_s3()?;
        if found.is_empty() {
            self.require_bucket(&question.bucket).await?;
        }
        let has_more = found.len() > most;
        found.truncate(most);
        let last =
            found.last().filter(|_| has_more).map(|last| question.key_of(last.name()).into());
        let mut page = Page { objects: Vec::new(), folders: Vec::new(), last };
        for listed in found {
            let key = question.spell(question.key_of(listed.name()));
            match listed {
                Listed::File(path, file) => page.objects.push((key, etag(&path, &file), file)),
                Listed::Folder(_) => page.folders.push(CommonPrefix { prefix: Some(key) }),
            }
        }
        Ok(page)
    }

    pub(super) async fn list_objects(
        &self,
        request: S3Request<ListObjectsInput>,
    ) -> S3Result<S3Response<ListObjectsOutput>> {
        let ListObjectsInput {
            bucket,
            prefix,
            delimiter,
            encoding_type: encoding,
            marker,
            max_keys,
            ..
        } = request.input;
        let (question, most) =
            (Question { bucket, prefix, delimiter, encoding }, page_size(max_keys)?);
        let page = self.page(&question, marker.as_deref(), most).await?;
        ok(ListObjectsOutput {
            contents: page.contents(true),
            is_truncated: Some(page.last.is_some()),
            next_marker: page.last.map(|last| question.spell(&last)),
            common_prefixes: Some(page.folders),
            marker: Some(question.spell(&marker.unwrap_or_default())),
            max_keys: max_keys.or(Some(most as i32)),
            delimiter: question.spelled_delimiter(),
            // Clients decode every name in this listing but this one.
            prefix: Some(question.prefix.unwrap_or_default()),
            encoding_type: question.encoding,
            name: Some(question.bucket),
            request_charged: None,
        })
    }

    pub(super) async fn list_objects_v2(
        &self,
        request: S3Request<ListObjectsV2Input>,
    ) -> S3Result<S3Response<ListObjectsV2Output>> {
        let ListObjectsV2Input {
            bucket,
            prefix,
            delimiter,
            encoding_type: encoding,
            start_after,
            continuation_token,
            max_keys,
            fetch_owner,
            ..
        } = request.input;
        let (question, most) =
            (Question { bucket, prefix, delimiter, encoding }, page_size(max_keys)?);
        let decode =
            |token| hex::decode(token).ok().and_then(|bytes| String::from_utf8(bytes).ok());
        let resumed = continuation_token.as_ref().filter(|it| !it.is_empty()).map(decode);
        let resumed = resumed
            .map(|it| it.ok_or_else(|| s3_error!(InvalidArgument, "that is no continuation token")))
            .transpose()?;
        let page = self
            .page(&question, resumed.as_ref().or(start_after.as_ref()).map(String::as_str), most)
            .await?;
        ok(ListObjectsV2Output {
            contents: page.contents(fetch_owner == Some(true)),
            key_count: Some((page.objects.len() + page.folders.len()) as i32),
            is_truncated: Some(page.last.is_some()),
            next_continuation_token: page.last.map(hex::encode),
            common_prefixes: Some(page.folders),
            continuation_token,
            start_after: start_after.map(|it| question.spell(&it)),
            max_keys: max_keys.or(Some(most as i32)),
            delimiter: question.spelled_delimiter(),
            prefix: question.spelled_prefix(),
            encoding_type: question.encoding,
            name: Some(question.bucket),
            request_charged: None,
        })
    }

    /// As of a bucket that never had versioning: each object has one version, `null`.
    pub(super) async fn list_object_versions(
        &self,
        request: S3Request<ListObjectVersionsInput>,
    ) -> S3Result<S3Response<ListObjectVersionsOutput>> {
        let ListObjectVersionsInput {
            bucket,
            prefix,
            delimiter,
            encoding_type: encoding,
            key_marker,
            version_id_marker,
            max_keys,
            ..
        } = request.input;
        let (question, most) =
            (Question { bucket, prefix, delimiter, encoding }, page_size(max_keys)?);
        let page = self.page(&question, key_marker.as_deref(), most).await?;
        let version = |Object { key, e_tag, last_modified, size, owner, .. }| ObjectVersion {
            key,
            e_tag,
            last_modified,
            size,
            owner,
            is_latest: Some(true),
            version_id: Some("null".into()),
            storage_class: Some(ObjectVersionStorageClass::from_static(
                ObjectVersionStorageClass::STANDARD,
            )),
            ..Default::default()
        };
        ok(ListObjectVersionsOutput {
            versions: page.contents(true).map(|objects| objects.into_iter().map(version).collect()),
            is_truncated: Some(page.last.is_some()),
            next_version_id_marker: page.last.as_ref().map(|_| "null".into()),
            next_key_marker: page.last.map(|last| question.spell(&last)),
            common_prefixes: Some(page.folders),
            key_marker: Some(question.spell(&key_marker.unwrap_or_default())),
            version_id_marker,
            max_keys: Some(most as i32),
            delimiter: question.spelled_delimiter(),
            prefix: question.spelled_prefix(),
            encoding_type: question.encoding,
            name: Some(question.bucket),
            ..Default::default()
        })
    }
}

//! An object's tags. Changing them leaves its ETag and its time as they are.

use dunlin_placement::{Condition, Error as Cause, Touch};
use s3s::{S3Request, S3Response, S3Result, dto::*, s3_error};
use serde::{Deserialize, Serialize};

use super::{
    Caller,
    conditions::conflict,
    error::ForS3,
    intake,
    object::{Object, Traits},
    ok,
};

const MAX_TAGS: usize = 10;
const MAX_KEY_CHARS: usize = 128;
const MAX_VALUE_CHARS: usize = 256;
const MAX_TRIES: usize = 8;

/// Sorted by key.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Tags(pub Vec<(String, String)>);

impl Tags {
    fn new(mut tags: Vec<(String, String)>) -> S3Result<Self> {
        let fits = |(key, value): &(String, String)| {
            (1..=MAX_KEY_CHARS).contains(&key.chars().count())
                && value.chars().count() <= MAX_VALUE_CHARS
        };
        tags.sort();
        if tags.len() > MAX_TAGS || tags.windows(2).any(|pair| pair[0].0 == pair[1].0) {
            Err(s3_error!(InvalidTag, "an object has up to {MAX_TAGS} tags, with different keys"))
        } else if !tags.iter().all(fits) {
            Err(s3_error!(
                InvalidTag,
                "a tag's key has 1 to {MAX_KEY_CHARS} characters, and its value up to {MAX_VALUE_CHARS}"
            ))
        } else {
            Ok(Self(tags))
        }
    }

    pub fn of_header(text: &str) -> S3Result<Self> {
        Self::new(form_urlencoded::parse(text.as_bytes()).into_owned().collect())
    }
}

impl Caller {
    async fn set_tags(&self, bucket: &str, key: &str, tags: Tags) -> S3Result {
        let path = self.writable(bucket, key)?;
        for _ in 0..MAX_TRIES {
            let Object { snapshot, traits } = self.object(bucket, key).await?;
            let (label, same_label) = (
                Traits { tags: tags.clone(), ..traits }.label(),
                Condition::IfLabelled(snapshot.labelled),
            );
            match self.files().relabel(&path, label, same_label, Touch::KeepTime).await {
                Err(Cause::WrongVersion { .. } | Cause::NotFound) => {}
                outcome => return outcome.for_s3().map(drop),
            }
        }
        Err(conflict())
    }

    pub(super) async fn get_object_tagging(
        &self,
        request: S3Request<GetObjectTaggingInput>,
    ) -> S3Result<S3Response<GetObjectTaggingOutput>> {
        let Tags(tags) = self.object(&request.input.bucket, &request.input.key).await?.traits.tags;
        let tag_set = tags
            .into_iter()
            .map(|(key, value)| Tag { key: Some(key), value: Some(value) })
            .collect();
        ok(GetObjectTaggingOutput { tag_set, version_id: None })
    }

    pub(super) async fn put_object_tagging(
        &self,
        request: S3Request<PutObjectTaggingInput>,
    ) -> S3Result<S3Response<PutObjectTaggingOutput>> {
        intake::verify_document(&request)?;
        let PutObjectTaggingInput { bucket, key, tagging, .. } = request.input;
        let pair = |Tag { key, value }| (key.unwrap_or_default(), value.unwrap_or_default());
        let tags = Tags::new(tagging.tag_set.into_iter().map(pair).collect())?;
        self.set_tags(&bucket, &key, tags).await.and(ok(Default::default()))
    }

    pub(super) async fn delete_object_tagging(
        &self,
        request: S3Request<DeleteObjectTaggingInput>,
    ) -> S3Result<S3Response<DeleteObjectTaggingOutput>> {
        self.set_tags(&request.input.bucket, &request.input.key, Tags::default())
            .await
            .and(ok(Default::default()))
    }
}

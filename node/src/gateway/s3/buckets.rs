//! A bucket is a folder at the top that has files in it, or a marker at `/.dunlin/buckets/NAME`.
//!
//! So a folder that the command has written is a bucket at once. And no race with `DeleteBucket`
//! can lose an object, since that object is the bucket again.

use std::{
    collections::BTreeMap,
    time::{Duration, SystemTime},
};

use dunlin_placement::{Attributes, Condition, Error as Cause, FilePath, Listed, Listing};
use futures::TryStreamExt;
use parking_lot::Mutex;
use s3s::{S3Request, S3Response, S3Result, dto::*, s3_error};
use tokio::time::Instant;

use super::{Caller, error::ForS3, ok, owner};

const MARKERS: &str = "/.dunlin/buckets/";
const BELIEVED_FOR: Duration = Duration::from_secs(1);
const MAX_LISTED: usize = 10_000;

/// The markers that were seen a moment ago, so that a write need not read one first.
#[derive(Default)]
pub struct SeenBuckets(Mutex<BTreeMap<String, Instant>>);

fn marker(bucket: &str) -> S3Result<FilePath> {
    format!("{MARKERS}{bucket}").parse().map_err(|_| s3_error!(InvalidBucketName))
}

fn is_good_name(bucket: &str) -> bool {
    s3s::path::check_bucket_name(bucket) && !bucket.contains(".-") && !bucket.contains("-.")
}

fn no_such_bucket() -> s3s::S3Error {
    s3_error!(NoSuchBucket, "there is no such bucket")
}

impl Caller {
    fn may_see(&self, bucket: &str) -> S3Result {
        self.peer.grant.may_list(&format!("/{bucket}/")).for_s3().map(drop)
    }

    async fn is_marked(&self, bucket: &str) -> S3Result<bool> {
        Ok(self.files().snapshot(&marker(bucket)?).await.for_s3()?.is_some())
    }

    async fn has_files(&self, bucket: &str) -> S3Result<bool> {
        Ok(self.files().list(&format!("/{bucket}/"), true).try_next().await.for_s3()?.is_some())
    }

    async fn mark(&self, bucket: &str) -> S3Result {
        let (path, files) = (marker(bucket)?, self.files());
        let empty = files.payload(&path, &[], Attributes::default()).await.for_s3()?;
        match files.put(&path, empty, Condition::IfAbsent).await {
            Err(Cause::Exists) => Ok(()),
            outcome => outcome.for_s3().map(drop),
        }
    }

    pub(super) async fn require_bucket(&self, bucket: &str) -> S3Result {
        self.may_see(bucket)?;
        let exists = self.is_marked(bucket).await? || self.has_files(bucket).await?;
        exists.then_some(()).ok_or_else(no_such_bucket)
    }

    /// The path of an object that is to be changed. Its bucket gets a marker, so that it does not
    /// vanish with its last object.
    pub(super) async fn target(&self, bucket: &str, key: &str) -> S3Result<FilePath> {
        let path = self.writable(bucket, key)?;
        self.keep_bucket(bucket).await.map(|()| path)
    }

    pub(super) async fn keep_bucket(&self, bucket: &str) -> S3Result {
        if self.buckets.0.lock().get(bucket).is_some_and(|seen| seen.elapsed() < BELIEVED_FOR) {
            return Ok(());
        } else if !self.is_marked(bucket).await? {
            self.has_files(bucket).await?.then_some(()).ok_or_else(no_such_bucket)?;
            self.mark(bucket).await?;
        }
        let mut seen = self.buckets.0.lock();
        seen.retain(|_, seen| seen.elapsed() < BELIEVED_FOR);
        seen.insert(bucket.into(), Instant::now());
        Ok(())
    }

    /// As in AWS's first region, it is no error if it exists.
    pub(super) async fn create_bucket(
        &self,
        request: S3Request<CreateBucketInput>,
    ) -> S3Result<S3Response<CreateBucketOutput>> {
        let CreateBucketInput { bucket, create_bucket_configuration: wishes, .. } = request.input;
        self.may_change_within(&bucket)?;
        if wishes.is_some_and(|it| it.bucket.is_some() || it.location.is_some()) {
            return Err(s3_error!(NotImplemented, "directory buckets are not supported"));
        } else if !is_good_name(&bucket) && self.require_bucket(&bucket).await.is_err() {
            return Err(s3_error!(
                InvalidBucketName,
                "a new bucket's name is 3 to 63 lower-case letters, digits, dots and hyphens"
            ));
        }
        self.mark(&bucket).await?;
        ok(CreateBucketOutput {
            location: Some(format!("/{}", super::listing::url_encoded(&bucket))),
        })
    }

    /// Whether the key may change anything at all in the bucket.
    pub(super) fn may_change_within(&self, bucket: &str) -> S3Result {
        let grant = &self.peer.grant;
        self.may_see(bucket)?;
        grant.may_write(grant.prefix.as_ref().map_or("/", FilePath::as_str)).for_s3()
    }

    pub(super) async fn delete_bucket(
        &self,
        request: S3Request<DeleteBucketInput>,
    ) -> S3Result<S3Response<DeleteBucketOutput>> {
        let bucket = &request.input.bucket;
        self.writable(bucket, "")?;
        if self.has_files(bucket).await? {
            return Err(s3_error!(BucketNotEmpty, "the bucket has objects"));
        }
        for upload in self.uploads_in(bucket).await? {
            self.abort(&upload).await?;
        }
        self.buckets.0.lock().remove(bucket);
        match self.files().remove(&marker(bucket)?).await {
            Err(Cause::NotFound) => Err(no_such_bucket()),
            outcome => outcome.for_s3().and(ok(DeleteBucketOutput {})),
        }
    }

    pub(super) async fn head_bucket(
        &self,
        request: S3Request<HeadBucketInput>,
    ) -> S3Result<S3Response<HeadBucketOutput>> {
        self.require_bucket(&request.input.bucket).await?;
        let bucket_region = Some(request.region.map_or("us-east-1".into(), |it| it.to_string()));
        ok(HeadBucketOutput { bucket_region, ..Default::default() })
    }

    pub(super) async fn get_bucket_location(
        &self,
        request: S3Request<GetBucketLocationInput>,
    ) -> S3Result<S3Response<GetBucketLocationOutput>> {
        self.require_bucket(&request.input.bucket).await.and(ok(Default::default()))
    }

    /// It has never been turned on.
    pub(super) async fn get_bucket_versioning(
        &self,
        request: S3Request<GetBucketVersioningInput>,
    ) -> S3Result<S3Response<GetBucketVersioningOutput>> {
        self.require_bucket(&request.input.bucket).await.and(ok(Default::default()))
    }

    pub(super) async fn list_buckets(
        &self,
        request: S3Request<ListBucketsInput>,
    ) -> S3Result<S3Response<ListBucketsOutput>> {
        let ListBucketsInput { prefix, continuation_token: after, max_buckets, .. } = request.input;
        let most = max_buckets.map_or(MAX_LISTED, |most| (most.max(1) as usize).min(MAX_LISTED));
        let folders = Listing { grant: (*self.peer.grant).clone(), ..Listing::new("/", false) };
        let mut found = futures::StreamExt::chain(
            self.files().listing(folders),
            self.files().list(MARKERS, true),
        );
        let mut created = BTreeMap::new();
        while let Some(listed) = found.try_next().await.for_s3()? {
            let (name, time) = match &listed {
                Listed::Folder(folder) => {
                    (Some(&folder[1..folder.len() - 1]), SystemTime::UNIX_EPOCH)
                }
                Listed::File(path, file) => {
                    (path.as_str().strip_prefix(MARKERS), file.modified.into())
                }
            };
            let is_wanted = |name: &&str| {
                !name.is_empty()
                    && Some(*name) > after.as_deref()
                    && name.starts_with(prefix.as_deref().unwrap_or_default())
                    && self.may_see(name).is_ok()
            };
            created.extend(name.filter(is_wanted).map(|name| (name.to_owned(), time)));
            if created.len() > most + 1 {
                created.pop_last();
            }
        }
        let continuation_token =
            created.keys().nth(most - 1).filter(|_| created.len() > most).cloned();
        let bucket = |(name, time): (String, SystemTime)| Bucket {
            name: Some(name),
            creation_date: Some(time.into()),
            bucket_region: None,
        };
        let buckets = Some(created.into_iter().take(most).map(bucket).collect());
        ok(ListBucketsOutput { buckets, continuation_token, owner: owner(), prefix })
    }
}

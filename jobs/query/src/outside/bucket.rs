//! A bucket of another S3 store.

use std::{
    ops::Range,
    sync::{Arc, LazyLock},
    time::Duration,
};

use bytes::Bytes;
use dunlin_gossip::{codec, seam::Timestamp};
use dunlin_placement::{Piece, Placed};
use futures::{Stream, StreamExt, TryStreamExt, stream};
use object_store::{
    ClientOptions, GetOptions, ObjectStore, ObjectStoreExt, RetryConfig,
    aws::{AmazonS3, AmazonS3Builder},
    path::Path,
};
use quick_cache::sync::Cache;
use serde::{Deserialize, Serialize};

use super::Outline;
use crate::{
    Error,
    options::Options,
    source::{Found, Glob, Matches},
};

const REQUEST_BYTES: u64 = 4 << 20;
const REQUESTS_AHEAD: usize = 2;
const PROBES_AT_ONCE: usize = 16;
const RETRIES: usize = 3;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);

/// A client takes a while to make, and keeps its connections.
static CLIENTS: LazyLock<Cache<Bucket, Arc<AmazonS3>>> = LazyLock::new(|| Cache::new(64));

#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Bucket {
    name: String,
    endpoint: Option<String>,
    region: String,
    /// An access key and its secret. Without them requests are not signed.
    key: Option<(String, String)>,
    session_token: Option<String>,
}

impl Bucket {
    /// What `WITH (…)` says of every bucket of a dataset, or else the environment of this process.
    pub fn described(options: &mut Options) -> Result<Self, String> {
        let mut given = |names: &[&'static str]| {
            let values: Vec<_> =
                names.iter().map(|name| options.take(name, |it| Ok(it.to_owned()))).collect();
            values.into_iter().flatten().next()
        };
        let variable = |names: &[&str]| {
            names.iter().find_map(|it| std::env::var(it).ok().filter(|it| !it.is_empty()))
        };
        let (endpoint, region) = (given(&["endpoint"]), given(&["region"]));
        let mut credentials = [
            given(&["access_key", "access_key_id"]),
            given(&["secret_key", "secret_access_key"]),
            given(&["session_token"]),
        ];
        if credentials.iter().all(Option::is_none) {
            credentials = ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"]
                .map(|it| variable(&[it]));
        }
        let [access_key, secret_key, session_token] = credentials;
        let endpoint =
            endpoint.or(variable(&["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"]));
        let is_plain = |it: &str| it.chars().all(|c| c.is_ascii_graphic());
        let is_url = |it: &String| {
            let is_web = it.starts_with("http://") || it.starts_with("https://");
            is_web
                && !it.contains(['@', '?', '#'])
                && it.parse::<http::Uri>().is_ok_and(|it| it.host().is_some())
        };
        let region = region
            .or(variable(&["AWS_REGION", "AWS_DEFAULT_REGION"]))
            .unwrap_or("us-east-1".into());
        if access_key.is_some() != secret_key.is_some() {
            Err("access_key and secret_key go together".into())
        } else if !endpoint.iter().all(is_url) {
            Err("the endpoint is a URL with no password in it, such as 'http://10.0.0.5:9000'"
                .into())
        } else if !access_key.iter().chain(&session_token).all(|it| is_plain(it))
            || !is_label(&region)
        {
            Err("the access key, the session token or the region has a character that none has"
                .into())
        } else {
            let endpoint = endpoint.map(|it| it.trim_end_matches('/').into());
            Ok(Self {
                name: String::new(),
                endpoint,
                region,
                key: access_key.zip(secret_key),
                session_token,
            })
        }
    }

    pub fn named(&self, name: &str) -> Result<Self, String> {
        match is_label(name) {
            true => Ok(Self { name: name.into(), ..self.clone() }),
            false => {
                Err("s3:// is followed by a bucket's name; an endpoint and a key go in WITH (…)"
                    .into())
            }
        }
    }

    fn client(&self) -> Result<Arc<AmazonS3>, Error> {
        CLIENTS.get_or_insert_with(self, || {
            let options = ClientOptions::new()
                .with_connect_timeout(CONNECT_TIMEOUT)
                .with_timeout(REQUEST_TIMEOUT);
            let retries = RetryConfig {
                max_retries: RETRIES,
                retry_timeout: REQUEST_TIMEOUT,
                ..Default::default()
            };
            let builder =
                AmazonS3Builder::new().with_bucket_name(&self.name).with_region(&self.region);
            let builder =
                builder.with_client_options(options.with_allow_http(true)).with_retry(retries);
            let builder = self.endpoint.iter().fold(builder, AmazonS3Builder::with_endpoint);
            let builder = self.session_token.iter().fold(builder, AmazonS3Builder::with_token);
            // Left without a key, it would ask the cloud's metadata address for one.
            let (id, secret) = self.key.clone().unwrap_or_default();
            let builder = builder.with_access_key_id(id).with_secret_access_key(secret);
            builder
                .with_skip_signature(self.key.is_none())
                .build()
                .map(Arc::new)
                .map_err(|error| self.failure(&error))
        })
    }

    /// A store's own message may quote the access key, so only its code is passed on.
    fn failure(&self, error: &object_store::Error) -> Error {
        let causes = std::iter::successors(Some(error as &dyn std::error::Error), |it| it.source());
        let last = causes.last().map(ToString::to_string).unwrap_or_default();
        let code = last.split_once("<Code>").and_then(|(_, rest)| rest.split('<').next());
        let cause = match (error, code) {
            (object_store::Error::Precondition { .. }, _) => {
                "it was replaced while it was read".into()
            }
            (_, Some(code)) => format!("it answers {}", crate::error::excerpt(code)),
            _ => crate::error::excerpt(last.split(['<', '{']).next().unwrap_or_default()),
        };
        Error::Failed(format!(
            "the S3 store at {}: {cause}",
            self.endpoint.as_deref().unwrap_or("AWS")
        ))
    }

    fn path(text: &str) -> Result<Path, Error> {
        Ok(Path::parse(text).map_err(|error| error.to_string())?)
    }

    pub async fn find(&self, glob: &Glob) -> Result<Vec<Found>, Error> {
        let (client, mut matches) = (self.client()?, Matches::default());
        let mut objects = client.list(Some(&Self::path(&glob.folder())?));
        if !glob.has_wildcards
            && let Ok(object) = client.head(&Self::path(&glob.prefix)?).await
        {
            objects = stream::iter([Ok(object)]).boxed();
        }
        while let Some(object) = objects.try_next().await.map_err(|error| self.failure(&error))? {
            let name = format!("/{}", object.location);
            matches.offer(glob, &name, name.as_str().into(), object.size);
        }
        Ok(matches.best())
    }

    /// With its ETag.
    pub async fn open(
        &self,
        path: &str,
        piece_bytes: u32,
    ) -> Result<Option<(Option<String>, Outline)>, Error> {
        let object = match self.client()?.head(&Self::path(path)?).await {
            Err(object_store::Error::NotFound { .. }) => return Ok(None),
            object => object.map_err(|error| self.failure(&error))?,
        };
        let (size, tag) = (object.size, &object.e_tag);
        let modified = Timestamp(object.last_modified.timestamp_millis().max(0) as u64);
        let placed = async |offset: u64| {
            let end = size.min(offset + u64::from(piece_bytes));
            let last_byte = self.get(path, tag.clone(), end - 1..end).await?[0];
            let name =
                codec::encode(&(&self.endpoint, &self.name, path, tag, modified, size, offset));
            let piece = Piece::outside(&name, (end - offset) as u32, last_byte);
            Ok::<_, Error>(Placed { offset, piece, holders: Vec::new() })
        };
        let placing: Vec<_> =
            (0..size).step_by(piece_bytes as usize).map(|it| Box::pin(placed(it))).collect();
        let pieces = stream::iter(placing).buffered(PROBES_AT_ONCE).try_collect().await?;
        Ok(Some((tag.clone(), Outline { pieces, modified })))
    }

    async fn get(
        &self,
        path: &str,
        tag: Option<String>,
        range: Range<u64>,
    ) -> Result<Bytes, Error> {
        let options = GetOptions::new().with_if_match(tag).with_range(Some(range.clone()));
        let (client, path) = (self.client()?, Self::path(path)?);
        let bytes = async { client.get_opts(&path, options).await?.bytes().await };
        let bytes = bytes.await.map_err(|error| self.failure(&error))?;
        let is_whole = bytes.len() as u64 == range.end - range.start;
        is_whole.then_some(bytes).ok_or_else(|| Error::Failed("it shrank while it was read".into()))
    }

    pub fn read(
        self: Arc<Self>,
        path: String,
        tag: Option<String>,
        range: Range<u64>,
    ) -> impl Stream<Item = Result<Bytes, Error>> {
        let get = move |start: u64| {
            let (bucket, path, tag) = (self.clone(), path.clone(), tag.clone());
            async move { bucket.get(&path, tag, start..range.end.min(start + REQUEST_BYTES)).await }
        };
        stream::iter((range.start..range.end).step_by(REQUEST_BYTES as usize))
            .map(get)
            .buffered(REQUESTS_AHEAD)
    }
}

fn is_label(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c))
}

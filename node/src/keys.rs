//! Access keys, by which S3, Flight SQL and HTTP let a client in (G9).
//!
//! A key is the empty file `/.dunlin/keys/NAME`, labelled with its [`Grant`]. Its secret is stored
//! nowhere: any node derives it from the swarm secret and the access key.

use std::time::SystemTime;

use dunlin_gossip::codec;
use dunlin_placement::{Attributes, Condition, Error as Cause, FilePath, Grant, Listed, Snapshot};
use futures::TryStreamExt;
use serde::Serialize;

use crate::{Error, ErrorKind, Peer, Result, error::Doing, files::rfc3339};

const FOLDER: &str = "/.dunlin/keys/";
const MAX_NAME_BYTES: usize = 64;
/// As long as those of AWS, which some clients expect.
const SECRET_CHARS: usize = 40;
const READ_AT_ONCE: usize = 16;

/// The swarm's access keys. From [`Peer::keys`].
#[derive(Debug, Clone)]
pub struct Keys(Peer);

/// How a key is limited. By default it reads and writes every file but the system's.
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct KeyOptions {
    is_read_only: bool,
    prefix: Option<String>,
}

impl KeyOptions {
    /// It changes no file.
    pub fn read_only(self) -> Self {
        Self { is_read_only: true, ..self }
    }

    /// It reaches only this file or folder. `/logs` does not match `/logs2`.
    pub fn prefix(self, prefix: impl Into<String>) -> Self {
        Self { prefix: Some(prefix.into()), ..self }
    }

    fn parsed_prefix(&self) -> Result<Option<FilePath>, Cause> {
        match self.prefix.as_deref().map(|it| it.trim_end_matches('/')) {
            _ if self.prefix.as_deref() == Some("/") => Ok(None),
            Some(prefix) if prefix.ends_with('*') => Err(Cause::Invalid(
                "a prefix is a folder or a file, and no glob: leave out the `*`".into(),
            )),
            Some(prefix) => FilePath::writable(&format!("{prefix}/")).and(prefix.parse().map(Some)),
            None => Ok(None),
        }
    }
}

/// A key, without its secret.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct KeyInfo {
    /// What it is revoked by.
    pub name: String,
    /// What clients give as their access key id, or user name.
    pub access_key: String,
    /// See [`KeyOptions::read_only`].
    pub read_only: bool,
    /// See [`KeyOptions::prefix`].
    pub prefix: Option<String>,
    /// When it was made.
    #[serde(serialize_with = "rfc3339")]
    pub created: SystemTime,
}

/// What a client needs. It serializes as `dunlin keys create --json` prints it.
#[derive(Clone, Serialize)]
#[non_exhaustive]
pub struct NewKey {
    /// Its name, and a random ending that no later key of that name has.
    pub access_key: String,
    /// What clients give as their secret access key, or password.
    pub secret_key: String,
}

impl std::fmt::Debug for NewKey {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("NewKey").field("access_key", &self.access_key).finish_non_exhaustive()
    }
}

impl Peer {
    /// The swarm's access keys.
    pub fn keys(&self) -> Keys {
        Keys(self.clone())
    }
}

fn path_of(name: &str) -> Result<FilePath, Cause> {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
    match (1..=MAX_NAME_BYTES).contains(&name.len()) && name.bytes().all(is_plain) {
        true => format!("{FOLDER}{name}").parse(),
        false => Err(Cause::Invalid(format!(
            "a key's name is 1 to {MAX_NAME_BYTES} ASCII letters, digits, `-`, `_` and `.`"
        ))),
    }
}

impl Keys {
    /// Makes a key, which works on every node at once. Its secret is shown only here.
    pub async fn create(&self, name: &str, options: KeyOptions) -> Result<NewKey> {
        self.0.check_running()?;
        let (files, env) = (self.0.store.files(), &self.0.store.rpc().env);
        let access_key = format!("{name}-{}", hex::encode(env.random::<[u8; 8]>()));
        let creating = async {
            let (path, prefix) = (path_of(name)?, options.parsed_prefix()?);
            let grant =
                Grant { key: Some(access_key.clone()), is_read_only: options.is_read_only, prefix };
            let payload = files.payload(&path, &[], Attributes::default()).await?;
            files
                .put(&path, payload.labelled(codec::encode(&grant), None)?, Condition::IfAbsent)
                .await
        };
        creating.await.doing(format_args!("create the key `{}`", name.escape_debug()))?;
        Ok(NewKey { secret_key: self.secret_of(&access_key), access_key })
    }

    /// In the order of their names.
    pub async fn list(&self) -> Result<Vec<KeyInfo>> {
        self.0.check_running()?;
        let files = self.0.store.files();
        let describe = |listed: Listed| async move {
            let Some(file) = files.snapshot(&listed.name().parse()?).await? else {
                return Ok(None);
            };
            let Grant { key, is_read_only, prefix } = self.grant_in(&file).await?;
            Ok::<_, Cause>(Some(KeyInfo {
                name: listed.name()[FOLDER.len()..].into(),
                access_key: key.unwrap_or_default(),
                read_only: is_read_only,
                prefix: prefix.map(|prefix| prefix.to_string()),
                created: file.summary.modified.into(),
            }))
        };
        let keys = files.list(FOLDER, true).map_ok(describe).try_buffered(READ_AT_ONCE);
        let keys: Vec<_> = keys.try_collect().await.doing("list the keys")?;
        Ok(keys.into_iter().flatten().collect())
    }

    /// Within seconds, no node that reaches a majority takes a new request with it.
    pub async fn revoke(&self, name: &str) -> Result<()> {
        self.0.check_running()?;
        match async { self.0.store.files().remove(&path_of(name)?).await }.await {
            Err(Cause::NotFound) => Err(Error::new(
                ErrorKind::NotFound,
                format!("there is no key `{name}`; see `dunlin keys ls`"),
            )),
            outcome => {
                outcome.map(drop).doing(format_args!("revoke the key `{}`", name.escape_debug()))
            }
        }
    }

    pub(crate) fn secret_of(&self, access_key: &str) -> String {
        self.0.running.secret.derive(access_key).to_hex()[..SECRET_CHARS].into()
    }

    async fn grant_in(&self, file: &Snapshot) -> Result<Grant, Cause> {
        let label = self.0.store.files().label(file).await?;
        codec::decode(&label).map_err(|error| Cause::Damaged(format!("{}: {error}", file.path)))
    }

    /// Without a majority it is as the nodes in reach have last heard. Status and deferred appends
    /// are wanted most just then.
    #[cfg(feature = "gateways")]
    pub(crate) async fn grant_of(&self, access_key: &str) -> Result<Option<Grant>, Cause> {
        let path = access_key.rsplit_once('-').and_then(|(name, _)| path_of(name).ok());
        let (Some(path), files) = (path, self.0.store.files()) else { return Ok(None) };
        let file = match files.impatient().snapshot(&path).await {
            Err(Cause::Unavailable(_)) => files.stale_snapshot(&path).await?,
            strict => strict?,
        };
        let Some(file) = file else { return Ok(None) };
        Ok(Some(self.grant_in(&file).await?).filter(|it| it.key.as_deref() == Some(access_key)))
    }
}

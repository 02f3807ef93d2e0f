//! Telling who a client is, without a round for each request.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use dunlin_placement::{Error as Cause, Grant};
use http::{HeaderMap, header};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::visit::Visit;
use crate::Peer;

/// A key that is in use is read again behind its requests. One that has not been read for longer
/// is waited for, which bounds how late a revocation is.
const READ_AGAIN_AFTER: Duration = Duration::from_secs(1);
const BELIEVED_FOR: Duration = Duration::from_secs(3);

struct Known {
    grant: Arc<Grant>,
    read_at: Instant,
    is_being_read: bool,
}

/// It remembers only keys that exist, so a new one works at once.
#[derive(Clone)]
pub struct Keyring {
    peer: Peer,
    known: Arc<Mutex<BTreeMap<String, Known>>>,
}

impl Keyring {
    pub fn new(peer: &Peer) -> Self {
        Self { peer: peer.clone(), known: Arc::default() }
    }

    pub fn secret_of(&self, access_key: &str) -> String {
        self.peer.keys().secret_of(access_key)
    }

    /// The peer as the holder of that key may use it, unless there is no such key. The caller must
    /// have seen proof of its secret.
    pub async fn peer_of(&self, access_key: &str) -> Result<Option<Peer>, Cause> {
        let grant = match self.recall(access_key) {
            Some(grant) => Some(grant),
            None => self.read(access_key).await?,
        };
        Ok(grant.map(|grant| Peer { grant, ..self.peer.clone() }))
    }

    /// By a `Basic` or a `Bearer` header, either with `access_key:secret_key` in base64.
    pub async fn admit(&self, headers: &HeaderMap, visit: &Visit) -> Result<Option<Peer>, Cause> {
        let Some((access_key, secret)) = credentials(headers) else { return Ok(None) };
        // Hashes compare in constant time.
        if blake3::hash(secret.as_bytes()) != blake3::hash(self.secret_of(&access_key).as_bytes()) {
            return Ok(None);
        }
        self.peer_of(visit.key.get_or_init(|| access_key)).await
    }

    fn recall(&self, access_key: &str) -> Option<Arc<Grant>> {
        let mut keys = self.known.lock();
        let known =
            keys.get_mut(access_key).filter(|known| known.read_at.elapsed() < BELIEVED_FOR)?;
        if known.read_at.elapsed() > READ_AGAIN_AFTER
            && !std::mem::replace(&mut known.is_being_read, true)
        {
            let (keyring, access_key) = (self.clone(), access_key.to_owned());
            self.peer.store.rpc().env.spawn(async move { keyring.read(&access_key).await });
        }
        Some(known.grant.clone())
    }

    async fn read(&self, access_key: &str) -> Result<Option<Arc<Grant>>, Cause> {
        let grant = self.peer.keys().grant_of(access_key).await?.map(Arc::new);
        let mut keys = self.known.lock();
        keys.retain(|key, known| key != access_key && known.read_at.elapsed() < BELIEVED_FOR);
        let known = |grant| {
            (access_key.into(), Known { grant, read_at: Instant::now(), is_being_read: false })
        };
        keys.extend(grant.clone().map(known));
        Ok(grant)
    }
}

pub fn token(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) = headers.get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    ["basic", "bearer"].iter().any(|it| scheme.eq_ignore_ascii_case(it)).then_some(token.trim())
}

fn credentials(headers: &HeaderMap) -> Option<(String, String)> {
    // Go's Flight client leaves out the padding.
    let pair = BASE64_STANDARD_NO_PAD.decode(token(headers)?.trim_end_matches('=')).ok()?;
    let (access_key, secret) = str::from_utf8(&pair).ok()?.split_once(':')?;
    Some((access_key.into(), secret.into()))
}

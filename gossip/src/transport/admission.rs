//! Each side proves that it holds the swarm secret, before anything else is read (G9), and the two
//! agree on a format. This exchange is the same in every release.
//!
//! ```text
//! dialler  → oldest format: u8, newest: u8, proof: [u8; 32]
//! listener → verdict: u8, and if it admits, the same three of its own
//! ```
//!
//! A proof is a keyed hash of the prover's role and both TLS identities, so it is worth nothing
//! on another connection, and cannot be reflected.

use std::{fmt, io, str::FromStr};

use futures::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use libp2p::PeerId;

use crate::{CallError, Env, Format, Formats};

const ADMITTED: u8 = 0;
const WRONG_SECRET: u8 = 1;

const MIN_SECRET_BYTES: usize = 16;

/// What every member and client of a swarm holds. It is text; white space around it is ignored.
#[derive(Clone, PartialEq, Eq)]
pub struct Secret(String);

#[derive(Debug, thiserror::Error)]
#[error("a swarm secret needs at least {MIN_SECRET_BYTES} characters")]
pub struct SecretTooShort;

impl Secret {
    pub fn generate(env: &Env) -> Self {
        Self(hex::encode(env.random::<[u8; 32]>()))
    }

    pub fn reveal(&self) -> &str {
        &self.0
    }

    /// A secret that tells nothing of this one, and that any holder of this one can work out again.
    pub fn derive(&self, name: &str) -> blake3::Hash {
        let key = blake3::derive_key("dunlin derived secret 1", self.0.as_bytes());
        blake3::keyed_hash(&key, name.as_bytes())
    }

    fn proof(&self, role: &str, ends: Ends) -> blake3::Hash {
        let key = blake3::derive_key("dunlin swarm admission 1", self.0.as_bytes());
        let message = [role.as_bytes(), &ends.dialler.to_bytes(), &ends.listener.to_bytes()];
        blake3::keyed_hash(&key, &message.concat())
    }
}

impl FromStr for Secret {
    type Err = SecretTooShort;

    fn from_str(text: &str) -> Result<Self, SecretTooShort> {
        let text = text.trim();
        if text.len() < MIN_SECRET_BYTES { Err(SecretTooShort) } else { Ok(Self(text.into())) }
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(…)")
    }
}

/// The identities that TLS established.
#[derive(Clone, Copy)]
pub struct Ends {
    pub dialler: PeerId,
    pub listener: PeerId,
}

/// What a peer says of itself.
pub struct Credentials {
    pub secret: Secret,
    pub formats: Formats,
}

impl Credentials {
    fn greeting(&self, role: &str, ends: Ends) -> Vec<u8> {
        let formats = [self.formats.oldest.0, self.formats.newest.0];
        [&formats[..], self.secret.proof(role, ends).as_bytes()].concat()
    }

    /// The other side's formats, if it has proved itself.
    fn check(&self, greeting: [u8; 34], role: &str, ends: Ends) -> Option<Formats> {
        let [oldest, newest, proof @ ..] = greeting;
        // `blake3::Hash` compares in constant time.
        let is_proved = self.secret.proof(role, ends) == proof;
        is_proved.then_some(Formats { oldest: Format(oldest), newest: Format(newest) })
    }
}

async fn send(socket: &mut (impl AsyncWrite + Unpin), bytes: &[u8]) -> io::Result<()> {
    socket.write_all(bytes).await?;
    socket.flush().await
}

async fn receive<const N: usize>(socket: &mut (impl AsyncRead + Unpin)) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    socket.read_exact(&mut bytes).await?;
    Ok(bytes)
}

pub async fn request(
    socket: &mut (impl AsyncRead + AsyncWrite + Unpin),
    own: &Credentials,
    ends: Ends,
) -> Result<Format, CallError> {
    let broken =
        |error: io::Error| CallError::Unreachable(format!("the handshake broke off: {error}"));
    send(socket, &own.greeting("dialler", ends)).await.map_err(broken)?;
    if receive(socket).await.map_err(broken)? != [ADMITTED] {
        return Err(CallError::WrongSecret);
    }
    let other = own.check(receive(socket).await.map_err(broken)?, "listener", ends);
    Ok(own.formats.agree(other.ok_or(CallError::WrongSecret)?)?)
}

pub async fn grant(
    socket: &mut (impl AsyncRead + AsyncWrite + Unpin),
    own: &Credentials,
    ends: Ends,
) -> io::Result<Format> {
    let refused = |cause: CallError| io::Error::new(io::ErrorKind::PermissionDenied, cause);
    let Some(other) = own.check(receive(socket).await?, "dialler", ends) else {
        send(socket, &[WRONG_SECRET]).await?;
        return Err(refused(CallError::WrongSecret));
    };
    send(socket, &[vec![ADMITTED], own.greeting("listener", ends)].concat()).await?;
    own.formats.agree(other).map_err(|cause| refused(cause.into()))
}

#[cfg(test)]
mod tests {
    use tokio_util::compat::TokioAsyncReadCompatExt;

    use super::*;

    /// What the dialler and the listener conclude.
    async fn meet(dialler: (u8, u8), listener: (u8, u8)) -> [String; 2] {
        let [dialler, listener] = [dialler, listener].map(|(oldest, newest)| Credentials {
            secret: "the secret of the test swarm".parse().unwrap(),
            formats: Formats { oldest: Format(oldest), newest: Format(newest) },
        });
        let ends = Ends { dialler: PeerId::random(), listener: PeerId::random() };
        let (near, far) = tokio::io::duplex(64);
        let (mut near, mut far) = (near.compat(), far.compat());
        let (dialled, granted) =
            futures::join!(request(&mut near, &dialler, ends), grant(&mut far, &listener, ends));
        [dialled.map_err(|it| it.to_string()), granted.map_err(|it| it.to_string())]
            .map(|it| it.map_or_else(|cause| cause, |format| format.to_string()))
    }

    #[tokio::test]
    async fn peers_agree_on_the_newest_format_that_both_speak() {
        assert_eq!(meet((1, 1), (1, 2)).await, ["1", "1"]);
        assert_eq!(meet((1, 3), (2, 2)).await, ["2", "2"]);
    }

    #[tokio::test]
    async fn peers_with_no_format_in_common_both_say_which_is_behind() {
        let expected = [
            "it speaks formats 2 to 3, and this build format 1: upgrade this one",
            "it speaks format 1, and this build formats 2 to 3: upgrade it",
        ];
        assert_eq!(meet((1, 1), (2, 3)).await, expected);
    }
}

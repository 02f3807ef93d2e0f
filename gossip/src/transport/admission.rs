//! Each side proves that it holds the swarm secret, before anything else is read (G9).
//!
//! ```text
//! dialler  → version: u8, proof: [u8; 32]
//! listener → verdict: u8, and if it admits, its own proof: [u8; 32]
//! ```
//!
//! A proof is a keyed hash of the prover's role and both TLS identities, so it is worth nothing
//! on another connection, and cannot be reflected.

use std::{fmt, io, str::FromStr};

use futures::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use libp2p::PeerId;

use crate::{CallError, Env};

const PROTOCOL_VERSION: u8 = 1;
const ADMITTED: u8 = 0;
const WRONG_SECRET: u8 = 1;
const WRONG_VERSION: u8 = 2;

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

async fn send(socket: &mut (impl AsyncWrite + Unpin), first: u8, rest: &[u8]) -> io::Result<()> {
    socket.write_all(&[&[first], rest].concat()).await?;
    socket.flush().await
}

async fn receive<const N: usize>(socket: &mut (impl AsyncRead + Unpin)) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    socket.read_exact(&mut bytes).await?;
    Ok(bytes)
}

pub async fn request(
    socket: &mut (impl AsyncRead + AsyncWrite + Unpin),
    secret: &Secret,
    ends: Ends,
) -> Result<(), CallError> {
    let broken =
        |error: io::Error| CallError::Unreachable(format!("the handshake broke off: {error}"));
    send(socket, PROTOCOL_VERSION, secret.proof("dialler", ends).as_bytes())
        .await
        .map_err(broken)?;
    match receive(socket).await.map_err(broken)? {
        [ADMITTED] => {}
        [WRONG_SECRET] => return Err(CallError::WrongSecret),
        _ => {
            return Err(CallError::Unreachable("it speaks another version of the protocol".into()));
        }
    }
    // `blake3::Hash` compares in constant time.
    let proved = secret.proof("listener", ends) == receive::<32>(socket).await.map_err(broken)?;
    if proved { Ok(()) } else { Err(CallError::WrongSecret) }
}

pub async fn grant(
    socket: &mut (impl AsyncRead + AsyncWrite + Unpin),
    secret: &Secret,
    ends: Ends,
) -> io::Result<()> {
    let [version, proof @ ..] = receive::<33>(socket).await?;
    let (verdict, cause) = if version != PROTOCOL_VERSION {
        (WRONG_VERSION, "it speaks another version of the protocol")
    } else if secret.proof("dialler", ends) != proof {
        (WRONG_SECRET, "it holds a different swarm secret")
    } else {
        return send(socket, ADMITTED, secret.proof("listener", ends).as_bytes()).await;
    };
    send(socket, verdict, &[]).await?;
    Err(io::Error::new(io::ErrorKind::PermissionDenied, cause))
}

//! The one encoding of frames and stored records: a version byte, then bincode.

use bincode::config::{Config, standard};
use bytes::Bytes;
use serde::{Serialize, de::DeserializeOwned};

const VERSION: u8 = 1;

/// Keeps a garbled length from asking for more memory than any real value needs.
const DECODE_LIMIT_BYTES: usize = 64 << 20;

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum DecodeError {
    #[error("it has format version {0}, and this build reads version {VERSION}")]
    Version(u8),
    #[error("it is garbled ({0})")]
    Garbled(String),
}

pub(crate) fn config() -> impl Config {
    standard().with_limit::<DECODE_LIMIT_BYTES>()
}

pub fn encode<T: Serialize + ?Sized>(value: &T) -> Bytes {
    // Most values fit, and growing a vector from one byte took longer than encoding them.
    let mut bytes = Vec::with_capacity(128);
    bytes.push(VERSION);
    bincode::serde::encode_into_std_write(value, &mut bytes, config())
        .expect("plain data always encodes into a vector");
    bytes.into()
}

/// Decodes a value that fills `bytes` exactly.
pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, DecodeError> {
    match decode_front(bytes)? {
        (value, []) => Ok(value),
        (_, rest) => Err(DecodeError::Garbled(format!("{} bytes too long", rest.len()))),
    }
}

/// Decodes the value at the front of `bytes`, and returns what follows it.
pub fn decode_front<T: DeserializeOwned>(bytes: &[u8]) -> Result<(T, &[u8]), DecodeError> {
    match bytes {
        [VERSION, body @ ..] => bincode::serde::decode_from_slice(body, config())
            .map(|(value, used)| (value, &body[used..]))
            .map_err(|error| DecodeError::Garbled(error.to_string())),
        [version, ..] => Err(DecodeError::Version(*version)),
        [] => Err(DecodeError::Garbled("empty".into())),
    }
}

impl From<DecodeError> for std::io::Error {
    fn from(error: DecodeError) -> Self {
        Self::new(std::io::ErrorKind::InvalidData, error)
    }
}

//! The checksums that S3 clients send and ask for. Dunlin's own are BLAKE3, in each extent.

use std::{fmt, str::FromStr};

use base64::prelude::{BASE64_STANDARD, Engine};
use crc_fast::CrcAlgorithm;
use http::HeaderMap;
use s3s::{
    S3Error, S3Result,
    checksum::ChecksumHasher,
    dto::{self, ChecksumType},
    s3_error,
};
use serde::{Deserialize, Serialize};

use crate::gateway::headers::text;

/// Labels store a variant's position, and S3's name for it is the variant's in upper case.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Algorithm {
    Crc32,
    Crc32c,
    #[default]
    Crc64Nvme,
    Sha1,
    Sha256,
}

impl Algorithm {
    const ALL: [Self; 5] = [Self::Crc32, Self::Crc32c, Self::Crc64Nvme, Self::Sha1, Self::Sha256];

    pub fn header(self) -> &'static str {
        match self {
            Self::Crc32 => "x-amz-checksum-crc32",
            Self::Crc32c => "x-amz-checksum-crc32c",
            Self::Crc64Nvme => "x-amz-checksum-crc64nvme",
            Self::Sha1 => "x-amz-checksum-sha1",
            Self::Sha256 => "x-amz-checksum-sha256",
        }
    }

    /// Only a CRC of the whole can be worked out from those of its parts.
    pub fn crc(self) -> Option<CrcAlgorithm> {
        match self {
            Self::Crc32 => Some(CrcAlgorithm::Crc32IsoHdlc),
            Self::Crc32c => Some(CrcAlgorithm::Crc32Iscsi),
            Self::Crc64Nvme => Some(CrcAlgorithm::Crc64Nvme),
            Self::Sha1 | Self::Sha256 => None,
        }
    }

    /// The one checksum among `headers`, as it was written.
    pub fn claimed(headers: &HeaderMap) -> S3Result<Option<(Self, String)>> {
        let mut claims =
            Self::ALL.into_iter().filter_map(|it| Some((it, text(headers, it.header())?.into())));
        match (claims.next(), claims.next()) {
            (only, None) => Ok(only),
            _ => Err(s3_error!(InvalidRequest, "a request has one x-amz-checksum- header at most")),
        }
    }

    pub fn hasher(self) -> Hasher {
        let mut hasher = ChecksumHasher::default();
        match self {
            Self::Crc32 => hasher.crc32 = Some(Default::default()),
            Self::Crc32c => hasher.crc32c = Some(Default::default()),
            Self::Crc64Nvme => hasher.crc64nvme = Some(Default::default()),
            Self::Sha1 => hasher.sha1 = Some(Default::default()),
            Self::Sha256 => hasher.sha256 = Some(Default::default()),
        }
        Hasher(self, hasher)
    }
}

impl fmt::Display for Algorithm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_uppercase())
    }
}

impl FromStr for Algorithm {
    type Err = S3Error;

    /// From its name, or from that of its header.
    fn from_str(name: &str) -> S3Result<Self> {
        let is_it = |it: &Self| {
            [it.header(), &it.to_string()].iter().any(|it| it.eq_ignore_ascii_case(name))
        };
        let unknown =
            || s3_error!(NotImplemented, "the checksum {} is not supported", name.escape_debug());
        Self::ALL.into_iter().find(is_it).ok_or_else(unknown)
    }
}

pub struct Hasher(Algorithm, ChecksumHasher);

impl Hasher {
    pub fn update(&mut self, bytes: &[u8]) {
        self.1.update(bytes);
    }

    pub fn finish(self) -> Checksum {
        let sums = self.1.finalize();
        let text = sums
            .checksum_crc32
            .or(sums.checksum_crc32c)
            .or(sums.checksum_crc64nvme)
            .or(sums.checksum_sha1)
            .or(sums.checksum_sha256);
        let value = BASE64_STANDARD.decode(text.unwrap_or_default()).unwrap_or_default();
        Checksum { algorithm: self.0, value, parts: 0 }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Checksum {
    pub algorithm: Algorithm,
    value: Vec<u8>,
    /// Zero unless it is a checksum of so many checksums.
    parts: usize,
}

impl fmt::Display for Checksum {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&BASE64_STANDARD.encode(&self.value))?;
        if self.parts > 0 { write!(f, "-{}", self.parts) } else { Ok(()) }
    }
}

/// Gives one of s3s's outputs a checksum, in whichever of its five fields that belongs.
macro_rules! with_checksum {
    ($checksum:expr, $output:expr) => {{
        let (mut output, sums) = (
            $output,
            $checksum.map($crate::gateway::s3::checksum::Checksum::fields).unwrap_or_default(),
        );
        output.checksum_crc32 = sums.checksum_crc32;
        output.checksum_crc32c = sums.checksum_crc32c;
        output.checksum_crc64nvme = sums.checksum_crc64nvme;
        output.checksum_sha1 = sums.checksum_sha1;
        output.checksum_sha256 = sums.checksum_sha256;
        output
    }};
}
pub(super) use with_checksum;

impl Checksum {
    /// Of parts, each with its length. It is of all their bytes if `is_whole`.
    pub fn of_parts(algorithm: Algorithm, is_whole: bool, parts: &[(&Self, u64)]) -> Self {
        let Some(crc) = algorithm.crc().filter(|_| is_whole) else {
            let mut hasher = algorithm.hasher();
            parts.iter().for_each(|(part, _)| hasher.update(&part.value));
            return Self { parts: parts.len(), ..hasher.finish() };
        };
        let number =
            |part: &Self| part.value.iter().fold(0, |number, byte| number << 8 | u64::from(*byte));
        let of_nothing = algorithm.hasher().finish();
        let whole = parts.iter().fold(number(&of_nothing), |front, (part, length)| {
            crc_fast::checksum_combine(crc, front, number(part), *length)
        });
        Self { value: whole.to_be_bytes()[8 - of_nothing.value.len()..].into(), ..of_nothing }
    }

    pub fn verify(&self, claimed: &str) -> S3Result {
        let is_right =
            claimed == self.to_string() || claimed == BASE64_STANDARD.encode(&self.value);
        is_right.then_some(()).ok_or_else(|| {
            s3_error!(BadDigest, "the {} of what was received is {self}", self.algorithm)
        })
    }

    pub fn kind(&self) -> ChecksumType {
        kind(self.parts == 0)
    }

    pub fn fields(&self) -> dto::Checksum {
        let field = |algorithm| (self.algorithm == algorithm).then(|| self.to_string());
        dto::Checksum {
            checksum_crc32: field(Algorithm::Crc32),
            checksum_crc32c: field(Algorithm::Crc32c),
            checksum_crc64nvme: field(Algorithm::Crc64Nvme),
            checksum_sha1: field(Algorithm::Sha1),
            checksum_sha256: field(Algorithm::Sha256),
            checksum_type: Some(self.kind()),
        }
    }
}

pub fn kind(is_whole: bool) -> ChecksumType {
    ChecksumType::from_static(if is_whole {
        ChecksumType::FULL_OBJECT
    } else {
        ChecksumType::COMPOSITE
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_crc_of_parts_is_that_of_their_bytes() {
        let (parts, sum) =
            ([&b"one"[..], b"", b"and another"], |algorithm: Algorithm, bytes: &[u8]| {
                let mut hasher = algorithm.hasher();
                hasher.update(bytes);
                hasher.finish()
            });
        for algorithm in [Algorithm::Crc32, Algorithm::Crc32c, Algorithm::Crc64Nvme] {
            let sums = parts.map(|part| sum(algorithm, part));
            let sized: Vec<_> = sums.iter().zip(parts.map(|part| part.len() as u64)).collect();
            assert_eq!(
                Checksum::of_parts(algorithm, true, &sized),
                sum(algorithm, &parts.concat())
            );
        }
    }
}

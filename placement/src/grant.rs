//! What the holder of an access key may do (G9).
//!
//! Nodes trust each other, so a grant is enforced by the peer that a key has been shown to. Every
//! path that its holder names goes through it.

use dunlin_gossip::seam::KeyRange;
use serde::{Deserialize, Serialize};

use crate::{Error, FilePath, Result};

/// The default is that of the swarm secret, which allows everything.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grant {
    /// The access key. None reaches the system's own files.
    pub key: Option<String>,
    pub is_read_only: bool,
    /// The file or folder that it is kept to, with no `/` at its end.
    pub prefix: Option<FilePath>,
}

/// By whole components: `/logs` does not hold `/logs2`.
fn holds(folder: &str, path: &str) -> bool {
    path.strip_prefix(folder).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

impl Grant {
    pub fn covers(&self, path: &str) -> bool {
        !(self.key.is_some() && holds("/.dunlin", path))
            && self.prefix.as_ref().is_none_or(|prefix| holds(prefix.as_str(), path))
    }

    pub fn may_read(&self, path: &str) -> Result<()> {
        match (self.covers(path), &self.prefix) {
            (true, _) => Ok(()),
            (false, Some(prefix)) => Err(Error::Denied(format!("this key reaches only {prefix}"))),
            (false, None) => Err(Error::Denied("no key reaches the system's own files".into())),
        }
    }

    pub fn may_write(&self, path: &str) -> Result<()> {
        match self.is_read_only {
            true => Err(Error::Denied("this key is read-only".into())),
            false => self.may_read(path),
        }
    }

    /// The part of the paths that begin with `prefix` in which it may see any. A listing from
    /// above shows the way to what it covers, and nothing beside that.
    pub fn may_list(&self, prefix: &str) -> Result<KeyRange> {
        match self.prefix.as_ref().map(FilePath::as_str).filter(|own| own.starts_with(prefix)) {
            Some(own) => Ok(KeyRange {
                start: own.to_owned().into(),
                ..KeyRange::with_prefix(format!("{own}/").as_bytes())
            }),
            None => self.may_read(prefix).map(|()| KeyRange::with_prefix(prefix.as_bytes())),
        }
    }

    /// Whether it may see and cancel a job of `owner`. A job's title and errors tell of its files.
    pub fn oversees(&self, owner: Option<&str>) -> bool {
        self.key.as_deref() == owner || !self.is_read_only && self.prefix.is_none()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn kept_to(prefix: Option<&str>) -> Grant {
        let prefix = prefix.map(|prefix| prefix.parse().unwrap());
        Grant { key: Some("key".into()), is_read_only: false, prefix }
    }

    #[test]
    fn a_prefix_goes_by_whole_components_and_no_key_reaches_the_system() {
        let covered =
            ["/logs", "/logs/", "/logs/../a", "/logs2", "/log", "//logs", "/.dunlin/keys/a"]
                .map(|path| [Some("/logs"), None].map(|prefix| kept_to(prefix).covers(path)));
        let (both, wide) = ([true, true], [false, true]);
        assert_eq!(covered, [both, both, both, wide, wide, wide, [false, false]]);
    }

    proptest! {
        #[test]
        fn a_listing_reaches_all_that_is_covered(own in "/[a.]{1,2}(/a)?", path in "/[a./0]{1,5}", cut in 1..6_usize) {
            let (grant, prefix) = (kept_to(Some(&own)), &path[..cut.min(path.len())]);
            let is_within = |range: KeyRange| range.start <= path && range.end.is_none_or(|end| end > path);
            prop_assert!(!grant.covers(&path) || grant.may_list(prefix).is_ok_and(is_within));
        }
    }
}

//! What a client asked, and what it was told.

use std::{collections::BTreeMap, fmt};

use serde::{Deserialize, Serialize};

use super::{Content, Time};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Call {
    pub began: Time,
    pub ended: Time,
    /// Of a listing, the folder.
    pub path: String,
    pub request: Request,
    pub answer: Answer,
    /// Why the answer says less than was asked.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    /// The writer has waited on purpose, between its bytes and their commit.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub dawdled: bool,
    /// What the harness saw on the disks when a write was acknowledged, if it looked.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub disks: Option<Disks>,
    /// Of an append that was given no offset, what the last read of its file showed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fate: Option<Fate>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    Put(Content, Condition),
    /// With its id.
    Append(Content, Option<String>),
    Seal,
    Remove,
    Read,
    List,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Condition {
    Always,
    IfAbsent,
    IfVersion(u64),
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Answer {
    Written(Receipt),
    /// A seal or a removal.
    Done,
    Found(Sighting),
    Listed(BTreeMap<String, Sighting>),
    NotFound,
    ConditionFailed,
    Sealed,
    /// A read without a majority.
    Stale(Content),
    /// An append without a majority.
    Deferred {
        copies: u8,
    },
    /// The write may take effect at any later time, or never.
    Unknown,
    /// Nothing was changed, and nothing was learnt.
    Refused,
    /// The reply contradicts itself, as the call's error says.
    Garbled,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Receipt {
    pub generation: u64,
    pub version: u64,
    pub offset: u64,
    pub length: u64,
}

/// A file as a read or a listing showed it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sighting {
    pub generation: u64,
    pub version: u64,
    pub size: u64,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub sealed: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub content: Option<Content>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Disks {
    /// The nodes that have the bytes, and any whose disk was being spoilt.
    pub holders: Vec<usize>,
    /// What G1 promises in this swarm, or what the receipt claims if that is more.
    pub promised: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Fate {
    LandedAt(u64),
    Absent,
}

impl Call {
    pub fn new(began: Time, ended: Time, path: &str, request: Request, answer: Answer) -> Self {
        let path = path.into();
        let (error, dawdled, disks, fate) = Default::default();
        Self { began, ended, path, request, answer, error, dawdled, disks, fate }
    }

    pub fn is_write(&self) -> bool {
        !matches!(self.request, Request::Read | Request::List)
    }

    pub fn is_acknowledged(&self) -> bool {
        matches!(self.answer, Answer::Written(_) | Answer::Done)
    }

    /// Whether it is a write that may land after its call has ended.
    pub fn is_open(&self) -> bool {
        matches!(self.answer, Answer::Unknown | Answer::Deferred { .. })
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { began, ended, path, request, answer, .. } = self;
        write!(f, "{began} to {ended}: ")?;
        match request {
            Request::Put(content, Condition::Always) => write!(f, "put {path}, {content}"),
            Request::Put(content, Condition::IfAbsent) => {
                write!(f, "put {path} if absent, {content}")
            }
            Request::Put(content, Condition::IfVersion(version)) => {
                write!(f, "put {path} if at version {version}, {content}")
            }
            Request::Append(content, None) => write!(f, "append to {path}, {content}"),
            Request::Append(content, Some(id)) => write!(f, "append to {path} as {id}, {content}"),
            Request::Seal => write!(f, "seal {path}"),
            Request::Remove => write!(f, "remove {path}"),
            Request::Read => write!(f, "read {path}"),
            Request::List => write!(f, "list {path}"),
        }?;
        write!(f, " → {answer}")?;
        match (self.fate, &self.error) {
            (Some(Fate::LandedAt(offset)), _) => write!(f, ", and found later at offset {offset}"),
            (Some(Fate::Absent), _) => write!(f, ", and never found"),
            (None, Some(error)) => write!(f, " ({})", error.replace("\n ", ";")),
            (None, None) => Ok(()),
        }
    }
}

impl fmt::Display for Answer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Written(Receipt { generation, version, offset, .. }) => {
                write!(f, "generation {generation}, version {version}, at offset {offset}")
            }
            Self::Found(Sighting { generation, version, size, sealed, content }) => {
                let bytes = content.map_or(format!("{size} bytes"), |content| content.to_string());
                let sealed = if *sealed { ", sealed" } else { "" };
                write!(f, "generation {generation}, version {version}, {bytes}{sealed}")
            }
            Self::Listed(files) => write!(f, "{} files", files.len()),
            Self::Stale(content) => write!(f, "stale, {content}"),
            Self::Deferred { copies } => write!(f, "deferred with {copies} copies"),
            Self::Done => f.write_str("done"),
            Self::NotFound => f.write_str("no such file"),
            Self::ConditionFailed => f.write_str("the condition failed"),
            Self::Sealed => f.write_str("it is sealed"),
            Self::Unknown => f.write_str("unknown"),
            Self::Refused => f.write_str("refused"),
            Self::Garbled => f.write_str("garbled"),
        }
    }
}

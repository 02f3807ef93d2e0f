//! One round for everything that has queued on one path.

use bytes::Bytes;
use dunlin_gossip::Catalog;
use tokio::time::Instant;

use super::{
    Files, Piece,
    head::{Head, Setting},
    manifest::Manifest,
    operation::{Content, Operation, Outcome},
};
use crate::{
    Error, FilePath, Result,
    extent::Owner,
    register::{Key, Prepared},
};

pub struct Batch<'a> {
    pub files: &'a Files,
    pub catalog: &'a Catalog,
    pub path: &'a FilePath,
    pub operations: &'a [Operation],
}

impl Batch<'_> {
    /// The chosen head, with every operation applied, and each one's outcome.
    pub async fn commit(&self) -> Result<(Head, Vec<Outcome>)> {
        let key = Key::Head(self.path.clone());
        if self.operations.is_empty() {
            let value = self.files.registers.read(&key).await?;
            return Ok((Head::from_value(value.as_ref())?, Vec::new()));
        }
        let mut proposed = false;
        match self.propose(&key, &mut proposed).await {
            // Some home may have accepted it, and the next proposer would then complete it.
            Err(error) if proposed => Err(Error::Unknown(error.to_string())),
            outcome => outcome,
        }
    }

    async fn propose(&self, key: &Key, proposed: &mut bool) -> Result<(Head, Vec<Outcome>)> {
        let Files { registers, view, rpc, .. } = self.files;
        let owner = Owner { path: self.path.clone(), write: rpc.env.random() };
        let prepare = || async { registers.prepare(&view.ring(), key).await };
        let (mut prepared, contents) = futures::join!(prepare(), self.store_carried_bytes(&owner));

        let mut attempts = registers.attempts();
        loop {
            let setback = match prepared {
                Err(setback) => setback,
                Ok(prepared) => {
                    let contents = contents.as_ref().map_err(Clone::clone)?;
                    let (head, outcomes) = self.apply(&prepared, contents, &owner).await?;
                    let value = head.to_value();
                    let entry = value.catalog_entry(key);
                    *proposed = true;
                    match registers.accept(prepared, value).await {
                        Ok(()) => {
                            self.catalog.announce(entry).await;
                            return Ok((head, outcomes));
                        }
                        Err(setback) => setback,
                    }
                }
            };
            attempts.after(setback).await?;
            prepared = prepare().await;
        }
    }

    async fn apply(
        &self,
        prepared: &Prepared,
        contents: &[(Manifest, u8)],
        owner: &Owner,
    ) -> Result<(Head, Vec<Outcome>)> {
        let setting = Setting {
            pages: &self.files.pages,
            owner,
            now: self.files.rpc.env.now(),
            clocks: prepared.clocks,
            id_retention: self.files.view.ring().settings.id_retention,
        };
        let mut head = Head::from_value(prepared.current.as_ref())?;
        head.revision = head.revision.next();
        let mut outcomes = Vec::new();
        for (operation, content) in self.operations.iter().zip(contents) {
            outcomes.push(head.apply(operation, content.clone(), &setting).await?);
        }
        head.shrink(&setting).await?;
        Ok((head, outcomes))
    }

    /// Stores the bytes that the operations carry as one extent, and returns each one's content
    /// with its copies. An operation that turns out to be a repeat leaves its part unused.
    async fn store_carried_bytes(&self, owner: &Owner) -> Result<Vec<(Manifest, u8)>> {
        let payloads = || self.operations.iter().map(|operation| operation.change.payload());
        let carried: Vec<&[u8]> = payloads().flatten().map(|payload| payload.carried()).collect();
        let shared = match Bytes::from(carried.concat()) {
            bytes if bytes.is_empty() => None,
            bytes => Some(self.files.extents.store(owner.clone(), bytes, Instant::now()).await?),
        };

        let mut start = 0;
        let contents =
            payloads().map(|payload| match (payload.map(|payload| &payload.0), shared) {
                (Some(Content::Stored { manifest, copies }), _) => (manifest.clone(), *copies),
                (Some(Content::Carried(bytes)), Some((extent, copies))) if !bytes.is_empty() => {
                    let piece = Piece {
                        extent,
                        start,
                        length: bytes.len() as u32,
                        last_byte: bytes[bytes.len() - 1],
                    };
                    start += piece.length;
                    (Manifest::of(piece), copies)
                }
                _ => (Manifest::default(), 0),
            });
        Ok(contents.collect())
    }
}

//! One round for everything that has queued on one path.

use bytes::Bytes;
use dunlin_gossip::{Catalog, Revision};
use tokio::time::Instant;

use super::{
    Files, Piece,
    head::Sight,
    manifest::Manifest,
    operation::{Content, Operation, Outcome, Stored},
    rules::Setting,
};
use crate::{
    Error, FilePath, Result, Ring,
    extent::{Owner, WriteId},
    register::{Key, Sequel},
};

pub struct Batch<'a> {
    pub files: &'a Files,
    pub catalog: &'a Catalog,
    pub path: &'a FilePath,
    pub operations: &'a [Operation],
}

impl Batch<'_> {
    /// The chosen head, with every operation applied, and each one's outcome. `sequel` is what the
    /// last round on the path has left, and then what this one leaves.
    pub async fn commit(&self, sequel: &mut Option<Sequel>) -> Result<(Sight, Vec<Outcome>)> {
        let key = Key::Head(self.path.clone());
        if self.operations.is_empty() {
            return Ok((Sight::of(&self.files.registers.read(&key).await?)?, Vec::new()));
        }
        let mut proposed = false;
        match self.propose(&key, sequel, &mut proposed).await {
            // Some home may have accepted it, and the next proposer would then complete it.
            Err(error) if proposed => Err(Error::Unknown(error.to_string())),
            outcome => outcome,
        }
    }

    async fn propose(
        &self,
        key: &Key,
        sequel: &mut Option<Sequel>,
        proposed: &mut bool,
    ) -> Result<(Sight, Vec<Outcome>)> {
        let Files { registers, view, rpc, .. } = self.files;
        let mut stamp =
            self.operations.iter().map(|operation| operation.seen).max().unwrap_or_default();
        let prepare = || async { registers.prepare(&view.ring(), key).await };
        let resumed = sequel.take().and_then(|sequel| registers.resume(sequel));
        let first = async {
            match resumed {
                Some(prepared) => Ok(prepared),
                None => prepare().await,
            }
        };
        let (mut prepared, mut contents) = futures::join!(first, self.store_carried_bytes(stamp));

        let mut attempts = registers.attempts();
        loop {
            let setback = match prepared {
                Err(setback) => setback,
                Ok(prepared) => {
                    let mut sight = Sight::of(&prepared.current)?;
                    if stamp < sight.head.fence {
                        stamp = sight.head.revision;
                        contents = self.store_carried_bytes(stamp).await;
                    }
                    let contents = contents.as_ref().map_err(Clone::clone)?;
                    let outcomes = self.apply(&mut sight, &prepared.current.ring, contents).await?;
                    let value = sight.head.to_value(rpc.env.random());
                    let entry = value.catalog_entry(key);
                    *proposed = true;
                    match registers.accept(prepared, value).await {
                        Ok(next) => {
                            *sequel = next;
                            self.catalog.announce(entry).await;
                            return Ok((Sight { is_stored: true, ..sight }, outcomes));
                        }
                        Err(setback) => setback,
                    }
                }
            };
            attempts.after(setback).await?;
            prepared = prepare().await;
        }
    }

    fn owner(&self, stamp: Revision) -> Owner {
        Owner { path: self.path.clone(), write: WriteId(self.files.rpc.env.random()), stamp }
    }

    async fn apply(
        &self,
        sight: &mut Sight,
        ring: &Ring,
        contents: &[Stored],
    ) -> Result<Vec<Outcome>> {
        let head = &mut sight.head;
        let setting = Setting {
            pages: &self.files.pages,
            owner: &self.owner(head.revision),
            clocks: sight.clocks,
            settings: &ring.settings,
        };
        head.revision = head.revision.next();
        let mut outcomes = Vec::new();
        for (operation, content) in self.operations.iter().zip(contents) {
            outcomes.push(head.apply(operation, content.clone(), &setting).await?);
        }
        head.shrink(&setting).await?;
        Ok(outcomes)
    }

    /// Stores the bytes that the operations carry as one extent, and returns each one's content.
    /// An operation that turns out to be a repeat leaves its part unused.
    async fn store_carried_bytes(&self, stamp: Revision) -> Result<Vec<Stored>> {
        let contents = || self.operations.iter().map(|op| op.change.payload().map(|p| &p.content));
        let (mut carried, mut most_copies) = (Vec::new(), None);
        for content in contents() {
            if let Some(Content::Carried(bytes, copies)) = content
                && !bytes.is_empty()
            {
                carried.extend_from_slice(bytes);
                most_copies = most_copies.max(Some(*copies));
            }
        }
        let owner = self.owner(stamp);
        let shared = match most_copies {
            None => None,
            Some(kept_at) => {
                let stored = self.files.extents.store(
                    owner.clone(),
                    Bytes::from(carried),
                    kept_at,
                    None,
                    Instant::now(),
                );
                Some((stored.await?, kept_at))
            }
        };

        let mut start = 0;
        let stored = contents().map(|content| match (content, shared) {
            (Some(Content::Stored(stored)), _) => stored.clone(),
            (Some(Content::Carried(bytes, _)), Some(((extent, copies), kept_at)))
                if !bytes.is_empty() =>
            {
                let (length, last_byte) = (bytes.len() as u32, bytes[bytes.len() - 1]);
                let manifest = Manifest::of(Piece { extent, start, length, last_byte });
                start += length;
                Stored { manifest, write: owner.write, stamp, kept_at, copies }
            }
            _ => Stored::default(),
        });
        Ok(stored.collect())
    }
}

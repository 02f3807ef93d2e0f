//! Anti-entropy: compare digests with a random peer, and fetch the spans that differ.

use std::{error::Error, time::Duration};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{
    BATCH_ENTRIES, CALL_TIMEOUT, Catalog, CatalogEntry,
    digests::{Digest, Span},
};
use crate::{Call, Contact, seam::KeyRange};

const MEND_EVERY: Duration = Duration::from_secs(2);

/// Asks for a page of spans, unless the whole catalogs are equal.
#[derive(Serialize, Deserialize)]
struct Compare {
    root: Digest,
    from: Bytes,
}

impl Call for Compare {
    const METHOD: &'static str = "catalog.compare";
    type Reply = Vec<Span>;
}

#[derive(Serialize, Deserialize)]
struct Fetch(KeyRange);

impl Call for Fetch {
    const METHOD: &'static str = "catalog.fetch";
    type Reply = Vec<CatalogEntry>;
}

type Outcome = Result<(), Box<dyn Error + Send + Sync>>;

pub(super) fn start(catalog: &Catalog) {
    let rpc = &catalog.rpc;
    rpc.router.on(catalog, async |catalog: Catalog, Compare { root, from }| {
        let digests = catalog.table.digests.lock();
        if digests.root() == root { Vec::new() } else { digests.spans(&from, BATCH_ENTRIES) }
    });
    rpc.router.on(catalog, async |catalog: Catalog, Fetch(range)| {
        catalog.scan(range, BATCH_ENTRIES).await.unwrap_or_default()
    });
    rpc.env.spawn(mend_for_ever(catalog.clone()));
}

async fn mend_for_ever(catalog: Catalog) {
    loop {
        tokio::time::sleep(MEND_EVERY).await;
        let mut live = catalog.rpc.peers.roster().to_vec();
        live.retain(|node| !catalog.rpc.peers.doubts(node.id));
        if let Some(peer) = catalog.rpc.env.pick(&live)
            && let Err(error) = mend_from(&catalog, peer).await
        {
            tracing::debug!(%peer, %error, "could not compare catalogs");
        }
    }
}

async fn mend_from(catalog: &Catalog, peer: &Contact) -> Outcome {
    let mut next = Some(Bytes::new());
    while let Some(from) = next.take() {
        let root = catalog.table.digests.lock().root();
        for span in catalog.rpc.call(peer, &Compare { root, from }, CALL_TIMEOUT).await? {
            next.clone_from(&span.range.end);
            if !catalog.table.digests.lock().matches(&span) {
                fetch(catalog, peer, span.range).await?;
            }
        }
    }
    Ok(())
}

async fn fetch(catalog: &Catalog, peer: &Contact, mut range: KeyRange) -> Outcome {
    loop {
        let entries = catalog.rpc.call(peer, &Fetch(range.clone()), CALL_TIMEOUT).await?;
        let more = entries.get(BATCH_ENTRIES - 1).map(|last| KeyRange::successor(&last.key));
        catalog.merge(entries).await?;
        match more {
            Some(start) => range.start = start,
            None => return Ok(()),
        }
    }
}

//! Loads through S3, against Garage and MinIO.

use std::{cell::RefCell, time::Duration};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, future::try_join_all, stream};

use super::{
    Plan, Processes,
    client::{Bucket, Connection, keep_calling},
    figures::{Comparison, Limit, Unit, in_turns, seconds},
    machine::{self, MIB, noise},
    plan::Gateways,
    rivals::{Rival, object_stores},
};

const CONNECTIONS: usize = 16;
const SMALL_BYTES: usize = 4096;
/// Long enough to include what a store does behind its answers.
const SMALL_TURN: Duration = Duration::from_secs(4);
pub const KEYS: usize = 5000;
/// The client holds an object in memory.
const MAX_MEBIBYTES: usize = 8192;
const OTHER_FILES_AT_ONCE: usize = 512;

#[derive(Clone, Copy)]
pub enum Load {
    Put { mebibytes: usize },
    Get { mebibytes: usize },
    SmallPuts,
    SmallGets { objects: usize },
    Listing { keys: usize },
}

struct Store {
    name: String,
    urls: Vec<String>,
    bucket: Bucket,
}

/// The stores, Dunlin first, and the processes that were started for them.
struct Stores {
    stores: Vec<Store>,
    swarm: Option<Processes>,
    _rivals: Vec<Rival>,
}

/// Also returns the swarm, if it was started for this. The user's own is left as it was found.
pub async fn measure(plan: &Plan, load: Load) -> Result<(Comparison, Option<Processes>)> {
    if let Load::Put { mebibytes } | Load::Get { mebibytes } = load {
        ensure!(mebibytes <= MAX_MEBIBYTES, "an object has at most {MAX_MEBIBYTES} MiB here");
    }
    let mut stores = Stores::start(plan).await?;
    let comparison = match load {
        Load::Put { mebibytes } => stores.large_puts(plan, mebibytes).await,
        Load::Get { mebibytes } => stores.large_gets(plan, mebibytes).await,
        Load::SmallPuts => stores.small_puts(plan).await,
        Load::SmallGets { objects } => stores.small_gets(plan, objects).await,
        Load::Listing { keys } => {
            async {
                stores.fill(keys).await?;
                stores.listings(plan, keys).await
            }
            .await
        }
    };
    let removed = match stores.swarm {
        Some(_) => Ok(()),
        None => stores.stores[0].remove_bucket().await,
    };
    comparison.and_then(|comparison| removed.map(|()| (comparison, stores.swarm)))
}

/// Two swarms take turns. One also has `others` files, whose paths sort on both sides of the bucket.
pub async fn crowded_listing(plan: &Plan, others: usize) -> Result<Comparison> {
    let mut plan = plan.clone();
    plan.alone = true;
    let (mut crowded, mut empty) = (Stores::start(&plan).await?, Stores::start(&plan).await?);
    crowded.stores[0].name = format!("Dunlin, with {others} other files");
    crowded.stores.append(&mut empty.stores);
    if let Some(swarm) = &crowded.swarm {
        let peer = swarm.peer().await?;
        let files = peer.files();
        let put = async |number: usize| {
            let path = format!("/{}/{number:07}", ["before", "later"][number % 2]);
            files.put(&path, "").await.map(drop)
        };
        stream::iter(0..others).map(Ok).try_for_each_concurrent(OTHER_FILES_AT_ONCE, put).await?;
        let listed = files.walk("/").try_fold(0, async |count, _| Ok(count + 1)).await?;
        ensure!(listed == others, "{listed} of the {others} other files are there");
    }
    crowded.fill(KEYS).await?;
    crowded.listings(&plan, KEYS).await
}

impl Store {
    async fn connect(&self) -> Result<Connection> {
        Connection::open(&self.urls[0]).await
    }

    async fn for_each(
        &self,
        names: &[String],
        call: impl AsyncFn(&mut Connection, &str) -> Result<()>,
    ) -> Result<()> {
        let connections = Connection::open_many(&self.urls, CONNECTIONS).await?;
        let call = &call;
        let share = async |(place, mut via): (usize, Connection)| {
            for name in names.iter().skip(place).step_by(CONNECTIONS) {
                call(&mut via, name).await?;
            }
            anyhow::Ok(())
        };
        try_join_all(connections.into_iter().enumerate().map(share)).await.map(drop)
    }

    async fn fill(&self, names: &[String]) -> Result<()> {
        self.for_each(names, async |via, name| self.bucket.put(via, name, small(name)).await).await
    }

    async fn expect(&self, via: &mut Connection, name: &str) -> Result<()> {
        self.bucket.expect(via, name, &small(name)).await
    }

    async fn remove_bucket(&self) -> Result<()> {
        let mut via = self.connect().await?;
        let names = self.bucket.list(&mut via).await?;
        self.for_each(&names, async |via, name| self.bucket.delete(via, name).await).await?;
        self.bucket.delete(&mut self.connect().await?, "").await
    }
}

/// The bytes of the small object of that name.
fn small(name: &str) -> Bytes {
    let mut bytes = vec![0; SMALL_BYTES];
    blake3::Hasher::new().update(name.as_bytes()).finalize_xof().fill(&mut bytes);
    bytes.into()
}

fn numbered(count: usize) -> Vec<String> {
    (0..count).map(|number| format!("object-{number:07}")).collect()
}

impl Stores {
    async fn start(plan: &Plan) -> Result<Self> {
        let (Gateways { swarm, urls, key }, bucket) = (plan.gateways("s3")?, Bucket::random());
        let own = Store { name: "Dunlin".into(), urls, bucket: Bucket { key, ..bucket.clone() } };
        // Every address is tried before anything is written.
        own.bucket.create(&mut Connection::open_many(&own.urls, own.urls.len()).await?[0]).await?;
        if swarm.is_none() {
            eprintln!("writing to the bucket {}", bucket.name);
        }
        let rivals = if plan.has_rivals() { object_stores(&bucket).await? } else { Vec::new() };
        let store = |it: &Rival| Store {
            name: it.name.clone(),
            urls: it.urls.clone(),
            bucket: bucket.clone(),
        };
        let stores = [own].into_iter().chain(rivals.iter().map(store)).collect();
        Ok(Self { stores, swarm, _rivals: rivals })
    }

    async fn compare(
        &mut self,
        (work, unit, limit): (String, Unit, Option<Limit>),
        rounds: usize,
        mut turn: impl AsyncFnMut(&mut Store, usize) -> Result<f64>,
    ) -> Result<Comparison> {
        let turn = async |store: &mut Store, round| {
            let figure = turn(store, round).await;
            figure.with_context(|| store.name.clone())
        };
        let results = in_turns(&mut self.stores, rounds, turn).await?;
        let names = self.stores.iter().map(|store| store.name.clone());
        Ok(Comparison::new(work, unit, limit, names.zip(results)))
    }

    async fn large_puts(&mut self, plan: &Plan, mebibytes: usize) -> Result<Comparison> {
        let limit = plan.limit(machine::writing).await?;
        let about = (format!("PUT of {mebibytes} MiB"), Unit::MebibytesPerSecond, limit);
        self.compare(about, plan.rounds(), async |store, round| {
            let (bytes, name) =
                (Bytes::from(noise(round, mebibytes << 20)), format!("put-{round}"));
            let mut via = store.connect().await?;
            let taken = seconds(store.bucket.put(&mut via, &name, bytes.clone())).await?;
            store.bucket.expect(&mut via, &name, &bytes).await?;
            Ok(bytes.len() as f64 / MIB / taken)
        })
        .await
    }

    async fn large_gets(&mut self, plan: &Plan, mebibytes: usize) -> Result<Comparison> {
        let bytes = Bytes::from(noise(usize::MAX, mebibytes << 20));
        for store in &self.stores {
            store.bucket.put(&mut store.connect().await?, "large", bytes.clone()).await?;
        }
        let limit = plan.limit(machine::sending).await?;
        let about = (format!("GET of {mebibytes} MiB"), Unit::MebibytesPerSecond, limit);
        self.compare(about, plan.rounds(), async |store, _| {
            let mut via = store.connect().await?;
            let taken = seconds(store.bucket.expect(&mut via, "large", &bytes)).await?;
            Ok(bytes.len() as f64 / MIB / taken)
        })
        .await
    }

    async fn small_puts(&mut self, plan: &Plan) -> Result<Comparison> {
        let limit = plan.limit(|| machine::syncing(CONNECTIONS)).await?;
        let about = (format!("PUTs of 4 KiB on {CONNECTIONS} connections"), Unit::PerSecond, limit);
        self.compare(about, plan.rounds(), async |store, round| {
            let mut connections = Connection::open_many(&store.urls, CONNECTIONS).await?;
            let names = RefCell::new(Vec::new());
            let put = async |via: &mut Connection, place, count| {
                let name = format!("put-{round}-{place}-{count}");
                store.bucket.put(via, &name, small(&name)).await?;
                names.borrow_mut().push(name);
                Ok(())
            };
            let rate = keep_calling(&mut connections, SMALL_TURN, put).await?;
            store.for_each(&names.take(), async |via, name| store.expect(via, name).await).await?;
            Ok(rate)
        })
        .await
    }

    async fn small_gets(&mut self, plan: &Plan, objects: usize) -> Result<Comparison> {
        self.fill(objects).await?;
        let names = numbered(objects);
        let limit = plan.limit(|| machine::answering(CONNECTIONS)).await?;
        let about = (format!("GETs of 4 KiB on {CONNECTIONS} connections"), Unit::PerSecond, limit);
        self.compare(about, plan.rounds(), async |store, _| {
            let mut connections = Connection::open_many(&store.urls, CONNECTIONS).await?;
            let get = async |via: &mut Connection, _, _| {
                store.expect(via, &names[rand::random_range(0..names.len())]).await
            };
            keep_calling(&mut connections, SMALL_TURN, get).await
        })
        .await
    }

    async fn fill(&self, keys: usize) -> Result<()> {
        for store in &self.stores {
            store.fill(&numbered(keys)).await?;
        }
        Ok(())
    }

    /// Of a bucket that [`Stores::fill`] has filled.
    async fn listings(&mut self, plan: &Plan, keys: usize) -> Result<Comparison> {
        let about = (format!("Listing {keys} keys"), Unit::Milliseconds, None);
        self.compare(about, 3 * plan.rounds(), async |store, _| {
            let (mut via, mut listed) = (store.connect().await?, Vec::new());
            let taken =
                seconds(async { store.bucket.list(&mut via).await.map(|all| listed = all) })
                    .await?;
            ensure!(listed == numbered(keys), "{} lists the wrong keys", store.name);
            Ok(1e3 * taken)
        })
        .await
    }
}

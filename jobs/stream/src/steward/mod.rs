//! Moving and shedding, for all queries together.
//!
//! Twice a second one node asks the others what their fragments have cost, and tells them what to do
//! about it. That **steward** is whichever live node ranks first. It stores nothing and commands nothing:
//! a manager may refuse a move, and advice lapses. With no steward, or with two, queries are as right as
//! ever, and each node sheds for itself.

mod counsel;
mod family;
mod protocol;
mod scene;
mod track;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use dunlin_dag::threads;
use dunlin_gossip::Contact;
use dunlin_placement::Store;
use dunlin_query::Table;
use futures::future::join_all;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

use self::counsel::Steward;
pub use self::protocol::{Advise, Report, Sample, Survey};

const ROUND: Duration = Duration::from_millis(500);
const RANKED_BY: &[u8] = b"the steward of streams";

/// The streams and queries that a node has heard of, by name.
pub type Known = Mutex<BTreeMap<String, Arc<Table>>>;

/// `None` if the planning has failed, and must begin anew.
async fn round(
    store: &Store,
    tables: Vec<Arc<Table>>,
    nodes: &[Contact],
    mut steward: Steward,
) -> Option<Steward> {
    let (rpc, planning) = (store.rpc(), store.ring().settings.stream_planning);
    let survey = async |node: &Contact| Some((node.id, rpc.call(node, &Survey, ROUND).await.ok()?));
    let reports = join_all(nodes.iter().map(survey)).await.into_iter().flatten().collect();
    let thinking = async move { (steward.counsel(planning, &tables, reports), steward) };
    let (mut advice, steward) = threads::run(thinking).await.ok()?;
    for node in nodes {
        advice.remove(&node.id).into_iter().for_each(|it| rpc.notify(node.clone(), it, ROUND));
    }
    Some(steward)
}

/// Every node runs this, and most do nothing.
pub async fn serve(store: Store, known: Arc<Known>) {
    let mut steward = None;
    loop {
        let (began, tables) = (Instant::now(), Vec::from_iter(known.lock().values().cloned()));
        let (mut nodes, former) = (Vec::new(), steward.take());
        if tables.iter().any(|it| it.query().is_some()) {
            nodes = store.ring().rank_for(RANKED_BY);
            nodes.retain(|it| !store.rpc().peers.doubts(it.id));
        }
        if nodes.first().zip(store.contact()).is_some_and(|(first, me)| first.id == me.id) {
            steward = round(&store, tables, &nodes, former.unwrap_or_default()).await;
        }
        sleep_until(began + ROUND).await;
    }
}

//! Which nodes can run a script's Rust code and programs.

use std::{collections::BTreeMap, time::Duration};

use dunlin_gossip::{Call, NodeId};
use dunlin_placement::Store;
use futures::future::{join_all, ready};
use serde::{Deserialize, Serialize};

use super::Role;
use crate::Facilities;

const TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Serialize, Deserialize)]
struct Ask;

impl Call for Ask {
    const METHOD: &'static str = "script.abilities";
    type Reply = Abilities;
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Abilities {
    pub allows_programs: bool,
    /// In lower case.
    pub registered: Vec<(Role, String)>,
}

impl Abilities {
    pub fn serve(store: &Store, facilities: &Facilities) {
        let own = Self {
            allows_programs: facilities.allows_programs,
            registered: facilities.registry.names(),
        };
        store.rpc().router.on(&own, |own, Ask| ready(own));
    }

    /// Of the nodes that answer.
    pub async fn of_all(store: &Store) -> BTreeMap<NodeId, Self> {
        store.ask_for_news().await;
        let ring = store.ring();
        let answers = join_all(
            ring.members.iter().map(|node| store.rpc().call(&node.contact, &Ask, TIMEOUT)),
        )
        .await;
        ring.members
            .iter()
            .zip(answers)
            .filter_map(|(node, answer)| Some((node.contact.id, answer.ok()?)))
            .collect()
    }
}

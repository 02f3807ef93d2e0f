//! Who leads a table's fragments, and what has become of them.

use std::collections::BTreeMap;

use dunlin_gossip::{Contact, NodeId, codec, seam::Timestamp};
use dunlin_placement::Files;
use dunlin_query::Table;
use serde::{Deserialize, Serialize};

use super::protocol::{Account, Term};
use crate::{Result, folder, fragment::Topic, plan::FragmentId};

/// Beyond it, the oldest go.
const MAX_DECISIONS: usize = 100;

/// The label of a table's charter. The leader writes it, for users and for the next leader.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Charter {
    pub leader: Contact,
    pub nodes: BTreeMap<FragmentId, NodeId>,
    pub failures: BTreeMap<FragmentId, String>,
    /// Where those belong that have been moved.
    pub homes: BTreeMap<FragmentId, NodeId>,
    pub decisions: BTreeMap<(FragmentId, Topic), (Timestamp, String)>,
}

impl Charter {
    pub fn succeeding(former: Option<Self>, leader: Contact) -> Self {
        let (homes, decisions) = former.map(|it| (it.homes, it.decisions)).unwrap_or_default();
        Self { leader, nodes: BTreeMap::new(), failures: BTreeMap::new(), homes, decisions }
    }

    pub fn note(&mut self, account: &Account) {
        let fragment = account.fragment;
        match &account.failure {
            Some((cause, _)) => _ = self.failures.insert(fragment, cause.clone()),
            None if account.is_working => _ = self.failures.remove(&fragment),
            None => {}
        }
        self.homes.extend(account.move_to.map(|node| (fragment, node)));
        for (topic, decision) in &account.decisions {
            self.decisions.insert((fragment, *topic), decision.clone());
        }
    }

    /// Forgets the fragments that have no node any more.
    pub fn tidy(&mut self) {
        self.failures.retain(|it, _| self.nodes.contains_key(it));
        self.homes.retain(|it, _| self.nodes.contains_key(it));
        self.decisions.retain(|(it, _), _| self.nodes.contains_key(it));
        let mut by_age =
            Vec::from_iter(self.decisions.iter().map(|(key, (time, _))| (*time, *key)));
        by_age.sort();
        by_age.iter().rev().skip(MAX_DECISIONS).for_each(|(_, key)| _ = self.decisions.remove(key));
    }

    pub async fn read(files: &Files, table: &Table) -> Result<Option<(Term, Self)>> {
        let Some(file) = files.snapshot(&folder::charter(table)?).await? else { return Ok(None) };
        Ok(Some((Term(file.summary.generation), codec::decode(&files.label(&file).await?)?)))
    }
}

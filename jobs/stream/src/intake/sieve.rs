//! What a stream's queries need of it, and so all that a proxy has to send.
//!
//! A keeper works that out when it takes the stream's book, and whoever makes or alters a query fences
//! that book afterwards. A push that was sifted in another way is turned away. So a query misses no
//! event that is pushed after its statement has returned.

use std::collections::BTreeSet;

use bytes::Bytes;
use dunlin_gossip::codec;
use dunlin_query::{Catalog, Table, stream::decode_schema};
use serde::{Deserialize, Serialize};

use super::events::stream_of;
use crate::{
    Result,
    plan::{Filter, Origin, Plan, Step},
};

/// More would cost a weak source more than they save it.
const MAX_FILTERS: usize = 64;
const MAX_SHOWN_CHARS: usize = 200;

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct SieveId([u8; 32]);

/// One query's way in.
#[derive(Clone, Serialize, Deserialize)]
pub struct Gate {
    /// The schema of the columns that its filters read.
    pub columns: Bytes,
    pub filters: Vec<Filter>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Sieve {
    /// An insert is sent if it passes any, or if there are none.
    pub gates: Vec<Gate>,
    /// Columns that are sent as NULL.
    pub blanked: Vec<usize>,
    /// Whether all of its queries allow shedding.
    pub may_sample: bool,
}

impl Sieve {
    /// Also returns what it does and why, for people.
    pub async fn of(catalog: &Catalog, table: &Table) -> Result<(Self, String)> {
        let (mut gates, mut read, mut unfiltered) = (Vec::new(), BTreeSet::new(), false);
        let (stream, readers) = (stream_of(table)?, catalog.readers_of(table, false).await?);
        for query in readers.iter().filter_map(|it| it.query()) {
            let branches = Plan::of(query)?.stages.into_iter().flat_map(|it| it.branches);
            for branch in branches
                .filter(|it| matches!(it.origin, Origin::Table { id, .. } if id == table.id))
            {
                for schema in branch.score.iter().map(|it| &it.schema).chain([&branch.columns]) {
                    read.extend(decode_schema(schema)?.fields().iter().map(|it| it.name().clone()));
                }
                let first = branch.steps.into_iter().map_while(|it| match it {
                    Step::Filter(filter) => Some(filter),
                    _ => None,
                });
                let filters = Vec::from_iter(first.filter(|it| !it.has_user_code));
                unfiltered |= filters.is_empty();
                gates.push(Gate { columns: branch.columns, filters });
            }
        }
        let count: usize = gates.iter().map(|it| it.filters.len()).sum();
        // It names no query and no constant, since a key may reach the stream and not its readers.
        let mut text = match count {
            _ if gates.is_empty() => {
                return Ok((
                    Self::default(),
                    "proxies send everything, since no query reads it".into(),
                ));
            }
            _ if unfiltered => {
                "proxies filter nothing, since a query has no filter that they can run".into()
            }
            ..=MAX_FILTERS => format!("proxies run {count} of its queries' filters"),
            _ => {
                format!("proxies filter nothing, since its queries have over {MAX_FILTERS} filters")
            }
        };
        gates.retain(|_| !unfiltered && count <= MAX_FILTERS);
        let fields = table.schema.fields();
        let is_spare = |it: &usize| {
            fields[*it].is_nullable()
                && !stream.key.contains(it)
                && !read.contains(fields[*it].name())
        };
        let blanked = Vec::from_iter((0..fields.len()).filter(is_spare));
        if !blanked.is_empty() {
            let names = Vec::from_iter(blanked.iter().map(|it| &**fields[*it].name())).join(", ");
            text += &format!(", and leave out {names:.MAX_SHOWN_CHARS$}, which no query reads");
        }
        let may_sample = readers.iter().filter_map(|it| it.query()).all(|it| it.may_shed);
        Ok((Self { gates, blanked, may_sample }, text))
    }

    pub fn id(&self) -> SieveId {
        SieveId(blake3::hash(&codec::encode(self)).into())
    }
}

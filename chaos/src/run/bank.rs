//! Transfers between the rows of one mutable dataframe, and audits of it, in every way that a client has.
//!
//! The first rows are the accounts. A transfer also counts up a row of its own after those, its receipt.

use std::{cell::Cell, ops::Range};

use anyhow::{Result, ensure};
use dunlin::{
    ErrorKind, Peer,
    arrow::{array::AsArray, datatypes::Int64Type},
};
use futures::future::{join_all, try_join_all};
use serde::{Deserialize, Serialize};
use tokio::time::sleep;

use super::{
    MAX_PAUSE_MS, Plan,
    swarm::{Swarm, eventually},
};
use crate::{
    dice::Dice,
    history::{Banking, Books, Deed, Recorder},
};

const FIRST_RECEIPT: i64 = Books::ACCOUNTS as i64;

#[derive(Serialize, Deserialize)]
struct Row {
    id: i64,
    value: i64,
}

#[derive(Clone, Copy)]
enum Way {
    Script,
    /// Its filter hides the keys, so it scans, and conflicts with every other.
    Scan,
    Library,
}

pub struct Bank<'a> {
    recorder: &'a Recorder,
    tellers: Vec<Peer>,
    dice: Dice,
    transfers: Cell<u64>,
}

async fn transfer(
    peer: &Peer,
    way: Way,
    [from, to, receipt]: [i64; 3],
    amount: i64,
) -> dunlin::Result<()> {
    let moves = match way {
        Way::Script => format!(
            "UPDATE bank SET value = value - {amount} WHERE id = {from};
             UPDATE bank SET value = value + {amount} WHERE id = {to};"
        ),
        Way::Scan => format!(
            "UPDATE bank SET value = value + CASE id WHEN {to} THEN {amount} ELSE -{amount} END
             WHERE abs(id) IN ({from}, {to});"
        ),
        Way::Library => {
            let work = |mut rows: dunlin::Transaction| async move {
                for (id, change) in [(from, -amount), (to, amount), (receipt, 1)] {
                    let value = rows.get::<Row>(id).await?.map_or(0, |row| row.value) + change;
                    rows.put(&Row { id, value })?;
                }
                Ok(())
            };
            return peer.dataframe("bank").transact(work).await;
        }
    };
    let count_up = format!(
        "INSERT INTO bank VALUES ({receipt}, 1) ON CONFLICT DO UPDATE SET value = bank.value + 1;"
    );
    peer.run(format!("BEGIN; {moves} {count_up} COMMIT;")).await.map(drop)
}

async fn read(peer: &Peer, scans: bool) -> dunlin::Result<Books> {
    let accounts = Vec::from_iter((0..FIRST_RECEIPT).map(|id| id.to_string())).join(", ");
    let filter = if scans { String::new() } else { format!("WHERE id IN ({accounts})") };
    let batches = peer
        .run(format!("SELECT id, value FROM bank {filter} ORDER BY id"))
        .await?
        .collect()
        .await?;
    let (mut balances, mut receipts) = (Vec::new(), Vec::<(Range<u64>, i64)>::new());
    for batch in batches {
        let [ids, values] =
            [0, 1].map(|column| batch.column(column).as_primitive::<Int64Type>().values());
        for (&id, &value) in ids.iter().zip(values) {
            match (u64::try_from(id - FIRST_RECEIPT), receipts.last_mut()) {
                (Err(_), _) => balances.push(value),
                (Ok(number), Some((run, count))) if (run.end, *count) == (number, value) => {
                    run.end += 1
                }
                // A key that comes twice counts twice.
                (Ok(number), Some((run, count))) if run.end > number => *count += value,
                (Ok(number), _) => receipts.push((number..number + 1, value)),
            }
        }
    }
    Ok(Books { balances, receipts: scans.then_some(receipts) })
}

impl<'a> Bank<'a> {
    pub async fn open(swarm: &Swarm<'_>, recorder: &'a Recorder, plan: &Plan) -> Result<Self> {
        let tellers = try_join_all((0..plan.tellers()).map(|_| swarm.nodes.client())).await?;
        if let Some(peer) = tellers.first() {
            let accounts =
                format!("SELECT value, {} FROM range({FIRST_RECEIPT})", Books::OPENING_BALANCE);
            peer.run(format!(
                "CREATE MUTABLE DATAFRAME bank (id BIGINT PRIMARY KEY, value BIGINT) AS {accounts}"
            ))
            .await?;
        }
        Ok(Self { recorder, tellers, dice: Dice::of(plan.seed, "bank"), transfers: Cell::new(0) })
    }

    pub async fn work_while(&self, goes_on: impl Fn() -> bool) {
        let work = async |peer| {
            while goes_on() {
                match self.dice.chance(0.8) {
                    true => self.transfer(peer).await,
                    false => drop(self.audit(peer, self.dice.chance(0.25)).await),
                }
                sleep(self.dice.millis(1..2 * MAX_PAUSE_MS)).await;
            }
        };
        join_all(self.tellers.iter().map(work)).await;
    }

    async fn transfer(&self, peer: &Peer) {
        let (number, from) = (
            self.transfers.replace(self.transfers.get() + 1),
            self.dice.within(0..Books::ACCOUNTS),
        );
        let (to, amount) = (
            (from + self.dice.within(1..Books::ACCOUNTS)) % Books::ACCOUNTS,
            self.dice.within(1..100) as i64,
        );
        let (way, began) = (
            self.dice.weighted(&[(Way::Script, 49), (Way::Library, 49), (Way::Scan, 2)]),
            self.recorder.now(),
        );
        let error =
            transfer(peer, way, [from as i64, to as i64, FIRST_RECEIPT + number as i64], amount)
                .await
                .err();
        let is_in_doubt = error.as_ref().is_some_and(|it| it.kind() == ErrorKind::Unknown);
        let (deed, ended) =
            (Deed::Transfer { number, from, to, amount, is_in_doubt }, self.recorder.now());
        self.recorder.history().bank.push(Banking {
            began,
            ended,
            deed,
            error: error.map(|it| it.to_string()),
        });
    }

    /// Returns whether it got an answer.
    async fn audit(&self, peer: &Peer, scans: bool) -> bool {
        let (began, books) = (self.recorder.now(), read(peer, scans).await);
        let (ended, error) = (self.recorder.now(), books.as_ref().err().map(ToString::to_string));
        let is_answered = error.is_none();
        self.recorder.history().bank.push(Banking {
            began,
            ended,
            deed: Deed::Audit(books.ok()),
            error,
        });
        is_answered
    }

    /// The last audit, of every receipt.
    pub async fn close(&self) -> Result<()> {
        let Some(peer) = self.tellers.first() else { return Ok(()) };
        let audit = async || {
            ensure!(self.audit(peer, true).await, "its query failed");
            Ok(())
        };
        eventually("the bank could not be audited", audit).await
    }
}

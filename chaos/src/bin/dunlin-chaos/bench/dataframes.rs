//! A mutable dataframe against Dunlin's own plain cases: an append, a clean scan, one client.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use dunlin::{
    Peer,
    arrow::{array::AsArray, datatypes::Int64Type},
};
use serde::{Deserialize, Serialize};

use super::{
    Plan,
    client::keep_calling,
    figures::{Comparison, Figures, Unit, in_turns, seconds},
    machine::noise,
};

const TURN: Duration = Duration::from_millis(1500);
const CLIENTS: usize = 16;
const APPEND_BYTES: usize = 256;
/// So many statements change a hundredth of the rows, each few enough to go through the log.
const CHANGING_STATEMENTS: i64 = 10;
/// These two give a row its first balance.
const SPREAD: i64 = 7919;
const MODULUS: i64 = 100_003;

#[derive(Serialize, Deserialize)]
struct Account {
    id: i64,
    balance: i64,
    owner: String,
}

#[derive(Clone, Copy)]
enum Call {
    Append,
    Select,
    Get,
    Update,
    Transact,
    Put,
}

impl Call {
    fn name(self) -> &'static str {
        match self {
            Self::Append => "An append of 256 bytes",
            Self::Select => "SELECT",
            Self::Get => "The library's get",
            Self::Update => "UPDATE",
            Self::Transact => "The library's get and put",
            Self::Put => "The library's put",
        }
    }
}

/// A dataframe, and what it must hold.
struct Accounts<'a> {
    peer: &'a Peer,
    name: &'static str,
    rows: i64,
    /// What has been added to some balances.
    added: RefCell<BTreeMap<i64, i64>>,
}

async fn number(peer: &Peer, script: String) -> Result<i64> {
    let batches = peer.run(script).await?.collect().await?;
    let first = batches.iter().find(|batch| batch.num_rows() > 0).context("there is no row")?;
    Ok(first.column(0).as_primitive::<Int64Type>().value(0))
}

impl<'a> Accounts<'a> {
    async fn create(peer: &'a Peer, name: &'static str, rows: i64) -> Result<Self> {
        let columns = format!(
            "value AS id, value * {SPREAD} % {MODULUS} AS balance, 'owner ' || (value % 5000) AS owner"
        );
        number(peer, format!("CREATE MUTABLE DATAFRAME {name} PRIMARY KEY (id) AS SELECT {columns} FROM range({rows})")).await?;
        Ok(Self { peer, name, rows, added: RefCell::default() })
    }

    fn balance(&self, id: i64) -> i64 {
        id * SPREAD % MODULUS + self.added.borrow().get(&id).unwrap_or(&0)
    }

    fn add(&self, id: i64) {
        *self.added.borrow_mut().entry(id).or_default() += 1;
    }

    async fn call(&self, call: Call, id: i64) -> Result<()> {
        let (Self { peer, name, .. }, balance) = (self, self.balance(id));
        let raise = |mut rows: dunlin::Transaction| async move {
            match rows.get::<Account>(id).await? {
                Some(old) => rows.put(&Account { balance: old.balance + 1, ..old }),
                None => Ok(()),
            }
        };
        let found = match call {
            Call::Append => {
                return Ok(peer
                    .files()
                    .append("/appends", noise(id as usize, APPEND_BYTES))
                    .await
                    .map(drop)?);
            }
            Call::Select => Some(
                number(peer, format!("SELECT balance, owner FROM {name} WHERE id = {id}")).await?,
            ),
            Call::Get => Some(
                peer.dataframe(*name)
                    .get::<Account>(id)
                    .await?
                    .context("a row is missing")?
                    .balance,
            ),
            Call::Update => {
                number(peer, format!("UPDATE {name} SET balance = balance + 1 WHERE id = {id}"))
                    .await
                    .map(|_| None)?
            }
            Call::Transact => peer.dataframe(*name).transact(raise).await.map(|()| None)?,
            Call::Put => peer
                .dataframe(*name)
                .put(&Account { id, balance: balance + 1, owner: "new".into() })
                .await
                .map(|()| None)?,
        };
        match found {
            Some(found) => ensure!(found == balance, "the row of {id} reads back wrong"),
            None => self.add(id),
        }
        Ok(())
    }

    /// Calls a second, on keys picked at random. No two clients have a key in common.
    async fn rate(&self, call: Call, clients: usize) -> Result<f64> {
        let one = async |(): &mut (), client: usize, _| {
            let own_rows = self.rows / clients as i64;
            self.call(call, rand::random_range(0..own_rows) * clients as i64 + client as i64).await
        };
        keep_calling(&mut vec![(); clients], TURN, one).await
    }

    async fn latencies(
        &self,
        work: &str,
        mut calls: Vec<Call>,
        rounds: usize,
    ) -> Result<Comparison> {
        let times =
            in_turns(&mut calls, rounds, async |call, _| Ok(1e3 / self.rate(*call, 1).await?))
                .await?;
        let names = calls.iter().map(|call| call.name().into());
        Ok(Comparison::new(
            format!("{work} among {} rows", self.rows),
            Unit::Milliseconds,
            None,
            names.zip(times),
        ))
    }

    async fn scan_milliseconds(&self) -> Result<f64> {
        let (sum, script) = (Cell::new(0), format!("SELECT sum(balance) FROM {}", self.name));
        let taken =
            seconds(async { number(self.peer, script).await.map(|it| sum.set(it)) }).await?;
        let expected = (0..self.rows)
            .map(|id| id * SPREAD % MODULUS)
            .chain(self.added.borrow().values().copied())
            .sum::<i64>();
        ensure!(sum.get() == expected, "a scan gives {}, and not {expected}", sum.get());
        Ok(1e3 * taken)
    }

    /// Every hundredth row, so that no row group is spared.
    async fn change_a_hundredth(&self) -> Result<()> {
        for turn in 0..CHANGING_STATEMENTS {
            let filter = format!("id % {} = {}", 100 * CHANGING_STATEMENTS, 100 * turn);
            number(
                self.peer,
                format!("UPDATE {} SET balance = balance + 1 WHERE {filter}", self.name),
            )
            .await?;
        }
        (0..self.rows).step_by(100).for_each(|id| self.add(id));
        Ok(())
    }

    /// A compaction would change them.
    async fn segments(&self) -> Result<Vec<String>> {
        let listing = self.peer.files().walk(&format!("/.dunlin/segments/{}/", self.name));
        Ok(futures::TryStreamExt::try_collect::<Vec<_>>(listing)
            .await?
            .into_iter()
            .map(|it| it.path)
            .collect())
    }
}

async fn at_size(plan: &Plan, rows: i64, figures: &mut Figures) -> Result<()> {
    let (swarm, rounds) = (plan.swarm()?, plan.rounds());
    let peer = &swarm.peer().await?;
    let (clean, changed) = (
        Accounts::create(peer, "clean", rows).await?,
        Accounts::create(peer, "changed", rows).await?,
    );
    figures
        .comparisons
        .push(clean.latencies("A lookup by key", vec![Call::Select, Call::Get], rounds).await?);

    let before = changed.segments().await?;
    changed.change_a_hundredth().await?;
    let times = in_turns(&mut [&clean, &changed], 3 * rounds, async |accounts, _| {
        accounts.scan_milliseconds().await
    })
    .await?;
    ensure!(
        changed.segments().await? == before,
        "the changes were compacted before they were scanned"
    );
    let names = ["Clean", "With 1% of the rows changed"].map(String::from);
    figures.comparisons.push(Comparison::new(
        format!("A sum over {rows} rows"),
        Unit::Milliseconds,
        None,
        names.into_iter().zip(times),
    ));

    let writes = [Call::Update, Call::Transact, Call::Put];
    figures.comparisons.push(
        clean
            .latencies("An update by key", [&[Call::Append], &writes[..]].concat(), rounds)
            .await?,
    );
    for call in writes {
        let rates = in_turns(&mut [CLIENTS, 1], rounds, async |clients, _| {
            clean.rate(call, *clients).await
        })
        .await?;
        let names = [format!("{CLIENTS} clients"), "1 client".into()];
        figures.comparisons.push(Comparison::new(
            format!("{} among {rows} rows", call.name()),
            Unit::PerSecond,
            None,
            names.into_iter().zip(rates),
        ));
    }
    clean.scan_milliseconds().await.map(drop)
}

pub async fn measure(plan: &Plan) -> Result<Figures> {
    let mut figures = Figures::default();
    for thousands in plan.count.map_or(vec![1000, 10_000], |count| vec![count.get()]) {
        at_size(plan, 1000 * thousands as i64, &mut figures).await?;
    }
    Ok(figures)
}

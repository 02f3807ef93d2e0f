//! Small appends to one file, against etcd.

use std::{cell::RefCell, time::Duration};

use anyhow::{Context, Result, ensure};
use futures::future::OptionFuture;
use http::{Method, Request, header, request::Builder};
use serde_json::Value;

use super::{
    Plan, Processes,
    client::{Connection, keep_calling},
    figures::{Comparison, Figures, Unit, in_turns},
    machine::{self, noise},
    plan::Gateways,
    rivals::{Rival, etcd},
};

const APPEND_BYTES: usize = 256;
const TURN: Duration = Duration::from_secs(3);
/// etcd is asked for each old value by itself.
const ETCD_VALUES_CHECKED: usize = 200;

enum System {
    Http { urls: Vec<String>, authorization: String },
    Library(Box<dunlin::Files>),
    Etcd(Rival),
}

/// Where each append says that it has landed, and the seed of its bytes.
type Landings = Vec<(u64, usize)>;

/// Returns the appends a second, and their landings in order.
async fn keep_appending<C>(
    callers: &mut [C],
    append: impl AsyncFn(&mut C, Vec<u8>) -> Result<u64>,
) -> Result<(f64, Landings)> {
    let (landings, width) = (RefCell::new(Vec::new()), callers.len());
    let call = async |caller: &mut C, place, count| {
        let seed = count * width + place;
        let landed = append(caller, noise(seed, APPEND_BYTES)).await?;
        landings.borrow_mut().push((landed, seed));
        Ok(())
    };
    let (rate, mut landings) = (keep_calling(callers, TURN, call).await?, landings.take());
    landings.sort();
    Ok((rate, landings))
}

fn check(file: &[u8], landings: &Landings) -> Result<()> {
    let mut expected = Vec::new();
    for (offset, seed) in landings {
        ensure!(*offset == expected.len() as u64, "the offsets have a gap, or overlap");
        expected.extend(noise(*seed, APPEND_BYTES));
    }
    ensure!(file == expected, "the file reads back wrong");
    Ok(())
}

impl System {
    fn name(&self) -> String {
        match self {
            Self::Http { .. } => "Dunlin".into(),
            Self::Library(_) => "Dunlin, through the library".into(),
            Self::Etcd(rival) => rival.name.clone(),
        }
    }

    async fn turn(&self, path: &str, in_flight: usize) -> Result<f64> {
        match self {
            Self::Http { urls, authorization } => {
                let request = |method: Method| -> Builder {
                    let request = Request::builder().method(method).uri(format!("/v1/files{path}"));
                    request.header(header::AUTHORIZATION, authorization)
                };
                let append = async |via: &mut Connection, bytes| {
                    let written = via.call(request(Method::POST), bytes).await?;
                    serde_json::from_slice::<Value>(&written)?["offset"]
                        .as_u64()
                        .context("no offset")
                };
                let mut connections = Connection::open_many(urls, in_flight).await?;
                let checked = async {
                    let (rate, landings) = keep_appending(&mut connections, append).await?;
                    let file = connections[0].call(request(Method::GET), "").await?;
                    check(&file, &landings).map(|()| rate)
                };
                let rate = checked.await;
                let removed =
                    Connection::open(&urls[0]).await?.call(request(Method::DELETE), "").await;
                rate.and_then(|rate| removed.map(|_| rate))
            }
            Self::Library(files) => {
                let append = async |(): &mut (), bytes| {
                    files.append(path, bytes).await?.offset.context("no offset")
                };
                let (rate, landings) = keep_appending(&mut vec![(); in_flight], append).await?;
                check(&files.read(path).await?, &landings)?;
                Ok(files.remove(path).await.map(|()| rate)?)
            }
            Self::Etcd(rival) => {
                let mut connections = Connection::open_many(&rival.urls, in_flight).await?;
                let put = async |via: &mut Connection, bytes: Vec<u8>| etcd::put(via, &bytes).await;
                let (rate, landings) = keep_appending(&mut connections, put).await?;
                let is_gapless = landings.windows(2).all(|pair| pair[0].0 + 1 == pair[1].0);
                ensure!(is_gapless, "etcd's revisions have a gap, or overlap");
                for (revision, seed) in
                    landings.iter().step_by(1 + landings.len() / ETCD_VALUES_CHECKED)
                {
                    let value = etcd::value_at(&mut connections[0], *revision).await?;
                    ensure!(value == noise(*seed, APPEND_BYTES), "etcd's history reads back wrong");
                }
                Ok(rate)
            }
        }
    }
}

pub async fn measure(plan: &Plan) -> Result<Figures> {
    let Gateways { swarm, urls, key } = plan.gateways("http")?;
    let mut systems = vec![System::Http { urls, authorization: key.basic() }];
    let peer = OptionFuture::from(swarm.as_ref().map(Processes::peer)).await.transpose()?;
    systems.extend(peer.as_ref().map(|peer| System::Library(peer.files().into())));
    if plan.has_rivals() {
        systems.extend(etcd::start().await?.map(System::Etcd));
    }
    let leads = OptionFuture::from(swarm.as_ref().map(Processes::first_node_leads));
    let leads = leads.await.transpose()?;
    // A single writer talks to the node that proposes, as it does to etcd's leader.
    let new_path = || loop {
        let path = format!("/dunlin-bench-{:08x}", rand::random::<u32>());
        match &leads {
            None => eprintln!("appending to {path}"),
            Some(leads) if !leads(&path) => continue,
            Some(_) => {}
        }
        break path;
    };
    let mut comparisons = Vec::new();
    for in_flight in plan.count.map_or(vec![1, 64], |count| vec![count.get()]) {
        let limit = plan.limit(|| machine::syncing(in_flight)).await?;
        let turn = async |system: &mut System, _| {
            system.turn(&new_path(), in_flight).await.with_context(|| system.name())
        };
        let rates = in_turns(&mut systems, plan.rounds(), turn).await?;
        let work = format!("Appends of {APPEND_BYTES} bytes, {in_flight} in flight");
        let names = systems.iter().map(System::name);
        comparisons.push(Comparison::new(work, Unit::PerSecond, limit, names.zip(rates)));
    }
    Ok(Figures { comparisons, ..Figures::default() })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lost_repeated_or_misplaced_append_is_noticed() {
        let [first, second] = [1, 2].map(|seed| noise(seed, APPEND_BYTES));
        let (file, landings) = ([&first[..], &second].concat(), vec![(0, 1), (256, 2)]);
        assert!(check(&file, &landings).is_ok());
        assert!(check(&first, &landings).is_err());
        assert!(check(&[&file[..], &second].concat(), &landings).is_err());
        assert!(check(&[second, first].concat(), &landings).is_err());
        assert!(check(&file, &vec![(0, 1), (0, 2)]).is_err());
    }
}

//! etcd: three members, through its JSON gateway. Putting one key again and again adds to its history.

use std::process::Command;

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use http::Request;
use serde_json::{Value, json};

use super::{Rival, free_addresses, installed};
use crate::bench::client::Connection;

const KEY: &str = "log";

pub async fn start() -> Result<Option<Rival>> {
    let Some(name) = installed("etcd")? else { return Ok(None) };
    let (mut rival, urls) =
        (Rival::new(name)?, free_addresses::<6>()?.map(|it| format!("http://{it}")));
    let (for_members, for_clients) = urls.split_at(3);
    let members = for_members.iter().enumerate().map(|(name, url)| format!("{name}={url}"));
    let members = Vec::from_iter(members).join(",");
    for (name, (member, client)) in for_members.iter().zip(for_clients).enumerate() {
        let mut command = Command::new("etcd");
        command.args(["--name", &name.to_string(), "--initial-cluster", &members]);
        command.args(["--listen-peer-urls", member, "--initial-advertise-peer-urls", member]);
        rival.start(command.args([
            "--listen-client-urls",
            client,
            "--advertise-client-urls",
            client,
        ]))?;
    }
    // The leader first: a single writer then pays for no forwarding.
    for url in for_clients {
        let status =
            async || call(&mut Connection::open(url).await?, "maintenance/status", json!({})).await;
        rival.once_up(async || put(&mut Connection::open(url).await?, b"").await).await?;
        let status = rival.once_up(status).await?;
        let is_leader = status["leader"] == status["header"]["member_id"];
        rival.urls.insert(if is_leader { 0 } else { rival.urls.len() }, url.clone());
    }
    Ok(Some(rival))
}

async fn call(via: &mut Connection, route: &str, body: Value) -> Result<Value> {
    let answer = via.call(Request::post(format!("/v3/{route}")), body.to_string()).await?;
    Ok(serde_json::from_slice(&answer)?)
}

/// Returns the revision that it got.
pub async fn put(via: &mut Connection, bytes: &[u8]) -> Result<u64> {
    let [key, value] = [KEY.as_bytes(), bytes].map(|it| BASE64_STANDARD.encode(it));
    let answer = call(via, "kv/put", json!({ "key": key, "value": value })).await?;
    Ok(answer["header"]["revision"].as_str().context("etcd names no revision")?.parse()?)
}

pub async fn value_at(via: &mut Connection, revision: u64) -> Result<Vec<u8>> {
    let question = json!({ "key": BASE64_STANDARD.encode(KEY), "revision": revision });
    let answer = call(via, "kv/range", question).await?;
    Ok(BASE64_STANDARD.decode(answer["kvs"][0]["value"].as_str().context("etcd has no value")?)?)
}

//! Garage: three nodes and three copies, of which it waits for two.

use std::{fs, process::Command};

use anyhow::Result;

use super::{Rival, free_addresses, installed, output};
use crate::bench::client::{Bucket, Connection};

const NODES: usize = 3;

fn garage(rival: &Rival, node: usize) -> Command {
    let mut command = Command::new("garage");
    command.arg("-c").arg(rival.folder().join(format!("{node}.toml")));
    // It would log every request.
    command.env("RUST_LOG", "warn");
    command
}

pub async fn start(bucket: &Bucket) -> Result<Option<Rival>> {
    let Some(name) = installed("Garage")? else { return Ok(None) };
    let (mut rival, secret) = (Rival::new(name)?, hex::encode(rand::random::<[u8; 32]>()));
    for (node, [rpc, s3]) in free_addresses::<{ 2 * NODES }>()?.as_chunks().0.iter().enumerate() {
        let own = rival.folder().join(node.to_string());
        let settings = format!(
            "metadata_dir = {:?}\ndata_dir = {:?}\nreplication_factor = 3\n\
             metadata_fsync = true\ndata_fsync = true\n\
             rpc_bind_addr = '{rpc}'\nrpc_public_addr = '{rpc}'\nrpc_secret = '{secret}'\n\
             [s3_api]\ns3_region = 'us-east-1'\napi_bind_addr = '{s3}'\n",
            own.join("meta"),
            own.join("data"),
        );
        fs::write(own.with_extension("toml"), settings)?;
        rival.urls.push(format!("http://{s3}"));
        rival.start(garage(&rival, node).arg("server"))?;
    }
    let tell = async |node, words: &str| {
        let said = rival.once_up(async || output(garage(&rival, node).args(words.split(' '))));
        anyhow::Ok(String::from_utf8(said.await?)?)
    };
    for node in 0..NODES {
        let contact = tell(node, "node id --quiet").await?;
        if node > 0 {
            tell(0, &format!("node connect {}", contact.trim())).await?;
        }
        tell(0, &format!("layout assign -z one -c 1T {:.16}", contact)).await?;
    }
    tell(0, "layout apply --version 1").await?;
    tell(0, &format!("key import --yes {} {}", bucket.key.access, bucket.key.secret)).await?;
    tell(0, &format!("key allow --create-bucket {}", bucket.key.access)).await?;
    rival
        .once_up(async || bucket.create(&mut Connection::open(&rival.urls[0]).await?).await)
        .await?;
    for url in &rival.urls {
        rival.once_up(async || bucket.list(&mut Connection::open(url).await?).await).await?;
    }
    Ok(Some(rival))
}

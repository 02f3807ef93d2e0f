//! MinIO: one process, with two shards of data and two of parity. It pays for no network between them.

use std::process::Command;

use anyhow::Result;

use super::{Rival, free_addresses, installed};
use crate::bench::client::{Bucket, Connection};

pub async fn start(bucket: &Bucket) -> Result<Option<Rival>> {
    let Some(name) = installed("MinIO")? else { return Ok(None) };
    let (mut rival, [address]) = (Rival::new(name)?, free_addresses()?);
    let mut command = Command::new("minio");
    command.args(["server", "--quiet", "--certs-dir", "certs", "--address", &address]);
    command.arg(rival.folder().join("drive{1...4}")).envs([
        ("MINIO_ROOT_USER", &*bucket.key.access),
        ("MINIO_ROOT_PASSWORD", &bucket.key.secret),
        // Lets folders of one disk stand for drives.
        ("MINIO_CI_CD", "on"),
        ("MINIO_BROWSER", "off"),
        ("MINIO_UPDATE", "off"),
        ("MINIO_CALLHOME_ENABLE", "off"),
    ]);
    rival.start(&mut command)?;
    rival.urls.push(format!("http://{address}"));
    rival
        .once_up(async || bucket.create(&mut Connection::open(&rival.urls[0]).await?).await)
        .await?;
    Ok(Some(rival))
}

//! Embeds a peer, stores a log in it and queries the log: `cargo run --example embed`.

use dunlin::{Peer, arrow::util::pretty::print_batches};

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let folder = tempfile::tempdir()?;
    // To add this process to a swarm instead: `.join(["node1.example:7400"]).secret(secret)`.
    let peer = Peer::builder().dir(folder.path()).init().start().await?;

    let written = peer.files().append("/search.log", include_bytes!("search.log")).await?;
    println!("appended {} bytes", written.length);

    let script = r#"SELECT status, COUNT(*) AS hits FROM "/search.log" GROUP BY 1 ORDER BY 1"#;
    print_batches(&peer.run(script).await?.collect().await?)?;

    peer.stop().await;
    Ok(())
}

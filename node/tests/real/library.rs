use dunlin::{ErrorKind, Peer, PutOptions};
use futures::TryStreamExt;
use tokio::io::AsyncReadExt;

use crate::harness::noise;

#[tokio::test(flavor = "multi_thread")]
async fn peers_in_one_process_stream_a_file_and_outlive_their_founder() {
    let folder = tempfile::tempdir().unwrap();
    let node = |name| Peer::builder().dir(folder.path().join(name));
    let founder = node("a").init().set("extent_size", "100KiB").start().await.unwrap();
    let join = |name| node(name).join(founder.address()).secret(founder.secret()).start();
    // Only of five nodes is a third copy promised, however slow one is.
    let (b, _c, _d, _e) = tokio::try_join!(join("b"), join("c"), join("d"), join("e")).unwrap();
    let client = Peer::builder().join(b.address()).secret(b.secret()).start().await.unwrap();
    client.status().await.unwrap();

    let (files, bytes) = (client.files(), noise("streamed", 1_000_000));
    let mut writer = files.start_put("/a", PutOptions::default().if_absent()).await.unwrap();
    for chunk in bytes.chunks(7001) {
        writer.write(chunk).await.unwrap();
    }
    assert_eq!(files.stat("/a").await.unwrap(), None);
    assert_eq!(writer.finish().await.unwrap().copies, 3);

    founder.stop().await;
    let (reader, mut read) = (b.files().open("/a").await.unwrap(), Vec::new());
    files.put("/a", "newer").await.unwrap();
    reader.into_async_read().read_to_end(&mut read).await.unwrap();
    assert!(read == bytes);

    let again = node("a").start().await.unwrap().files();
    assert_eq!(again.walk("/").try_collect::<Vec<_>>().await.unwrap()[0].size, 5);
    assert_eq!(again.read("/b").await.unwrap_err().kind(), ErrorKind::NotFound);
}

#[tokio::test]
async fn a_dropped_peer_lets_go_of_its_folder() {
    let folder = tempfile::tempdir().unwrap();
    let node = Peer::builder().dir(folder.path()).listen("127.0.0.4:0");
    assert_eq!(node.clone().start().await.unwrap_err().kind(), ErrorKind::Invalid);
    node.clone().init().start().await.unwrap().files().put("/a", "kept").await.unwrap();
    assert_eq!(node.start().await.unwrap().files().read("/a").await.unwrap(), "kept");
}

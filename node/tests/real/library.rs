use std::time::Duration;

use dunlin::{
    ErrorKind, Peer, PushOptions, PutOptions, Script, Transaction,
    arrow::util::display::array_value_to_string,
};
use futures::TryStreamExt;
use serde_json::json;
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

async fn founder() -> (Peer, tempfile::TempDir) {
    let folder = tempfile::tempdir().unwrap();
    (Peer::builder().dir(folder.path()).init().start().await.unwrap(), folder)
}

async fn shown(peer: &Peer, script: impl Into<Script>) -> String {
    let batches = peer.run(script).await.unwrap().collect().await.unwrap();
    array_value_to_string(batches[0].column(0), 0).unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_push_after_a_cancelled_one_is_not_taken_for_its_retry() {
    let (peer, _folder) = founder().await;
    peer.run("CREATE STREAM s (n BIGINT) TIME n").await.unwrap();
    let mut pusher = peer.stream("s").pusher(PushOptions::default()).await.unwrap();
    let sum = "SELECT coalesce(SUM(n), 0) FROM s";
    for (cancelled, next, total) in
        [(&[1][..], &[10][..], "11"), (&[100], &[100, 1000], "1111"), (&[2, 3], &[4], "1120")]
    {
        let [cancelled, next] =
            [cancelled, next].map(|it| pusher.batch(it.iter().map(|n| json!({ "n": n }))).unwrap());
        // It is dropped once its events have landed, before it has heard so.
        let (before, mut push) = (shown(&peer, sum).await, Box::pin(pusher.push(&cancelled)));
        while shown(&peer, sum).await == before && futures::poll!(&mut push).is_pending() {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        drop(push);
        pusher.push(&next).await.unwrap();
        assert_eq!(shown(&peer, sum).await, total);
    }
}

#[tokio::test]
async fn a_folder_cannot_be_told_to_join_another_swarm() {
    let ((peer, _folder), own) = (founder().await, tempfile::tempdir().unwrap());
    let node = Peer::builder().dir(own.path()).secret(peer.secret()).listen("127.0.0.5:0");
    node.clone().init().start().await.unwrap().stop().await;
    let refusal = node.join(peer.address()).start().await.unwrap_err().to_string();
    assert!(refusal.contains("belongs to another swarm"), "{refusal}");
    let listed = Peer::builder().join(["a:1,b:2"]).secret(peer.secret()).start().await;
    assert_eq!(listed.unwrap_err().kind(), ErrorKind::Invalid);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_idle_client_finds_a_new_node_and_its_code() {
    let ((peer, _folder), own) = (founder().await, tempfile::tempdir().unwrap());
    let client = Peer::builder().join(peer.address()).secret(peer.secret());
    let (asker, drainer) =
        tokio::try_join!(client.clone().start(), client.clone().start()).unwrap();
    let node = client.dir(own.path()).function("same", |values| Ok(values[0].clone()));
    let node = node.start().await.unwrap();
    let script = "CREATE FUNCTION same(timestamp) RETURNS double USING RUST;
        SELECT same(TIMESTAMP '1970-01-01 00:00:02.5')";
    assert_eq!(shown(&asker, script).await, "2.5");
    drainer.drain_node(&node.id().unwrap()).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_parameter_keeps_its_type() {
    let (peer, _folder) = founder().await;
    assert_eq!(
        shown(&peer, Script::new("SELECT @a < @b").param("a", 9).param("b", 10)).await,
        "true"
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_transaction_may_borrow_in_a_task_and_fail_with_its_own_error() {
    async fn withdraw(peer: &Peer, name: &str, amount: i64) -> anyhow::Result<()> {
        let work = |mut rows: Transaction| async move {
            let old: Option<serde_json::Value> = rows.get(name).await?;
            let left = old.and_then(|it| it["balance"].as_i64()).unwrap_or(0) - amount;
            rows.put(&json!({ "name": name, "balance": left }))?;
            anyhow::ensure!(left >= 0, "insufficient funds");
            Ok(())
        };
        peer.dataframe("accounts").transact(work).await
    }
    let (peer, _folder) = founder().await;
    let script = "CREATE MUTABLE DATAFRAME accounts (name VARCHAR PRIMARY KEY, balance BIGINT, note VARCHAR);
        INSERT INTO accounts VALUES ('a', 10, @note)";
    peer.run(Script::new(script).param("note", None::<&str>)).await.unwrap();
    let spawn = |peer: Peer| tokio::spawn(async move { withdraw(&peer, "a", 7).await });
    spawn(peer.clone()).await.unwrap().unwrap();
    assert_eq!(spawn(peer.clone()).await.unwrap().unwrap_err().to_string(), "insufficient funds");
    let job = peer.run("FROM accounts").await.unwrap();
    let rows: Vec<(String, i64, Option<String>)> = job.rows().await.unwrap();
    assert_eq!(rows, [("a".into(), 3, None)]);

    let kept =
        peer.dataframe("accounts").transact(|rows| async { Ok::<_, dunlin::Error>(rows) }).await;
    assert_eq!(kept.unwrap_err().kind(), ErrorKind::Invalid);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_handles_of_a_stopped_peer_say_so() {
    let (peer, _folder) = founder().await;
    peer.run("CREATE STREAM s (n BIGINT) TIME n").await.unwrap();
    peer.files().put("/a", "one").await.unwrap();
    let reader = peer.files().open("/a").await.unwrap();
    let mut watch = peer.stream("s").watch(Default::default()).await.unwrap();
    let (next, event, ended, ()) =
        tokio::join!(reader.next_version(), watch.next(), peer.ended(), peer.clone().stop());
    let errors = [
        next.unwrap_err(),
        event.unwrap_err(),
        ended,
        reader.bytes(..).try_next().await.unwrap_err(),
        peer.files().append("/a", "two").await.unwrap_err(),
        peer.files().list("/").try_next().await.unwrap_err(),
        peer.run("SELECT 1").await.unwrap_err(),
        peer.dataframe("d").delete(1).await.unwrap_err(),
        peer.stream("s").push([json!({ "n": 1 })]).await.unwrap_err(),
        peer.status().await.unwrap_err(),
    ];
    assert_eq!(errors.map(|it| it.kind()), [ErrorKind::Stopped; 10]);
}

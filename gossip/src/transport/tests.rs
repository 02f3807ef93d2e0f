use std::{future::poll_fn, time::Duration};

use bytes::Bytes;
use futures::{AsyncWriteExt, future::join_all, io::Cursor};
use proptest::{collection::vec, prelude::*};
use serde::{Deserialize, Serialize};

use super::{wire::Lengths, *};
use crate::{Call, Contact, NodeId, Refusal, Rpc, codec};

const SECRET: &str = "the secret of the test swarm";
const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Serialize, Deserialize)]
struct Echo(u32);

impl Call for Echo {
    const METHOD: &'static str = "echo";
    type Reply = u32;
}

#[derive(Serialize, Deserialize)]
struct Hang;

impl Call for Hang {
    const METHOD: &'static str = "hang";
    type Reply = ();

    fn lane(&self) -> Lane {
        Lane::Delegated
    }
}

fn peer(secret: &str) -> (Rpc, Arc<Transport>) {
    let env = Env::system();
    let transport = Arc::new(Transport::new(env.clone(), secret.parse().unwrap()).unwrap());
    (Rpc::new(env.clone(), Router::new(env), transport.clone()), transport)
}

async fn server_at(address: &str) -> (Rpc, Contact) {
    let (rpc, transport) = peer(SECRET);
    rpc.router.identify(NodeId(1));
    rpc.router.on_transfer(&(), async |(), Echo(number), bulk| (number, bulk));
    rpc.router.on(&(), async |(), Hang| std::future::pending().await);
    let bound = transport.listen(&address.parse().unwrap(), rpc.router.clone()).await.unwrap();
    (rpc, Contact { id: NodeId(1), address: bound.into() })
}

async fn server() -> Contact {
    server_at("127.0.0.1:0").await.1
}

#[tokio::test]
async fn more_callers_than_streams_each_get_their_own_reply() {
    let (server, (client, _)) = (server().await, peer(SECRET));
    let calls = (0..3000).map(async |n| client.call(&server, &Echo(n), PATIENCE).await.unwrap());
    assert_eq!(join_all(calls).await, (0..3000).collect::<Vec<_>>());
}

#[tokio::test]
async fn bulk_bytes_cross_whole() {
    let (server, (client, _)) = (server().await, peer(SECRET));
    let bulk: Bytes = (0..3_000_000_u32).map(|n| (n % 251) as u8).collect();
    assert_eq!(client.transfer(&server, &Echo(7), bulk.clone(), PATIENCE).await, Ok((7, bulk)));
}

#[tokio::test]
async fn a_wrong_secret_is_named_and_the_node_lives_on() {
    let server = server().await;
    let (stranger, _) = peer("not the secret of this swarm");
    assert_eq!(stranger.call(&server, &Echo(1), PATIENCE).await, Err(CallError::WrongSecret));
    assert_eq!(peer(SECRET).0.call(&server, &Echo(1), PATIENCE).await, Ok(1));
}

#[tokio::test]
async fn a_call_meant_for_another_node_is_refused() {
    let former = Contact { id: NodeId(2), ..server().await };
    let reply = peer(SECRET).0.call(&former, &Echo(1), PATIENCE).await;
    assert_eq!(reply, Err(Refusal::WrongNode.into()));
}

#[tokio::test]
async fn calls_that_hang_end_at_their_deadline_and_block_no_other_lane() {
    let (server, (client, _)) = (server().await, peer(SECRET));
    assert_eq!(client.call(&server, &Echo(1), PATIENCE).await, Ok(1));
    let late = client.call(&server, &Hang, Duration::from_millis(200)).await;
    assert_eq!(late, Err(CallError::timed_out()));
    tokio::select! {
        biased;
        _ = join_all((0..600).map(|_| client.call(&server, &Hang, PATIENCE))) => panic!("they hang"),
        reply = client.call(&server, &Echo(2), PATIENCE) => assert_eq!(reply, Ok(2)),
    }
}

#[tokio::test]
async fn a_stopped_node_is_unreachable_and_a_restarted_one_is_dialled_again() {
    let ((first, server), (client, _)) = (server_at("127.0.0.2:0").await, peer(SECRET));
    assert_eq!(client.call(&server, &Echo(1), PATIENCE).await, Ok(1));
    first.env.cancel_tasks();
    first.env.tasks_ended().await;
    // The first call may still find the old connection, and then cannot know what became of it.
    client.call(&server, &Echo(2), PATIENCE).await.unwrap_err();
    assert!(!client.call(&server, &Echo(2), PATIENCE).await.unwrap_err().may_have_run());
    assert!(client.peers.doubts(server.id));

    server_at(server.address.as_str()).await;
    assert_eq!(client.call(&server, &Echo(3), PATIENCE).await, Ok(3));
    assert!(!client.peers.doubts(server.id));
}

/// Writes `bytes` on a stream of an admitted connection, and returns the refusal that comes back.
async fn refusal_of(server: &Contact, bytes: &[u8]) -> String {
    let handshake = Handshake::new(SECRET.parse().unwrap()).unwrap();
    let mut muxer = handshake.dial(&server.address).await.unwrap();
    let mut stream = poll_fn(|context| muxer.poll_open(context)).await.unwrap();
    tokio::spawn(poll_fn(move |context| muxer.poll_accept(context)));
    stream.write_all(bytes).await.unwrap();
    let lengths = Lengths::read(&mut stream).await.unwrap().unwrap();
    let reply = lengths.read_packet(&mut stream).await.unwrap();
    codec::decode::<Result<(), Refusal>>(&reply.frame).unwrap().unwrap_err().to_string()
}

#[tokio::test]
async fn oversized_and_garbled_frames_are_named_and_the_node_lives_on() {
    let server = server().await;
    assert!(refusal_of(&server, &[0xff; 8]).await.contains("the limit is 4194304"));
    assert!(refusal_of(&server, &[3, 0, 0, 0, 0, 0, 0, 0, 1, 9, 9]).await.contains("garbled"));
    assert!(refusal_of(&server, &[1, 0, 0, 0, 0, 0, 0, 0, 9]).await.contains("format version 9"));

    let mut plain = tokio::net::TcpStream::connect(server.address.as_str()).await.unwrap();
    tokio::io::AsyncWriteExt::write_all(&mut plain, b"GET / HTTP/1.1\r\n\r\n").await.unwrap();
    tokio::io::copy(&mut plain, &mut tokio::io::sink()).await.ok();

    let (client, _) = peer(SECRET);
    let huge = client.transfer(&server, &Echo(1), vec![0; MAX_BULK_BYTES + 1].into(), PATIENCE);
    assert!(matches!(huge.await, Err(CallError::Refused(Refusal::Unreadable(_)))));
    assert_eq!(client.call(&server, &Echo(1), PATIENCE).await, Ok(1));
}

#[tokio::test]
async fn a_port_in_use_is_not_shared() {
    let (server, (rpc, transport)) = (server().await, peer(SECRET));
    let error = transport.listen(&server.address, rpc.router).await.unwrap_err();
    assert_eq!(error.kind(), io::ErrorKind::AddrInUse);
}

async fn read(bytes: &[u8]) -> Option<Packet> {
    let mut stream = Cursor::new(bytes);
    Lengths::read(&mut stream).await.ok()?.ok()?.read_packet(&mut stream).await.ok()
}

proptest! {
    #[test]
    fn a_packet_reads_back_whole_or_not_at_all(
        frame in vec(any::<u8>(), 0..40),
        bulk in vec(any::<u8>(), 0..40),
        cut in any::<prop::sample::Index>(),
    ) {
        let packet = Packet { frame: frame.into(), bulk: bulk.into() };
        let mut bytes = Vec::new();
        wire::write(&mut bytes, &packet).now_or_never().unwrap().unwrap();
        prop_assert_eq!(read(&bytes).now_or_never(), Some(Some(packet)));
        prop_assert_eq!(read(&bytes[..cut.index(bytes.len())]).now_or_never(), Some(None));
    }

    #[test]
    fn arbitrary_bytes_never_read_as_more_than_they_hold(
        bytes in vec(prop_oneof![3 => Just(0), 1 => any::<u8>()], 0..300),
    ) {
        if let Some(packet) = read(&bytes).now_or_never().unwrap() {
            prop_assert!(8 + packet.frame.len() + packet.bulk.len() <= bytes.len());
        }
    }
}

#[tokio::test]
async fn calls_that_never_end_are_bounded_and_fill_no_other_lane() {
    let (node, me) = server_at("127.0.0.1:0").await;
    let given_up = (0..20_000).map(|_| node.call(&me, &Hang, Duration::from_millis(1)));
    join_all(given_up).await;
    let (client, _) = peer(SECRET);
    let refused = client.call(&me, &Hang, Duration::from_secs(5)).await.unwrap_err();
    assert!(!refused.may_have_run(), "{refused}");
    assert_eq!(client.call(&me, &Echo(1), PATIENCE).await, Ok(1));
}

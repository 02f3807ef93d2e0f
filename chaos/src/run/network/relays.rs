//! A relay on loopback in front of each node, which needs no privileges.
//!
//! A node advertises its relay. Everyone dials the same one, so it learns who is calling from
//! `/proc`. A cut holds bytes back, as TCP does, and they arrive when it heals.

use std::{collections::BTreeMap, fs, io, net::Ipv4Addr, sync::Arc, time::Duration};

use futures::future::try_join;
use parking_lot::Mutex;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{
        TcpListener, TcpStream,
        tcp::{OwnedReadHalf, OwnedWriteHalf},
    },
    sync::{mpsc, watch},
    task::JoinSet,
    time::{Instant, sleep, sleep_until},
};

use super::{Attachment, Conditions, End};
use crate::dice::Dice;

/// A node listens here, on its relay's port, which nothing else is then likely to take.
const BEHIND: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 2);
const CHUNK_BYTES: usize = 64 << 10;
const CHUNKS_IN_FLIGHT: usize = 32;
/// What a lost packet costs: TCP's least timeout.
const RETRANSMISSION: Duration = Duration::from_millis(200);
/// Of the losses, the share that break their connection.
const RESETS: f64 = 0.05;

pub struct Relays {
    ports: Vec<u16>,
    shared: Arc<Shared>,
    _listeners: JoinSet<()>,
}

struct Shared {
    conditions: watch::Sender<Conditions>,
    pids: Mutex<BTreeMap<usize, u32>>,
    dice: Dice,
}

impl Relays {
    pub async fn new(nodes: usize, seed: u64) -> io::Result<Self> {
        let (conditions, pids, dice) =
            (Default::default(), Mutex::default(), Dice::of(seed, "relays"));
        let shared = Arc::new(Shared { conditions, pids, dice });
        let (mut ports, mut listeners) = (Vec::new(), JoinSet::new());
        for node in 0..nodes {
            let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
            ports.push(listener.local_addr()?.port());
            listeners.spawn(shared.clone().listen(listener, node));
        }
        Ok(Self { ports, shared, _listeners: listeners })
    }

    pub fn attachment(&self, node: usize) -> Attachment {
        let at = |host| format!("{host}:{}", self.ports[node]);
        Attachment { listen: at(BEHIND), advertise: at(Ipv4Addr::LOCALHOST), wrapper: Vec::new() }
    }

    pub fn note_process(&self, node: usize, pid: u32) {
        self.shared.pids.lock().insert(node, pid);
    }

    pub fn set(&self, conditions: Conditions) {
        self.shared.conditions.send_replace(conditions);
    }
}

impl Shared {
    async fn listen(self: Arc<Self>, listener: TcpListener, node: usize) {
        let mut connections = JoinSet::new();
        loop {
            match listener.accept().await {
                Ok((socket, _)) => _ = connections.spawn(self.clone().relay(socket, node)),
                Err(_) => sleep(RETRANSMISSION).await,
            }
            while connections.try_join_next().is_some() {}
        }
    }

    async fn relay(self: Arc<Self>, near: TcpStream, node: usize) -> io::Result<()> {
        let (ports, shared) = ([near.peer_addr()?.port(), near.local_addr()?.port()], self.clone());
        let far = TcpStream::connect((BEHIND, ports[1])).await?;
        let caller = tokio::task::spawn_blocking(move || shared.owner_of(ports)).await??;
        near.set_nodelay(true).and(far.set_nodelay(true))?;
        let (near, far, node) = (near.into_split(), far.into_split(), End::Node(node));
        tokio::select! {
            ended = self.carry(near.0, far.1, (caller, node)) => ended,
            ended = self.carry(far.0, near.1, (node, caller)) => ended,
        }
    }

    /// Who has the socket from the first port to the second.
    fn owner_of(&self, ports: [u16; 2]) -> io::Result<End> {
        let (sockets, ends) =
            (fs::read_to_string("/proc/net/tcp")?, ports.map(|port| format!(":{port:04X}")));
        let inode =
            sockets.lines().find_map(|line| match Vec::from_iter(line.split_whitespace())[..] {
                [_, from, to, _, _, _, _, _, _, inode, ..] if inode != "0" => {
                    (from.ends_with(&ends[0]) && to.ends_with(&ends[1])).then_some(inode)
                }
                _ => None,
            });
        let socket = format!("socket:[{}]", inode.unwrap_or_default());
        let has_it = |pid: u32| {
            let mut files = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
            files.any(|file| fs::read_link(file.path()).is_ok_and(|link| link == *socket))
        };
        let nodes = self.pids.lock().clone().into_iter().map(|(node, pid)| (End::Node(node), pid));
        let mut candidates = nodes.chain([(End::Clients, std::process::id())]);
        candidates
            .find(|(_, pid)| has_it(*pid))
            .map(|(end, _)| end)
            .ok_or(io::ErrorKind::NotFound.into())
    }

    /// One direction of a connection. Its end, too, does not get through a cut.
    async fn carry(
        &self,
        mut from: OwnedReadHalf,
        mut to: OwnedWriteHalf,
        link: (End, End),
    ) -> io::Result<()> {
        let (sender, mut in_flight) = mpsc::channel(CHUNKS_IN_FLIGHT);
        let reading = async move {
            let mut chunk = vec![0; CHUNK_BYTES];
            while let Ok(length @ 1..) = from.read(&mut chunk).await {
                sender.send((self.arrival(link)?, chunk[..length].to_vec())).await.ok();
            }
            Ok(())
        };
        let writing = async {
            let mut conditions = self.conditions.subscribe();
            loop {
                let next = in_flight.recv().await;
                conditions.wait_for(|now| !now.cuts.contains(&link)).await.ok();
                let Some((arrival, chunk)) = next else { return io::Result::Ok(()) };
                if let Some(arrival) = arrival {
                    sleep_until(arrival).await;
                }
                to.write_all(&chunk).await?;
            }
        };
        try_join(reading, writing).await.map(drop)
    }

    /// `None` for at once.
    fn arrival(&self, link: (End, End)) -> io::Result<Option<Instant>> {
        let (dice, Conditions { slow, delay, loss_percent, .. }) =
            (&self.dice, &*self.conditions.borrow());
        if !slow.contains(&link.0) && !slow.contains(&link.1) {
            return Ok(None);
        }
        let is_lost = dice.within(0..100) < *loss_percent;
        if is_lost && dice.chance(RESETS) {
            return Err(io::ErrorKind::ConnectionReset.into());
        }
        let delay = *delay * dice.within(50..101) as u32 / 100 + RETRANSMISSION * is_lost.into();
        Ok(Some(Instant::now() + delay))
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::timeout;

    use super::*;

    #[tokio::test]
    async fn a_cut_holds_back_one_direction_of_one_caller_until_it_heals() -> anyhow::Result<()> {
        let relays = Relays::new(2, 0).await?;
        let Attachment { listen, advertise, .. } = relays.attachment(0);
        let node = TcpListener::bind(listen).await?;
        relays.note_process(1, std::process::id());
        let mut caller = TcpStream::connect(advertise).await?;
        let (mut answerer, _) = node.accept().await?;
        let cut =
            |from| Conditions { cuts: [(from, End::Node(0))].into(), ..Conditions::default() };

        relays.set(cut(End::Node(1)));
        try_join(caller.write_u8(1), answerer.write_u8(2)).await?;
        assert_eq!(caller.read_u8().await?, 2);
        assert!(timeout(RETRANSMISSION, answerer.read_u8()).await.is_err());
        relays.set(cut(End::Clients));
        assert_eq!(answerer.read_u8().await?, 1);
        Ok(())
    }
}

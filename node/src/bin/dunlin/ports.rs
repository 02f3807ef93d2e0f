//! Picks loopback ports for local swarms.
//!
//! A port that is free now may be that of a node that is down, or about to start. So a ledger has
//! a link from each port to its swarm's folder, and the port is kept while that folder exists.

use std::{
    fs,
    io::ErrorKind,
    net::{Ipv4Addr, SocketAddr, TcpListener},
    ops::Range,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use dunlin_gossip::Env;

/// Below the ports that the system gives to outgoing connections, so that one of those cannot
/// take a node's port while the node is down.
const PORTS: Range<u16> = 10_000..32_000;
const TRIES: usize = 1000;

/// One that cannot be written keeps no port, which is no reason to refuse a swarm.
pub struct Ledger(Option<PathBuf>);

impl Ledger {
    pub fn of_this_user() -> Self {
        dirs::cache_dir().map_or(Self(None), |cache| Self::open(cache.join("dunlin/ports")))
    }

    fn open(folder: PathBuf) -> Self {
        fs::create_dir_all(&folder).ok();
        let links = fs::read_dir(&folder).into_iter().flatten().flatten().map(|it| it.path());
        for abandoned in links.filter(|link| !link.exists()) {
            fs::remove_file(abandoned).ok();
        }
        Self(Some(folder))
    }

    /// Each address that is drawn is free, and from then on belongs to the swarm in `folder`.
    pub fn claim_for(&self, folder: &Path) -> impl Iterator<Item = SocketAddr> {
        let env = Env::system();
        (0..TRIES)
            .map(move |_| PORTS.start + env.random::<u16>() % PORTS.len() as u16)
            // Before the probe, which would keep the port's own node out for a moment.
            .filter(|port| self.claim(*port, folder))
            .filter_map(|port| TcpListener::bind((Ipv4Addr::LOCALHOST, port)).ok())
            .filter_map(|probe| probe.local_addr().ok())
    }

    fn claim(&self, port: u16, swarm: &Path) -> bool {
        let Some(folder) = &self.0 else { return true };
        let linked = symlink(swarm, folder.join(port.to_string()));
        !linked.is_err_and(|error| error.kind() == ErrorKind::AlreadyExists)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[tokio::test]
    async fn a_swarm_keeps_its_ports_from_others_until_its_folder_goes() {
        let [ledger, first, second] = [(); 3].map(|()| tempfile::tempdir().unwrap());
        let open = || Ledger::open(ledger.path().into());
        // By chance alone, two swarms would share about eleven of these.
        let claim = |swarm: &Path| BTreeSet::from_iter(open().claim_for(swarm).take(500));
        let [firsts, seconds] = [first.path(), second.path()].map(claim);
        assert_eq!(firsts.union(&seconds).count(), 1000);

        drop(first);
        let ledger = open();
        assert!(firsts.iter().all(|it| ledger.claim(it.port(), second.path())));
        assert!(!seconds.iter().any(|it| ledger.claim(it.port(), second.path())));
    }

    #[tokio::test]
    async fn a_ledger_that_cannot_be_written_still_gives_ports() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let ledger = Ledger::open(file.path().join("ports"));
        assert_eq!(ledger.claim_for(file.path()).take(4).count(), 4);
    }
}

//! What a node keeps in its folder beside its data: a lock, its format, the swarm secret and its addresses.

use std::{
    fs::{self, DirBuilder, File, TryLockError},
    io::{self, Write},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    time::Duration,
};

use dunlin_gossip::{Address, Format, Formats, Secret};
use serde::{Deserialize, Serialize};

/// A process that was killed a moment ago may not have let go yet.
const LOCK_ATTEMPTS: u32 = 50;
const LOCK_RETRY: Duration = Duration::from_millis(20);

/// `node.json`, written once the node is a member. Operators and `dunlin swarm` read it too.
#[derive(Serialize, Deserialize)]
pub struct Card {
    pub id: String,
    pub listen: Address,
    pub removed: bool,
}

/// A folder that this process alone may use.
pub struct NodeFolder {
    pub path: PathBuf,
    _lock: File,
}

impl NodeFolder {
    pub fn has_data(path: &Path) -> bool {
        path.join("log").exists()
    }

    /// Creates the folder if it is absent. Its `lock` file then holds this process's id.
    pub async fn hold(path: &Path) -> io::Result<Self> {
        DirBuilder::new().recursive(true).mode(0o700).create(path)?;
        let path = path.canonicalize()?;
        // G1: a new folder's own name must outlive a power cut too.
        for parent in path.ancestors().skip(1) {
            File::open(parent).and_then(|parent| parent.sync_all()).ok();
        }
        let mut lock = File::options().create(true).append(true).open(path.join("lock"))?;
        for _ in 0..LOCK_ATTEMPTS {
            match lock.try_lock() {
                Ok(()) => {
                    lock.set_len(0)?;
                    // On a full disk the node must still start, so that files can be removed.
                    writeln!(lock, "{}", std::process::id()).ok();
                    let folder = Self { path, _lock: lock };
                    return folder.check_format().map(|()| folder);
                }
                Err(TryLockError::WouldBlock) => tokio::time::sleep(LOCK_RETRY).await,
                Err(TryLockError::Error(error)) => return Err(error),
            }
        }
        let holder = fs::read_to_string(path.join("lock"))?;
        Err(io::Error::other(format!("another node holds this folder (process {})", holder.trim())))
    }

    /// Before anything else is read: the layers below would take a newer layout for damage, and mend it.
    fn check_format(&self) -> io::Result<()> {
        let own = Formats::OWN;
        let Some(text) = self.read("format")? else {
            return self.write("format", &format!("{}\n", own.oldest));
        };
        let cause = match text.parse::<Format>() {
            Ok(format) if format <= own.newest => return Ok(()),
            Ok(format) => format!(
                "a newer release has written it, in format {format}, and this build reads {own}\n  \
                 nothing was changed; start that release again, or a later one"
            ),
            Err(_) => "its file `format` holds no number; copy that file from another node".into(),
        };
        Err(io::Error::other(cause))
    }

    pub fn secret(&self) -> io::Result<Option<Secret>> {
        self.read("secret")?.map(|text| text.parse().map_err(io::Error::other)).transpose()
    }

    pub fn keep_secret(&self, secret: &Secret) -> io::Result<()> {
        self.write("secret", &format!("{}\n", secret.reveal()))
    }

    pub fn card(&self) -> io::Result<Option<Card>> {
        let read = || -> io::Result<Option<Card>> {
            let Some(text) = self.read("node.json")? else { return Ok(None) };
            Ok(Some(serde_json::from_str(&text)?))
        };
        read().map_err(|error| {
            io::Error::other(format!(
                "its file `node.json` cannot be read: {error}\n  \
                 delete it, and give the node its addresses again"
            ))
        })
    }

    pub fn keep_card(&self, card: &Card) -> io::Result<()> {
        self.write("node.json", &format!("{}\n", serde_json::to_string(card)?))
    }

    pub fn note_ending(&self, cause: &dunlin_placement::Error) {
        if let (dunlin_placement::Error::Removed(_), Ok(Some(card))) = (cause, self.card()) {
            self.keep_card(&Card { removed: true, ..card }).ok();
        }
    }

    /// The size of the file system that the folder is on.
    pub fn capacity_bytes(&self) -> io::Result<u64> {
        let system = rustix::fs::statvfs(&self.path)?;
        Ok(system.f_blocks.saturating_mul(system.f_frsize))
    }

    /// An empty folder for what a running node may throw away.
    #[cfg(feature = "query")]
    pub fn scratch(&self) -> io::Result<PathBuf> {
        let path = self.path.join("spill");
        fs::remove_dir_all(&path).ok();
        fs::create_dir_all(&path).map(|()| path)
    }

    fn read(&self, name: &str) -> io::Result<Option<String>> {
        match fs::read_to_string(self.path.join(name)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            text => text.map(Some),
        }
    }

    /// Replaces a file whole, durably, and readable only by its owner.
    fn write(&self, name: &str, text: &str) -> io::Result<()> {
        if self.read(name).is_ok_and(|old| old.as_deref() == Some(text)) {
            return Ok(());
        }
        let mut file = tempfile::NamedTempFile::new_in(&self.path)?;
        file.write_all(text.as_bytes())?;
        file.as_file().sync_all()?;
        file.persist(self.path.join(name))?;
        File::open(&self.path)?.sync_all()
    }
}

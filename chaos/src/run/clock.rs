//! A wall clock that can be set, for one process, through libfaketime.

use std::{
    env, fs, io,
    path::{Path, PathBuf},
};

pub struct WrongClock {
    library: PathBuf,
    /// The process reads its offset from here, once a second.
    file: PathBuf,
}

impl WrongClock {
    pub fn library() -> Option<PathBuf> {
        let debian = format!("/usr/lib/{}-linux-gnu", env::consts::ARCH);
        let folders = [&debian, "/usr/lib64", "/usr/lib", "/usr/local/lib"];
        folders
            .map(|lib| Path::new(lib).join("faketime/libfaketimeMT.so.1"))
            .into_iter()
            .find(|it| it.exists())
    }

    pub fn new(folder: &Path) -> io::Result<Self> {
        let library = Self::library().ok_or(io::ErrorKind::NotFound)?;
        let clock = Self { library, file: folder.join("clock") };
        clock.set_off_by(0).map(|()| clock)
    }

    /// The words before the process's command.
    pub fn wrapper(&self) -> [String; 6] {
        [
            "env".into(),
            format!("LD_PRELOAD={}", self.library.display()),
            format!("FAKETIME_TIMESTAMP_FILE={}", self.file.display()),
            "FAKETIME_CACHE_DURATION=1".into(),
            "FAKETIME_DONT_FAKE_MONOTONIC=1".into(),
            "FAKETIME_DISABLE_SHM=1".into(),
        ]
    }

    pub fn set_off_by(&self, hours: i64) -> io::Result<()> {
        let draft = self.file.with_extension("new");
        fs::write(&draft, format!("{hours:+}h\n"))?;
        fs::rename(draft, &self.file)
    }
}

//! A log file as one stream of bytes, across its rotations.
//!
//! A renamed file is known by its inode, and read to its end. A truncation shows in the bytes
//! before the cursor, which are checked at every read; the rest is then taken from the copy that
//! the rotation made, if there is one. Files that came and went unseen are found beside the log.

use std::{
    collections::VecDeque,
    fs::{self, File, Metadata},
    io,
    os::unix::fs::{FileExt, MetadataExt},
    path::{Path, PathBuf},
    time::{Duration, Instant, SystemTime},
};

use serde::{Deserialize, Serialize};

use crate::print;

/// How much of a file's front, and of the bytes before the cursor, is checked.
const FINGERPRINT_BYTES: u64 = 4096;
/// How long a renamed file is still read once its successor has bytes: not every writer has
/// opened the new one yet.
const LINGER: Duration = Duration::from_millis(500);
const MAX_SUCCESSORS: usize = 256;
const FINISHED_KEPT: usize = 16;

/// An inode, and its birth where that is known, since numbers are used again.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
struct Inode(u64, Option<SystemTime>);

impl Inode {
    fn of(metadata: &Metadata) -> Self {
        Self(metadata.ino(), metadata.created().ok())
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Cursor {
    inode: Inode,
    offset: u64,
    fingerprint: [u8; 32],
    /// When the file was last seen to change. Whatever was rotated before is older.
    modified: SystemTime,
    finished: VecDeque<Inode>,
}

struct Open {
    file: File,
    inode: Inode,
}

impl Open {
    fn at(path: &Path) -> io::Result<Self> {
        let file = File::open(path)?;
        Ok(Self { inode: Inode::of(&file.metadata()?), file })
    }

    /// `None` if the file is shorter than `offset`.
    fn fingerprint(&self, offset: u64) -> io::Result<Option<[u8; 32]>> {
        let (mut bytes, mut hasher) =
            (vec![0; offset.min(FINGERPRINT_BYTES) as usize], blake3::Hasher::new());
        for start in [0, offset.saturating_sub(FINGERPRINT_BYTES)] {
            match self.file.read_exact_at(&mut bytes, start) {
                Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Ok(None),
                read => read.map(|()| hasher.update(&bytes))?,
            };
        }
        Ok(Some(hasher.finalize().into()))
    }

    fn continues(&self, cursor: &Cursor) -> bool {
        self.fingerprint(cursor.offset).is_ok_and(|print| print == Some(cursor.fingerprint))
    }
}

pub struct Source {
    path: PathBuf,
    cursor: Option<Cursor>,
    /// The file that the cursor is in, unless that is gone.
    current: Option<Open>,
    successors: VecDeque<Open>,
    /// Until when the current file is read although it has a successor.
    linger: Option<Instant>,
}

impl Source {
    pub fn resume(path: &Path, cursor: Option<Cursor>) -> Self {
        if !path.exists() {
            print::note(format!("waiting for {} to appear", path.display()));
        }
        let mut source = Self {
            path: path.into(),
            cursor,
            current: None,
            successors: VecDeque::new(),
            linger: None,
        };
        let files = source.rotated().into_iter().map(|(_, file)| file).chain(Open::at(path));
        let is_it =
            |file: &Open| source.cursor.as_ref().is_some_and(|cursor| cursor.inode == file.inode);
        source.current = files.into_iter().find(is_it);
        if source.current.is_none() {
            source.go_on_in_a_copy();
        }
        source
    }

    pub fn cursor(&self) -> Option<Cursor> {
        self.cursor.clone()
    }

    /// Files such as `app.log.1` and `app.log-20260131`, oldest first.
    fn rotated(&self) -> Vec<(SystemTime, Open)> {
        let name = self.path.file_name().unwrap_or_default().as_encoded_bytes();
        let rotated = |entry: io::Result<fs::DirEntry>| {
            let entry = entry.ok()?;
            let suffix = entry.file_name().as_encoded_bytes().strip_prefix(name)?.to_owned();
            let is_rotated = matches!(suffix.first(), Some(b'.' | b'-' | b'_'))
                && suffix.iter().all(|byte| byte.is_ascii_digit() || b".-_T".contains(byte));
            let metadata =
                entry.metadata().ok().filter(|metadata| is_rotated && metadata.is_file())?;
            Some((metadata.modified().ok()?, Open::at(&entry.path()).ok()?))
        };
        let entries = self.path.parent().and_then(|folder| fs::read_dir(folder).ok());
        let mut files: Vec<_> = entries.into_iter().flatten().filter_map(rotated).collect();
        files.sort_by_key(|(modified, file)| (*modified, file.inode.1));
        files
    }

    /// For when the cursor's own file no longer has its bytes.
    fn go_on_in_a_copy(&mut self) {
        let rotated = self.rotated();
        let Some(cursor) = &mut self.cursor else { return };
        let is_copy = |(modified, file): &(SystemTime, Open)| {
            *modified >= cursor.modified
                && !cursor.finished.contains(&file.inode)
                && file.continues(cursor)
        };
        self.current = rotated.into_iter().find(is_copy).map(|(_, file)| file);
        if self.current.is_none() {
            print::note(format!(
                "warning: what was {} up to byte {} has been truncated, compressed or removed; \
                 any later lines in it, and in other compressed rotations, are not shipped",
                self.path.display(),
                cursor.offset
            ));
        }
        cursor.inode = self.current.as_ref().map_or(cursor.inode, |copy| copy.inode);
        // Nobody writes to a copy.
        self.linger = Some(Instant::now());
    }

    fn find_successors(&mut self) -> io::Result<()> {
        let newest = match Open::at(&self.path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
            newest => newest?,
        };
        let is_known =
            |inode| self.current.iter().chain(&self.successors).any(|open| open.inode == inode);
        if is_known(newest.inode) || self.successors.len() >= MAX_SUCCESSORS {
            return Ok(());
        }
        let is_unseen = |(modified, file): &(SystemTime, Open)| {
            self.cursor.as_ref().is_some_and(|cursor| {
                *modified >= cursor.modified && !cursor.finished.contains(&file.inode)
            }) && !is_known(file.inode)
                && file.inode != newest.inode
        };
        let unseen: Vec<_> =
            self.rotated().into_iter().filter(is_unseen).map(|(_, file)| file).collect();
        self.successors.extend(unseen.into_iter().chain([newest]));
        Ok(())
    }

    fn begin_next(&mut self) -> io::Result<bool> {
        let Some(next) = self.successors.pop_front() else { return Ok(false) };
        let (mut finished, modified) = match self.cursor.take() {
            Some(cursor) => (cursor.finished, cursor.modified),
            None => (VecDeque::new(), next.file.metadata()?.modified()?),
        };
        finished.extend(self.current.take().map(|done| done.inode));
        finished.drain(..finished.len().saturating_sub(FINISHED_KEPT));
        let fingerprint = next.fingerprint(0)?.unwrap_or_default();
        self.cursor =
            Some(Cursor { inode: next.inode, offset: 0, fingerprint, modified, finished });
        (self.current, self.linger) = (Some(next), None);
        Ok(true)
    }

    /// Returns 0 if there is nothing new for now.
    pub fn read(&mut self, chunk: &mut [u8]) -> io::Result<usize> {
        loop {
            self.find_successors()?;
            let (Some(current), Some(cursor)) = (&self.current, &mut self.cursor) else {
                if self.begin_next()? { continue } else { return Ok(0) }
            };
            let modified = current.file.metadata()?.modified()?;
            let length = current.file.read_at(chunk, cursor.offset)?;
            let fingerprint = current.fingerprint(cursor.offset + length as u64)?;
            // Checked last, so that a truncation at any moment before is seen.
            let Some(fingerprint) = fingerprint.filter(|_| current.continues(cursor)) else {
                self.go_on_in_a_copy();
                continue;
            };
            if length > 0 {
                (cursor.offset, cursor.fingerprint, cursor.modified) =
                    (cursor.offset + length as u64, fingerprint, modified);
                return Ok(length);
            }
            let has_bytes =
                |next: &Open| next.file.metadata().is_ok_and(|metadata| metadata.len() > 0);
            let has_moved_on = self.successors.iter().any(has_bytes)
                && *self.linger.get_or_insert_with(|| Instant::now() + LINGER) <= Instant::now();
            if !(has_moved_on && self.begin_next()?) {
                return Ok(0);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    struct Log(tempfile::TempDir);

    impl Log {
        fn path(&self, suffix: &str) -> PathBuf {
            self.0.path().join(format!("app.log{suffix}"))
        }

        fn write(&self, suffix: &str, text: &str) {
            // File times are coarse, and rotations are told apart by them.
            std::thread::sleep(Duration::from_millis(15));
            let file = File::options().create(true).append(true).open(self.path(suffix));
            file.unwrap().write_all(text.as_bytes()).unwrap();
        }

        fn rotate(&self, by_copying: bool) {
            for (from, to) in [(".2", ".3"), (".1", ".2")] {
                fs::rename(self.path(from), self.path(to)).ok();
            }
            match by_copying {
                true => fs::copy(self.path(""), self.path(".1"))
                    .and(File::create(self.path("")))
                    .map(drop),
                false => fs::rename(self.path(""), self.path(".1")),
            }
            .unwrap();
        }
    }

    fn drain(source: &mut Source) -> String {
        let (mut chunk, mut text) = ([0; 1000], String::new());
        loop {
            match source.read(&mut chunk).unwrap() {
                0 if source.successors.is_empty() => return text,
                length => text += str::from_utf8(&chunk[..length]).unwrap(),
            }
        }
    }

    #[test]
    fn every_byte_is_read_once_across_rotations_whether_or_not_the_reader_is_running() {
        for (by_copying, restarts) in [(false, false), (false, true), (true, false), (true, true)] {
            let log = Log(tempfile::tempdir().unwrap());
            log.write(".1", "from before the shipper\n");
            log.write("", "a\n");
            let mut source = Source::resume(&log.path(""), None);
            assert_eq!(drain(&mut source), "a\n");
            for text in ["b\n", "c\n"] {
                log.write("", text);
                log.rotate(by_copying);
            }
            log.write(".bak", "no rotation\n");
            log.write("", "d\n");
            if restarts {
                source = Source::resume(&log.path(""), source.cursor());
            }
            assert_eq!(
                drain(&mut source),
                "b\nc\nd\n",
                "copying: {by_copying}, restart: {restarts}"
            );
        }
    }

    #[test]
    fn a_truncated_file_that_has_regrown_past_the_cursor_is_read_from_its_start() {
        let (log, header) = (Log(tempfile::tempdir().unwrap()), "H".repeat(9000));
        log.write("", &format!("{header}\na\nb\n"));
        let mut source = Source::resume(&log.path(""), None);
        drain(&mut source);
        fs::write(log.path(""), format!("{header}\nc\nd\ne\n")).unwrap();
        assert_eq!(drain(&mut source), format!("{header}\nc\nd\ne\n"));
    }
}

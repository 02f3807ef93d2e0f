//! Looking into nodes' folders, and damaging them.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    time::Duration,
};

use walkdir::WalkDir;

use crate::dice::Dice;

/// Bytes that were acknowledged a moment ago lie in a file that has been written since.
const RECENT: Duration = Duration::from_secs(10);
/// The end of the log is spared: if the node dies before it writes again, rot there cannot be told
/// from a torn write.
const SPARED_LOG_BYTES: u64 = 128 << 10;

/// In order of name, so that a segment of the log comes before those that it is cleaned into.
pub fn files_in(folder: &Path) -> impl Iterator<Item = (PathBuf, fs::Metadata)> {
    let entries = WalkDir::new(folder).sort_by_file_name().into_iter().flatten();
    entries.filter_map(|entry| {
        Some((entry.path().into(), entry.metadata().ok().filter(|it| it.is_file())?))
    })
}

pub fn has_lately_stored(node: &Path, bytes: &[u8]) -> bool {
    let is_recent = |file: &fs::Metadata| {
        file.modified().is_ok_and(|time| time.elapsed().unwrap_or_default() < RECENT)
    };
    let (log, extents) = (node.join("log"), node.join("extents"));
    let mut recent = files_in(&log).chain(files_in(&extents)).filter(|(_, file)| is_recent(file));
    recent.any(|(path, _)| {
        fs::read(path).is_ok_and(|file| memchr::memmem::rfind(&file, bytes).is_some())
    })
}

/// Flips a bit in some file of `part` of a node's folder, and returns whether there was one.
pub fn flip_a_bit(node: &Path, part: &str, dice: &Dice) -> io::Result<bool> {
    let open_to_rot = |(path, file): (PathBuf, fs::Metadata)| {
        let written = || fs::read(&path).ok()?.iter().rposition(|byte| *byte != 0);
        let before_the_end = || (written().unwrap_or(0) as u64).saturating_sub(SPARED_LOG_BYTES);
        let length = if part == "log" { before_the_end() } else { file.len() };
        (path, length)
    };
    let files = files_in(&node.join(part)).map(open_to_rot).collect();
    let Some((path, length)) =
        dice.shuffled::<(_, u64)>(files).into_iter().find(|(_, length)| *length > 0)
    else {
        return Ok(false);
    };
    let flip = || {
        let (file, offset) =
            (File::options().read(true).write(true).open(path)?, dice.seed() % length);
        let mut byte = [0];
        file.read_exact_at(&mut byte, offset)?;
        file.write_all_at(&[byte[0] ^ 4], offset)
    };
    match flip() {
        Err(gone)
            if matches!(gone.kind(), io::ErrorKind::NotFound | io::ErrorKind::UnexpectedEof) =>
        {
            Ok(false)
        }
        outcome => outcome.map(|()| true),
    }
}

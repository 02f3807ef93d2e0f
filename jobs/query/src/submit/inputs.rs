//! The files that a script reads, each as it was at one moment.

use std::{collections::BTreeMap, sync::Arc};

use bytes::Bytes;
use dunlin_dag::Failure;
use dunlin_gossip::codec;
use dunlin_placement::{FilePath, Placed, Snapshot, Store};
use futures::{FutureExt, StreamExt, TryStreamExt, stream};

use crate::{
    Error, ScriptError,
    extract::{Reading, bad_lines::BadLine, parquet::ParquetFile, scan::InputId},
    plan::{Content, FileTable, session::Session},
    script::Input,
};

const OPENED_AT_ONCE: usize = 16;
const PARQUET_MAGIC: &[u8] = b"PAR1";

/// How files begin that are not the UTF-8 text that extractors read. Skipping all their lines
/// would pass for an answer.
const NOT_TEXT: [(&[u8], &str); 5] = [
    (b"\x1f\x8b", "compressed with gzip"),
    (b"\x28\xb5\x2f\xfd", "compressed with zstd"),
    (b"\xff\xfe", "in UTF-16"),
    (b"\xfe\xff", "in UTF-16"),
    (PARQUET_MAGIC, "a Parquet file"),
];

#[derive(Default)]
pub struct Inputs {
    /// By [`InputId`].
    pub(super) paths: Vec<FilePath>,
    pub(super) snapshots: BTreeMap<FilePath, Snapshot>,
}

struct Opened {
    snapshot: Snapshot,
    pieces: Arc<[Placed]>,
    /// Its first bytes, unless its name says that it is Parquet.
    front: Vec<u8>,
}

async fn open(store: Store, path: FilePath, needs_front: bool) -> Result<Option<Opened>, Error> {
    let files = store.files();
    let Some(snapshot) = files.snapshot(&path).await? else { return Ok(None) };
    let front = files.read(&snapshot, snapshot.summary.start..if needs_front { 4 } else { 0 });
    let (pieces, front) =
        futures::try_join!(files.locate(&snapshot), front.try_collect::<Vec<_>>())?;
    Ok(Some(Opened { snapshot, pieces: pieces.into(), front: front.concat() }))
}

impl Inputs {
    /// Defines a table in `session` for each of `inputs`. A path that is named twice is read as of
    /// one moment.
    pub(super) async fn define(
        store: &Store,
        text: &str,
        inputs: &[Input],
        session: &Session,
    ) -> Result<Self, Error> {
        let mut needs_front = BTreeMap::<_, bool>::new();
        for input in inputs {
            *needs_front.entry(input.path.clone()).or_default() |=
                input.reading != Some(Reading::Parquet);
        }
        let opening: Vec<_> = needs_front
            .into_iter()
            .map(|(path, front)| open(store.clone(), path, front).boxed())
            .collect();
        let opened: Vec<_> = stream::iter(opening).buffered(OPENED_AT_ONCE).try_collect().await?;
        let opened: BTreeMap<_, _> =
            opened.into_iter().flatten().map(|file| (file.snapshot.path.clone(), file)).collect();

        for (number, Input { at, table, path, reading }) in inputs.iter().enumerate() {
            let refuse = |message| ScriptError::new(text, Some(*at), message);
            let file = opened.get(path).ok_or_else(|| refuse(format!("no such file: {path}")))?;
            let content = content(store, file, *reading).await.map_err(|error| match error {
                Error::Failed(cause) => refuse(cause).into(),
                error => error,
            })?;
            let file = FileTable::new(
                InputId(number),
                path.clone(),
                file.pieces.clone(),
                content,
                &store.ring(),
            )?;
            session.define(table, Arc::new(file))?;
        }
        Ok(Self {
            paths: inputs.iter().map(|input| input.path.clone()).collect(),
            snapshots: opened.into_iter().map(|(path, file)| (path, file.snapshot)).collect(),
        })
    }

    /// Gives a bad line its number, which takes reading the file up to it.
    pub async fn explain(&self, store: &Store, failure: Failure) -> Failure {
        let Failure::Certain { detail, .. } = &failure else { return failure };
        let line = codec::decode::<Option<BadLine>>(detail).ok().flatten();
        let Some((file, line)) =
            line.and_then(|line| Some((self.snapshots.get(self.paths.get(line.input.0)?)?, line)))
        else {
            return failure;
        };
        let before = store.files().read(file, 0..line.offset);
        let count = |lines, chunk: Bytes| async move {
            Ok(lines + memchr::memchr_iter(b'\n', &chunk).count() as u64)
        };
        let (path, line) = (&file.path, line.describe(before.try_fold(1, count).await.ok()));
        let message = format!(
            "{path}, {line}\n  to leave such lines out, give the extractor (on_error = 'skip')"
        );
        Failure::Certain { message, detail: Bytes::new() }
    }
}

async fn content(
    store: &Store,
    Opened { snapshot, pieces, front }: &Opened,
    reading: Option<Reading>,
) -> Result<Content, Error> {
    let (path, failed) = (&snapshot.path, |message| Err(Error::Failed(message)));
    match reading.or(front.starts_with(PARQUET_MAGIC).then_some(Reading::Parquet)) {
        None => {
            failed(format!("say how to read {path}: add USING LogExtractor or USING LineExtractor"))
        }
        Some(Reading::Text(extractor)) => {
            match NOT_TEXT.iter().find(|(magic, _)| front.starts_with(magic)) {
                Some((_, kind)) => {
                    failed(format!("{path} is {kind}, and that extractor reads plain UTF-8 text"))
                }
                None => Ok(Content::Text(extractor)),
            }
        }
        Some(Reading::Parquet) if snapshot.summary.start > 0 => {
            failed(format!("{path} has been trimmed, and is no Parquet file any more"))
        }
        Some(Reading::Parquet) => match ParquetFile::open(store.files(), pieces.clone()).await {
            Err(Error::Failed(cause)) => failed(format!("cannot read {path} as Parquet: {cause}")),
            opened => opened.map(Content::Parquet),
        },
    }
}

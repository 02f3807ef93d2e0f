//! The job that finds how things stand at the start of each extent of CSV and JSON files.

use std::{collections::BTreeMap, sync::Arc};

use dunlin_dag::{Context, Failure, Graph, Job, JobId, Stage, Vertex};
use dunlin_gossip::codec;
use dunlin_placement::Piece;
use futures::TryStreamExt;
use serde::{Deserialize, Serialize};

use super::{Origin, division::TextFile};
use crate::{
    Error,
    extract::{
        FileName, end_of,
        text::{Framer, Grammar, Passage},
    },
    host::Host,
    outside::Site,
    vertex::Code,
};

const MAX_VERTICES: u64 = 8192;
const MAX_PIECES: usize = 1000;

#[derive(Serialize, Deserialize)]
struct Errand {
    /// Among the job's files.
    number: usize,
    path: FileName,
    site: Site,
    framer: Framer,
    offset: u64,
    piece: Piece,
}

/// What a vertex does.
pub async fn run(context: &Arc<Context>, host: &Host) -> Result<(), Error> {
    let mut passages = Vec::new();
    for Errand { number, path, site, framer, offset, piece } in
        codec::decode::<Vec<Errand>>(context.argument())?
    {
        let (mut chunks, mut passage) = (
            host.reader(&path, &site).read(vec![(offset, piece)], offset..u64::MAX),
            Passage::default(),
        );
        while let Some(chunk) = chunks.try_next().await? {
            passage.extend(framer, &chunk);
        }
        passages.push(((number, offset), passage));
    }
    Ok(context.send(0, &codec::encode(&passages)).await?)
}

/// Adds to the notes of `files` the states that they lack.
pub(super) async fn complete(origin: &Origin, files: &mut [TextFile<'_>]) -> Result<(), Error> {
    let mut by_holders = BTreeMap::<_, Vec<_>>::new();
    for (number, TextFile { file, text, notes, .. }) in
        files.iter().enumerate().filter(|(_, it)| it.text.framer().grammar != Grammar::Lines)
    {
        for placed in file
            .pieces
            .windows(2)
            .filter(|pair| !notes.states.contains_key(&pair[1].offset))
            .map(|pair| &pair[0])
        {
            let errand = Errand {
                number,
                path: file.path.clone(),
                site: file.site.clone(),
                framer: text.framer(),
                offset: placed.offset,
                piece: placed.piece,
            };
            by_holders.entry(file.holders_of(&placed.range())).or_default().push(errand);
        }
    }
    let Some(first) = by_holders.values().flatten().next() else { return Ok(()) };
    let (store, bytes) = (
        &origin.store,
        by_holders.values().flatten().map(|it| u64::from(it.piece.length)).sum::<u64>(),
    );
    let share_bytes = (2 * u64::from(store.ring().settings.extent_bytes)).max(bytes / MAX_VERTICES);
    let mut vertices = Vec::new();
    for (near, errands) in &by_holders {
        let longest = errands.iter().map(|it| u64::from(it.piece.length)).fold(1, u64::max);
        let shares = errands.chunks(((share_bytes / longest) as usize).clamp(1, MAX_PIECES));
        vertices.extend(
            shares.map(|share| Vertex { near: near.clone(), argument: codec::encode(&share) }),
        );
    }
    let mut graph = Graph {
        title: format!("survey of {}", first.path),
        pins: origin.pins(),
        ..Graph::default()
    };
    let stage = graph.add(Stage { vertices, ..Code::Survey.stage("survey".into()) });
    graph.results.push(stage);

    let job = Job::submit(store, JobId(store.rpc().env.random()), graph).await?;
    job.wait(|_| {}).await.map_err(|failure| match failure {
        Failure::Swarm(cause) => Error::Swarm(cause),
        other => Error::Failed(other.to_string()),
    })?;
    let (mut messages, mut passages) = (job.result(0), BTreeMap::new());
    while let Some(message) = messages.try_next().await? {
        passages.extend(codec::decode::<Vec<((usize, u64), Passage)>>(&message)?);
    }
    for ((number, offset), passage) in passages {
        let TextFile { file, notes, .. } = &mut files[number];
        let end = file.pieces_of(&(offset..offset + 1)).first().map_or(offset, end_of);
        let state = passage.applied_to(notes.states.get(&offset).copied().unwrap_or_default());
        notes.states.insert(end, state);
        notes.is_changed = true;
    }
    Ok(())
}

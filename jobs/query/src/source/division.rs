//! Dividing text files into splits, and any files' portions among vertices.

use std::{collections::BTreeMap, sync::Arc};

use arrow::datatypes::{Schema, SchemaRef};
use datafusion::physical_expr::PhysicalExpr;
use dunlin_dag::text::{Split, shares_of};
use dunlin_gossip::codec;
use dunlin_placement::Placed;
use futures::{FutureExt, StreamExt, stream};

use super::{
    Origin,
    notes::{Notes, Topic},
    survey,
    table::OPENED_AT_ONCE,
};
use crate::{
    Error,
    extract::{
        File, Part, Portion, Stretch, Supply, TableId,
        text::{Framer, Grammar, Span, State, Text},
    },
    ipc,
    plan::leaf::Share,
};

/// A share's parts are all sent in the one order that starts its vertex.
const MAX_PARTS: usize = 500;

pub struct TextFile<'a> {
    /// Among its scan's files.
    number: usize,
    pub file: &'a Arc<File>,
    pub text: &'a Text,
    topic: Option<Topic>,
    pub notes: Notes,
}

impl<'a> TextFile<'a> {
    pub fn new(
        number: usize,
        file: &'a Arc<File>,
        text: &'a Text,
        supplies: &[Supply],
        schema: &Schema,
    ) -> Result<Self, Error> {
        let has_parts = text.is_splittable() && file.pieces.len() > 1;
        let topic = has_parts.then(|| ipc::encode_schema(schema)).transpose()?;
        let topic = topic.and_then(|schema| Topic::of(file, text, &(supplies, schema)));
        Ok(Self { number, file, text, topic, notes: Notes::default() })
    }

    fn portion(&self, split: Split, state: State) -> (usize, Portion<Stretch>) {
        let (range, whole) = (split.range(), self.file.range());
        let span = Span {
            split,
            state,
            is_front: range.start == whole.start,
            is_last: range.end == whole.end,
        };
        let (holders, bytes) =
            (self.file.holders_of(&range), self.text.weight(range.end - range.start));
        (self.number, Portion { holders, bytes, work: Stretch::Text(self.text.clone(), span) })
    }

    fn whole(&self) -> (usize, Portion<Stretch>) {
        let pieces = self.file.pieces_of(&self.file.range());
        self.portion(
            Split { pieces, begins_mid_line: false, overrun: Vec::new() },
            State::default(),
        )
    }

    /// Unless its records are lines, it must have been surveyed.
    pub fn splits(
        &self,
        share_bytes: Option<u64>,
        filter: Option<&Filter>,
    ) -> Vec<(usize, Portion<Stretch>)> {
        let skipped =
            filter.map(|(filter, schema)| self.notes.ruled_out(filter, schema)).unwrap_or_default();
        let is_wanted = |it: &Placed| {
            let before = &skipped[..skipped.partition_point(|range| range.start <= it.offset)];
            before.last().is_none_or(|range| range.end < it.range().end)
        };
        let state_at = |offset| self.notes.states.get(&offset).copied().unwrap_or_default();
        let ends_a_line = |it: &Placed| {
            Framer { state: state_at(it.range().end), ..self.text.framer() }
                .has_ended(it.piece.last_byte)
        };
        let Some(share_bytes) = share_bytes.or((!skipped.is_empty()).then_some(u64::MAX)) else {
            return vec![self.whole()];
        };
        let mut splits: Vec<_> = shares_of(&self.file.pieces, share_bytes, is_wanted, ends_a_line)
            .into_iter()
            .flat_map(|it| it.splits)
            .collect();
        splits.sort_by_key(|split| split.range().start);
        splits
            .into_iter()
            .map(|split| (state_at(split.range().start), split))
            .map(|(state, split)| self.portion(split, state))
            .collect()
    }
}

pub type Filter = (Arc<dyn PhysicalExpr>, SchemaRef);

/// Each portion with the number of its file. Without `share_bytes` one vertex will read them all.
pub async fn of_texts(
    origin: &Origin,
    table: TableId,
    files: Vec<TextFile<'_>>,
    filter: Option<Filter>,
    share_bytes: Option<u64>,
) -> Result<Vec<(usize, Portion<Stretch>)>, Error> {
    let small_bytes = u64::from(origin.store.ring().settings.extent_bytes) / 16;
    let has_parts = |it: &TextFile| {
        let is_worth_a_survey = share_bytes.is_some() && it.file.bytes() > small_bytes;
        it.text.is_splittable()
            && it.file.pieces.len() > 1
            && (it.text.framer().grammar == Grammar::Lines || is_worth_a_survey)
    };
    let (mut parted, whole): (Vec<_>, Vec<_>) = files.into_iter().partition(has_parts);
    let recalling: Vec<_> = parted
        .iter_mut()
        .filter_map(|it| Some((it.topic.clone()?, &mut it.notes)))
        .map(|(topic, notes)| {
            async move { *notes = topic.recall(origin.store.files()).await }.boxed()
        })
        .collect();
    stream::iter(recalling).buffer_unordered(OPENED_AT_ONCE).count().await;
    survey::complete(origin, &mut parted).await?;

    let mut portions: Vec<_> = whole.iter().map(TextFile::whole).collect();
    for file in parted {
        portions.extend(file.splits(share_bytes, filter.as_ref()));
        file.topic.into_iter().for_each(|topic| {
            origin.notebook.open(table, &file.file.path, topic, file.notes.clone())
        });
    }
    Ok(portions)
}

/// Portions go together if they lie on the same nodes. There is always at least one share.
pub fn shares(portions: Vec<Portion<Part>>, share_bytes: Option<u64>) -> Vec<Share> {
    let (mut shares, mut open) = (Vec::<Portion<Vec<Part>>>::new(), BTreeMap::new());
    for Portion { holders, bytes, work } in portions {
        let key = share_bytes.map(|_| holders.clone());
        let has_room = |it: &usize| {
            share_bytes.is_none_or(|most| {
                shares[*it].bytes + bytes <= most && shares[*it].work.len() < MAX_PARTS
            })
        };
        let position = open.remove(&key).filter(has_room).unwrap_or_else(|| {
            shares.push(Portion { holders, bytes: 0, work: Vec::new() });
            shares.len() - 1
        });
        open.insert(key, position);
        shares[position].bytes += bytes;
        shares[position].work.push(work);
    }
    shares.resize_with(shares.len().max(1), || Portion {
        holders: Vec::new(),
        bytes: 0,
        work: Vec::new(),
    });
    shares
        .into_iter()
        .map(|Portion { holders, work, .. }| Share { holders, work: codec::encode(&work) })
        .collect()
}

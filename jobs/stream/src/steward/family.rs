//! Which query reads which.

use std::{collections::BTreeSet, sync::Arc};

use dunlin_query::{
    Table,
    stream::{ObjectId, Priority, Query},
};

pub struct Member<'a> {
    pub id: ObjectId,
    pub query: &'a Query,
    /// Each a member before it, or else a stream.
    pub inputs: Vec<Option<usize>>,
    /// Itself, and all that read it, through others too.
    pub heirs: BTreeSet<usize>,
    /// The highest among those.
    pub priority: Priority,
}

/// The queries among `tables`, each after those that it reads.
pub fn family(tables: &[Arc<Table>]) -> Vec<Member<'_>> {
    let mut rest = Vec::from_iter(tables.iter().filter_map(|it| Some((it.id, it.query()?))));
    let (endless, mut members) =
        (BTreeSet::from_iter(tables.iter().map(|it| it.id)), Vec::<Member>::new());
    loop {
        let unplaced = BTreeSet::from_iter(rest.iter().map(|it| it.0));
        let is_ready =
            |it: &mut (_, &Query)| it.1.inputs.iter().all(|it| !unplaced.contains(&it.1));
        for (id, query) in rest.extract_if(.., is_ready) {
            let inputs = query.inputs.iter().filter(|it| endless.contains(&it.1));
            let mut inputs =
                Vec::from_iter(inputs.map(|input| members.iter().position(|it| it.id == input.1)));
            inputs.extend(inputs.is_empty().then_some(None));
            let heirs = [members.len()].into();
            members.push(Member { id, query, inputs, heirs, priority: query.priority });
        }
        if rest.len() == unplaced.len() {
            break;
        }
    }
    for reader in (0..members.len()).rev() {
        let (before, [reader, ..]) = members.split_at_mut(reader) else { continue };
        for input in reader.inputs.iter().flatten() {
            before[*input].heirs.extend(&reader.heirs);
            before[*input].priority = reader.priority.max(before[*input].priority);
        }
    }
    members
}

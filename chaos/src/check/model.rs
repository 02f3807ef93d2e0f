//! One file in one process: what a swarm must be indistinguishable from.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use crate::history::{Answer, Condition, Content, Receipt, Request, Sighting};

#[derive(Clone)]
pub struct FileModel;

#[derive(Debug, Clone)]
pub enum Step {
    Call(Request, Answer),
    /// A write that was given no receipt, with where it was found. It may take only the versions
    /// that no other reports.
    Open(Request, Option<u64>, Arc<BTreeSet<u64>>),
    /// Comes first in an excerpt of a history. Anything goes from here to the anchor.
    Drift,
    /// Ends the drift, with the state that some call's answer shows.
    Anchor(PathState),
    /// Comes after every answer. Open writes that never landed are put after it.
    End,
}

/// What the model knows of one path, with or without a file at it.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct PathState {
    generation: u64,
    version: u64,
    file: Option<File>,
    /// A new file's numbers begin above the swarm's floor. Until a caller has been told them,
    /// the model knows only how low they can be.
    knows_generation: bool,
    knows_version: bool,
    /// Before an anchor, and after the end.
    is_adrift: bool,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
struct File {
    size: u64,
    /// Unknown if the anchor did not show it.
    content: Option<Content>,
    sealed: bool,
    named_appends: BTreeMap<String, Receipt>,
    /// Appends up to this version came before the anchor, and may have had any id.
    anchored_at: u64,
}

fn numbers(answer: &Answer) -> Option<(u64, u64)> {
    match *answer {
        Answer::Written(Receipt { generation, version, .. })
        | Answer::Found(Sighting { generation, version, .. }) => Some((generation, version)),
        _ => None,
    }
}

impl PathState {
    /// The state after a call, if its answer alone tells.
    pub fn shown_by(request: &Request, answer: &Answer) -> Option<Self> {
        let (size, content, sealed) = match (request, answer) {
            (Request::Remove, Answer::Done) | (_, Answer::NotFound) => return Some(Self::default()),
            (_, Answer::Found(found)) => (found.size, found.content, found.sealed),
            (Request::Put(content, _), Answer::Written(_)) => {
                (content.length, Some(*content), false)
            }
            (Request::Append(_, None), Answer::Written(Receipt { offset, length, .. })) => {
                (offset.wrapping_add(*length), None, false)
            }
            _ => return None,
        };
        let (generation, version) = numbers(answer)?;
        let file = Some(File { size, content, sealed, anchored_at: version, ..File::default() });
        let (knows_generation, knows_version) = (true, true);
        Some(Self { generation, version, file, knows_generation, knows_version, is_adrift: false })
    }

    /// Takes the numbers that are not yet known from what a caller was told, where the model's
    /// own answer has the `lowest`.
    fn learn(&mut self, told: (Option<u64>, u64), lowest: (u64, u64)) {
        let leap = |known: &mut bool, told: Option<u64>, lowest: u64| match told {
            Some(told) if !std::mem::replace(known, true) => told.saturating_sub(lowest),
            _ => 0,
        };
        let generations = leap(&mut self.knows_generation, told.0, lowest.0);
        let versions = leap(&mut self.knows_version, Some(told.1), lowest.1);
        self.generation += generations;
        self.version += versions;
        for receipt in self.file.iter_mut().flat_map(|file| file.named_appends.values_mut()) {
            receipt.generation += generations;
            receipt.version += versions;
        }
    }

    fn answer(&mut self, request: &Request) -> Answer {
        let (generation, version) = (self.generation, self.version);
        match (request, &mut self.file) {
            (Request::Read | Request::List | Request::Seal | Request::Remove, None) => {
                Answer::NotFound
            }
            (Request::Read | Request::List, Some(File { size, content, sealed, .. })) => {
                let (size, content, sealed) = (*size, *content, *sealed);
                Answer::Found(Sighting { generation, version, size, sealed, content })
            }
            (Request::Put(_, Condition::IfAbsent), Some(_))
            | (Request::Put(_, Condition::IfVersion(_)), None) => Answer::ConditionFailed,
            (Request::Put(_, Condition::IfVersion(wanted)), _) if *wanted != version => {
                Answer::ConditionFailed
            }
            (Request::Put(content, _), _) => {
                self.file = None;
                Answer::Written(self.add(*content))
            }
            (Request::Append(_, Some(id)), Some(file)) if file.named_appends.contains_key(id) => {
                Answer::Written(file.named_appends[id])
            }
            (Request::Append(..), Some(file)) if file.sealed => Answer::Sealed,
            (Request::Append(content, id), _) => {
                let receipt = self.add(*content);
                let named = id.clone().map(|id| (id, receipt));
                self.file.get_or_insert_default().named_appends.extend(named);
                Answer::Written(receipt)
            }
            (Request::Seal, Some(file)) => {
                if !std::mem::replace(&mut file.sealed, true) {
                    self.add(Content::default());
                }
                Answer::Done
            }
            (Request::Remove, Some(_)) => {
                self.add(Content::default());
                (self.file, self.knows_generation, self.knows_version) = (None, false, false);
                Answer::Done
            }
        }
    }

    fn add(&mut self, more: Content) -> Receipt {
        self.generation = self.generation.saturating_add(self.file.is_none().into());
        self.version = self.version.saturating_add(1);
        let empty = || File { content: Some(Content::default()), ..File::default() };
        let file = self.file.get_or_insert_with(empty);
        let offset = file.size;
        file.size = offset.wrapping_add(more.length);
        file.content = file.content.map(|content| content.followed_by(more));
        Receipt { generation: self.generation, version: self.version, offset, length: more.length }
    }

    /// A put on a version that is not known yet may be the one that shows it.
    fn suppose_met(&mut self, request: &Request) {
        if let (Request::Put(_, Condition::IfVersion(met)), Some(_)) = (request, &self.file) {
            self.learn((None, *met), (0, self.version));
        }
    }

    /// Carries the request out, and returns whether the model could have answered as `told`.
    fn gives(&mut self, request: &Request, told: &Answer) -> bool {
        match (request, told, &self.file) {
            (Request::Put(_, Condition::IfVersion(_)), Answer::ConditionFailed, _)
                if !self.knows_version =>
            {
                return true;
            }
            (Request::Append(_, Some(_)), Answer::Written(receipt), Some(file))
                if receipt.version <= file.anchored_at =>
            {
                return true;
            }
            (_, Answer::Written(_), _) => self.suppose_met(request),
            _ => {}
        }
        if let Some((told, lowest)) = numbers(told).zip(numbers(&self.clone().answer(request))) {
            self.learn((Some(told.0), told.1), lowest);
        }
        match (self.answer(request), told) {
            (Answer::Found(right), Answer::Found(found)) => {
                let content = found.content.and(right.content).or(found.content);
                Sighting { content, ..right } == *found
            }
            (right, _) => right == *told,
        }
    }
}

impl porcupine_rs::Model for FileModel {
    type State = PathState;
    type Op = Step;
    type Metadata = ();

    fn init() -> PathState {
        PathState::default()
    }

    fn step(before: &PathState, step: &Step) -> (bool, PathState) {
        let mut path = before.clone();
        let fits = match step {
            Step::Drift | Step::End => {
                return (true, PathState { is_adrift: true, ..PathState::default() });
            }
            Step::Anchor(shown) => return (true, shown.clone()),
            _ if before.is_adrift => true,
            Step::Call(request, told) => path.gives(request, told),
            Step::Open(request, found_at, taken) => {
                path.suppose_met(request);
                let version_before = path.version;
                let is_in_place = match (path.answer(request), found_at) {
                    (Answer::Written(receipt), Some(offset)) => receipt.offset == *offset,
                    _ => true,
                };
                // One that changes nothing could go anywhere, so only the end need be tried.
                is_in_place
                    && path.version != version_before
                    && !(path.knows_version && taken.contains(&path.version))
            }
        };
        (fits, path)
    }
}

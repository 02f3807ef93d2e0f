//! One file in one process: what a swarm must be indistinguishable from.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use dunlin_placement::{Condition, Generation, Version};

use crate::history::{Answer, Content, Request};

#[derive(Clone)]
pub struct FileModel;

#[derive(Debug, Clone)]
pub enum Step {
    Call(Request, Answer),
    /// A write whose caller got no answer. It may take only the versions that no other reports.
    Unanswered(Request, Answer, Arc<BTreeSet<Version>>),
    /// Comes after every answer. Unknown writes that never landed are put after it.
    End,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct Path {
    generation: Generation,
    version: Version,
    file: Option<File>,
    /// A new file's numbers begin above the swarm's floor. Until a caller has been told them,
    /// the model knows only how low they can be.
    knows_generation: bool,
    knows_version: bool,
    has_ended: bool,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
struct File {
    content: Content,
    sealed: bool,
    named_appends: BTreeMap<String, Answer>,
}

fn numbers(answer: &Answer) -> (Option<u64>, Option<u64>) {
    match *answer {
        Answer::Written { generation, version, .. } | Answer::Found { generation, version, .. } => {
            (Some(generation.0), Some(version.0))
        }
        Answer::WrongVersion(Some(version)) => (None, Some(version.0)),
        _ => (None, None),
    }
}

impl Path {
    fn raise(&mut self, generations: u64, versions: u64) {
        self.generation.0 += generations;
        self.version.0 += versions;
        for answer in self.file.iter_mut().flat_map(|file| file.named_appends.values_mut()) {
            if let Answer::Written { generation, version, .. } = answer {
                generation.0 += generations;
                version.0 += versions;
            }
        }
    }

    /// Takes the numbers that are not yet known from what a caller was `told`.
    fn learn(&mut self, request: &Request, told: &Answer) {
        let lowest = match (request, told) {
            (Request::Put(content, _), Answer::Written { .. }) => {
                self.clone().answer(&Request::Put(*content, Condition::Always))
            }
            (Request::Put(..), _) => self.clone().answer(&Request::Look),
            _ => self.clone().answer(request),
        };
        let (told, lowest) = (numbers(told), numbers(&lowest));
        let leap = |known: &mut bool, told: Option<u64>, lowest: Option<u64>| match told.zip(lowest)
        {
            Some((told, lowest)) if !std::mem::replace(known, true) => told.saturating_sub(lowest),
            _ => 0,
        };
        let generations = leap(&mut self.knows_generation, told.0, lowest.0);
        let versions = leap(&mut self.knows_version, told.1, lowest.1);
        self.raise(generations, versions);
    }

    fn answer(&mut self, request: &Request) -> Answer {
        let (generation, version) = (self.generation, self.version);
        let current = self.file.as_ref().map(|_| version);
        match (request, &mut self.file) {
            (Request::Look | Request::Seal | Request::Remove, None) => Answer::NotFound,
            (Request::Look, Some(File { content, sealed, .. })) => Answer::Found {
                generation,
                version,
                size: content.length,
                sealed: *sealed,
                content: Some(*content),
            },
            (Request::Put(_, Condition::IfAbsent), Some(_)) => Answer::Exists,
            (Request::Put(_, Condition::IfVersion(wanted)), _) if current != Some(*wanted) => {
                Answer::WrongVersion(current)
            }
            (Request::Put(content, _), _) => {
                self.file = None;
                self.add(*content)
            }
            (Request::Append(_, Some(name)), Some(file))
                if file.named_appends.contains_key(name) =>
            {
                file.named_appends[name]
            }
            (Request::Append(..), Some(file)) if file.sealed => Answer::Sealed,
            (Request::Append(content, name), _) => {
                let answer = self.add(*content);
                self.file
                    .get_or_insert_default()
                    .named_appends
                    .extend(name.clone().map(|name| (name, answer)));
                answer
            }
            (Request::Seal, Some(file)) if file.sealed => {
                Answer::Written { generation, version, offset: file.content.length, length: 0 }
            }
            (Request::Seal, Some(file)) => {
                file.sealed = true;
                self.add(Content::default())
            }
            (Request::Remove, Some(_)) => {
                let answer = self.add(Content::default());
                (self.file, self.knows_generation, self.knows_version) = (None, false, false);
                answer
            }
        }
    }

    fn add(&mut self, content: Content) -> Answer {
        self.generation.0 += u64::from(self.file.is_none());
        self.version.0 += 1;
        let file = self.file.get_or_insert_default();
        let offset = file.content.length;
        file.content = file.content.followed_by(content);
        Answer::Written {
            generation: self.generation,
            version: self.version,
            offset,
            length: content.length,
        }
    }
}

impl porcupine_rs::Model for FileModel {
    type State = Path;
    type Op = Step;
    type Metadata = ();

    fn init() -> Path {
        Path::default()
    }

    fn step(before: &Path, step: &Step) -> (bool, Path) {
        let mut path = before.clone();
        let fits = match step {
            Step::End => {
                path.has_ended = true;
                true
            }
            Step::Unanswered(_, Answer::Unknown, _) if before.has_ended => true,
            Step::Unanswered(request, evidence, taken) => {
                if let Request::Put(_, Condition::IfVersion(met)) = request {
                    path.learn(request, &Answer::WrongVersion(Some(*met)));
                }
                let version_before = path.version;
                let is_in_place = match (path.answer(request), evidence) {
                    (Answer::Written { offset, .. }, Answer::LandedAt(found)) => offset == *found,
                    _ => true,
                };
                // One that changes nothing could go anywhere, so only the end need be tried.
                is_in_place
                    && path.version != version_before
                    && !(path.knows_version && taken.contains(&path.version))
            }
            Step::Call(request, told) => {
                path.learn(request, told);
                let mut right = path.answer(request);
                if let (Answer::Found { content, .. }, Answer::Found { content: None, .. }) =
                    (&mut right, told)
                {
                    *content = None;
                }
                right == *told
            }
        };
        (fits, path)
    }
}

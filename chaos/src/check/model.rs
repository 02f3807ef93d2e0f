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
    has_ended: bool,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
struct File {
    content: Content,
    sealed: bool,
    named_appends: BTreeMap<String, Answer>,
}

impl Path {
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
                self.file = None;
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
                let is_in_place = match (path.answer(request), evidence) {
                    (Answer::Written { offset, .. }, Answer::LandedAt(found)) => offset == *found,
                    _ => true,
                };
                // One that changes nothing could go anywhere, so only the end need be tried.
                is_in_place && path.version != before.version && !taken.contains(&path.version)
            }
            Step::Call(request, told) => {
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

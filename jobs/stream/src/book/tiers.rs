//! Writing runs behind the owner's back: of the entries in memory, and of runs of like size. An
//! entry is so copied a number of times that grows with the logarithm of the book's size.

use std::{collections::BTreeSet, ops::Range, sync::Arc};

use dunlin_dag::threads;
use dunlin_gossip::ActorGone;
use dunlin_placement::{Error as Cause, FilePath, Listed, Version};
use futures::TryStreamExt;
use tokio_util::task::AbortOnDropHandle;

use super::{
    Library,
    layers::Layers,
    run::{Run, Writer},
    space,
};
use crate::{Result, folder};

const MERGED_AT_LEAST: usize = 4;
/// With more, runs are merged whatever their sizes.
const MANY_RUNS: usize = 16;

/// One run on its way. Dropping it stops it.
pub struct Job {
    /// The ids of the runs that it takes the place of.
    pub replaces: Vec<u64>,
    task: AbortOnDropHandle<Option<Result<Option<Arc<Run>>>>>,
}

/// The first stretch of runs that is worth merging. `sizes` are newest first, and `None` for those
/// that are being merged.
pub fn worth_merging(sizes: &[Option<u64>]) -> Option<Range<usize>> {
    let stretch = |first: usize, slack: u64| {
        let mut sum = 0;
        let is_alike = |size: &u64| {
            let is_alike = sum == 0 || *size <= sum * slack / 4;
            sum += size;
            is_alike
        };
        let count = sizes[first..].iter().map_while(|it| *it).take_while(is_alike).count();
        (count >= MERGED_AT_LEAST).then_some(first..first + count)
    };
    let slacks: &[u64] = if sizes.len() > MANY_RUNS { &[6, 64, 1 << 16] } else { &[6] };
    slacks.iter().find_map(|slack| (0..sizes.len()).find_map(|first| stretch(first, *slack)))
}

/// An owner's `term` is the version at which it took the book. No run of an earlier term can be linked
/// after that.
pub fn run_path(book: &FilePath, term: Version, number: u64) -> Result<FilePath, Cause> {
    format!("{}{term}-{number}", folder::runs(book)).parse()
}

impl Job {
    /// Deleted keys are left out if nothing lies beneath the `layers`.
    pub fn start(library: &Library, path: FilePath, layers: Layers, is_bottom: bool) -> Self {
        let (store, cache) = (library.store.clone(), library.cache.clone());
        let replaces = layers.runs.iter().map(|it| it.listing.id).collect();
        let writing = async move {
            let (mut writer, mut walk) =
                (Writer::new(store.files(), path), layers.walk(&[], space::END, true));
            while let Some((key, value)) = walk.next().await? {
                if !(is_bottom && value.is_empty()) && writer.push(&key, &value) {
                    writer.end_section().await?;
                }
            }
            writer.finish(store.rpc().env.random(), cache).await
        };
        let task = library.store.rpc().env.spawn(async { threads::run(writing).await? });
        Self { replaces, task: AbortOnDropHandle::new(task) }
    }

    pub fn has_ended(&self) -> bool {
        self.task.is_finished()
    }

    /// Waits for its run. There is none if no entry was left.
    pub async fn finish(self) -> Result<Option<Arc<Run>>> {
        self.task.await.ok().flatten().ok_or(Cause::from(ActorGone))?
    }
}

/// A name of another form is no run of this build's, and may be a later release's file.
fn is_run_before(name: &str, next: (Version, u64)) -> bool {
    let Some((term, number)) = name.split_once('-') else { return false };
    match (term.parse(), number.parse::<u64>()) {
        (Ok(term), Ok(number)) => (Version(term), number) < next,
        _ => false,
    }
}

/// Removes the runs that were begun before `next` and are not `linked`, and so never will be.
pub fn sweep(library: &Library, book: &FilePath, next: (Version, u64), linked: BTreeSet<FilePath>) {
    let (files, folder) = (library.store.files().clone(), folder::runs(book));
    library.store.rpc().env.spawn(async move {
        let mut listing = files.list(&folder, true);
        while let Some(Listed::File(path, _)) = listing.try_next().await? {
            if is_run_before(&path.as_str()[folder.len()..], next) && !linked.contains(&path) {
                files.remove(&path).await.ok();
            }
        }
        Ok::<_, Cause>(())
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_growing_book_has_few_runs_and_copies_each_entry_a_few_times() {
        let (mut sizes, mut copied, mut most) = (Vec::new(), 0, 0);
        for flush in 0..10_000 {
            sizes.insert(0, Some(90 + flush % 21));
            while let Some(range) = worth_merging(&sizes) {
                let sum: u64 = sizes.drain(range.clone()).flatten().sum();
                sizes.insert(range.start, Some(sum));
                copied += sum;
            }
            most = most.max(sizes.len());
        }
        assert!(most <= MANY_RUNS && copied < 8 * 1_000_000, "{most} runs, {copied} copied");
    }

    #[test]
    fn a_sweep_takes_only_the_names_of_earlier_runs() {
        let is_swept = |name: &str| is_run_before(name, (Version(5), 2));
        assert_eq!(["4-9", "5-1", "5-2", "6-1"].map(is_swept), [true, true, false, false]);
        assert_eq!(["index", "4-1.filter", "v2-1"].map(is_swept), [false; 3]);
    }

    #[test]
    fn runs_that_are_being_merged_are_neither_taken_nor_passed_over() {
        let small = Some(1);
        assert_eq!(worth_merging(&[small, small, None, small, small]), None);
        assert_eq!(worth_merging(&[small, None, small, small, small, small]), Some(2..6));
    }
}

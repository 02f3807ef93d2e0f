//! What a table's first live home does unasked: it compacts, trims the log, and removes the segments
//! that no base has or could still get (G7). The same turns drop idle keepers and prune lineage.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use dunlin_dag::threads;
use dunlin_gossip::{Supervisor, codec, seam::Timestamp};
use dunlin_placement::{Attributes, Condition, Error as Cause, FilePath, Listed, Summary};
use futures::TryStreamExt;
use parking_lot::Mutex;
use ractor::{Actor, ActorProcessingErr, ActorRef};
use tokio::{sync::Semaphore, time::Instant};
use tokio_util::task::AbortOnDropHandle;

use super::{Position, Segment, compact, keeper::Keepers, log::Commit};
use crate::{
    Error,
    catalog::{self, Catalog, ObjectId, Table, lineage},
};

const FOLDER: &str = "/.dunlin/segments/";
const TURN_EVERY: Duration = Duration::from_secs(1);
/// How long a table waits that has failed, or is another node's to look after.
const RETRY_AFTER: Duration = Duration::from_secs(5);
/// A compaction holds its table's log in memory.
const TABLES_AT_ONCE: usize = 4;

/// A base is swapped in only in the place of one at an earlier position. So a segment that is named
/// after a position can no longer be linked once the base has reached that without it.
pub fn segment_path(table: &Table, position: Position, nonce: u64) -> Result<FilePath, Cause> {
    format!("{}{}-{}-{nonce:x}", folder_of(&table.file.path), table.id, position.0).parse()
}

fn folder_of(table: &FilePath) -> String {
    format!("{FOLDER}{}/", table.as_str().trim_start_matches(catalog::FOLDER))
}

/// The table's id and the position that [`segment_path`] has put in a name.
fn named_after(segment: &FilePath) -> Option<(ObjectId, Position)> {
    let (id, rest) = segment.as_str().rsplit('/').next()?.strip_prefix('D')?.split_once('-')?;
    let (position, nonce) = rest.split_once('-')?;
    u64::from_str_radix(nonce, 16).ok()?;
    Some((ObjectId(u64::from_str_radix(id, 16).ok()?), Position(position.parse().ok()?)))
}

fn is_dead(segment: &FilePath, table: &Table) -> bool {
    named_after(segment).is_some_and(|(id, position)| {
        id != table.id || table.base().is_ok_and(|base| position <= base.position)
    })
}

fn linked(table: &Option<Arc<Table>>) -> BTreeSet<FilePath> {
    let segments = table.iter().filter_map(|it| it.base().ok()).flat_map(|base| &base.segments);
    segments.map(|it| it.pin.path().clone()).collect()
}

/// Returns the table at `path`, and when the oldest segment was written that may yet be linked.
async fn remove_dead_segments(
    catalog: &Catalog,
    path: &FilePath,
) -> Result<(Option<Arc<Table>>, Option<Timestamp>), Error> {
    let (files, mut oldest) = (catalog.store.files(), None);
    // In this order: a segment is written only for a table that exists.
    let segments: Vec<_> = files.list(&folder_of(path), true).try_collect().await?;
    let table = catalog.read(path).await?;
    let linked = linked(&table);
    for segment in segments {
        match segment {
            // A name of another form may be a later release's.
            Listed::File(path, _) if linked.contains(&path) || named_after(&path).is_none() => {}
            Listed::File(path, file) if table.as_ref().is_some_and(|it| !is_dead(&path, it)) => {
                oldest = Some(oldest.map_or(file.modified, |it| file.modified.min(it)))
            }
            Listed::File(path, _) => match files.remove(&path).await {
                Ok(_) | Err(Cause::NotFound) => {}
                Err(error) => return Err(error.into()),
            },
            Listed::Folder(_) => {}
        }
    }
    Ok((table, oldest))
}

/// Returns how soon there will be more to do, if nobody writes meanwhile.
async fn tend(
    catalog: Arc<Catalog>,
    path: FilePath,
    heard_of: BTreeSet<FilePath>,
) -> Result<Option<Duration>, Error> {
    let (store, files) = (&catalog.store, catalog.store.files());
    let table = catalog.read(&path).await?;
    let (table, stray_since) = match heard_of.is_subset(&linked(&table)) {
        true => (table, None),
        false => remove_dead_segments(&catalog, &path).await?,
    };
    let Some((table, mutable)) = table.as_ref().and_then(|it| Some((it, it.mutable()?))) else {
        return Ok(None);
    };
    let (settings, file, base) = (&store.ring().settings, table.file.summary, &mutable.base);
    let left = |since: Timestamp, span| store.rpc().env.now().until(since.plus(span));

    let extent_bytes = u64::from(settings.extent_bytes);
    let worth_it = (base.segments.iter().map(Segment::bytes).sum::<u64>() / 4)
        .clamp(extent_bytes / 16, extent_bytes / 2);
    let until_quiet = (file.start < file.size).then(|| left(file.modified, settings.gc_after));
    let until_abandoned = stray_since
        .or(mutable.is_loading.then_some(file.modified))
        .map(|it| left(it, settings.job_retention.max(settings.lease())));
    if file.start < base.horizon.0 {
        files.trim_if(&path, base.horizon.0, Condition::IfLabelled(table.file.labelled)).await?;
    } else if file.size - base.position.0 >= worth_it {
        compact(store, table.clone(), false).await?;
    } else if until_quiet == Some(Duration::ZERO) {
        compact(store, table.clone(), true).await?;
    } else if until_abandoned == Some(Duration::ZERO) && mutable.is_loading {
        files.remove_if(&path, Condition::IfVersion(file.version)).await?;
    } else if until_abandoned == Some(Duration::ZERO) && until_quiet.is_none() {
        // Its writer has died. A commit of nothing has the base move past its segments.
        let nothing =
            files.payload(&path, &codec::encode(&Commit::default()), Attributes::default()).await?;
        files.append_after(&path, nothing, file.version).await?;
    } else {
        return Ok(until_quiet.or(until_abandoned));
    }
    Ok(Some(Duration::ZERO))
}

/// What this node has heard of one table.
#[derive(Default)]
struct Heard {
    exists: bool,
    segments: BTreeSet<FilePath>,
    due: Option<Instant>,
}

#[derive(Clone)]
struct Upkeep {
    catalog: Arc<Catalog>,
    keepers: Arc<Keepers>,
    tables: Arc<Mutex<BTreeMap<FilePath, Heard>>>,
    slots: Arc<Semaphore>,
}

pub async fn start(
    catalog: &Arc<Catalog>,
    supervisor: &Supervisor,
    keepers: Arc<Keepers>,
) -> Result<(), Cause> {
    let slots = Arc::new(Semaphore::new(TABLES_AT_ONCE));
    let upkeep = Upkeep { catalog: catalog.clone(), keepers, tables: Arc::default(), slots };
    for folder in [catalog::FOLDER, FOLDER] {
        let tables = upkeep.tables.clone();
        catalog
            .store
            .observe(folder, move |path, file| hear(&mut tables.lock(), path, file))
            .await?;
    }
    supervisor.keep("dataframes", upkeep).await?;
    Ok(())
}

fn hear(tables: &mut BTreeMap<FilePath, Heard>, path: FilePath, file: Option<Summary>) {
    let owner = path.as_str().strip_prefix(FOLDER).and_then(|it| it.split('/').next());
    let table = owner.and_then(|name| catalog::path_of(name).ok()).unwrap_or(path.clone());
    let heard = tables.entry(table.clone()).or_default();
    match (owner, file) {
        (None, _) => heard.exists = file.is_some(),
        (Some(_), Some(_)) if named_after(&path).is_none() => {}
        (Some(_), Some(_)) => _ = heard.segments.insert(path.clone()),
        (Some(_), None) => _ = heard.segments.remove(&path),
    }
    heard.due = Some(Instant::now());
    if !heard.exists && heard.segments.is_empty() {
        tables.remove(&table);
    }
}

/// What upkeep has under way, each in a task of its own so that none waits for one that is stuck.
struct Chores {
    tending: BTreeMap<FilePath, AbortOnDropHandle<()>>,
    pruning: Option<AbortOnDropHandle<()>>,
    /// When lineage was last pruned.
    pruned: Instant,
}

impl Upkeep {
    /// A table has at most one task.
    fn turn(&self, tending: &mut BTreeMap<FilePath, AbortOnDropHandle<()>>) {
        tending.retain(|_, task| !task.is_finished());
        let now = Instant::now();
        for (path, heard) in self.tables.lock().iter_mut() {
            if tending.contains_key(path) || heard.due.take_if(|due| *due <= now).is_none() {
                continue;
            }
            if self.catalog.store.files().is_first_home(path) {
                let task = self.clone().look_after(path.clone(), heard.segments.clone());
                tending.insert(path.clone(), AbortOnDropHandle::new(tokio::spawn(task)));
            } else {
                heard.due = Some(now + RETRY_AFTER);
            }
        }
    }

    async fn look_after(self, path: FilePath, segments: BTreeSet<FilePath>) {
        let Ok(_slot) = self.slots.acquire().await else { return };
        let outcome = threads::run(tend(self.catalog.clone(), path.clone(), segments)).await;
        let again = outcome.unwrap_or_else(|panic| Err(panic.into())).unwrap_or_else(|error| {
            tracing::debug!(%path, %error, "a dataframe's upkeep must wait");
            Some(RETRY_AFTER)
        });
        let mut tables = self.tables.lock();
        if let (Some(wait), Some(heard)) = (again, tables.get_mut(&path)) {
            heard.due = heard.due.or(Instant::now().checked_add(wait));
        }
    }
}

impl Actor for Upkeep {
    type Msg = ();
    type State = Chores;
    type Arguments = ();

    async fn pre_start(&self, myself: ActorRef<()>, (): ()) -> Result<Chores, ActorProcessingErr> {
        myself.send_after(TURN_EVERY, || ());
        Ok(Chores { tending: BTreeMap::new(), pruning: None, pruned: Instant::now() })
    }

    async fn handle(
        &self,
        myself: ActorRef<()>,
        (): (),
        chores: &mut Chores,
    ) -> Result<(), ActorProcessingErr> {
        self.keepers.drop_idle();
        self.turn(&mut chores.tending);
        if chores.pruned.elapsed() > self.catalog.store.ring().settings.lease()
            && chores.pruning.as_ref().is_none_or(|task| task.is_finished())
        {
            let catalog = self.catalog.clone();
            chores.pruned = Instant::now();
            chores.pruning = Some(AbortOnDropHandle::new(tokio::spawn(async move {
                if let Err(error) = lineage::prune(&catalog).await {
                    tracing::debug!(%error, "lineage was not pruned");
                }
            })));
        }
        myself.send_after(TURN_EVERY, || ());
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_name_of_the_known_form_is_taken_for_a_segment() {
        let read = |name: String| named_after(&format!("{FOLDER}t/{name}").parse().unwrap());
        let id = ObjectId(0xab);
        assert_eq!(read(format!("{id}-12-ff")), Some((id, Position(12))));
        for rest in ["", "-12", "-x-ff", "-12-ff.index"] {
            assert_eq!(read(format!("{id}{rest}")), None);
        }
    }
}

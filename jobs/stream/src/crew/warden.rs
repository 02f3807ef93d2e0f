//! What one node does about one name, for as long as that has fragments, a stream or garbage.

use std::{sync::Arc, time::Duration};

use dunlin_dag::threads;
use dunlin_placement::{Error as Cause, FilePath, Generation, Version};
use dunlin_query::{
    Table,
    stream::{Kind, path_of},
};
use futures::FutureExt;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::task::AbortOnDropHandle;

use super::{Crew, TURN, manager::Manager};
use crate::{Result, folder, fragment, plan::is_endless};

const TEND_EVERY: Duration = Duration::from_millis(500);
/// A book that nobody has written for so long is not in use on another node.
const LEFT_AFTER: Duration = Duration::from_secs(2);

#[derive(Default)]
struct Warden {
    table: Option<Arc<Table>>,
    /// What this node had heard of the table's file when it last read it. `None` before that.
    read_at: Option<Option<(Generation, Version)>>,
    manager: Manager,
    /// Work that must not hold up the manager.
    chore: Option<AbortOnDropHandle<Option<()>>>,
    /// The version of a stream's book, and when this node first heard of that.
    written: Option<(Version, Instant)>,
}

impl Crew {
    pub(super) async fn ward(self, name: String) {
        let (mut warden, Ok(path)) = (Warden::default(), path_of(&name)) else { return };
        loop {
            let began = Instant::now();
            match warden.turn(&self, &name, &path).await {
                Ok(false) => return,
                Ok(true) => {}
                Err(error) => tracing::debug!(table = name, %error, "its managing must wait"),
            }
            sleep_until(began + TURN).await;
        }
    }

    /// Removes those of `paths` that are garbage by the catalog as it is after they were heard of.
    async fn sweep(self, table: FilePath, paths: Vec<FilePath>) -> Result<()> {
        let table = self.client.catalog.read(&table).await?;
        for path in
            paths.iter().filter(|it| folder::is_garbage(it, table.as_deref().map(|it| &**it)))
        {
            match self.client.store().files().remove(path).await {
                Ok(_) | Err(Cause::NotFound) => {}
                Err(cause) => return Err(cause.into()),
            }
        }
        Ok(())
    }
}

impl Warden {
    async fn refresh(&mut self, crew: &Crew, path: &FilePath) -> Result<()> {
        // A dataframe's file changes with each commit, and no manager needs to know.
        let is_altered =
            self.table.as_ref().is_none_or(|it| it.kind() == Kind::Query || it.is_loading());
        let heard = crew.heard.file(path).map(|it| (it.generation, it.version));
        let generation = |it: Option<(Generation, Version)>| it.map(|it| it.0);
        if self.read_at.is_none_or(|known| {
            generation(known) != generation(heard) || is_altered && known != heard
        }) {
            let table = crew.client.catalog.read(path).await?;
            if table.as_ref().map(|it| it.id) != self.table.as_ref().map(|it| it.id) {
                *self = Self::default();
            }
            (self.table, self.read_at) = (table, Some(heard));
        }
        Ok(())
    }

    fn begin(&mut self, crew: &Crew, chore: impl Future<Output = Result<()>> + Send + 'static) {
        let chore = chore.then(async |outcome| {
            outcome.unwrap_or_else(|error| tracing::debug!(%error, "a stream's upkeep must wait"));
            sleep(TEND_EVERY).await;
        });
        self.chore = Some(AbortOnDropHandle::new(crew.client.store().rpc().env.spawn(chore)));
    }

    /// Returns whether it is still needed.
    async fn turn(&mut self, crew: &Crew, name: &str, path: &FilePath) -> Result<bool> {
        let mut garbage = crew.heard.files_in(&folder::of_name(name));
        self.refresh(crew, path).await?;
        let (store, table) = (crew.client.store(), self.table.clone());
        match table.clone().filter(|it| is_endless(it.kind())) {
            Some(table) => crew.known.lock().insert(name.into(), table),
            None => crew.known.lock().remove(name),
        };
        garbage.retain(|it| folder::is_garbage(it, table.as_deref().map(|it| &**it)));
        let (has_garbage, is_free) =
            (!garbage.is_empty(), self.chore.as_ref().is_none_or(|it| it.is_finished()));
        let is_sweeping = has_garbage && store.files().is_first_home(path);
        if is_sweeping && is_free {
            self.begin(crew, crew.clone().sweep(path.clone(), garbage));
        }
        let Some(table) = table else { return Ok(has_garbage) };
        let log = folder::log(&table)?;
        let version = crew.heard.file(&log).map(|it| it.version);
        if version.is_none() && !is_endless(table.kind()) {
            return Ok(has_garbage);
        } else if let Some((stream, version)) = table.stream().zip(version)
            && is_free
            && !is_sweeping
            && store.files().is_first_home(&log)
        {
            self.written.take_if(|(known, _)| *known != version);
            let is_left =
                self.written.get_or_insert((version, Instant::now())).1.elapsed() > LEFT_AFTER;
            let tending = crew.keepers.clone().tend(
                table.clone(),
                version,
                is_left && stream.history.is_some(),
            );
            self.begin(crew, async { threads::run(tending).await? });
        }
        if !fragment::fragments(&table)?.is_empty() {
            self.manager.turn(crew, &table).await?;
        }
        Ok(true)
    }
}

//! Carrying out a script's statements in their order.
//!
//! Queries and outputs wait, so that they can be one job. A statement that changes a table first has
//! those before it run, and is then carried out by itself: it is a transaction, unless it is part of one.

use std::sync::Arc;

use dunlin_dag::{Failure, Job, JobId, Report};
use dunlin_placement::Error as Cause;

use super::{Inputs, Request, Started, Tables, compile::compile, title::title};
use crate::{
    Error,
    bind::{Binder, Bound, Delivery, Purpose, Scope, Tokens, Unbound},
    catalog::lineage::Lineage,
    frame::Attempts,
    plan::here::Local,
    script::Role,
    source::Origin,
};

/// One script while it is carried out.
pub(super) struct Run<'a> {
    pub origin: Arc<Origin>,
    pub scope: Scope<'a>,
    /// The answer so far.
    pub settled: Tables,
    /// To be recorded if the current transaction commits.
    pub lineage: Vec<Lineage>,
    /// Whether the current statement is a transaction by itself.
    pub is_alone: bool,
    title: String,
    is_detached: bool,
}

pub async fn run(
    origin: Arc<Origin>,
    request: Request,
    is_detached: bool,
) -> Result<Started, Error> {
    let (mut binder, text) = (Binder::new(origin.clone()), request.text.clone());
    let (scope, statements) = Scope::open(&mut binder, request, Unbound::Refused).await?;
    let has_effects = statements.iter().any(|it| Role::of(it).has_effect());
    if has_effects {
        scope.proofread(&statements)?;
    }
    let (title, (settled, lineage)) = (title(&text, &statements), Default::default());
    let mut run = Run { origin, scope, settled, lineage, is_alone: true, title, is_detached };

    let outcome = run.statements(&statements).await;
    let Run { origin, scope, mut settled, title, .. } = run;
    let last = async {
        start(
            &origin,
            &title,
            outcome.and_then(|()| scope.finish(!has_effects))?,
            &mut settled,
            is_detached,
        )
        .await
    };
    let job = last
        .await
        .map_err(|error| if settled.has_changes { error.after_changes() } else { error })?;
    Ok(Started { job, inputs: Inputs { origin: Some(origin), settled } })
}

/// Starts a job, unless there is nothing to compute. Then whatever is known goes to `settled`.
async fn start(
    origin: &Arc<Origin>,
    title: &str,
    mut bound: Bound,
    settled: &mut Tables,
    is_detached: bool,
) -> Result<Option<Job>, Error> {
    if !is_detached && bound.deliveries.iter().all(|it| matches!(it.purpose, Purpose::Known(..))) {
        if let Some(Delivery { purpose: Purpose::Known(schema, batches), .. }) =
            bound.deliveries.pop()
        {
            settled.add_held(schema, batches);
        }
        settled.warn(std::mem::take(&mut *origin.findings.lock()).warnings());
        return Ok(None);
    }
    let id = JobId(origin.store.rpc().env.random());
    let graph = compile(origin.clone(), id, title.into(), bound, is_detached).await?;
    Ok(Some(Job::submit(&origin.store, id, graph).await?))
}

impl Run<'_> {
    async fn statements(&mut self, mut rest: &[Tokens]) -> Result<(), Error> {
        while let Some(first) = rest.first().map(|it| Role::of(it)) {
            let is_end = |it: &Tokens| {
                first != Role::Begin || matches!(Role::of(it), Role::Commit | Role::Rollback)
            };
            let unit =
                rest.split_off(..=rest.iter().position(is_end).unwrap_or(0)).unwrap_or_default();
            // What follows may name the dataframe.
            if first.has_effect() || self.awaits_a_dataframe() {
                self.deliver().await?;
            }
            self.transact(unit).await?;
        }
        Ok(())
    }

    /// Whether the last statement makes an immutable dataframe, whose job has yet to run.
    fn awaits_a_dataframe(&mut self) -> bool {
        self.scope.last_delivery().is_some_and(|it| matches!(it.purpose, Purpose::Dataframe(_)))
    }

    /// Counts the rows that a statement has changed, and keeps what they were made of.
    pub fn note_changes(&mut self, count: u64, lineage: Lineage) {
        *self.settled.changed_rows.get_or_insert(0) += count;
        if count > 0 && !lineage.sources.is_empty() {
            self.lineage.push(lineage);
        }
    }

    /// Runs a job to its end, if one is needed.
    pub async fn compute(
        &mut self,
        bound: Bound,
    ) -> Result<Option<(Tables, Arc<(Job, Report)>)>, Error> {
        let Some(job) = start(&self.origin, &self.title, bound, &mut self.settled, false).await?
        else {
            return Ok(None);
        };
        let report = match job.wait(|_| {}).await {
            Ok(report) => report,
            Err(failure) => {
                return Err(match self.origin.explain(failure).await {
                    Failure::Swarm(cause) => cause.into(),
                    Failure::Conflict(cause) => Error::Conflict(cause),
                    other => Error::Failed(other.to_string()),
                });
            }
        };
        let (tables, job) =
            (Tables::of_job(&job, &report, Some(&self.origin)).await?, Arc::new((job, report)));
        Ok(Some((tables.holding(&job), job)))
    }

    /// Runs the queries and outputs that have waited.
    async fn deliver(&mut self) -> Result<(), Error> {
        let bound = self.scope.take_deliveries();
        let writes =
            |it: &Delivery| matches!(it.purpose, Purpose::Dataframe(_)) || !it.targets().is_empty();
        let has_writes = bound.deliveries.iter().any(writes);
        if let Some((tables, _)) = self.compute(bound).await? {
            self.settled.has_changes |= has_writes;
            self.settled.add(tables);
            self.origin.forget_files();
        }
        Ok(())
    }

    /// `unit` is one statement, or all from `BEGIN` to its end. It is run until it meets no conflict.
    async fn transact(&mut self, unit: &[Tokens]) -> Result<(), Error> {
        let (origin, mut attempts) = (self.origin.clone(), Attempts::default());
        loop {
            let before = (self.scope.mark(), self.settled.clone());
            origin.tables.start_afresh(Some(attempts.claim)).await;
            (self.is_alone, self.lineage) = (unit.len() == 1, Vec::new());
            let error = match self.attempt(unit).await {
                Ok(()) => break,
                Err(
                    error @ (Error::Conflict(_)
                    | Error::Swarm(Cause::Unknown(_) | Cause::Unavailable(_))),
                ) => {
                    origin.tables.discard().await;
                    error
                }
                // It may be down to a stale read, or to a definition that is out of date.
                Err(error) => origin.tables.abandon().await.err().unwrap_or(error),
            };
            attempts
                .after(error, &origin.tables.catalog, origin.tables.written().as_deref())
                .await?;
            self.scope.go_back(before.0);
            self.settled = before.1;
        }
        let is_deferred = self.awaits_a_dataframe();
        let ending = unit.last().map_or(Role::Other, |it| Role::of(it));
        self.settled.has_changes |= ending.has_effect() && ending != Role::Rollback && !is_deferred;
        for lineage in &self.lineage {
            if let Err(error) = lineage.record(&origin.tables.catalog).await {
                self.settled.warn(vec![format!(
                    "the rows were changed, and their lineage was not recorded: {error}"
                )]);
            }
        }
        if Role::of(&unit[0]).has_effect() || origin.tables.has_read().await {
            origin.tables.start_afresh(None).await;
        }
        Ok(())
    }

    async fn attempt(&mut self, unit: &[Tokens]) -> Result<(), Error> {
        let changed_before = self.settled.changed_rows;
        for tokens in unit {
            match Role::of(tokens) {
                Role::Begin | Role::Commit => {}
                Role::Rollback => {
                    (self.settled.changed_rows, self.lineage) = (changed_before, Vec::new());
                    return self.origin.tables.abandon().await;
                }
                _ => self.statement(tokens.clone()).await?,
            }
        }
        self.origin.tables.commit().await
    }

    async fn statement(&mut self, tokens: Tokens) -> Result<(), Error> {
        let at = tokens[0].span.start;
        let outcome = match self.scope.bind(tokens).await? {
            Some(effect) => self.carry_out(effect).await,
            None => self.look_up().await,
        };
        outcome.map_err(|error| self.scope.place(at, error))?;
        if !self.is_alone {
            // A query in a transaction sees the changes before it, and none after.
            self.deliver().await?;
        }
        Ok(())
    }

    /// Answers the query that has just been bound, if that takes no job.
    async fn look_up(&mut self) -> Result<(), Error> {
        let last = self.scope.last_delivery().filter(|it| it.is_only_shown() && !self.is_detached);
        let Some(rowset) = last
            .map(|it| it.rowset.clone())
            .filter(|it| !it.sources.iter().any(|it| it.name.is_none()))
        else {
            return Ok(());
        };
        if let Some(local) = Local::of(&rowset)?.filter(|it| it.reads_a_table) {
            let (schema, batches) = local.run(&self.scope.session, &rowset.schema).await?;
            if let Some(last) = self.scope.last_delivery() {
                last.purpose = Purpose::Known(schema, batches);
            }
        }
        Ok(())
    }
}

//! `CREATE STREAM`.

use std::time::Duration;

use arrow::datatypes::{DataType, TimeUnit};
use dunlin_placement::FilePath;

use super::{Effect, Scope, define::stored_schema, tables::Opening, windows::tick_nanos};
use crate::{
    Error,
    catalog::{Body, Kind},
    cell::type_name,
    options::{self, Options},
    script::{ColumnSpec, Creation, Name, Using},
    stream::{Inflow, Stream},
};

const MAX_SOURCES: usize = 1000;
const MAX_SOURCE_BYTES: usize = 128;
pub const DEFAULT_HISTORY: Duration = Duration::from_secs(24 * 3600);

/// An option that is a span of time, in `unit`, or with none a count.
fn ticks(options: &mut Options, name: &'static str, unit: Option<TimeUnit>) -> Option<i64> {
    options.take(name, |text| match unit {
        None => text
            .parse()
            .ok()
            .filter(|it| *it > 0)
            .ok_or("a count, since TIME is a sequence number".into()),
        Some(unit) => {
            let ticks = options::duration(text)?.as_nanos() / tick_nanos(unit) as u128;
            i64::try_from(ticks).map_err(|_| "shorter".into())
        }
    })
}

impl Scope<'_> {
    /// It gives `columns` those of the file, if there are none.
    async fn inflow(
        &mut self,
        (path, using): (Name, Option<Using>),
        columns: &mut Vec<ColumnSpec>,
    ) -> Result<Inflow, Error> {
        let (at, name) = (path.at, using.as_ref().map(|it| it.name.text.clone()));
        let options = using.iter().flat_map(|it| it.options.given()).collect();
        let extractor = self.extractor(using, !columns.is_empty()).await?;
        let file: FilePath =
            path.text.parse().map_err(|error| self.mistake(at, format!("{error}")))?;
        if path.text.contains(['*', '?', '[', '{', '\\']) {
            return Err(self.mistake(at, "a stream follows one file, and this is a glob"));
        }
        self.binder.origin.grant.may_read(file.as_str()).map_err(|denied| denied.within(&file))?;
        let code = extractor.code.clone();
        if code.is_some() {
            self.check_produced(&Vec::from_iter(
                columns.iter().map(|it| (it.at, it.field.clone())),
            ))?;
        }
        let declared = columns.iter().map(|it| it.field.clone().with_nullable(true)).collect();
        if columns.is_empty() || self.binder.origin.file(&path.text).await?.is_some() {
            let opening = Opening::of_paths(vec![path.text], extractor, declared, false);
            let schema = self.open_all(vec![(at, opening)]).await?.remove(0).schema();
            let found = schema.fields().iter().map(|it| (**it).clone().with_nullable(true));
            let found = found.map(|field| ColumnSpec { at, field, default: None });
            columns.extend(columns.is_empty().then_some(found).into_iter().flatten());
        }
        Ok(Inflow { path: file, extractor: name, options, code })
    }

    fn sources(&self, names: Vec<Name>) -> Result<Vec<String>, Error> {
        let mut sources = Vec::new();
        for Name { at, text } in names {
            if sources.len() == MAX_SOURCES || !(1..=MAX_SOURCE_BYTES).contains(&text.len()) {
                return Err(self.mistake(at, format!("a stream has up to {MAX_SOURCES} sources, with names of 1 to {MAX_SOURCE_BYTES} bytes")));
            } else if sources.contains(&text) {
                return Err(self.mistake(at, format!("`{text}` is named twice")));
            }
            sources.push(text);
        }
        Ok(sources)
    }

    pub(super) async fn stream(
        &mut self,
        mut creation: Creation,
        time_name: Name,
        sources: Vec<Name>,
        inflow: Option<(Name, Option<Using>)>,
    ) -> Result<Option<Effect>, Error> {
        let Some((mut definition, condition)) =
            self.begin_definition(&mut creation, Kind::Stream).await?
        else {
            return Ok(None);
        };
        let Creation { name, mut columns, primary_key, partition_key, mut options, .. } = creation;
        let inflow = match inflow {
            Some(inflow) => Some(self.inflow(inflow, &mut columns).await?),
            None => None,
        };
        if let Some(column) = partition_key.first() {
            return Err(self.mistake(column.at, "a stream is not partitioned; its queries are"));
        } else if columns.is_empty() {
            return Err(self.mistake(
                name.at,
                "a stream names its columns, as in (time TIMESTAMP, id BIGINT)",
            ));
        } else if let Some(column) = columns.iter().find(|it| it.default.is_some()) {
            return Err(self.mistake(column.at, "a stream's columns have no defaults"));
        }
        self.check_event_columns(columns.iter().map(|it| (it.at, &it.field)))?;
        let key = self.key_columns(&primary_key, &mut columns)?;
        let time = self.column_in(&time_name, columns.iter().map(|it| it.field.name().as_str()))?;
        columns[time].field.set_nullable(false);
        let mut fields = Vec::new();
        for column in columns {
            fields.push(self.column(column).await?.0);
        }
        let unit = match fields[time].data_type() {
            DataType::Timestamp(unit, _) => Some(*unit),
            whole if whole.is_signed_integer() => None,
            other => {
                let (name, kind) = (&time_name.text, type_name(other));
                return Err(self.mistake(
                    time_name.at,
                    format!("`{name}` is a {kind}, and TIME is a timestamp or a sequence number"),
                ));
            }
        };
        let (window, retention) =
            (ticks(&mut options, "window", unit), ticks(&mut options, "retention", unit));
        let as_long = |ticks: i64| match unit {
            Some(unit) => Duration::from_nanos(ticks.saturating_mul(tick_nanos(unit)) as u64),
            None => DEFAULT_HISTORY,
        };
        let history = options.take("history", options::duration).or(retention.map(as_long));
        let allows_edge = options.flag("edge").unwrap_or(false);
        let min_sample = options.take("min_sample", |text| {
            let share = text.parse().ok().filter(|it| (0.01..=1.0).contains(it));
            let share = share.ok_or("a share from 0.01 to 1")?;
            allows_edge.then_some(share).ok_or("given with edge = true".into())
        });
        self.finish_options(options)?;
        if window > retention && retention.is_some() {
            return Err(self.mistake(name.at, "its retention is shorter than its window, so events that are usual would be refused"));
        }
        let (sources, window) = (self.sources(sources)?, window.unwrap_or(0));
        definition.schema = stored_schema(fields)?.1;
        definition.body = Body::Stream(Stream {
            key,
            time,
            sources,
            window,
            retention,
            history,
            inflow,
            allows_edge,
            min_sample: min_sample.unwrap_or(1.0),
        });
        Ok(Some(Effect::Create(definition.into(), condition, None)))
    }
}

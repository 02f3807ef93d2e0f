//! `CREATE DATASET`: its locations are tried, and its files sampled, before it is registered.

use dunlin_placement::Error as Cause;

use super::{Effect, Scope, define::stored_schema, tables::Opening};
use crate::{
    Error,
    catalog::{Body, Dataset, Extraction, Kind, Reach},
    ipc,
    options::Options,
    outside::{self, Bucket, Site, folder, split_url},
    script::{Creation, Name, Using},
};

const MAX_LOCATIONS: usize = 100;

impl Scope<'_> {
    async fn locations(
        &self,
        names: &[Name],
        options: &mut Options,
    ) -> Result<Vec<outside::Location>, Error> {
        let (origin, mut locations) = (&self.binder.origin, Vec::new());
        let root_of = |it: &Name| split_url(&it.text).0.to_lowercase();
        let bucket = names
            .iter()
            .any(|it| root_of(it).starts_with("s3://"))
            .then(|| Bucket::described(options));
        for name @ Name { at, text } in names {
            let (root, path) = split_url(text);
            let site = match (root_of(name).split_once("://"), &bucket) {
                _ if locations.len() == MAX_LOCATIONS => {
                    Err(format!("a dataset has at most {MAX_LOCATIONS} locations").into())
                }
                (None, _) => Ok(Site::Script),
                _ if origin.grant.key.is_some() => Err(Cause::Denied(
                    "only the holder of the swarm secret may register an outside location".into(),
                )
                .into()),
                (Some(("s3", _)), Some(bucket)) => bucket
                    .clone()
                    .and_then(|it| it.named(&root["s3://".len()..]))
                    .map(|it| Site::Bucket(it.into(), None))
                    .map_err(Error::from),
                (Some(("file", _)), _) => folder::settle(&origin.store, text).await,
                _ => Err(Error::Failed(
                    "a location is a path, s3://BUCKET/PATH or file:///PATH".into(),
                )),
            };
            let text = if root.is_empty() {
                format!("/{}", path.strip_prefix('/').unwrap_or(path))
            } else {
                text.clone()
            };
            locations.push(outside::Location {
                text,
                site: site.map_err(|error| self.place(*at, error))?,
            });
        }
        Ok(locations)
    }

    pub(super) async fn dataset(
        &mut self,
        mut creation: Creation,
        names: Vec<Name>,
        using: Option<Using>,
    ) -> Result<Option<Effect>, Error> {
        let Some((mut definition, condition)) =
            self.begin_definition(&mut creation, Kind::Dataset).await?
        else {
            return Ok(None);
        };
        let Creation { name, columns, partition_key, mut options, .. } = creation;
        let (locations, origin) =
            (self.locations(&names, &mut options).await?, self.binder.origin.clone());
        self.finish_options(options)?;
        self.check_names(columns.iter().map(|it| (it.at, &it.field)))?;
        if let Some(column) =
            columns.iter().find(|it| it.default.is_some() || !it.field.is_nullable())
        {
            return Err(self.mistake(column.at, "a dataset's columns have only names and types"));
        }
        let extraction = using.as_ref().map(|Using { name, options }| {
            let lua = if self.is_lua(name) { self.lua.chunks.clone() } else { Vec::new() };
            Extraction { name: name.text.clone(), options: options.given(), lua }
        });
        let declared: Vec<_> = columns.into_iter().map(|it| (it.at, it.field)).collect();
        // Here its mistakes have their own places.
        if self.extractor(using, !declared.is_empty()).await?.code.is_some() {
            self.check_produced(&declared)?;
        }
        let (has_declared_columns, (schema, _)) =
            (!declared.is_empty(), stored_schema(declared.into_iter().map(|(_, it)| it))?);
        definition.body = Body::Dataset(Dataset {
            locations: locations.clone(),
            extraction,
            has_declared_columns,
        });
        definition.admit(&origin.grant, Reach::Write)?;

        let mut empty = Vec::new();
        for (location, Name { at, .. }) in locations.iter().zip(&names) {
            let found = origin.find_at(location).await.map_err(|error| self.place(*at, error))?;
            empty.extend(found.is_empty().then(|| format!("no file matches {}", location.text)));
            let lacking = |key: &&Name| {
                found.iter().any(|file| {
                    file.labels.iter().all(|(it, _)| !it.eq_ignore_ascii_case(&key.text))
                })
            };
            if let Some(Name { at, text }) = partition_key.iter().find(lacking) {
                return Err(self.mistake(
                    *at,
                    format!(
                        "the paths of {} do not give `{text}`: write {{{text}}} where they have it",
                        location.text
                    ),
                ));
            }
        }
        if empty.len() == locations.len() && !has_declared_columns {
            return Err(self.mistake(
                names[0].at,
                format!("{}; a dataset that has none yet must name its columns", empty[0]),
            ));
        }
        empty.into_iter().for_each(|remark| origin.findings.lock().remark(remark));
        let reading = self.reading(name.at, &definition, &schema, false).await?;
        let schema = self
            .open_all(vec![(names[0].at, Opening::Dataset(reading, locations, schema))])
            .await?
            .remove(0)
            .schema();
        let key = self.partition_columns(&partition_key, &schema, false)?;
        definition.partition_key =
            key.into_iter().map(|it| schema.field(it).name().clone()).collect();
        definition.schema = ipc::encode_schema(&schema)?;
        Ok(Some(Effect::Create(definition.into(), condition, None)))
    }
}

//! `OUTPUT`.

use std::sync::Arc;

use arrow::datatypes::Schema;
use dunlin_placement::FilePath;

use super::{Delivery, Purpose, Scope};
use crate::{
    Error, Format,
    cell::type_name,
    output::Outputter,
    script::{Location, Name, Output, Using},
    user::Role,
};

pub struct Target {
    pub path: FilePath,
    pub outputter: Outputter,
    /// With any, `path` is a folder.
    pub partition_by: Vec<usize>,
}

impl Target {
    fn overlaps(&self, other: &Self) -> bool {
        let holds = |folder: &Self, it: &Self| {
            !folder.partition_by.is_empty()
                && it.path.as_str().starts_with(&format!("{}/", folder.path))
        };
        self.path == other.path || holds(self, other) || holds(other, self)
    }
}

impl Scope<'_> {
    /// Those that become `folders` are left out of the files.
    pub(super) fn partition_columns(
        &self,
        names: &[Name],
        schema: &Schema,
        folders: bool,
    ) -> Result<Vec<usize>, Error> {
        let (fields, mut columns) = (schema.fields(), Vec::new());
        for name in names {
            let column = self.column_in(name, fields.iter().map(|it| it.name().as_str()))?;
            let cause = match fields[column].data_type() {
                _ if columns.contains(&column) => "it is named twice".into(),
                _ if folders && columns.len() + 1 == fields.len() => {
                    "no column would be left for the files".into()
                }
                unfit if unfit.is_nested() || !folders && unfit.is_floating() => {
                    format!("it is a {}", type_name(unfit))
                }
                _ => {
                    columns.push(column);
                    continue;
                }
            };
            return Err(
                self.mistake(name.at, format!("cannot partition by `{}`: {cause}", name.text))
            );
        }
        Ok(columns)
    }

    pub(super) async fn output(
        &mut self,
        at: Location,
        Output { rowset, path, using, partition_by: names }: Output,
    ) -> Result<(), Error> {
        if self.import_depth > 0 {
            return Err(
                self.mistake(at, "a script that is imported has no OUTPUT, and ends with EXPORT")
            );
        }
        let rowset = self.named_or_last(at, rowset.as_ref(), "OUTPUT")?;
        let partition_by = self.partition_columns(&names, &rowset.schema, true)?;
        let format = Format::of_path(&path.text).map_err(|cause| self.mistake(path.at, cause))?;
        let outputter = match using {
            None => Outputter::Format(format),
            Some(Using { name, mut options }) => {
                let built_in =
                    if self.is_lua(&name) { None } else { format.named(&name.text, &mut options) };
                let outputter = match built_in {
                    Some(format) => Outputter::Format(format),
                    None => Outputter::Code(
                        self.code(Role::Outputter, &name, &mut options, &Format::NAMES).await?,
                    ),
                };
                self.finish_options(options).map(|()| outputter)?
            }
        };
        let text = if names.is_empty() { &path.text } else { path.text.trim_end_matches('/') };
        if text.ends_with('/') {
            let warning = format!(
                "`{text}` is written as one file of that name; only PARTITION BY makes a folder"
            );
            self.binder.origin.findings.lock().remark(warning);
        }
        let target = Target {
            path: FilePath::writable(text)
                .map_err(|error| self.mistake(path.at, error.to_string()))?,
            outputter,
            partition_by,
        };
        self.binder
            .origin
            .grant
            .may_write(target.path.as_str())
            .map_err(|denied| denied.within(&target.path))?;
        if let Some(other) = self
            .binder
            .deliveries
            .iter()
            .flat_map(Delivery::targets)
            .find(|it| it.overlaps(&target))
        {
            return Err(self.mistake(path.at, format!("the script already writes {}", other.path)));
        }
        let is_same = |it: &mut Delivery| {
            Arc::ptr_eq(&it.rowset, &rowset) && matches!(it.purpose, Purpose::Rows(_))
        };
        let earlier = self
            .binder
            .deliveries
            .extract_if(.., is_same)
            .flat_map(|it| if let Purpose::Rows(all) = it.purpose { all } else { Vec::new() });
        let targets = earlier.chain([target]).collect();
        self.deliver(rowset, Purpose::Rows(targets));
        Ok(())
    }
}

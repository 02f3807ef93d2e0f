//! A table's files and columns.
//!
//! Its columns are those of a sample of its files. The others are opened only when a query turns
//! out to need them.

use std::{cmp::Reverse, collections::BTreeSet, fmt, sync::Arc};

use arrow::datatypes::{Field, Schema, SchemaRef};
use futures::{FutureExt, StreamExt, stream};
use tokio::sync::OnceCell;

use super::{
    Origin,
    columns::{self, counterpart},
    matches::Found,
};
use crate::{
    Error, Table,
    cell::{Doubt, Spelling, type_name},
    error::{excerpt, no_such, position_of},
    extract::{
        Attribute, Content, Examined, Extractor, FRONT_BYTES, Own, Supply, TableId, text::Text,
    },
};

const SAMPLED_FILES: usize = 64;
const SAMPLE_BYTES: u64 = 4 << 20;
pub(super) const OPENED_AT_ONCE: usize = 16;

/// What a script says of a table.
pub struct Reading {
    /// For messages and plans.
    pub name: String,
    pub partition_key: Vec<String>,
    pub extractor: Extractor,
    /// The columns that `EXTRACT` names, if it does.
    pub declared: Vec<Field>,
    /// Whether its statement has a `*`, and so would miss a column that the sample lacks.
    pub is_open: bool,
    /// If it is an immutable one.
    pub dataframe: Option<Arc<Table>>,
}

pub(super) struct Member {
    pub found: Found,
    examined: OnceCell<Examined>,
}

pub struct FileTable {
    pub(super) id: TableId,
    pub(super) origin: Arc<Origin>,
    pub(super) reading: Reading,
    pub(super) members: Vec<Member>,
    pub(super) schema: SchemaRef,
    /// The columns whose values are in the paths.
    pub(super) labels: BTreeSet<usize>,
}

impl fmt::Debug for FileTable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name())
    }
}

impl Member {
    pub fn label(&self, name: &str) -> Option<&Option<String>> {
        let labels = &self.found.labels;
        labels
            .iter()
            .rfind(|(it, _)| it == name)
            .or(labels.iter().rfind(|(it, _)| it.eq_ignore_ascii_case(name)))
            .map(|(_, it)| it)
    }

    pub fn examined(&self) -> Option<&Examined> {
        self.examined.get()
    }
}

impl Examined {
    fn fields(&self) -> impl Iterator<Item = &Field> + Clone {
        self.attributes.iter().map(|it| &it.field)
    }

    fn is_keyed(&self) -> bool {
        matches!(&self.content, Content::Text(text) if text.is_keyed())
    }
}

impl FileTable {
    /// There is at least one of `files`.
    pub async fn new(
        id: TableId,
        origin: Arc<Origin>,
        reading: Reading,
        mut files: Vec<Found>,
    ) -> Result<Self, Error> {
        let mut seen = BTreeSet::new();
        let has_bytes = files.iter().any(|it| it.bytes > 0);
        files.retain(|it| seen.insert(it.path.clone()) && (it.bytes > 0 || !has_bytes));
        let members =
            files.into_iter().map(|found| Member { found, examined: OnceCell::new() }).collect();
        let mut table = Self {
            id,
            origin,
            reading,
            members,
            schema: Schema::empty().into(),
            labels: BTreeSet::new(),
        };
        table.sample().await?;
        table.settle_columns()?;
        if table.reading.declared.is_empty() {
            table.remark_on_strangers();
        }
        Ok(table)
    }

    pub fn dataframe(&self) -> Option<Arc<Table>> {
        self.reading.dataframe.clone()
    }

    pub fn partition_key(&self) -> &[String] {
        &self.reading.partition_key
    }

    /// How its one file is read, if that can be done as it grows.
    pub async fn as_growing_text(&self) -> Result<(Text, Vec<Supply>), Error> {
        let (member, columns) = (&self.members[0], 0..self.schema.fields().len());
        match self.examine(member).await? {
            file @ Examined { content: Content::Text(text), .. } if text.is_splittable() => {
                Ok((text.clone(), columns.map(|it| self.supply(member, file, it)).collect()))
            }
            _ => {
                Err(format!("only plain text can be followed, which {} is not", self.name()).into())
            }
        }
    }

    pub(super) fn name(&self) -> String {
        self.reading.name.clone()
    }

    fn declared_for<'a>(&'a self, member: &'a Member) -> impl Iterator<Item = &'a Field> + Clone {
        self.reading.declared.iter().filter(|it| member.label(it.name()).is_none())
    }

    pub(super) async fn examine<'a>(&self, member: &'a Member) -> Result<&'a Examined, Error> {
        let path = &member.found.path;
        let examine = || async {
            let file = self
                .origin
                .open(path, &member.found.site)
                .await?
                .ok_or_else(|| "it has just been removed".to_owned())?;
            let sample_bytes = (SAMPLE_BYTES / self.members.len() as u64).max(FRONT_BYTES);
            let declared: Vec<_> = self.declared_for(member).cloned().collect();
            Examined::of(file, &self.reading.extractor, &declared, sample_bytes).await
        };
        member
            .examined
            .get_or_try_init(examine)
            .await
            .map_err(|error| error.about(format_args!("cannot read {path}")))
    }

    /// A file that cannot be read fails only the queries that need it.
    async fn sample(&self) -> Result<(), Error> {
        let last = self.members.len() - 1;
        let picks: BTreeSet<_> =
            (0..SAMPLED_FILES).map(|number| number * last / (SAMPLED_FILES - 1)).collect();
        let examining: Vec<_> =
            picks.into_iter().map(|pick| self.examine(&self.members[pick]).boxed()).collect();
        let outcomes: Vec<_> = stream::iter(examining).buffered(OPENED_AT_ONCE).collect().await;
        let is_hopeless = outcomes.iter().all(Result::is_err);
        let mut errors = outcomes.into_iter().filter_map(Result::err);
        errors.find(|error| is_hopeless || !matches!(error, Error::Failed(_))).map_or(Ok(()), Err)
    }

    fn settle_columns(&mut self) -> Result<(), Error> {
        let sampled =
            || self.members.iter().filter_map(|member| Some((member, member.examined()?)));
        let mut found = Vec::new();
        sampled().for_each(|(_, file)| {
            columns::add(&mut found, &file.fields().cloned().collect::<Vec<_>>())
        });
        if found.is_empty() && self.reading.declared.is_empty() {
            self.origin
                .findings
                .lock()
                .remark(format!("{} is empty, and has no columns", self.name()));
        }
        let has_text = sampled().any(|(_, file)| matches!(file.content, Content::Text(_)));
        let settle = |field: &Field| {
            let field = field.clone().with_nullable(field.is_nullable() || self.members.len() > 1);
            if has_text { columns::settled(&field) } else { field }
        };
        let declared = &self.reading.declared;
        let mut fields =
            if declared.is_empty() { found.iter().map(settle).collect() } else { declared.clone() };

        let position = |name: &str, fields: &[Field]| {
            position_of(name, fields.iter().map(|it| it.name().as_str()))
        };
        let (mut seen, mut labels) = (BTreeSet::new(), BTreeSet::new());
        let names = self.members.iter().flat_map(|it| &it.found.labels).map(|(name, _)| name);
        // A file's own column wins.
        for name in names.filter(|name| seen.insert(*name) && position(name, &found).is_none()) {
            labels.insert(position(name, &fields).unwrap_or_else(|| {
                let values = self.members.iter().filter_map(|it| it.label(name)?.as_deref());
                fields.push(Field::new(name, columns::label_type(values), true));
                fields.len() - 1
            }));
        }
        let may_have_any = found.is_empty()
            || sampled().any(|(member, file)| file.is_keyed() || self.is_positional(member, file));
        let is_missing = |(column, it): &(usize, &Field)| {
            !may_have_any && !labels.contains(column) && position(it.name(), &found).is_none()
        };
        if let Some((_, missing)) = declared.iter().enumerate().find(is_missing) {
            return Err(Error::Failed(no_such(
                "column",
                missing.name(),
                found.iter().map(Field::name),
            ))
            .about(self.name()));
        }
        (self.schema, self.labels) = (Schema::new(fields).into(), labels);
        Ok(())
    }

    /// Why `column` is text, if that is only a guess, and whether that is worth a warning.
    pub fn doubt(&self, column: usize) -> Option<(String, bool)> {
        let field = self.schema.field(column);
        if !self.reading.declared.is_empty() || !field.data_type().is_string() {
            return None;
        }
        let owns = self.members.iter().filter_map(|member| {
            let file = member.examined()?;
            let Supply::Own(Own { name, .. }) = self.supply(member, file, column) else {
                return None;
            };
            Some((&member.found.path, file.attributes.iter().find(|it| *it.field.name() == name)?))
        });
        let has_values = |own: &Attribute| !own.field.data_type().is_null();
        let typed =
            owns.clone().find(|(_, own)| has_values(own) && !own.field.data_type().is_string());
        let doubts =
            owns.rev().filter_map(|(path, own)| Some((path, own.doubt.as_ref()?, has_values(own))));
        let name = excerpt(field.name());
        match (doubts.max_by_key(|(_, doubt, has_values)| (doubt.is_grave, *has_values)), typed) {
            (Some((path, Doubt { cause, is_grave }, has_values)), _) if has_values || typed.is_none() => Some((
                format!("`{name}` of {path} {cause}; EXTRACT can name its type"),
                *is_grave || typed.is_some(),
            )),
            (_, typed) => typed.map(|(path, own)| {
                let kind = type_name(own.field.data_type());
                (format!("`{name}` is read as text, since it is a {kind} in {path} and not in every file"), true)
            }),
        }
    }

    /// Warns of files that have no column in common with most, such as a README among exports.
    fn remark_on_strangers(&self) {
        let names = |member: &Member| {
            let names = member.examined()?.fields().map(|it| it.name().to_lowercase());
            Some(BTreeSet::from_iter(names)).filter(|it| !it.is_empty())
        };
        let sampled =
            Vec::from_iter(self.members.iter().filter_map(|it| Some((&it.found, names(it)?))));
        let strangers_to = |model: &BTreeSet<_>| {
            Vec::from_iter(sampled.iter().filter(|it| it.1.is_disjoint(model)).map(|it| &it.0.path))
        };
        let models = sampled.iter().map(|(found, names)| (found, strangers_to(names)));
        if let Some((model, strangers)) =
            models.min_by_key(|(found, it)| (it.len(), Reverse(found.bytes)))
            && let [first, more @ ..] = &strangers[..]
        {
            let more = if more.is_empty() {
                String::new()
            } else {
                format!(", like {} more,", more.len())
            };
            self.origin.findings.lock().remark(format!(
                "{first}{more} has none of the columns of {}, and its rows count all the same: is it meant to match?",
                model.path
            ));
        }
    }

    /// As in SCOPE, the declared columns are the file's in their order, if it has none of their names.
    fn is_positional(&self, member: &Member, file: &Examined) -> bool {
        let is_named = |it: &Field| {
            position_of(it.name(), file.fields().map(|it| it.name().as_str())).is_some()
        };
        matches!(&file.content, Content::Text(text) if text.has_positions())
            && self.declared_for(member).count() == file.attributes.len()
            && !self.declared_for(member).any(is_named)
    }

    /// Where `file` has the values of the table's `column`.
    pub(super) fn supply(&self, member: &Member, file: &Examined, column: usize) -> Supply {
        let (name, fields) =
            (self.schema.field(column).name(), self.schema.fields().iter().map(|it| &**it));
        let position = match self.is_positional(member, file) {
            true => self.declared_for(member).position(|it| it.name() == name),
            false => counterpart(name, fields, file.fields()),
        };
        let own = |name: &String, position, spelling| {
            let is_guessed = self.reading.declared.is_empty();
            let spelling =
                Spelling { keeps_codes: is_guessed, reads_money: !is_guessed, ..spelling };
            Supply::Own(Own { name: name.clone(), position, spelling })
        };
        match (position.filter(|_| !self.labels.contains(&column)), member.label(name)) {
            (Some(position), _) => own(
                file.attributes[position].field.name(),
                position,
                file.attributes[position].spelling,
            ),
            (None, None) if file.is_keyed() && !self.labels.contains(&column) => {
                own(name, 0, self.reading.extractor.spelling)
            }
            (None, label) => Supply::Constant(label.cloned().flatten()),
        }
    }

    /// Refuses a file whose rows would lose a column unseen, or be nothing but NULLs.
    pub(super) fn check(
        &self,
        member: &Member,
        file: &Examined,
        wants_all: bool,
    ) -> Result<(), Error> {
        let fields = || self.schema.fields().iter().map(|it| &**it);
        let mut unknown = file
            .fields()
            .filter(|it| counterpart(it.name(), file.fields(), fields()).is_none())
            .peekable();
        let cause = match unknown.peek().map(|it| excerpt(it.name())) {
            Some(name) if wants_all => format!(
                "its column `{name}` is in none of the files that were sampled: name the columns with EXTRACT"
            ),
            Some(name)
                if unknown.count() == file.attributes.len()
                    && !file.is_keyed()
                    && !self.is_positional(member, file) =>
            {
                format!("it has none of the table's columns, but `{name}`: is it meant to match?")
            }
            _ => return Ok(()),
        };
        Err(Error::Failed(cause).about(format_args!("cannot read {}", member.found.path)))
    }
}

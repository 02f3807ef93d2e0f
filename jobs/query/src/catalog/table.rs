//! What the catalog holds of one table.

use std::{
    fmt,
    ops::Deref,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use arrow::datatypes::SchemaRef;
use bytes::Bytes;
use dunlin_gossip::codec;
use dunlin_placement::{Error as Cause, FilePath, Files, Grant, Snapshot};
use serde::{Deserialize, Serialize};

use crate::{
    Error,
    frame::{Base, Mutable, Position, Shape},
    ipc,
    outside::{Location, Site},
    stream::{Query, Stream},
    user::Chunk,
};

/// Random, so a table that takes another's name is another table.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ObjectId(pub u64);

impl fmt::Display for ObjectId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "D{:016x}", self.0)
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Definition {
    pub id: ObjectId,
    /// In the letter case that it was given.
    pub name: String,
    /// The path that it counts as lying at, for access keys that are kept to a prefix.
    pub prefix: Option<FilePath>,
    /// Arrow's IPC. A dataset's is as it was found at first, unless it was declared.
    pub schema: Bytes,
    pub partition_key: Vec<String>,
    pub body: Body,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Body {
    Dataset(Dataset),
    Immutable,
    Mutable(Mutable),
    Stream(Stream),
    Query(Query),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Dataset {
    pub locations: Vec<Location>,
    pub extraction: Option<Extraction>,
    pub has_declared_columns: bool,
}

/// `USING name(options)` as it was written, and the Lua that it may name.
#[derive(Clone, Serialize, Deserialize)]
pub struct Extraction {
    pub name: String,
    pub options: Vec<(Option<String>, String)>,
    pub lua: Vec<Chunk>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Dataset,
    Immutable,
    Mutable,
    Stream,
    Query,
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Dataset => "dataset",
            Self::Immutable => "dataframe",
            Self::Mutable => "mutable dataframe",
            Self::Stream => "stream",
            Self::Query => "query",
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reach {
    Read,
    Write,
}

impl Definition {
    pub fn kind(&self) -> Kind {
        match self.body {
            Body::Dataset(_) => Kind::Dataset,
            Body::Immutable => Kind::Immutable,
            Body::Mutable(_) => Kind::Mutable,
            Body::Stream(_) => Kind::Stream,
            Body::Query(_) => Kind::Query,
        }
    }

    pub fn mutable(&self) -> Option<&Mutable> {
        if let Body::Mutable(mutable) = &self.body { Some(mutable) } else { None }
    }

    pub fn stream(&self) -> Option<&Stream> {
        if let Body::Stream(stream) = &self.body { Some(stream) } else { None }
    }

    pub fn query(&self) -> Option<&Query> {
        if let Body::Query(query) = &self.body { Some(query) } else { None }
    }

    pub fn is_loading(&self) -> bool {
        self.mutable().is_some_and(|it| it.is_loading)
    }

    pub fn locations(&self) -> &[Location] {
        if let Body::Dataset(dataset) = &self.body { &dataset.locations } else { &[] }
    }

    /// The paths that a key must reach, all of them, to read it. Only a key with no prefix reaches `/`.
    pub fn guards(&self) -> Vec<String> {
        let stored = self.locations().iter().filter(|it| matches!(it.site, Site::Script));
        let mut guards: Vec<_> = stored.map(|it| it.text.clone()).collect();
        let is_only_files = !guards.is_empty() && guards.len() == self.locations().len();
        guards.extend((!is_only_files).then(|| self.own_path().into()));
        guards
    }

    fn own_path(&self) -> &str {
        self.prefix.as_ref().map_or("/", FilePath::as_str)
    }

    /// G9. Who may read a dataset's files may read the dataset, and only its owner may drop it.
    pub fn admit(&self, grant: &Grant, reach: Reach) -> Result<(), Cause> {
        let allowed = self.guards().iter().try_for_each(|path| grant.may_read(path));
        let allowed = allowed.and_then(|()| match reach {
            Reach::Read => Ok(()),
            Reach::Write => grant.may_write(self.own_path()),
        });
        allowed.map_err(|denied| denied.within(format_args!("`{}`", self.name)))
    }

    /// Refuses what would change its rows.
    fn as_mutable(&self) -> Result<&Mutable, Error> {
        self.mutable().ok_or_else(|| {
            let what = match self.kind() {
                Kind::Dataset => "a dataset, which only reads files",
                Kind::Stream => "a stream",
                Kind::Query => "a continuous query, whose rows follow from its inputs",
                _ => "an immutable dataframe",
            };
            format!(
                "`{}` is {what}; CREATE MUTABLE DATAFRAME makes a table that can be changed",
                self.name
            )
            .into()
        })
    }

    pub fn base(&self) -> Result<&Base, Error> {
        Ok(&self.as_mutable()?.base)
    }

    pub fn conflict(&self) -> Error {
        Error::Conflict(format!("another writer changed `{}` first", self.name))
    }

    /// The label of a mutable dataframe that has a new base.
    pub fn label_with(&self, base: Base) -> Bytes {
        let mutable =
            Mutable { base, is_loading: false, ..self.mutable().cloned().unwrap_or_default() };
        codec::encode(&Self { body: Body::Mutable(mutable), ..self.clone() })
    }
}

/// A table as of one read of its head.
pub struct Table {
    pub definition: Definition,
    pub schema: SchemaRef,
    pub file: Snapshot,
    /// The furthest that its log has been seen to reach since.
    heard: AtomicU64,
}

impl Deref for Table {
    type Target = Definition;

    fn deref(&self) -> &Definition {
        &self.definition
    }
}

impl Table {
    pub async fn of(files: &Files, file: Snapshot) -> Result<Self, Cause> {
        let damaged =
            |cause: String| Cause::Damaged(format!("{} holds no table: {cause}", file.path));
        let definition: Definition =
            codec::decode(&files.label(&file).await?).map_err(|it| damaged(it.to_string()))?;
        let schema =
            ipc::decode_schema(&definition.schema).map_err(|it| damaged(it.to_string()))?;
        Ok(Self { definition, schema, heard: file.summary.size.into(), file })
    }

    /// Whether a statement that was planned for the one is right for the other.
    pub fn is_like(&self, other: &Self) -> bool {
        self.id == other.id && self.schema == other.schema
    }

    pub fn shape(&self) -> Result<Shape, Error> {
        let Some(Stream { key, .. }) = self.stream() else {
            return Ok(Shape::new(self.schema.clone(), self.as_mutable()?));
        };
        let defaults = self.schema.fields().iter().map(|it| Shape::default_of(it, None));
        let (key, defaults) = (key.clone(), defaults.collect::<Result<_, _>>()?);
        Ok(Shape::new(self.schema.clone(), &Mutable { key, defaults, ..Mutable::default() }))
    }

    pub fn primary_key(&self) -> Vec<String> {
        let key = self.mutable().into_iter().flat_map(|it| &it.key);
        let key = key.chain(self.stream().into_iter().flat_map(|it| &it.key));
        key.map(|column| self.schema.field(*column).name().clone()).collect()
    }

    /// Of its log.
    pub fn end(&self) -> Position {
        Position(self.file.summary.size)
    }

    pub fn last_heard(&self) -> Position {
        Position(self.heard.load(Relaxed))
    }

    pub fn hear_of(&self, position: Position) {
        self.heard.fetch_max(position.0, Relaxed);
    }
}

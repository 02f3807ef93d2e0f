//! Scripts into graphs.
//!
//! A script is SQL with the statements of SCOPE. Its path through this crate:
//!
//! 1. `script` parses it, and `bind` gives its names their meaning.
//! 2. `source` makes a table of each path or glob, from snapshots of its files, which `extract` examines.
//! 3. `plan` decides which rowsets are computed once for several readers. DataFusion optimizes each,
//!    with two rules of Dunlin's for joins.
//! 4. `plan` cuts the physical plans at their exchanges. Each part is a stage of a `dunlin-dag` graph,
//!    so extractors, filters and partial aggregates run beside the data.
//! 5. On a node, [`SqlProgram`] decodes its stage and runs one partition of it: extractors,
//!    DataFusion's operators, `user` code and `output`ters.
//!
//! The script is planned once, by its submitter. Whoever leads the job sees only the graph.
//!
//! Tables have names in the `catalog`. A dataset's files may lie `outside` the swarm, and a mutable
//! dataframe is a `frame`. A statement that changes either is carried out by `submit` in its turn.
//! A `stream` is only defined here.

mod bind;
mod bridge;
mod catalog;
mod cell;
mod error;
mod extract;
mod frame;
mod host;
mod ipc;
mod options;
mod output;
mod outside;
mod plan;
mod script;
mod source;
pub mod stream;
mod submit;
mod user;
mod vertex;

pub use arrow;
pub use catalog::{CATALOG, Catalog, Reach, SCHEMA, Table};
pub use cell::{Row, Value, type_name};
pub use error::Error;
pub use frame::{Attempts, Dataframe, Edit, serve, typed_rows};
pub use host::Facilities;
pub use output::{CsvStyle, Encoder, Format};
pub use script::{MAX_SCRIPT_BYTES, ScriptError, defines_anything, has_placeholders, is_complete};
pub use submit::{Inputs, Prepared, Request, Rowset, Started, Tables, prepare, submit};
pub use user::{Emit, Outcome, Registry};
pub use vertex::SqlProgram;

//! Scripts into graphs.
//!
//! A script is SQL with the statements of SCOPE. Its path through this crate:
//!
//! 1. `script` parses it, and finds the stored files that it names.
//! 2. `submit` takes a snapshot of each, which becomes a table, split by where its extents lie.
//! 3. DataFusion plans and optimizes each query, with two rules of Dunlin's for joins.
//! 4. `plan` cuts the physical plan at its exchanges. Each part is a stage of a `dunlin-dag` graph,
//!    so extractors, filters and partial aggregates run beside the data.
//! 5. On a node, [`SqlProgram`] decodes its stage and runs one partition of it.
//!
//! The script is planned once, by its submitter. Whoever leads the job sees only the graph.

mod error;
mod extract;
mod format;
mod ipc;
mod plan;
mod script;
mod submit;
mod vertex;

pub use arrow;
pub use error::{Error, ScriptError};
pub use format::{Encoder, Format};
pub use script::{MAX_SCRIPT_BYTES, inputs};
pub use submit::{Inputs, Rowset, Tables, submit};
pub use vertex::SqlProgram;

//! The stages that write a query's rows to a file, in parallel and in order.

use bytes::Bytes;
use dunlin_dag::{Edge, Graph, Input, Stage, StageId, Vertex};
use dunlin_gossip::codec;
use dunlin_placement::FilePath;

use crate::{
    Format, SqlProgram,
    vertex::{Code, RUNS},
};

/// `rows` has several vertices, or one that deals runs. Without a format its messages are stored
/// as they are. Returns the stages whose uploads make up the file.
pub fn add_writers(
    graph: &mut Graph,
    rows: StageId,
    schema: &Bytes,
    path: &FilePath,
    format: Option<Format>,
) -> Vec<StageId> {
    let (edge, vertices) = match (format, graph.stages[rows.0].vertices.len()) {
        // Its dictionaries and its footer make one pass over the whole.
        (Some(Format::Arrow), _) => (Edge::Broadcast, 1),
        (_, 1) => (Edge::Hash, RUNS),
        (_, producers) => (Edge::Pointwise, producers),
    };
    let stage = |name, code: Code, input, vertices| Stage {
        name,
        program: SqlProgram::NAME.into(),
        code: codec::encode(&code),
        inputs: vec![input],
        vertices: vec![Vertex::default(); vertices],
        // Only vertices that would have nothing to write are left out.
        merges_up_to: (vertices > 1).then_some(0),
    };
    let code = format.map_or(Code::Keep, |format| Code::Write { schema: schema.clone(), format });
    let parts =
        graph.add(stage(format!("output to {path}"), code, Input::new(rows, edge), vertices));
    let footer = || {
        stage(format!("footer of {path}"), Code::WriteFooter, Input::new(parts, Edge::Gather), 1)
    };
    [parts]
        .into_iter()
        .chain((format == Some(Format::Parquet)).then(|| graph.add(footer())))
        .collect()
}

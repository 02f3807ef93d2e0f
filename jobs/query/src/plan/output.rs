//! The stages that write a query's rows to a file, in parallel and in order.

use arrow::{
    compute::SortOptions,
    datatypes::{DataType, Field, Schema},
};
use bytes::Bytes;
use datafusion::error::Result;
use dunlin_dag::{Edge, Graph, Input, Stage, StageId, Vertex};
use dunlin_gossip::codec;
use dunlin_placement::FilePath;

use super::{Cutter, Plan, nested::Nested, partitions, rowset::Arrangement};
use crate::{
    Format, SqlProgram,
    bind::Target,
    output::{Outputter, folders::Folders},
    user::{ApplyExec, Step},
    vertex::{Code, RUNS, Sink},
};

fn stage(name: String, code: Code, input: Input, vertices: usize) -> Stage {
    Stage {
        name,
        program: SqlProgram::NAME.into(),
        code: codec::encode(&code),
        inputs: vec![input],
        vertices: vec![Vertex::default(); vertices],
        // Only vertices that would have nothing to write are left out.
        merges_up_to: (vertices > 1).then_some(0),
    }
}

/// `rows` has several vertices, or one that deals runs. Without an outputter its messages are stored
/// as they are. Returns the stages whose uploads make up the file.
pub fn add_writers(
    graph: &mut Graph,
    rows: StageId,
    schema: &Bytes,
    path: &FilePath,
    outputter: Option<&Outputter>,
) -> Vec<StageId> {
    let (edge, vertices) = match (outputter, graph.stages[rows.0].vertices.len()) {
        // Its dictionaries and its footer make one pass over the whole.
        (Some(Outputter::Format(Format::Arrow)), _) => (Edge::Broadcast, 1),
        (_, 1) => (Edge::Hash, RUNS),
        (_, producers) => (Edge::Pointwise, producers),
    };
    let code = outputter
        .cloned()
        .map_or(Code::Keep, |outputter| Code::Write { schema: schema.clone(), outputter });
    let parts =
        graph.add(stage(format!("output to {path}"), code, Input::new(rows, edge), vertices));
    let footer = || {
        stage(format!("footer of {path}"), Code::WriteFooter, Input::new(parts, Edge::Gather), 1)
    };
    [parts]
        .into_iter()
        .chain(
            (outputter == Some(&Outputter::Format(Format::Parquet))).then(|| graph.add(footer())),
        )
        .collect()
}

/// Brings the rows of each folder to one vertex, in their order. `rows` has its stages already, and
/// `number` is its place among the job's rowsets.
pub fn add_folder_writers(
    cutter: &mut Cutter,
    rows: &Plan,
    number: usize,
    target: &Target,
    writers: usize,
) -> Result<()> {
    let (keys, schema) = (target.partition_by.clone(), rows.schema());
    let (mut plan, mut order, width) =
        (Nested::of(rows.clone(), true), Vec::new(), schema.fields().len());
    if partitions(rows) == 1 {
        let fields =
            schema
                .fields()
                .iter()
                .cloned()
                .chain([Field::new("#", DataType::UInt64, false).into()]);
        plan = ApplyExec::over(plan, Step::Number, Schema::new(fields.collect::<Vec<_>>()).into());
        order.push((width, SortOptions::default()));
    }
    let plan = Arrangement { keys: keys.clone(), order }.of(plan, writers)?;
    let sorted = Input::new(cutter.add(&plan, Sink::Plain)?, Edge::Pointwise);
    let values = (0..width).filter(|column| !keys.contains(column)).collect();
    let folders = Folders {
        number,
        root: target.path.clone(),
        outputter: target.outputter.clone(),
        keys,
        values,
    };
    let writers = cutter.graph.add(stage(
        format!("output to {}/", target.path),
        Code::WriteFolders(folders),
        sorted,
        partitions(&plan),
    ));
    cutter.graph.naming.push(writers);
    Ok(())
}

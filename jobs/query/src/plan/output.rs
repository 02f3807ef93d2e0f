//! The stages that write a query's rows to a file, in parallel and in order.

use arrow::{
    compute::SortOptions,
    datatypes::{DataType, Field, Schema},
};
use bytes::Bytes;
use datafusion::error::Result;
use dunlin_dag::{Edge, Graph, Input, Stage, StageId, Vertex};

use super::{Cutter, Plan, nested::Nested, partitions, rowset::Arrangement};
use crate::{
    Format,
    bind::Target,
    ipc,
    output::{Outputter, folders::Folders},
    user::{ApplyExec, Step},
    vertex::{Code, RUNS, Sink},
};

fn stage(name: String, code: Code, input: Input, vertices: usize) -> Stage {
    Stage {
        inputs: vec![input],
        vertices: vec![Vertex::default(); vertices],
        // Only vertices that would have nothing to write are left out.
        merges_up_to: (vertices > 1).then_some(0),
        ..code.stage(name)
    }
}

/// `rows` has several vertices, or one that deals runs. Without an outputter its messages are stored
/// as they are. Returns the stages whose uploads make up the file.
pub fn add_writers(
    graph: &mut Graph,
    rows: StageId,
    schema: &Bytes,
    path: &str,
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
    let has_footer = outputter == Some(&Outputter::Format(Format::Parquet));
    [parts].into_iter().chain(has_footer.then(|| add_footer(graph, parts, path))).collect()
}

/// Brings the rows that have the same `keys` to one vertex, together and in their order. They may
/// have gained a last column. `rows` has its stages already. Returns how many vertices there are too.
fn add_arranged(
    cutter: &mut Cutter,
    rows: &Plan,
    keys: &[usize],
    writers: usize,
) -> Result<(Input, usize)> {
    let (mut plan, mut order, schema) = (Nested::of(rows.clone(), true), Vec::new(), rows.schema());
    if partitions(rows) == 1 {
        let fields =
            schema
                .fields()
                .iter()
                .cloned()
                .chain([Field::new("#", DataType::UInt64, false).into()]);
        plan = ApplyExec::over(plan, Step::Number, Schema::new(fields.collect::<Vec<_>>()).into());
        order.push((schema.fields().len(), SortOptions::default()));
    }
    let plan = Arrangement { keys: keys.to_vec(), order }.of(plan, writers)?;
    Ok((Input::new(cutter.add(&plan, Sink::Plain)?, Edge::Pointwise), partitions(&plan)))
}

/// Returns the stages whose uploads make up the dataframe's file.
pub fn add_partition_writers(
    cutter: &mut Cutter,
    rows: &Plan,
    name: &str,
    keys: &[usize],
    writers: usize,
) -> Result<Vec<StageId>> {
    let (sorted, vertices) = add_arranged(cutter, rows, keys, writers)?;
    let code =
        Code::WritePartitions { schema: ipc::encode_schema(&rows.schema())?, keys: keys.to_vec() };
    let parts = cutter.graph.add(stage(format!("output to {name}"), code, sorted, vertices));
    Ok(vec![parts, add_footer(cutter.graph, parts, name)])
}

fn add_footer(graph: &mut Graph, parts: StageId, name: &str) -> StageId {
    graph.add(stage(
        format!("footer of {name}"),
        Code::WriteFooter,
        Input::new(parts, Edge::Gather),
        1,
    ))
}

/// `number` is the place of `rows` among the job's rowsets.
pub fn add_folder_writers(
    cutter: &mut Cutter,
    rows: &Plan,
    number: usize,
    target: &Target,
    writers: usize,
) -> Result<()> {
    let (keys, width) = (target.partition_by.clone(), rows.schema().fields().len());
    let (sorted, vertices) = add_arranged(cutter, rows, &keys, writers)?;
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
        vertices,
    ));
    cutter.graph.naming.push(writers);
    Ok(())
}

//! `EXPLAIN`: a query's stages as lines of text, and with `ANALYZE` what each has cost.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use arrow::{
    array::{RecordBatch, StringArray},
    datatypes::{DataType, Field, Schema},
};
use bytesize::ByteSize;
use datafusion::physical_plan::displayable;
use dunlin_dag::{Edge, Input, Reach, Report, Stage, StageId, StageReport};
use dunlin_gossip::NodeId;
use serde::{Deserialize, Serialize};

use crate::{Error, plan::Plan};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Explanation {
    stages: Vec<Outline>,
    /// Where they begin in the job, if they are run.
    first_in_job: Option<usize>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
struct Outline {
    heading: String,
    /// How it is expected to run.
    forecast: String,
    plan: String,
}

fn counted(count: usize, one: &str, many: &str) -> String {
    format!("{count} {}", if count == 1 { one } else { many })
}

fn listed(nodes: BTreeSet<NodeId>) -> String {
    nodes.iter().map(NodeId::to_string).collect::<Vec<_>>().join(" ")
}

impl Outline {
    fn of(number: usize, stage: &Stage, plan: Option<&Plan>, first: usize) -> Self {
        let input = |(number, Input { stage, edge, .. }): (usize, &Input)| {
            let how = match edge {
                Edge::Pointwise => "pointwise",
                Edge::Hash => "by hash",
                Edge::Broadcast | Edge::Gather => "whole",
                Edge::Nearby(Reach::Node) => "by node",
                Edge::Nearby(Reach::Zone) => "by zone",
            };
            format!("; input {number} is stage {}, {how}", stage.0 - first)
        };
        let inputs: String = stage.inputs.iter().enumerate().map(input).collect();
        let near: BTreeSet<_> =
            stage.vertices.iter().flat_map(|vertex| &vertex.near).copied().collect();
        let place =
            if near.is_empty() { String::new() } else { format!(" on any of {}", listed(near)) };
        let bound = if stage.merges_up_to.is_some() { "up to " } else { "" };
        Self {
            heading: format!("stage {number}: {}{inputs}", stage.name),
            forecast: format!(
                "{bound}{}{place}",
                counted(stage.vertices.len(), "vertex", "vertices")
            ),
            plan: plan.iter().map(|plan| displayable(&***plan).indent(false).to_string()).collect(),
        }
    }
}

fn account(StageReport { vertices, cost, .. }: &StageReport) -> String {
    format!(
        "{} on {}\n  rows {}, written {}, read {} here and {} elsewhere, shuffled {}, CPU {:.1} ms",
        counted(vertices.len(), "vertex", "vertices"),
        listed(vertices.iter().filter_map(|vertex| vertex.node).collect()),
        cost.rows,
        ByteSize(cost.bytes_written),
        ByteSize(cost.bytes_local),
        ByteSize(cost.bytes_remote),
        ByteSize(cost.bytes_shuffled),
        cost.cpu.as_secs_f64() * 1e3,
    )
}

impl Explanation {
    /// `stages` begin at position `first` of their graph.
    pub fn new(
        stages: &[Stage],
        plans: &BTreeMap<StageId, Plan>,
        first: usize,
        is_run: bool,
    ) -> Self {
        let outline = |(number, stage)| {
            Outline::of(number, stage, plans.get(&StageId(first + number)), first)
        };
        Self {
            stages: stages.iter().enumerate().map(outline).collect(),
            first_in_job: is_run.then_some(first),
        }
    }

    pub fn schema() -> Schema {
        Schema::new(vec![Field::new("plan", DataType::Utf8, false)])
    }

    pub fn rows(&self, report: &Report) -> Result<RecordBatch, Error> {
        let mut lines = Vec::new();
        for (number, Outline { heading, forecast, plan }) in self.stages.iter().enumerate() {
            let run = self.first_in_job.and_then(|first| report.stages.get(first + number));
            lines.extend(
                format!("{heading}\n  {}", run.map_or(forecast.clone(), account))
                    .lines()
                    .map(String::from),
            );
            lines.extend(plan.lines().map(|line| format!("    {line}")));
        }
        Ok(RecordBatch::try_new(Self::schema().into(), vec![Arc::new(StringArray::from(lines))])?)
    }
}

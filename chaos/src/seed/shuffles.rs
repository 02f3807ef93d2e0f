//! A job that gives another answer every time, and a check that tells any right one from a wrong.
//!
//! `scatter` reads a file of numbers, and `relay` what that sends. Each attempt of either draws a
//! salt, marks every number with it, and sends it to a partition that depends on the salt. Two
//! stages then write the same rows to two outputs. If attempts were mixed, a number would be
//! missing or there twice, a vertex would show two salts, or the outputs would differ.

use std::{collections::BTreeMap, sync::Arc};

use anyhow::{Context as _, Result, ensure};
use async_trait::async_trait;
use dunlin_dag::{
    Context, Edge, Failure, Graph, Input, Output, Pick, Product, Program, Programs, Stage, Vertex,
    text::{self, Split, SplitReader},
};
use dunlin_gossip::codec;
use dunlin_placement::{Cut, FilePath, Store};
use futures::TryStreamExt;

use crate::dice::Dice;

const WIDTH: usize = 4;

/// The job, by the folder of its files: `in`, and the outputs `parts` and `whole`.
#[derive(Debug, Clone)]
pub struct Shuffles {
    pub folder: String,
    pub numbers: usize,
}

struct Step {
    dice: Dice,
    millis: std::ops::Range<usize>,
}

#[async_trait]
impl Program for Step {
    async fn run(&self, context: Arc<Context>) -> Result<Product, Failure> {
        let (salt, writes) = (self.dice.seed(), context.code() == "write");
        let mut rows = Vec::new();
        for split in codec::decode::<Vec<Split>>(context.argument()).unwrap_or_default() {
            let mut reader = SplitReader::new(&context, split);
            while reader.feed(|_, line| rows.extend(line.map(<[u8]>::to_vec))).await? {}
        }
        for input in 0..context.inputs() {
            let messages: Vec<_> = context.receive(input, Pick::All).try_collect().await?;
            rows.extend(messages.into_iter().map(Vec::from));
        }
        tokio::time::sleep(self.dice.millis(self.millis.clone())).await;
        if writes {
            let mut upload = context.upload(Cut::Anywhere)?;
            upload
                .write(
                    &rows
                        .into_iter()
                        .flat_map(|row| [row, "\n".into()].concat())
                        .collect::<Vec<_>>(),
                )
                .await?;
            return Ok(Product { output: Some(upload.finish().await?), ..Product::default() });
        }
        for row in rows {
            let marked = format!("{} {}={salt}", String::from_utf8_lossy(&row), context.number());
            context
                .send(
                    usize::from(blake3::hash(marked.as_bytes()).as_bytes()[0]) % WIDTH,
                    marked.as_bytes(),
                )
                .await?;
        }
        Ok(Product::default())
    }
}

impl Shuffles {
    /// Each vertex takes some time in `millis`.
    pub fn programs(seed: u64, millis: std::ops::Range<usize>) -> Programs {
        [("step".into(), Arc::new(Step { dice: Dice::new(seed), millis }) as _)].into()
    }

    pub fn path(&self, name: &str) -> String {
        format!("{}/{name}", self.folder)
    }

    pub fn outputs(&self) -> [String; 2] {
        ["parts", "whole"].map(|name| self.path(name))
    }

    pub fn input(&self) -> Vec<u8> {
        (0..self.numbers).map(|number| format!("{number:019}\n")).collect::<String>().into()
    }

    /// Its input must have been put. Its one result is the rows of its outputs.
    pub async fn graph(&self, store: &Store, has_outputs: bool) -> dunlin_placement::Result<Graph> {
        let files = store.files();
        let file = files
            .snapshot(&self.path("in").parse()?)
            .await?
            .ok_or(dunlin_placement::Error::NotFound)?;
        let vertex = |text::Share { holders, splits }| Vertex {
            near: holders,
            argument: codec::encode(&splits),
        };
        let scans = text::shares(&files.locate(&file).await?, 1).into_iter().map(vertex).collect();
        let stage = |name: &str, input: Option<Input>, width| Stage {
            name: name.into(),
            program: "step".into(),
            code: name.to_owned().into(),
            inputs: input.into_iter().collect(),
            vertices: vec![Vertex::default(); width],
            merges_up_to: None,
        };
        let mut graph = Graph { pins: vec![file.pin()], ..Graph::default() };
        let scatter = graph.add(Stage { vertices: scans, ..stage("scatter", None, 0) });
        let relay = graph.add(stage("relay", Some(Input::new(scatter, Edge::Hash)), WIDTH));
        graph.results.push(relay);
        let writers = [(Edge::Hash, WIDTH), (Edge::Gather, 1)];
        for (path, (edge, width)) in self.outputs().into_iter().zip(writers).filter(|_| has_outputs)
        {
            let writer = Stage {
                merges_up_to: Some(20_000),
                ..stage("write", Some(Input::new(relay, edge)), width)
            };
            let (path, parts): (FilePath, _) = (path.parse()?, vec![graph.add(writer)]);
            let (intent, _) = files.intend(&path).await?;
            graph.outputs.push(Output::new(path, intent, parts));
        }
        Ok(graph)
    }

    /// In order, whichever way the job has dealt them.
    pub(super) fn rows(answer: &[u8]) -> Vec<String> {
        let mut rows: Vec<_> = String::from_utf8_lossy(answer).lines().map(String::from).collect();
        rows.sort();
        rows
    }

    /// Each of `answers` is an output, or the result with a line end after each message.
    pub fn check(&self, answers: &[Vec<u8>]) -> Result<()> {
        let (rows, mut salts) =
            (Self::rows(answers.first().context("there is no answer")?), BTreeMap::new());
        ensure!(
            rows.len() == self.numbers,
            "{} numbers went in, and {} came out",
            self.numbers,
            rows.len()
        );
        for (number, row) in rows.iter().enumerate() {
            let (found, marks) = row.split_once(' ').context("a row has no marks")?;
            ensure!(found.parse() == Ok(number), "{number} is missing");
            for (stage, (vertex, salt)) in
                marks.split(' ').filter_map(|mark| mark.split_once('=')).enumerate()
            {
                let first = salts.entry((stage, vertex)).or_insert(salt);
                ensure!(*first == salt, "two runs of vertex {vertex} of stage {stage} are mixed");
            }
        }
        ensure!(
            answers.iter().all(|other| Self::rows(other) == rows),
            "its outputs and its result differ"
        );
        Ok(())
    }
}

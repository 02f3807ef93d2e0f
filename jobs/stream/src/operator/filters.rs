//! Filters in a row, in the order that has lately been cheapest.
//!
//! The order does not show in the result: a row counts as failed only if no filter takes it out.

use std::{sync::Arc, time::Instant};

use arrow::array::AsArray;
use datafusion::physical_expr::PhysicalExpr;

use super::{Deltas, steps::evaluate};
use crate::{
    Result,
    policy::filters::{Tally, better_order},
};

/// The order is thought over after so many rows, and what has been counted then counts half.
const REVIEW_ROWS: f64 = 512.0;
const MAX_SHOWN: usize = 4;

#[derive(Clone)]
struct Filter {
    expr: Arc<dyn PhysicalExpr>,
    text: String,
    tally: Tally,
}

#[derive(Default)]
pub struct Filters(Vec<Filter>);

impl Filters {
    pub fn push(&mut self, expr: Arc<dyn PhysicalExpr>, text: String) {
        self.0.push(Filter { expr, text, tally: Tally::default() });
    }

    pub fn apply(&mut self, mut deltas: Deltas) -> Result<Deltas> {
        let (is_one_row, mut failure) = (deltas.tags.len() == 1, None);
        for Filter { expr, tally, .. } in &mut self.0 {
            let began = Instant::now();
            let verdicts =
                match evaluate(expr, &deltas.rows).inspect_err(|_| tally.has_failed = true) {
                    Err(error) if is_one_row => {
                        failure = Some(error);
                        continue;
                    }
                    verdicts => verdicts?,
                };
            let kept = (0..).zip(verdicts.as_boolean()).filter(|(_, it)| *it == Some(true));
            let kept: Vec<_> = kept.map(|(row, _)| row).collect();
            tally.seconds += began.elapsed().as_secs_f64();
            tally.rows += deltas.tags.len() as f64;
            tally.passed += kept.len() as f64;
            if kept.len() < deltas.tags.len() {
                deltas = deltas.pick(kept)?;
            }
            if deltas.tags.is_empty() {
                return Ok(deltas);
            }
        }
        failure.map_or(Ok(deltas), Err)
    }

    /// If it changes the order, it says why.
    pub fn review(&mut self) -> Option<String> {
        self.0.iter().find(|it| it.tally.rows >= REVIEW_ROWS)?;
        let order = better_order(&Vec::from_iter(self.0.iter().map(|it| it.tally)));
        for Filter { tally, .. } in &mut self.0 {
            (tally.rows, tally.passed, tally.seconds) =
                (tally.rows / 2.0, tally.passed / 2.0, tally.seconds / 2.0);
        }
        self.0 = order?.into_iter().map(|it| self.0[it].clone()).collect();
        let shown = self.0.iter().take(MAX_SHOWN).map(|Filter { text, tally, .. }| {
            let (passed, micros) = (100.0 * tally.selectivity(), 1e6 * tally.cost());
            let flaw = if tally.has_failed { ", has failed" } else { "" };
            format!("{text} ({passed:.0}% pass, {micros:.2} µs a row{flaw})")
        });
        Some(format!("tests {}", Vec::from_iter(shown).join(", then ")))
    }
}

//! Progress bars. They are drawn only if stderr is a terminal, and cleared when dropped.

use std::collections::BTreeMap;

use dunlin::{JobReport, JobState};
use indicatif::{MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};

use crate::print;

/// A transfer of less than this is over before a bar could be read.
const PROGRESS_FROM_BYTES: u64 = 8 << 20;
/// A job may have hundreds of stages, and a terminal few lines.
const MAX_BARS: usize = 12;

/// A bar for `total` bytes, or a count of them if that is unknown.
pub fn transfer(name: &str, total: Option<u64>) -> ProgressBar {
    let (bar, template) = match total {
        Some(..PROGRESS_FROM_BYTES) => return ProgressBar::hidden(),
        Some(total) => (
            ProgressBar::new(total),
            "{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta} left",
        ),
        None => (ProgressBar::no_length(), "{msg} {bytes} {bytes_per_sec}"),
    };
    let style = ProgressStyle::with_template(template).unwrap_or(ProgressStyle::default_bar());
    bar.with_style(style).with_message(print::printable(name)).with_finish(ProgressFinish::AndClear)
}

/// A bar for each stage that a job is working on.
#[derive(Default)]
pub struct StageBars {
    all: MultiProgress,
    bars: BTreeMap<usize, ProgressBar>,
}

impl StageBars {
    pub fn show(&mut self, job: &JobReport) {
        let unfinished =
            job.stages.iter().enumerate().filter(|(_, stage)| stage.done < stage.width);
        let shown: BTreeMap<_, _> = unfinished.take(MAX_BARS).collect();
        self.bars.retain(|number, _| shown.contains_key(number));
        for (number, stage) in shown {
            let bar = self.bars.entry(number).or_insert_with(|| {
                let style = ProgressStyle::with_template("{msg:40!} {wide_bar} {pos:>4}/{len:4}");
                let bar = ProgressBar::no_length()
                    .with_style(style.unwrap_or(ProgressStyle::default_bar()));
                self.all.add(bar.with_finish(ProgressFinish::AndClear))
            });
            let queued = if job.state == JobState::Queued { " (queued)" } else { "" };
            bar.set_message(format!("{number}{queued}: {}", print::printable(&stage.name)));
            bar.set_length(stage.width as u64);
            bar.set_position(stage.done as u64);
        }
    }
}

//! The report as one HTML page, with no script and no outside request.

use std::collections::BTreeMap;

use html_escape::encode_text;

use super::{
    Report, Verdict,
    chart::{Chart, Line, Scale},
    stalls,
};
use crate::{Guarantee, history::Gauge};

/// About as many as a chart has room for.
const BUCKETS: f64 = 300.0;

fn table<const N: usize>(heads: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let rows =
        String::from_iter(rows.into_iter().map(|cells| format!("<tr><td>{}", cells.join("<td>"))));
    format!("<table><tr><th>{}{rows}</table>", heads.join("<th>"))
}

fn line(label: &str, class: &str, points: impl IntoIterator<Item = (f64, Option<f64>)>) -> Line {
    Line { label: label.into(), class: class.into(), points: points.into_iter().collect() }
}

impl Report<'_> {
    pub(super) fn page(&self) -> String {
        let (heading, headline) = (&self.history.heading, self.headline());
        let class = if self.violations.is_empty() { "held" } else { "broken" };
        let left_out =
            heading.left_out.iter().map(|what| format!("<p>Left out {}</p>", encode_text(what)));
        let violations =
            self.violations.iter().map(|it| format!("<pre>{}</pre>", encode_text(&it.to_string())));
        format!(
            "<!doctype html><html lang=en><meta charset=utf-8>\
             <meta name=viewport content='width=device-width'><title>Dunlin: {headline}</title>\
             <style>{}</style><h1 class={class}>{headline}</h1><p>{}</p>{}<pre>{}</pre>\
             <h2>Guarantees</h2>{}{}<h2>Over time</h2>{}<h2>Stalls</h2>{}</html>\n",
            include_str!("style.css"),
            self.extent(),
            String::from_iter(left_out),
            encode_text(&heading.command),
            self.guarantees(),
            String::from_iter(violations),
            self.charts(),
            self.stalls(),
        )
    }

    fn guarantees(&self) -> String {
        let row = |guarantee: Guarantee| {
            let (verdict, evidence) = self.verdict(guarantee);
            let class = if verdict == Verdict::NotTested { "untested" } else { verdict.word() };
            let verdict = format!("<span class={class}>{}</span>", verdict.word());
            [guarantee.to_string(), verdict, guarantee.promise().into(), evidence]
        };
        table(["", "Verdict", "Promise", "Evidence"], Guarantee::ALL.map(row))
    }

    fn charts(&self) -> String {
        let history = self.history;
        // What comes after the last fault has begun is the reckoning, and not the work.
        let work_ends = history
            .gauges
            .last()
            .map(|gauge| gauge.at)
            .or(history.faults.last().map(|it| it.began));
        let last = work_ends.or(history.calls.iter().map(|call| call.ended).max());
        let seconds = last.unwrap_or_default().seconds().max(1.0);
        let (chart, width) = (Chart { history, seconds }, (seconds / BUCKETS).max(0.25));
        let mut buckets = vec![(Vec::new(), 0.0); (seconds / width) as usize];
        for call in &history.calls {
            if let Some((latencies, failed)) =
                buckets.get_mut((call.ended.seconds() / width) as usize)
            {
                match call.error {
                    None => latencies.push(call.began.until(call.ended).as_secs_f64() * 1e3),
                    Some(_) => *failed += 1.0,
                }
            }
        }
        buckets.iter_mut().for_each(|(latencies, _)| latencies.sort_by(f64::total_cmp));
        let over_time = |label, class, value: &dyn Fn(&[f64], f64) -> Option<f64>| {
            let point = |(number, (latencies, failed)): (usize, &(Vec<f64>, f64))| {
                ((number as f64 + 0.5) * width, value(latencies, *failed))
            };
            line(label, class, buckets.iter().enumerate().map(point))
        };
        let throughput = [
            over_time("answered", "first", &|latencies, _| Some(latencies.len() as f64 / width)),
            over_time("failed or unknown", "failed", &|_, failed| {
                (failed > 0.0).then_some(failed / width)
            }),
        ];
        let latency = [
            over_time("median", "first", &|latencies, _| {
                latencies.get(latencies.len() / 2).copied()
            }),
            over_time("slowest", "second", &|latencies, _| latencies.last().copied()),
        ];
        let mut charts = "<p>Faults are shaded; point at one to see what it was.\
             <span class='key within'>within G5's limits</span><span class='key beyond'>beyond them</span>\
             <span class='key background'>a change of a disk, a clock or the members</span></p>"
            .to_owned();
        charts += &chart.draw("Calls a second", Scale::Linear, &throughput);
        charts += &chart.draw("Latency in ms", Scale::Logarithmic, &latency);
        if !history.gauges.is_empty() {
            let memory = self.gauges(width, |gauge| gauge.memory_bytes as f64 / f64::from(1 << 20));
            charts += &chart.draw("Memory in MiB", Scale::Linear, &memory);
            charts += &chart.draw(
                "Open files",
                Scale::Linear,
                &self.gauges(width, |it| it.open_files as f64),
            );
        }
        charts
    }

    /// In each bucket, the highest of the first node, and that of all the others.
    fn gauges(&self, width: f64, value: impl Fn(&Gauge) -> f64) -> [Line; 2] {
        [
            ("n1, which is never restarted", "first", true),
            ("the highest of the others", "other", false),
        ]
        .map(|(label, class, is_first)| {
            let mut highest = BTreeMap::<u64, f64>::new();
            for gauge in self.history.gauges.iter().filter(|gauge| (gauge.node == 0) == is_first) {
                let so_far = highest.entry((gauge.at.seconds() / width) as u64).or_default();
                *so_far = so_far.max(value(gauge));
            }
            line(
                label,
                class,
                highest.into_iter().map(|(bucket, most)| (bucket as f64 * width, Some(most))),
            )
        })
    }

    fn stalls(&self) -> String {
        let kinds = stalls::by_kind(self.history).into_iter().map(|kind| {
            let ([median, longest], count) =
                (kind.median_and_longest(), kind.stalls.len().to_string());
            let limits = if kind.is_within_limits { "within" } else { "beyond" };
            [encode_text(kind.name).into(), limits.into(), count, median, longest]
        });
        let each = self.history.faults.iter().map(|fault| {
            let (lasted, stall) =
                (fault.began.until(fault.ended), stalls::after(fault, self.history));
            [
                fault.began.to_string(),
                format!("{lasted:.1?}"),
                encode_text(&fault.detail).into(),
                stalls::shown(stall),
            ]
        });
        format!(
            "<p>A fault's stall is the longest that any one write waited after it began. \
             Faults that overlap share their stalls.</p>{}<details><summary>Every fault</summary>{}</details>",
            table(["Fault", "G5's limits", "Times", "Median stall", "Longest stall"], kinds),
            table(["Began", "Lasted", "Fault", "Stall"], each),
        )
    }
}

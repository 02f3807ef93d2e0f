//! Comparisons as one picture, in SVG: a group of bars for each, scaled to the longest in the group.

use std::fmt::{self, Write};

use anyhow::{Context, Result, ensure};
use html_escape::encode_text;

use super::figures::{Comparison, Figures};

const COLUMN_WIDTH: usize = 470;
const NAME_WIDTH: f64 = 190.0;
const BAR_WIDTH: f64 = 250.0;
const LINE_HEIGHT: usize = 19;

/// `printed` is what benchmarks have printed as JSON, one after another.
pub fn draw(printed: impl std::io::Read) -> Result<String> {
    let mut comparisons = Vec::new();
    for figures in serde_json::Deserializer::from_reader(printed).into_iter::<Figures>() {
        comparisons.extend(figures.context("that is not what `bench --json` prints")?.comparisons);
    }
    ensure!(
        !comparisons.is_empty(),
        "there is no comparison to draw: give it what `bench --json` prints"
    );
    let (mut body, mut top) = (String::new(), LINE_HEIGHT / 2);
    for pair in comparisons.chunks(2) {
        for (column, comparison) in pair.iter().enumerate() {
            write!(body, r#"<g transform="translate({} {top})">"#, 12 + column * COLUMN_WIDTH)?;
            bars(&mut body, comparison)?;
            body += "</g>\n";
        }
        top += LINE_HEIGHT * (2 + pair.iter().map(|it| it.entries.len()).max().unwrap_or(0));
    }
    Ok(format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {} {top}" font-family="sans-serif" font-size="12">
<rect width="100%" height="100%" fill="white"/>
{body}</svg>"#,
        2 * COLUMN_WIDTH
    ))
}

fn bars(svg: &mut String, Comparison { work, unit, entries, .. }: &Comparison) -> fmt::Result {
    let better = if unit.is_a_rate() { "longer" } else { "shorter" };
    let (work, scale) = (encode_text(work), entries.iter().map(|it| it.most).fold(0.0, f64::max));
    writeln!(
        svg,
        r#"<text y="13"><tspan font-weight="bold">{work}</tspan> ({better} is better)</text>"#
    )?;
    for (line, entry) in (1..).zip(entries) {
        let [median, least, most] =
            [entry.median, entry.least, entry.most].map(|figure| BAR_WIDTH * figure / scale);
        let colour = if entry.system.starts_with("Dunlin") { "#1f6fb2" } else { "#b4b9bf" };
        let (top, name) = (line * LINE_HEIGHT, encode_text(&entry.system));
        writeln!(
            svg,
            r#"<g transform="translate({NAME_WIDTH} {top})"><text x="-6" y="12" text-anchor="end">{name}</text><rect y="1" width="{median:.1}" height="14" fill="{colour}"/><path d="M{least:.1} 8H{most:.1}" stroke="black"/></g>"#
        )?;
    }
    Ok(())
}

//! Lines over a run's time, with its faults shaded, as inline SVG.

use html_escape::encode_text;

use super::stalls;
use crate::history::{Fault, History};

const WIDTH: f64 = 1000.0;
const HEIGHT: f64 = 170.0;
/// The height of a fault in the background, above the chart.
const STRIP: f64 = 7.0;
/// Room for the labels on the left, and for those above and below.
const MARGINS: (f64, f64) = (56.0, 22.0);

pub struct Line {
    pub label: String,
    pub class: String,
    /// Seconds and a value. The line breaks at a `None`.
    pub points: Vec<(f64, Option<f64>)>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Scale {
    Linear,
    /// From 1 up.
    Logarithmic,
}

pub struct Chart<'a> {
    pub history: &'a History,
    pub seconds: f64,
}

/// From zero to at least `most`, a few round numbers apart.
fn ticks(most: f64, count: f64) -> Vec<f64> {
    let least_step = most.max(count) / count;
    let decade = 10_f64.powf(least_step.log10().floor());
    let step = [1.0, 2.0, 5.0].map(|it| it * decade).into_iter().find(|step| *step >= least_step);
    let step = step.unwrap_or(10.0 * decade);
    (0..=(most.max(1.0) / step).ceil() as usize).map(|tick| tick as f64 * step).collect()
}

impl Chart<'_> {
    fn x(&self, seconds: f64) -> f64 {
        WIDTH * (seconds / self.seconds).min(1.0)
    }

    pub fn draw(&self, title: &str, scale: Scale, lines: &[Line]) -> String {
        let most = lines
            .iter()
            .flat_map(|line| &line.points)
            .filter_map(|(_, value)| *value)
            .fold(1.0, f64::max);
        let levels = match scale {
            Scale::Linear => ticks(most, 4.0),
            Scale::Logarithmic => {
                (0..=most.log10().ceil().max(1.0) as i32).map(|it| 10_f64.powi(it)).collect()
            }
        };
        let scaled =
            |value: f64| if scale == Scale::Linear { value } else { value.max(1.0).log10() };
        let y = |value| HEIGHT * (1.0 - scaled(value) / scaled(levels[levels.len() - 1]));

        let mut marks = self.shading();
        for level in &levels {
            let y = y(*level);
            marks += &format!(
                "<path class=grid d='M0 {y:.1}H{WIDTH}'/><text x=-8 y={y:.1} class=level>{level}</text>"
            );
        }
        for tick in ticks(self.seconds, 10.0).into_iter().filter(|tick| *tick <= self.seconds) {
            marks += &format!(
                "<text x={:.1} y={} class=time>{tick} s</text>",
                self.x(tick),
                HEIGHT + 17.0
            );
        }
        let mut legend = String::new();
        for Line { label, class, points } in lines {
            let mut path = String::new();
            for run in points.split(|(_, value)| value.is_none()) {
                for (number, (seconds, value)) in run.iter().enumerate() {
                    let (pen, x) = (if number == 0 { "M" } else { "L" }, self.x(*seconds));
                    path += &format!("{pen}{x:.1} {:.1}h0", y(value.unwrap_or_default()));
                }
            }
            marks += &format!("<path class='line {class}' d='{path}'/>");
            legend += &format!("<span class='key {class}'>{label}</span>");
        }
        let (left, edge) = MARGINS;
        let frame =
            format!("{} {} {} {}", -left, -edge / 2.0, WIDTH + left + edge, HEIGHT + 1.5 * edge);
        format!(
            "<figure><figcaption><b>{title}</b>{legend}</figcaption>\
             <svg role=img aria-label='{title}' viewBox='{frame}'>{marks}</svg></figure>"
        )
    }

    fn shading(&self) -> String {
        let shade = |fault: &Fault| {
            let (class, top, height) = match stalls::is_within_limits(fault, self.history) {
                _ if fault.is_background => ("background", -STRIP - 2.0, STRIP),
                true => ("within", 0.0, HEIGHT),
                false => ("beyond", 0.0, HEIGHT),
            };
            let (from, to) = (self.x(fault.began.seconds()), self.x(fault.ended.seconds()));
            let (width, title) = (to - from, fault.to_string());
            format!(
                "<rect class={class} x={from:.1} y={top} width={width:.1} height={height}><title>{}</title></rect>",
                encode_text(&title)
            )
        };
        self.history.faults.iter().map(shade).collect()
    }
}

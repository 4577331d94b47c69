//! Time series plots as inline SVG. The shapes scale to any width, while the labels keep their size.

use std::ops::Range;

use maud::{Markup, Render, html};

use super::{format_number, sanitize_text};

/// Number of distinct series colours. The colour with this index is grey.
pub const COLOUR_COUNT: usize = 6;
/// The size of the SVG view box.
const WIDTH: f64 = 1000.0;
const HEIGHT: f64 = 200.0;

pub struct Plot<'a> {
    pub title: &'a str,
    pub axis: Axis,
    /// Sorted time ranges in seconds. There may be gaps between them.
    pub periods: &'a [Range<f64>],
    pub series: Vec<Series<'a>>,
    /// The y axis extends to at least this value.
    pub min_y_max: f64,
}

/// Whether the x axis shows the time since the first period or the time before the last.
#[derive(Clone, Copy)]
pub enum Axis {
    Elapsed,
    Ago,
}

pub struct Series<'a> {
    pub name: &'a str,
    pub colour: usize,
    pub stroke: Stroke,
    /// One value per period, or `None` if it is unknown.
    pub values: Vec<Option<f64>>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Stroke {
    /// Stacked on the preceding areas.
    Area,
    Line,
    Dashed,
}

impl Render for Plot<'_> {
    fn render(&self) -> Markup {
        let heights = self.compute_heights();
        let y_max =
            heights.iter().flatten().flatten().fold(self.min_y_max.max(1.0), |y_max, height| y_max.max(*height));
        let shapes = || self.series.iter().zip(&heights);
        // The tallest area is drawn first, and the lower ones over it.
        let areas = shapes().rev().filter(|(series, _)| series.stroke == Stroke::Area);
        let lines = shapes().filter(|(series, _)| series.stroke != Stroke::Area);
        html! {
            figure {
                h2 { (self.title) }
                svg.plot role="img" aria-label=(self.title) {
                    @for (position, label) in self.build_time_labels() {
                        text.time x=(format_percent(position)) y="100%" dy="20" text-anchor="middle" { (label) }
                    }
                    @for value in compute_ticks(y_max) {
                        @let y = format_percent(1.0 - value / y_max);
                        line x1="0" x2="100%" y1=(y) y2=(y) {}
                        text x="-8" y=(y) dy="4" text-anchor="end" { (format_compact(value)) }
                    }
                    svg viewBox={ "0 0 " (WIDTH) " " (HEIGHT) } preserveAspectRatio="none" {
                        @for (series, heights) in areas.chain(lines) {
                            path class=(series.get_css_classes()) d=(self.build_path(series.stroke, heights, y_max)) {
                                title { (sanitize_text(series.name)) }
                            }
                        }
                    }
                }
                ul.legend { @for series in &self.series {
                    li { i class=(series.get_css_classes()) {} bdi { (sanitize_text(series.name)) } }
                } }
            }
        }
    }
}

impl Plot<'_> {
    fn compute_heights(&self) -> Vec<Vec<Option<f64>>> {
        let mut baseline = vec![0.0; self.periods.len()];
        let add_to_baseline = |(below, value): (&mut f64, &Option<f64>)| {
            *below += value.unwrap_or(0.0);
            Some(*below)
        };
        let get_heights = |series: &Series| match series.stroke {
            Stroke::Area => baseline.iter_mut().zip(&series.values).map(add_to_baseline).collect(),
            Stroke::Line | Stroke::Dashed => series.values.clone(),
        };
        self.series.iter().map(get_heights).collect()
    }

    /// Returns the start time and the duration of the x axis.
    fn get_time_range(&self) -> (f64, f64) {
        let first = self.periods.first().map_or(0.0, |period| period.start);
        let last = self.periods.last();
        (first, last.map_or(0.0, |period| period.end - first).max(1.0))
    }

    /// Builds the SVG path. Areas and dashed lines are step functions; a solid line connects the values at the period
    /// ends.
    fn build_path(&self, stroke: Stroke, heights: &[Option<f64>], y_max: f64) -> String {
        let (first, length) = self.get_time_range();
        let x = |time: f64| WIDTH * (time - first) / length;
        let y = |height: f64| HEIGHT * (1.0 - height / y_max);
        let known: Vec<_> =
            self.periods.iter().zip(heights).filter_map(|(period, height)| Some((period, (*height)?))).collect();
        let mut path = String::new();
        for segment in known.chunk_by(|previous, next| previous.0.end >= next.0.start) {
            path += &match stroke {
                Stroke::Area => format!("M{:.1} {HEIGHT}", x(segment[0].0.start)),
                Stroke::Dashed => format!("M{:.1} {:.1}", x(segment[0].0.start), y(segment[0].1)),
                Stroke::Line => format!("M{:.1} {:.1}", x(segment[0].0.end), y(segment[0].1)),
            };
            path.extend(segment.iter().map(|(period, height)| match stroke {
                Stroke::Line => format!("L{:.1} {:.1}", x(period.end), y(*height)),
                Stroke::Area | Stroke::Dashed => format!("V{:.1}H{:.1}", y(*height), x(period.end)),
            }));
            path.extend((stroke == Stroke::Area).then(|| format!("V{HEIGHT}Z")));
        }
        path
    }

    /// Returns the x axis labels, each with its position from 0 to 1.
    fn build_time_labels(&self) -> impl Iterator<Item = (f64, String)> {
        let length = self.get_time_range().1;
        let units = [(86400.0, "d"), (3600.0, "h"), (60.0, "min")];
        let (unit, symbol) = units.into_iter().find(|(unit, _)| length >= 3.0 * unit).unwrap_or((1.0, "s"));
        compute_ticks(length / unit).map(move |time| match self.axis {
            Axis::Elapsed => (time * unit / length, format!("{} {symbol}", format_number(time))),
            Axis::Ago if time == 0.0 => (1.0, "now".into()),
            Axis::Ago => (1.0 - time * unit / length, format!("−{} {symbol}", format_number(time))),
        })
    }
}

impl Series<'_> {
    fn get_css_classes(&self) -> String {
        let stroke = match self.stroke {
            Stroke::Area => "area",
            Stroke::Line => "line",
            Stroke::Dashed => "dashed",
        };
        format!("{stroke} c{}", self.colour)
    }
}

/// Returns up to six round tick values from zero to `max_value`.
fn compute_ticks(max_value: f64) -> impl Iterator<Item = f64> {
    let power = 10f64.powf((max_value / 5.0).log10().floor());
    let step = [1.0, 2.0, 5.0].map(|multiplier| multiplier * power).into_iter().find(|step| max_value / step < 6.0);
    let step = step.unwrap_or(10.0 * power);
    (0..6).map(move |count| f64::from(count) * step).filter(move |tick| *tick <= max_value)
}

/// Formats `value` with an SI suffix, so that it fits in the margin.
fn format_compact(value: f64) -> String {
    match [(1e9, "G"), (1e6, "M"), (1e3, "k")].into_iter().find(|(unit, _)| value >= *unit) {
        Some((unit, symbol)) => format!("{}{symbol}", format_number(value / unit)),
        None => format_number(value),
    }
}

fn format_percent(fraction: f64) -> String {
    format!("{:.2}%", 100.0 * fraction)
}

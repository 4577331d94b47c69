//! Renders a replay's report as one self-contained HTML page with no scripts.

use kuntur_analysis::replay::{Period, Report};
use kuntur_dashboard::html::{Axis, COLOUR_COUNT, Plot, STYLE, Series, Stroke, render_document, sanitize_text};
use maud::{PreEscaped, html};

use super::{HEADINGS, format_rows, format_summary};

pub fn render(report: &Report, name: &str) -> String {
    let title = format!("Replay of {name}");
    let periods: Vec<_> = report.periods.iter().map(|period| period.from as f64..period.to as f64).collect();
    let plot = |title, series, min_y_max| Plot { title, axis: Axis::Elapsed, periods: &periods, series, min_y_max };
    let waiting = build_area_series(report, "all submitters", 0, |period| period.waiting);
    let body = html! {
        main {
            h1 { (sanitize_text(&title)) }
            section { @for line in format_summary(report) { p { (sanitize_text(&line)) } } }
            (plot("Cores in use", build_usage_series(report), report.cores))
            (plot("Jobs waiting", vec![waiting], 1.0))
            section {
                h2 { "Waits, shares and lost work" }
                .scroll { table.totalled {
                    thead { tr { @for heading in HEADINGS { th { (heading.replace('_', " ")) } } } }
                    tbody { @for row in format_rows(report) { tr { @for cell in row { td { (sanitize_text(&cell)) } } } } }
                } }
            }
        }
    };
    render_document(&title, html! { style { (PreEscaped(STYLE)) } }, body)
}

fn build_usage_series(report: &Report) -> Vec<Series<'_>> {
    let top_submitters = report.submitters.iter().take(COLOUR_COUNT).enumerate();
    let top_submitters = top_submitters
        .map(|(index, submitter)| build_area_series(report, &submitter.name, index, |period| period.cores[index]));
    let other_submitters =
        || build_area_series(report, "others", COLOUR_COUNT, |period| period.cores[COLOUR_COUNT..].iter().sum());
    top_submitters.chain((report.submitters.len() > COLOUR_COUNT).then(other_submitters)).collect()
}

fn build_area_series<'a>(report: &Report, name: &'a str, colour: usize, value: impl Fn(&Period) -> f64) -> Series<'a> {
    Series { name, colour, stroke: Stroke::Area, values: report.periods.iter().map(value).map(Some).collect() }
}

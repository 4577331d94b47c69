//! HTML components shared by several pages.

use std::ops::Range;

use kuntur_analysis::explain::render::Paragraph;
use kuntur_classad::Ad;
use kuntur_model::inline_environment;
use maud::{Markup, Render, html};

use crate::history::{Bucket, TIME_RANGES};
use crate::html::{Axis, Plot, Series, Stroke, format_number, sanitize_text};
use crate::{PAGE_SIZE, PageRequest, PageUrl};

/// A column's title and CSS classes: `words` or `prose` for a non-numeric column, and `minor` to hide it in a narrow
/// window.
pub type Heading = (&'static str, &'static str);

/// The time range of the history that a page displays.
pub struct HistoryRange<'a> {
    range_index: usize,
    pub buckets: Vec<&'a Bucket>,
    periods: Vec<Range<f64>>,
}

impl<'a> HistoryRange<'a> {
    pub fn from_request(request: &PageRequest<'a>) -> HistoryRange<'a> {
        let range_index = TIME_RANGES.iter().position(|(name, ..)| request.url.get("past") == Some(name)).unwrap_or(0);
        let buckets: Vec<_> = request.history.buckets(range_index).collect();
        HistoryRange { range_index, periods: buckets.iter().map(|bucket| bucket.period.clone()).collect(), buckets }
    }

    pub fn render_selector(&self, url: &PageUrl) -> Markup {
        html! {
            nav aria-label="How far back" { @for (range_index, (name, ..)) in TIME_RANGES.iter().enumerate() {
                @let current = (range_index == self.range_index).then_some("true");
                a href=(url.clone().with("past", name)) aria-current=[current] { "Past " (name) }
            } }
        }
    }

    pub fn build_series<'n>(
        &self,
        name: &'n str,
        (stroke, colour): (Stroke, usize),
        value: impl Fn(&Bucket) -> Option<f64>,
    ) -> Series<'n> {
        Series { name, colour, stroke, values: self.buckets.iter().map(|bucket| value(bucket)).collect() }
    }

    pub fn render_plot(&self, title: &str, series: Vec<Series>) -> Markup {
        Plot { title, axis: Axis::Ago, periods: &self.periods, series, min_y_max: 1.0 }.render()
    }
}

pub fn render_tile(label: &str, value: f64, caption: &str) -> Markup {
    html! { (label) b { (format_number(value)) } small { (caption) } }
}

/// Renders `tile` as a link that toggles the list filter `name=value`.
pub fn render_filter_tile(url: &PageUrl, (name, value): (&str, &str), tile: Markup) -> Markup {
    let is_active = url.get(name) == Some(value);
    let link = url.clone().with("from", "").with(name, if is_active { "" } else { value });
    html! { a href=(link) aria-current=[is_active.then_some("true")] { (tile) } }
}

pub fn render_table(headings: &[Heading], rows: &[Markup], empty_message: &str) -> Markup {
    html! {
        @if rows.is_empty() { p.faint { (empty_message) } } @else {
            .scroll { table {
                thead { tr { @for (title, class) in headings { th class=(class) { (title) } } } }
                tbody { @for row in rows { tr { (row) } } }
            } }
        }
    }
}

/// Renders the pagination links, which set the `from` parameter. There is no link to the previous page.
pub fn render_pager(url: &PageUrl, next: Option<impl ToString>) -> Markup {
    let first = url.get("from").map(|_| url.clone().with("from", ""));
    html! {
        @if first.is_some() || next.is_some() {
            .row {
                span { @if let Some(first) = first { a href=(first) { "« First page" } } }
                @if let Some(next) = next { a rel="next" href=(url.clone().with("from", next)) { "Next page ›" } }
            }
        }
    }
}

/// Renders a filter form with `fields`, which keeps the current value of `preserved_parameter`.
pub fn render_filter_form(url: &PageUrl, preserved_parameter: &str, fields: Markup) -> Markup {
    html! {
        form role="search" {
            @if let Some(value) = url.get(preserved_parameter) {
                input type="hidden" name=(preserved_parameter) value=(value);
            }
            (fields)
            button { "Filter" }
        }
    }
}

pub fn render_search_field(url: &PageUrl, name: &str, label: &str) -> Markup {
    html! { input type="search" name=(name) value=[url.get(name)] placeholder=(label) aria-label=(label); }
}

/// Renders `amount` as a fraction of `total`, with an optional marker at `mark`.
pub fn render_bar(amount: f64, mark: Option<f64>, total: f64, colour: usize) -> Markup {
    let to_percent =
        |value: f64| format!("{:.1}%", if total > 0.0 { (100.0 * value / total).clamp(0.0, 100.0) } else { 0.0 });
    html! {
        svg class={ "bar c" (colour) } aria-hidden="true" {
            rect y="3" height="8" rx="2" width="100%" {}
            rect y="3" height="8" rx="2" width=(to_percent(amount)) {}
            @if let Some(x) = mark.map(to_percent) { line x1=(x) x2=(x) y1="0" y2="14" {} }
        }
    }
}

/// `state_name` is also used as a CSS class, so it must not be user input.
pub fn render_state(state_name: &'static str) -> Markup {
    html! { span class={ "state " (state_name) } { (state_name) } }
}

/// Renders an explanation with the same text as `kuntur why`.
pub fn render_explanation(summary: &str, paragraphs: &[Paragraph], warnings: &[String]) -> Markup {
    html! {
        section {
            p.answer { (sanitize_text(summary)) }
            @let sentences = paragraphs.first().map_or(&[][..], Vec::as_slice);
            @for sentence in sentences.iter().take(PAGE_SIZE) { p { (sanitize_text(sentence)) } }
            @if sentences.len() > PAGE_SIZE {
                p.faint { "The command `kuntur why` has " (sentences.len() - PAGE_SIZE) " more." }
            }
            @for warning in warnings { p.faint { "Warning: " (sanitize_text(warning)) } }
            @for lines in paragraphs.iter().skip(1).filter(|lines| !lines.is_empty()) {
                pre { @for line in lines { (sanitize_text(line)) "\n" } }
            }
        }
    }
}

pub fn render_attributes(ad: &Ad) -> Markup {
    let mut lines: Vec<_> =
        inline_environment(ad).iter().map(|(name, expr)| sanitize_text(&format!("{name} = {expr}"))).collect();
    lines.sort_by_cached_key(|line| line.to_lowercase());
    html! { details { summary { "Attributes" } pre { (lines.join("\n")) } } }
}

//! HTML helpers shared by the dashboard and the replay report. No page has a script, and maud escapes all interpolated
//! text.

mod plot;

use kuntur_model::escape_control_characters;
use maud::{DOCTYPE, Markup, html};

pub use self::plot::{Axis, COLOUR_COUNT, Plot, Series, Stroke};

pub const STYLE: &str = include_str!("style.css");
const MAX_TEXT_LENGTH: usize = 2000;

pub fn render_document(title: &str, head: Markup, body: Markup) -> String {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (sanitize_text(title)) }
                (head)
            }
            body { (body) }
        }
    };
    page.into_string()
}

/// Escapes control characters in user-supplied `text`, and truncates it to `MAX_TEXT_LENGTH` characters.
pub fn sanitize_text(text: &str) -> String {
    match text.char_indices().nth(MAX_TEXT_LENGTH) {
        Some((end, _)) => format!("{}…", escape_control_characters(&text[..end])),
        None => escape_control_characters(text).into_owned(),
    }
}

/// Formats `value` with thousands separators, and with decimals only below 100.
pub fn format_number(value: f64) -> String {
    match value.abs() {
        ..10.0 => ((value * 100.0).round() / 100.0 + 0.0).to_string(),
        ..100.0 => ((value * 10.0).round() / 10.0).to_string(),
        magnitude @ ..1e15 => {
            let mut digits = format!("{magnitude:.0}");
            for index in (1..digits.len()).rev().skip(2).step_by(3) {
                digits.insert(index, ',');
            }
            if value < 0.0 { format!("-{digits}") } else { digits }
        }
        _ => format!("{value:.1e}"),
    }
}

//! Formats sizes, ages and attribute values for explanations.

use indexmap::IndexSet;
use kuntur_classad::{Context, Expr, Node};

const MAX_VALUES: usize = 6;
const MAX_VALUE_LENGTH: usize = 80;

/// Formats a value of the slot attribute `attribute`. Memory and disk use the largest unit that is exact.
pub fn format_amount(attribute: &str, mut number: f64) -> String {
    let mut units = match &*attribute.to_ascii_lowercase() {
        "memory" => &["MiB", "GiB", "TiB"][..],
        "disk" => &["KiB", "MiB", "GiB", "TiB"][..],
        _ => return number.to_string(),
    };
    while units.len() > 1 && number != 0.0 && number % 1024.0 == 0.0 {
        number /= 1024.0;
        units = &units[1..];
    }
    match number / (1 << 20) as f64 {
        gibibytes if units[0] == "KiB" && gibibytes > 1.0 => format!("{number} KiB ({gibibytes:.1} GiB)"),
        _ => format!("{number} {}", units[0]),
    }
}

pub fn format_age(timestamp: i64, now: i64) -> String {
    match now.saturating_sub(timestamp).max(0) {
        seconds @ ..120 => format!("{seconds} s ago"),
        seconds @ ..7200 => format!("{} min ago", seconds / 60),
        seconds => format!("{} h ago", seconds / 3600),
    }
}

/// Appends a full stop to `text`, unless it ends with one or with a question mark.
pub fn to_sentence(text: String) -> String {
    if text.ends_with(['.', '?']) { text } else { text + "." }
}

pub fn truncate(text: String) -> String {
    text.char_indices().nth(MAX_VALUE_LENGTH).map_or_else(|| text.clone(), |(end, _)| format!("{}...", &text[..end]))
}

/// Returns `Name = value` for the first `MAX_VALUES` attributes that `clause` references.
pub fn format_referenced_values(clause: &Expr, context: Context) -> Vec<String> {
    let mut references = IndexSet::new();
    let mut pending = vec![clause];
    while let Some(expr) = pending.pop().filter(|_| references.len() < MAX_VALUES) {
        match expr.node() {
            Some(Node::Attribute(_) | Node::Scoped(..)) => _ = references.insert(expr),
            Some(node) => pending.extend(node.children().collect::<Vec<_>>().into_iter().rev()),
            None => {}
        }
    }
    references.into_iter().map(|name| format!("{name} = {}", truncate(context.evaluate(name).to_string()))).collect()
}

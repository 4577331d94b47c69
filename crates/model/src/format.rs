//! Formats counts and numbers for messages.

/// Returns `noun` for a `count` of 1, and its regular plural otherwise.
pub fn pluralize(count: usize, noun: &str) -> String {
    if count == 1 { noun.into() } else { format!("{noun}s") }
}

/// Formats `count` with its `noun`, as in `1 slot` or `2 slots`.
pub fn format_count(count: usize, noun: &str) -> String {
    format!("{count} {}", pluralize(count, noun))
}

/// Rounds `number` to three decimals.
pub fn round_to_thousandths(number: f64) -> f64 {
    (number * 1000.0).round() / 1000.0
}

/// Formats `number` with at most three decimals and no trailing zeros.
pub fn format_number(number: f64) -> String {
    round_to_thousandths(number).to_string()
}

//! Escaping of user-supplied text for display.

use std::borrow::Cow;

/// Escapes the control characters in `text`, so that it cannot forge a table row or inject terminal escape sequences.
pub fn escape_control_characters(text: &str) -> Cow<'_, str> {
    if !text.contains(char::is_control) {
        return text.into();
    }
    let escape = |character: char| {
        if character.is_control() { character.escape_default().collect() } else { character.to_string() }
    };
    text.chars().map(escape).collect()
}

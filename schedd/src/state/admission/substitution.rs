//! Substitutes text from a job into an administrator's expression, so that it cannot close an enclosing quote or
//! bracket.

use kuntur_classad::{Expr, Value};

/// Returns the source text of `expr`, or the unquoted contents of a string literal.
pub(super) fn to_substitution_text(expr: &Expr) -> String {
    match expr.as_literal() {
        Some(Value::String(text)) => text.to_string(),
        _ => expr.to_long(),
    }
}

pub(super) fn append_escaped(text: &str, output: &mut String) -> Result<(), String> {
    if !ends_inside_string(output) && is_self_contained(text) {
        output.push_str(text);
    } else if ends_inside_string(output) && !text.ends_with('\\') {
        output.push_str(&text.replace('"', "\\\""));
    } else {
        return Err(format!("the job's text `{text:.100}` would change the expression around it"));
    }
    Ok(())
}

fn is_self_contained(text: &str) -> bool {
    let has_no_delimiters = !text.contains(['"', '\'', '(', ')', '[', ']', '{', '}', '\n']) && !text.contains("/*");
    has_no_delimiters || Expr::parse_long(text).is_ok() && Expr::parse_long(&format!("({text})")).is_ok()
}

fn ends_inside_string(text: &str) -> bool {
    let mut open_quote = None;
    let mut is_escaped = false;
    for byte in text.bytes() {
        match open_quote {
            None if matches!(byte, b'"' | b'\'') => open_quote = Some(byte),
            Some(quote) if byte == quote && !is_escaped => open_quote = None,
            _ => {}
        }
        // A backslash escapes another in a quoted name, but not in a string.
        is_escaped = byte == b'\\' && !(is_escaped && open_quote == Some(b'\''));
    }
    open_quote == Some(b'"')
}

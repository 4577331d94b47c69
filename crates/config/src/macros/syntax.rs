//! Lexical helpers that several statements share.

/// Returns whether `text` is a valid macro name.
pub fn is_name(text: &str) -> bool {
    !text.is_empty() && text.chars().all(is_name_char)
}

pub(super) fn is_name_char(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_' || c == '.'
}

/// Splits a list at commas and whitespace.
pub fn split_list(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| c == ',' || c.is_whitespace()).filter(|item| !item.is_empty())
}

/// Returns the name at the start of `text`, and the rest without leading whitespace.
pub(super) fn split_first_word(text: &str) -> (&str, &str) {
    let (word, rest) = text.split_at(text.find(|c| !is_name_char(c)).unwrap_or(text.len()));
    (word, rest.trim_start())
}

/// Splits `(inside)rest` at the parenthesis that closes the first.
pub(super) fn split_parenthesised(text: &str) -> Option<(&str, &str)> {
    let text = text.strip_prefix('(')?;
    let mut depth = 1;
    let end = text.bytes().position(|byte| {
        depth += i32::from(byte == b'(') - i32::from(byte == b')');
        depth == 0
    })?;
    Some((&text[..end], &text[end + 1..]))
}

/// Splits `NAME:default`.
pub(super) fn split_name_and_default(text: &str) -> (&str, Option<&str>) {
    text.split_once(':').map_or((text, None), |(name, default)| (name, Some(default)))
}

/// Splits on the commas that are outside brackets and double quotes.
pub(super) fn split_arguments(text: &str) -> Vec<&str> {
    let mut depth = 0;
    let mut is_quoted = false;
    let is_separator = |c| {
        match c {
            '"' => is_quoted = !is_quoted,
            '(' | '[' | '{' if !is_quoted => depth += 1,
            ')' | ']' | '}' if !is_quoted => depth -= 1,
            _ => {}
        }
        c == ',' && depth == 0 && !is_quoted
    };
    text.split(is_separator).map(str::trim).collect()
}

/// Replaces each `$(NAME)` or `$(NAME:default)` for which `get_value` returns text, and keeps the others.
pub(super) fn substitute(text: &str, get_value: impl Fn(&str) -> Option<String>) -> Result<String, String> {
    let mut output = String::new();
    let mut rest = text;
    while let Some(index) = rest.find("$(") {
        output.push_str(&rest[..index]);
        let after = &rest[index + 2..];
        let name = &after[..after.find([':', ')', '$']).unwrap_or(after.len())];
        let replacement = get_value(name).filter(|_| !output.ends_with('$') && !after[name.len()..].starts_with('$'));
        let Some(replacement) = replacement else {
            output.push_str("$(");
            rest = after;
            continue;
        };
        let (contents, tail) = split_parenthesised(&rest[index + 1..]).ok_or_else(|| format_unclosed_error(""))?;
        output.push_str(split_name_and_default(contents).1.filter(|_| replacement.is_empty()).unwrap_or(&replacement));
        rest = tail;
        check_value_size(&output)?;
    }
    Ok(output + rest)
}

pub(super) fn format_unclosed_error(function: &str) -> String {
    format!("${function}( has no closing parenthesis")
}

pub(super) fn check_value_size(value: &str) -> Result<(), String> {
    if value.len() > super::MAX_VALUE_BYTES {
        return Err(format!("a value expands to more than {} MiB", super::MAX_VALUE_BYTES >> 20));
    }
    Ok(())
}

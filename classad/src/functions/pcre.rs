//! Translates the PCRE syntax that `fancy_regex` interprets differently.

use std::fmt::Write;

/// In PCRE, `$` also matches before a trailing line break. Emulating that is slow, so it is done only if
/// `final_newline` is true. Returns `None` for a pattern that PCRE rejects but `fancy_regex` accepts.
pub(super) fn translate(mut pattern: &[u8], final_newline: bool) -> Option<String> {
    let mut out = String::new();
    loop {
        pattern = match pattern {
            [] => return Some(out),
            [b'{', rest @ ..] if parse_repetition_bounds(rest).is_some_and(|(min, max)| min > max) => return None,
            [b'\\', rest @ ..] => translate_escape(rest, false, &mut out),
            [b'[', rest @ ..] => translate_class(rest, &mut out),
            [b'$', rest @ ..] if final_newline => push_text(r"(?:$|(?=\n\z))", rest, &mut out),
            [byte, rest @ ..] => push_verbatim(*byte, rest, &mut out),
        }
    }
}

/// Parses the bounds of a repetition. `pattern` starts after its `{`.
fn parse_repetition_bounds(pattern: &[u8]) -> Option<(u32, u32)> {
    let end =
        pattern.iter().position(|byte| !matches!(byte, b'0'..=b'9' | b',')).filter(|&end| pattern[end] == b'}')?;
    let (min, max) = str::from_utf8(&pattern[..end]).ok()?.split_once(',')?;
    Some((min.parse().ok()?, max.parse().ok()?))
}

/// Translates an escape sequence; `pattern` starts after the backslash. Like the functions below, it returns the rest
/// of the pattern.
fn translate_escape<'p>(pattern: &'p [u8], in_class: bool, out: &mut String) -> &'p [u8] {
    match pattern {
        [] => push_text("\\", pattern, out),
        [b'Q', rest @ ..] => {
            let (quoted, rest) = rest.split_at(memchr::memmem::find(rest, br"\E").unwrap_or(rest.len()));
            quoted.iter().fold(rest, |rest, &byte| push_escaped_byte(byte, rest, out))
        }
        [b'E', rest @ ..] => rest,
        [b'0', rest @ ..] => {
            let (digits, rest) = rest.split_at(rest.iter().take(2).take_while(|d| matches!(d, b'0'..=b'7')).count());
            push_escaped_byte(digits.iter().fold(0, |code, digit| code * 8 + (digit - b'0')), rest, out)
        }
        [b'h', rest @ ..] => push_text(r"[\t\x20\xA0]", rest, out),
        [b'H', rest @ ..] => push_text(r"[^\t\x20\xA0]", rest, out),
        [b'v', rest @ ..] => push_text(r"[\n-\r\x85]", rest, out),
        [b'V', rest @ ..] => push_text(r"[^\n-\r\x85]", rest, out),
        [b'Z', rest @ ..] if !in_class => push_text(r"(?=\n?\z)", rest, out),
        [letter, rest @ ..] if letter.is_ascii_alphanumeric() => {
            push_verbatim(*letter, push_text("\\", rest, out), out)
        }
        [byte, rest @ ..] => push_escaped_byte(*byte, rest, out),
    }
}

/// Translates a character class; `pattern` starts after the `[`. PCRE has no nested classes and no set operators.
fn translate_class<'p>(mut pattern: &'p [u8], out: &mut String) -> &'p [u8] {
    out.push('[');
    if let [b'^', rest @ ..] = pattern {
        pattern = push_text("^", rest, out);
    }
    if let [b']', rest @ ..] = pattern {
        pattern = push_escaped_byte(b']', rest, out);
    }
    loop {
        pattern = match pattern {
            [] => return pattern,
            [b']', rest @ ..] => return push_text("]", rest, out),
            [b'\\', rest @ ..] => translate_escape(rest, true, out),
            [b'[', b':', rest @ ..] if let Some(end) = rest.iter().take(10).position(|&byte| byte == b']') => {
                push_text(&String::from_utf8_lossy(&pattern[..end + 3]), &rest[end + 1..], out)
            }
            [b'-', b'-', rest @ ..] => push_text(r"-\x2D", rest, out),
            [byte @ (b'[' | b'&' | b'~' | b' ' | b'#'), rest @ ..] => push_escaped_byte(*byte, rest, out),
            [byte, rest @ ..] => push_verbatim(*byte, rest, out),
        }
    }
}

fn push_text<'p>(text: &str, rest: &'p [u8], out: &mut String) -> &'p [u8] {
    out.push_str(text);
    rest
}

fn push_verbatim<'p>(byte: u8, rest: &'p [u8], out: &mut String) -> &'p [u8] {
    if byte.is_ascii() {
        push_text(char::from(byte).encode_utf8(&mut [0]), rest, out)
    } else {
        push_escaped_byte(byte, rest, out)
    }
}

fn push_escaped_byte<'p>(byte: u8, rest: &'p [u8], out: &mut String) -> &'p [u8] {
    write!(out, r"\x{byte:02X}").expect("writing to memory does not fail");
    rest
}

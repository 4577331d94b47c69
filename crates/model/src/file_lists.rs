//! The syntax of a job's file lists, shared by submit and file transfer.

/// The maximum number of files and directories in one transfer.
pub const MAX_ENTRIES: usize = 1_000_000;

/// Returns the names in a comma-separated list such as `a, b`.
pub fn parse_file_list(text: &str) -> impl Iterator<Item = &str> {
    text.split(',').map(str::trim).filter(|name| !name.is_empty())
}

/// Parses `a = b; c = d` into names and paths. An invalid pair is returned as `Err` with its text. A backslash escapes
/// `=` and `;`, and `=` needs no escape in a URL.
pub fn parse_remap_list(text: &str) -> impl Iterator<Item = Result<(String, String), &str>> {
    let unescape = |part: &str| part.trim().replace("\\=", "=").replace("\\;", ";");
    split_unescaped(text, ';').map(str::trim).filter(|pair| !pair.is_empty()).map(move |pair| {
        let mut parts = split_unescaped(pair, '=');
        let name = parts.next().unwrap_or_default();
        let path = pair.get(name.len() + 1..).unwrap_or_default();
        let is_valid = !name.is_empty() && !path.is_empty() && (parts.count() == 1 || path.contains("://"));
        if is_valid { Ok((unescape(name), unescape(path))) } else { Err(pair) }
    })
}

fn split_unescaped(text: &str, separator: char) -> impl Iterator<Item = &str> {
    let mut previous = None;
    text.split(move |c| previous.replace(c) != Some('\\') && c == separator)
}

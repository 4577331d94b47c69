//! Removing the credentials that a URL can hold: its user information, query and fragment.

use kuntur_classad::{Expr, Name};

const SCHEME_SEPARATOR: &str = "://";
const PLACEHOLDER: &str = "***";

/// Redacts every URL in free text, where a URL ends at whitespace or a double quote.
pub fn redact_urls(text: &str) -> String {
    text.split_inclusive(is_delimiter)
        .flat_map(|word| {
            let (url, delimiter) = word.split_at(word.trim_end_matches(is_delimiter).len());
            [redact_url(url), delimiter.to_owned()]
        })
        .collect()
}

/// Redacts `text` from its first URL on. Everything after a `?` or `#` counts as that URL's query or fragment.
pub fn redact_url(text: &str) -> String {
    let mut parts = text.split(SCHEME_SEPARATOR);
    let mut redacted = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        redacted.push_str(SCHEME_SEPARATOR);
        let host_index = find_user_info_end(part).inspect(|_| redacted.push_str(PLACEHOLDER)).unwrap_or(0);
        let location = &part[host_index..];
        match location.find(['?', '#']) {
            Some(index) => return redacted + &location[..=index] + PLACEHOLDER,
            None => redacted.push_str(location),
        }
    }
    redacted
}

/// Returns the redacted value of attribute `name`, or `None` if `expr` holds no URL credentials.
pub fn redact_attribute(name: &Name, expr: &Expr) -> Option<Expr> {
    if !contains_url(expr) {
        return None;
    }
    let redacted: Expr = match expr.as_literal().and_then(|value| value.as_str()) {
        // In this list only a comma ends a URL.
        Some(list) if name.as_str().to_ascii_lowercase().ends_with("transferinput") => {
            list.split(',').map(redact_url).collect::<Vec<_>>().join(",").into()
        }
        Some(text) => redact_urls(text).into(),
        None => redact_urls(&expr.to_string()).parse().unwrap_or_default(),
    };
    (redacted != *expr).then_some(redacted)
}

fn contains_url(expr: &Expr) -> bool {
    match expr.node() {
        Some(node) => node.children().any(contains_url),
        None => expr.as_literal().and_then(|value| value.as_str()).is_some_and(|text| text.contains(SCHEME_SEPARATOR)),
    }
}

fn is_delimiter(character: char) -> bool {
    character.is_whitespace() || character == '"'
}

/// Returns the index of the `@` that ends the user information in `text`, which follows a URL's `://`.
fn find_user_info_end(text: &str) -> Option<usize> {
    // An image digest also follows an `@`, as in `docker://debian:13@sha256:...`.
    let text = text.split("@sha256:").next()?;
    let authority = text.split(['/', '?', '#']).next()?;
    // A port that is not a number is the start of a password with an unescaped `/`, `?` or `#`.
    let port = authority.rsplit(['@', ']']).next()?.split_once(':').map(|(_, port)| port);
    if port.is_some_and(|port| port.parse::<u16>().is_err()) { text.rfind('@') } else { authority.rfind('@') }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn credentials_are_redacted_in_every_kind_of_attribute() {
        #[rustfmt::skip]
        let cases = [
            ("Args", r#""-i https://ana:secret@host:8/a@b?sig=secret,secret -o x""#, r#""-i https://***@host:8/a@b?*** -o x""#),
            ("Args", r#""http://secret@[::1]/a,ftp://ana:sec/ret@host/b#secret""#, r#""http://***@[::1]/a,ftp://***@host/b#***""#),
            ("Args", r#""https://host/a?next=http://host/secret""#, r#""https://host/a?***""#),
            ("TransferInput", r#""a?,http://host/b?two secrets,c""#, r#""a?,http://host/b?***,c""#),
            ("Mirrors", r#"{ [url = "http://host/a?secret"], 1 + 1 }"#, r#"{ [url = "http://host/a?***"], 1 + 1 }"#),
            ("ContainerImage", r#""docker://debian:13@sha256:00""#, r#""docker://debian:13@sha256:00""#),
            ("Args", r#""ana@host why? http://host:80/a@b""#, r#""ana@host why? http://host:80/a@b""#),
        ];
        for (name, original, expected) in cases {
            let (original, expected): (Expr, Expr) = (original.parse().unwrap(), expected.parse().unwrap());
            assert_eq!(redact_attribute(&name.into(), &original), (expected != original).then_some(expected));
        }
    }
}

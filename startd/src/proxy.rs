//! The proxies in the startd's environment, whose URLs may contain credentials that must be hidden from jobs.

use std::env;

const VARIABLE_NAMES: [&str; 4] = ["HTTP_PROXY", "HTTPS_PROXY", "FTP_PROXY", "ALL_PROXY"];

/// Returns the name and URL of each proxy variable, in upper or lower case.
pub fn get_variables() -> impl Iterator<Item = (String, String)> {
    let variables = env::vars_os().filter_map(|(name, url)| name.into_string().ok().zip(url.into_string().ok()));
    variables.filter(|(name, _)| VARIABLE_NAMES.iter().any(|proxy_name| name.eq_ignore_ascii_case(proxy_name)))
}

pub fn has_credentials() -> bool {
    get_variables().any(|(_, url)| find_credentials(&url).is_some())
}

/// Removes every proxy's `user:password@` from `text`, such as a URL or an error message that quotes one.
pub fn remove_credentials(text: &str) -> String {
    let urls: Vec<String> = get_variables().map(|(_, url)| url).collect();
    let mut credentials: Vec<&str> = urls.iter().filter_map(|url| find_credentials(url)).collect();
    // One proxy's credentials may be a suffix of another's.
    credentials.sort_by_key(|credentials| std::cmp::Reverse(credentials.len()));
    credentials.into_iter().fold(text.to_owned(), |text, credentials| text.replace(credentials, ""))
}

/// Returns the `user:password@` part of `url`, whose scheme is optional.
fn find_credentials(url: &str) -> Option<&str> {
    let prefix = &url[..=url.rfind('@')?];
    Some(prefix.split_once("://").filter(|(scheme, _)| !scheme.contains(':')).map_or(prefix, |(_, rest)| rest))
}

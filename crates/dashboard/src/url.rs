//! Page URLs. All are relative, so that the dashboard works under any path prefix.

use std::collections::BTreeMap;
use std::str::FromStr;

use anyhow::{Context, Result, anyhow};
use maud::Render;

#[derive(Clone)]
pub struct PageUrl {
    pub page: String,
    /// The query parameters. Empty values are omitted, since a blank form field means no filter.
    parameters: BTreeMap<String, String>,
}

impl PageUrl {
    pub fn parse(text: &str) -> PageUrl {
        let (page, query) = text.split_once('?').unwrap_or((text, ""));
        let add = |url: PageUrl, (name, value): (_, _)| url.with(&String::from(name), value);
        form_urlencoded::parse(query.as_bytes()).fold(PageUrl::new(page), add)
    }

    pub(super) fn new(page: &str) -> PageUrl {
        PageUrl { page: page.into(), parameters: BTreeMap::new() }
    }

    pub(super) fn with(mut self, name: &str, value: impl ToString) -> PageUrl {
        match value.to_string() {
            blank if blank.is_empty() => self.parameters.remove(name),
            value => self.parameters.insert(name.into(), value),
        };
        self
    }

    pub(super) fn get(&self, name: &str) -> Option<&str> {
        self.parameters.get(name).map(String::as_str)
    }

    pub(super) fn get_required(&self, name: &str) -> Result<&str> {
        self.get(name).with_context(|| format!("the URL has no parameter {name}"))
    }

    pub(super) fn get_number<T: FromStr>(&self, name: &str) -> Result<Option<T>> {
        let parse = |text: &str| {
            text.trim().parse().map_err(|_| anyhow!("{name} must be a non-negative integer, not {text:?}"))
        };
        self.get(name).map(parse).transpose()
    }

    /// Returns a predicate that tests whether a name contains the `find` parameter, ignoring case.
    pub(super) fn build_name_filter(&self) -> impl Fn(&str) -> bool {
        let substring = self.get("find").map(|substring| substring.trim().to_lowercase());
        move |name| substring.as_ref().is_none_or(|substring| name.to_lowercase().contains(substring))
    }

    /// Returns true if this URL is the redirect target of an accepted form.
    pub fn is_after_form_submission(&self) -> bool {
        self.get("changed").is_some()
    }
}

impl Render for PageUrl {
    fn render_to(&self, page: &mut String) {
        let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(&self.parameters).finish();
        format!("./{}{}{query}", self.page, if query.is_empty() { "" } else { "?" }).render_to(page);
    }
}

//! The dashboard's pages. Each is rendered on the negotiator and has a bounded number of rows.
//!
//! Jobs are queried from the schedds with the viewer's permissions, so a page shows no more than their commands would.

mod accounts;
mod components;
mod history;
pub mod html;
mod machines;
mod overview;
mod queue;
mod sample;
mod url;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use kuntur_classad::Ad;
use kuntur_client::{Client, ClientError};
use kuntur_protocol::ApiError;
use kuntur_protocol::api::DashboardPage;
use kuntur_protocol::credentials::Identity;
use maud::{Markup, html};
use tokio::runtime::Handle;

pub use self::history::History;
use self::sample::AccountKind;
pub use self::sample::PoolSample;
pub use self::url::PageUrl;
use crate::html::{STYLE, render_document, sanitize_text};

const STYLESHEET: &str = "style.css";
/// Maximum number of table rows on one page.
const PAGE_SIZE: usize = 50;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
const REFRESH_SECONDS: u32 = 15;
/// Each section's title, list page and detail page.
const SECTIONS: [(&str, &str, &str); 5] = [
    ("Pool", "", ""),
    ("Users", "users", "user"),
    ("Groups", "groups", "group"),
    ("Machines", "machines", "slot"),
    ("Queue", "queue", "job"),
];

type NamedSlots = Vec<(String, Arc<Ad>)>;

/// A page request and the data needed to render it. Rendering blocks the calling thread.
pub struct PageRequest<'a> {
    pub url: PageUrl,
    pub form_error: Option<String>,
    pub viewer: &'a Identity,
    /// A client with the viewer's permissions.
    pub client: Client,
    pub runtime: &'a Handle,
    pub sample: &'a PoolSample,
    pub history: &'a History,
    /// Returns the next batch of slots whose names sort after the argument. The batch is empty after the last slot.
    pub slots_after: &'a dyn Fn(&str) -> Result<NamedSlots, ApiError>,
}

pub fn get_stylesheet(url: &PageUrl) -> Option<DashboardPage> {
    (url.page == STYLESHEET).then(|| DashboardPage { status: 200, media_type: "text/css".into(), body: STYLE.into() })
}

impl PageRequest<'_> {
    pub fn render(&self) -> DashboardPage {
        let (status, content) = match self.render_content() {
            Ok(content) => (200, content),
            Err(error) => {
                let is_unavailable = error.downcast_ref().is_some_and(ClientError::is_unavailable);
                let cause = sanitize_text(&format!("{error:#}"));
                let message = html! { p.notice role="alert" { "This page cannot be shown: " (cause) } };
                (if is_unavailable { 503 } else { 404 }, message)
            }
        };
        let status = if self.form_error.is_some() { 400 } else { status };
        DashboardPage { status, media_type: "text/html; charset=utf-8".into(), body: self.render_layout(content) }
    }

    fn render_content(&self) -> Result<Markup> {
        match &*self.url.page {
            "" => Ok(overview::render(self)),
            "users" => accounts::render_list(self, AccountKind::User),
            "user" => accounts::render_detail(self, AccountKind::User),
            "groups" => accounts::render_list(self, AccountKind::Group),
            "group" => accounts::render_detail(self, AccountKind::Group),
            "machines" => machines::render_list(self),
            "slot" => machines::render_detail(self),
            "queue" => queue::render_list(self),
            "job" => queue::render_detail(self),
            other => Err(anyhow!("there is no page {other:?}")),
        }
    }

    fn render_layout(&self, content: Markup) -> String {
        let page = &*self.url.page;
        let section = SECTIONS
            .iter()
            .find(|(_, list_page, detail_page)| [*list_page, *detail_page].contains(&page))
            .map(|(title, ..)| *title);
        let head = html! {
            link rel="stylesheet" href=(STYLESHEET);
            link rel="icon" href="data:,";
            @if page.is_empty() { meta http-equiv="refresh" content=(REFRESH_SECONDS); }
        };
        let body = html! {
            header { div {
                b { "Kuntur" }
                nav { @for (title, list_page, _) in SECTIONS {
                    @let current = (section == Some(title)).then_some("page");
                    a href=(PageUrl::new(list_page)) aria-current=[current] { (title) }
                } }
                small { bdi { (sanitize_text(&self.viewer.name)) } " · " (self.viewer.role) }
            } }
            main {
                @if let Some(form_error) = &self.form_error {
                    p.notice role="alert" { "The form failed: " (sanitize_text(form_error)) }
                }
                (content)
            }
        };
        render_document(&section.map_or("Kuntur".into(), |title| format!("{title} · Kuntur")), head, body)
    }

    fn block_on<T, E: Into<anyhow::Error>>(&self, future: impl Future<Output = Result<T, E>>) -> Result<T> {
        let result = self.runtime.block_on(async { tokio::time::timeout(REQUEST_TIMEOUT, future).await });
        result.map_err(|_| ClientError::Timeout(REQUEST_TIMEOUT))?.map_err(Into::into)
    }
}

//! The user and group pages, which compare usage with fair share.

use anyhow::{Context, Result};
use kuntur_matchmaker::{PriorityPolicy, ShareLimit};
use kuntur_protocol::credentials::Role;
use maud::{Markup, html};

use crate::components::{
    Heading, HistoryRange, render_bar, render_filter_form, render_pager, render_search_field, render_table, render_tile,
};
use crate::history::{Bucket, MAX_ACCOUNTS};
use crate::html::{COLOUR_COUNT, Stroke, format_number, sanitize_text};
use crate::sample::{AccountKind, AccountMetrics, AccountSample};
use crate::{PAGE_SIZE, PageRequest, PageUrl};

pub const PRIORITY_TITLE: &str = "User priority: lower is better";
const BAR_LEGEND: &str = "The bar shows the cores in use, and the marker shows the fair share.";

/// The labels that differ between user pages and group pages.
struct PageLabels {
    title: &'static str,
    name: &'static str,
    page: &'static str,
    empty_message: &'static str,
    /// Additional columns of the full list, as titles and attribute names.
    columns: &'static [(&'static str, &'static str)],
}

fn get_labels(kind: AccountKind) -> PageLabels {
    match kind {
        AccountKind::User => PageLabels {
            title: "Users",
            name: "User",
            page: "user",
            empty_message: "There is no such user. One appears with their first job.",
            columns: &[
                ("Waiting jobs", "IdleJobs"),
                ("Priority (lower is better)", "Priority"),
                ("Factor", "PriorityFactor"),
            ],
        },
        AccountKind::Group => PageLabels {
            title: "Groups",
            name: "Group",
            page: "group",
            empty_message: "There is no such group. GROUP_NAMES sets them up.",
            columns: &[("Waiting jobs", "IdleJobs"), ("Quota", "EffectiveQuota")],
        },
    }
}

pub fn render_list(request: &PageRequest, kind: AccountKind) -> Result<Markup> {
    let url = &request.url;
    let labels = get_labels(kind);
    let from = url.get_number::<usize>("from")?.unwrap_or(0);
    let matches_name = url.build_name_filter();
    let mut found = request.sample.get_accounts(kind).iter().filter(|account| matches_name(&account.name)).skip(from);
    let page_accounts: Vec<_> = found.by_ref().take(PAGE_SIZE).collect();
    Ok(html! {
        .row { h1 { (labels.title) } (render_filter_form(url, "", render_search_field(url, "find", "Name"))) }
        section {
            @if !page_accounts.is_empty() { p.faint { (BAR_LEGEND) } }
            (render_share_table(&labels, &page_accounts, |_| 0))
        }
        (render_pager(url, found.next().map(|_| from + PAGE_SIZE)))
    })
}

/// Renders a short table for the overview page. Users have the same colours as in its plots.
pub fn render_summary(kind: AccountKind, accounts: &[&AccountSample]) -> Markup {
    let labels = PageLabels { columns: &[], empty_message: "Nobody has had a job yet.", ..get_labels(kind) };
    let get_colour = |index| if kind == AccountKind::User { index } else { COLOUR_COUNT };
    html! {
        section {
            .row {
                h2 { (labels.title) ": usage and fair share" }
                a href=(PageUrl::new(&labels.title.to_lowercase())) { "All ›" }
            }
            small { (BAR_LEGEND) }
            (render_share_table(&labels, accounts, get_colour))
        }
    }
}

fn render_share_table(labels: &PageLabels, accounts: &[&AccountSample], colour: impl Fn(usize) -> usize) -> Markup {
    let max_value =
        accounts.iter().map(|account| account.metrics.used.max(account.metrics.fair_share)).fold(0.0, f64::max);
    let row = |(index, account): (usize, &&AccountSample)| {
        let AccountMetrics { used, fair_share, .. } = account.metrics;
        html! {
            td {
                a href=(PageUrl::new(labels.page).with("name", &account.name)) { (sanitize_text(&account.name)) }
                @if let Some(limit) = ShareLimit::from_account_ad(&account.ad) {
                    " " span.faint title=(limit.get_description()) { "limited by " (limit.get_code()) }
                }
            }
            td { (format_number(used)) }
            td { (format_number(fair_share)) }
            td { (render_bar(used, Some(fair_share), max_value, colour(index))) }
            @for (_, attribute) in labels.columns { td { (format_number(account.get_number(attribute))) } }
        }
    };
    let titles =
        [labels.name, "In use", "Fair share", ""].into_iter().chain(labels.columns.iter().map(|(title, _)| *title));
    let headings: Vec<Heading> = titles.map(|title| (title, "")).collect();
    render_table(&headings, &accounts.iter().enumerate().map(row).collect::<Vec<_>>(), labels.empty_message)
}

pub fn render_detail(request: &PageRequest, kind: AccountKind) -> Result<Markup> {
    let name = request.url.get_required("name")?;
    let page = get_labels(kind).page;
    let range = HistoryRange::from_request(request);
    let account = request.sample.get_accounts(kind).iter().find(|account| account.name == name);
    let account = account.with_context(|| format!("the pool has no {page} named {name:?}"))?;
    let series = |name, style, get_metric: fn(&AccountMetrics) -> f64| {
        range.build_series(name, style, |bucket: &Bucket| bucket.get_account(kind, account).map(get_metric))
    };
    let cores = vec![
        series("in use", (Stroke::Area, 0), |metrics| metrics.used),
        series("fair share", (Stroke::Dashed, 0), |metrics| metrics.fair_share),
    ];
    let AccountMetrics { used, fair_share, idle_jobs, priority, .. } = account.metrics;
    let share =
        |weight: f64| format!("{}% of the pool", format_number(100.0 * weight / request.sample.pool_weight.max(1.0)));
    Ok(html! {
        .row { h1 { (sanitize_text(name)) } (range.render_selector(&PageUrl::new(page).with("name", name))) }
        .tiles {
            div { (render_tile("Cores in use", used, &share(used))) }
            div { (render_tile("Fair share", fair_share, &share(fair_share))) }
            div { (render_tile("Waiting jobs", idle_jobs, "need a slot")) }
            @if kind == AccountKind::User {
                div { (render_tile("User priority", priority, "lower is better")) }
                div { (render_tile("Core hours", account.get_number("WeightedAccumulatedUsage") / 3600.0, "in total")) }
            } @else {
                @let surplus = if account.ad.holds("AcceptsSurplus") { "and any surplus" } else { "and no surplus" };
                div { (render_tile("Quota", account.get_number("EffectiveQuota"), surplus)) }
            }
        }
        @if let Some(limit) = ShareLimit::from_account_ad(&account.ad) {
            p { "The fair share cannot be reached: " (limit.get_description()) "." }
        }
        .pair {
            (range.render_plot("Cores in use and fair share", cores))
            @if kind == AccountKind::User {
                @let priorities = series("past usage times the factor", (Stroke::Line, 1), |metrics| metrics.priority);
                (range.render_plot(PRIORITY_TITLE, vec![priorities]))
            } @else {
                @let job_counts = series("including subgroups", (Stroke::Area, 1), |metrics| metrics.idle_jobs);
                (range.render_plot("Jobs waiting", vec![job_counts]))
            }
        }
        @if range.buckets.iter().all(|bucket| bucket.get_account(kind, account).is_none()) {
            p.faint { "The plots are empty, as only the largest " (MAX_ACCOUNTS) " are kept." }
        }
        @if kind == AccountKind::User { (render_factor_form(request, account)) }
    })
}

/// `kuntur dashboard` converts this form into the request that `userprio -setfactor` sends, which validates it.
fn render_factor_form(request: &PageRequest, user: &AccountSample) -> Markup {
    let factor = user.get_number("PriorityFactor");
    let (min, max) = PriorityPolicy::FACTOR_RANGE.into_inner();
    html! {
        section #factor {
            h2 { "Priority factor" }
            p {
                "User priority is past usage times this. Lower is better: it earns a larger share. "
                (format!("The range is {min} to {max:e}."))
            }
            @if request.viewer.has_role(Role::Admin) {
                form method="post" action=(PageUrl::new("user").with("name", &user.name).with("changed", "factor")) {
                    input type="hidden" name="submitter" value=(user.name);
                    input type="number" name="factor" value=(factor) min=(min) max=(max) step="any" required
                        aria-label="Factor";
                    button { "Set factor" }
                    @if request.url.is_after_form_submission() && request.form_error.is_none() {
                        span role="status" { "The factor is now " (factor) "." }
                    }
                }
            } @else {
                p { "It is " (factor) ", and only an administrator can change it." }
            }
        }
    }
}

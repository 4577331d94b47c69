//! The overview page: the pool's current state and its history.

use std::collections::HashMap;

use maud::{Markup, html};

use crate::components::{HistoryRange, render_tile};
use crate::history::Bucket;
use crate::html::{COLOUR_COUNT, Series, Stroke, format_number};
use crate::sample::{AccountKind, AccountMetrics, AccountSample};
use crate::{PageRequest, PageUrl, accounts};

pub fn render(request: &PageRequest) -> Markup {
    let sample = request.sample;
    let range = HistoryRange::from_request(request);
    let users = sample.get_accounts(AccountKind::User);
    let total = sample.compute_total();
    let top_users = find_top_users(request, &range);
    let active_count = users.iter().filter(|user| user.metrics.used + user.metrics.idle_jobs > 0.0).count();
    let claim_count = users.iter().map(|user| user.get_number("ResourcesUsed")).sum();
    let mut cores = build_stacked_series(&range, &top_users, |metrics| metrics.used);
    cores.push(range.build_series("the pool", (Stroke::Dashed, COLOUR_COUNT), |bucket| Some(bucket.pool_weight)));
    let priority_series = top_users.iter().enumerate().map(|(colour, user)| {
        range.build_series(&user.name, (Stroke::Line, colour), |bucket| {
            Some(bucket.get_account(AccountKind::User, user)?.priority)
        })
    });
    let groups: Vec<_> = sample.get_accounts(AccountKind::Group).iter().take(COLOUR_COUNT).collect();
    let tiles = [
        (
            PageUrl::new("machines"),
            render_tile("Cores in use", total.used, &format!("of {}", format_number(sample.pool_weight))),
        ),
        (PageUrl::new("machines"), render_tile("Machines", sample.machine_count as f64, "connected")),
        (PageUrl::new("queue").with("status", "Running"), render_tile("Claimed slots", claim_count, "held by jobs")),
        (PageUrl::new("queue").with("status", "Idle"), render_tile("Waiting jobs", total.idle_jobs, "need a slot")),
        (PageUrl::new("users"), render_tile("Users", active_count as f64, "have jobs")),
    ];
    html! {
        .row { h1 { "Pool" } (range.render_selector(&request.url)) }
        .tiles { @for (link, tile) in tiles { a href=(link) { (tile) } } }
        .pair {
            (range.render_plot("Cores in use", cores))
            (range.render_plot(accounts::PRIORITY_TITLE, priority_series.collect()))
        }
        .pair {
            (range.render_plot("Jobs waiting", build_stacked_series(&range, &top_users, |metrics| metrics.idle_jobs)))
            (accounts::render_summary(AccountKind::User, &top_users))
        }
        @if !groups.is_empty() { (accounts::render_summary(AccountKind::Group, &groups)) }
    }
}

/// Returns the users with the most usage in `range`, with ties broken by current size. They are sorted by name, so that
/// their colours are stable.
fn find_top_users<'a>(request: &PageRequest<'a>, range: &HistoryRange) -> Vec<&'a AccountSample> {
    let mut core_seconds = HashMap::<u64, f64>::new();
    for bucket in &range.buckets {
        let seconds = bucket.period.end - bucket.period.start;
        for (key, metrics) in bucket.users() {
            *core_seconds.entry(*key).or_default() += metrics.used * seconds;
        }
    }
    let users = request.sample.get_accounts(AccountKind::User).iter();
    let mut users: Vec<_> = users.map(|user| (core_seconds.get(&user.key).copied().unwrap_or(0.0), user)).collect();
    users.sort_by(|left, right| right.0.total_cmp(&left.0));
    let mut top_users: Vec<_> = users.into_iter().take(COLOUR_COUNT).map(|(_, user)| user).collect();
    top_users.sort_by_key(|user| &user.name);
    top_users
}

/// Returns one area series per user in `top_users`, plus one for all other users if its value is ever non-zero.
fn build_stacked_series<'a>(
    range: &HistoryRange,
    top_users: &[&'a AccountSample],
    get_metric: fn(&AccountMetrics) -> f64,
) -> Vec<Series<'a>> {
    let get_value = |user: &AccountSample, bucket: &Bucket| bucket.get_account(AccountKind::User, user).map(get_metric);
    let rest = |bucket: &Bucket| {
        get_metric(&bucket.total) - top_users.iter().filter_map(|user| get_value(user, bucket)).sum::<f64>()
    };
    let has_rest = range.buckets.iter().any(|bucket| rest(bucket) > 0.01);
    let user_series = top_users.iter().enumerate();
    let user_series = user_series
        .map(|(colour, user)| range.build_series(&user.name, (Stroke::Area, colour), |bucket| get_value(user, bucket)));
    user_series
        .chain(
            has_rest.then(|| range.build_series("others", (Stroke::Area, COLOUR_COUNT), |bucket| Some(rest(bucket)))),
        )
        .collect()
}

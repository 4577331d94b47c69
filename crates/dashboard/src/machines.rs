//! The slot list and the slot detail page.

use std::collections::BTreeMap;

use anyhow::Result;
use kuntur_analysis::explain::{explain_slots, render};
use kuntur_classad::Ad;
use kuntur_model::{attr, get_slot_state};
use kuntur_protocol::api::SlotsQuery;
use maud::{Markup, html};

use crate::components::{
    Heading, render_attributes, render_bar, render_explanation, render_filter_form, render_filter_tile, render_pager,
    render_search_field, render_state, render_table, render_tile,
};
use crate::html::{format_number, sanitize_text};
use crate::{PAGE_SIZE, PageRequest, PageUrl};

const HEADINGS: [Heading; 8] = [
    ("Slot", ""),
    ("State", "words"),
    ("Cores in use", ""),
    ("", "minor"),
    ("Memory in use, GiB", "minor"),
    ("GPUs in use", "minor"),
    ("Platform", "words minor"),
    ("User", "words minor"),
];

pub fn render_list(request: &PageRequest) -> Result<Markup> {
    let url = &request.url;
    let from = url.get("from").unwrap_or("");
    let state_filter = url.get("state");
    let matches_name = url.build_name_filter();
    let mut by_state = BTreeMap::<_, (f64, f64)>::new();
    let mut rows = Vec::new();
    let mut next = None;
    let mut page = (request.slots_after)("")?;
    while let Some((last, _)) = page.last() {
        for (name, slot) in page.iter().filter(|(name, _)| matches_name(name)) {
            let state = get_slot_state(slot);
            let (slots, cores) = by_state.entry(state).or_default();
            *slots += 1.0;
            *cores += slot.number(&*attr::CPUS).unwrap_or(0.0);
            let is_listed =
                || state_filter.map_or_else(|| !slot.holds(&*attr::DYNAMIC_SLOT), |state_filter| state_filter == state);
            if next.is_none() && name.as_str() >= from && is_listed() {
                if rows.len() < PAGE_SIZE { rows.push(render_row(name, slot)) } else { next = Some(name.clone()) }
            }
        }
        page = (request.slots_after)(last)?;
    }
    Ok(html! {
        .row { h1 { "Machines" } (render_filter_form(url, "state", render_search_field(url, "find", "Name"))) }
        .tiles { @for (state, (slots, cores)) in by_state {
            @let caption = format!("slots, with {} cores", format_number(cores));
            (render_filter_tile(url, ("state", state), render_tile(state, slots, &caption)))
        } }
        section {
            @if state_filter.is_none() && !rows.is_empty() {
                p.faint { "A partitionable slot includes its dynamic slots. Choose a state to list them." }
            }
            (render_table(&HEADINGS, &rows, "No such slot is in the pool."))
        }
        (render_pager(url, next))
    })
}

fn render_row(name: &str, slot: &Ad) -> Markup {
    let [cores, memory, gpus] = ["Cpus", "Memory", "GPUs"].map(|resource| get_usage(slot, resource));
    let render_usage = |(used, total): (f64, f64), unit: f64| {
        html! { @if total > 0.0 { (format_number(used / unit)) span.faint { " of " (format_number(total / unit)) } } }
    };
    let get_text = |name: &str| sanitize_text(&slot.string(name).unwrap_or_default());
    html! {
        td { a href=(PageUrl::new("slot").with("name", name)) { (sanitize_text(name)) } }
        td.words { (render_state(get_slot_state(slot))) @if slot.holds("Draining") { " " (render_state("Draining")) } }
        td { (render_usage(cores, 1.0)) }
        td.minor { (render_bar(cores.0, None, cores.1, 0)) }
        td.minor { (render_usage(memory, 1024.0)) }
        td.minor { (render_usage(gpus, 1.0)) }
        td.words.minor { (get_text("Arch")) " " (get_text("OpSys")) }
        td.words.minor { (get_text("RemoteUser")) }
    }
}

/// Returns the used and the total amount of `resource` in `slot`.
fn get_usage(slot: &Ad, resource: &str) -> (f64, f64) {
    let amount = slot.number(resource).unwrap_or(0.0);
    if slot.holds(&*attr::PARTITIONABLE_SLOT) {
        let total = slot.number(format!("TotalSlot{resource}").as_str()).unwrap_or(amount);
        return (total - amount, total);
    }
    (if slot.contains(&*attr::REMOTE_USER) { amount } else { 0.0 }, amount)
}

pub fn render_detail(request: &PageRequest) -> Result<Markup> {
    let name = request.url.get_required("name")?;
    let (explanations, warnings) = request.block_on(explain_slots(&request.client, name))?;
    let ads = request.block_on(request.client.collect_ads(&SlotsQuery {
        names: vec![name.into()],
        limit: Some(1),
        ..SlotsQuery::default()
    }))?;
    Ok(html! {
        h1 { (sanitize_text(name)) }
        @for slot in explanations.iter().take(PAGE_SIZE) {
            (render_explanation(&slot.summary, &render::render_slot(slot), &warnings))
        }
        @for ad in &ads { (render_attributes(ad)) }
    })
}

//! The cluster list, the job list and the job detail page.

use anyhow::{Context, Result};
use kuntur_analysis::explain::format::{format_age, truncate};
use kuntur_analysis::explain::{explain_jobs, render};
use kuntur_classad::Ad;
use kuntur_client::Client;
use kuntur_model::{JobId, JobStatus, attr, runs_on_schedd_host};
use kuntur_protocol::api::{JobPageQuery, JobSelection, JobSelector, JobsQuery, OwnersQuery, ScheddsQuery};
use maud::{Markup, html};

use crate::components::{
    Heading, render_attributes, render_explanation, render_filter_form, render_filter_tile, render_pager,
    render_search_field, render_state, render_table, render_tile,
};
use crate::html::{format_number, sanitize_text};
use crate::{PAGE_SIZE, PageRequest, PageUrl};

/// The statuses by which the queue can be filtered, with their labels.
const STATUSES: [(JobStatus, &str); 4] = [
    (JobStatus::Running, "Running"),
    (JobStatus::Idle, "Idle"),
    (JobStatus::Held, "Held"),
    (JobStatus::Suspended, "Suspended"),
];
const CLUSTER_HEADINGS: [Heading; 10] = [
    ("Cluster", ""),
    ("Owner", "words minor"),
    ("Batch", "words"),
    ("Submitted", "minor"),
    ("Done", "minor"),
    ("Running", "minor"),
    ("Idle", "minor"),
    ("Held", "minor"),
    ("Suspended", "minor"),
    ("Why", "prose"),
];
const JOB_HEADINGS: [Heading; 6] = [
    ("Job", ""),
    ("Owner", "words minor"),
    ("Status", "words"),
    ("Since", "minor"),
    ("Command", "words minor"),
    ("Where, or why not", "prose"),
];

pub fn render_list(request: &PageRequest) -> Result<Markup> {
    let url = &request.url;
    let schedds = fetch_schedd_names(request)?;
    let schedd = select_schedd(url, &schedds)?;
    let client = request.client.for_schedd(Some(schedd.into()));
    let query = build_query(url)?;
    let renderer = RowRenderer { schedd, now: request.sample.now.unix() };
    let mut table_rows = Vec::new();
    let mut next = None;
    request.block_on(client.query(&query, |job| {
        let id = JobId::from_ad(&job).context("the schedd sent a job with no id")?;
        match query.cluster {
            None if table_rows.len() < PAGE_SIZE => table_rows.push(renderer.render_cluster(id, &job)),
            Some(_) if table_rows.len() < PAGE_SIZE => table_rows.push(renderer.render_job(id, &job)),
            cluster => next = Some(if cluster.is_some() { id.proc } else { id.cluster }),
        }
        anyhow::Ok(())
    }))?;
    let (counts, caption) = count_jobs_by_status(request, &client, &query)?;
    let fields = html! {
        @if schedds.len() > 1 {
            select name="schedd" aria-label="Schedd" {
                @for name in &schedds { option value=(name) selected[name == schedd] { (sanitize_text(name)) } }
            }
        }
        (render_search_field(url, "owner", "Owner"))
        (render_search_field(url, "cluster", "Cluster"))
    };
    Ok(html! {
        .row {
            h1 { @if let Some(cluster) = query.cluster { "Cluster " (cluster) } @else { "Queue" } }
            (render_filter_form(url, "status", fields))
        }
        .tiles { @for ((_, label), count) in STATUSES.into_iter().zip(counts) {
            (render_filter_tile(url, ("status", label), render_tile(label, count, &caption)))
        } }
        @let headings: &[_] = if query.cluster.is_some() { &JOB_HEADINGS } else { &CLUSTER_HEADINGS };
        section { (render_table(headings, &table_rows, "No such job is in the queue.")) }
        (render_pager(url, next))
    })
}

pub fn render_detail(request: &PageRequest) -> Result<Markup> {
    let url = &request.url;
    let schedds = fetch_schedd_names(request)?;
    let id = url.get_required("id")?.parse()?;
    let schedd = select_schedd(url, &schedds)?;
    let client = request.client.for_schedd(Some(schedd.into()));
    let renderer = RowRenderer { schedd, now: request.sample.now.unix() };
    let query =
        JobsQuery { selection: JobSelection { selectors: vec![JobSelector::Job(id)], constraint: None }, limit: None };
    let (explanations, warnings) = request.block_on(explain_jobs(&client, &query))?;
    let explanation = explanations.first().with_context(|| format!("no job {id} is in the queue or the history"))?;
    let job = request.block_on(client.collect_ads(&query))?.pop();
    Ok(html! {
        .row { h1 { "Job " (id) } a href=(renderer.build_url("queue").with("cluster", id.cluster)) { "Its cluster ›" } }
        (render_explanation(&explanation.summary, &render::render_job(explanation), &warnings))
        @if let Some(job) = &job {
            section { (render_table(&JOB_HEADINGS, &[renderer.render_job(id, job)], "")) }
            (render_attributes(job))
        }
    })
}

/// Returns the number of jobs in each of [`STATUSES`] that pass the other filters, and a caption that names those jobs.
fn count_jobs_by_status(
    request: &PageRequest,
    client: &Client,
    query: &JobPageQuery,
) -> Result<([f64; STATUSES.len()], String)> {
    let sum = |ads: &[Ad], name: String| ads.iter().filter_map(|ad| ad.number(name.as_str())).sum();
    if let Some(from) = query.cluster {
        let summary = JobPageQuery { start_id: from, limit: 1, owner: query.owner.clone(), ..JobPageQuery::default() };
        let mut found = request.block_on(client.collect_ads(&summary))?;
        found.retain(|job| JobId::from_ad(job).is_some_and(|id| id.cluster == from));
        return Ok((STATUSES.map(|(_, label)| sum(&found, format!("Cluster{label}"))), "jobs of this cluster".into()));
    }
    let mut owners = request.block_on(client.collect_ads(&OwnersQuery))?;
    owners.retain(|owner| query.owner.is_none() || owner.string(&*attr::NAME) == query.owner);
    let caption = format!("jobs of {}", query.owner.as_deref().map_or("all owners".into(), sanitize_text));
    Ok((STATUSES.map(|(_, label)| sum(&owners, format!("{label}Jobs"))), caption))
}

fn fetch_schedd_names(request: &PageRequest) -> Result<Vec<String>> {
    Ok(request
        .block_on(request.client.collect_ads(&ScheddsQuery))?
        .iter()
        .filter_map(|schedd| schedd.string(&*attr::NAME))
        .collect())
}

fn select_schedd<'a>(url: &PageUrl, schedds: &'a [String]) -> Result<&'a str> {
    let found = match url.get("schedd") {
        Some(name) => schedds
            .iter()
            .find(|schedd| *schedd == name)
            .with_context(|| format!("schedd {name:?} is not connected to the negotiator")),
        None => schedds.first().context("no schedd is connected to the negotiator"),
    };
    found.map(String::as_str)
}

/// Requests one row more than `PAGE_SIZE`. The extra row is the start of the next page.
fn build_query(url: &PageUrl) -> Result<JobPageQuery> {
    let status = |label: &str| {
        let known = STATUSES.into_iter().find(|(_, known)| label.eq_ignore_ascii_case(known));
        known.map(|(status, _)| status).with_context(|| format!("there is no status {label:?}"))
    };
    Ok(JobPageQuery {
        cluster: url.get_number("cluster")?,
        owner: url.get("owner").map(|owner| owner.trim().into()),
        status: url.get("status").map(status).transpose()?,
        start_id: url.get_number("from")?.unwrap_or(0),
        limit: PAGE_SIZE + 1,
    })
}

struct RowRenderer<'a> {
    schedd: &'a str,
    now: i64,
}

impl RowRenderer<'_> {
    fn build_url(&self, page: &str) -> PageUrl {
        PageUrl::new(page).with("schedd", self.schedd)
    }

    fn render_cluster(&self, id: JobId, job: &Ad) -> Markup {
        let jobs = self.build_url("queue").with("cluster", id.cluster);
        let count = |name: &str| job.number(name).unwrap_or(0.0);
        let counts = STATUSES.map(|(_, label)| (label, count(&format!("Cluster{label}"))));
        html! {
            td { a href=(jobs) { (id.cluster) } }
            (self.render_owner(job))
            td.words { (sanitize_text(&job.string("JobBatchName").map_or_else(|| get_program_name(job), truncate))) }
            (self.render_age(job, "QDate"))
            td.minor { (format_number(count("ClusterEnded"))) }
            @for (label, count) in counts {
                @if count > 0.0 { td.minor { a href=(jobs.clone().with("status", label)) { (format_number(count)) } } }
                @else { td.minor.faint { "0" } }
            }
            td.prose { @if let Some(reason) = get_reason(job) {
                a href=(self.build_url("job").with("id", id)) { (id) } ": " (reason)
            } }
        }
    }

    fn render_job(&self, id: JobId, job: &Ad) -> Markup {
        let status = STATUSES.into_iter().find(|(status, _)| JobStatus::from_ad(job) == Some(*status));
        let arguments = job.string("Arguments").or_else(|| job.string("Args")).unwrap_or_default();
        html! {
            td { a href=(self.build_url("job").with("id", id)) { (id) } }
            (self.render_owner(job))
            td.words { (render_state(status.map_or("Ended", |(_, label)| label))) }
            (self.render_age(job, "EnteredCurrentStatus"))
            td.words.minor { (sanitize_text(&truncate(format!("{} {arguments}", get_program_name(job))))) }
            td.prose {
                @if let Some(reason) = get_reason(job) { (reason) } @else if let Some(slot) = job.string("RemoteHost") {
                    @if runs_on_schedd_host(job) { "on the schedd's host" }
                    @else { a href=(PageUrl::new("slot").with("name", &slot)) { (sanitize_text(&slot)) } }
                }
            }
        }
    }

    fn render_owner(&self, job: &Ad) -> Markup {
        let owner = job.string(&*attr::OWNER).unwrap_or_default();
        html! { td.words.minor { a href=(self.build_url("queue").with("owner", &owner)) { (sanitize_text(&owner)) } } }
    }

    fn render_age(&self, job: &Ad, attribute: &str) -> Markup {
        html! { td.minor.faint { @if let Some(timestamp) = job.int(attribute) { (format_age(timestamp, self.now)) } } }
    }
}

fn get_program_name(job: &Ad) -> String {
    truncate(job.string("Cmd").unwrap_or_default().rsplit('/').next().unwrap_or_default().into())
}

/// Returns the hold reason of a held job, or else its pending reason.
fn get_reason(job: &Ad) -> Option<String> {
    let name =
        if JobStatus::from_ad(job) == Some(JobStatus::Held) { "HoldReason" } else { attr::WAITING_REASON.as_str() };
    job.string(name).map(|reason| sanitize_text(&reason))
}

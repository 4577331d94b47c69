//! Fetches the input for explanations from a running pool, with an ordinary user's permissions.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use indexmap::IndexMap;
use indexmap::map::Entry;
use kuntur_classad::{Ad, Mentions, Name, Reads, Value};
use kuntur_client::Client;
use kuntur_model::{Affinities, Clock, JobId, JobStatus, attr};
use kuntur_protocol::api::{
    AccountsQuery, ConcurrencyLimitsQuery, GetConfig, GroupsQuery, HistoryQuery, JobSelection, JobSelector, JobsQuery,
    SlotsQuery, VictimsQuery,
};

use super::blockers::get_requested_resources;
use super::hints::{MAX_SAMPLE_SLOTS, get_slot_references};
use super::job::{get_slot_name, get_status, needs_slot};
use super::{AnalysisInput, JobExplainer, JobExplanation, SlotExplainer, SlotExplanation, get_name};

/// Maximum number of idle jobs fetched from each schedd.
const MAX_IDLE_JOBS: usize = 10_000;
/// The slot attributes that are fetched regardless of the job's expressions.
const BASE_SLOT_ATTRIBUTES: &str = "Name State Requirements Rank PartitionableSlot MachineResources MachineGPUs \
    BeingProbed RemoteUser ReservedForWideJob Cpus Memory Disk TotalSlotCpus TotalSlotMemory TotalSlotDisk CurrentRank \
    PreemptingUser PreemptingRank DynamicSlot JobLabels ExcludedByNegotiator Activity RetirementTimeRemaining";
const IS_DYNAMIC: &str = "DynamicSlot =?= true";

/// Explains the jobs that match `query`. Also returns a warning for each query that failed.
///
/// Jobs of one cluster with the same status and reason are represented by the first of them, unless they are selected
/// by id. If `query` selects a single job or cluster that has left the queue, the history is searched.
pub async fn explain_jobs(client: &Client, query: &JobsQuery) -> Result<(Vec<JobExplanation>, Vec<String>)> {
    let (jobs, similar_job_counts): (Vec<_>, Vec<_>) =
        fetch_representative_jobs(client, query).await?.into_iter().unzip();
    let mut input = AnalysisInput::default();
    let jobs_needing_slots = jobs.iter().filter(|job| needs_slot(job)).collect::<Vec<_>>();
    let mut warnings = Vec::new();
    if !jobs_needing_slots.is_empty() {
        // The schedd's own reason is still useful if the negotiator is unreachable.
        match fetch_job_analysis_input(client, &jobs_needing_slots).await {
            Ok(found) => input = found,
            Err(error) => warnings.push(format!("slots and fair shares are omitted: {error:#}")),
        }
    }
    let explainer = JobExplainer::new(&input, Clock::unix());
    let explain = |(job, similar_job_count)| JobExplanation {
        similar_job_count,
        schedd: client.selected_schedd().map(str::to_owned),
        ..explainer.explain(job)
    };
    Ok((jobs.iter().zip(similar_job_counts).map(explain).collect(), warnings))
}

/// Explains the slot `name`, or the static and partitionable slots of the machine `name`. Also returns a warning for
/// each schedd that could not be queried.
pub async fn explain_slots(client: &Client, name: &str) -> Result<(Vec<SlotExplanation>, Vec<String>)> {
    let slots = fetch_machine_slots(client, name).await?;
    ensure!(
        slots.iter().any(|slot| matches_name(slot, name)),
        "the pool has no slot or machine named {name:?}; `kuntur status` lists them"
    );
    let users = client.collect_ads(&AccountsQuery::default()).await?;
    let mut input = AnalysisInput { slots, users, ..AnalysisInput::default() };
    let schedds = client.connect_all_schedds().await?;
    let mut warnings = Vec::new();
    if schedds.is_empty() {
        input.omission = Some("Waiting jobs are omitted, because no schedd is connected to the negotiator.".into());
    }
    for (name, schedd) in schedds {
        if let Err(error) = fetch_idle_jobs(&mut input, &schedd, Vec::new()).await {
            warnings.push(format!("the jobs of schedd {name} are omitted: {error:#}"));
            input.omission = Some("Some waiting jobs may be omitted, because a schedd did not respond.".into());
        }
    }
    Ok((explain_named_slots(&input, name), warnings))
}

/// Like [`explain_slots`], for a client with the token of `machine`, which can read only that machine's slots.
pub async fn explain_own_slots(client: &Client, machine: &str, name: &str) -> Result<Vec<SlotExplanation>> {
    let slots = fetch_machine_slots(client, name).await?;
    ensure!(!slots.is_empty() || name != machine, "{machine} advertises no slot; check that its startd is running");
    let omission =
        "Waiting jobs and user priorities are omitted, because a machine's token can read only its own slots.";
    let found = explain_named_slots(
        &AnalysisInput { slots, omission: Some(omission.into()), ..AnalysisInput::default() },
        name,
    );
    ensure!(!found.is_empty(), "{machine} advertises nothing named {name:?}, and its token cannot read other machines");
    Ok(found)
}

/// Fetches the slots of the machine `name`, or of the machine that has the slot `name`.
async fn fetch_machine_slots(client: &Client, name: &str) -> Result<Vec<Ad>> {
    let names = [name].into_iter().chain(name.split_once('@').map(|(_, machine)| machine)).map(String::from).collect();
    Ok(client.collect_ads(&SlotsQuery { names, ..SlotsQuery::default() }).await?)
}

fn matches_name(slot: &Ad, name: &str) -> bool {
    let slot_name = get_name(slot);
    let is_of_machine = slot_name.split_once('@').is_some_and(|(_, machine)| machine.eq_ignore_ascii_case(name));
    slot_name.eq_ignore_ascii_case(name) || (is_of_machine && !slot.holds(&*attr::DYNAMIC_SLOT))
}

fn explain_named_slots(input: &AnalysisInput, name: &str) -> Vec<SlotExplanation> {
    let explainer = SlotExplainer::new(input, Clock::unix());
    input.slots.iter().filter(|slot| matches_name(slot, name)).map(|slot| explainer.explain(slot)).collect()
}

/// Returns one job per group, with the number of other jobs in that group.
async fn fetch_representative_jobs(client: &Client, query: &JobsQuery) -> Result<Vec<(Ad, usize)>> {
    let JobSelection { selectors, constraint } = &query.selection;
    let mut found = IndexMap::new();
    client.query(query, |job| add_to_group(&mut found, job, selectors)).await?;
    if found.is_empty()
        && constraint.is_none()
        && matches!(selectors[..], [JobSelector::Job(_) | JobSelector::Cluster(_)])
    {
        let limit = matches!(selectors[..], [JobSelector::Job(_)]).then_some(1);
        let history_query = HistoryQuery { selection: query.selection.clone(), limit };
        client.query(&history_query, |job| add_to_group(&mut found, job, selectors)).await?;
        found.sort_by_cached_key(|_, (job, _)| JobId::from_ad(job));
    }
    Ok(found.into_values().collect())
}

/// The key by which jobs are grouped: the cluster, the job id if the job was selected by id, the status and its cause.
type JobGroupKey = (Option<u32>, Option<JobId>, JobStatus, Vec<Value>);

fn add_to_group(found: &mut IndexMap<JobGroupKey, (Ad, usize)>, job: Ad, selectors: &[JobSelector]) -> Result<()> {
    let id = JobId::from_ad(&job);
    let status = get_status(&job);
    let causes: &[&str] = match status {
        JobStatus::Completed => &["ExitCode", "ExitSignal"],
        JobStatus::Removed => &["RemoveReason"],
        _ => &[attr::WAITING_REASON.as_str(), "HoldReason"],
    };
    let selected_id = id.filter(|id| selectors.contains(&JobSelector::Job(*id)));
    let key = (id.map(|id| id.cluster), selected_id, status, causes.iter().map(|name| job.value(*name)).collect());
    match found.entry(key) {
        Entry::Vacant(entry) => _ = entry.insert((job, 0)),
        Entry::Occupied(entry) => {
            let (first, similar_job_count) = entry.into_mut();
            *similar_job_count += 1;
            // The history is ordered newest first.
            if id < JobId::from_ad(first) {
                *first = job;
            }
        }
    }
    Ok(())
}

async fn fetch_job_analysis_input(client: &Client, jobs: &[&Ad]) -> Result<AnalysisInput> {
    let rules = jobs
        .iter()
        .filter_map(|job| Affinities::from_ad(job).unwrap_or_default())
        .flat_map(|affinities| affinities.rules.clone());
    let topology_keys: Vec<_> = rules.map(|rule| rule.topology_key).collect();
    let labelled = if topology_keys.is_empty() { "" } else { " || JobLabels =!= undefined" };
    let constraint = Some(format!("!({IS_DYNAMIC}){labelled}").parse()?);
    let slot_query = SlotsQuery {
        constraint,
        attributes: Some(build_slot_projection(jobs, topology_keys)),
        ..SlotsQuery::default()
    };
    let mut slots = client.collect_ads(&slot_query).await?;
    let names: Vec<_> = jobs.iter().filter_map(|job| get_slot_name(job)).collect();
    if !names.is_empty() {
        let dynamic_query = SlotsQuery { names, constraint: Some(IS_DYNAMIC.parse()?), ..slot_query.clone() };
        slots.extend(client.collect_ads(&dynamic_query).await?);
    }
    let config = client.call(&GetConfig).await?;
    let users = client.collect_ads(&AccountsQuery::default()).await?;
    let mut input = AnalysisInput { config, slots, users, ..AnalysisInput::default() };
    if jobs.iter().any(|job| references_unknown_attribute(job, &input.slots)) {
        input.samples =
            client.collect_ads(&SlotsQuery { attributes: None, limit: Some(MAX_SAMPLE_SLOTS), ..slot_query }).await?;
    }
    if jobs.iter().any(|job| job.value(&*attr::WAITING_CODE).as_str() == Some("matched")) {
        input.victims = client.collect_ads(&VictimsQuery).await?;
    }
    let idle_jobs = jobs.iter().filter(|job| job.contains(&*attr::WAITING_REASON));
    let owners: BTreeSet<_> = idle_jobs.filter_map(|job| job.string(&*attr::OWNER)).collect();
    if !owners.is_empty() {
        input.groups = client.collect_ads(&GroupsQuery).await?;
        input.limits = client.collect_ads(&ConcurrencyLimitsQuery).await?;
        fetch_idle_jobs(&mut input, client, owners.into_iter().map(JobSelector::Owner).collect()).await?;
    }
    Ok(input)
}

async fn fetch_idle_jobs(input: &mut AnalysisInput, schedd: &Client, selectors: Vec<JobSelector>) -> Result<()> {
    let selection = JobSelection { selectors, constraint: Some(format!("{} == 1", *attr::JOB_STATUS).parse()?) };
    let jobs = schedd.collect_ads(&JobsQuery { selection, limit: Some(MAX_IDLE_JOBS + 1) }).await?;
    input.is_job_list_truncated |= jobs.len() > MAX_IDLE_JOBS;
    input.jobs.extend(jobs.into_iter().take(MAX_IDLE_JOBS));
    Ok(())
}

/// Returns the slot attributes to fetch. A slot's `START` may reference any job attribute, so the references of all job
/// attributes are included.
fn build_slot_projection(jobs: &[&Ad], topology_keys: Vec<Name>) -> Reads {
    let mut reads: Reads = BASE_SLOT_ATTRIBUTES.split_whitespace().map(Name::from).chain(topology_keys).collect();
    for job in jobs {
        let mut mentions = Mentions::default();
        for (_, expr) in job.iter().filter(|(name, _)| **name != *attr::UNTRANSFORMED) {
            mentions.add(expr);
        }
        if mentions.opaque {
            return Reads::everything();
        }
        for name in get_slot_references(&mentions, job).map(Name::as_str).chain(get_requested_resources(job)) {
            reads.extend([name.to_owned(), format!("TotalSlot{name}")]);
        }
        if mentions.crosses_scopes {
            reads.add(&mentions);
        }
    }
    reads
}

/// Returns true if the job's `Requirements` reference an attribute that none of `slots` has.
fn references_unknown_attribute(job: &Ad, slots: &[Ad]) -> bool {
    super::matching::get_requirements_clauses(job)
        .iter()
        .map(Mentions::of)
        .any(|mentions| get_slot_references(&mentions, job).any(|name| !slots.iter().any(|slot| slot.contains(name))))
}

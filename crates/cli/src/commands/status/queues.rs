//! `status -submitters` and `status -schedd`. Submitter ads are built in the client from job counts.

use std::collections::BTreeMap;

use anyhow::Result;
use kuntur_classad::Ad;
use kuntur_client::Client;
use kuntur_model::{Clock, JobStatus, LOCAL_UNIVERSE, SCHEDULER_UNIVERSE, attr, get_submitter};
use kuntur_protocol::api::{GetConfig, JobGroupsQuery, ScheddAdQuery};
use kuntur_protocol::credentials::get_host_name;

use crate::commands::q::StatusCounts;
use crate::output::{Job, RowView, View, print_notice, text};

const COUNT_ATTRIBUTES: [&str; 3] = ["RunningJobs", "IdleJobs", "HeldJobs"];

#[derive(Default)]
struct SubmitterCounts {
    all: StatusCounts,
    local: StatusCounts,
    scheduler: StatusCounts,
}

pub async fn build_submitter_ads(client: &Client) -> Result<Vec<Ad>> {
    let domain = client.call(&GetConfig).await?.get_required::<String>("UID_DOMAIN")?;
    let mut ads = Vec::new();
    for (schedd, client) in client.connect_all_schedds().await? {
        let mut counts_by_submitter = BTreeMap::<String, SubmitterCounts>::new();
        for group in client.collect_ads(&JobGroupsQuery::default()).await? {
            let submitter = get_submitter(&group, &domain).unwrap_or_default();
            let counts = counts_by_submitter.entry(submitter).or_default();
            let job_count = Job(&group).group_size();
            counts.all.add(&group, job_count);
            if group.int(&*attr::JOB_UNIVERSE) == Some(LOCAL_UNIVERSE) {
                counts.local.add(&group, job_count);
            } else if group.int(&*attr::JOB_UNIVERSE) == Some(SCHEDULER_UNIVERSE) {
                counts.scheduler.add(&group, job_count);
            }
        }
        for (submitter, SubmitterCounts { all: counts, local, scheduler }) in counts_by_submitter {
            let ad = Ad::new()
                .with("MyType", "Submitter")
                .with("Name", submitter)
                .with("Machine", get_host_name(&schedd))
                .with("RunningJobs", counts.running_or_suspended() as i64)
                .with("IdleJobs", counts.get(JobStatus::Idle) as i64)
                .with("HeldJobs", counts.get(JobStatus::Held) as i64)
                .with("LocalJobsRunning", local.running_or_suspended() as i64)
                .with("LocalJobsIdle", local.get(JobStatus::Idle) as i64)
                .with("SchedulerJobsRunning", scheduler.running_or_suspended() as i64)
                .with("SchedulerJobsIdle", scheduler.get(JobStatus::Idle) as i64)
                .with("MyCurrentTime", Clock::unix())
                .with("ScheddName", schedd.as_str());
            ads.push(ad);
        }
    }
    Ok(ads)
}

/// The ad of a schedd that does not respond has no counts.
pub async fn build_schedd_ads(client: &Client) -> Result<Vec<Ad>> {
    let mut ads = Vec::new();
    for (schedd, client) in client.connect_all_schedds().await? {
        match client.collect_ads(&ScheddAdQuery).await {
            Ok(schedd_ads) => ads.extend(schedd_ads),
            Err(error) => {
                print_notice(format_args!("warning: {schedd}: {error:#}"));
                ads.push(Ad::new().with("MyType", "Scheduler").with("Name", schedd.as_str()));
            }
        }
    }
    Ok(ads)
}

pub fn create_submitter_table() -> Box<dyn View> {
    RowView::boxed(["Name", "Machine"], COUNT_ATTRIBUTES, |ad| format_row(ad, ""))
}

pub fn create_schedd_table() -> Box<dyn View> {
    RowView::boxed(["Name", "Machine"], COUNT_ATTRIBUTES, |ad| format_row(ad, "Total"))
}

fn format_row(ad: &Ad, prefix: &str) -> Vec<String> {
    let counts =
        COUNT_ATTRIBUTES.map(|attribute| text::format_number(ad.number(format!("{prefix}{attribute}").as_str())));
    ["Name", "Machine"].map(|name| ad.string(name).unwrap_or_default()).into_iter().chain(counts).collect()
}

//! `why`, and `q -analyze`.

use std::io::{self, Write};

use anyhow::{Result, ensure};
use clap::Args;
use kuntur_analysis::explain::{
    JobExplanation, SlotExplanation, explain_jobs, explain_own_slots, explain_slots, render,
};
use kuntur_client::Client;
use kuntur_dagman::engine::NodeExplanation;
use kuntur_protocol::api::{JobSelection, JobSelector, JobsQuery};
use kuntur_protocol::credentials::Role;
use serde::Serialize;

use super::create_client;
use super::dag::explain::{DagExplanation, explain_dag, explain_node};
use super::dag::parse_dag_id;
use crate::output::{buffered_stdout, print_notice, print_warnings, text};
use crate::selection;

#[derive(Args)]
pub struct Why {
    /// Jobs (12.0), clusters (12), slots or machines; by default, your own jobs
    #[arg(value_name = "JOB|SLOT")]
    subjects: Vec<String>,
    /// Explain this node of the DAG job that is named
    #[arg(long, value_name = "NAME", requires = "subjects")]
    node: Option<String>,
    /// Print the explanations as a JSON array
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Explanation {
    Job(JobExplanation),
    Slot(SlotExplanation),
    Dag(DagExplanation),
    Node(NodeExplanation),
}

impl Why {
    pub async fn run(self) -> Result<()> {
        let client = create_client()?;
        let mut explanations = Vec::new();
        if let ([], Some((_, machine))) = (&self.subjects[..], client.as_machine(Role::User)) {
            explanations = get_slot_explanations(&client, &machine).await?;
        } else if self.subjects.is_empty() {
            explanations =
                get_job_explanations(&client, &build_query(JobSelector::Owner(client.get_user_name()))).await?;
            if explanations.is_empty() {
                print_notice("You have no job in the queue; `history` lists those that have left it.");
            }
        }
        for subject in &self.subjects {
            explanations.extend(match &self.node {
                Some(name) => get_node_explanations(&client, parse_dag_id(subject)?, name).await?,
                None => explain_subject(&client, subject).await?,
            });
        }
        if !self.json {
            return print_explanations(&explanations);
        }
        Ok(writeln!(io::stdout(), "{}", serde_json::to_string_pretty(&explanations)?)?)
    }
}

pub async fn analyze(client: &Client, query: &JobsQuery) -> Result<()> {
    let explanations = get_job_explanations(client, query).await?;
    if explanations.is_empty() {
        print_notice("No such job is in the queue; `history` lists those that have left it.");
    }
    print_explanations(&explanations)
}

async fn explain_subject(client: &Client, subject: &str) -> Result<Vec<Explanation>> {
    let Ok(selector @ (JobSelector::Cluster(_) | JobSelector::Job(_))) = selection::parse_selector(subject) else {
        return get_slot_explanations(client, subject).await;
    };
    let mut explanations = get_job_explanations(client, &build_query(selector)).await?;
    ensure!(!explanations.is_empty(), "no job {subject} is in the queue or the history");
    if let Ok(cluster) = parse_dag_id(subject) {
        explanations.extend(explain_dag(client, cluster).await?.map(Explanation::Dag));
    }
    Ok(explanations)
}

/// Explains node `name` of DAG job `cluster`, and then its jobs.
async fn get_node_explanations(client: &Client, cluster: u32, name: &str) -> Result<Vec<Explanation>> {
    let node = explain_node(client, cluster, name).await?;
    let node_cluster = node.cluster;
    let mut explanations = vec![Explanation::Node(node)];
    if let Some(cluster) = node_cluster {
        explanations.extend(get_job_explanations(client, &build_query(JobSelector::Cluster(cluster))).await?);
        explanations.extend(explain_dag(client, cluster).await?.map(Explanation::Dag));
    }
    Ok(explanations)
}

async fn get_slot_explanations(client: &Client, name: &str) -> Result<Vec<Explanation>> {
    let explanations = match client.as_machine(Role::User) {
        Some((client, machine)) => (explain_own_slots(&client, &machine, name).await?, Vec::new()),
        None => explain_slots(client, name).await?,
    };
    Ok(report_warnings(explanations).map(Explanation::Slot).collect())
}

async fn get_job_explanations(client: &Client, query: &JobsQuery) -> Result<Vec<Explanation>> {
    Ok(report_warnings(explain_jobs(client, query).await?).map(Explanation::Job).collect())
}

fn build_query(selector: JobSelector) -> JobsQuery {
    JobsQuery { selection: JobSelection { selectors: vec![selector], constraint: None }, limit: None }
}

fn report_warnings<T>((explanations, warnings): (Vec<T>, Vec<String>)) -> impl Iterator<Item = T> {
    print_warnings(warnings);
    explanations.into_iter()
}

fn print_explanations(explanations: &[Explanation]) -> Result<()> {
    let mut out = buffered_stdout();
    for (index, explanation) in explanations.iter().enumerate() {
        let (summary, paragraphs) = match explanation {
            Explanation::Job(job) => (&job.summary, render::render_job(job)),
            Explanation::Slot(slot) => (&slot.summary, render::render_slot(slot)),
            Explanation::Dag(dag) => (&dag.summary, dag.render()),
            Explanation::Node(node) => (&node.summary, Vec::new()),
        };
        writeln!(
            out,
            "{}{}",
            if index > 0 { "\n" } else { "" },
            console::style(text::escape_control_characters(summary)).bold()
        )?;
        for paragraph in paragraphs.iter().filter(|lines| !lines.is_empty()) {
            writeln!(out)?;
            for line in paragraph {
                writeln!(out, "  {}", text::escape_control_characters(line))?;
            }
        }
    }
    Ok(out.flush()?)
}

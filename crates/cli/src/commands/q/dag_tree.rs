//! `q -dag`: selects a DAG job's node jobs with it, and lists them under it.

use std::collections::HashMap;

use anyhow::Result;
use kuntur_classad::{Ad, BinaryOp, Expr};
use kuntur_model::attr;
use kuntur_model::dag::attr as dag_attr;
use kuntur_protocol::api::{JobSelection, JobSelector};

use crate::output::{Job, View};

/// Returns `selection` with the node jobs of its clusters.
pub fn include_node_jobs(selection: JobSelection) -> Result<JobSelection> {
    if selection.selectors.iter().all(|selector| matches!(selector, JobSelector::Owner(_))) {
        return Ok(selection);
    }
    let format_nodes = |cluster| format!(r#"DAGManJobId =?= {cluster} || JobBatchId =?= "{cluster}.0""#);
    let mut clauses = Vec::new();
    for selector in &selection.selectors {
        clauses.push(match selector {
            JobSelector::Owner(owner) => format!("Owner =?= {}", Expr::from(owner)),
            JobSelector::Cluster(cluster) => format!("ClusterId == {cluster} || {}", format_nodes(cluster)),
            JobSelector::Job(id) => {
                format!("ClusterId == {} && ProcId == {} || {}", id.cluster, id.proc, format_nodes(&id.cluster))
            }
        });
    }
    let is_selected = format!("({})", clauses.join(" || ")).parse()?;
    let constraint = Expr::chain(BinaryOp::And, [is_selected].into_iter().chain(selection.constraint));
    Ok(JobSelection { selectors: Vec::new(), constraint })
}

/// Passes the jobs to `rows` in depth-first order, with each node job's name in place of its owner.
pub struct DagTreeView {
    rows: Box<dyn View>,
    /// Each job with the clusters from its outermost listed DAG job down to its own.
    jobs: Vec<(Vec<u32>, Ad)>,
    dag_paths: HashMap<u32, Vec<u32>>,
}

impl DagTreeView {
    pub fn new(rows: Box<dyn View>) -> DagTreeView {
        DagTreeView { rows, jobs: Vec::new(), dag_paths: HashMap::new() }
    }
}

impl View for DagTreeView {
    /// Jobs arrive in id order, so a DAG job precedes its nodes.
    fn add(&mut self, ad: &Ad) -> Result<()> {
        let cluster = Job(ad).id().cluster;
        let parent = ad.int(&*dag_attr::DAGMAN_JOB_ID).and_then(|parent| self.dag_paths.get(&parent.try_into().ok()?));
        let mut path = parent.cloned().unwrap_or_default();
        let mut row = ad.clone();
        if let Some(name) = ad.string(&*dag_attr::DAG_NODE_NAME).filter(|_| !path.is_empty()) {
            row.set(&*attr::OWNER, format!("{}|-{name}", " ".repeat(path.len())));
        }
        path.push(cluster);
        if ad.contains(&*dag_attr::DAG_STATUS) {
            self.dag_paths.insert(cluster, path.clone());
        }
        self.jobs.push((path, row));
        Ok(())
    }

    fn finish(mut self: Box<Self>) -> Result<()> {
        self.jobs.sort_by(|(left, _), (right, _)| left.cmp(right));
        for (_, ad) in &self.jobs {
            self.rows.add(ad)?;
        }
        self.rows.finish()
    }
}

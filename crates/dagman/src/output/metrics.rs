//! `*.metrics`, in version 2 of HTCondor's format.

use std::io::{self, Write};
use std::time::Duration;

use kuntur_model::Clock;
use kuntur_model::format::round_to_thousandths;

use crate::engine::NodeStatus;
use crate::{Engine, NodeKind};

pub(crate) struct RunIdentity {
    pub cluster: u32,
    pub parent_cluster: Option<i64>,
    /// The number of the rescue file that the run resumes from, or 0.
    pub rescue_number: u32,
    /// Since the Unix epoch.
    pub start_time: Duration,
}

pub(super) fn write_metrics(out: &mut dyn Write, engine: &Engine, run: &RunIdentity, exit_code: u8) -> io::Result<()> {
    let dag = engine.dag();
    // The total, failed and succeeded counts of plain nodes and of sub-DAGs, without those of earlier runs.
    let mut counts = [[0_usize; 3]; 2];
    for node in dag.iter_nodes().filter(|node| dag.get_kind(*node) != NodeKind::Service) {
        let [total, failed, succeeded] = &mut counts[usize::from(dag.get_kind(node) == NodeKind::SubDag)];
        *total += 1;
        *failed += usize::from(engine.get_status(node) == NodeStatus::Failed);
        *succeeded += usize::from(engine.get_status(node) == NodeStatus::Done && !dag.nodes[node as usize].is_done);
    }
    let [[nodes, nodes_failed, nodes_succeeded], [dags, dags_failed, dags_succeeded]] = counts;
    let progress = engine.get_progress();
    let end_time = Clock::start().now().wall;
    let to_seconds = |time: Duration| round_to_thousandths(time.as_secs_f64());
    let metrics = serde_json::json!({
        "client": "condor_dagman",
        "version": concat!("Kuntur ", env!("CARGO_PKG_VERSION")),
        "type": "metrics",
        "metrics_version": 2,
        "start_time": to_seconds(run.start_time),
        "end_time": to_seconds(end_time),
        "duration": to_seconds(end_time.saturating_sub(run.start_time)),
        "exitcode": exit_code,
        "dagman_id": run.cluster.to_string(),
        "parent_dagman_id": run.parent_cluster.map_or_default(|cluster| cluster.to_string()),
        "rescue_dag_number": run.rescue_number,
        "nodes": nodes,
        "nodes_failed": nodes_failed,
        "nodes_succeeded": nodes_succeeded,
        "dag_nodes": dags,
        "dag_nodes_failed": dags_failed,
        "dag_nodes_succeeded": dags_succeeded,
        "total_nodes": nodes + dags,
        "total_nodes_run": nodes_failed + nodes_succeeded + dags_failed + dags_succeeded,
        "jobs_submitted": progress.job_counts.submitted,
        "jobs_succeeded": progress.job_counts.succeeded,
        "jobs_failed": progress.job_counts.failed,
        "DagStatus": progress.status as i32,
    });
    writeln!(out, "{metrics:#}")
}

//! The values of the macros in scripts' arguments and in submit files.

use std::collections::BTreeMap;

use super::attempt::JOB_REMOVED;
use super::cluster::Cluster;
use super::{Engine, NodeStatus, ScriptRun};
use crate::script::{Argument, Macro};
use crate::{NodeId, ScriptKind};

/// As in HTCondor, a longer list of parents is replaced with an empty one.
const MAX_PARENT_NAMES_BYTES: usize = 2000;

impl Engine {
    pub(super) fn build_script_run(&self, node: NodeId, kind: ScriptKind) -> ScriptRun {
        let script = self.dag.get_settings(node).get_script(kind).expect("only a node with a script waits for one");
        let expand = |argument: &Argument| match argument {
            Argument::Text(text) => text.clone(),
            Argument::Macro(name) => self.expand_script_macro(node, *name),
        };
        let debug = script.debug.as_ref();
        ScriptRun {
            node,
            kind,
            directory: self.dag.get_directory(node).to_owned(),
            program: script.program.clone(),
            arguments: script.arguments.iter().map(expand).collect(),
            stdout_path: debug.filter(|debug| debug.has_stdout).map(|debug| debug.path.clone()),
            stderr_path: debug.filter(|debug| debug.has_stderr).map(|debug| debug.path.clone()),
        }
    }

    fn expand_script_macro(&self, node: NodeId, name: Macro) -> String {
        let attempt = self.attempts.get(&node);
        let cluster = attempt.and_then(|attempt| attempt.cluster.as_ref());
        let job_return = attempt.map_or(0, |attempt| attempt.job_return);
        let job_count = self.get_job_counts(node).submitted;
        let return_values = cluster.into_iter().flat_map(Cluster::iter_return_values);
        let exit_codes = cluster.into_iter().flat_map(Cluster::iter_return_values).filter(|code| *code != JOB_REMOVED);
        match name {
            Macro::Node => self.dag.get_name(node).to_owned(),
            Macro::Retry => self.get_retry_count(node).to_string(),
            Macro::MaxRetries => self.dag.get_settings(node).retry.max_count.to_string(),
            Macro::DagId => self.dag_id.to_string(),
            Macro::DagStatus => (self.get_dag_status() as i32).to_string(),
            Macro::NodeCount => self.status_counts.iter().sum::<usize>().to_string(),
            Macro::QueuedCount => self.count(NodeStatus::Submitted).to_string(),
            Macro::DoneCount => self.count(NodeStatus::Done).to_string(),
            Macro::FailedCount => self.count(NodeStatus::Failed).to_string(),
            Macro::FutileCount => self.count(NodeStatus::Futile).to_string(),
            Macro::Return => job_return.to_string(),
            Macro::PreScriptReturn => attempt.and_then(|attempt| attempt.pre_script_return).unwrap_or(-1).to_string(),
            Macro::JobId => cluster.map_or("-1.-1".to_owned(), |cluster| format!("{}.{}", cluster.id(), job_count - 1)),
            Macro::ClusterId => cluster.map_or(-1, |cluster| i64::from(cluster.id())).to_string(),
            Macro::JobCount => job_count.to_string(),
            Macro::JobAbortCount => return_values.filter(|value| *value == JOB_REMOVED).count().to_string(),
            Macro::Success => if job_return == 0 { "True" } else { "False" }.to_owned(),
            Macro::ExitCodes => join_with_commas(count_values(exit_codes).into_keys()),
            Macro::ExitCodeList => join_with_commas(return_values),
            Macro::ExitCodeCounts => {
                join_with_commas(count_values(exit_codes).into_iter().map(|(code, count)| format!("{code}:{count}")))
            }
        }
    }

    /// Returns the built-in macros of the submit file of `node`, whose parents are `parent_names`.
    pub(crate) fn list_submit_macros(&self, node: NodeId, parent_names: &str) -> [(&'static str, String); 10] {
        [
            ("JOB", self.expand_script_macro(node, Macro::Node)),
            ("NODE_NAME", self.expand_script_macro(node, Macro::Node)),
            ("DAG_NODE_NAME", self.expand_script_macro(node, Macro::Node)),
            ("RETRY", self.expand_script_macro(node, Macro::Retry)),
            ("MAX_RETRY", self.expand_script_macro(node, Macro::MaxRetries)),
            ("DAGManJobId", self.expand_script_macro(node, Macro::DagId)),
            ("DAG_STATUS", self.expand_script_macro(node, Macro::DagStatus)),
            ("FAILED_COUNT", self.expand_script_macro(node, Macro::FailedCount)),
            ("FUTILE_COUNT", self.expand_script_macro(node, Macro::FutileCount)),
            ("DAG_PARENT_NAMES", parent_names.to_owned()),
        ]
    }

    pub(crate) fn format_parent_names(&self, node: NodeId) -> String {
        let mut names = String::new();
        for parent in self.dag.iter_parents(node) {
            names.extend([if names.is_empty() { "" } else { "," }, self.dag.get_name(parent)]);
            if names.len() > MAX_PARENT_NAMES_BYTES {
                return String::new();
            }
        }
        names
    }
}

fn count_values(values: impl Iterator<Item = i32>) -> BTreeMap<i32, usize> {
    let mut counts = BTreeMap::new();
    for value in values {
        *counts.entry(value).or_default() += 1;
    }
    counts
}

fn join_with_commas(values: impl Iterator<Item = impl ToString>) -> String {
    values.map(|value| value.to_string()).collect::<Vec<_>>().join(",")
}

//! One attempt of a node: its PRE script, its jobs and its POST script. The last step that runs decides its result.

use std::time::Duration;

use kuntur_model::dag::{NOOP_JOB_ID, NodeJobEvent, NodeLogEvent};
use kuntur_model::{JobId, Now};

use super::cluster::Cluster;
use super::{DagStatus, Engine, Failure, NodeRecord, NodeStatus, Note, Stop, SubmittedCluster, Timer};
use crate::{NodeId, ScriptKind};

/// HTCondor's values of `$RETURN` for a job that did not exit.
pub(super) const SUBMIT_FAILED: i32 = -1001;
pub(super) const JOB_REMOVED: i32 = -1002;
const PRE_SCRIPT_FAILED: i32 = -1004;
/// The delay after a node's first failed submission. It doubles with each further one.
const INITIAL_SUBMIT_BACKOFF: Duration = Duration::from_secs(1);
const MAX_SUBMIT_BACKOFF: Duration = Duration::from_secs(600);
const MAX_REASON_CHARS: usize = 1000;

#[derive(Default)]
pub(super) struct Attempt {
    pub pre_script_return: Option<i32>,
    pub submit_failure_count: u32,
    pub last_submit_error: Option<String>,
    pub cluster: Option<Cluster>,
    /// The value of `$RETURN`, once the jobs have ended.
    pub job_return: i32,
}

impl Engine {
    pub(super) fn start_attempt(&mut self, node: NodeId) {
        if self.is_stopping(node) {
            return;
        }
        let dag = self.dag.clone();
        let settings = dag.get_settings(node);
        let is_retry = !self.is_first_attempt(node);
        if let Some(name) = settings.save_point.filter(|_| !is_retry) {
            self.add_note(node, Note::SavePoint(name.map(str::to_owned)));
        }
        let has_run_pre_script = self.attempts.get(&node).is_some_and(|attempt| attempt.pre_script_return.is_some());
        if settings.get_script(ScriptKind::Pre).is_some() && !has_run_pre_script {
            self.set_status(node, NodeStatus::PreScript);
            self.waiting_scripts[ScriptKind::Pre as usize].push_back(node);
        } else {
            self.enqueue_job(node, self.settings.is_depth_first || (is_retry && self.settings.retries_first));
        }
    }

    pub(super) fn handle_script_end(&mut self, node: NodeId, kind: ScriptKind, return_value: i32, now: Now) {
        self.running_script_counts[kind as usize] -= 1;
        self.effects.has_script_result = true;
        self.add_note(node, Note::ScriptEnded(kind, return_value));
        let deferral = self.dag.get_settings(node).get_script(kind).and_then(|script| script.deferral);
        if let Some((_, seconds)) = deferral.filter(|(code, _)| *code == return_value) {
            self.timers.insert((now.monotonic + Duration::from_secs(seconds.into()), node, Timer::Script(kind)));
            return;
        }
        let reason = format!("its {kind} script {}", describe_return_value(return_value));
        match kind {
            ScriptKind::Pre => self.handle_pre_script_end(node, return_value, reason),
            ScriptKind::Post => {
                let job = self.find_first_job(node).unwrap_or(NOOP_JOB_ID);
                let name = self.dag.get_name(node).to_owned();
                self.effects.log_events.push(NodeLogEvent::PostScriptEnded { node: name, job, return_value });
                self.finish_attempt(node, return_value, reason);
            }
            ScriptKind::Hold => {}
        }
    }

    fn handle_pre_script_end(&mut self, node: NodeId, return_value: i32, reason: String) {
        let dag = self.dag.clone();
        let settings = dag.get_settings(node);
        let aborts = settings.abort_rule.is_some_and(|rule| rule.node_exit_code == return_value);
        if settings.pre_skip == Some(return_value) && !aborts {
            self.complete_node(node);
        } else if return_value == 0 {
            self.record_and_apply(node, NodeRecord::PreScriptSucceeded);
            self.enqueue_job(node, self.settings.is_depth_first);
            self.abort_on(node, return_value);
        } else if self.settings.always_runs_post && settings.get_script(ScriptKind::Post).is_some() && !aborts {
            self.attempts.entry(node).or_default().pre_script_return = Some(return_value);
            self.finish_jobs(node, PRE_SCRIPT_FAILED, reason);
        } else {
            self.finish_attempt(node, return_value, reason);
        }
    }

    pub(super) fn run_noop_job(&mut self, node: NodeId) {
        self.effects.log_events.push(NodeLogEvent::NoopJob { node: self.dag.get_name(node).to_owned() });
        self.add_note(node, Note::Job(NOOP_JOB_ID, NodeJobEvent::Terminated(0)));
        self.finish_jobs(node, 0, String::new());
    }

    pub(super) fn handle_submitted(&mut self, node: NodeId, cluster: SubmittedCluster) {
        self.apply_record(node, NodeRecord::Submitted(cluster));
        self.add_note(node, Note::Submitted(cluster));
        if self.is_paused == Some(true) {
            self.forward_pause_to(node);
        }
        self.reconcile_cluster(node);
    }

    pub(super) fn handle_submit_failure(&mut self, node: NodeId, error: String, now: Now) {
        let error: String = error.chars().take(MAX_REASON_CHARS).collect();
        self.add_note(node, Note::SubmitFailed(error.clone()));
        let attempt = self.attempts.entry(node).or_default();
        attempt.submit_failure_count += 1;
        if attempt.submit_failure_count >= self.settings.max_submit_attempts {
            return self.finish_jobs(node, SUBMIT_FAILED, format!("it could not be submitted: {error}"));
        }
        let backoff = INITIAL_SUBMIT_BACKOFF * 2_u32.saturating_pow(attempt.submit_failure_count - 1);
        self.timers.insert((now.monotonic + backoff.min(MAX_SUBMIT_BACKOFF), node, Timer::Submit));
        self.record_and_apply(node, NodeRecord::SubmitFailed(error));
        self.set_status(node, NodeStatus::Ready);
    }

    pub(super) fn run_timers(&mut self, now: Now) {
        while let Some(&(time, node, timer)) = self.timers.first()
            && time <= now.monotonic
        {
            self.timers.pop_first();
            match timer {
                Timer::Script(kind) => self.waiting_scripts[kind as usize].push_back(node),
                Timer::Submit => self.enqueue_job(node, true),
            }
        }
    }

    /// Continues after the jobs of `node` have ended, or could not be submitted. `reason` describes a failure.
    pub(super) fn finish_jobs(&mut self, node: NodeId, return_value: i32, reason: String) {
        if return_value != PRE_SCRIPT_FAILED {
            self.add_note(node, Note::ClusterEnded(return_value));
        }
        if self.dag.get_settings(node).get_script(ScriptKind::Post).is_none() {
            self.finish_attempt(node, return_value, reason);
        } else if self.is_stopping(node) {
            self.fail_node(node, "the DAG was stopped before its POST script ran".to_owned());
        } else {
            self.attempts.entry(node).or_default().job_return = return_value;
            self.set_status(node, NodeStatus::PostScript);
            self.waiting_scripts[ScriptKind::Post as usize].push_back(node);
        }
    }

    fn finish_attempt(&mut self, node: NodeId, return_value: i32, reason: String) {
        let dag = self.dag.clone();
        let settings = dag.get_settings(node);
        let retry_count = self.get_retry_count(node);
        let can_retry = retry_count < settings.retry.max_count
            && settings.retry.unless_exit != Some(return_value)
            && settings.abort_rule.is_none_or(|rule| rule.node_exit_code != return_value)
            && !self.is_stopping(node);
        if return_value == 0 {
            self.complete_node(node);
        } else if can_retry {
            self.record_and_apply(node, NodeRecord::Retrying(retry_count + 1));
            self.add_note(node, Note::Retrying { retry_count: retry_count + 1, max_count: settings.retry.max_count });
            self.start_attempt(node);
        } else if retry_count > 0 {
            self.fail_node(node, format!("{reason}, on attempt {}", retry_count + 1));
        } else {
            self.fail_node(node, reason);
        }
        self.abort_on(node, return_value);
    }

    fn abort_on(&mut self, node: NodeId, return_value: i32) {
        let rule = self.dag.get_settings(node).abort_rule;
        if let Some(rule) = rule.filter(|rule| rule.node_exit_code == return_value) {
            self.stop_workflow(Stop { status: DagStatus::Aborted, exit_code: rule.dag_exit_code });
        }
    }

    fn complete_node(&mut self, node: NodeId) {
        self.record_and_apply(node, NodeRecord::Done);
        self.add_note(node, Note::Done);
        self.propagate_results([node].into());
    }

    pub(super) fn fail_node(&mut self, node: NodeId, reason: String) {
        let cluster = self.attempts.get(&node).and_then(|attempt| attempt.cluster.as_ref());
        let job = cluster.and_then(Cluster::find_first_failure).map(|(job, _)| job).or(self.find_first_job(node));
        self.add_note(node, Note::Failed(reason.clone()));
        self.record_and_apply(node, NodeRecord::Failed(Failure { reason, job }));
        self.propagate_results([node].into());
    }

    /// Returns the first job of the current attempt of `node`.
    pub(super) fn find_first_job(&self, node: NodeId) -> Option<JobId> {
        Some(JobId { cluster: self.attempts.get(&node)?.cluster.as_ref()?.id(), proc: 0 })
    }
}

pub(super) fn describe_return_value(return_value: i32) -> String {
    match return_value {
        JOB_REMOVED => "was removed".to_owned(),
        ..0 => format!("was killed by signal {}", return_value.unsigned_abs()),
        code => format!("failed with exit code {code}"),
    }
}

//! Explains why a slot is idle or runs its current jobs.

use std::borrow::Cow;
use std::cmp::Reverse;

use indexmap::IndexMap;
use kuntur_classad::{Ad, Context, Expr};
use kuntur_matchmaker::RowSet;
use kuntur_model::format::{format_count, format_number};
use kuntur_model::{JobId, JobStatus, attr};
use serde::Serialize;
use serde_json::json;

use super::ad_table::AdTable;
use super::job::{describe_preemption, get_status, is_available, needs_slot, to_empty_slot};
use super::matching::{ClauseSource, MatchAnalysis, get_start_clauses};
use super::orderings::to_rank;
use super::retirement::describe_retirement;
use super::undefined_rank::describe_undefined_rank;
use super::{AnalysisInput, EXCLUDED, Finding, format, get_name, hints};

const MAX_REASONS: usize = 5;
const MAX_RANKED_JOBS: usize = 1000;

#[derive(Clone, Debug, Serialize)]
pub struct SlotExplanation {
    pub slot: String,
    pub state: Option<String>,
    /// The first line of the explanation.
    #[serde(rename = "answer")]
    pub summary: String,
    pub findings: Vec<Finding>,
    /// The analysis against the idle jobs. `None` for a dynamic slot, or if there are no idle jobs.
    #[serde(rename = "matching")]
    pub match_analysis: Option<MatchAnalysis>,
}

/// Explains any number of slots in one pool.
pub struct SlotExplainer<'a> {
    input: &'a AnalysisInput,
    jobs: AdTable<'a>,
}

impl<'a> SlotExplainer<'a> {
    pub fn new(input: &'a AnalysisInput, now: i64) -> SlotExplainer<'a> {
        let idle_jobs = input.jobs.iter().filter(|job| get_status(job) == JobStatus::Idle && needs_slot(job));
        SlotExplainer { input, jobs: AdTable::new(idle_jobs.map(Cow::Borrowed), now) }
    }

    pub fn explain(&self, slot: &Ad) -> SlotExplanation {
        let name = get_name(slot);
        let is_child = |other: &&Ad| crate::snapshot::get_parent_name(&get_name(other), other).as_ref() == Some(&name);
        let mut claims: Vec<_> = self.input.slots.iter().filter(is_child).collect();
        claims.extend(
            Some(slot).filter(|slot| slot.contains(&*attr::REMOTE_USER) && !slot.holds(&*attr::PARTITIONABLE_SLOT)),
        );
        let mut findings: Vec<_> = claims
            .iter()
            .flat_map(|claim| {
                [
                    Some(self.describe_claim(claim)),
                    describe_preemption(claim),
                    describe_retirement(claim, self.jobs.now),
                ]
            })
            .flatten()
            .collect();
        findings.extend(self.describe_rank(slot).filter(|_| !claims.is_empty()));
        findings.extend(self.find_undefined_rank(slot));
        let mut analysis = None;
        let mut fitting = RowSet::new();
        if !slot.holds(&*attr::DYNAMIC_SLOT) && !self.jobs.ads.is_empty() {
            let start = get_start_clauses(slot);
            let source =
                |clause: &Expr| if start.contains(clause) { ClauseSource::Start } else { ClauseSource::Startd };
            analysis = MatchAnalysis::compute(&to_empty_slot(slot), &self.jobs, source);
            findings.extend(analysis.is_none().then(Finding::over_budget));
        }
        if let Some(analysis) = &mut analysis {
            if is_available(slot) {
                fitting = &self.jobs.find_mutual_matches(slot) & &analysis.rows;
            }
            for clause in analysis
                .clauses
                .iter_mut()
                .filter(|clause| clause.match_count == 0 && clause.source == ClauseSource::Start)
            {
                clause.hints.extend(hints::describe_start_clause(clause, slot, &self.jobs));
            }
            analysis.fitting_count = fitting.count_ones(..);
            findings.extend(self.count_pending_reasons(&analysis.rows).into_iter().map(describe_pending_reason));
        }
        if self.input.is_job_list_truncated {
            let text =
                format!("Only the first {} were analysed; more are waiting.", format_count(self.jobs.ads.len(), "job"));
            findings.push(Finding::new("partial", text, json!({ "jobs": self.jobs.ads.len() })));
        }
        findings.extend(self.input.omission.clone().map(|text| Finding::new("unseen", text, json!({}))));
        let get_unused_reason =
            || is_available(slot).then(|| self.describe_unused_capacity(slot, analysis.as_ref(), &fitting)).flatten();
        let unused_reason = self.get_unavailable_reason(slot).or_else(get_unused_reason);
        let summary = format::to_sentence(match (&claims[..], unused_reason) {
            ([], None) if is_available(slot) => format!("{name} is idle and available"),
            ([], None) => format!("{name} is idle"),
            ([], Some(cause)) => format!("{name} is idle: {cause}"),
            (claims, None) if is_available(slot) => {
                format!("{name} {}, and has free capacity", describe_activity(claims))
            }
            (claims, None) => format!("{name} {}", describe_activity(claims)),
            (claims, Some(cause)) => format!("{name} {}, and accepts no more: {cause}", describe_activity(claims)),
        });
        SlotExplanation { slot: name, state: slot.string(&*attr::STATE), summary, findings, match_analysis: analysis }
    }

    fn describe_claim(&self, claim: &Ad) -> Finding {
        let slot = get_name(claim);
        let submitter = claim.string(&*attr::REMOTE_USER).unwrap_or_default();
        let [machine_rank, job_priority] =
            [&*attr::CURRENT_RANK, &*attr::JOB_PRIO].map(|name| to_rank(&claim.value(name)));
        let user_priority = self.input.find_account(&submitter).and_then(|account| account.number("Priority"));
        let priority_text =
            user_priority.map(|priority| format!(", user priority {} (lower is better)", format_number(priority)));
        let text = format!(
            "{slot} {}, with Machine Rank {} (higher is better){} and job priority {job_priority} (higher is better).",
            describe_activity(&[claim]),
            format_number(machine_rank),
            priority_text.unwrap_or_default()
        );
        let data = json!({
            "slot": slot, "job": claim.string("JobId"), "submitter": submitter,
            "machine_rank": machine_rank, "user_priority": user_priority, "job_priority": job_priority,
        });
        Finding::new("job", text, data)
    }

    fn describe_rank(&self, slot: &Ad) -> Option<Finding> {
        let expr = slot.get(&*attr::RANK)?;
        let text = match expr.as_literal() {
            Some(_) => "Its RANK is constant, so fair share decides whose jobs it runs.".into(),
            None => format!("It prefers the jobs with the highest RANK, which is {expr}."),
        };
        Some(Finding::new("rank", text, json!({ "expr": expr })))
    }

    /// Describes the slot's `RANK` for the first waiting job that loses its rank to an undefined term.
    fn find_undefined_rank(&self, slot: &Ad) -> Option<Finding> {
        let empty_slot = to_empty_slot(slot);
        self.jobs.ads.iter().take(MAX_RANKED_JOBS).find_map(|job| {
            let subject = format!("Its RANK of job {}", JobId::from_ad(job)?);
            describe_undefined_rank(&empty_slot, job, self.jobs.now, &subject, "RANK")
        })
    }

    /// Counts the jobs in `rows` by their `WaitingReason`, most frequent first.
    fn count_pending_reasons(&self, rows: &RowSet) -> Vec<(String, usize)> {
        let mut counts = IndexMap::<String, usize>::new();
        let reasons = rows.ones().filter_map(|row| self.jobs.ads[row].string(&*attr::WAITING_REASON));
        for reason in reasons {
            *counts.entry(reason).or_default() += 1;
        }
        counts.sort_by_cached_key(|_, jobs| Reverse(*jobs));
        counts.into_iter().take(MAX_REASONS).collect()
    }

    fn get_unavailable_reason(&self, slot: &Ad) -> Option<String> {
        let drained = || format!("it is drained ({})", slot.string("DrainReason").unwrap_or("by command".into()));
        match slot.value(&*attr::STATE).as_str() {
            Some("Absent") => Some("its machine is disconnected from the negotiator".into()),
            Some("Drained") => Some(drained()),
            _ if slot.holds("Draining") => Some(drained()),
            _ if slot.holds(EXCLUDED) => Some("NEGOTIATOR_SLOT_CONSTRAINT excludes it".into()),
            Some("Owner") => Some(match self.describe_false_start_clause(slot) {
                Some(cause) => format!("it is in the Owner state (IS_OWNER is true), and {cause}"),
                None => "it is in the Owner state (IS_OWNER is true)".into(),
            }),
            _ => None,
        }
    }

    /// Describes the first clause of the slot's `START` that fails for every job.
    fn describe_false_start_clause(&self, slot: &Ad) -> Option<String> {
        let context = Context::new(slot).at(self.jobs.now);
        let fails = |clause: &Expr| context.evaluate_alone(clause).is_some_and(|value| !value.holds());
        let clause = get_start_clauses(slot).into_iter().find(fails)?;
        let values =
            Some(format::format_referenced_values(&clause, context).join(", ")).filter(|values| !values.is_empty());
        Some(format!(
            "its START rejects every job, because of {clause}{}",
            values.map_or_default(|values| format!(" ({values})"))
        ))
    }

    /// Explains why an available slot has unused capacity. Returns `None` if that depends on jobs that could not be
    /// fetched.
    fn describe_unused_capacity(
        &self,
        slot: &Ad,
        analysis: Option<&MatchAnalysis>,
        fitting: &RowSet,
    ) -> Option<String> {
        let reserved = || "it is reserved for a wide job, which is waiting for more resources".into();
        (self.describe_false_start_clause(slot).or_else(|| slot.holds(&*attr::RESERVED).then(reserved)))
            .or_else(|| self.input.omission.is_none().then(|| self.describe_unmatched_jobs(analysis, fitting)))
    }

    /// Explains why no idle job uses the slot's free capacity.
    fn describe_unmatched_jobs(&self, analysis: Option<&MatchAnalysis>, fitting: &RowSet) -> String {
        let jobs = format_count(self.jobs.ads.len(), "waiting job");
        let Some(analysis) = analysis else {
            return if self.jobs.ads.is_empty() {
                "no job waits".into()
            } else {
                format!("none of the {jobs} is matched to it")
            };
        };
        match (analysis.mutual_count, analysis.rejections.first()) {
            (1.., _) if analysis.fitting_count > 0 => {
                let reason = self
                    .count_pending_reasons(fitting)
                    .first()
                    .map(|(reason, jobs)| format!(", but for {jobs} of them {reason}"));
                format!(
                    "{} would fit{}",
                    format_count(analysis.fitting_count, "waiting job"),
                    reason.unwrap_or_default()
                )
            }
            (1.., _) => "its free resources are too small for the waiting jobs that it matches".into(),
            (0, Some(rejection)) => {
                format!("the waiting jobs that it accepts reject it, most often because of {}", rejection.describe())
            }
            (0, None) => {
                let failing_clauses = analysis.find_failing_clauses();
                let exprs: Vec<_> = failing_clauses.iter().map(|clause| clause.expr.to_string()).collect();
                let hint = failing_clauses
                    .iter()
                    .flat_map(|clause| &clause.hints)
                    .next()
                    .map(|hint| format!(". {}", hint.text));
                let rejection_text = match self.jobs.ads.len() {
                    1 => "rejects the only waiting job".into(),
                    _ => format!("rejects all {jobs}"),
                };
                format!("it {rejection_text}, because of {}{}", exprs.join(" together with "), hint.unwrap_or_default())
            }
        }
    }
}

fn describe_activity(claims: &[&Ad]) -> String {
    let [claim] = claims else {
        let suspended_count =
            claims.iter().filter(|claim| claim.value("Activity").as_str() == Some("Suspended")).count();
        let [running, suspended] =
            [claims.len() - suspended_count, suspended_count].map(|count| format_count(count, "job"));
        return match suspended_count {
            0 => format!("runs {running}"),
            _ if suspended_count == claims.len() => format!("has suspended {suspended}"),
            _ => format!("runs {running} and has suspended {suspended}"),
        };
    };
    let submitter = claim.string(&*attr::REMOTE_USER).unwrap_or_default();
    match (claim.string("JobId"), claim.value("Activity").as_str()) {
        (None, _) => format!("is claimed by {submitter}"),
        (Some(job), Some("Suspended")) => format!("has suspended job {job} of {submitter}"),
        (Some(job), _) => format!("runs job {job} of {submitter}"),
    }
}

fn describe_pending_reason((reason, jobs): (String, usize)) -> Finding {
    let text =
        format::to_sentence(format!("It matches {} with the reason: {reason}", format_count(jobs, "waiting job")));
    Finding::new("waiting", text, json!({ "jobs": jobs, "reason": reason }))
}

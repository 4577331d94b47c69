//! Explains why a job is idle, running or held.

use std::borrow::Cow;
use std::sync::Arc;

use kuntur_classad::{Ad, Value};
use kuntur_matchmaker::Row;
use kuntur_model::format::{format_count, format_number};
use kuntur_model::{JobId, JobStatus, PendingReason, attr, runs_on_schedd_host, to_empty_slot_ad};
use rustc_hash::FxHashMap;
use serde::Serialize;
use serde_json::json;

use super::blockers::{Blocker, Blockers, SubmitterIndex};
use super::format::{self, format_age};
use super::matching::MatchAnalysis;
use super::orderings::{Ordering, Ranks, build_orderings, to_rank};
use super::slot_matcher::{SlotMatcher, SlotMatches};
use super::undefined_rank::describe_undefined_rank;
use super::{AnalysisInput, EXCLUDED, Finding, get_name, retirement};

#[derive(Clone, Debug, Serialize)]
pub struct JobExplanation {
    pub job: String,
    /// The job's schedd, if it is not the default one.
    #[serde(skip)]
    pub schedd: Option<String>,
    /// `idle`, `running`, `suspended`, `held`, `completed` or `removed`.
    pub status: String,
    /// The first line of the explanation.
    #[serde(rename = "answer")]
    pub summary: String,
    /// The sentence of `summary` that adds detail to `reason`.
    #[serde(skip)]
    pub detail: Option<String>,
    /// The job's `WaitingReason` and `WaitingCode`.
    pub reason: Option<String>,
    pub code: Option<String>,
    /// The number of other selected jobs in the same cluster with the same status and the same reason or exit status.
    #[serde(rename = "alike")]
    pub similar_job_count: usize,
    pub findings: Vec<Finding>,
    /// `None` if the job needs no slot or the pool has none.
    #[serde(rename = "matching")]
    pub match_analysis: Option<Arc<MatchAnalysis>>,
    pub orderings: Vec<Ordering>,
}

/// Explains any number of jobs in one pool.
pub struct JobExplainer<'a> {
    input: &'a AnalysisInput,
    matcher: SlotMatcher<'a>,
    submitters: SubmitterIndex,
    slots_by_name: FxHashMap<String, &'a Ad>,
    /// The row of each static and partitionable slot in the tables of `matcher`.
    rows_by_name: FxHashMap<String, Row>,
}

impl<'a> JobExplainer<'a> {
    pub fn new(input: &'a AnalysisInput, now: i64) -> JobExplainer<'a> {
        let matcher = SlotMatcher::new(input, now);
        JobExplainer {
            input,
            submitters: SubmitterIndex::new(&input.jobs),
            slots_by_name: input.slots.iter().map(|slot| (get_name(slot), slot)).collect(),
            rows_by_name: matcher.advertised_slots.ads.iter().map(|slot| get_name(slot)).zip(0..).collect(),
            matcher,
        }
    }

    pub fn explain(&self, job: &Ad) -> JobExplanation {
        let slots = &self.matcher.empty_slots;
        let id = JobId::from_ad(job).map_or("?".into(), |id| id.to_string());
        let status = get_status(job);
        let mut explanation = JobExplanation {
            summary: format::to_sentence(format!("Job {id} {}", describe_status(job, slots.now))),
            job: id,
            schedd: None,
            detail: None,
            status: format!("{status:?}").to_ascii_lowercase(),
            reason: job.string(&*attr::WAITING_REASON),
            code: job.string(&*attr::WAITING_CODE),
            similar_job_count: 0,
            findings: describe_past_runs(job, slots.now),
            match_analysis: None,
            orderings: Vec::new(),
        };
        if !needs_slot(job) || slots.ads.is_empty() {
            return explanation;
        }
        let Some(matches) = self.matcher.match_job(job) else {
            explanation.findings.push(Finding::over_budget());
            return explanation;
        };
        let submitter = &self.input.get_submitter(job);
        if let Some(reason) = explanation.reason.clone() {
            let analysis = &matches.analysis;
            let blockers =
                Blockers { input: self.input, submitters: &self.submitters, job, submitter, slots, matches: &matches };
            let blockers = if analysis.mutual_count > 0 { blockers.find_all() } else { Vec::new() };
            let (exclusion, is_fully_excluded) = self.describe_excluded_slots(analysis).unzip();
            let wait = retirement::describe_wait(job, &self.input.victims, slots.now);
            let main_finding = wait.as_ref().or(exclusion.as_ref().filter(|_| is_fully_excluded == Some(true)));
            let detail = main_finding.map(|finding| finding.text.clone());
            explanation.findings.extend(wait.into_iter().chain(exclusion));
            if let Some(detail) = detail.or_else(|| select_detail(&reason, analysis, &blockers)) {
                explanation.summary += &format!(" {detail}");
                explanation.detail = Some(detail);
            }
            explanation.findings.extend(blockers.into_iter().map(|(finding, _)| finding));
        }
        let ranks = self.compute_ranks(job, &matches, &mut explanation.findings);
        explanation.orderings = build_orderings(job, ranks.as_ref(), submitter, self.input.find_account(submitter));
        explanation.match_analysis = Some(matches.analysis.clone());
        explanation
    }

    /// Also returns whether all of the matching slots are excluded.
    fn describe_excluded_slots(&self, analysis: &MatchAnalysis) -> Option<(Finding, bool)> {
        let count = analysis.rows.ones().filter(|row| self.matcher.advertised_slots.ads[*row].holds(EXCLUDED)).count();
        let matching = format_count(analysis.mutual_count, "matching slot");
        let text = format!("NEGOTIATOR_SLOT_CONSTRAINT excludes {count} of its {matching}.");
        (count > 0).then(|| (Finding::new("excluded", text, json!({ "slots": count })), count == analysis.mutual_count))
    }

    /// Computes the ranks on the job's current or last slot, or else on its best-ranked matching slot.
    fn compute_ranks(&self, job: &Ad, matches: &SlotMatches, findings: &mut Vec<Finding>) -> Option<Ranks> {
        let analysis = &matches.analysis;
        let own_row = get_slot_name(job).and_then(|slot| self.find_row(&slot));
        let row = own_row.or(matches.best_row)?;
        let (mut machine_rank, job_rank) = matches.get_ranks(row);
        let slots = &self.matcher.empty_slots;
        let ranked_slot = &*slots.ads[row];
        let slot_name = get_name(ranked_slot);
        findings.extend(describe_undefined_rank(
            ranked_slot,
            job,
            slots.now,
            &format!("The RANK of {slot_name}"),
            "RANK",
        ));
        findings.extend(describe_undefined_rank(
            job,
            ranked_slot,
            slots.now,
            &format!("Its rank of {slot_name}"),
            "rank",
        ));
        if own_row.is_some() && matches!(get_status(job), JobStatus::Running | JobStatus::Suspended) {
            let slot = get_slot_name(job).and_then(|slot| self.slots_by_name.get(&slot).copied());
            let slot = slot.filter(|slot| slot.contains(&*attr::REMOTE_USER));
            let better_count =
                analysis.rows.ones().filter(|other| matches.get_ranks(*other) > (machine_rank, job_rank)).count();
            let text = format!(
                "By Machine Rank and then Job Rank, {better_count} of its {} rank above its current slot.",
                format_count(analysis.mutual_count, "matching slot")
            );
            findings.extend(
                (analysis.mutual_count > 1)
                    .then(|| Finding::new("placement", text, json!({ "better_slots": better_count }))),
            );
            findings.extend(slot.and_then(describe_preemption));
            findings.extend(slot.and_then(|slot| retirement::describe_retirement(slot, slots.now)));
            machine_rank = slot.and_then(|slot| slot.number(&*attr::CURRENT_RANK)).unwrap_or(machine_rank);
        }
        Some(Ranks { slot: slot_name, machine_rank, job_rank })
    }

    /// Returns the row of `slot`, or of its parent if it is a dynamic slot.
    fn find_row(&self, slot: &str) -> Option<Row> {
        let find_parent_row = || self.rows_by_name.get(&crate::snapshot::derive_parent_name(slot)?);
        self.rows_by_name.get(slot).or_else(find_parent_row).copied()
    }
}

pub fn to_empty_slot(slot: &Ad) -> Cow<'_, Ad> {
    let may_differ = slot.contains(&*attr::PARTITIONABLE_SLOT) || slot.contains("BeingProbed");
    if may_differ { Cow::Owned(to_empty_slot_ad(slot.clone())) } else { Cow::Borrowed(slot) }
}

/// Returns true if `slot` can accept a job without preemption.
pub fn is_available(slot: &Ad) -> bool {
    let state = slot.value(&*attr::STATE);
    let has_capacity = match slot.holds(&*attr::PARTITIONABLE_SLOT) {
        true => slot.holds(&*attr::CPUS),
        false => !slot.contains(&*attr::REMOTE_USER),
    };
    has_capacity
        && (state == Value::Undefined || state.as_str().is_some_and(|state| state.eq_ignore_ascii_case("Unclaimed")))
}

pub fn get_status(job: &Ad) -> JobStatus {
    JobStatus::from_ad(job).unwrap_or(JobStatus::Idle)
}

pub fn needs_slot(job: &Ad) -> bool {
    !matches!(get_status(job), JobStatus::Completed | JobStatus::Removed) && !runs_on_schedd_host(job)
}

/// Returns the name of the job's current slot, or else of its last slot.
pub fn get_slot_name(job: &Ad) -> Option<String> {
    job.string("RemoteHost").or_else(|| job.string("LastRemoteHost"))
}

/// Describes the preemption of the job in `slot`, if one is in progress.
pub fn describe_preemption(slot: &Ad) -> Option<Finding> {
    let preempting_user = slot.string("PreemptingUser")?;
    let [preempting_rank, current_rank] = ["PreemptingRank", "CurrentRank"].map(|name| to_rank(&slot.value(name)));
    let text = format!(
        "It is being preempted by a job of {preempting_user}, with Machine Rank {} against {} (higher is better).",
        format_number(preempting_rank),
        format_number(current_rank)
    );
    Some(Finding::new("making_way", text, json!({ "submitter": preempting_user, "machine_rank": preempting_rank })))
}

fn describe_status(job: &Ad, now: i64) -> String {
    let format_reason = |name: &str| job.string(name).map_or_default(|reason| format!(": {reason}"));
    let slot = get_slot_name(job).map_or_default(|slot| format!(" on {slot}"));
    let number = |name: &str| job.int(name).unwrap_or(0);
    match get_status(job) {
        JobStatus::Idle => format!("waits{}", format_reason(attr::WAITING_REASON.as_str())),
        JobStatus::Held => {
            format!(
                "is held with code {}/{}{}",
                number("HoldReasonCode"),
                number("HoldReasonSubCode"),
                format_reason("HoldReason")
            )
        }
        JobStatus::Removed => format!("was removed{}", format_reason("RemoveReason")),
        JobStatus::Completed if job.holds("ExitBySignal") => {
            format!("was ended by signal {}{slot}", number("ExitSignal"))
        }
        JobStatus::Completed => format!("has ended{slot}, with exit code {}", number("ExitCode")),
        active => {
            let verb = if active == JobStatus::Suspended { "is suspended" } else { "runs" };
            let members = job.int(&*attr::GANG_SIZE).filter(|size| *size > 1);
            let members = members.map(|size| format!(" and {}", format_count(size as usize - 1, "more slot")));
            let started = job
                .int("JobCurrentStartDate")
                .map(|timestamp| format!(", where it started {}", format_age(timestamp, now)));
            let missing_member =
                job.string(&*attr::WAITING_REASON).map(|reason| format!("; a gang member is missing: {reason}"));
            let details: String = [members, started, missing_member].into_iter().flatten().collect();
            format!("{verb}{slot}{details}{}", format_reason("SuspendReason"))
        }
    }
}

/// Describes the job's evictions and failed starts.
fn describe_past_runs(job: &Ad, now: i64) -> Vec<Finding> {
    let describe_event = |kind, description: &str, [event_count, time, reason]: [&str; 3]| {
        let event_count = job.int(event_count).filter(|event_count| *event_count > 0)?;
        let reason = job.string(reason)?;
        let when = job.int(time).map_or_default(|timestamp| format!(", last {}", format_age(timestamp, now)));
        let text = format::to_sentence(format!(
            "It {description} {}{when}: {reason}",
            format_count(event_count as usize, "time")
        ));
        Some(Finding::new(kind, text, json!({ "count": event_count, "time": job.int(time), "reason": reason })))
    };
    let evicted = describe_event("evicted", "was evicted", ["NumVacates", "LastVacateTime", "VacateReason"]);
    let failed = ["NumFailedStarts", "LastFailedStartTime", "LastFailedStartReason"];
    evicted.into_iter().chain(describe_event("failed_start", "failed to start", failed)).collect()
}

/// Selects the sentence that best explains the negotiator's `reason`. Findings that do not support `reason` are not
/// selected.
fn select_detail(reason: &str, analysis: &MatchAnalysis, blockers: &[Blocker]) -> Option<String> {
    let is_reason = |pending_reason: &PendingReason| pending_reason.to_string() == reason;
    let is_unmatched = is_reason(&PendingReason::NoSlotMatches) || is_reason(&PendingReason::NotAdmitted);
    if is_unmatched && analysis.mutual_count > 0 {
        return Some("The counts below were taken after that negotiation cycle, and do show a match.".into());
    }
    if is_reason(&PendingReason::NotAdmitted) {
        let rejection = analysis.rejections.first()?;
        let expr_name = if rejection.in_start { "START" } else { "slot's Requirements" };
        return Some(format!(
            "On {} it fails this clause of the {expr_name}: {}.",
            format_count(rejection.count, "slot"),
            rejection.describe()
        ));
    }
    if is_unmatched {
        return match &analysis.find_failing_clauses()[..] {
            [] => None,
            [clause] => Some(
                clause
                    .hints
                    .first()
                    .map_or_else(|| format!("No slot meets {}.", clause.expr), |hint| hint.text.clone()),
            ),
            clauses => {
                let exprs: Vec<_> = clauses.iter().map(|clause| clause.expr.to_string()).collect();
                Some(format!("Some slots meet each of {}, but none meets them together.", exprs.join(" and ")))
            }
        };
    }
    blockers
        .iter()
        .find(|(_, blocker_reason)| blocker_reason.as_ref().is_some_and(is_reason))
        .map(|(finding, _)| finding.text.clone())
}

//! Loads a snapshot's slot and job ads into a matchmaker, as slots, claims and requests.

use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use kuntur_classad::{Ad, Expr, Reads, Value};
use kuntur_matchmaker::{Matchmaker, Policy, ReportedClaim, compute_slot_weight};
use kuntur_model::{
    ClaimId, ClaimInfo, ClaimStage, ConcurrencyLimits, DisruptionBudget, JobId, JobStatus, PlacementInfo, Resources,
    attr, get_submitter,
};

use super::{get_parent_name, get_schedd_name, is_slotless};

pub fn add_slots(matchmaker: &mut Matchmaker, slots: Vec<Ad>, now: i64) -> Result<()> {
    for (index, slot) in slots.into_iter().enumerate() {
        let name = slot.value(&*attr::NAME);
        let slot = Arc::new(slot);
        let name = name.as_str().with_context(|| format!("ad {} has no Name", index + 1))?;
        ensure!(!matchmaker.has_slot(name), "two slots are named {name}");
        matchmaker.put_slot(name, slot.clone());
        if let Some(user) = slot.string(&*attr::REMOTE_USER).filter(|_| !slot.holds(&*attr::PARTITIONABLE_SLOT)) {
            let policy = matchmaker.policy();
            let submitter =
                slot.contains(&*attr::ACCOUNTING_GROUP).then(|| get_submitter(&slot, &policy.uid_domain)).flatten();
            let claim_info = build_claim_info(&slot, policy, now);
            let parent = get_parent_name(name, &slot);
            let id = ClaimId(index as u64);
            let parent_slot = parent.as_deref().unwrap_or(name);
            matchmaker.put_claim(ReportedClaim {
                id,
                submitter: &submitter.unwrap_or(user),
                parent_slot,
                slot: name,
                claim_info,
            });
        }
    }
    Ok(())
}

fn build_claim_info(slot: &Ad, policy: &Policy, now: i64) -> ClaimInfo {
    let get_amounts = |resources: Resources| {
        resources.iter().map(|resource| (resource.name.clone(), slot.int(&resource.name).unwrap_or(0))).collect()
    };
    let run_time = || Some(now.saturating_sub(slot.int(&*attr::TOTAL_JOB_RUN_TIME)?));
    ClaimInfo {
        stage: if slot.value(&*attr::STATE).as_str() == Some("Preempting") {
            ClaimStage::Leaving
        } else {
            ClaimStage::Running
        },
        weight: compute_slot_weight(slot, &policy.slot_weight).to_f64(),
        limits: ConcurrencyLimits::from_ad(slot),
        resources: if slot.holds(&*attr::DYNAMIC_SLOT) {
            get_amounts(Resources::from_ad(slot))
        } else {
            Arc::default()
        },
        rank: slot.number(&*attr::CURRENT_RANK).filter(|rank| !rank.is_nan()).unwrap_or(0.0),
        job_priority: slot.int(&*attr::JOB_PRIO).and_then(|priority| priority.try_into().ok()),
        started: slot.int(&*attr::JOB_START).or_else(run_time).unwrap_or(now),
        protected_until: slot.int(&*attr::PROTECTED_UNTIL).unwrap_or(i64::MIN),
        victims: Vec::new(),
        disruption_budget: DisruptionBudget::from_ad(slot),
        placement: PlacementInfo::from_ad(slot),
    }
}

pub fn add_jobs(matchmaker: &mut Matchmaker, jobs: &[Ad]) -> Result<()> {
    let mut significant = matchmaker.get_significant_attributes();
    significant.extend([&*attr::CLUSTER_ID, &*attr::JOB_STATUS]);
    let mut rest = jobs;
    while let Some(first) = rest.first() {
        let id = JobId::from_ad(first)
            .with_context(|| format!("ad {} has no ClusterId and ProcId", jobs.len() - rest.len() + 1))?;
        let reads = significant.through(first);
        let count = count_equivalent_jobs(rest, id, &reads);
        rest = &rest[count as usize..];
        if is_slotless(first)
            || (first.contains(&*attr::JOB_STATUS) && JobStatus::from_ad(first) != Some(JobStatus::Idle))
        {
            continue;
        }
        let schedd = &get_schedd_name(first).unwrap_or_default();
        let last = JobId { proc: id.proc + (count - 1), ..id };
        ensure!(!matchmaker.has_request_in_range(schedd, id, last), "one of the jobs {id} to {last} is listed twice");
        matchmaker
            .put_request(schedd, last, count, Arc::new(reads.project(first)))
            .map_err(|reason| anyhow!(reason))?;
    }
    Ok(())
}

/// Returns the number of leading `jobs` that are equal on `reads` and have consecutive ids.
fn count_equivalent_jobs(jobs: &[Ad], first: JobId, reads: &Reads) -> u32 {
    let is_consecutive = |(pair, proc): &(&[Ad], i64)| {
        pair[1].get(&*attr::PROC_ID).and_then(Expr::as_literal) == Some(&Value::Int(*proc))
            && reads.alike(&pair[0], &pair[1])
    };
    jobs.windows(2).zip(i64::from(first.proc) + 1..=u32::MAX.into()).take_while(is_consecutive).count() as u32 + 1
}

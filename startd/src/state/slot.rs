//! One slot and its ad.

use std::collections::BTreeSet;

use kuntur_classad::{Ad, Context, Expr};
use kuntur_model::{JobId, Now, Resources, attr, meets_requirements, redact_attribute};

use super::accounting::ResourceAccounting;
use super::claim::Claim;
use super::gpus::Gpus;
use super::inventory::ResourceInventory;
use super::policy::SlotPolicy;

const CLAIM_ATTRIBUTES: [&str; 3] = ["RemoteUser", "RemoteOwner", "RemoteScheddName"];
/// The optional attributes of a run, besides `JobId` and `JobStart`.
pub const RUN_DETAIL_ATTRIBUTES: [&str; 11] = [
    "GlobalJobId",
    "JobSuspendedSince",
    "JobPastSuspendTime",
    "JobRetirementTime",
    "MemoryUsage",
    "ResidentSetSize",
    "ImageSize",
    "DiskUsage",
    "CpusUsage",
    "GPUsAverageUsage",
    "GPUsMemoryUsage",
];
const PREEMPTOR_ATTRIBUTES: [&str; 4] =
    ["PreemptingUser", "PreemptingOwner", "PreemptingAccountingGroup", "PreemptingRank"];

/// A slot's `State` and `Activity`.
pub type SlotStatus = (&'static str, &'static str);
pub const SUSPENDED: &str = "Suspended";

#[derive(Clone)]
pub struct Slot {
    /// The slot's own attributes, chained to the policy's ad.
    pub ad: Ad,
    pub policy: SlotPolicy,
    /// Its index in the layout, or its parent's.
    pub layout_index: usize,
    pub kind: SlotKind,
    /// For a partitionable slot, the resources that are not allocated to dynamic slots.
    pub inventory: ResourceInventory,
    pub accounting: ResourceAccounting,
    gpus: Gpus,
    pub status: SlotStatus,
    /// Whether the ad has any of [`RUN_DETAIL_ATTRIBUTES`], which most short jobs never get.
    has_run_details: bool,
}

#[derive(Clone)]
pub enum SlotKind {
    Static,
    /// Dynamic slot numbers are reused, so that names stay short.
    Partitionable {
        child_count: i64,
        highest_number: i64,
        unused_numbers: BTreeSet<i64>,
    },
    Dynamic,
}

impl Slot {
    pub fn new(
        ad: Ad,
        policy: SlotPolicy,
        layout_index: usize,
        kind: SlotKind,
        inventory: ResourceInventory,
        resources: &Resources,
        gpus: &Gpus,
    ) -> Slot {
        let accounting = ResourceAccounting::new(inventory.0.iter().map(|quantity| quantity.amount).collect());
        let mut slot = Slot {
            ad,
            policy,
            layout_index,
            kind,
            inventory,
            accounting,
            gpus: gpus.clone(),
            status: ("", ""),
            has_run_details: false,
        };
        for (resource, amount) in resources.iter().zip(&slot.accounting.capacity) {
            slot.ad.set(&resource.total, *amount);
        }
        gpus.publish_common_properties(&mut slot.ad, &slot.accounting.capacity);
        slot.ad.set(&*attr::CURRENT_RANK, 0.0);
        slot.ad.set(&*attr::LOAD_AVG, 0.0);
        slot.ad.set(&*attr::CONDOR_LOAD_AVG, 0.0);
        slot.publish_resources(resources);
        slot
    }

    pub fn is_partitionable(&self) -> bool {
        matches!(self.kind, SlotKind::Partitionable { .. })
    }

    pub fn is_claimed(&self) -> bool {
        self.ad.contains(&*attr::REMOTE_USER)
    }

    pub fn get_job_context<'a>(&'a self, job: &'a Ad, now: Now) -> Context<'a> {
        Context::new(&self.ad).target(job).at(now.unix())
    }

    /// Returns the value of `IS_OWNER`.
    pub fn is_in_owner_state(&self, now: Now) -> bool {
        Context::new(&self.ad).at(now.unix()).evaluate(&self.policy.rules.is_owner).holds()
    }

    /// Returns true if `PREEMPT` would evict `job` if it started on this slot at `now`.
    pub fn would_evict_immediately(&self, job: &Ad, now: Now) -> bool {
        self.policy.rules.may_preempt() && {
            let ad =
                (self.ad.clone().with(&*attr::ACTIVITY, "Busy").with(&*attr::ENTERED_CURRENT_ACTIVITY, now.unix()))
                    .with(&*attr::JOB_START, now.unix())
                    .with(&*attr::CONDOR_LOAD_AVG, 0.0);
            let build_context = |my, target| Context::new(my).target(target).at(now.unix());
            self.policy.rules.evicts_immediately(build_context(&ad, job), build_context(job, &ad))
        }
    }

    /// Returns the ad with `amounts` as its free resources. A static slot's ad is returned unchanged.
    pub fn to_ad_with_amounts(&self, resources: &Resources, amounts: &[i64]) -> Ad {
        let mut ad = self.ad.clone();
        if self.is_partitionable() {
            for (resource, amount) in resources.iter().zip(amounts) {
                ad.set(&resource.name, *amount);
            }
            self.gpus.publish_assigned(&mut ad, amounts);
        }
        ad
    }

    /// Selects the GPUs for `job` from this static or dynamic slot. The error is the reason why the job cannot run
    /// here.
    pub fn select_gpus(&self, job: &Ad, now: Now) -> Result<Vec<i64>, String> {
        self.gpus.select_for_job(job, &self.ad, &self.accounting.capacity, now)
    }

    /// Returns the slot ad that `job` is started with, which lists only the GPUs selected for it.
    pub fn to_ad_for_job(&self, job: &Ad, now: Now) -> Ad {
        let mut ad = self.ad.clone();
        if let Ok(assigned) = self.select_gpus(job, now) {
            self.gpus.publish_assigned(&mut ad, &assigned);
        }
        ad
    }

    /// Returns `SlotWeight`: the usage that a claim on this slot adds to its submitter.
    pub fn get_weight(&self) -> f64 {
        self.ad.number(&*attr::SLOT_WEIGHT).filter(|weight| *weight >= 0.0).unwrap_or(1.0)
    }

    pub fn publish_resources(&mut self, resources: &Resources) {
        let amounts =
            if self.is_partitionable() { self.accounting.get_free() } else { self.accounting.capacity.clone() };
        self.gpus.publish_assigned(&mut self.ad, &amounts);
        for ((resource, quantity), amount) in resources.iter().zip(&self.inventory.0).zip(amounts) {
            self.ad.set(&resource.name, amount);
            if let Some(ids) = &quantity.ids {
                self.ad.set(format!("Assigned{}", resource.name), ids.join(","));
            }
        }
        if let SlotKind::Partitionable { child_count, .. } = self.kind {
            self.ad.set(&*attr::NUM_DYNAMIC_SLOTS, child_count);
        }
    }

    pub fn publish_claim(&mut self, claim: &Claim, now: Now) {
        self.ad.set(&*attr::REMOTE_USER, claim.record.submitter.as_str());
        self.ad.set(&*attr::REMOTE_SCHEDD_NAME, claim.record.schedd.as_str());
        self.publish_job(claim);
        self.unpublish_run();
        self.status = ("", "");
        self.publish_status(("Claimed", "Idle"), now);
    }

    pub fn unpublish_claim(&mut self) {
        self.unpublish_job();
        self.remove_attributes(&CLAIM_ATTRIBUTES);
        self.ad.set(&*attr::CURRENT_RANK, 0.0);
    }

    pub fn publish_job(&mut self, claim: &Claim) {
        self.ad.set(&*attr::CURRENT_RANK, claim.record.info.rank);
        self.ad.set(&*attr::REMOTE_OWNER, get_user(claim));
        for name in self.policy.job_attributes.iter() {
            match claim.job.get(name) {
                Some(_) => {
                    // Every user can read a slot's ad.
                    let value = claim.job.value(name).into();
                    self.ad.set(name, redact_attribute(name, &value).unwrap_or(value));
                }
                None => drop(self.ad.remove(name)),
            }
        }
    }

    pub fn unpublish_job(&mut self) {
        for name in self.policy.job_attributes.iter() {
            self.ad.remove(name);
        }
    }

    pub fn publish_run(&mut self, id: JobId, now: Now) {
        self.ad.set(&*attr::JOB_ID, id.to_string());
        self.ad.set(&*attr::JOB_START, now.unix());
    }

    /// Sets one of [`RUN_DETAIL_ATTRIBUTES`].
    pub fn publish_run_detail(&mut self, name: &str, value: impl Into<Expr>) {
        self.has_run_details = true;
        self.ad.set(name, value);
    }

    pub fn unpublish_run(&mut self) {
        self.remove_attributes(&["JobId", "JobStart"]);
        if std::mem::take(&mut self.has_run_details) {
            self.remove_attributes(&RUN_DETAIL_ATTRIBUTES);
        }
    }

    pub fn publish_preemptor(&mut self, preemptor: Option<&Claim>) {
        self.remove_attributes(&PREEMPTOR_ATTRIBUTES);
        let Some(claim) = preemptor else { return };
        self.ad.set("PreemptingUser", claim.record.submitter.as_str());
        self.ad.set("PreemptingOwner", get_user(claim));
        self.ad.set("PreemptingRank", claim.record.info.rank);
        if let Some(group) = claim.job.string(&*attr::ACCOUNTING_GROUP) {
            self.ad.set("PreemptingAccountingGroup", group);
        }
    }

    pub fn publish_status(&mut self, (state, activity): SlotStatus, now: Now) {
        let (old_state, old_activity) = std::mem::replace(&mut self.status, (state, activity));
        if state != old_state {
            self.ad.set(&*attr::STATE, state);
            self.ad.set(&*attr::ENTERED_CURRENT_STATE, now.unix());
        }
        self.ad.set(&*attr::ACTIVITY, activity);
        self.ad.set(&*attr::ENTERED_CURRENT_ACTIVITY, now.unix());
        if activity == SUSPENDED && old_activity != SUSPENDED {
            self.publish_run_detail("JobSuspendedSince", now.unix());
        } else if activity != SUSPENDED
            && old_activity == SUSPENDED
            && let Some(since) = self.ad.int("JobSuspendedSince")
        {
            let past = self.ad.int("JobPastSuspendTime").unwrap_or(0);
            self.publish_run_detail("JobPastSuspendTime", past + now.unix() - since);
            self.ad.remove("JobSuspendedSince");
        }
    }

    fn remove_attributes(&mut self, names: &[&str]) {
        for name in names {
            self.ad.remove(*name);
        }
    }
}

/// Returns the job's `User`. The job ad in a match may lack it, in which case the domain is taken from the submitter.
fn get_user(claim: &Claim) -> String {
    let submitter = &claim.record.submitter;
    let owner_in_domain = || Some(format!("{}@{}", claim.job.string(&*attr::OWNER)?, submitter.rsplit_once('@')?.1));
    claim.job.string(&*attr::USER).or_else(owner_in_domain).unwrap_or_else(|| submitter.clone())
}

/// Evaluates the `Requirements` of `slot` against `job`. The error names the clause that failed.
pub fn check_requirements(slot: &Ad, job: &Ad, now: Now) -> Result<(), String> {
    if meets_requirements(slot, job, now) {
        return Ok(());
    }
    let name = slot.string(&*attr::NAME).unwrap_or_default();
    Err(match Context::new(slot).target(job).at(now.unix()).attribute(&*attr::WITHIN_RESOURCE_LIMITS).holds() {
        true => format!("START is not true for the job on {name}"),
        false => format!("{name} has insufficient free resources for the job"),
    })
}

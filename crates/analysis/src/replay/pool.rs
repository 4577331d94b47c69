//! The simulated pool: its machines, its policy, and the startd's conversion of a match into a claim.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use kuntur_classad::{Ad, Expr, Name};
use kuntur_config::{Config, knobs};
use kuntur_matchmaker::{Account, Match, Matchmaker, Policy, ReportedClaim, compute_slot_weight};
use kuntur_model::{ClaimId, ClaimInfo, ClaimStage, DisruptionBudget, Resources, attr};

use super::Workload;
use crate::Snapshot;
use crate::snapshot::{get_parent_name, read_factor};

static JOB_ATTRIBUTES: LazyLock<Vec<Name>> =
    LazyLock::new(|| attr::COPIED_FROM_JOB.split_whitespace().map(Name::from).collect());
/// Removed from a snapshot's slot, with `JOB_ATTRIBUTES`, to empty it. `SuspendVictims` is included because a replay
/// never suspends jobs.
const CLAIM_ATTRIBUTES: [&str; 6] = ["RemoteUser", "RemoteOwner", "JobId", "JobStart", "CurrentRank", "SuspendVictims"];
static RUN_TIME: LazyLock<Expr> = LazyLock::new(|| "time() - MY.JobStart".parse().expect("it is an expression"));

/// Returns the `Requirements` for a job whose only known request is its core count.
pub fn get_cpu_requirements() -> Expr {
    static REQUIREMENTS: LazyLock<Expr> =
        LazyLock::new(|| "TARGET.Cpus >= RequestCpus".parse().expect("it is an expression"));
    REQUIREMENTS.clone()
}

/// A pool with no jobs, and its policy.
pub struct SimulatedPool {
    config: Config,
    policy: Policy,
    machines: BTreeMap<String, Arc<Ad>>,
    /// The factors, floors and ceilings that an administrator has set, with no usage.
    accounts: Vec<(String, Account)>,
    /// The snapshot's `UID_DOMAIN`, which takes precedence over that of `config`.
    uid_domain: Option<String>,
    /// The core count of the largest machine.
    pub(super) max_cores: u64,
}

/// A running claim and the slots to restore when it ends.
pub struct SimulatedClaim {
    pub id: ClaimId,
    pub weight: f64,
    machine: Rc<str>,
    dynamic_slot: Option<String>,
}

impl SimulatedPool {
    /// Creates a pool of identical machines on which only cores are limited.
    pub fn uniform(machines: u32, cores: u32, config: Config) -> Result<SimulatedPool> {
        let machine = |number| {
            let name = format!("node{number}");
            let ad = (Ad::new().with(&*attr::NAME, name.as_str()).with(&*attr::MACHINE, name.as_str()))
                .with(&*attr::PARTITIONABLE_SLOT, true)
                .with(&*attr::REQUIREMENTS, true)
                .with(&*attr::CPUS, i64::from(cores))
                .with(&*attr::MEMORY, 1i64 << 29)
                .with(&*attr::DISK, 1i64 << 50);
            (name, ad)
        };
        SimulatedPool::new(config, (1..=machines).map(machine).collect())
    }

    /// Creates a pool from the slots of `snapshot` without their jobs, and its accounts without their usage.
    pub fn from_snapshot(snapshot: &Snapshot, config: Config) -> Result<SimulatedPool> {
        let snapshot_policy = snapshot.build_policy()?;
        let account = |(user, name): (&Ad, String)| {
            let account = Account {
                factor: read_factor(user, &name)?
                    .filter(|factor| *factor != snapshot_policy.priorities.get_factor(&name)),
                floor: user.number("Floor").unwrap_or(0.0),
                ceiling: user.number("Ceiling").filter(|ceiling| *ceiling >= 0.0),
                ..Account::default()
            };
            Ok((name, account))
        };
        let named_users = snapshot.users.iter().filter_map(|user| Some((user, user.string(&*attr::NAME)?)));
        let accounts = named_users.map(account).collect::<Result<_>>().context("in users.ads")?;
        let pool = SimulatedPool::new(config, build_empty_slots(&snapshot.slots).context("in slots.ads")?)?;
        Ok(SimulatedPool { accounts, uid_domain: Some(snapshot_policy.uid_domain), ..pool })
    }

    fn new(config: Config, machines: BTreeMap<String, Ad>) -> Result<SimulatedPool> {
        let max_cores = machines.values().filter_map(|slot| slot.int(&*attr::CPUS)).max().filter(|cores| *cores > 0);
        let max_cores = max_cores.context("the pool has no slot with a core")?.unsigned_abs();
        let machines = machines.into_iter().map(|(name, ad)| (name, Arc::new(ad))).collect();
        Ok(SimulatedPool {
            policy: Policy::new(&config)?,
            config,
            machines,
            accounts: Vec::new(),
            uid_domain: None,
            max_cores,
        })
    }

    /// Returns the knobs that are set but have no effect on a replay.
    pub fn find_unused_knobs(&self) -> Vec<String> {
        let is_used = |name: &str| {
            let upper = name.to_ascii_uppercase();
            upper == "UID_DOMAIN" || (knobs::is_negotiator_policy(name) && !upper.starts_with("REBALANCE_"))
        };
        let set = self.config.for_daemon("NEGOTIATOR").get_defined_knobs();
        set.into_iter().filter(|name| knobs::find_knob(name).is_some() && !is_used(name)).collect()
    }

    pub(super) fn has_group(&self, name: &str) -> bool {
        self.policy.shares.groups.iter().any(|group| group.name.eq_ignore_ascii_case(name))
    }

    /// In a uniform pool, reduces the job's `Requirements` to its core count, since the machines have no other
    /// attributes to match.
    pub(super) fn adapt_job(&self, job: &mut Ad) {
        if self.uid_domain.is_none() {
            job.set(&*attr::REQUIREMENTS, get_cpu_requirements());
            job.set(&*attr::REQUEST_CPUS, job.int(&*attr::REQUEST_CPUS).unwrap_or(1));
        }
    }

    pub(super) fn build_policy(&self, workload: &Workload) -> Result<Policy> {
        let config = self.config.clone();
        let jobs = vec![Ad::clone(&workload.jobs[0].ad)];
        let policy = Snapshot { config, slots: Vec::new(), jobs, users: Vec::new() }.build_policy()?;
        Ok(Policy { uid_domain: self.uid_domain.clone().unwrap_or(policy.uid_domain), ..policy })
    }

    pub(super) fn build_matchmaker(&self, policy: Policy) -> Matchmaker {
        let mut matchmaker = Matchmaker::new(policy, ClaimId(0)).with_constant_slot_ads();
        for (name, ad) in &self.machines {
            matchmaker.put_slot(name, ad.clone());
        }
        matchmaker
    }

    pub(super) fn accounts(&self) -> Vec<(String, Account, Duration)> {
        self.accounts.iter().map(|(name, account)| (name.clone(), account.clone(), Duration::ZERO)).collect()
    }

    pub(super) fn compute_total_weight(&self, policy: &Policy) -> f64 {
        self.machines.values().map(|slot| compute_slot_weight(slot, &policy.slot_weight).to_f64()).sum()
    }

    /// Reports `open_match` to the matchmaker as a running claim, with a slot ad for the preemption policy to evaluate.
    pub(super) fn start_claim(
        &self,
        matchmaker: &mut Matchmaker,
        open_match: &Match,
        job: &Ad,
        member_count: usize,
    ) -> Option<SimulatedClaim> {
        let claim = open_match.claim;
        let machine = self.machines.get(&*open_match.slot)?;
        let claim_info = to_running_claim(matchmaker.get_claim_info(claim)?.clone(), job, member_count);
        let mut ad = (Ad::over(machine.clone()).with(&*attr::STATE, "Claimed").with("Activity", "Busy"))
            .with(&*attr::REMOTE_USER, &*open_match.submitter)
            .with(&*attr::CURRENT_RANK, claim_info.rank)
            .with(&*attr::JOB_START, claim_info.started)
            .with(&*attr::TOTAL_JOB_RUN_TIME, RUN_TIME.clone());
        ad.extend(JOB_ATTRIBUTES.iter().filter(|name| job.contains(*name)).map(|name| (name, job.value(name))));
        ad.extend(
            job.string(&*attr::OWNER)
                .map(|owner| ("RemoteOwner", format!("{owner}@{}", matchmaker.policy().uid_domain))),
        );
        let dynamic_slot = machine.holds(&*attr::PARTITIONABLE_SLOT).then(|| format!("{} {claim}", open_match.slot));
        if dynamic_slot.is_some() {
            ad.extend([(&*attr::PARTITIONABLE_SLOT, false), (&*attr::DYNAMIC_SLOT, true)]);
            ad.extend(claim_info.resources.iter().map(|(name, amount)| (name, *amount)));
        }
        let slot = dynamic_slot.as_deref().unwrap_or(&open_match.slot);
        let weight = claim_info.weight;
        matchmaker.put_slot(slot, Arc::new(ad));
        matchmaker.put_claim(ReportedClaim {
            id: claim,
            submitter: &open_match.submitter,
            parent_slot: &open_match.slot,
            slot,
            claim_info,
        });
        Some(SimulatedClaim { id: claim, weight, machine: open_match.slot.clone(), dynamic_slot })
    }

    pub(super) fn release_claim(&self, matchmaker: &mut Matchmaker, claim: SimulatedClaim) {
        matchmaker.remove_claim(claim.id);
        match claim.dynamic_slot {
            Some(slot) => matchmaker.remove_slot(&slot),
            None => matchmaker.put_slot(&claim.machine, self.machines[&*claim.machine].clone()),
        }
    }
}

/// Completes the `planned` claim with the fields that a startd reads from the job ad.
fn to_running_claim(mut planned: ClaimInfo, job: &Ad, member_count: usize) -> ClaimInfo {
    planned.placement.gang_size = planned.placement.gang_size.map(|_| member_count as u32);
    ClaimInfo {
        stage: ClaimStage::Running,
        victims: Vec::new(),
        protected_until: planned.started + job.int(&*attr::PRIORITY_GRACE).unwrap_or(0),
        disruption_budget: DisruptionBudget::from_ad(job),
        ..planned
    }
}

/// Returns the static and partitionable slots as unclaimed, with the resources of their dynamic slots returned.
fn build_empty_slots(slots: &[Ad]) -> Result<BTreeMap<String, Ad>> {
    let mut machines = BTreeMap::new();
    let mut children = Vec::new();
    for (index, slot) in slots.iter().enumerate() {
        let name = slot.string(&*attr::NAME).with_context(|| format!("ad {} has no Name", index + 1))?;
        if slot.holds(&*attr::DYNAMIC_SLOT) {
            children.extend(get_parent_name(&name, slot).map(|parent| (parent, slot)));
            continue;
        }
        let mut ad = slot.flattened().with(&*attr::STATE, "Unclaimed").with("Activity", "Idle");
        for name in JOB_ATTRIBUTES.iter().map(Name::as_str).chain(CLAIM_ATTRIBUTES) {
            ad.remove(name);
        }
        ensure!(machines.insert(name.clone(), ad).is_none(), "two slots are named {name}");
    }
    for (parent, child) in children {
        if let Some(machine) = machines.get_mut(&parent) {
            return_resources(machine, child);
        }
    }
    Ok(machines)
}

fn return_resources(machine: &mut Ad, child: &Ad) {
    machine.extend(machine.get("MachineGPUs").cloned().map(|gpus| (&*attr::AVAILABLE_GPUS, gpus)));
    for resource in Resources::from_ad(machine).iter() {
        let Some((free, allocated)) = machine.int(&resource.name).zip(child.int(&resource.name)) else { continue };
        machine.set(&resource.name, machine.int(&resource.total).unwrap_or(free.saturating_add(allocated)));
    }
}

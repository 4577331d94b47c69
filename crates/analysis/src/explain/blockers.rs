//! Describes what keeps an idle job from its matching slots: fair share, ceilings, quotas, limits and placement rules.

use std::cell::RefCell;
use std::collections::HashSet;

use kuntur_classad::{Ad, Expr, Side, Value};
use kuntur_matchmaker::{RowSet, ShareLimit, strip_nice_group};
use kuntur_model::format::{format_count, format_number};
use kuntur_model::{
    Affinities, AffinityRule, ConcurrencyLimits, Gang, JobId, JobPriorities, NICE_GROUP, PendingReason, Resource,
    Resources, attr,
};
use rustc_hash::FxHashMap;
use serde_json::json;

use super::ad_table::AdTable;
use super::slot_matcher::SlotMatches;
use super::{AnalysisInput, Finding, find_by_name, get_name};

const MAX_LISTED_SUBMITTERS: usize = 3;
const USED: &str = "WeightedResourcesUsed";

/// A finding, and the pending reason that the negotiator reports if this blocker is the cause.
pub type Blocker = (Finding, Option<PendingReason>);

/// The account and the `WaitingReason` of a job. Only jobs that are equal in both block each other.
type QueueKey = (Option<Expr>, Option<Expr>);
/// A job's position in the job order: its priorities, `QDate` and id.
type JobSortKey = (JobPriorities, Option<i64>, Option<JobId>);

/// What the explanations of one submitter's jobs share.
pub struct SubmitterIndex {
    /// The idle jobs, each queue in job order.
    queues: FxHashMap<QueueKey, Vec<JobSortKey>>,
    /// A cache of `Blockers::describe_account`, by submitter.
    account_blockers: RefCell<FxHashMap<String, Vec<Blocker>>>,
}

impl SubmitterIndex {
    pub fn new(idle_jobs: &[Ad]) -> SubmitterIndex {
        let mut queues = FxHashMap::<_, Vec<_>>::default();
        for job in idle_jobs {
            queues.entry(get_queue_key(job)).or_default().push(get_job_sort_key(job));
        }
        for queue in queues.values_mut() {
            queue.sort_unstable();
        }
        SubmitterIndex { queues, account_blockers: RefCell::default() }
    }
}

pub struct Blockers<'a, 'input> {
    pub input: &'a AnalysisInput,
    pub submitters: &'a SubmitterIndex,
    pub job: &'a Ad,
    pub submitter: &'a str,
    /// The slots as they would be if empty.
    pub slots: &'a AdTable<'input>,
    pub matches: &'a SlotMatches<'input>,
}

impl Blockers<'_, '_> {
    pub fn find_all(&self) -> Vec<Blocker> {
        let mut cache = self.submitters.account_blockers.borrow_mut();
        let mut blockers = cache.entry(self.submitter.to_owned()).or_insert_with(|| self.describe_account()).clone();
        blockers.extend(
            ConcurrencyLimits::from_ad(self.job).iter().filter_map(|(name, units)| self.describe_limit(name, units)),
        );
        blockers.extend(self.describe_reservations().into_iter().chain(self.describe_gang()));
        let affinities = Affinities::from_ad(self.job).unwrap_or_default();
        blockers.extend(
            affinities.iter().flat_map(|affinities| &affinities.rules).map(|rule| self.describe_affinity(rule)),
        );
        blockers.extend(self.describe_earlier_jobs());
        blockers
    }

    /// Returns the blockers that depend only on the submitter.
    fn describe_account(&self) -> Vec<Blocker> {
        let Some(account) = self.input.find_account(self.submitter) else { return Vec::new() };
        let mut blockers = Vec::from_iter(self.describe_fair_share(account));
        blockers.extend(self.describe_ceiling(account));
        blockers.extend(self.describe_shared_ceiling(account));
        blockers.extend(self.describe_quotas(account));
        blockers
    }

    fn describe_fair_share(&self, account: &Ad) -> Option<Blocker> {
        let used = account.number(USED)?;
        let fair_share = account.number("DueShare")?;
        let pool = account.number("PoolWeight")?;
        let group = account.value(&*attr::ACCOUNTING_GROUP);
        let is_competing = |other: &&Ad| other.holds("IdleJobs") && other.value(&*attr::ACCOUNTING_GROUP) == group;
        let mut ahead: Vec<_> = self.input.users.iter().filter(is_competing).map(get_submitter_sort_key).collect();
        let own_key = get_submitter_sort_key(account);
        ahead.retain(|other| *other < own_key);
        ahead.sort();
        let names: Vec<_> = ahead.iter().take(MAX_LISTED_SUBMITTERS).map(|(.., name)| name.as_str()).collect();
        let group_suffix = group.as_str().map_or_default(|group| format!(" in {group}"));
        let order = match ahead.len() - names.len() {
            _ if names.is_empty() => format!("no other submitter{group_suffix} is ahead of them"),
            0 => format!("ahead of them{group_suffix}: {}", names.join(", ")),
            more => format!("ahead of them{group_suffix}: {} and {more} more", names.join(", ")),
        };
        let submitter = self.submitter;
        let [used_text, pool_text, fair_share_text] = [used, pool, fair_share].map(format_number);
        let mut text = format!(
            "The submitter {submitter} uses {used_text} of the pool's {pool_text} cores, and their fair share is \
            {fair_share_text}; {order}."
        );
        let mut data =
            json!({ "used": used, "due": fair_share, "pool": pool, "ahead": ahead.len(), "first_ahead": names });
        if let Some(limit) = ShareLimit::from_account_ad(account) {
            text += &format!(" That share cannot be reached: {}.", limit.get_description());
            data["limited_by"] = limit.get_code().into();
        }
        Some((Finding::new("share", text, data), Some(PendingReason::NoCapacity)))
    }

    fn describe_ceiling(&self, account: &Ad) -> Option<Blocker> {
        let used = account.number(USED)?;
        let ceiling = account.number("Ceiling").filter(|ceiling| *ceiling >= 0.0)?;
        let nice_account = self.input.find_account(&format!("{NICE_GROUP}.{}", self.submitter));
        let used = used + nice_account.and_then(|nice_account| nice_account.number(USED)).unwrap_or(0.0);
        let text = format!(
            "The submitter uses {} core(s), and their ceiling is {}.",
            format_number(used),
            format_number(ceiling)
        );
        Some((
            Finding::new("ceiling", text, json!({ "used": used, "ceiling": ceiling })),
            Some(PendingReason::AtCeiling),
        ))
    }

    /// For a `nice_user` job, describes the ceiling of the user's regular account, which applies to both accounts.
    fn describe_shared_ceiling(&self, account: &Ad) -> Option<Blocker> {
        let ceiling = account.number("SharedCeiling")?;
        let user = strip_nice_group(self.submitter)?;
        let used =
            account.number(USED)? + self.input.find_account(user).and_then(|base| base.number(USED)).unwrap_or(0.0);
        let text = format!(
            "With their nice_user jobs, {user} uses {} core(s), and their ceiling is {}.",
            format_number(used),
            format_number(ceiling)
        );
        Some((
            Finding::new("ceiling", text, json!({ "used": used, "ceiling": ceiling })),
            Some(PendingReason::AtCeiling),
        ))
    }

    /// Describes the quotas of the account's group and of that group's ancestors.
    fn describe_quotas(&self, account: &Ad) -> Vec<Blocker> {
        let own_group = account.string(&*attr::ACCOUNTING_GROUP).unwrap_or_default().to_ascii_lowercase() + ".";
        let quota = |group: &Ad| {
            let name =
                Some(get_name(group)).filter(|name| own_group.starts_with(&(name.to_ascii_lowercase() + ".")))?;
            let used = group.number(USED)?;
            let quota = group.number("EffectiveQuota")?;
            let surplus = group.holds("AcceptsSurplus");
            let surplus_text = if surplus { "accepts surplus" } else { "accepts no surplus" };
            let text = format!(
                "The group {name} uses {} core(s) of its quota of {}, and {surplus_text}.",
                format_number(used),
                format_number(quota)
            );
            let data = json!({ "group": name, "used": used, "quota": quota, "accepts_surplus": surplus });
            Some((Finding::new("quota", text, data), Some(PendingReason::QuotaFull(name))))
        };
        self.input.groups.iter().filter_map(quota).collect()
    }

    fn describe_limit(&self, name: &str, requested_units: f64) -> Option<Blocker> {
        let limit = find_by_name(&self.input.limits, name)?;
        let used = limit.number("InUse")?;
        let max_units = limit.number("Limit")?;
        let [used_text, limit_text, requested_text] = [used, max_units, requested_units].map(format_number);
        let reserved = limit.number("Reserved").map_or_default(|units| format!(", {} reserved", format_number(units)));
        let text = format!(
            "The limit {name} has {used_text} of {limit_text} in use{reserved}, and the job needs {requested_text}."
        );
        let data = json!({ "name": name, "used": used, "limit": max_units, "needs": requested_units });
        Some((Finding::new("limit", text, data), Some(PendingReason::LimitFull(name.into()))))
    }

    fn describe_reservations(&self) -> Option<Blocker> {
        let reserved = self.matches.reserved_count;
        let matching = format_count(self.matches.analysis.mutual_count, "matching slot");
        let text = format!("Wide jobs have reserved {reserved} of its {matching}.");
        (reserved > 0).then(|| (Finding::new("reservation", text, json!({ "slots": reserved })), None))
    }

    fn describe_gang(&self) -> Option<Blocker> {
        let Gang { min_size, max_size, .. } = Gang::from_ad(self.job).ok()??;
        let resources = Resources::from_custom_names(get_requested_resources(self.job));
        let count_members = |slots: &AdTable, rows: &RowSet| {
            slots.meter.reset();
            let count_in_slot = |row: usize| {
                let slot = &*slots.ads[row];
                let context = slots.build_context(self.job, row, Side::My);
                let count_fitting = |resource: &Resource| {
                    let request = context.attribute(&resource.request).as_number().unwrap_or(0.0).ceil().max(1.0);
                    let available = slot.int(&resource.name)?;
                    let allocation = Some(resource.get_requested(context)).filter(|allocation| *allocation > 0)?;
                    // The last member gets the remainder, even if its request would be rounded up beyond it.
                    Some(available.saturating_sub(request as i64).max(0) / allocation + 1)
                };
                if slot.holds(&*attr::PARTITIONABLE_SLOT) {
                    resources.iter().filter_map(count_fitting).min().unwrap_or(1)
                } else {
                    1
                }
            };
            rows.ones().map(count_in_slot).fold(0, i64::saturating_add)
        };
        let capacity_now = count_members(&self.matches.free_slots, &self.matches.free_slots.all_rows());
        let capacity_if_empty = count_members(self.slots, &self.matches.analysis.rows);
        let text = format!(
            "It needs {} at once. By size alone, its slots have capacity for {capacity_now} now, and for \
            {capacity_if_empty} when empty.",
            format_count(min_size as usize, "member")
        );
        let reason = if capacity_if_empty < min_size.into() {
            PendingReason::GangTooLarge(min_size)
        } else {
            PendingReason::NoGangCapacity(min_size)
        };
        let data = json!({
            "least": min_size, "most": max_size, "room_now": capacity_now, "room_if_empty": capacity_if_empty,
        });
        Some((Finding::new("gang", text, data), Some(reason)))
    }

    fn describe_affinity(&self, rule: &AffinityRule) -> Blocker {
        let AffinityRule { label, topology_key, .. } = rule;
        let get_domain = |slot: &Ad| match slot.value(topology_key) {
            Value::Undefined => None,
            value => Some(value.to_string().to_ascii_lowercase()),
        };
        let has_labelled_job = |slot: &&Ad| {
            slot.value(&*attr::REMOTE_USER).as_str() == Some(self.submitter)
                && Affinities::from_ad(slot).unwrap_or_default().is_some_and(|affinities| affinities.has_label(label))
        };
        let domains: HashSet<_> =
            self.matches.analysis.rows.ones().filter_map(|row| get_domain(&self.slots.ads[row])).collect();
        let labelled_domains: HashSet<_> =
            self.input.slots.iter().filter(has_labelled_job).filter_map(get_domain).collect();
        let labelled = domains.intersection(&labelled_domains).count();
        let values = format_count(domains.len(), "value");
        let text =
            format!("Its slots have {values} of {topology_key}, with a job labelled {label} in {labelled} of them.");
        let data = json!({ "rule": rule.to_string(), "domains": domains.len(), "with_label": labelled });
        (Finding::new("affinity", text, data), Some(PendingReason::Affinity(Box::new(rule.clone()))))
    }

    /// Describes the submitter's idle jobs that precede this one. Jobs with a different pending reason do not block it.
    fn describe_earlier_jobs(&self) -> Option<Blocker> {
        let queue = self.submitters.queues.get(&get_queue_key(self.job))?;
        let own_key = get_job_sort_key(self.job);
        let earlier = &queue[..queue.partition_point(|other| *other < own_key)];
        let (priorities, _, first) = *earlier.first()?;
        let priority = priorities.get_job_priority();
        let first = first?.to_string();
        let is_lower_bound = self.input.is_job_list_truncated;
        let text = format!(
            "It is behind {}{} of its own submitter, of which {first} goes first, with job priority {priority}.",
            if is_lower_bound { "at least " } else { "" },
            format_count(earlier.len(), "waiting job")
        );
        Some((
            Finding::new(
                "earlier_jobs",
                text,
                json!({ "count": earlier.len(), "at_least": is_lower_bound, "first": first }),
            ),
            None,
        ))
    }
}

fn get_queue_key(job: &Ad) -> QueueKey {
    let account = job.get(&*attr::ACCOUNTING_GROUP).or(job.get(&*attr::OWNER));
    (account.cloned(), job.get(&*attr::WAITING_REASON).cloned())
}

fn get_job_sort_key(job: &Ad) -> JobSortKey {
    (JobPriorities::from_ad(job), job.int(&*attr::Q_DATE), JobId::from_ad(job))
}

/// Iterates over the resources for which `job` has a `Request*` attribute.
pub fn get_requested_resources(job: &Ad) -> impl Iterator<Item = &str> {
    let parts = job.iter().filter_map(|(name, _)| name.as_str().split_at_checked("Request".len()));
    parts.filter(|(start, _)| start.eq_ignore_ascii_case("Request")).map(|(_, resource)| resource)
}

/// Returns the key of the submitter order within a group. Positive floats have the same order as their bit patterns.
fn get_submitter_sort_key(account: &Ad) -> (bool, u64, u64, String) {
    let [used, priority, floor] = [USED, "Priority", "Floor"].map(|name| account.number(name).unwrap_or(0.0));
    (used >= floor, ((used + 1.0) * priority).to_bits(), priority.to_bits(), get_name(account))
}

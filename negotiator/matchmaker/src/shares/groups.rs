//! The tree of accounting groups, and its quotas.

use std::cmp::Ordering;

use super::Weight;
use crate::policy::{GroupPolicy, Quota};

/// An index into [`Groups`]. A parent's id is less than its children's.
pub type GroupId = usize;
pub const ROOT: GroupId = 0;

pub struct Group {
    pub policy: GroupPolicy,
    pub parent: Option<GroupId>,
    pub children: Vec<GroupId>,
    /// The share of the group with all its descendants. `own` covers only its direct submitters.
    pub subtree: GroupShare,
    pub own: GroupShare,
    pub held: Weight,
    pub reserved: Weight,
}

/// The quota and usage of a subtree, or of a group's direct submitters.
#[derive(Clone, Copy, Debug, Default)]
pub struct GroupShare {
    pub quota: f64,
    pub usage: Weight,
}

impl GroupShare {
    /// Returns the sort key `(usage + added) / quota`. Lower is served first; zero quotas come last, ordered by usage.
    pub fn get_weighted_usage(self, added: Weight) -> (bool, f64) {
        let usage = (self.usage + added).to_f64();
        if self.quota > 0.0 { (false, usage / self.quota) } else { (true, usage) }
    }

    /// Compares two shares in submitter order, without the final tie-break by name.
    pub fn compare_priority(self, other: GroupShare) -> Ordering {
        let get_key = |share: GroupShare| (share.get_weighted_usage(Weight::ONE), -share.quota);
        get_key(self).partial_cmp(&get_key(other)).unwrap_or(Ordering::Equal)
    }
}

impl Group {
    pub fn get_cap(&self) -> Option<Weight> {
        let quota = self.subtree.quota;
        (!self.policy.accepts_surplus).then(|| Weight::from_f64(if quota > 0.0 { quota.max(1.0) } else { 0.0 }))
    }
}

pub struct Groups(pub Vec<Group>);

impl Groups {
    pub fn new(policies: &[GroupPolicy]) -> Groups {
        let root = GroupPolicy { name: String::new(), quota: Quota::Dynamic(1.0), accepts_surplus: true };
        let mut sorted = policies.to_vec();
        sorted.sort_by_key(|policy| policy.name.to_ascii_lowercase());
        let mut groups = Groups(Vec::new());
        for policy in [root].into_iter().chain(sorted) {
            let id = groups.0.len();
            let parent = (!policy.name.is_empty()).then(|| groups.find_parent_group(&policy.name));
            if let Some(parent) = parent {
                groups.0[parent].children.push(id);
            }
            groups.0.push(Group {
                policy,
                parent,
                children: Default::default(),
                subtree: Default::default(),
                own: Default::default(),
                held: Default::default(),
                reserved: Default::default(),
            });
        }
        groups
    }

    /// Returns the deepest group that is a proper prefix of `name`, the name of a submitter or a group.
    pub fn find_parent_group(&self, name: &str) -> GroupId {
        let path = name.split('@').next().unwrap_or(name);
        let find_by_name =
            |prefix: &str| self.0.iter().position(|group| group.policy.name.eq_ignore_ascii_case(prefix));
        path.rmatch_indices('.').find_map(|(end, _)| find_by_name(&path[..end])).unwrap_or(ROOT)
    }

    /// Returns `group` and its ancestors, ending with the root.
    pub fn ancestors(&self, group: GroupId) -> impl Iterator<Item = GroupId> {
        std::iter::successors(Some(group), |group| self.0[*group].parent)
    }

    /// Computes every quota from `pool_weight`, from the root down.
    pub fn compute_quotas(&mut self, pool_weight: Weight, allow_oversubscription: bool) {
        self.0[ROOT].subtree.quota = pool_weight.to_f64();
        for id in 0..self.0.len() {
            let quota = self.0[id].subtree.quota;
            let children = self.0[id].children.clone();
            let mut static_total = 0.0;
            let mut dynamic_total = 0.0;
            for child in &children {
                match self.0[*child].policy.quota {
                    Quota::Static(amount) => static_total += amount,
                    Quota::Dynamic(fraction) => dynamic_total += fraction,
                }
            }
            let scale = if static_total > quota && !allow_oversubscription { quota / static_total } else { 1.0 };
            let mut remaining = Weight::from_f64(quota);
            for child in children {
                self.0[child].subtree.quota = match self.0[child].policy.quota {
                    Quota::Static(amount) => amount * scale,
                    Quota::Dynamic(fraction) => {
                        fraction / f64::max(1.0, dynamic_total) * (quota - static_total).max(0.0)
                    }
                };
                remaining -= Weight::from_f64(self.0[child].subtree.quota);
            }
            // Rounding errors must not leave a residual quota where fractions add up to one.
            self.0[id].own.quota = if remaining.to_f64() > 1e-4 { remaining.to_f64() } else { 0.0 };
        }
    }

    /// Returns the shares that contain the submitters of `left` and of `right`, directly below the groups' lowest
    /// common ancestor. Each comes with the root of its subtree, or `None` for the ancestor's direct submitters.
    pub fn find_diverging_shares(&self, left: GroupId, right: GroupId) -> [(GroupShare, Option<GroupId>); 2] {
        let common_ancestor =
            self.ancestors(left).find(|ancestor| self.ancestors(right).any(|group| group == *ancestor)).unwrap_or(ROOT);
        [left, right].map(|group| {
            match self.ancestors(group).find(|group| self.0[*group].parent == Some(common_ancestor)) {
                Some(child) => (self.0[child].subtree, Some(child)),
                None => (self.0[common_ancestor].own, None),
            }
        })
    }
}

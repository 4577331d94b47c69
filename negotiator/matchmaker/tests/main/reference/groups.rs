//! The tree of accounting groups and its quotas.

use std::collections::BTreeMap;

use super::{ReferenceMatcher, sum_amounts};

/// A child of a node in the quota tree. The root's name is empty.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Branch {
    /// The submitters that belong directly to a group.
    Submitters(String),
    Group(String),
}

fn get_parent(name: &str) -> &str {
    name.rsplit_once('.').map_or("", |(parent, _)| parent)
}

impl ReferenceMatcher<'_> {
    /// Returns the path from the root to `submitter`.
    pub(super) fn list_branches(&self, submitter: &str) -> Vec<Branch> {
        let mut groups = self.group_names.clone();
        groups.retain(|group| submitter.starts_with(&format!("{group}.")));
        groups.sort();
        let submitters = Branch::Submitters(groups.last().cloned().unwrap_or_default());
        groups.into_iter().map(Branch::Group).chain([submitters]).collect()
    }

    pub(super) fn is_in_branch(&self, submitter: &str, branch: &Branch) -> bool {
        self.list_branches(submitter).contains(branch)
    }

    /// Returns the branches at which the paths of two submitters part, or `None` if they are in the same group.
    pub(super) fn find_diverging_branches(&self, left: &str, right: &str) -> Option<(Branch, Branch)> {
        self.list_branches(left).into_iter().zip(self.list_branches(right)).find(|(left, right)| left != right)
    }

    pub(super) fn get_quota(&self, branch: &Branch) -> f64 {
        self.quotas[branch]
    }

    pub(super) fn compute_quotas(&self) -> BTreeMap<Branch, f64> {
        let names = self.group_names.iter().cloned().chain([String::new()]);
        let branches = names.flat_map(|name| [Branch::Submitters(name.clone()), Branch::Group(name)]);
        branches.map(|branch| (branch.clone(), self.compute_quota(&branch))).collect()
    }

    fn compute_quota(&self, branch: &Branch) -> f64 {
        let get_knob = |prefix: &str, group: &str| self.config.get_number(&format!("{prefix}_{group}")).unwrap();
        let sum_children = |parent: &str, get_amount: &dyn Fn(&str) -> f64| {
            sum_amounts(self.group_names.iter().filter(|name| get_parent(name) == parent).map(|name| get_amount(name)))
        };
        let get_static = |group: &str| get_knob("GROUP_QUOTA", group).unwrap_or(0.0);
        let get_fraction = |group: &str| get_knob("GROUP_QUOTA_DYNAMIC", group).unwrap_or(0.0);
        let get_total = |group: &str| self.compute_quota(&Branch::Group(group.to_owned()));
        match branch {
            Branch::Submitters(group) => (get_total(group) - sum_children(group, &get_total)).max(0.0),
            Branch::Group(group) if group.is_empty() => {
                sum_amounts(self.machines().map(|name| self.build_slot_ad(name, &[]).number("Cpus").unwrap()))
            }
            Branch::Group(group) if get_fraction(group) == 0.0 => get_static(group),
            Branch::Group(group) => {
                let parent = get_parent(group);
                let remaining = (get_total(parent) - sum_children(parent, &get_static)).max(0.0);
                remaining * get_fraction(group) / sum_children(parent, &get_fraction).max(1.0)
            }
        }
    }

    /// Returns `(usage + added) / quota` as a sort key, with zero quotas last.
    pub(super) fn get_branch_load(&self, branch: &Branch, added: f64) -> (bool, f64) {
        let usage = self.get_usage(|submitter| self.is_in_branch(submitter, branch)) + added;
        let quota = self.get_quota(branch);
        if quota > 0.0 { (false, usage / quota) } else { (true, usage) }
    }
}

//! Reads submitters' priorities from a snapshot's account ads.

use std::collections::HashMap;

use anyhow::{Context, Result, anyhow, ensure};
use kuntur_classad::Ad;
use kuntur_matchmaker::{PriorityPolicy, SubmitterPriority, check_range};
use kuntur_model::attr;

/// The priorities of a snapshot's submitters. An unlisted submitter has no past usage.
pub struct PriorityTable {
    by_submitter: HashMap<String, SubmitterPriority>,
    policy: PriorityPolicy,
}

impl PriorityTable {
    pub(super) fn new(users: &[Ad], policy: PriorityPolicy) -> Result<PriorityTable> {
        let parse_user = |(index, user): (usize, &Ad)| {
            let name = user.string(&*attr::NAME).with_context(|| format!("ad {} has no Name", index + 1))?;
            let factor = read_factor(user, &name)?.unwrap_or_else(|| policy.get_factor(&name));
            let priority = user.number("Priority").unwrap_or(PriorityPolicy::MIN_REAL_PRIORITY * factor);
            ensure!(priority > 0.0, "the Priority of {name} is {priority}, but it must be positive");
            let max_priority = PriorityPolicy::FACTOR_RANGE.end() * PriorityPolicy::REAL_PRIORITY_RANGE.end();
            ensure!(
                priority <= max_priority,
                "the Priority of {name} must be at most {max_priority:e}, not {priority:?}"
            );
            let ceiling = user.number("Ceiling").filter(|ceiling| *ceiling >= 0.0);
            Ok((name, SubmitterPriority { effective: priority, floor: user.number("Floor").unwrap_or(0.0), ceiling }))
        };
        Ok(PriorityTable { by_submitter: users.iter().enumerate().map(parse_user).collect::<Result<_>>()?, policy })
    }

    pub fn get(&self, submitter: &str) -> SubmitterPriority {
        let initial = || SubmitterPriority {
            effective: PriorityPolicy::MIN_REAL_PRIORITY * self.policy.get_factor(submitter),
            floor: 0.0,
            ceiling: None,
        };
        self.by_submitter.get(submitter).copied().unwrap_or_else(initial)
    }
}

/// Returns the validated `PriorityFactor` of the account `name`, if `user` has one.
pub(crate) fn read_factor(user: &Ad, name: &str) -> Result<Option<f64>> {
    let check = |factor| check_range(&format!("the PriorityFactor of {name}"), factor, PriorityPolicy::FACTOR_RANGE);
    user.number("PriorityFactor").map(check).transpose().map_err(|message| anyhow!(message))
}

//! The `REBALANCE_*` knobs.

use std::fmt;
use std::time::Duration;

use kuntur_classad::Expr;
use kuntur_config::{Config, Error};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Strategy {
    Requirements,
    Affinity,
    Spread,
    Overused,
    Underused,
    Lifetime,
}

const STRATEGIES: [(&str, Strategy); 6] = [
    ("requirements", Strategy::Requirements),
    ("affinity", Strategy::Affinity),
    ("spread", Strategy::Spread),
    ("overused", Strategy::Overused),
    ("underused", Strategy::Underused),
    ("lifetime", Strategy::Lifetime),
];

#[derive(Clone, Debug)]
pub struct RebalancePolicy {
    /// In priority order: earlier strategies consume the move limits first.
    pub strategies: Vec<Strategy>,
    pub interval: Option<Duration>,
    pub requirements: Expr,
    pub overused_above: f64,
    pub underused_below: f64,
    pub lifetime: i64,
    pub max_moves: i64,
    pub max_moves_per_machine: Option<i64>,
    pub max_moves_per_submitter: Option<i64>,
    pub max_evictions_per_job: i64,
}

impl RebalancePolicy {
    /// Returns `None` if no strategy is enabled.
    pub fn new(config: &Config) -> Result<Option<RebalancePolicy>, Error> {
        let policy = RebalancePolicy {
            strategies: parse_strategies(config)?,
            interval: config.get("REBALANCE_INTERVAL")?,
            requirements: config.get_expr("REBALANCE_REQUIREMENTS")?.unwrap_or_else(|| true.into()),
            overused_above: config.get_required("REBALANCE_OVERUSED_ABOVE")?,
            underused_below: config.get_required("REBALANCE_UNDERUSED_BELOW")?,
            lifetime: config.get_required("REBALANCE_LIFETIME")?,
            max_moves: config.get_required("REBALANCE_MAX_MOVES")?,
            max_moves_per_machine: config.get_integer("REBALANCE_MAX_MOVES_PER_MACHINE")?,
            max_moves_per_submitter: config.get_integer("REBALANCE_MAX_MOVES_PER_SUBMITTER")?,
            max_evictions_per_job: config.get_required("REBALANCE_MAX_EVICTIONS_PER_JOB")?,
        };
        if policy.strategies.is_empty() && policy.interval.is_some() {
            return Err(config.error("REBALANCE_INTERVAL", "has no effect, since REBALANCE_STRATEGIES is empty"));
        }
        let has_both = policy.has_strategy(Strategy::Overused) && policy.has_strategy(Strategy::Underused);
        if has_both && policy.underused_below > policy.overused_above {
            let message = "REBALANCE_UNDERUSED_BELOW is above REBALANCE_OVERUSED_ABOVE, so a machine could be both";
            return Err(config.error("REBALANCE_STRATEGIES", message));
        }
        Ok(Some(policy).filter(|policy| !policy.strategies.is_empty()))
    }

    pub fn has_strategy(&self, strategy: Strategy) -> bool {
        self.strategies.contains(&strategy)
    }
}

fn parse_strategies(config: &Config) -> Result<Vec<Strategy>, Error> {
    let find = |word: &String| {
        let found = STRATEGIES.iter().find(|(name, _)| name.eq_ignore_ascii_case(word));
        found.map(|(_, strategy)| *strategy).ok_or_else(|| {
            let names = STRATEGIES.map(|(name, _)| name).join(", ");
            config.error("REBALANCE_STRATEGIES", format!("there is no strategy `{word}`; there are {names}"))
        })
    };
    config.get_list("REBALANCE_STRATEGIES").iter().map(find).collect()
}

impl fmt::Display for Strategy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        STRATEGIES.iter().filter(|(_, strategy)| strategy == self).try_for_each(|(name, _)| f.write_str(name))
    }
}

pub const BUDGET_EXHAUSTED: &str = "its disruption budget has no job to spare";

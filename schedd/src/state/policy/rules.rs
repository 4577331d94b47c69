//! Evaluates a job's policy expressions and the pool's `SYSTEM_*` ones to an action.

use std::sync::LazyLock;

use anyhow::Result;
use kuntur_classad::limits::MAX_STEPS;
use kuntur_classad::{Ad, Context, Expr, Mentions, Meter, Name, Node, Reads, Side, Value};
use kuntur_config::Config;
use kuntur_model::{JobStatus, Now, attr, hold_code};

use crate::state::job::derived;
use crate::state::job::transitions::{Hold, get_duration, truncate_text};
use crate::state::queue::Job;

/// The time limits of a run: attribute, submit command, start time attribute and hold code.
static DURATION_LIMITS: [(&LazyLock<Name>, &str, &LazyLock<Name>, i64); 2] = [
    (&attr::ALLOWED_JOB_DURATION, "allowed_job_duration", &attr::JOB_CURRENT_START_DATE, hold_code::JOB_DURATION),
    (
        &attr::ALLOWED_EXECUTE_DURATION,
        "allowed_execute_duration",
        &attr::JOB_CURRENT_START_EXECUTING_DATE,
        hold_code::EXECUTE_DURATION,
    ),
];

static PERIODIC_ATTRIBUTES: LazyLock<[&Name; 7]> = LazyLock::new(|| {
    [
        &*attr::PERIODIC_HOLD,
        &*attr::PERIODIC_RELEASE,
        &*attr::PERIODIC_REMOVE,
        &*attr::PERIODIC_VACATE,
        &*attr::LEAVE_JOB_IN_QUEUE,
        &*attr::ALLOWED_JOB_DURATION,
        &*attr::ALLOWED_EXECUTE_DURATION,
    ]
});
static ON_EXIT_ATTRIBUTES: LazyLock<[&Name; 3]> =
    LazyLock::new(|| [&*attr::ON_EXIT_HOLD, &*attr::ON_EXIT_REMOVE, &*attr::JOB_MAX_RETRIES]);

/// The default `OnExitRemove` of a job that has `JobMaxRetries`.
const RETRY_ON_EXIT_REMOVE: &str = "NumJobCompletions > JobMaxRetries || ExitCode =?= (JobSuccessExitCode ?: 0)";

/// The result of periodic policy. The strings are reasons.
pub enum PolicyAction {
    Hold(Hold),
    Release(String),
    Remove(String),
    Vacate,
}

pub enum ExitAction {
    Complete,
    Hold(Hold),
    Requeue(String),
}

struct PolicyRule {
    /// The name of the job attribute or the knob.
    name: String,
    is_system_rule: bool,
    condition: Expr,
    reason: Expr,
    subcode: Expr,
}

/// In each list, the job's own rule comes first.
pub struct PolicyRules {
    hold: Vec<PolicyRule>,
    release: Vec<PolicyRule>,
    remove: Vec<PolicyRule>,
    vacate: Vec<PolicyRule>,
    exit_hold: Vec<PolicyRule>,
    exit_remove: Vec<PolicyRule>,
    retry_condition: Expr,
}

impl PolicyRules {
    pub fn new(config: &Config) -> Result<PolicyRules> {
        let load_rules = |attribute: &Name, knob: &str| -> Result<Vec<PolicyRule>> {
            let mut rules = vec![PolicyRule::from_job_attribute(attribute.as_str())];
            rules.extend(PolicyRule::from_knob(config, knob.to_owned())?);
            for name in config.get_list(&format!("{knob}_NAMES")) {
                let unset_error = || config.error(&format!("{knob}_NAMES"), format!("{knob}_{name} is not set"));
                config.get_text(&format!("{knob}_{name}")).ok_or_else(unset_error)?;
                rules.extend(PolicyRule::from_knob(config, format!("{knob}_{name}"))?);
            }
            Ok(rules)
        };
        Ok(PolicyRules {
            hold: load_rules(&attr::PERIODIC_HOLD, "SYSTEM_PERIODIC_HOLD")?,
            release: load_rules(&attr::PERIODIC_RELEASE, "SYSTEM_PERIODIC_RELEASE")?,
            remove: load_rules(&attr::PERIODIC_REMOVE, "SYSTEM_PERIODIC_REMOVE")?,
            vacate: load_rules(&attr::PERIODIC_VACATE, "SYSTEM_PERIODIC_VACATE")?,
            exit_hold: load_rules(&attr::ON_EXIT_HOLD, "SYSTEM_ON_EXIT_HOLD")?,
            exit_remove: load_rules(&attr::ON_EXIT_REMOVE, "SYSTEM_ON_EXIT_REMOVE")?,
            retry_condition: RETRY_ON_EXIT_REMOVE.parse()?,
        })
    }

    /// Returns true if the pool has a periodic rule, which applies to every job.
    pub fn has_system_periodic_rules(&self) -> bool {
        [&self.hold, &self.release, &self.remove, &self.vacate].iter().any(|rules| rules.len() > 1)
    }

    /// Returns true if any periodic rule could be true for `job`.
    pub fn applies_to(&self, job: &Ad) -> bool {
        let can_be_true = |name| job.get(name).is_some_and(|expr| expr.as_literal().is_none_or(Value::holds));
        self.has_system_periodic_rules() || PERIODIC_ATTRIBUTES.into_iter().any(can_be_true)
    }

    /// Returns true if a periodic rule could be true for any of `jobs`. It searches `cluster` only once.
    pub fn applies_to_any<'a>(&self, cluster: &Ad, mut jobs: impl Iterator<Item = &'a Ad>) -> bool {
        static NAMES: LazyLock<Reads> = LazyLock::new(|| PERIODIC_ATTRIBUTES.into_iter().collect());
        self.applies_to(cluster) || jobs.any(|job| job.own().any(|(name, _)| NAMES.contains(name)))
    }

    pub fn evaluate_periodic(&self, context: &mut PolicyContext, is_executing: bool) -> Option<PolicyAction> {
        use JobStatus::*;
        let by_status = match context.status {
            Running | Suspended => context
                .check_duration_limits(is_executing)
                .or_else(|| context.find_hold(&self.hold))
                .map(PolicyAction::Hold),
            Idle => context.find_hold(&self.hold).map(PolicyAction::Hold),
            // What a user has held, only a user releases.
            Held if context.ad.int(&*attr::HOLD_REASON_CODE) == Some(hold_code::BY_USER) => None,
            Held => context.find_reason(&self.release).map(PolicyAction::Release),
            Completed => None,
            Removed => return None,
        };
        by_status.or_else(|| context.find_reason(&self.remove).map(PolicyAction::Remove)).or_else(|| {
            matches!(context.status, Running | Suspended)
                .then(|| context.find_true_rule(&self.vacate))?
                .map(|_| PolicyAction::Vacate)
        })
    }

    /// Evaluates the on-exit policy of `job`, whose ad already has its exit status.
    pub fn evaluate_on_exit(&self, job: &Job, now: Now) -> ExitAction {
        if self.exit_hold.len() == 1 && !ON_EXIT_ATTRIBUTES.into_iter().any(|name| job.ad.contains(name)) {
            return ExitAction::Complete;
        }
        let meter = Meter::new(usize::MAX);
        let mut context = PolicyContext::new(job, &meter, now);
        let job_rule = &self.exit_remove[0];
        if context.ad.contains(&*attr::JOB_MAX_RETRIES) && !context.ad.contains(&job_rule.name) {
            context.ad.set(job_rule.name.as_str(), self.retry_condition.clone());
        }
        let invalid_rule_hold =
            [&self.exit_hold[0], job_rule].into_iter().find_map(|rule| context.check_boolean_result(rule));
        if let Some(hold) = invalid_rule_hold.or_else(|| context.find_hold(&self.exit_hold)) {
            return ExitAction::Hold(hold);
        }
        if context.evaluate(&job_rule.condition).truth() == Some(false)
            && context.find_true_rule(&self.exit_remove[1..]).is_none()
        {
            return ExitAction::Requeue(context.format_default_reason(job_rule, "FALSE"));
        }
        ExitAction::Complete
    }
}

impl PolicyRule {
    fn from_job_attribute(name: &str) -> PolicyRule {
        let reference = |suffix| Expr::new(Node::Scoped(Side::My, format!("{name}{suffix}").into()));
        PolicyRule {
            name: name.to_owned(),
            is_system_rule: false,
            condition: reference(""),
            reason: reference("Reason"),
            subcode: reference("SubCode"),
        }
    }

    /// Returns `None` if the knob `name` can never be true.
    fn from_knob(config: &Config, name: String) -> Result<Option<PolicyRule>> {
        let read_expr = |suffix| config.get_expr(&format!("{name}{suffix}")).map(Option::unwrap_or_default);
        let condition = read_expr("")?;
        let reason = read_expr("_REASON")?;
        let subcode = read_expr("_SUBCODE")?;
        let can_be_true = condition.as_literal().is_none_or(Value::holds);
        Ok(can_be_true.then_some(PolicyRule { name, is_system_rule: true, condition, reason, subcode }))
    }
}

/// A job ad for policy evaluation, whose time attributes include the current run.
pub struct PolicyContext<'m> {
    ad: Ad,
    meter: &'m Meter,
    status: JobStatus,
    now: Now,
    /// Whether any evaluated expression depends on the current time.
    pub is_time_dependent: bool,
}

impl<'m> PolicyContext<'m> {
    pub fn new(job: &Job, meter: &'m Meter, now: Now) -> PolicyContext<'m> {
        let mut ad = derived::with_formulas(job.ad.clone());
        let seconds_since =
            |date| job.ad.int(date).filter(|date| *date > 0).map_or(0, |date| (now.unix() - date).max(0));
        if job.claim.is_some() {
            let wall = get_duration(&job.ad, &attr::REMOTE_WALL_CLOCK_TIME).as_secs_f64()
                + seconds_since(&*attr::JOB_CURRENT_START_DATE) as f64;
            let suspended = job.ad.int(&*attr::CUMULATIVE_SUSPENSION_TIME).unwrap_or(0)
                + seconds_since(&*attr::LAST_SUSPENSION_TIME);
            ad = ad.with(&*attr::REMOTE_WALL_CLOCK_TIME, wall).with(&*attr::CUMULATIVE_SUSPENSION_TIME, suspended);
        }
        PolicyContext { ad, meter, status: job.status, now, is_time_dependent: false }
    }

    /// Evaluates `LeaveJobInQueue`. Also returns true if the step budget is exhausted, so that a later evaluation
    /// decides.
    pub fn should_leave_in_queue(&mut self) -> bool {
        self.ad
            .get(&*attr::LEAVE_JOB_IN_QUEUE)
            .cloned()
            .is_some_and(|condition| self.evaluate(&condition).holds() || self.meter.is_spent())
    }

    fn evaluate(&mut self, expr: &Expr) -> Value {
        let evaluation = Context::new(&self.ad).metered(self.meter);
        evaluation.evaluate_alone(expr).unwrap_or_else(|| {
            self.is_time_dependent = true;
            evaluation.at(self.now.unix()).evaluate(expr)
        })
    }

    fn find_true_rule<'a>(&mut self, rules: &'a [PolicyRule]) -> Option<&'a PolicyRule> {
        rules.iter().find(|rule| self.evaluate(&rule.condition).holds())
    }

    fn find_reason(&mut self, rules: &[PolicyRule]) -> Option<String> {
        self.find_true_rule(rules).map(|rule| self.get_reason(rule))
    }

    fn find_hold(&mut self, rules: &[PolicyRule]) -> Option<Hold> {
        let rule = self.find_true_rule(rules)?;
        let code = if rule.is_system_rule { hold_code::POOL_POLICY } else { hold_code::JOB_POLICY };
        let subcode = self.evaluate(&rule.subcode).as_number().unwrap_or(0.0) as i64;
        Some(Hold { reason: self.get_reason(rule), code, subcode })
    }

    /// Returns a hold if `rule` is neither boolean nor `undefined`. The latter is allowed, because `ExitCode` is
    /// undefined after a signal.
    fn check_boolean_result(&mut self, rule: &PolicyRule) -> Option<Hold> {
        let value = self.evaluate(&rule.condition);
        (value != Value::Undefined && value.truth().is_none()).then(|| {
            let reason = self.format_default_reason(rule, &format!("{value}, which is neither true nor false"));
            Hold { reason, code: hold_code::POLICY_UNDEFINED, subcode: 0 }
        })
    }

    fn check_duration_limits(&self, is_executing: bool) -> Option<Hold> {
        for (limit_name, command, start_name, code) in DURATION_LIMITS {
            if code == hold_code::EXECUTE_DURATION && !is_executing {
                continue;
            }
            let limit_name = &**limit_name;
            let limit = Context::new(&self.ad).metered(self.meter).attribute(limit_name).as_number();
            if let Some(limit) = limit.map(|seconds| seconds as i64).filter(|seconds| *seconds > 0)
                && let Some(start_time) = self.ad.int(&**start_name)
                && self.now.unix() - start_time > limit
            {
                let elapsed = self.now.unix() - start_time;
                let hint = format!("raise {command} in the submit file, or {limit_name} with qedit");
                let reason = format!("it was stopped after {elapsed} s, and is allowed {limit} s; {hint}");
                return Some(Hold { reason, code, subcode: 0 });
            }
        }
        None
    }

    fn get_reason(&mut self, rule: &PolicyRule) -> String {
        match self.evaluate(&rule.reason).as_str().filter(|reason| !reason.trim().is_empty()) {
            Some(reason) => truncate_text(reason),
            None => self.format_default_reason(rule, "TRUE"),
        }
    }

    /// Returns HTCondor's wording, which scripts search for, followed by the numeric attributes that the expression
    /// references.
    fn format_default_reason(&self, rule: &PolicyRule, result: &str) -> String {
        let (kind, condition) = match rule.is_system_rule {
            true => ("system macro", &rule.condition),
            false => ("job attribute", self.ad.get(&rule.name).unwrap_or(&rule.condition)),
        };
        let references = Mentions::of(condition);
        let meter = Meter::new(MAX_STEPS);
        let evaluation = Context::new(&self.ad).at(self.now.unix()).metered(&meter);
        let values = references.own().map(|name| (name, evaluation.attribute(name)));
        let numbers = values.filter(|(_, value)| value.as_number().is_some());
        let values_text = numbers.map(|(name, value)| format!("{name} = {value}")).collect::<Vec<_>>().join(", ");
        self.meter.spend(meter.used());
        let separator = if values_text.is_empty() { "" } else { ", with " };
        truncate_text(&format!(
            "The {kind} {} expression '{condition}' evaluated to {result}{separator}{values_text}",
            rule.name
        ))
    }
}

//! The owner's policy expressions. Each is evaluated with the slot as MY and the job as TARGET.

use std::time::Duration;

use kuntur_classad::{Ad, Context, Expr, Mentions, Name};
use kuntur_config::Error;
use kuntur_model::attr;
use kuntur_model::hold_code::{MACHINE_POLICY, OUT_OF_MEMORY};
use kuntur_protocol::messages::RunOutcome;

use super::memory;
use super::run::{Run, build_eviction};

pub struct PolicyExpressions {
    pub is_owner: Expr,
    want_suspend: Expr,
    suspend: Expr,
    resume: Expr,
    preempt: Expr,
    pub want_vacate: Expr,
    pub kill: Expr,
    preempt_reason: Expr,
    want_hold: Expr,
    hold_reason: Expr,
    hold_subcode: Expr,
    retirement_time: Expr,
    vacate_time: Expr,
    /// Whether the expressions never affect a job unless it is preempted.
    pub is_inert: bool,
    /// Whether their values for a job can change while it runs.
    pub can_change: bool,
    /// Whether `IS_OWNER` can depend on the current time.
    pub is_owner_time_dependent: bool,
    /// Whether they or `START` reference a measured attribute.
    pub reads_measurements: bool,
}

pub enum PolicyAction {
    Preempt,
    Suspend,
    Continue,
}

impl PolicyExpressions {
    /// `slot` is the part of the slot ad that comes from the configuration.
    pub fn read(get_knob: impl Fn(&str) -> Result<Expr, Error>, slot: &Ad) -> Result<PolicyExpressions, Error> {
        let is_owner = get_knob("IS_OWNER")?;
        let start = get_knob("START")?;
        let want_suspend = get_knob("WANT_SUSPEND")?;
        let suspend = get_knob("SUSPEND")?;
        let resume = get_knob("CONTINUE")?;
        let preempt = get_knob("PREEMPT")?;
        let want_vacate = get_knob("WANT_VACATE")?;
        let kill = get_knob("KILL")?;
        let retirement_time = get_knob("MAXJOBRETIREMENTTIME")?;
        let vacate_time = get_knob("MachineMaxVacateTime")?;
        let job_expressions =
            [&want_suspend, &suspend, &resume, &preempt, &want_vacate, &kill, &retirement_time, &vacate_time];
        let job_references = collect_references(job_expressions, slot);
        let owner_references = collect_references([&is_owner], slot);
        let all_references = collect_references(job_expressions.into_iter().chain([&is_owner, &start]), slot);
        let can_change = job_references.count() > 0 || job_references.clock || job_references.opaque;
        let is_true = |rule: &&Expr| Context::new(slot).evaluate(rule).holds();
        Ok(PolicyExpressions {
            is_inert: !can_change && ![&want_suspend, &preempt, &retirement_time].iter().any(is_true),
            can_change,
            is_owner_time_dependent: owner_references.clock || owner_references.opaque,
            reads_measurements: all_references.opaque
                || all_references.all().any(|name| attr::MEASURED.iter().any(|measured| name == *measured)),
            preempt_reason: get_knob("PREEMPT_REASON")?,
            want_hold: get_knob("WANT_HOLD")?,
            hold_reason: get_knob("WANT_HOLD_REASON")?,
            hold_subcode: get_knob("WANT_HOLD_SUBCODE")?,
            is_owner,
            want_suspend,
            suspend,
            resume,
            preempt,
            want_vacate,
            kill,
            retirement_time,
            vacate_time,
        })
    }

    /// Returns the action for a run that has not been signalled. If `WANT_SUSPEND` is true, `PREEMPT` applies only once
    /// the run is suspended.
    pub fn get_action(&self, context: Context, run: &Run, is_releasing: bool) -> Option<PolicyAction> {
        let is_true = |rule| context.evaluate(rule).holds();
        let suspends = is_true(&self.want_suspend);
        if !is_releasing && (run.get_machine_suspension().is_some() || !suspends) && is_true(&self.preempt) {
            Some(PolicyAction::Preempt)
        } else if run.owner_suspension.is_some() {
            is_true(&self.resume).then_some(PolicyAction::Continue)
        } else {
            (suspends && is_true(&self.suspend)).then_some(PolicyAction::Suspend)
        }
    }

    pub fn format_suspension_reason(&self) -> String {
        format!("the machine's SUSPEND became true ({}), and CONTINUE ({}) resumes it", self.suspend, self.resume)
    }

    /// Returns true if `PREEMPT` would evict a job as soon as it started, which would cause a restart loop.
    pub fn evicts_immediately(&self, context: Context, job: Context) -> bool {
        let is_true = |rule| context.evaluate(rule).holds();
        if !is_true(&self.preempt)
            || is_true(&self.want_hold)
            || (is_true(&self.want_suspend) && !is_true(&self.suspend))
        {
            return false;
        }
        let retirement = self.get_retirement_time(context, job);
        let vacates = context.evaluate(&self.want_vacate).truth() != Some(false);
        retirement <= if vacates { self.get_vacate_time(context, job, retirement) } else { Duration::ZERO }
    }

    /// Returns false if `PREEMPT` is a constant that is not true.
    pub fn may_preempt(&self) -> bool {
        self.preempt.as_literal().is_none_or(|value| value.holds())
    }

    /// Formats a list of the expressions that `evicts_immediately` evaluates. The slot publishes it, so that a match
    /// includes the job attributes that they reference.
    pub fn format_eviction_inputs(&self) -> String {
        let PolicyExpressions {
            preempt,
            want_hold,
            want_suspend,
            suspend,
            want_vacate,
            retirement_time,
            vacate_time,
            ..
        } = self;
        let rules = [preempt, want_hold, want_suspend, suspend, want_vacate, retirement_time, vacate_time];
        let rules = rules.map(ToString::to_string).join(", ");
        format!("{{{rules}, TARGET.MaxJobRetirementTime, TARGET.JobMaxVacateTime}}")
    }

    /// Returns how long after its start the job is protected from eviction. The job may lower the machine's value.
    pub fn get_retirement_time(&self, context: Context, job: Context) -> Duration {
        let machine_time = to_duration(context.evaluate(&self.retirement_time).as_number()).unwrap_or_default();
        to_duration(job.attribute(&*attr::MAX_JOB_RETIREMENT_TIME).as_number())
            .map_or(machine_time, |job_time| job_time.min(machine_time))
    }

    /// Returns the time from soft kill to hard kill. A job may exceed the machine's value by using its remaining
    /// retirement time.
    pub fn get_vacate_time(&self, context: Context, job: Context, retirement_left: Duration) -> Duration {
        let machine_time = to_duration(context.evaluate(&self.vacate_time).as_number()).unwrap_or_default();
        to_duration(job.attribute(&*attr::JOB_MAX_VACATE_TIME).as_number())
            .map_or(machine_time, |job_time| job_time.min(machine_time.max(retirement_left)))
    }

    /// Returns the outcome of a job that `PREEMPT` ends: a hold if `WANT_HOLD` is true, and an eviction otherwise.
    pub fn get_preempt_outcome(&self, context: Context, job: &Ad) -> RunOutcome {
        let evaluate_reason = |reason, default| context.evaluate(reason).as_str().unwrap_or(default).to_owned();
        if !context.evaluate(&self.want_hold).holds() {
            return build_eviction(&evaluate_reason(&self.preempt_reason, "the machine's PREEMPT is true"), None);
        }
        let subcode = context.evaluate(&self.hold_subcode).as_int().unwrap_or(0);
        let reason = evaluate_reason(&self.hold_reason, "the machine's WANT_HOLD is true");
        let memory_hold = memory::check_memory_limit(context, job).filter(|_| subcode == OUT_OF_MEMORY);
        memory_hold.unwrap_or(RunOutcome::Held { code: MACHINE_POLICY, subcode, reason })
    }
}

fn to_duration(number: Option<f64>) -> Option<Duration> {
    Duration::try_from_secs_f64(number?.clamp(0.0, 1e12)).ok()
}

/// Returns the attributes that `rules` reference, directly or through the attributes of `slot`.
fn collect_references<'a>(rules: impl IntoIterator<Item = &'a Expr>, slot: &Ad) -> Mentions {
    let mut references = Mentions::default();
    for rule in rules {
        references.add(rule);
    }
    loop {
        let names: Vec<Name> = references.own().cloned().collect();
        if names.iter().filter_map(|name| slot.get(name)).filter(|definition| references.add(definition)).count() == 0 {
            return references;
        }
    }
}

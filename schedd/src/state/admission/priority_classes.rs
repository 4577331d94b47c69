//! Priority classes. A job names a class, and the schedd sets the value that the administrator has configured for it.

use anyhow::Result;
use kuntur_classad::{Ad, Expr, Value};
use kuntur_config::{Config, format_suggestion};
use kuntur_model::{Gang, attr};

use super::draft::JobDraft;
use super::quotas::ClassQuotas;
use crate::state::job::edits::strip_prefix_ignore_case;

const KNOB_PREFIX: &str = "PRIORITY_CLASS_";
const NAMES_KNOB: &str = "PRIORITY_CLASS_NAMES";

pub(super) struct PriorityClasses(Vec<PriorityClass>);

struct PriorityClass {
    name: String,
    value: i64,
    never_preempts: bool,
    quotas: Option<ClassQuotas>,
}

impl PriorityClasses {
    pub fn new(config: &Config) -> Result<PriorityClasses> {
        let names = config.get_list(NAMES_KNOB);
        // Reject unknown knobs, because a misspelt quota would leave its class unlimited.
        for (knob, suffix) in
            config.find_with_prefix(KNOB_PREFIX).into_iter().filter(|(knob, _)| !knob.eq_ignore_ascii_case(NAMES_KNOB))
        {
            let suffix = suffix.to_ascii_uppercase().into();
            let mut settings =
                names.iter().filter_map(|name| strip_prefix_ignore_case(&suffix, name)?.strip_prefix('_'));
            if !settings
                .any(|setting| matches!(setting, "VALUE" | "NEVER_PREEMPTS" | "QUOTA") || setting.starts_with("QUOTA_"))
            {
                let message = format!("this knob is not the VALUE, NEVER_PREEMPTS or QUOTA of a class in {NAMES_KNOB}");
                return Err(config.error(&knob, message).into());
            }
        }
        let parse_class = |name: String| {
            let knob_name = |setting| format!("{KNOB_PREFIX}{name}_{setting}");
            let unset_error = || config.error(NAMES_KNOB, format!("{} is not set", knob_name("VALUE")));
            let value = config.get_integer(&knob_name("VALUE"))?.ok_or_else(unset_error)?;
            let never_preempts = config.get_bool(&knob_name("NEVER_PREEMPTS"))?.unwrap_or(false);
            Ok(PriorityClass {
                value,
                never_preempts,
                quotas: ClassQuotas::new(config, &name, &knob_name("QUOTA"))?,
                name,
            })
        };
        names.into_iter().map(parse_class).collect::<Result<_>>().map(PriorityClasses)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn quotas(&self) -> impl Iterator<Item = &ClassQuotas> {
        self.0.iter().filter_map(|class| class.quotas.as_ref())
    }

    pub fn apply(&self, draft: &mut JobDraft) -> Result<(), String> {
        let Some(class) = self.find_class(draft.get(&attr::PRIORITY_CLASS))? else { return Ok(()) };
        draft.set_or_remove(&attr::PRIORITY_CLASS_VALUE, Some(class.value.into()));
        if class.never_preempts {
            draft.set_or_remove(&attr::NEVER_PREEMPTS, Some(true.into()));
        }
        Ok(())
    }

    /// Checks that `job` can be counted against its class's quota. `RequestCpus` must be a literal, because an
    /// expression could evaluate to more on a machine.
    pub fn validate_quota_inputs(&self, job: &Ad) -> Result<(), String> {
        let class = self.find_class(job.get(&*attr::PRIORITY_CLASS))?;
        let Some(PriorityClass { name, .. }) = class.filter(|class| class.quotas.is_some()) else { return Ok(()) };
        if job.get(&*attr::REQUEST_CPUS).is_some_and(|cpus| cpus.as_literal().and_then(Value::as_number).is_none()) {
            return Err(format!("the priority class {name} has a quota, so request_cpus must be a numeric literal"));
        }
        Gang::from_ad(job)?;
        Ok(())
    }

    /// Returns the class that `class_expr` names. If no class is configured, `PriorityClass` is an ordinary attribute.
    fn find_class(&self, class_expr: Option<&Expr>) -> Result<Option<&PriorityClass>, String> {
        let Some(class_expr) = class_expr.filter(|class_expr| !self.is_empty() && **class_expr != Expr::default())
        else {
            return Ok(None);
        };
        let name =
            class_expr.as_literal().and_then(Value::as_str).ok_or("PriorityClass must be a string, in quotes")?;
        let unknown_error = || {
            let class_names: Vec<_> = self.0.iter().map(|class| class.name.as_str()).collect();
            let hint = format_suggestion(name, &class_names);
            format!("there is no priority class `{name:.100}`; the pool has {}{hint}", class_names.join(", "))
        };
        self.0.iter().find(|class| class.name.eq_ignore_ascii_case(name)).ok_or_else(unknown_error).map(Some)
    }
}

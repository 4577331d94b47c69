//! `use CATEGORY : Name(arguments)`. The templates are the files under `templates/`.

use super::syntax::{is_name, split_arguments, split_first_word, split_parenthesised, substitute};
use crate::format_suggestion;
use crate::htcondor::{IGNORED_TEMPLATES, NameGroup, UNSUPPORTED_TEMPLATES};

macro_rules! templates {
    ($($name:literal => $path:literal,)*) => {
        /// Each template's `CATEGORY:Name` and text.
        const TEMPLATES: &[(&str, &str)] = &[$(($name, include_str!(concat!("../../templates/", $path, ".conf")))),*];
    };
}

templates! {
    "FEATURE:PartitionableSlot" => "feature/partitionable_slot",
    "FEATURE:GPUs" => "feature/gpus",
    "FEATURE:StaticSlots" => "feature/static_slots",
    "FEATURE:StartdCronPeriodic" => "feature/startd_cron_periodic",
    "FEATURE:StartdCronOneShot" => "feature/startd_cron_one_shot",
    "FEATURE:OneShotCronHook" => "feature/one_shot_cron_hook",
    "FEATURE:PeriodicCronHook" => "feature/periodic_cron_hook",
    "FEATURE:CommonCloudAttributesAWS" => "feature/common_cloud_attributes_aws",
    "FEATURE:CommonCloudAttributesGoogle" => "feature/common_cloud_attributes_google",
    "FEATURE:JobsHaveInstanceIDs" => "feature/jobs_have_instance_ids",
    "FEATURE:ScheddUserMapFile" => "feature/schedd_user_map_file",
    "FEATURE:SetJobAttrFromUserMap" => "feature/set_job_attr_from_user_map",
    "FEATURE:AssignAccountingGroup" => "feature/assign_accounting_group",
    "POLICY:Always_Run_Jobs" => "policy/always_run_jobs",
    "POLICY:Fair_Share_Preemption" => "policy/fair_share_preemption",
    "POLICY:Pack" => "policy/pack",
    "POLICY:Spread" => "policy/spread",
    "POLICY:Least_Loaded" => "policy/least_loaded",
    "POLICY:Priority_Classes" => "policy/priority_classes",
    "POLICY:Desktop" => "policy/desktop",
    "POLICY:Preempt_If" => "policy/preempt_if",
    "POLICY:Want_Hold_If" => "policy/want_hold_if",
    "POLICY:Preempt_If_Runtime_Exceeds" => "policy/preempt_if_runtime_exceeds",
    "POLICY:Hold_If_Runtime_Exceeds" => "policy/hold_if_runtime_exceeds",
    "POLICY:Preempt_If_Memory_Exceeded" => "policy/preempt_if_memory_exceeded",
    "POLICY:Hold_If_Memory_Exceeded" => "policy/hold_if_memory_exceeded",
    "POLICY:Preempt_If_Cpus_Exceeded" => "policy/preempt_if_cpus_exceeded",
    "POLICY:Hold_If_Cpus_Exceeded" => "policy/hold_if_cpus_exceeded",
    "POLICY:Limit_Job_Runtimes" => "policy/preempt_if_runtime_exceeds",
    "POLICY:Preempt_If_Disk_Exceeded" => "policy/preempt_if_disk_exceeded",
    "POLICY:Hold_If_Disk_Exceeded" => "policy/hold_if_disk_exceeded",
    "SECURITY:Host_Based" => "security/any_user",
    "SECURITY:User_Based" => "security/any_user",
    "SECURITY:Recommended" => "security/any_user",
    "SECURITY:Recommended_v9_0" => "security/any_user",
    "SECURITY:Recommended_v24_0" => "security/any_user",
    "SECURITY:get_htcondor_idtokens" => "security/any_user",
    "ROLE:get_htcondor_central_manager" => "security/any_user",
    "ROLE:get_htcondor_execute" => "security/any_user",
    "ROLE:get_htcondor_submit" => "security/any_user",
}

pub(super) enum TemplateInstance {
    /// A template with its arguments substituted.
    Text {
        text: String,
        /// The macro that its first argument names, if it takes one.
        required_macro: Option<String>,
    },
    /// An HTCondor template that has no effect.
    Ignored { name: &'static str, reason: &'static str },
}

/// Iterates over the `CATEGORY:Name` of every template, in any class.
pub fn iter_template_names() -> impl Iterator<Item = &'static str> {
    let other_entries = IGNORED_TEMPLATES.iter().chain(UNSUPPORTED_TEMPLATES).flat_map(NameGroup::iter);
    TEMPLATES.iter().copied().chain(other_entries).map(|(name, _)| name)
}

/// Instantiates each template in the comma-separated list `calls`.
pub(super) fn instantiate(category: &str, mut calls: &str) -> Result<Vec<TemplateInstance>, String> {
    let mut instances = Vec::new();
    loop {
        let (name, rest) = split_first_word(calls);
        let (arguments, rest) = split_parenthesised(rest).unwrap_or(("", rest));
        instances.push(instantiate_template(category, name, arguments)?);
        calls = rest.trim_start_matches([',', ' ', '\t']);
        if calls.is_empty() {
            return Ok(instances);
        }
    }
}

fn instantiate_template(category: &str, name: &str, arguments: &str) -> Result<TemplateInstance, String> {
    if name.is_empty() {
        return Err("expected: use CATEGORY : Name(arguments)".into());
    }
    let full_name = format!("{category}:{name}");
    let Some((_, template)) = TEMPLATES.iter().find(|(known, _)| known.eq_ignore_ascii_case(&full_name)) else {
        return classify_unimplemented(&full_name);
    };
    if !arguments.trim().is_empty() && !template.contains("$(1") {
        return Err(format!("{name} takes no arguments in Kuntur, so `{}` is not supported", arguments.trim()));
    }
    let required_macro = template.contains("$($(1))").then(|| substitute_arguments("$(1)", arguments)).transpose()?;
    if let Some(argument) = required_macro.as_ref().filter(|argument| argument.is_empty() || !is_name(argument)) {
        return Err(format!("{name} takes the name of a macro that holds the expression, not `{argument}`"));
    }
    Ok(TemplateInstance::Text { text: substitute_arguments(template, arguments)?, required_macro })
}

fn classify_unimplemented(full_name: &str) -> Result<TemplateInstance, String> {
    let find_entry = |group: &NameGroup| {
        group.iter().find(|(name, _)| name.eq_ignore_ascii_case(full_name)).map(|(name, _)| (name, group.reason))
    };
    if let Some((name, reason)) = IGNORED_TEMPLATES.iter().find_map(find_entry) {
        return Ok(TemplateInstance::Ignored { name, reason });
    }
    Err(match UNSUPPORTED_TEMPLATES.iter().find_map(find_entry) {
        Some((_, reason)) => format!("the template {full_name} is not supported: {reason}"),
        None => format!("there is no template {full_name}{}", format_suggestion(full_name, iter_template_names())),
    })
}

/// `$(1)` is the first argument and `$(0)` all of them. After the number, `?` tests for the argument, `+` selects it
/// and those that follow, and `#` counts them.
fn substitute_arguments(template: &str, arguments: &str) -> Result<String, String> {
    let values = if arguments.trim().is_empty() { Vec::new() } else { split_arguments(arguments) };
    substitute(template, |reference| {
        let digits = reference.trim_end_matches(['?', '+', '#']);
        let number: usize = digits.parse().ok()?;
        let remaining = values.get(number.saturating_sub(1)..).unwrap_or_default();
        let value =
            if number == 0 { remaining.join(",") } else { remaining.first().copied().unwrap_or_default().to_owned() };
        match &reference[digits.len()..] {
            "" => Some(value),
            "?" => Some(u8::from(!value.is_empty()).to_string()),
            "+" => Some(remaining.join(",")),
            "#" => Some(remaining.len().to_string()),
            _ => None,
        }
    })
}

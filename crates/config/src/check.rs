//! Validates a configuration's values against the table of knobs, and classifies its other names.

use std::collections::BTreeSet;

use crate::config::{DAEMONS, split_daemon_prefix};
use crate::detect::DETECTED_MACROS;
use crate::htcondor::access_rules::find_user_restriction;
use crate::htcondor::{UnimplementedKnob, is_accepted_value};
use crate::knobs::{self, Knob, ValueType};
use crate::load::Loader;
use crate::macros::{Definition, StatementHandler, split_list};
use crate::{Error, format_suggestion, predefined};

/// The maximum number of unknown names that get a spelling hint, as each needs a search of all knobs.
const MAX_HINTS: usize = 200;

pub(crate) fn check_definitions(loader: &mut Loader) -> Result<(), Error> {
    let definitions: Vec<Definition> = loader.state().macros.iter().cloned().collect();
    let (unimplemented, others): (Vec<_>, Vec<_>) =
        definitions.iter().cloned().partition(|definition| is_unimplemented(split_daemon_prefix(&definition.name).1));
    // The first pass expands every definition, and so records which macros are used.
    check_values(loader, &others, |knob, _| !knob.name.starts_with('<'))?;
    // A name that matches only a knob's suffix pattern, and that another definition uses, is a user macro.
    check_values(loader, &others, |knob, is_used| knob.name.starts_with('<') && !is_used)?;
    let published_attributes = collect_published_attributes(loader, &others)?;
    let is_published = |name: &str| {
        let name = name.to_ascii_lowercase();
        published_attributes.contains(&name)
            || strip_slot_prefix(&name).is_some_and(|rest| published_attributes.contains(rest))
    };
    let is_user_macro = |definition: &Definition| {
        let name = split_daemon_prefix(&definition.name).1;
        loader.is_used(name) || is_published(name)
    };
    let user_macro_flags: Vec<bool> = unimplemented.iter().map(is_user_macro).collect();

    loader.reports_undefined = false;
    check_values(loader, &unimplemented, |_, _| false)?;
    for (definition, is_user_macro) in unimplemented.iter().zip(user_macro_flags) {
        check_unimplemented(loader, definition, is_user_macro).or_else(|error| loader.handle_error(error))?;
    }
    let mut unknown_count = 0;
    for Definition { name: full_name, origin, .. } in others.iter().filter(|definition| !definition.text.is_empty()) {
        let name = split_daemon_prefix(full_name).1;
        if loader.is_used(name) || is_published(name) {
            continue;
        }
        if !is_known_name(name) {
            unknown_count += 1;
            let hint = if unknown_count <= MAX_HINTS { suggest_knob(name) } else { String::new() };
            loader.warn(origin.warning(format!("{full_name} is not a knob and nothing uses it{hint}")));
        } else if let Some(reason) = find_no_effect_reason(loader, name, &definitions)? {
            loader.warn(origin.warning(format!("{full_name} has no effect{reason}")));
        }
    }
    Ok(())
}

/// Returns whether `name` is a knob or a predefined macro, in Kuntur or in HTCondor.
pub(crate) fn is_known_name(name: &str) -> bool {
    knobs::find_knob(name).is_some()
        || DETECTED_MACROS.get(name).is_some()
        || predefined::get_text(None, name).is_some()
        || UnimplementedKnob::find(name).is_some()
}

fn suggest_knob(name: &str) -> String {
    let knob_names = knobs::iter().map(|knob| knob.name.replace("<n>", "1"));
    format_suggestion(name, knob_names.chain(UnimplementedKnob::iter_names().map(str::to_owned)))
}

/// Returns whether `name` is an HTCondor knob that Kuntur does not implement, or a knob for a daemon that it lacks.
fn is_unimplemented(name: &str) -> bool {
    let has_unknown_prefix = name.split_once('.').is_some_and(|(_, rest)| is_known_name(rest));
    knobs::find_knob(name).is_none() && (has_unknown_prefix || UnimplementedKnob::find(name).is_some())
}

/// Rejects `definition` if it is unsupported, and otherwise records that it has no effect. `is_user_macro` is true if
/// a definition that has an effect uses it, or a slot publishes it.
fn check_unimplemented(loader: &mut Loader, definition: &Definition, is_user_macro: bool) -> Result<(), Error> {
    let Definition { name: full_name, origin, .. } = definition;
    let reject = |reason: &str| Err(origin.error(format!("{full_name} is not supported: {reason}")));
    let (daemon, name) = split_daemon_prefix(full_name);
    // `check_values` has reported any error.
    let text = loader.expand_macro(daemon, name).unwrap_or_default();
    if split_list(&text).next().is_none() {
        return Ok(());
    }
    let (prefix, name) = name.split_once('.').filter(|(_, rest)| is_known_name(rest)).unwrap_or(("", name));
    let uid_domain = loader.expand_macro(daemon, "UID_DOMAIN").unwrap_or_default();
    if let Some(reason) = find_user_restriction(name, &text, &uid_domain) {
        return reject(&reason);
    }
    let reason = match UnimplementedKnob::find(name).filter(|_| knobs::find_knob(name).is_none()) {
        Some(knob) if is_user_macro && (knob.is_pattern || !knob.is_unsupported) => return Ok(()),
        Some(knob) if !knob.is_unsupported => knob.reason,
        Some(knob) if is_accepted_value(knob.accepted_values, &text) => "its value is what Kuntur does anyway",
        Some(knob) => return reject(knob.reason),
        None => match find_prefix_remedy(loader, prefix) {
            Some(remedy) => return reject(remedy),
            None => "its prefix names a daemon that Kuntur does not have",
        },
    };
    loader.record_ignored(full_name, reason, origin);
    Ok(())
}

/// Returns the remedy if the subsystem or local name `prefix` belongs to a daemon that matches or runs jobs.
fn find_prefix_remedy(loader: &Loader, prefix: &str) -> Option<&'static str> {
    match prefix.to_ascii_uppercase().as_str() {
        "STARTER" => Some("use the prefix STARTD"),
        "SHADOW" => Some("use the prefix SCHEDD"),
        _ => {
            // An additional daemon is declared as in `SECOND = $(SCHEDD)`.
            let program = loader.state().macros.get(prefix)?.text.to_ascii_uppercase();
            let remedy = "a pool has one negotiator, and another schedd or startd needs its own file and `KUNTUR_DIR`";
            DAEMONS.iter().any(|daemon| program.trim_suffix(')').ends_with(daemon)).then_some(remedy)
        }
    }
}

/// Returns the lower-case names in `STARTD_ATTRS`, in each slot type's own list, and in `SUBMIT_ATTRS`.
fn collect_published_attributes(loader: &mut Loader, definitions: &[Definition]) -> Result<BTreeSet<String>, Error> {
    let mut names = BTreeSet::new();
    for knob in definitions.iter().map(|definition| split_daemon_prefix(&definition.name).1.to_ascii_lowercase()) {
        let daemon = match strip_slot_prefix(&knob).unwrap_or(&knob) {
            "startd_attrs" => "STARTD",
            "submit_attrs" | "submit_exprs" => "SUBMIT",
            _ => continue,
        };
        let list = loader.expand_macro(Some(daemon), &knob)?.to_ascii_lowercase();
        names.extend(split_list(&list).map(|name| name.trim_prefix('+').trim_prefix("my.").to_owned()));
    }
    Ok(names)
}

/// Strips `slot<n>_` or `slot_type_<n>_` from a lower-case name.
fn strip_slot_prefix(name: &str) -> Option<&str> {
    let (number, rest) = name.strip_prefix("slot_type_").or(name.strip_prefix("slot"))?.split_once('_')?;
    number.parse::<u32>().is_ok().then_some(rest)
}

/// Expands every definition as each daemon will see it, and checks the knobs' types and ranges.
fn check_values(
    loader: &mut Loader,
    definitions: &[Definition],
    should_check: fn(&Knob, bool) -> bool,
) -> Result<(), Error> {
    let daemon_prefixes: BTreeSet<_> =
        definitions.iter().map(|definition| split_daemon_prefix(&definition.name).0).collect();
    let daemons =
        [None].into_iter().chain(DAEMONS.map(Some).into_iter().filter(|daemon| daemon_prefixes.contains(daemon)));
    for daemon_prefix in daemons {
        for definition in definitions {
            let name = split_daemon_prefix(&definition.name).1;
            if loader
                .state()
                .find_definition(daemon_prefix, name)
                .is_none_or(|effective| effective.name != definition.name)
            {
                continue;
            }
            if knobs::is_transform(name) {
                loader.mark_words_used(&definition.text);
                continue;
            }
            let result = loader.expand_macro(daemon_prefix, name).and_then(|text| {
                let knob =
                    knobs::find_knob(name).filter(|knob| !text.is_empty() && should_check(knob, loader.is_used(name)));
                let locate_error = |message| definition.origin.error(format!("{}: {message}", definition.name));
                // It is not a knob, but is the default of several.
                let hostname_type = name.eq_ignore_ascii_case("FULL_HOSTNAME").then_some(ValueType::Text);
                knob.map(|knob| knob.value_type)
                    .or(hostname_type)
                    .map_or(Ok(()), |value_type| value_type.validate(&text).map_err(locate_error))
            });
            result.or_else(|error| loader.handle_error(error))?;
        }
    }
    Ok(())
}

/// Returns why the admission knob `name` has no effect, as a message suffix, or `None` if it has one.
fn find_no_effect_reason(loader: &mut Loader, name: &str, definitions: &[Definition]) -> Result<Option<String>, Error> {
    let prefix = match knobs::find_knob(name).map(|knob| knob.name) {
        Some("JOB_TRANSFORM_<name>") => "JOB_TRANSFORM_",
        Some("SUBMIT_REQUIREMENT_<name>") => "SUBMIT_REQUIREMENT_",
        Some("PRIORITY_CLASS_NAMES") => {
            let reads_class_value =
                |definition: &Definition| definition.text.to_ascii_lowercase().contains("priorityclassvalue");
            let reason = " on this host's RANK; add `use POLICY : Priority_Classes` after the last definition of RANK";
            return Ok((!definitions.iter().any(reads_class_value)).then(|| reason.into()));
        }
        _ => return Ok(None),
    };
    let rule = &name[prefix.len()..];
    let listed_names = loader.expand_macro(Some("SCHEDD"), &format!("{prefix}NAMES"))?;
    let is_listed = split_list(&listed_names).any(|listed_name| listed_name.eq_ignore_ascii_case(rule));
    Ok((!is_listed).then(|| format!(": {prefix}NAMES does not list {rule}")))
}

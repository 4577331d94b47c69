//! Rewrites HTCondor-style arguments into the form that clap parses.
//!
//! `condor_q 12 -const X -af:j A B` becomes
//! `kuntur q --constraint=X --autoformat-style=j --autoformat=A --autoformat=B -- 12`.
//! All information about an implemented flag comes from its clap definition.

use std::ffi::{OsStr, OsString};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use clap::{Arg, Command};

use crate::condor_flags::{self, FlagClass};
use crate::output::print_warnings;

/// A prefix selects one of these flags only if it matches no other, so that `-js` means `-json`.
const LOW_PRECEDENCE_FLAGS: [&str; 7] =
    ["completedsince", "forwards", "grouporder", "grouprollup", "jsonl", "resetall", "subsystem"];

const CASE_INSENSITIVE_TOOLS: [&str; 2] = ["submit_dag", "dagman"];

/// The output conventions, selected by the name that the program was invoked as.
#[derive(Clone, Copy, PartialEq)]
pub enum Dialect {
    Kuntur,
    /// Prints exactly the HTCondor layouts that scripts parse.
    Condor,
}

impl Dialect {
    pub fn from_program_name(program: &OsStr) -> Dialect {
        if get_tool_name(program).is_some() { Dialect::Condor } else { Dialect::Kuntur }
    }
}

/// Returns `q` for `/usr/bin/condor_q`.
fn get_tool_name(program: &OsStr) -> Option<&str> {
    Path::new(program).file_name()?.to_str()?.strip_prefix("condor_")
}

pub fn normalise(root: &mut Command, mut args: impl Iterator<Item = OsString>) -> Result<Vec<OsString>> {
    let program = args.next().unwrap_or_default();
    let tool = get_tool_name(&program);
    let name = tool.map(OsString::from).or_else(|| args.next());
    let mut args = args.peekable();
    let is_version_flag = |argument: &OsString| Flag::parse(argument).is_some_and(|flag| flag.name == "version");
    if name.iter().chain(args.peek()).any(is_version_flag) {
        return Ok(["kuntur", "version"].map(OsString::from).into());
    }
    let mut normalised: Vec<OsString> = ["kuntur".into()].into_iter().chain(name.clone()).collect();
    match (name.and_then(|name| root.find_subcommand_mut(name)), tool) {
        (Some(command), _) => {
            let mut ignored_flags = Vec::new();
            normalised.extend(normalise_arguments(command, args, &mut ignored_flags)?);
            // A script that calls HTCondor's tools may parse stderr.
            if tool.is_none() && !ignored_flags.is_empty() {
                print_warnings([format!("these flags have no effect: {}", ignored_flags.join(", "))]);
            }
        }
        (None, Some(tool)) => bail!("condor_{tool} is not supported; `kuntur help` lists the commands"),
        (None, None) => normalised.extend(args),
    }
    Ok(normalised)
}

/// Returns the flags in long form, then `--`, then the positional arguments, which may begin with a dash as `-15` does.
fn normalise_arguments(
    command: &Command,
    args: impl Iterator<Item = OsString>,
    ignored_flags: &mut Vec<String>,
) -> Result<Vec<OsString>> {
    // `build` resolves how many values each flag takes, and adds `--help`.
    let mut command = command.clone();
    command.build();
    let mut args = args.peekable();
    let mut flags = Vec::new();
    let mut positionals = vec!["--".into()];
    while let Some(argument) = args.next().filter(|argument| argument != "--") {
        let Some(flag) = Flag::parse(&argument) else {
            positionals.push(argument);
            continue;
        };
        let Some((long, arg)) = flag.find_in(&command)? else {
            ignored_flags.push(format!("-{}", flag.name));
            continue;
        };
        if let Some(style) = flag.style {
            flags.push(
                format_style_flag(&command, long, style).with_context(|| format!("-{long} takes no `:{style}`"))?,
            );
        }
        let count = arg.get_num_args().unwrap_or_default();
        let mut values: Vec<OsString> = flag.value.into_iter().map(OsString::from).collect();
        if count.min_values() == count.max_values() {
            values.extend(args.by_ref().take(count.min_values().saturating_sub(values.len())));
        } else {
            values.extend(std::iter::from_fn(|| {
                args.next_if(|argument| argument != "--" && Flag::parse(argument).is_none())
            }));
        }
        if values.is_empty() || count.min_values() > 1 {
            ensure!(
                values.len() >= count.min_values(),
                "-{} needs {} value(s) after it",
                flag.name,
                count.min_values()
            );
            flags.push(format!("--{long}").into());
            flags.extend(values);
        } else {
            flags.extend(
                values.iter().map(|value| [format!("--{long}=").as_ref(), value.as_os_str()].join("".as_ref())),
            );
        }
    }
    Ok(flags.into_iter().chain(positionals).chain(args).collect())
}

/// `-X:abc` is short for `--X-style=abc --X`, where the command has such a flag.
fn format_style_flag(command: &Command, long: &str, style: &str) -> Option<OsString> {
    let long = format!("{long}-style");
    command.get_arguments().any(|arg| arg.get_long() == Some(&long)).then(|| format!("--{long}={style}").into())
}

/// `-name`, `--name`, `-name:style` or `--name=value`.
struct Flag<'a> {
    name: &'a str,
    style: Option<&'a str>,
    value: Option<&'a str>,
}

impl<'a> Flag<'a> {
    fn parse(argument: &'a OsStr) -> Option<Flag<'a>> {
        let split = |text: &'a str, separator| {
            text.split_once(separator).map_or((text, None), |(head, tail)| (head, Some(tail)))
        };
        let argument = argument.to_str()?;
        let (head, value) = split(argument.strip_prefix("--").or(argument.strip_prefix('-'))?, '=');
        let (name, style) = split(head, ':');
        let is_name = name.starts_with(|first: char| first.is_ascii_alphabetic())
            && name.chars().all(|character| character.is_ascii_alphanumeric() || "-_".contains(character));
        is_name.then_some(Flag { name, style, value })
    }

    /// Finds the flag by exact name or unique prefix. A single letter is never a prefix: `condor_q -n` means `-name`,
    /// not `-nobatch`. Returns `None` for a flag that has no effect.
    fn find_in<'c>(&self, command: &'c Command) -> Result<Option<(&'c str, &'c Arg)>> {
        let lower_case_name = self.name.to_ascii_lowercase();
        let name = if CASE_INSENSITIVE_TOOLS.contains(&command.get_name()) { &lower_case_name } else { self.name };
        let flags = || command.get_arguments().filter_map(|arg| Some((arg.get_long()?, arg)));
        let exact = flags().find(|(long, arg)| {
            *long == name
                || arg.get_all_aliases().is_some_and(|aliases| aliases.contains(&name))
                || arg.get_short().is_some_and(|short| name.chars().eq([short]))
        });
        if exact.is_some() {
            return Ok(exact);
        }
        let is_prefix_of = |long: &str| name.len() > 1 && long.starts_with(name);
        let mut prefix_matches: Vec<_> =
            flags().filter(|(long, arg)| is_prefix_of(long) && !arg.is_hide_set()).collect();
        if prefix_matches.iter().any(|(long, _)| !LOW_PRECEDENCE_FLAGS.contains(long)) {
            prefix_matches.retain(|(long, _)| !LOW_PRECEDENCE_FLAGS.contains(long));
        }
        let tool = command.get_name();
        let lacking_flag = condor_flags::list_flags(tool).find(|(long, _)| *long == name).or_else(|| {
            condor_flags::list_flags(tool).find(|(long, _)| prefix_matches.is_empty() && is_prefix_of(long))
        });
        match lacking_flag {
            Some((_, FlagClass::NoEffect)) => return Ok(None),
            Some((long, FlagClass::Unsupported(advice))) => bail!("`{tool}` does not support -{long}; {advice}"),
            None => {}
        }
        match prefix_matches.as_slice() {
            [flag] => Ok(Some(*flag)),
            [] => bail!("`{tool}` does not support -{name}; `kuntur {tool} -help` lists its flags"),
            candidates => {
                let longs: Vec<_> = candidates.iter().map(|(long, _)| *long).collect();
                bail!("-{name} could be -{}", longs.join(" or -"))
            }
        }
    }
}

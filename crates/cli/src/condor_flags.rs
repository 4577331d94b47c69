//! The flags of HTCondor's tools that Kuntur does not implement. A flag that a command defines takes precedence.
//!
//! A test compares this table with the section "Flags" of `docs/users/from-htcondor.md`.

use self::FlagClass::{NoEffect, Unsupported};

#[derive(Clone, Copy)]
pub enum FlagClass {
    /// The flag takes no value, and is ignored.
    NoEffect,
    /// The flag is an error. The text names the nearest equivalent.
    Unsupported(&'static str),
}

const ALL_TOOLS: &str = "all";
const JOB_ACTIONS: &str = "continue hold release rm suspend vacate_job";

/// The tools, their flags and the flags' class.
#[rustfmt::skip]
const FLAGS: &[(&str, &str, FlagClass)] = &[
    (ALL_TOOLS, "debug", NoEffect),
    ("q", "expert nouserprios stream-results verbose", NoEffect),
    ("status", "expert natural slot", NoEffect),
    ("history", "local stream-results", NoEffect),
    ("userprio", "collector modular negotiator", NoEffect),
    ("qedit", "forward", NoEffect),
    ("watch_q", "no-abbreviate progress row-progress summary table updated-at", NoEffect),
    ("submit", "unused", NoEffect),
    ("config_val", "expanded mixedcase", NoEffect),
    ("reconfig", "all full", NoEffect),
    (ALL_TOOLS, "addr address", Unsupported("`KUNTUR_DIR` selects the pool, and `-name` a schedd")),
    (ALL_TOOLS, "annex-name annex-slots", Unsupported("there are no annexes; add machines with `kuntur join -pilot`")),
    ("q", "schedd-constraint", Unsupported("use `-name` or `-global`")),
    ("q", "cputime currentrun goodput io", Unsupported("print the attributes with `-af` or `-print-format`")),
    ("q", "autocluster factory jobset", Unsupported("`-batch` has a row for each cluster or batch name")),
    ("q", "grid", Unsupported("there is no grid universe")),
    ("q", "unmatchable", Unsupported("use `-constraint 'WaitingCode == \"no-match\"'`")),
    ("q", "machine mconstraint reverse-analyze", Unsupported("use `kuntur why MACHINE`")),
    ("q", "slotads userprios", Unsupported("`kuntur negotiate DIRECTORY` matches saved ads")),
    ("status", "direct", Unsupported("give the machine as an argument; its ads are current")),
    ("status", "any collector generic master", Unsupported("use `-startd`, `-schedd` or `-negotiator`")),
    ("status", "ckptsrvr cod defrag grid java license offline storage vm", Unsupported("a pool has no such ads")),
    ("status", "data statistics", Unsupported("read the daemons' `/metrics`")),
    ("status", "diagnose merge target", Unsupported("use `kuntur why SLOT`, or `kuntur eval --my FILE --target FILE`")),
    ("history", "search directory", Unsupported("give each file with `-file`")),
    ("history", "epochs startd transfer-history", Unsupported("the history has one ad for each job; its event log has each run")),
    ("userprio", "getreslist", Unsupported("use `kuntur status -run`")),
    ("userprio", "inputfile", Unsupported("`kuntur import accounts FILE` loads the file")),
    ("userprio", "legacy", Unsupported("`-long` prints an ad for each account")),
    ("qusers", "add edit", Unsupported("a user needs no record; use `-enable` or `-disable`")),
    (JOB_ACTIONS, "long totals", Unsupported("the exit status is 1 if an argument changed no job")),
    ("qedit", "jobids owner", Unsupported("give the jobs or the user as the first arguments")),
    ("qedit", "edits", Unsupported("give each edit as `NAME=VALUE`")),
    ("qedit", "dry-run", Unsupported("`kuntur q` lists the jobs that the same arguments select")),
    ("wait", "allevents echo", Unsupported("use `-status`, or `tail -f` on the log")),
    ("tail", "auto-retry", Unsupported("run it once the job has started")),
    ("watch_q", "collector schedd", Unsupported("use `-pool` and `-name`")),
    ("watch_q", "abbreviate", Unsupported("use `-groupby batch` for short names")),
    ("submit", "remote spool", Unsupported("there is no spooling; use `-name`, with files that the schedd's host can read")),
    ("submit", "dump verbose", Unsupported("`-dry-run` prints the job ads")),
    ("submit", "factory", Unsupported("set `max_idle` or `max_materialize`")),
    ("submit", "maxjobs single-cluster", Unsupported("check the jobs with `-dry-run`, or set `MAX_JOBS_PER_SUBMISSION`")),
    ("submit", "allow-crlf-script", Unsupported("convert the script with `dos2unix`")),
    ("submit", "capabilities", Unsupported("`kuntur config_val -dump` shows the configuration")),
    ("submit", "interactive", Unsupported("there are no interactive jobs; `kuntur run` waits for jobs and shows their output")),
    ("config_val", "rset runset set unset writeconfig", Unsupported("edit the file, and run `kuntur reconfig`")),
    ("config_val", "default raw summary unused used", Unsupported("use `-verbose` or `-dump`")),
    ("config_val", "evaluate macro", Unsupported("pass the value to `kuntur eval`")),
    ("config_val", "root-config", Unsupported("use `-config FILE`")),
    ("config_val", "collector local-name master negotiator schedd subsystem", Unsupported("prefix the knob with the daemon, as in `SCHEDD.NAME`")),
    ("reconfig", "collector daemon kbdd master negotiator schedd startd", Unsupported("every daemon reloads, or those that `-name` selects")),
    ("reconfig", "check deadline drain reason request-id start", Unsupported("run `kuntur drain` first")),
    ("off restart", "collector exec kbdd master negotiator schedd", Unsupported("only a startd is stopped remotely; send other daemons SIGTERM")),
    ("off restart", "check deadline drain force-graceful request-id start", Unsupported("the machine always drains first; repeat the command to change the mode")),
    ("off restart", "all", Unsupported("list the machines with `kuntur status -af Machine`")),
    ("off reconfig restart vacate", "constraint", Unsupported("list the machines with `kuntur status -constraint EXPR -af Machine`")),
    ("vacate", "all", Unsupported("use `kuntur vacate_job -all`")),
    ("drain", "check start", Unsupported("change `START`, and run `kuntur reconfig`")),
    ("drain", "reconfig-on-completion", Unsupported("use `-restart-on-completion`")),
    ("drain", "request-id", Unsupported("a machine has one drain, which `-cancel` ends")),
    ("version", "arch opsys syscall", Unsupported("use `kuntur config_val ARCH OPSYS`")),
];

/// Iterates over the flags of `tool` in the table, with their classes.
pub fn list_flags(tool: &str) -> impl Iterator<Item = (&'static str, FlagClass)> {
    let rows = FLAGS.iter().filter(move |(tools, ..)| *tools == ALL_TOOLS || tools.split(' ').any(|name| name == tool));
    rows.flat_map(|(_, flags, class)| flags.split(' ').map(move |flag| (flag, *class)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_manual_lists_every_flag() {
        let format_names = |names: &str, prefix: &str| {
            names.split(' ').map(|name| format!("`{prefix}{name}`")).collect::<Vec<_>>().join(", ")
        };
        let mut expected = "| Tool | Flags | Instead |\n|---|---|---|\n".to_owned();
        for (tools, flags, class) in FLAGS {
            let tools = if *tools == ALL_TOOLS { ALL_TOOLS.into() } else { format_names(tools, "") };
            let advice = match class {
                NoEffect => "no effect",
                Unsupported(advice) => advice,
            };
            expected += &format!("| {tools} | {} | {advice} |\n", format_names(flags, "-"));
        }
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/users/from-htcondor.md");
        let manual = std::fs::read_to_string(path).unwrap();
        assert!(manual.contains(&format!("\n\n{expected}")), "{path} must have this table:\n\n{expected}");
    }

    #[test]
    fn no_listed_flag_is_implemented() {
        let mut root = crate::build_command();
        root.build();
        for command in root.get_subcommands() {
            // A tool's own flag, such as `submit_dag -debug LEVEL`, takes precedence over a row for all tools.
            let is_common = |flag: &str| list_flags(ALL_TOOLS).any(|(common_flag, _)| common_flag == flag);
            for (flag, _) in list_flags(command.get_name()).filter(|(flag, _)| !is_common(flag)) {
                let is_implemented = command.get_arguments().any(|argument| argument.get_long() == Some(flag));
                assert!(!is_implemented, "remove -{flag} of {} from the table", command.get_name());
            }
        }
    }
}

//! PRE, POST and HOLD scripts, and the macros in their arguments.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum ScriptKind {
    Pre,
    Post,
    Hold,
}

impl ScriptKind {
    pub const ALL: [ScriptKind; 3] = [ScriptKind::Pre, ScriptKind::Post, ScriptKind::Hold];

    pub fn get_keyword(self) -> &'static str {
        ["PRE", "POST", "HOLD"][self as usize]
    }
}

impl fmt::Display for ScriptKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.get_keyword())
    }
}

#[derive(Debug)]
pub(crate) struct Script {
    pub kind: ScriptKind,
    pub program: String,
    pub arguments: Vec<Argument>,
    /// The exit code after which the script runs again, and the delay in seconds.
    pub deferral: Option<(i32, u32)>,
    pub debug: Option<DebugOutput>,
}

/// The file to which a script's output is appended.
#[derive(Debug)]
pub(crate) struct DebugOutput {
    pub path: String,
    pub has_stdout: bool,
    pub has_stderr: bool,
}

#[derive(Debug)]
pub(crate) enum Argument {
    Text(String),
    Macro(Macro),
}

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub(crate) enum Macro {
    Node,
    Retry,
    MaxRetries,
    DagId,
    DagStatus,
    NodeCount,
    QueuedCount,
    DoneCount,
    FailedCount,
    FutileCount,
    // From here on, only for POST scripts.
    Return,
    PreScriptReturn,
    JobId,
    ClusterId,
    JobCount,
    JobAbortCount,
    Success,
    ExitCodes,
    ExitCodeList,
    ExitCodeCounts,
}

const MACROS: [(&str, Macro); 21] = [
    ("JOB", Macro::Node),
    ("NODE", Macro::Node),
    ("RETRY", Macro::Retry),
    ("MAX_RETRIES", Macro::MaxRetries),
    ("DAGID", Macro::DagId),
    ("DAG_STATUS", Macro::DagStatus),
    ("NODE_COUNT", Macro::NodeCount),
    ("QUEUED_COUNT", Macro::QueuedCount),
    ("DONE_COUNT", Macro::DoneCount),
    ("FAILED_COUNT", Macro::FailedCount),
    ("FUTILE_COUNT", Macro::FutileCount),
    ("RETURN", Macro::Return),
    ("PRE_SCRIPT_RETURN", Macro::PreScriptReturn),
    ("JOBID", Macro::JobId),
    ("CLUSTERID", Macro::ClusterId),
    ("JOB_COUNT", Macro::JobCount),
    ("JOB_ABORT_COUNT", Macro::JobAbortCount),
    ("SUCCESS", Macro::Success),
    ("EXIT_CODES", Macro::ExitCodes),
    ("EXIT_CODE_LIST", Macro::ExitCodeList),
    ("EXIT_CODE_COUNTS", Macro::ExitCodeCounts),
];

impl Argument {
    /// A macro must be a whole argument.
    pub fn parse(word: &str, kind: ScriptKind) -> Result<Argument, String> {
        let Some(name) = word.strip_prefix('$') else { return Ok(Argument::Text(word.to_owned())) };
        match MACROS.iter().find(|(known_name, _)| known_name.eq_ignore_ascii_case(name)) {
            Some((_, found)) if kind == ScriptKind::Post || *found < Macro::Return => Ok(Argument::Macro(*found)),
            Some(_) => Err(format!("{word} is defined only for a POST script")),
            None => {
                let suggestion = kuntur_config::format_suggestion(name, MACROS.map(|(known_name, _)| known_name));
                Err(format!("{word} is not a script macro{suggestion}"))
            }
        }
    }
}

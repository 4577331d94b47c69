//! Reads a configuration's sources, in their order.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::check::is_known_name;
use crate::config::{ConfigState, DAEMONS, IgnoredSetting, create_knob_rng, split_daemon_prefix};
use crate::htcondor::aliases::translate_aliases;
use crate::macros::{self, Definition, ExpansionBudget, Macros, Scope, StatementHandler, expand, is_name};
use crate::{Error, Origin, Warning, detect, format_suggestion, knobs, local_files, predefined};

/// `_CONDOR_` variables that describe a running job and set no knob.
const JOB_VARIABLES: [&str; 5] = ["SCRATCH_DIR", "JOB_AD", "MACHINE_AD", "SLOT", "JOB_IWD"];
/// The maximum number of undefined references to report, as each needs a search for a similar name.
const MAX_UNDEFINED: usize = 200;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Sources {
    pub text: String,
    file: Option<PathBuf>,
    overrides: bool,
    /// Lines that are read last.
    pub amendments: Vec<(String, Origin)>,
}

impl Sources {
    pub fn from_text(text: &str) -> Self {
        Self { text: text.to_owned(), ..Self::default() }
    }

    pub fn from_file(path: Option<&Path>, overrides: bool) -> Result<Self, Error> {
        let file = path.map(std::path::absolute).transpose().map_err(|error| get_root_origin().error(error))?;
        Ok(Self { file, overrides, ..Self::default() })
    }
}

fn get_root_origin() -> Origin {
    Origin::new("configuration")
}

/// Reads a configuration, and records which macros and environment variables its expansions use.
pub(crate) struct Loader {
    state: ConfigState,
    daemon: Option<&'static str>,
    rng: RefCell<fastrand::Rng>,
    /// In lower case.
    used_names: RefCell<BTreeSet<String>>,
    environment: RefCell<BTreeMap<String, String>>,
    warnings: RefCell<BTreeSet<Warning>>,
    /// The macros that were passed to templates by name.
    required_macros: Vec<(String, Origin)>,
    undefined_uses: RefCell<BTreeSet<(String, Origin)>>,
    /// Whether a reference to an undefined macro gets a warning.
    pub reports_undefined: bool,
    /// Whether a macro that differs between daemons, such as `IsStartd`, has been read.
    has_read_subsystem: Cell<bool>,
    budget: ExpansionBudget,
    /// The errors collected so far, at most `max_errors`.
    pub errors: Vec<Error>,
    max_errors: usize,
}

impl Loader {
    pub fn new(sources: Sources, seed: u64, max_errors: usize) -> Self {
        let base_directory = sources.file.as_deref().and_then(Path::parent).unwrap_or(Path::new(".")).to_owned();
        Self {
            state: ConfigState { sources, base_directory, seed, ..ConfigState::default() },
            daemon: None,
            rng: create_knob_rng(seed, "").into(),
            used_names: RefCell::default(),
            environment: RefCell::default(),
            warnings: RefCell::default(),
            required_macros: Vec::new(),
            undefined_uses: RefCell::default(),
            reports_undefined: true,
            has_read_subsystem: Cell::new(false),
            budget: ExpansionBudget::default(),
            errors: Vec::new(),
            max_errors,
        }
    }

    pub fn load(&mut self) -> Result<(), Error> {
        if self.state.sources.file.is_some() {
            let text = self.state.base_directory.display().to_string().replace('$', "$(DOLLAR)");
            self.state.macros.insert(Definition { name: "CONFIG_ROOT".into(), text, origin: get_root_origin() });
            self.mark_words_used("CONFIG_ROOT");
        }
        let initial_macros = self.state.macros.clone();
        self.read_sources(None)?;
        // One configuration serves all daemons, so sources with `if $(IsStartd)` are read again for each.
        if self.has_read_subsystem.get() {
            for daemon in DAEMONS {
                let common_macros = std::mem::replace(&mut self.state.macros, initial_macros.clone());
                self.read_sources(Some(daemon))?;
                let daemon_macros = std::mem::replace(&mut self.state.macros, common_macros);
                self.define_differences(daemon, &daemon_macros);
            }
        }
        self.check_required().or_else(|error| self.handle_error(error))
    }

    /// Defines `daemon.NAME` for each name whose text in `daemon_macros` differs from the current one.
    fn define_differences(&mut self, daemon: &str, daemon_macros: &Macros) {
        let mut differences = Vec::new();
        for definition in self.state.macros.iter().chain(daemon_macros.iter()) {
            let name = split_daemon_prefix(&definition.name).1;
            let expected = daemon_macros.find_for_daemon(Some(daemon), name);
            let current = self.state.find_definition(Some(daemon), name);
            if expected.map(|found| &found.text) != current.map(|found| &found.text) {
                let default = knobs::get_default(name).or(predefined::get_text(Some(daemon), name));
                differences.push(Definition {
                    name: format!("{daemon}.{name}"),
                    text: expected.map_or(default.unwrap_or_default(), |found| &found.text).to_owned(),
                    origin: expected.unwrap_or(definition).origin.clone(),
                });
            }
        }
        for definition in differences {
            self.state.macros.insert(definition);
        }
    }

    fn read_sources(&mut self, daemon: Option<&'static str>) -> Result<(), Error> {
        self.daemon = daemon;
        self.rng = create_knob_rng(self.state.seed, "").into();
        let sources = self.state.sources.clone();
        let overrides = if sources.overrides { read_environment_overrides() } else { Vec::new() };

        macros::read(&sources.text, &get_root_origin(), self)?;
        if let Some(file) = &sources.file {
            local_files::read_path(self, file, &get_root_origin())?;
        }
        let (local_config_overrides, other_overrides): (Vec<_>, _) =
            overrides.into_iter().partition(|variable| variable.name.to_ascii_uppercase().starts_with("LOCAL_CONFIG_"));
        for variable in local_config_overrides {
            self.define(variable)?;
        }
        local_files::read_local_files(self)?;
        for variable in other_overrides {
            self.define(variable)?;
        }
        for (lines, origin) in &sources.amendments {
            macros::read(lines, origin, self)?;
        }
        translate_aliases(self)
    }

    fn check_required(&self) -> Result<(), Error> {
        let is_missing = |name| self.state.get_raw(Some("STARTD"), name).is_none_or(str::is_empty);
        let Some((name, origin)) = self.required_macros.iter().find(|(name, _)| is_missing(name)) else {
            return Ok(());
        };
        let hint = format_suggestion(name, self.state.macros.iter().map(|definition| &definition.name));
        Err(origin.error(format!("the template takes a macro's name, and {name} is not defined{hint}")))
    }

    pub fn state(&self) -> &ConfigState {
        &self.state
    }

    /// Returns the expanded text of `name`, as `daemon` sees it.
    pub fn expand_macro(&mut self, daemon: Option<&'static str>, name: &str) -> Result<String, Error> {
        self.daemon = daemon;
        self.rng = create_knob_rng(self.state.seed, name).into();
        let origin =
            self.state.find_definition(daemon, name).map_or_else(get_root_origin, |found| found.origin.clone());
        Ok(expand(self.state.get_raw(daemon, name).unwrap_or_default(), &origin, self)?.into_owned())
    }

    /// Marks every word of `text` as a used macro. For text that is expanded only later.
    pub fn mark_words_used(&mut self, text: &str) {
        let words = text.split(|character: char| !character.is_ascii_alphanumeric() && character != '_');
        self.used_names.get_mut().extend(words.map(str::to_ascii_lowercase));
    }

    /// Returns whether any expansion or condition so far has read `name`.
    pub fn is_used(&self, name: &str) -> bool {
        self.used_names.borrow().contains(&name.to_ascii_lowercase())
    }

    pub fn finish(mut self) -> ConfigState {
        // Another host that reads this configuration must see this host's values.
        for name in self.used_names.get_mut().iter() {
            if let (None, Some(text)) = (self.state.macros.get(name), detect::detect_on_demand(name)) {
                self.state.macros.insert(detect::create_definition(&name.to_ascii_uppercase(), text.to_owned()));
            }
        }
        let warnings = self.warnings.into_inner().into_iter().collect();
        ConfigState { environment: self.environment.into_inner(), warnings, ..self.state }
    }
}

impl Scope for Loader {
    fn lookup(&self, name: &str) -> Option<&str> {
        self.used_names.borrow_mut().insert(name.to_ascii_lowercase());
        self.has_read_subsystem.update(|flag| flag || predefined::get_subsystem_text(None, name).is_some());
        self.state.get_raw(self.daemon, name)
    }

    fn get_env_var(&self, name: &str) -> Option<String> {
        let value = std::env::var(name).ok()?;
        self.environment.borrow_mut().insert(name.to_owned(), value.clone());
        Some(value)
    }

    fn draw_random(&self, bound: u64) -> u64 {
        self.rng.borrow_mut().u64(..bound)
    }

    fn get_base_directory(&self) -> &Path {
        &self.state.base_directory
    }

    fn get_budget(&self) -> &ExpansionBudget {
        &self.budget
    }

    fn record_undefined(&self, name: &str, origin: &Origin) {
        let mut undefined = self.undefined_uses.borrow_mut();
        if !self.reports_undefined
            || undefined.len() == MAX_UNDEFINED
            || !undefined.insert((name.to_owned(), origin.clone()))
        {
            return;
        }
        let names = self.state.macros.iter().map(|definition| split_daemon_prefix(&definition.name).1);
        if !DAEMONS.iter().any(|daemon| self.state.find_definition(Some(daemon), name).is_some()) {
            let hint = if is_known_name(name) { String::new() } else { format_suggestion(name, names) };
            self.warnings.borrow_mut().insert(origin.warning(format!("$({name}) is not defined{hint}")));
        }
    }
}

impl StatementHandler for Loader {
    fn handle_error(&mut self, error: Error) -> Result<(), Error> {
        if self.errors.len() == self.max_errors {
            return Err(error);
        }
        self.errors.push(error);
        Ok(())
    }

    fn require_macro(&mut self, name: String, origin: &Origin) {
        self.required_macros.push((name, origin.clone()));
    }

    fn define(&mut self, mut definition: Definition) -> Result<(), Error> {
        let full_name = definition.name.clone();
        if !is_name(&full_name) {
            return Err(definition.origin.error(format!("{full_name} belongs in a submit file")));
        }
        // `STARTD.START = $(START) && more` extends the knob too.
        let (daemon, name) = split_daemon_prefix(&full_name);
        for self_reference in [full_name.as_str(), name] {
            definition
                .resolve_self_references(self_reference, || self.state.get_raw(daemon, name).map(str::to_owned))?;
        }
        self.state.macros.insert_checked(definition, &self.budget)
    }

    fn warn(&mut self, warning: Warning) {
        self.warnings.get_mut().insert(warning);
    }

    fn record_ignored(&mut self, name: &str, reason: &str, origin: &Origin) {
        let setting = IgnoredSetting { origin: origin.clone(), name: name.to_owned(), reason: reason.to_owned() };
        self.state.ignored_settings.insert(setting);
    }

    fn handle_queue(&mut self, _arguments: &str, origin: &Origin) -> Result<(), Error> {
        Err(origin.error("queue belongs in a submit file"))
    }
}

fn read_environment_overrides() -> Vec<Definition> {
    let to_definition = |(variable, text): (std::ffi::OsString, std::ffi::OsString)| {
        let variable = variable.to_str()?;
        let name = variable.strip_prefix("_CONDOR_").or_else(|| variable.strip_prefix("_condor_"))?;
        (is_name(name) && !JOB_VARIABLES.contains(&name)).then(|| Definition {
            name: name.to_owned(),
            text: text.to_string_lossy().into_owned(),
            origin: Origin::new(&format!("the environment variable {variable}")),
        })
    };
    std::env::vars_os().filter_map(to_definition).collect()
}

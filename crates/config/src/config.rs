//! A loaded configuration, and typed access to its values.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use kuntur_classad::Expr;
use serde::{Deserialize, Serialize};

use crate::detect::DETECTED_MACROS;
use crate::load::{Loader, Sources};
use crate::macros::{Definition, ExpansionBudget, Macros, Scope, expand, split_list};
use crate::{Error, Origin, Setting, Warning, check, knobs, predefined};

/// The prefixes that are recognised in `SUBSYS.NAME`.
pub(crate) const DAEMONS: [&str; 4] = ["NEGOTIATOR", "SCHEDD", "STARTD", "SUBMIT"];
/// The maximum number of errors that `Config::load_collecting_errors` continues after.
const MAX_ERRORS: usize = 200;

/// A validated configuration. Names are case-insensitive, and an unset knob has the table's default. Cheap to clone.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Config {
    state: Arc<ConfigState>,
    daemon: Option<String>,
}

/// All inputs of macro expansion, so that a value is the same at any time and in any process.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct ConfigState {
    pub sources: Sources,
    #[serde(rename = "folder")]
    pub base_directory: PathBuf,
    pub macros: Macros,
    /// Only the variables that `$ENV` reads.
    pub environment: BTreeMap<String, String>,
    pub seed: u64,
    pub warnings: Vec<Warning>,
    #[serde(default)]
    pub ignored_settings: BTreeSet<IgnoredSetting>,
}

/// An HTCondor knob or template that a configuration has, and that has no effect in Kuntur.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct IgnoredSetting {
    pub origin: Origin,
    pub name: String,
    pub reason: String,
}

impl Default for ConfigState {
    fn default() -> Self {
        Self {
            sources: Sources::default(),
            base_directory: ".".into(),
            macros: DETECTED_MACROS.clone(),
            environment: BTreeMap::new(),
            seed: 0,
            warnings: Vec::new(),
            ignored_settings: BTreeSet::new(),
        }
    }
}

impl ConfigState {
    pub fn find_definition(&self, daemon: Option<&str>, name: &str) -> Option<&Definition> {
        self.macros.find_for_daemon(daemon, name)
    }

    pub fn get_raw<'a>(&'a self, daemon: Option<&'a str>, name: &str) -> Option<&'a str> {
        self.find_definition(daemon, name)
            .map(|definition| definition.text.as_str())
            .or_else(|| knobs::get_default(name))
            .or_else(|| predefined::get_text(daemon, name))
    }
}

/// Splits `STARTD.START` into its daemon prefix and its knob.
pub(crate) fn split_daemon_prefix(name: &str) -> (Option<&'static str>, &str) {
    let split_known_prefix =
        |(prefix, rest)| Some((Some(DAEMONS.into_iter().find(|daemon| daemon.eq_ignore_ascii_case(prefix))?), rest));
    name.split_once('.').and_then(split_known_prefix).unwrap_or((None, name))
}

impl Config {
    /// Loads the file or directory at `path`, if any, and then the environment's `_CONDOR_NAME` variables.
    pub fn load(path: Option<&Path>) -> Result<Self, Error> {
        Self::from_sources(Sources::from_file(path, true)?, fastrand::u64(..))
    }

    /// Like [`load`](Self::load), but reads the configuration text `defaults` first.
    pub fn load_with_defaults(defaults: &str, path: &Path) -> Result<Self, Error> {
        let mut sources = Sources::from_file(Some(path), true)?;
        sources.text = defaults.to_owned();
        Self::from_sources(sources, fastrand::u64(..))
    }

    /// Loads one file and its includes, without the environment's overrides.
    pub fn read(path: &Path) -> Result<Self, Error> {
        Self::from_sources(Sources::from_file(Some(path), false)?, 0)
    }

    /// Parses configuration text.
    pub fn parse(text: &str) -> Result<Self, Error> {
        Self::from_sources(Sources::from_text(text), 0)
    }

    /// Reads the same sources again, followed by `lines`. Diagnostics name `origin` as the source of `lines`.
    pub fn reload_with_amendment(&self, lines: &str, origin: &str) -> Result<Self, Error> {
        let mut sources = self.state.sources.clone();
        sources.amendments.push((lines.to_owned(), Origin::new(origin)));
        Self::from_sources(sources, self.state.seed)
    }

    fn from_sources(sources: Sources, seed: u64) -> Result<Self, Error> {
        let mut loader = Loader::new(sources, seed, 0);
        loader.load()?;
        check::check_definitions(&mut loader)?;
        Ok(Self { state: Arc::new(loader.finish()), daemon: None })
    }

    /// Like [`load`](Self::load), but continues after errors and returns them. If there are any, the configuration is
    /// suitable only for further checks. Returns `Err` if an error prevented reading the rest.
    pub fn load_collecting_errors(path: &Path) -> Result<(Self, Vec<Error>), Vec<Error>> {
        let sources = Sources::from_file(Some(path), true).map_err(|error| vec![error])?;
        let mut loader = Loader::new(sources, fastrand::u64(..), MAX_ERRORS);
        let result = loader.load().and_then(|()| check::check_definitions(&mut loader));
        let errors = std::mem::take(&mut loader.errors);
        match result {
            Ok(()) => Ok((Self { state: Arc::new(loader.finish()), daemon: None }, errors)),
            Err(fatal_error) => Err([errors, vec![fatal_error]].concat()),
        }
    }

    /// Reads the same sources again. A start-up knob keeps its value, with a warning if the sources changed it.
    pub fn reload(&self) -> Result<Self, Error> {
        let mut new = Self::from_sources(self.state.sources.clone(), self.state.seed)?;
        let names = self.get_names().into_iter().chain(new.get_names());
        let startup_knobs: BTreeSet<String> = names
            .map(|name| split_daemon_prefix(&name).1.to_ascii_uppercase())
            .filter(|name| knobs::find_knob(name).is_some_and(|knob| knob.needs_restart))
            .collect();
        for daemon in [None].into_iter().chain(DAEMONS.map(Some)) {
            new.daemon = daemon.map(str::to_owned);
            let old = Self { state: self.state.clone(), daemon: new.daemon.clone() };
            for name in &startup_knobs {
                new.restore_startup_knob(name, &old);
            }
        }
        Ok(Self { daemon: self.daemon.clone(), ..new })
    }

    fn restore_startup_knob(&mut self, name: &str, old: &Self) {
        let value = old.get_text(name);
        if value == self.get_text(name) {
            return;
        }
        let original_name =
            old.find_definition(name).map_or(name, |definition| split_daemon_prefix(&definition.name).1);
        let full_name =
            self.daemon.as_ref().map_or_else(|| original_name.to_owned(), |daemon| format!("{daemon}.{original_name}"));
        let origin =
            self.find_definition(name).map_or_else(|| old.get_origin(name), |definition| definition.origin.clone());
        let state = Arc::make_mut(&mut self.state);
        state.warnings.push(origin.warning(format!("{full_name} is read at start-up, so its change needs a restart")));
        let text = value.unwrap_or_default().replace('$', "$(DOLLAR)");
        state.macros.insert(Definition { name: full_name, text, origin: old.get_origin(name) });
    }

    /// Returns the configuration as `daemon` sees it: for `"STARTD"`, `STARTD.NAME` overrides `NAME`.
    pub fn for_daemon(&self, daemon: &str) -> Self {
        Self { state: self.state.clone(), daemon: Some(daemon.to_ascii_uppercase()) }
    }

    /// Returns the directory of the configuration file.
    pub(crate) fn get_base_directory(&self) -> &Path {
        &self.state.base_directory
    }

    /// Returns the warnings from loading.
    pub fn warnings(&self) -> &[Warning] {
        &self.state.warnings
    }

    /// Returns the HTCondor settings that have no effect, in the order of their origins.
    pub fn get_ignored_settings(&self) -> &BTreeSet<IgnoredSetting> {
        &self.state.ignored_settings
    }

    /// Returns one line that names the ignored settings, or `None` if there are none.
    pub fn summarize_ignored_settings(&self) -> Option<String> {
        let names: BTreeSet<_> = self.state.ignored_settings.iter().map(|setting| setting.name.as_str()).collect();
        let list = Vec::from_iter(names).join(", ");
        (!list.is_empty()).then(|| format!("these settings have no effect, and `kuntur config check` says why: {list}"))
    }

    /// Returns the expanded text, or `None` if it is undefined or empty.
    pub fn get_text(&self, name: &str) -> Option<String> {
        // Loading has expanded every definition but the transforms, so this cannot fail.
        self.get(name).ok().flatten()
    }

    /// Parses the value as any [`Setting`]. Returns `None` if it is undefined or empty.
    pub fn get<T: Setting>(&self, name: &str) -> Result<Option<T>, Error> {
        self.expand_and_parse(name, self.get_raw(name))
    }

    /// Returns the value of a knob that has a default. An empty definition also gives the default.
    pub fn get_required<T: Setting>(&self, name: &str) -> Result<T, Error> {
        match self.get(name)? {
            Some(value) => Ok(value),
            None => {
                self.expand_and_parse(name, knobs::get_default(name))?.ok_or_else(|| self.error(name, "needs a value"))
            }
        }
    }

    fn expand_and_parse<T: Setting>(&self, name: &str, raw: Option<&str>) -> Result<Option<T>, Error> {
        let scope = KnobScope::new(&self.state, self.daemon.as_deref(), name);
        let text = expand(raw.unwrap_or_default(), &self.get_origin(name), &scope)?;
        (!text.is_empty()).then(|| T::parse(&text)).transpose().map_err(|message| self.error(name, message))
    }

    /// Parses the value as a boolean.
    pub fn get_bool(&self, name: &str) -> Result<Option<bool>, Error> {
        self.get(name)
    }

    /// Parses the value as an integer.
    pub fn get_integer(&self, name: &str) -> Result<Option<i64>, Error> {
        self.get(name)
    }

    /// Parses the value as a finite number.
    pub fn get_number(&self, name: &str) -> Result<Option<f64>, Error> {
        self.get(name)
    }

    /// Parses the value as a ClassAd expression.
    pub fn get_expr(&self, name: &str) -> Result<Option<Expr>, Error> {
        self.get(name)
    }

    /// Splits the value at commas and whitespace.
    pub fn get_list(&self, name: &str) -> Vec<String> {
        split_list(&self.get_text(name).unwrap_or_default()).map(str::to_owned).collect()
    }

    /// Returns each name that starts with `prefix` and has a non-empty value, with the rest of the name in its original
    /// case.
    pub fn find_with_prefix(&self, prefix: &str) -> Vec<(String, String)> {
        self.find_with_affix(|name| {
            name.split_at_checked(prefix.len()).filter(|(head, _)| head.eq_ignore_ascii_case(prefix))
        })
    }

    /// Returns each name that ends with `suffix` and has a non-empty value, with the rest of the name in its original
    /// case.
    pub fn find_with_suffix(&self, suffix: &str) -> Vec<(String, String)> {
        self.find_with_affix(|name| {
            let (rest, tail) = name.split_at_checked(name.len().checked_sub(suffix.len())?)?;
            tail.eq_ignore_ascii_case(suffix).then_some((tail, rest))
        })
    }

    /// `split` returns the affix and the rest of a name that matches.
    fn find_with_affix(&self, split: impl Fn(&str) -> Option<(&str, &str)>) -> Vec<(String, String)> {
        let match_definition = |definition: &Definition| {
            let name = split_daemon_prefix(&definition.name).1;
            let rest = split(name)?.1;
            let is_effective = std::ptr::eq(self.find_definition(name)?, definition);
            (is_effective
                && !rest.is_empty()
                && !knobs::is_listed_as_unimplemented(name)
                && self.get_text(name).is_some())
            .then(|| (name.to_owned(), rest.to_owned()))
        };
        let mut matches: Vec<_> = self.state.macros.iter().filter_map(match_definition).collect();
        matches.sort_by_cached_key(|(name, _)| name.to_ascii_lowercase());
        matches
    }

    /// Returns an error about the knob `name`, located at its definition.
    pub fn error(&self, name: &str, message: impl Display) -> Error {
        self.get_origin(name).error(format!("{name}: {message}"))
    }

    /// Returns whether `name` has a definition, and not just a default.
    pub fn is_set(&self, name: &str) -> bool {
        self.find_definition(name).is_some()
    }

    /// Returns where `name` was defined, or `<default>`.
    pub fn get_origin(&self, name: &str) -> Origin {
        self.find_definition(name).map_or_else(|| Origin::new("<default>"), |definition| definition.origin.clone())
    }

    /// Returns the unexpanded text.
    pub fn get_raw(&self, name: &str) -> Option<&str> {
        self.state.get_raw(self.daemon.as_deref(), name)
    }

    /// Returns every name that is defined, detected or has a default, in alphabetical order.
    pub fn get_names(&self) -> Vec<String> {
        let defaults =
            knobs::iter().filter(|knob| !knob.is_pattern() && !knob.default.is_empty()).map(|knob| knob.name);
        let defined = self.state.macros.iter().map(|definition| definition.name.as_str());
        let names: BTreeMap<_, _> = defaults.chain(defined).map(|name| (name.to_ascii_lowercase(), name)).collect();
        names.into_values().map(str::to_owned).collect()
    }

    /// Returns the knobs that are defined, even as empty, in alphabetical order. User macros are omitted.
    pub fn get_defined_knobs(&self) -> Vec<String> {
        let is_knob = |name: &&str| {
            let is_valid =
                |knob: &knobs::Knob| self.get_text(name).is_none_or(|text| knob.value_type.validate(&text).is_ok());
            self.is_set(name) && DETECTED_MACROS.get(name).is_none() && knobs::find_knob(name).is_some_and(is_valid)
        };
        let names = self.state.macros.iter().map(|definition| split_daemon_prefix(&definition.name).1).filter(is_knob);
        let names: BTreeMap<_, _> = names.map(|name| (name.to_ascii_lowercase(), name)).collect();
        names.into_values().map(str::to_owned).collect()
    }

    /// Returns the knobs whose value differs in `other`, for any daemon.
    pub fn find_changed_knobs(&self, other: &Self) -> Vec<String> {
        let mut names = BTreeMap::new();
        for daemon in DAEMONS {
            let left = self.for_daemon(daemon);
            let right = other.for_daemon(daemon);
            let defined_knobs = left.get_defined_knobs().into_iter().chain(right.get_defined_knobs());
            let changed = defined_knobs.filter(|name| left.get_text(name) != right.get_text(name));
            names.extend(changed.map(|name| (name.to_ascii_lowercase(), name)));
        }
        names.into_values().collect()
    }

    fn find_definition(&self, name: &str) -> Option<&Definition> {
        self.state.find_definition(self.daemon.as_deref(), name)
    }
}

/// The scope in which one knob is expanded.
struct KnobScope<'a> {
    state: &'a ConfigState,
    daemon: Option<&'a str>,
    rng: RefCell<fastrand::Rng>,
    budget: ExpansionBudget,
}

impl<'a> KnobScope<'a> {
    fn new(state: &'a ConfigState, daemon: Option<&'a str>, name: &str) -> Self {
        Self { state, daemon, rng: RefCell::new(create_knob_rng(state.seed, name)), budget: ExpansionBudget::default() }
    }
}

/// Seeds a generator from `seed` and `name`, so that every expansion of a knob draws the same numbers.
pub(crate) fn create_knob_rng(seed: u64, name: &str) -> fastrand::Rng {
    let hasher = BuildHasherDefault::<DefaultHasher>::default();
    fastrand::Rng::with_seed(hasher.hash_one((seed, name.to_ascii_lowercase())))
}

impl Scope for KnobScope<'_> {
    fn lookup(&self, name: &str) -> Option<&str> {
        self.state.get_raw(self.daemon, name)
    }

    fn get_env_var(&self, name: &str) -> Option<String> {
        self.state.environment.get(name).cloned()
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
}

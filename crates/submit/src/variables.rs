//! Resolves `$(NAME)` in a submit file, and records which names are used or undefined.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::fmt::{Display, Write};
use std::path::Path;
use std::time::Instant;

use kuntur_config::macros::{Definition, ExpansionBudget, Macros, Scope};
use kuntur_config::{Origin, Warning, format_suggestion};
use kuntur_model::NODE_PLACEHOLDER;
use rustc_hash::FxHashSet;

use crate::defaults::JobDefaults;
use crate::extensions::ShadowedCommands;
use crate::{Options, SubmitFile};

/// Without this limit, a name that is computed for each job could cause a warning for each job.
const MAX_UNDEFINED: usize = 100;
/// Far more than the maximum size of a job ad, as several rules may read one value.
const MAX_BYTES_READ: usize = 16 << 20;
const COUNTERS: [&str; 5] = ["Process", "ProcId", "Step", "Row", "ItemIndex"];

/// A queue statement's variables shadow the file's macros, which shadow the built-in ones.
pub struct Variables<'a> {
    pub options: &'a Options<'a>,
    pub is_untrusted: bool,
    deadline: Option<Instant>,
    pub macros: Macros,
    pub defaults: JobDefaults,
    pub shadowed_commands: ShadowedCommands,
    pub budget: ExpansionBudget,
    /// The queue statement's variables, with the current item's fields.
    pub item_fields: Vec<Definition>,
    /// The values of [`COUNTERS`], while a job is being built.
    counters: Option<[String; 5]>,
    constants: Vec<(&'static str, String)>,
    /// Whether any value that differs from job to job has been read.
    pub has_read_per_job_value: Cell<bool>,
    /// Whether the current job is a gang, in which `$(Node)` is defined.
    pub is_gang: Cell<bool>,
    /// The total size of the values that have been read for the current job.
    bytes_read: Cell<usize>,
    used_names: RefCell<FxHashSet<String>>,
    undefined_uses: RefCell<BTreeMap<String, Origin>>,
}

impl<'a> Variables<'a> {
    pub fn new(options: &'a Options<'a>, file: &SubmitFile) -> Self {
        let today = jiff::Timestamp::from_second(options.now)
            .unwrap_or_default()
            .to_zoned_datetime(jiff::tz::TimeZone::system());
        let mut constants = vec![
            ("Cluster", options.first_cluster_id.to_string()),
            ("ClusterId", options.first_cluster_id.to_string()),
            ("JobId", "$(Cluster).$(Process)".to_owned()),
            ("IsLinux", "1".to_owned()),
            ("IsWindows", "0".to_owned()),
            ("USERNAME", options.owner.clone()),
            ("SUBMIT_FILE", file.name.clone()),
            ("SUBMIT_TIME", options.now.to_string()),
            ("YEAR", today.strftime("%Y").to_string()),
            ("MONTH", today.strftime("%m").to_string()),
            ("DAY", today.strftime("%d").to_string()),
        ];
        constants.extend_from_slice(&file.built_in_macros);
        let get_detected = |name| (name, options.config.get_text(name).unwrap_or_default());
        constants.extend(["ARCH", "OPSYS", "HOSTNAME", "FULL_HOSTNAME"].map(get_detected));
        Self {
            options,
            is_untrusted: file.is_untrusted,
            deadline: file.deadline,
            macros: Macros::default(),
            defaults: JobDefaults::from_config(options.config),
            shadowed_commands: ShadowedCommands::default(),
            budget: ExpansionBudget::default(),
            item_fields: Vec::new(),
            counters: None,
            constants,
            has_read_per_job_value: Cell::new(false),
            is_gang: Cell::new(false),
            bytes_read: Cell::new(0),
            used_names: RefCell::default(),
            undefined_uses: RefCell::default(),
        }
    }

    pub fn enter_job(&mut self, process: usize, step: usize, row: usize) -> Result<(), String> {
        if self.deadline.is_some_and(|deadline| Instant::now() >= deadline) {
            return Err(
                "building these jobs exceeded the schedd's time limit; send fewer at a time, or use `kuntur submit`"
                    .into(),
            );
        }
        self.bytes_read.set(0);
        let values = [process, process, step, row, row];
        for (text, value) in self.counters.get_or_insert_default().iter_mut().zip(values) {
            overwrite_string(text, value);
        }
        Ok(())
    }

    /// Enforces `MAX_BYTES_READ`. A parsed value uses many times the memory of its text, and a few macros can produce
    /// much text.
    pub fn record_value_size(&self, text: &str) -> Result<(), String> {
        self.bytes_read.set(self.bytes_read.get() + text.len());
        if self.bytes_read.get() > MAX_BYTES_READ {
            return Err(format!("with this, one job's values take more than {} MiB", MAX_BYTES_READ >> 20));
        }
        Ok(())
    }

    pub fn enter_cluster(&mut self, id: u32) {
        for (_, text) in self.constants.iter_mut().filter(|(name, _)| name.starts_with("Cluster")) {
            overwrite_string(text, id);
        }
    }

    pub fn leave_queue(&mut self) {
        self.counters = None;
        self.item_fields.clear();
    }

    /// Returns the definition of a queue variable or of one of the file's macros, and records its use.
    pub fn get_definition(&self, name: &str) -> Option<&Definition> {
        if let Some(field) = self.item_fields.iter().find(|field| field.name.eq_ignore_ascii_case(name)) {
            self.has_read_per_job_value.set(true);
            return Some(field);
        }
        let definition = self.macros.get(name)?;
        if !self.is_used(definition) {
            self.used_names.borrow_mut().insert(definition.name.clone());
        }
        Some(definition)
    }

    pub fn is_used(&self, definition: &Definition) -> bool {
        self.used_names.borrow().contains(&definition.name)
    }

    pub fn get_undefined_warnings(&self) -> Vec<Warning> {
        let warning = |(name, origin): (&String, &Origin)| {
            let built_in = self.constants.iter().map(|(name, _)| *name).chain(COUNTERS).chain(["Item"]);
            let names = built_in.chain(self.macros.iter().map(|definition| definition.name.as_str()));
            origin.warning(format!("$({name}) is not defined here, so it is empty{}", format_suggestion(name, names)))
        };
        self.undefined_uses.borrow().iter().map(warning).collect()
    }

    fn get_built_in(&self, name: &str) -> Option<&str> {
        if let Some(index) = COUNTERS.iter().position(|counter| counter.eq_ignore_ascii_case(name)) {
            self.has_read_per_job_value.set(true);
            return Some(&self.counters.as_ref()?[index]);
        }
        self.get_constant(name)
            .or_else(|| (self.is_gang.get() && name.eq_ignore_ascii_case("Node")).then_some(NODE_PLACEHOLDER))
    }

    /// Returns a built-in macro that is the same for every job.
    pub fn get_constant(&self, name: &str) -> Option<&str> {
        self.constants.iter().find(|(constant, _)| constant.eq_ignore_ascii_case(name)).map(|(_, text)| text.as_str())
    }
}

/// Replaces the contents of `text`, reusing its allocation.
pub fn overwrite_string(text: &mut String, value: impl Display) {
    text.clear();
    write!(text, "{value}").expect("writing to a String cannot fail");
}

impl Scope for Variables<'_> {
    fn lookup(&self, name: &str) -> Option<&str> {
        self.get_definition(name).map(|definition| definition.text.as_str()).or_else(|| self.get_built_in(name))
    }

    fn get_env_var(&self, name: &str) -> Option<String> {
        self.options.environment.get(name).cloned()
    }

    fn draw_random(&self, bound: u64) -> u64 {
        self.has_read_per_job_value.set(true);
        fastrand::u64(..bound)
    }

    fn get_base_directory(&self) -> &Path {
        &self.options.submit_directory
    }

    fn get_accessible_directory(&self) -> Result<&Path, String> {
        if self.is_untrusted {
            return Err("the schedd reads no file and runs no command for a submitter; put the lines in the text, \
                or use `kuntur submit`"
                .into());
        }
        Ok(self.get_base_directory())
    }

    fn get_budget(&self) -> &ExpansionBudget {
        &self.budget
    }

    fn record_undefined(&self, name: &str, origin: &Origin) {
        let mut undefined = self.undefined_uses.borrow_mut();
        if undefined.len() < MAX_UNDEFINED && !undefined.contains_key(name) {
            undefined.insert(name.to_owned(), origin.clone());
        }
    }
}

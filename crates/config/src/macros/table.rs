//! The table of macro definitions, with case-insensitive lookup.

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::ExpansionBudget;
use super::syntax::substitute;
use crate::{Error, Origin};

const MAX_MACROS: usize = 20_000;
const MAX_NAME_BYTES: usize = 1000;

/// `NAME = text`, unexpanded.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Definition {
    /// In its original case.
    pub name: String,
    pub text: String,
    pub origin: Origin,
}

impl Definition {
    /// Replaces references to `name` with its previous text, so that `A = $(A) more` extends `A`.
    pub fn resolve_self_references(
        &mut self,
        name: &str,
        get_previous: impl Fn() -> Option<String>,
    ) -> Result<(), Error> {
        let get_value =
            |referenced: &str| referenced.eq_ignore_ascii_case(name).then(|| get_previous().unwrap_or_default());
        let text = substitute(&self.text, get_value).map_err(|message| self.origin.error(message))?;
        self.text = text.trim().to_owned();
        Ok(())
    }
}

/// The last definition of each name.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Macros(FxHashMap<String, Definition>);

impl Macros {
    /// Adds a definition, replacing any of the same name.
    pub fn insert(&mut self, definition: Definition) {
        self.0.insert(definition.name.to_ascii_lowercase(), definition);
    }

    /// Like [`insert`](Self::insert), but enforces the limits on a definition from a file.
    pub fn insert_checked(&mut self, definition: Definition, budget: &ExpansionBudget) -> Result<(), Error> {
        let Definition { name, text, origin } = &definition;
        if name.len() > MAX_NAME_BYTES {
            return Err(origin.error(format!("the macro name exceeds the limit of {MAX_NAME_BYTES} bytes")));
        } else if self.0.len() >= MAX_MACROS && self.get(name).is_none() {
            return Err(origin.error(format!("there are more than {MAX_MACROS} macros")));
        }
        budget.charge_text(text).map_err(|message| origin.error(message))?;
        self.insert(definition);
        Ok(())
    }

    /// Returns the definition of `name`.
    pub fn get(&self, name: &str) -> Option<&Definition> {
        if name.bytes().any(|byte| byte.is_ascii_uppercase()) {
            self.0.get(&name.to_ascii_lowercase())
        } else {
            self.0.get(name)
        }
    }

    /// Returns the definition of `daemon.name`, or else that of `name`.
    pub fn find_for_daemon(&self, daemon: Option<&str>, name: &str) -> Option<&Definition> {
        daemon.and_then(|daemon| self.get(&format!("{daemon}.{name}"))).or_else(|| self.get(name))
    }

    /// Iterates over all definitions, sorted by name.
    pub fn iter(&self) -> impl Iterator<Item = &Definition> {
        let mut entries: Vec<_> = self.0.iter().collect();
        entries.sort_unstable_by_key(|(key, _)| *key);
        entries.into_iter().map(|(_, definition)| definition)
    }
}

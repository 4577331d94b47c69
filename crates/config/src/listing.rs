//! Formats configuration values, as `config_val` prints them.

use crate::{Config, format_suggestion, knobs};

impl Config {
    /// Formats the value of `name`. With `is_verbose`, it is followed by its origin and its unexpanded text. The error
    /// is a message for the user.
    pub fn format_value(&self, name: &str, is_verbose: bool) -> Result<String, String> {
        match self.get_raw(name) {
            None => Err(format!("Not defined: {name}{}", format_suggestion(name, self.get_names()))),
            Some(_) if is_verbose => Ok(self.format_definition(name, true)),
            Some(_) => Ok(self.get_display_text(name)),
        }
    }

    /// Formats `NAME = value` for each name that contains one of `substrings`, or for all names if there is none.
    pub fn format_matching_definitions(&self, substrings: &[String], is_verbose: bool) -> Vec<String> {
        let is_selected = |name: &String| {
            let name = name.to_lowercase();
            substrings.is_empty() || substrings.iter().any(|substring| name.contains(&substring.to_lowercase()))
        };
        self.get_names().into_iter().filter(is_selected).map(|name| self.format_definition(&name, is_verbose)).collect()
    }

    fn format_definition(&self, name: &str, is_verbose: bool) -> String {
        let definition = format!("{name} = {}", self.get_display_text(name));
        if !is_verbose {
            return definition;
        }
        let raw = self.get_raw(name).unwrap_or_default();
        format!("{definition}\n # at: {}\n # raw: {name} = {raw}", self.get_origin(name))
    }

    fn get_display_text(&self, name: &str) -> String {
        let text = if knobs::is_transform(name) { self.get_raw(name).map(str::to_owned) } else { self.get_text(name) };
        text.unwrap_or_default()
    }
}

//! Finds probable typos in policy expressions. Ads may have any attribute, so only names one edit from a common
//! attribute are reported.

use kuntur_classad::{BinaryOp, Expr, Mentions, Name, Node};

use crate::{Config, Error};

/// Attributes that policies commonly reference. `RequestCpus` is omitted, as a custom resource may well differ from it
/// by one letter.
const COMMON_ATTRIBUTES: &str = "AccountingGroup AcctGroup AcctGroupUser Activity ClockDay ClockMin CondorLoadAvg ConsoleIdle \
    CurrentRank CurrentTime DiskUsage EnteredCurrentActivity EnteredCurrentState EnteredCurrentStatus HoldReasonCode \
    HoldReasonSubCode ImageSize JobStart JobStatus JobUniverse KeyboardIdle LoadAvg MemoryUsage NumJobStarts RemoteGroup \
    RemoteGroupQuota RemoteGroupResourcesInUse RemoteUser RemoteUserFloor RemoteUserPrio RemoteUserResourcesInUse \
    RequestDisk RequestMemory ResidentSetSize SubmitterGroup SubmitterGroupQuota SubmitterGroupResourcesInUse \
    SubmitterUserFloor SubmitterUserPrio SubmitterUserResourcesInUse TotalCondorLoadAvg TotalJobRunTime \
    TotalJobSuspendTime TotalLoadAvg";
/// The attributes that hold a user's or a group's name.
const IDENTITY_ATTRIBUTES: [&str; 5] = ["Owner", "User", "AcctGroup", "AcctGroupUser", "AccountingGroup"];

impl Config {
    /// Returns an error for each policy expression that misspells a common attribute, or has an unquoted word instead
    /// of a value.
    pub fn find_attribute_typos(&self) -> Vec<Error> {
        self.check_policies(|_, policy| {
            let references = Mentions::of(policy);
            let mut messages = Vec::from_iter(find_boolean_word(policy));
            messages.extend(references.all().filter(|name| !self.is_site_macro(name)).filter_map(find_misspelling));
            self.find_unquoted_strings(policy, &mut messages);
            messages
        })
    }

    /// Returns whether the configuration defines a macro called `name`, which slots may publish.
    fn is_site_macro(&self, name: &Name) -> bool {
        self.for_daemon("STARTD").is_set(name.as_str())
    }

    /// Adds a message for each comparison such as `Owner == ana`.
    fn find_unquoted_strings(&self, expr: &Expr, messages: &mut Vec<String>) {
        let Some(node) = expr.node() else { return };
        if let Node::Binary(BinaryOp::Equal | BinaryOp::NotEqual | BinaryOp::Is | BinaryOp::Isnt, left, right) = node
            && let Some(Node::Attribute(subject) | Node::Scoped(_, subject)) = left.node()
            && let Some(Node::Attribute(word)) = right.node()
            && IDENTITY_ATTRIBUTES.iter().any(|name| subject == *name)
            && !word.as_str().contains(char::is_uppercase)
            && !self.is_site_macro(word)
            && !COMMON_ATTRIBUTES.split_whitespace().chain(IDENTITY_ATTRIBUTES).any(|name| word == name)
        {
            messages.push(format!("{word} is an attribute reference; for a string, write \"{word}\""));
        }
        for child in node.children() {
            self.find_unquoted_strings(child, messages);
        }
    }
}

fn find_misspelling(name: &Name) -> Option<String> {
    let lowercase_name = name.as_str().to_ascii_lowercase();
    // A name that only adds a suffix, such as `LoadAvg5`, is likely to be a custom attribute.
    let is_one_edit_away = |known: &&str| {
        let known = known.to_ascii_lowercase();
        known.len().abs_diff(lowercase_name.len()) <= 1
            && !lowercase_name.starts_with(&known)
            && strsim::osa_distance(&lowercase_name, &known) == 1
    };
    let suggestion = COMMON_ATTRIBUTES.split_whitespace().find(is_one_edit_away)?;
    Some(format!("{name} is not an attribute that Kuntur sets; did you mean {suggestion}?"))
}

fn find_boolean_word(policy: &Expr) -> Option<String> {
    let Node::Attribute(word) = policy.node()? else { return None };
    let words = [("yes", true), ("on", true), ("no", false), ("off", false)];
    let (_, value) = words.into_iter().find(|(spelling, _)| word == *spelling)?;
    Some(format!("{word} is a reference to an undefined attribute; write {value}"))
}

//! Affinity, anti-affinity and topology spread rules among one submitter's jobs.

use std::fmt;
use std::sync::Arc;

use kuntur_classad::{Ad, Name, Value};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{JobAdError, attr};

/// The maximum number of labels, and of rules, on one job.
pub(crate) const MAX_ITEM_COUNT: usize = 16;
pub(crate) const MAX_IDENTIFIER_BYTES: usize = 128;

/// A job's labels and affinity rules. Labels are scoped to one submitter.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Affinities {
    /// Lower-case, sorted and unique.
    pub labels: Vec<String>,
    pub rules: Vec<AffinityRule>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct AffinityRule {
    #[serde(rename = "wish")]
    pub kind: AffinityKind,
    pub label: String,
    /// A machine attribute. Machines with the same value of it form one topology domain.
    #[schemars(with = "String")]
    #[serde(rename = "across")]
    pub topology_key: Name,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum AffinityKind {
    /// The domain must have a job with the label.
    #[serde(rename = "Near")]
    Affinity,
    /// The domain must have no job with the label, and admits none while this job runs there.
    #[serde(rename = "Apart")]
    AntiAffinity,
    /// The maximum skew: how many more labelled jobs the domain may have than the domain with the fewest.
    Spread(u32),
}

impl Affinities {
    /// Parses `JobLabels = "web, blue"`, `Affinity = "db:Rack"`, `AntiAffinity = "web"` and `Spread = "web:Zone:2"`
    /// from a job ad or a claimed slot's ad. Returns `None` if `ad` has no label and no rule.
    pub fn from_ad(ad: &Ad) -> Result<Option<Arc<Affinities>>, JobAdError> {
        if ![&attr::JOB_LABELS, &attr::AFFINITY, &attr::ANTI_AFFINITY, &attr::SPREAD]
            .iter()
            .any(|name| ad.contains(&***name))
        {
            return Ok(None);
        }
        let mut affinities = Affinities::default();
        affinities
            .add_labels(&get_string_attribute(ad, &attr::JOB_LABELS)?)
            .map_err(|error| error.in_attribute(&attr::JOB_LABELS))?;
        for (name, kind) in [
            (&*attr::AFFINITY, AffinityKind::Affinity),
            (&*attr::ANTI_AFFINITY, AffinityKind::AntiAffinity),
            (&*attr::SPREAD, AffinityKind::Spread(1)),
        ] {
            affinities.add_rules(kind, &get_string_attribute(ad, name)?).map_err(|error| error.in_attribute(name))?;
        }
        Ok((affinities != Affinities::default()).then(|| affinities.into()))
    }

    pub fn add_labels(&mut self, list: &str) -> Result<(), JobAdError> {
        for label in split_list(list) {
            self.labels.push(parse_label(label)?);
        }
        self.labels.sort_unstable();
        self.labels.dedup();
        self.check_size()
    }

    /// Parses the comma-separated rules in `list`. Each is `LABEL[:ATTRIBUTE]`, and a spread rule may end with `:SKEW`.
    pub fn add_rules(&mut self, kind: AffinityKind, list: &str) -> Result<(), JobAdError> {
        for rule in list.split(',').map(str::trim).filter(|rule| !rule.is_empty()) {
            let mut parts = rule.splitn(3, ':').map(str::trim);
            let label = parse_label(parts.next().unwrap_or_default())?;
            let topology_key = parts.next().unwrap_or("Machine");
            if !is_identifier(topology_key, "_")
                || topology_key.starts_with(|character: char| character.is_ascii_digit())
            {
                let example = if matches!(kind, AffinityKind::Spread(_)) { "Machine:2" } else { "Rack" };
                return Err(JobAdError::InvalidTopologyKey {
                    rule: rule.into(),
                    example: format!("{label}:{example}"),
                });
            }
            let kind = match (kind, parts.next().map(str::parse)) {
                (kind, None) => kind,
                (AffinityKind::Spread(_), Some(Ok(skew @ 1..))) => AffinityKind::Spread(skew),
                (AffinityKind::Spread(_), _) => return Err(JobAdError::InvalidSkew(rule.into())),
                _ => return Err(JobAdError::InvalidAffinityRule(rule.into())),
            };
            self.rules.push(AffinityRule { kind, label, topology_key: topology_key.into() });
        }
        self.check_size()
    }

    fn check_size(&self) -> Result<(), JobAdError> {
        let is_within_limit = self.labels.len().max(self.rules.len()) <= MAX_ITEM_COUNT;
        is_within_limit.ok_or(JobAdError::TooManyAffinityItems)
    }

    pub fn has_label(&self, label: &str) -> bool {
        self.labels.iter().any(|own_label| own_label == label)
    }
}

fn get_string_attribute(ad: &Ad, name: &Name) -> Result<String, JobAdError> {
    match attr::evaluate_without_target(ad, name).unwrap_or(Value::Error) {
        Value::Undefined => Ok(String::new()),
        value => value.as_str().map(str::to_owned).ok_or_else(|| JobAdError::NotString(name.clone())),
    }
}

fn split_list(list: &str) -> impl Iterator<Item = &str> {
    list.split(|character: char| character == ',' || character.is_whitespace()).filter(|item| !item.is_empty())
}

fn is_identifier(text: &str, allowed_punctuation: &str) -> bool {
    let has_valid_characters =
        text.chars().all(|character| character.is_ascii_alphanumeric() || allowed_punctuation.contains(character));
    has_valid_characters && (1..=MAX_IDENTIFIER_BYTES).contains(&text.len())
}

fn parse_label(text: &str) -> Result<String, JobAdError> {
    is_identifier(text, "-_.").then(|| text.to_ascii_lowercase()).ok_or_else(|| JobAdError::InvalidLabel(text.into()))
}

impl fmt::Display for AffinityRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let AffinityRule { kind, label, topology_key } = self;
        match kind {
            AffinityKind::Affinity => write!(f, "it must share a {topology_key} with a job labelled {label}"),
            AffinityKind::AntiAffinity => write!(f, "it may not share a {topology_key} with a job labelled {label}"),
            AffinityKind::Spread(skew) => {
                write!(f, "no {topology_key} may have over {skew} more job(s) labelled {label} than another")
            }
        }
    }
}

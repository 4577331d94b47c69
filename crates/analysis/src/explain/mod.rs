//! Explains the state of a job or a slot. Every module except `live` is a pure function of the ads and the time.
//!
//! An idle job's reason is the `WaitingReason` that the negotiator reported. This analysis only adds detail to it.

mod ad_table;
mod blockers;
pub mod format;
mod hints;
mod job;
mod live;
mod matching;
mod orderings;
mod origins;
pub mod render;
mod retirement;
mod slot;
mod slot_matcher;
mod undefined_rank;

use kuntur_classad::Ad;
use kuntur_config::Config;
use kuntur_model::{attr, get_submitter};
use serde::Serialize;

pub use self::job::{JobExplainer, JobExplanation};
pub use self::live::{explain_jobs, explain_own_slots, explain_slots};
pub use self::matching::{Clause, ClauseSource, MatchAnalysis, Rejection};
pub use self::orderings::Ordering;
pub use self::slot::{SlotExplainer, SlotExplanation};

/// The attribute that the negotiator adds to a slot that `NEGOTIATOR_SLOT_CONSTRAINT` excludes.
const EXCLUDED: &str = "ExcludedByNegotiator";

/// The pool data that explanations are computed from. Findings that need missing data are omitted.
#[derive(Default)]
pub struct AnalysisInput {
    /// The negotiator's configuration, of which `UID_DOMAIN` and `ARCH` are read.
    pub config: Config,
    pub slots: Vec<Ad>,
    /// Only the idle jobs are used.
    pub jobs: Vec<Ad>,
    /// The ads from `AccountsQuery`.
    pub users: Vec<Ad>,
    /// True if there are more idle jobs than were fetched.
    pub is_job_list_truncated: bool,
    /// A sentence that says which idle jobs are missing and why. `None` if every schedd was queried.
    pub omission: Option<String>,
    /// The ads from `GroupsQuery` and `ConcurrencyLimitsQuery`.
    pub groups: Vec<Ad>,
    pub limits: Vec<Ad>,
    /// The ads from `VictimsQuery`.
    pub victims: Vec<Ad>,
    /// Complete ads of some slots, used for spelling suggestions when the other slot ads are projections.
    pub samples: Vec<Ad>,
}

impl AnalysisInput {
    fn get_submitter(&self, job: &Ad) -> String {
        get_submitter(job, &self.config.get_text("UID_DOMAIN").unwrap_or_default()).unwrap_or_default()
    }

    fn find_account(&self, submitter: &str) -> Option<&Ad> {
        find_by_name(&self.users, submitter)
    }
}

/// One result of the analysis, as a sentence and as structured data.
#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    pub kind: &'static str,
    pub text: String,
    #[serde(flatten)]
    pub data: serde_json::Value,
}

impl Finding {
    fn new(kind: &'static str, text: String, data: serde_json::Value) -> Finding {
        Finding { kind, text, data }
    }

    fn over_budget() -> Finding {
        let text = "The match counts are omitted, because evaluating the Requirements exceeds the step limit.";
        Finding::new("costly", text.into(), serde_json::json!({}))
    }
}

fn get_name(ad: &Ad) -> String {
    ad.string(&*attr::NAME).unwrap_or_default()
}

fn find_by_name<'a>(ads: &'a [Ad], name: &str) -> Option<&'a Ad> {
    ads.iter().find(|ad| ad.value(&*attr::NAME).as_str() == Some(name))
}

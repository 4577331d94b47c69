//! `NEGOTIATOR_SLOT_CONSTRAINT` and `NEGOTIATOR_SUBMITTER_CONSTRAINT`, which exclude slots and jobs from every cycle.

use kuntur_classad::{Ad, Context, Expr, Mentions};
use kuntur_config::{Config, Error};
use kuntur_model::{attr, get_submitter};

const SUBMITTER_KNOB: &str = "NEGOTIATOR_SUBMITTER_CONSTRAINT";
const SUBMITTER_ATTRIBUTES: [&str; 4] = ["MyType", "Name", "ScheddName", "Machine"];

#[derive(Clone, Debug, PartialEq)]
pub struct Constraints {
    slot: Option<Expr>,
    submitter: Option<Expr>,
}

impl Constraints {
    pub(crate) fn new(config: &Config) -> Result<Constraints, Error> {
        let submitter = config.get_expr(SUBMITTER_KNOB)?;
        let mentions = submitter.as_ref().map_or_default(Mentions::of);
        if let Some(name) = mentions.all().find(|name| !SUBMITTER_ATTRIBUTES.iter().any(|known| *name == known)) {
            let message = format!("it can read only {}, not {name}", SUBMITTER_ATTRIBUTES.join(", "));
            return Err(config.error(SUBMITTER_KNOB, message));
        }
        Ok(Constraints { slot: config.get_expr("NEGOTIATOR_SLOT_CONSTRAINT")?, submitter })
    }

    /// A dynamic slot is never excluded by itself, because it takes jobs only through its parent.
    pub fn excludes_slot(&self, slot: &Ad) -> bool {
        self.slot.as_ref().is_some_and(|constraint| {
            !slot.holds(&*attr::DYNAMIC_SLOT) && !Context::new(slot).evaluate(constraint).holds()
        })
    }

    pub fn excludes_submitter(&self, submitter: &str, schedd: &str) -> bool {
        self.submitter.as_ref().is_some_and(|constraint| {
            let machine = schedd.rsplit('@').next().unwrap_or_default();
            let ad: Ad = SUBMITTER_ATTRIBUTES.into_iter().zip(["Submitter", submitter, schedd, machine]).collect();
            !Context::new(&ad).evaluate(constraint).holds()
        })
    }

    pub fn remove_excluded_jobs(&self, jobs: &mut Vec<Ad>, uid_domain: &str, get_schedd: fn(&Ad) -> Option<String>) {
        if self.submitter.is_some() {
            jobs.retain(|job| !self.excludes_job(job, &get_schedd(job).unwrap_or_default(), uid_domain));
        }
    }

    pub fn excludes_job(&self, job: &Ad, schedd: &str, uid_domain: &str) -> bool {
        self.submitter.is_some()
            && get_submitter(job, uid_domain).is_some_and(|submitter| self.excludes_submitter(&submitter, schedd))
    }
}

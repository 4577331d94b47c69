//! Job attributes that are computed for queries and policy instead of being stored.

use std::sync::{Arc, LazyLock};

use kuntur_classad::{Ad, Context, Value};
use kuntur_model::attr;

/// Sizes are not rounded, so each `_RAW` attribute equals its size.
const FORMULAS: &str = "
    DiskUsage_RAW = DiskUsage
    ExecutableSize_RAW = ExecutableSize
    ImageSize_RAW = ImageSize
    NumJobMatches = JobRunCount
    LastMatchTime = JobCurrentStartDate
    CurrentHosts = isUndefined(RemoteHost) ? 0 : (GangSize ?: 1)";

static RUN_FORMULAS: LazyLock<Ad> = LazyLock::new(|| FORMULAS.parse().expect("the formulas are valid"));
static POLICY_FORMULAS: LazyLock<Ad> =
    LazyLock::new(|| format!("{FORMULAS}\nServerTime = time()").parse().expect("the formulas are valid"));

/// Returns a layer over `job` with the formulas of the derived attributes.
pub fn with_formulas(job: Arc<Ad>) -> Ad {
    POLICY_FORMULAS.clone().with_base(job)
}

/// Sets the derived attributes of a job that has been matched. An imported job keeps the values that it has.
pub fn set_run_values(job: &mut Ad) {
    if !job.holds(&*attr::JOB_RUN_COUNT) {
        return;
    }
    for (name, formula) in RUN_FORMULAS.own() {
        if !job.holds(name) {
            let value = Context::new(job).evaluate(formula);
            job.extend((value != Value::Undefined).then_some((name, value)));
        }
    }
}

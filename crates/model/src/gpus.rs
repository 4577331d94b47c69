//! GPU selection, shared by the negotiator and the startd. A machine's GPUs can differ, so each is a separate resource
//! with an amount of 0 or 1.

use std::sync::LazyLock;

use kuntur_classad::{Ad, Context, Expr, Name, Value};

use crate::attr;

static MEETS_REQUIREMENT: LazyLock<Expr> =
    LazyLock::new(|| "evalInEachContext(MY.RequireGPUs, TARGET.MachineGPUs)".parse().expect("a valid expression"));

static IS_WHOLE_CARD: LazyLock<Expr> = LazyLock::new(|| {
    r#"evalInEachContext(substr(Id, 0, 4) != "MIG-", TARGET.MachineGPUs)"#.parse().expect("a valid expression")
});

/// Returns the resource name under which a claim holds `gpu`.
pub fn get_resource_name(gpu: &Ad) -> Option<Name> {
    Some(format!("GPU {}", gpu.string("Id")?).into())
}

/// Selects the first `count` GPUs that are `available` and meet the job's `RequireGPUs`, and yields 1 or 0 for each
/// GPU. `context` has the job as MY and the slot as TARGET.
///
/// A job that requests several GPUs gets only whole cards, because CUDA cannot use a MIG instance together with a card,
/// nor, with most drivers, with another instance.
pub fn select_gpus(
    job: &Ad,
    context: Context,
    mut count: i64,
    available: impl Iterator<Item = i64>,
) -> impl Iterator<Item = i64> {
    // `RequireGPUs` is the literal `undefined` in a job that overrides the condition in its cluster ad.
    let has_condition = job.get(&*attr::REQUIRE_GPUS).is_some_and(|condition| *condition != Expr::default());
    let filters = [
        (count > 0 && has_condition).then(|| context.evaluate(&MEETS_REQUIREMENT)),
        (count > 1).then(|| context.evaluate(&IS_WHOLE_CARD)),
    ];
    available.enumerate().map(move |(index, available)| {
        let passes = |results: &Value| results.as_list().and_then(|values| values.get(index)).is_some_and(Value::holds);
        let taken = i64::from(count > 0 && available > 0 && filters.iter().flatten().all(passes));
        count -= taken;
        taken
    })
}

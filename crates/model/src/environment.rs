//! A job environment whose inherited part is stored once for its cluster.
//!
//! `InheritedEnvironment` has the variables that `getenv` imports, and `Environment` is an expression that merges the
//! job's own variables into them. Code that evaluates `Environment` gets the whole value. Code that prints, rewrites or
//! exports the attribute's expression first calls [`inline_environment`].

use std::borrow::Cow;

use kuntur_classad::{Ad, Expr, Mentions, Value};

use crate::attr;

/// Returns the `Environment` expression that adds `own_variables`, in V2 syntax, to `InheritedEnvironment`. Returns
/// `None` if it exceeds the size limit of an expression.
pub fn build_environment_expr(own_variables: &str) -> Option<Expr> {
    let inherited = &*attr::INHERITED_ENVIRONMENT;
    if own_variables.is_empty() {
        return Expr::parse(inherited.as_str()).ok();
    }
    Expr::parse(&format!("mergeEnvironment({inherited}, {})", Value::from(own_variables))).ok()
}

/// Returns `job` without `InheritedEnvironment`, and with the value of an `Environment` that references it.
pub fn inline_environment(job: &Ad) -> Cow<'_, Ad> {
    let inherited = &*attr::INHERITED_ENVIRONMENT;
    if !job.contains(inherited) {
        return Cow::Borrowed(job);
    }
    let mut inlined = job.clone();
    inlined.remove(inherited);
    if job.get(&*attr::ENVIRONMENT).is_some_and(|expr| Mentions::of(expr).own().any(|name| name == inherited)) {
        inlined.set(&*attr::ENVIRONMENT, job.value(&*attr::ENVIRONMENT));
    }
    Cow::Owned(inlined)
}

//! `status -sort`, and `GROUP BY` in a print format.

use std::cmp::Ordering;

use anyhow::Result;
use kuntur_classad::{Ad, Context, Expr, Value};

use super::View;

#[derive(Clone)]
pub struct SortKey {
    pub expr: Expr,
    pub is_descending: bool,
}

/// Collects all ads, and passes the first `limit` of them to `view` in the order of `keys`. The sort is stable.
pub struct SortedView {
    view: Box<dyn View>,
    keys: Vec<SortKey>,
    limit: usize,
    rows: Vec<(Vec<Value>, Ad)>,
}

impl SortedView {
    pub fn new(view: Box<dyn View>, keys: Vec<SortKey>, limit: usize) -> SortedView {
        SortedView { view, keys, limit, rows: Vec::new() }
    }
}

impl View for SortedView {
    fn add(&mut self, ad: &Ad) -> Result<()> {
        self.rows.push((self.keys.iter().map(|key| Context::new(ad).evaluate(&key.expr)).collect(), ad.clone()));
        Ok(())
    }

    fn finish(self: Box<Self>) -> Result<()> {
        let SortedView { mut view, keys, limit, mut rows } = *self;
        rows.sort_by(|(left, _), (right, _)| {
            let mut orderings = keys.iter().zip(left.iter().zip(right)).map(|(key, (left, right))| {
                if key.is_descending { compare_values(right, left) } else { compare_values(left, right) }
            });
            orderings.find(|ordering| ordering.is_ne()).unwrap_or(Ordering::Equal)
        });
        for (_, ad) in rows.iter().take(limit) {
            view.add(ad)?;
        }
        view.finish()
    }
}

/// Numbers come first, then strings, and then all other values.
fn compare_values(left: &Value, right: &Value) -> Ordering {
    fn get_text_key(value: &Value) -> (bool, bool, Option<&str>) {
        (value.as_number().is_none(), value.as_str().is_none(), value.as_str())
    }
    match (left.as_number(), right.as_number()) {
        (Some(left), Some(right)) => left.total_cmp(&right),
        _ => get_text_key(left).cmp(&get_text_key(right)),
    }
}

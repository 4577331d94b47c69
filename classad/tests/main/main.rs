//! Integration tests of the public API.

mod ads;
mod batches;
mod conformance;
mod evaluation;
mod formats;
mod limits;
mod syntax;
mod text;
mod user_maps;

use kuntur_classad::{Ad, Context, Expr, Value};

fn parse_expr(text: &str) -> Expr {
    text.parse().unwrap_or_else(|error| panic!("{error}"))
}

fn parse_ad(text: &str) -> Ad {
    text.parse().unwrap_or_else(|error| panic!("{error}"))
}

fn evaluate(text: &str) -> Value {
    Context::new(&Ad::new()).evaluate(&parse_expr(text))
}

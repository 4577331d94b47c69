//! The JSON Schemas of requests and responses, and schema-only substitutes for the ClassAd types.

use std::collections::BTreeMap;

use schemars::{JsonSchema, Schema, SchemaGenerator};

/// The schema generators of a request and its response.
#[derive(Clone, Copy)]
pub struct Schemas {
    pub request: fn(&mut SchemaGenerator) -> Schema,
    pub response: fn(&mut SchemaGenerator) -> Schema,
}

impl Schemas {
    pub const fn new<Request: JsonSchema, Response: JsonSchema>() -> Schemas {
        Schemas { request: Request::json_schema, response: SchemaGenerator::subschema_for::<Response> }
    }
}

/// A ClassAd expression, such as `JobStatus == 2`. A string literal keeps its ClassAd quotes inside the JSON string.
#[derive(JsonSchema)]
#[expect(dead_code, reason = "only its schema is used")]
pub(super) struct ExprText(String);

/// A ClassAd, with each attribute as the text of an expression.
#[derive(JsonSchema)]
#[expect(dead_code, reason = "only its schema is used")]
pub(super) struct AdText(BTreeMap<String, ExprText>);

/// A ClassAd, as `kuntur q --json` prints it. A literal is a JSON value, and any other expression is the string
/// `/Expr(...)/`.
#[derive(JsonSchema)]
#[expect(dead_code, reason = "only its schema is used")]
pub(super) struct AdValues(BTreeMap<String, serde_json::Value>);

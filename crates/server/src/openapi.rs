//! Generates a daemon's OpenAPI description from its routes, on each request.

use kuntur_protocol::api::Schemas;
use kuntur_protocol::{ApiError, Daemon};
use schemars::SchemaGenerator;
use schemars::generate::SchemaSettings;
use serde_json::{Map, Value, json};

use crate::AccessRule;

const API_DESCRIPTION: &str = "Every route needs the role in its `x-role`, and the admin role includes the user role. \
    A machine may call those with `x-own-machine` too, and then sees and changes only itself. \
    Routes with `x-internal` are for Kuntur's own programs, and may change in any version. \
    A list of ads is streamed: if the query fails midway, an error message replaces the closing bracket.";
const TOKEN_DESCRIPTION: &str = "`kuntur pass` prints a user's token. On a schedd's Unix socket none is needed.";

pub(super) struct Route {
    pub path: String,
    pub access: AccessRule,
    pub kind: RouteKind,
}

/// A route's method and content types.
#[derive(Clone, Copy)]
pub(super) enum RouteKind {
    /// A POST with a JSON request and a JSON response.
    Json(Schemas),
    /// A GET whose response has this media type.
    Document { media_type: &'static str, description: &'static str },
    /// A POST whose content is not documented.
    Internal,
    /// A GET that opens a WebSocket.
    Link,
}

pub(super) fn build_document(daemon: Daemon, routes: &[Route]) -> Value {
    let settings =
        SchemaSettings::draft2020_12().with(|settings| settings.definitions_path = "/components/schemas".into());
    let mut generator = settings.into_generator();
    let paths: Map<_, _> =
        routes.iter().map(|route| (route.path.clone(), route.build_path_item(&mut generator))).collect();
    let error_responses = list_error_statuses()
        .map(|(status, description)| (status, build_response("text/plain", json!({"type": "string"}), description)));
    json!({
        "openapi": "3.1.0",
        "info": {"title": format!("Kuntur's {daemon}"), "version": env!("CARGO_PKG_VERSION"), "description": API_DESCRIPTION},
        "security": [{"token": []}],
        "paths": paths,
        "components": {
            "schemas": generator.take_definitions(true),
            "responses": error_responses.collect::<Map<_, _>>(),
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer", "description": TOKEN_DESCRIPTION}},
        },
    })
}

impl Route {
    fn build_path_item(&self, generator: &mut SchemaGenerator) -> Value {
        let internal = |description: &str| json!({"description": description, "x-internal": true});
        let (method, mut operation, (status, response)) = match self.kind {
            RouteKind::Json(Schemas { request, response }) => {
                let mut request = request(generator);
                let description = request.remove("description").unwrap_or_else(|| self.path.as_str().into());
                let body = json!({"required": true, "content": {"application/json": {"schema": request}}});
                let response = build_response("application/json", response(generator).into(), "Success.");
                ("post", json!({"description": description, "requestBody": body}), ("200", response))
            }
            RouteKind::Document { media_type, description } => {
                ("get", json!({"description": description}), ("200", build_response(media_type, json!({}), "Success.")))
            }
            RouteKind::Internal => {
                ("post", internal("Internal: between Kuntur's programs."), ("200", json!({"description": "Success."})))
            }
            RouteKind::Link => (
                "get",
                internal("Internal: a WebSocket between daemons."),
                ("101", json!({"description": "Switching to the WebSocket protocol."})),
            ),
        };
        let reference = |status: &str| json!({"$ref": format!("#/components/responses/{status}")});
        operation["responses"] =
            list_error_statuses().map(|(status, _)| (status.clone(), reference(&status))).collect();
        operation["responses"][status] = response;
        operation["operationId"] = self.path.replace(|c: char| !c.is_alphanumeric(), "_")[1..].into();
        let AccessRule { role, allows_own_machine } = self.access;
        operation["x-role"] = role.to_string().into();
        operation["summary"] = format!("For the {role} role").into();
        if allows_own_machine {
            operation["x-own-machine"] = true.into();
        }
        json!({method: operation})
    }
}

fn build_response(media_type: &str, schema: Value, description: &str) -> Value {
    json!({"description": description, "content": {media_type: {"schema": schema}}})
}

fn list_error_statuses() -> impl Iterator<Item = (String, &'static str)> {
    ApiError::VARIANTS
        .into_iter()
        .map(|(constructor, description)| (constructor(String::new()).status().as_str().to_owned(), description))
}

//! The route builder. Every route is declared with the role that may call it.

use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::extract::{Request, State};
use axum::http::HeaderMap;
use axum::http::header::CONTENT_TYPE;
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, get, post};
use axum::{Extension, Json, Router};
use kuntur_protocol::api::{Call, DEFAULT_MAX_BODY_BYTES, Endpoint, Query};
use kuntur_protocol::credentials::Role;
use kuntur_protocol::transfer::{REQUEST_HEADER, StreamingEndpoint};
use kuntur_protocol::{ApiError, Daemon};
use prometheus_client::encoding::prometheus_text;
use tokio::sync::{Semaphore, SemaphorePermit};

use crate::error_response::to_error_response;
use crate::link::{NotificationHandler, WireMessage};
use crate::metrics::Metrics;
use crate::openapi::{Route, RouteKind};
use crate::{AdStream, Authenticator, Caller, link, openapi};

/// The timeout for receiving a request body.
const BODY_TIMEOUT: Duration = Duration::from_secs(120);
const OPENAPI_PATH: &str = "/openapi.json";

/// The earliest expiry of the certificates in the server's chain, in Unix time.
#[derive(Clone, Copy)]
pub(super) struct CertificateExpiry(pub i64);

/// The callers that a route authorises.
#[derive(Clone, Copy)]
pub struct AccessRule {
    pub(super) role: Role,
    pub(super) allows_own_machine: bool,
}

impl From<Role> for AccessRule {
    fn from(role: Role) -> AccessRule {
        AccessRule { role, allows_own_machine: false }
    }
}

impl AccessRule {
    /// Admits `role`, and also any machine. The handler must restrict a machine to itself.
    pub fn role_or_own_machine(role: Role) -> AccessRule {
        AccessRule { role, allows_own_machine: true }
    }
}

/// A daemon's routes. Each handler receives a clone of `state` and the caller.
pub struct Routes<S> {
    router: Router,
    daemon: Daemon,
    declared: Vec<Route>,
    state: S,
    /// Serialises requests above `DEFAULT_MAX_BODY_BYTES`, which bounds their total memory use.
    large_request_permits: Arc<Semaphore>,
}

impl<S: Clone + Send + Sync + 'static> Routes<S> {
    pub fn new(daemon: Daemon, state: S) -> Routes<S> {
        Routes {
            router: Router::new(),
            daemon,
            declared: Vec::new(),
            state,
            large_request_permits: Semaphore::new(1).into(),
        }
    }

    pub fn call<C: Call, F>(self, access: impl Into<AccessRule>, handle: fn(S, Caller, C) -> F) -> Routes<S>
    where
        F: Future<Output = Result<C::Response, ApiError>> + Send + 'static,
    {
        self.endpoint(access.into(), handle, |response, _| Json(response).into_response())
    }

    pub fn query<Q: Query, F>(self, access: impl Into<AccessRule>, handle: fn(S, Caller, Q) -> F) -> Routes<S>
    where
        F: Future<Output = Result<AdStream, ApiError>> + Send + 'static,
    {
        self.endpoint(access.into(), handle, AdStream::build_response)
    }

    pub fn streaming<E: StreamingEndpoint, F>(self, role: Role, handle: fn(S, Caller, E, Body) -> F) -> Routes<S>
    where
        F: Future<Output = Result<Body, ApiError>> + Send + 'static,
    {
        let state = self.state.clone();
        let handler = move |Extension(caller): Extension<Caller>, headers: HeaderMap, body: Body| async move {
            let request = serde_json::from_slice(headers.get(REQUEST_HEADER).map_or(&[], |value| value.as_bytes()));
            let result = async { handle(state, caller, request.map_err(to_bad_request)?, body).await };
            result.await.map_err(to_error_response)
        };
        self.route(E::PATH, role, RouteKind::Internal, post(handler))
    }

    /// Accepts links from daemons with `role`. Each peer is identified by the name in its token.
    pub fn link<In: WireMessage, Out: WireMessage>(
        self,
        path: &str,
        role: Role,
        deliver: impl NotificationHandler<In, Out>,
    ) -> Routes<S> {
        let upgrade = move |caller: Extension<Caller>, authenticator: Extension<Authenticator>, request: Request| {
            std::future::ready(
                link::accept_link(request, caller.0, authenticator.0, deliver).map_err(to_error_response),
            )
        };
        self.route(path, role, RouteKind::Link, get(upgrade))
    }

    /// Adds `GET /metrics` and `GET /health`.
    pub fn monitoring<M, H>(self, role: Role, metrics: fn(S) -> M, health: fn(S) -> H) -> Routes<S>
    where
        M: Future<Output = Result<Metrics, ApiError>> + Send + 'static,
        H: Future<Output = Result<(), ApiError>> + Send + 'static,
    {
        let metrics_state = self.state.clone();
        let health_state = self.state.clone();
        let metrics = get(move |Extension(expiry)| async move {
            metrics(metrics_state).await.map(|page| render_metrics(page, expiry)).map_err(to_error_response)
        });
        let health = get(move || async move { health(health_state).await.map(|()| "ok\n").map_err(to_error_response) });
        let text_document = |description| RouteKind::Document { media_type: "text/plain", description };
        self.route("/metrics", role, text_document("The daemon's metrics, in Prometheus's text format."), metrics)
            .route("/health", role, text_document("`ok`, once the daemon's event loop has responded."), health)
    }

    /// Adds `GET /openapi.json`, and returns the router.
    pub(super) fn into_router(self, certificate_expiry: Option<CertificateExpiry>) -> Router {
        let Routes { router, daemon, mut declared, .. } = self;
        let kind = RouteKind::Document { media_type: "application/json", description: "This description." };
        declared.push(Route { path: OPENAPI_PATH.into(), access: Role::User.into(), kind });
        let declared = Arc::new(declared);
        let describe = get(move || async move { Json(openapi::build_document(daemon, &declared)) });
        router.route(OPENAPI_PATH, require_access(Role::User.into(), describe)).layer(Extension(certificate_expiry))
    }

    fn endpoint<E: Endpoint, T: Send + 'static, F>(
        self,
        access: AccessRule,
        handle: fn(S, Caller, E) -> F,
        respond: fn(T, &HeaderMap) -> Response,
    ) -> Routes<S>
    where
        F: Future<Output = Result<T, ApiError>> + Send + 'static,
    {
        let state = self.state.clone();
        let large_request_permits = self.large_request_permits.clone();
        let handler = move |Extension(caller): Extension<Caller>,
                            Extension(authenticator): Extension<Authenticator>,
                            http_request: Request| {
            let (head, body) = http_request.into_parts();
            let is_audited = E::IS_AUDITED || caller.role == Role::Machine;
            let work = async move {
                authenticator.check_machine_limits(&caller)?;
                let (request, _permit) = read_request::<E>(body, &large_request_permits).await?;
                let audit_log = authenticator.audit_log.filter(|_| is_audited && caller.role != Role::User);
                let entry = audit_log.map(|audit_log| (audit_log, serde_json::to_value(&request).unwrap_or_default()));
                let outcome = handle(state, caller.clone(), request).await;
                if let Some((audit_log, request)) = entry {
                    audit_log.record(&caller, E::PATH, request, outcome.as_ref().err());
                }
                outcome.map(|response| respond(response, &head.headers))
            };
            // An audited request runs in its own task, so that a client cannot skip the audit record by disconnecting.
            async move {
                let result = if is_audited {
                    tokio::spawn(work).await.unwrap_or_else(|_| Err(ApiError::stopping()))
                } else {
                    work.await
                };
                result.map_err(to_error_response)
            }
        };
        self.route(E::PATH, access, E::SCHEMAS.map_or(RouteKind::Internal, RouteKind::Json), post(handler))
    }

    fn route(mut self, path: &str, access: impl Into<AccessRule>, kind: RouteKind, method: MethodRouter) -> Routes<S> {
        let access = access.into();
        self.declared.push(Route { path: path.to_owned(), access, kind });
        Routes { router: self.router.route(path, require_access(access, method)), ..self }
    }
}

fn render_metrics(mut metrics: Metrics, certificate_expiry: Option<CertificateExpiry>) -> impl IntoResponse {
    if let Some(CertificateExpiry(unix_time)) = certificate_expiry {
        let help = "The earliest expiry of the certificates in the TLS chain.";
        metrics.gauge("certificate_expiry_timestamp_seconds", help).add(&[], unix_time as f64);
    }
    ([(CONTENT_TYPE, prometheus_text::CONTENT_TYPE)], metrics.into_text())
}

fn require_access(access: AccessRule, method: MethodRouter) -> MethodRouter {
    method.layer(middleware::from_fn_with_state(access, authorise))
}

async fn read_request<E: Endpoint>(
    body: Body,
    large_request_permits: &Semaphore,
) -> Result<(E, Option<SemaphorePermit<'_>>), ApiError> {
    let too_large = || {
        ApiError::PayloadTooLarge(format!(
            "request body for {} exceeds the limit of {} MiB",
            E::PATH,
            E::MAX_BODY_BYTES >> 20
        ))
    };
    let size = body.size_hint();
    if size.lower() > E::MAX_BODY_BYTES as u64 {
        return Err(too_large());
    }
    let is_large = size.upper().unwrap_or(E::MAX_BODY_BYTES as u64) > DEFAULT_MAX_BODY_BYTES as u64;
    let permit = if is_large { large_request_permits.acquire().await.ok() } else { None };
    let bytes = tokio::time::timeout(BODY_TIMEOUT, axum::body::to_bytes(body, E::MAX_BODY_BYTES)).await;
    let bytes = bytes.map_err(|_| ApiError::BadRequest("timed out reading the request body".into()))?;
    let bytes = bytes.map_err(|_| too_large())?;
    // Parsing a large submission on this thread would block other requests.
    let parsed = tokio::task::spawn_blocking(move || serde_json::from_slice(&bytes)).await;
    Ok((parsed.map_err(|_| ApiError::stopping())?.map_err(to_bad_request)?, permit))
}

fn to_bad_request(error: serde_json::Error) -> ApiError {
    ApiError::BadRequest(format!("the request is malformed: {error}"))
}

async fn authorise(
    State(access): State<AccessRule>,
    caller: Extension<Caller>,
    request: Request,
    next: Next,
) -> Response {
    let AccessRule { role, allows_own_machine } = access;
    if caller.has_role(role) || (allows_own_machine && caller.role == Role::Machine) {
        return next.run(request).await;
    }
    let hint = match role {
        Role::Admin => "run it as root on the manager, or have an administrator run `kuntur invite admin NAME`".into(),
        Role::Guest => "`kuntur invite` on the manager gives an invitation".into(),
        Role::User => "`kuntur invite user NAME` on the manager gives a token for it".into(),
        role => format!("`kuntur invite {role}` on the manager gives a token for it"),
    };
    to_error_response(ApiError::Forbidden(format!("this needs the {role} role, which {} lacks; {hint}", **caller)))
}

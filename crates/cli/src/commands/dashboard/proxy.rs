//! A reverse proxy between a browser and the negotiator, so that the browser needs no token and no certificate.
//!
//! A secret path prefix authenticates each request. A cookie would also be sent to every other port of this host.
//!
//! Each run has a random host name, and so a new origin. Another user who once held the port may have left a service
//! worker or a cached page in the browser, but only for origins that existed then.

use std::io;
use std::sync::Arc;

use anyhow::{Context, Result};
use axum::Router;
use axum::body::{Body, to_bytes};
use axum::extract::{Request, State};
use axum::http::header::{self, HeaderName, HeaderValue};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, Method, StatusCode};
use axum::response::{IntoResponse, Redirect, Response};
use futures_util::future::try_join_all;
use kuntur_client::Client;
use kuntur_model::AccountEdit;
use kuntur_protocol::api::{DashboardPage, DashboardRequest, EditAccount};
use subtle::ConstantTimeEq;
use tokio::net::TcpListener;

use crate::commands::userprio;

const MAX_FORM_BYTES: usize = 64 << 10;
const CONTENT_SECURITY_POLICY: &str =
    "default-src 'none'; style-src 'self'; img-src data:; form-action 'self'; base-uri 'none'; frame-ancestors 'none'";
const SECURITY_HEADERS: [(HeaderName, &str); 4] = [
    (header::CONTENT_SECURITY_POLICY, CONTENT_SECURITY_POLICY),
    (header::REFERRER_POLICY, "same-origin"),
    (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    (header::CACHE_CONTROL, "no-store"),
];

pub struct Proxy {
    client: Client,
    host: String,
    secret: String,
}

impl Proxy {
    pub fn new(client: Client) -> Result<Proxy> {
        let mut secret = [0; 16];
        getrandom::fill(&mut secret)?;
        let host = format!("kuntur-{:016x}.localhost", getrandom::u64()?);
        Ok(Proxy { client, host, secret: hex::encode(secret) })
    }

    pub fn format_url(&self, port: u16) -> String {
        format!("http://{}:{port}/{}/", self.host, self.secret)
    }

    pub async fn serve(self, listeners: Vec<TcpListener>) -> io::Result<()> {
        let handler = async |State(proxy): State<Arc<Proxy>>, request: Request| {
            let headers =
                HeaderMap::from_iter(SECURITY_HEADERS.map(|(name, value)| (name, HeaderValue::from_static(value))));
            (headers, proxy.handle_request(request).await)
        };
        let router = Router::new().fallback(handler).with_state(Arc::new(self));
        let servers = listeners.into_iter().map(|listener| axum::serve(listener, router.clone()).into_future());
        try_join_all(servers).await.map(drop)
    }

    async fn handle_request(&self, request: Request) -> Response {
        let path = match self.authorize(&request) {
            Ok(path) => path.to_owned(),
            Err(reason) => return (StatusCode::FORBIDDEN, reason).into_response(),
        };
        let form_error = match *request.method() {
            Method::GET | Method::HEAD => None,
            Method::POST => match self.set_factor(request.into_body()).await {
                Ok(()) => return Redirect::to(&format!("/{}/{path}", self.secret)).into_response(),
                Err(error) => Some(format!("{error:#}")),
            },
            _ => return StatusCode::METHOD_NOT_ALLOWED.into_response(),
        };
        match self.client.call(&DashboardRequest { path, form_error }).await {
            Ok(DashboardPage { status, media_type, body }) => {
                let status = StatusCode::from_u16(status).unwrap_or(StatusCode::BAD_GATEWAY);
                (status, [(header::CONTENT_TYPE, media_type)], body).into_response()
            }
            Err(error) => (StatusCode::BAD_GATEWAY, format!("{error:#}\n")).into_response(),
        }
    }

    /// Checks the host, origin and secret of `request`, and returns the path after the secret. Any port is accepted,
    /// because `ssh -L` may change it.
    fn authorize<'a>(&self, request: &'a Request) -> Result<&'a str, &'static str> {
        let [host, origin] = [header::HOST, header::ORIGIN].map(|name| request.headers().get(name)?.to_str().ok());
        let is_loopback = |host: Authority| [&self.host, "127.0.0.1", "localhost", "[::1]"].contains(&host.host());
        if !host.and_then(|host| host.parse().ok()).is_some_and(is_loopback) {
            return Err("the dashboard accepts only the host name that it printed, 127.0.0.1 and localhost\n");
        }
        if request.method() == Method::POST && origin.and_then(|origin| origin.strip_prefix("http://")) != host {
            return Err("the dashboard accepts a form only from its own pages\n");
        }
        let parts = request.uri().path_and_query().and_then(|path| path.as_str().strip_prefix('/')?.split_once('/'));
        let parts = parts.filter(|(secret, _)| secret.as_bytes().ct_eq(self.secret.as_bytes()).into());
        parts.map(|(_, path)| path).ok_or("open the whole address that `kuntur dashboard` printed\n")
    }

    async fn set_factor(&self, form: Body) -> Result<()> {
        let form = to_bytes(form, MAX_FORM_BYTES).await.context("cannot read the form")?;
        let get_field = |name: &str| {
            let found = form_urlencoded::parse(&form).find(|(field, _)| field == name);
            found.map(|(_, value)| value.into_owned()).with_context(|| format!("the form has no {name}"))
        };
        let edit = AccountEdit::Factor(userprio::parse_number(&get_field("factor")?)?);
        Ok(self.client.call(&EditAccount { submitter: get_field("submitter")?, edit }).await?)
    }
}

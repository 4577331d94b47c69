//! The HTTP transport to etcd's JSON gateway: TLS, authentication, and failover between members.

use std::fs;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use kuntur_config::Config;
use kuntur_server::tls;
use kuntur_server::tls::CertificateChain;
use reqwest::Url;
use reqwest::header::AUTHORIZATION;
use rustls::{ClientConfig, RootCertStore};
use serde_json::{Value, json};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(2);
const AUTHENTICATION_IS_OFF: &str = "etcdserver: authentication is not enabled";
/// Substrings of etcd's error messages, each with a hint to append.
const HINTS: [(&str, &str); 2] = [
    ("user name is empty", "; etcd has authentication enabled, so set ETCD_USER and ETCD_PASSWORD_FILE"),
    (
        "CommonName of client",
        "; with authentication enabled, etcd's HTTP gateway needs an ETCD_CERTIFICATE_FILE whose subject has no CN, \
         and ETCD_USER and ETCD_PASSWORD_FILE",
    ),
];

#[derive(Clone)]
pub struct Gateway {
    http: reqwest::Client,
    endpoints: Vec<Url>,
    /// The index of the current endpoint, modulo the endpoint count. It advances when a request fails.
    endpoint_index: Arc<AtomicUsize>,
    /// The body of an `auth/authenticate` request.
    login: Option<Value>,
    /// Empty if etcd has authentication disabled.
    token: Arc<Mutex<Option<String>>>,
}

impl Gateway {
    /// `None` unless `ETCD_ENDPOINTS` is set.
    pub fn from_config(config: &Config) -> Result<Option<Gateway>> {
        let endpoints = read_endpoints(config)?;
        if endpoints.is_empty() {
            return Ok(None);
        }
        let mut roots = RootCertStore::empty();
        if endpoints.iter().any(|url| url.scheme() == "https") {
            roots.add_parsable_certificates(tls::read_certificates(Path::new(
                &config.get_required::<String>("ETCD_CA_FILE")?,
            ))?);
        }
        let tls = ClientConfig::builder_with_provider(kuntur_client::tls::create_crypto_provider())
            .with_safe_default_protocol_versions()?;
        let tls = match CertificateChain::from_config(config, "ETCD")? {
            Some(certificate) => {
                tls.with_root_certificates(roots).with_client_auth_cert(certificate.chain, certificate.key)?
            }
            None => tls.with_root_certificates(roots).with_no_client_auth(),
        };
        let http =
            reqwest::Client::builder().no_proxy().timeout(REQUEST_TIMEOUT).tls_backend_preconfigured(tls).build()?;
        let login = read_login(config)?;
        Ok(Some(Gateway { http, endpoints, endpoint_index: Arc::default(), login, token: Arc::default() }))
    }

    /// The request must be idempotent, because one that fails is sent to the next member.
    pub async fn call(&self, path: &str, request: Value) -> Result<Value> {
        // One more attempt replaces a token that has expired.
        let mut attempts_left = self.endpoints.len() + usize::from(self.login.is_some());
        loop {
            let index = self.endpoint_index.load(Ordering::Relaxed);
            let endpoint = &self.endpoints[index % self.endpoints.len()];
            let reply = async { self.post(endpoint, path, &request, &self.get_token(endpoint).await?).await }.await;
            attempts_left -= 1;
            if reply.is_err() {
                self.endpoint_index.store(index + 1, Ordering::Relaxed);
                *self.token.lock().expect("nothing panics while it is held") = None;
            }
            if reply.is_ok() || attempts_left == 0 {
                return reply.with_context(|| format!("etcd at {endpoint} failed"));
            }
        }
    }

    async fn get_token(&self, endpoint: &Url) -> Result<String> {
        let Some(login) = &self.login else { return Ok(String::new()) };
        if let Some(token) = self.token.lock().expect("nothing panics while it is held").clone() {
            return Ok(token);
        }
        let token = match self.post(endpoint, "auth/authenticate", login, "").await {
            Ok(reply) => reply["token"].as_str().context("the reply to auth/authenticate has no token")?.to_owned(),
            Err(error) if error.to_string().contains(AUTHENTICATION_IS_OFF) => String::new(),
            Err(error) => return Err(error.context("cannot log in with ETCD_USER and ETCD_PASSWORD_FILE")),
        };
        *self.token.lock().expect("nothing panics while it is held") = Some(token.clone());
        Ok(token)
    }

    async fn post(&self, endpoint: &Url, path: &str, request: &Value, token: &str) -> Result<Value> {
        let mut request = self.http.post(endpoint.join(&format!("/v3/{path}"))?).json(request);
        if !token.is_empty() {
            request = request.header(AUTHORIZATION, token);
        }
        let response = request.send().await?;
        let status = response.status();
        let body = response.text().await?;
        // A streaming call reports an error with status 200, and the gateway's own errors are plain text.
        let message = match serde_json::from_str::<Value>(&body) {
            Ok(reply) if status.is_success() && reply.get("error").is_none() => return Ok(reply),
            Ok(reply) => reply["message"].as_str().or(reply["error"]["message"].as_str()).unwrap_or(&body).to_owned(),
            Err(_) => body,
        };
        let hint = HINTS.iter().find(|(part, _)| message.contains(part)).map_or("", |(_, hint)| hint);
        bail!("HTTP status {}: {:.500}{hint}", status.as_u16(), message.trim())
    }
}

fn read_endpoints(config: &Config) -> Result<Vec<Url>, kuntur_config::Error> {
    let is_private = |url: &Url| url.scheme() == "https" || (url.scheme() == "http" && is_loopback(url));
    let parse_endpoint = |text: &String| {
        Url::parse(text).ok().filter(is_private).ok_or_else(|| {
            config.error("ETCD_ENDPOINTS", format!("{text} is neither an https URL nor an http one on loopback"))
        })
    };
    config.get_list("ETCD_ENDPOINTS").iter().map(parse_endpoint).collect()
}

/// The password is in a file because every user can read the configuration.
fn read_login(config: &Config) -> Result<Option<Value>> {
    let Some(name) = config.get_text("ETCD_USER") else { return Ok(None) };
    let path: String = config.get_required("ETCD_PASSWORD_FILE")?;
    let password = fs::read_to_string(&path)
        .map_err(|error| config.error("ETCD_PASSWORD_FILE", format!("cannot read {path}: {error}")))?;
    Ok(Some(json!({ "name": name, "password": password.trim_end_matches(['\r', '\n']) })))
}

fn is_loopback(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost" || host.parse().is_ok_and(|address: std::net::IpAddr| address.is_loopback())
}

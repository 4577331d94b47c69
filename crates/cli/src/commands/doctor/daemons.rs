//! Checks that the negotiator and each schedd respond, and accept this user's credential.

use std::time::Duration;

use kuntur_client::{Client, ClientError, PoolDir, with_timeout};
use kuntur_protocol::api::{GetConfig, JobsQuery};
use kuntur_protocol::{ApiError, Daemon};
use kuntur_server::tls;
use kuntur_server::x509::CertificateInfo;

use super::{CheckFailure, CheckResult};

/// Exceeds the time that a client waits for a standby manager to take over.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(20);

/// Also stores the connected schedds in `schedds`.
pub async fn check_negotiator(dir: &PoolDir, client: &Client, schedds: &mut Vec<(String, Client)>) -> CheckResult {
    *schedds = with_timeout(RESPONSE_TIMEOUT, client.connect_all_schedds())
        .await
        .map_err(|error| diagnose_call_error(dir, None, error))?;
    let kind = if dir.is_shared() { "shared" } else { "personal" };
    Ok(format!("the {kind} pool of {} responds, and accepts your credential", dir.path().display()))
}

/// The manager's TLS_CERTIFICATE_FILE is a path on the manager, so no other host can check it.
pub async fn check_certificate_expiry(dir: &PoolDir, client: &Client) -> Option<CheckFailure> {
    if !dir.has_key() {
        return None;
    }
    let config = with_timeout(RESPONSE_TIMEOUT, client.call(&GetConfig)).await.ok()?.for_daemon("NEGOTIATOR");
    let chain = tls::read_certificates(config.get_text("TLS_CERTIFICATE_FILE")?.as_ref()).ok()?;
    let warning = CertificateInfo::find_first_to_expire(&chain).ok()?.get_expiry_warning()?;
    Some(CheckFailure::new(warning, "renew it, and restart the manager"))
}

pub async fn check_schedds(dir: &PoolDir, schedds: &[(String, Client)]) -> CheckResult {
    if schedds.is_empty() {
        let fix = if dir.is_shared() {
            "run `kuntur schedd` on the submit host; to add one, run the `kuntur join` command from `kuntur invite schedd NAME`"
        } else {
            "run `kuntur schedd`"
        };
        return Err(CheckFailure::new("no schedd is connected to the negotiator, so there is no queue", fix));
    }
    for (name, schedd) in schedds {
        let response =
            with_timeout(RESPONSE_TIMEOUT, schedd.collect_ads(&JobsQuery { limit: Some(1), ..JobsQuery::default() }))
                .await;
        response.map_err(|error| diagnose_call_error(dir, Some(name), error))?;
    }
    Ok(format!("{} connected and responding", schedds.len()))
}

/// Explains the `error` of a request to `schedd`, or to the negotiator if that is `None`.
pub fn diagnose_call_error(dir: &PoolDir, schedd: Option<&str>, error: ClientError) -> CheckFailure {
    let daemon = if schedd.is_some() { Daemon::Schedd } else { Daemon::Negotiator };
    let message = schedd.map_or_else(|| error.to_string(), |name| format!("{name}: {error}"));
    let directory = dir.path().display();
    let invite_command = format!("kuntur invite user {}", Client::new(dir.clone()).get_user_name());
    let rejoin_fix = format!("have an administrator run `{invite_command}`, and run its output here");
    match (error, dir.is_shared()) {
        (ClientError::NotRunning { .. }, _) if daemon == Daemon::Negotiator => CheckFailure::new(
            format!("no pool is running in {directory}"),
            "run `kuntur pool`, or set KUNTUR_DIR to the directory of a running pool",
        ),
        (ClientError::NoCredential { .. }, _) => {
            CheckFailure::new("you have no credential, and this host has no schedd", rejoin_fix)
        }
        (ClientError::Api(ApiError::Unauthorized(_) | ApiError::Forbidden(_)), is_shared) => CheckFailure::new(
            format!("the {daemon} rejects your credential: {message}"),
            if is_shared {
                &rejoin_fix
            } else {
                "the pool's key has changed; stop the pool, and run `kuntur pool` again"
            },
        ),
        (_, is_shared) => CheckFailure::new(
            format!("the {daemon} cannot be reached: {message}"),
            match (is_shared, daemon) {
                (false, _) => "read the pool's log; stop it, and run `kuntur pool` again",
                (true, Daemon::Negotiator) => {
                    "run `kuntur manager` on the manager's host, or open its port to this one"
                }
                (true, Daemon::Schedd) => "run `kuntur schedd` on its host, or open its port to this one",
            },
        ),
    }
}

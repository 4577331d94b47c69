//! Downloads an input URL with `curl`, which uses the machine's certificates and proxy settings.
//!
//! Each `curl` process makes one request. Its own redirects and retries would accept the body of a 3xx response, allow
//! a downgrade from https in mid-chain, and obey any `Retry-After`.

use std::fs::File;
use std::io::{self, Seek};
use std::path::Path;
use std::process::{Output, Stdio};
use std::time::{Duration, SystemTime};

use jiff::fmt::rfc2822::DateTimeParser;
use kuntur_model::transfer::TransferError;
use kuntur_model::{redact_url, redact_urls};
use reqwest::Url;
use tokio::io::AsyncWriteExt;
use tokio::process::Command;

use crate::machine::URL_SCHEMES;
use crate::proxy;
use crate::runtime::identity::JobIdentity;
use crate::runtime::transfer_client::TransferFailure;
use crate::starter::scratch;

const MAX_REDIRECT_COUNT: u32 = 50;
const MAX_RETRY_COUNT: u32 = 3;
const INITIAL_BACKOFF: Duration = Duration::from_secs(1);
/// The slot is idle while a retry waits, so the delays for one URL may add up to no more than this.
const MAX_TOTAL_DELAY: Duration = Duration::from_secs(60);

/// The exit code of `curl` for an HTTP error status.
const HTTP_ERROR: i32 = 22;
/// Exit codes for a failed lookup, connection or handshake, a timeout, and a truncated or empty response.
const TRANSIENT_EXIT_CODES: [i32; 10] = [6, 7, 16, 18, 28, 35, 52, 55, 56, 92];
const TRANSIENT_HTTP_STATUSES: [u16; 6] = [408, 429, 500, 502, 503, 504];
/// Exit codes for an unknown proxy, a write error, a lack of memory and unreadable CA certificates.
const MACHINE_EXIT_CODES: [i32; 4] = [5, 23, 27, 77];
/// Appends four lines to the error message. Before version 7.84, `curl` prints `%header{...}` literally.
const WRITE_OUT: &str = "%{stderr}\n%{response_code}\n%{redirect_url}\n%header{retry-after}\n%header{last-modified}";

struct Response {
    exit_code: i32,
    error_message: String,
    status: u16,
    location: Option<Url>,
    retry_after: Option<Duration>,
    last_modified: Option<SystemTime>,
}

/// Writes the resource at `url` to `file`, and returns its size.
pub async fn fetch_url(url: &str, file: &File, scratch: &Path, identity: &JobIdentity) -> Result<u64, TransferFailure> {
    let format_reason = |cause: &str| format!("cannot fetch {}: {}", redact_url(url), redact_urls(cause));
    let create_job_error = |code: i32, cause: &str| {
        TransferFailure::Job(TransferError { errno: code.into(), reason: format_reason(cause) })
    };
    let create_machine_error =
        |error: io::Error| TransferFailure::Machine(format_reason(&format!("cannot run curl: {error}")));
    let mut current_url = url.to_owned();
    let mut redirect_count = 0;
    let mut retry_count = 0;
    let mut total_delay = Duration::ZERO;
    loop {
        let response = send_request(&current_url, file, scratch, identity).await.map_err(create_machine_error)?;
        let is_ftp = has_scheme(&current_url, "ftp");
        if response.exit_code == 0 && (is_ftp || matches!(response.status, 200 | 203)) {
            _ = response.last_modified.map(|mtime| file.set_modified(mtime));
            return Ok(file.metadata().map_err(create_machine_error)?.len());
        } else if MACHINE_EXIT_CODES.contains(&response.exit_code) {
            return Err(TransferFailure::Machine(format_reason(&response.error_message)));
        } else if response.exit_code == 0 {
            current_url = get_redirect_target(&current_url, response, redirect_count)
                .map_err(|cause| create_job_error(HTTP_ERROR, &cause))?;
            redirect_count += 1;
        } else if response.is_transient(is_ftp) && retry_count < MAX_RETRY_COUNT {
            let delay = response.retry_after.unwrap_or(INITIAL_BACKOFF * (1 << retry_count));
            retry_count += 1;
            total_delay = total_delay.saturating_add(delay);
            if total_delay > MAX_TOTAL_DELAY {
                let cause = format!(
                    "{}; a retry after {} s would exceed the limit of {} s",
                    response.error_message,
                    delay.as_secs(),
                    MAX_TOTAL_DELAY.as_secs()
                );
                return Err(create_job_error(response.exit_code, &cause));
            }
            tokio::time::sleep(delay).await;
        } else {
            return Err(create_job_error(response.exit_code, &response.error_message));
        }
    }
}

fn get_redirect_target(url: &str, response: Response, redirect_count: u32) -> Result<String, String> {
    let mut target = match response.location {
        None => return Err(format!("the server returned HTTP status {} instead of the file", response.status)),
        Some(_) if redirect_count == MAX_REDIRECT_COUNT => {
            return Err(format!("more than {MAX_REDIRECT_COUNT} redirects"));
        }
        Some(target) if has_scheme(url, "https") && target.scheme() != "https" => {
            return Err(format!("the server redirects from https to {target}, which is not encrypted"));
        }
        Some(target) => target,
    };
    // Credentials follow a redirect only within their origin.
    if let Ok(source) = Url::parse(url)
        && source.origin() == target.origin()
        && target.username().is_empty()
    {
        _ = target.set_username(source.username()).and(target.set_password(source.password()));
    }
    Ok(target.into())
}

fn has_scheme(url: &str, scheme: &str) -> bool {
    url.split_once(':').is_some_and(|(prefix, _)| prefix.eq_ignore_ascii_case(scheme))
}

/// Replaces the contents of `file` with the response's body.
async fn send_request(url: &str, mut file: &File, scratch: &Path, identity: &JobIdentity) -> io::Result<Response> {
    file.set_len(0)?;
    file.rewind()?;
    let (mut command, _leased_uid) = identity.create_download_command("curl")?;
    command.args(["--disable", "--fail", "--silent", "--show-error", "--globoff", "--speed-time", "300"]);
    command.args(["--proto", &format!("={URL_SCHEMES}"), "--write-out", WRITE_OUT, "--config", "-"]);
    // If the startd is killed, its successor finds the job's processes by this variable.
    command.env(scratch::ENVIRONMENT_VARIABLE, scratch);
    command.stdin(Stdio::piped()).stdout(file.try_clone()?).stderr(Stdio::piped());
    let mut process = Command::from(command).kill_on_drop(true).spawn()?;
    // The URL is passed on stdin, because every user can read a command line.
    let escaped_url = url.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n");
    let mut stdin = process.stdin.take().expect("stdin is piped");
    // If curl has exited already, its exit code gives the cause.
    _ = stdin.write_all(format!("url = \"{escaped_url}\"\n").as_bytes()).await;
    drop(stdin);
    Response::parse(&process.wait_with_output().await?)
}

impl Response {
    fn parse(output: &Output) -> io::Result<Response> {
        let exit_code = output.status.code().ok_or_else(|| io::Error::other(output.status.to_string()))?;
        let stderr = String::from_utf8_lossy(&output.stderr);
        let [last_modified, retry_after, location, status, message] =
            stderr.rsplitn(5, '\n').collect::<Vec<_>>().try_into().unwrap_or(["", "", "", "", &stderr]);
        let message = message.lines().find(|line| line.starts_with("curl:")).unwrap_or(message.trim());
        let parse_date = |text: &str| DateTimeParser::new().parse_timestamp(text).ok()?.try_into().ok();
        let get_delay_until = |time: SystemTime| time.duration_since(SystemTime::now()).unwrap_or_default();
        Ok(Response {
            exit_code,
            error_message: proxy::remove_credentials(message),
            status: status.parse().unwrap_or(0),
            location: location.parse().ok(),
            retry_after: (retry_after.parse().ok().map(Duration::from_secs))
                .or_else(|| parse_date(retry_after).map(get_delay_until)),
            last_modified: parse_date(last_modified),
        })
    }

    fn is_transient(&self, is_ftp: bool) -> bool {
        let has_transient_status =
            if is_ftp { (400..500).contains(&self.status) } else { TRANSIENT_HTTP_STATUSES.contains(&self.status) };
        has_transient_status || TRANSIENT_EXIT_CODES.contains(&self.exit_code)
    }
}

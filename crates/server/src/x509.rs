//! What a daemon checks in its own certificate chain: whether it ends in a root, and when it expires.

use std::time::Duration;

use anyhow::{Context, Result};
use jiff::Timestamp;
use kuntur_model::Clock;
use rustls::pki_types::CertificateDer;
use x509_cert::certificate::{CertificateInner, Raw};
use x509_cert::der::Decode;

const MAX_WARNING_SECONDS: i64 = 30 * 24 * 3600;
const WARNING_INTERVAL: Duration = Duration::from_secs(6 * 3600);

#[derive(Clone, Debug)]
pub struct CertificateInfo {
    pub subject: String,
    pub issuer: String,
    /// In Unix time, as is `not_after`.
    not_before: i64,
    pub not_after: i64,
}

impl CertificateInfo {
    pub fn parse(der: &CertificateDer) -> Result<CertificateInfo> {
        let certificate = CertificateInner::<Raw>::from_der(der).context("cannot parse an X.509 certificate")?;
        let fields = certificate.tbs_certificate();
        Ok(CertificateInfo {
            subject: fields.subject().to_string(),
            issuer: fields.issuer().to_string(),
            not_before: fields.validity().not_before.to_unix_duration().as_secs().cast_signed(),
            not_after: fields.validity().not_after.to_unix_duration().as_secs().cast_signed(),
        })
    }

    pub fn find_first_to_expire(chain: &[CertificateDer]) -> Result<CertificateInfo> {
        let certificates = chain.iter().map(CertificateInfo::parse).collect::<Result<Vec<_>>>()?;
        certificates.into_iter().min_by_key(|certificate| certificate.not_after).context("the chain is empty")
    }

    pub fn is_root(&self) -> bool {
        self.subject == self.issuer
    }

    /// `Some` in the last quarter of the certificate's lifetime, but no more than 30 days before its end, and after it.
    pub fn get_expiry_warning(&self) -> Option<String> {
        let remaining_seconds = self.not_after - Clock::unix();
        if remaining_seconds > MAX_WARNING_SECONDS.min((self.not_after - self.not_before) / 4) {
            return None;
        }
        let verb = if remaining_seconds < 0 { "expired" } else { "expires" };
        let time = Timestamp::from_second(self.not_after).ok()?;
        Some(format!("the certificate {:?} in TLS_CERTIFICATE_FILE {verb} at {time}", self.subject))
    }

    pub(super) async fn log_expiry_warnings(self) {
        loop {
            if let Some(warning) = self.get_expiry_warning() {
                tracing::warn!("{warning}; renew it, and restart this daemon");
            }
            tokio::time::sleep(WARNING_INTERVAL).await;
        }
    }
}

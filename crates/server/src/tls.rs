//! A daemon's TLS certificate: loading it, generating it, and issuing it from the pool's own CA.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use kuntur_client::PoolDir;
use kuntur_client::tls::{MANAGER_SERVER_NAME, create_crypto_provider};
use kuntur_config::Config;
use kuntur_protocol::CertificatePin;
use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair, KeyUsagePurpose};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ServerConfig, version};

use crate::x509::CertificateInfo;

/// Kuntur verifies a schedd by its pin. Other clients, such as Prometheus, also need a server name.
const SCHEDD_SERVER_NAME: &str = "schedd.kuntur.invalid";

/// A private key and its certificate chain, leaf first.
pub struct CertificateChain {
    pub chain: Vec<CertificateDer<'static>>,
    pub key: PrivateKeyDer<'static>,
}

impl CertificateChain {
    /// Reads the certificate and key from `file_name` in `pool_dir`, and generates the file if it is missing.
    pub fn load_or_generate(pool_dir: &PoolDir, file_name: &str, is_authority: bool) -> Result<CertificateChain> {
        pool_dir.create_secret(file_name, || CertificateChain::generate(is_authority).map(String::into_bytes))?;
        let path = pool_dir.path().join(file_name);
        CertificateChain::read(&path, &path)
    }

    /// Generates a key and a self-signed certificate, and returns both as PEM.
    pub fn generate(is_authority: bool) -> Result<String> {
        let key = KeyPair::generate()?;
        let params = if is_authority {
            build_authority_params()
        } else {
            CertificateParams::new([SCHEDD_SERVER_NAME.to_owned()])?
        };
        Ok(params.self_signed(&key)?.pem() + &key.serialize_pem())
    }

    pub fn read(chain: &Path, key: &Path) -> Result<CertificateChain> {
        let key =
            PrivateKeyDer::from_pem_file(key).with_context(|| format!("cannot read a key from {}", key.display()));
        Ok(CertificateChain { chain: read_certificates(chain)?, key: key? })
    }

    /// Reads the files in the knobs `{prefix}_CERTIFICATE_FILE` and `{prefix}_KEY_FILE`. Returns `None` if the first is
    /// not set.
    pub fn from_config(config: &Config, prefix: &str) -> Result<Option<CertificateChain>> {
        let Some(chain) = config.get_text(&format!("{prefix}_CERTIFICATE_FILE")) else { return Ok(None) };
        let key = config.get_text(&format!("{prefix}_KEY_FILE")).unwrap_or_else(|| chain.clone());
        CertificateChain::read(Path::new(&chain), Path::new(&key)).map(Some)
    }

    /// Generates a key and a manager certificate for `hosts`, signed by this CA.
    pub fn issue(self, hosts: Vec<String>) -> Result<CertificateChain> {
        let key = KeyPair::generate()?;
        let issuer = Issuer::new(build_authority_params(), KeyPair::try_from(&self.key)?);
        let end_entity =
            CertificateParams::new([hosts, vec![MANAGER_SERVER_NAME.into()]].concat())?.signed_by(&key, &issuer)?;
        Ok(CertificateChain { chain: [end_entity.into()].into_iter().chain(self.chain).collect(), key: key.into() })
    }

    pub fn get_leaf_pin(&self) -> CertificatePin {
        CertificatePin::from_certificate(&self.chain[0])
    }

    /// Returns the pin for join tokens: that of the root, which stays valid across renewals under any intermediate.
    ///
    /// A chain without its root is an error, unless it contains the certificate that hosts have pinned as
    /// `current_pin`.
    pub fn choose_authority_pin(&self, current_pin: Option<CertificatePin>) -> Result<CertificatePin> {
        let last = &self.chain[self.chain.len() - 1];
        let info = CertificateInfo::parse(last)?;
        if info.is_root() {
            return Ok(CertificatePin::from_certificate(last));
        }
        let message = format!(
            "the chain ends with {:?}, which is not a root; append the certificate of its issuer, {:?}, and so on up to the root",
            info.subject, info.issuer
        );
        let Some(pin) = current_pin.filter(|pin| self.contains(*pin)) else { bail!(message) };
        tracing::warn!(
            "TLS_CERTIFICATE_FILE: {message}. Then have every host join again, or a renewal under another issuer locks it out"
        );
        Ok(pin)
    }

    pub fn contains(&self, pin: CertificatePin) -> bool {
        self.chain.iter().any(|certificate| CertificatePin::from_certificate(certificate) == pin)
    }

    pub(super) fn into_server_config(self) -> Result<ServerConfig> {
        let builder =
            ServerConfig::builder_with_provider(create_crypto_provider()).with_protocol_versions(&[&version::TLS13])?;
        builder.with_no_client_auth().with_single_cert(self.chain, self.key).context("cannot use the TLS certificate")
    }
}

pub fn read_certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let result = CertificateDer::pem_file_iter(path).and_then(Iterator::collect);
    let chain: Vec<_> = result.with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(!chain.is_empty(), "{} has no certificate in PEM form", path.display());
    Ok(chain)
}

/// Like all generated certificates, the CA is valid for centuries before and after now, so clock errors cannot
/// invalidate it.
fn build_authority_params() -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, "Kuntur pool authority");
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    params
}

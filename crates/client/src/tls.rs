//! The client side of TLS, which verifies a daemon's certificate against a [`CertificatePin`].

use std::sync::Arc;

use kuntur_protocol::CertificatePin;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{CryptoProvider, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme, version};

/// The pool's own CA signs only manager certificates, and includes this name, which no public CA can issue. A manager
/// is therefore verified at any address.
pub const MANAGER_SERVER_NAME: &str = "manager.kuntur.invalid";

const PIN_MISMATCH_MESSAGE: &str = "its certificate does not match the pin in the join token, so it is another pool's or an \
    impostor's; if the pool was recreated, join it again with a token from `kuntur invite`";

#[allow(deprecated, reason = "ring has no post-quantum key exchange, but the other provider can need cmake to build")]
pub fn create_crypto_provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

/// Builds a TLS 1.3 configuration that trusts only `pin`. With `None` it rejects every certificate.
pub fn build_client_config(pin: Option<CertificatePin>) -> ClientConfig {
    let builder =
        ClientConfig::builder_with_provider(create_crypto_provider()).with_protocol_versions(&[&version::TLS13]);
    let verifier = Arc::new(PinnedVerifier { pin, provider: create_crypto_provider() });
    builder.expect("ring has TLS 1.3").dangerous().with_custom_certificate_verifier(verifier).with_no_client_auth()
}

#[derive(Debug)]
struct PinnedVerifier {
    pin: Option<CertificatePin>,
    provider: Arc<CryptoProvider>,
}

type SignatureResult = Result<HandshakeSignatureValid, rustls::Error>;

impl ServerCertVerifier for PinnedVerifier {
    fn verify_server_cert(
        &self,
        end_entity: &CertificateDer,
        intermediates: &[CertificateDer],
        name: &ServerName,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let is_pinned = |certificate: &CertificateDer| self.pin == Some(CertificatePin::from_certificate(certificate));
        if !is_pinned(end_entity) {
            let authority = intermediates.iter().find(|certificate| is_pinned(certificate));
            let end_entity = ParsedCertificate::try_from(end_entity)?;
            let mut roots = RootCertStore::empty();
            roots.add(authority.ok_or_else(|| rustls::Error::General(PIN_MISMATCH_MESSAGE.into()))?.clone())?;
            let algorithms = self.provider.signature_verification_algorithms.all;
            verify_server_cert_signed_by_trust_anchor(&end_entity, &roots, intermediates, now, algorithms)?;
            verify_server_name(&end_entity, &MANAGER_SERVER_NAME.try_into().expect("a name"))
                .or_else(|_| verify_server_name(&end_entity, name))?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> SignatureResult {
        verify_tls12_signature(message, certificate, signature, &self.provider.signature_verification_algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> SignatureResult {
        verify_tls13_signature(message, certificate, signature, &self.provider.signature_verification_algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.provider.signature_verification_algorithms.supported_schemes()
    }
}

//! How to reach and authenticate a daemon.

use std::fmt;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The daemons that accept connections. A startd only makes outgoing ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Daemon {
    Negotiator,
    Schedd,
}

impl fmt::Display for Daemon {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Daemon::Negotiator => "negotiator",
            Daemon::Schedd => "schedd",
        })
    }
}

/// A daemon's address, its certificate pin, and the token to present to it. Without a pin the connection is plain HTTP
/// on loopback.
#[derive(Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct DaemonAddress {
    pub address: String,
    #[schemars(with = "Option<String>")]
    pub pin: Option<CertificatePin>,
    pub token: String,
}

/// Omits the token.
impl fmt::Debug for DaemonAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.address)
    }
}

/// The SHA-256 of a certificate: either the server's own, or that of a CA that signed it for the server's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct CertificatePin(#[serde(with = "hex")] [u8; 32]);

impl CertificatePin {
    pub fn from_certificate(certificate: &[u8]) -> CertificatePin {
        CertificatePin(ring::digest::digest(&ring::digest::SHA256, certificate).as_ref().try_into().expect("32 bytes"))
    }
}

impl fmt::Display for CertificatePin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

impl FromStr for CertificatePin {
    type Err = hex::FromHexError;

    fn from_str(text: &str) -> Result<CertificatePin, Self::Err> {
        hex::FromHex::from_hex(text).map(CertificatePin)
    }
}

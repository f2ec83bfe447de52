//! Logs why a client's certificate was refused, and what to do about it.
//!
//! All that the client sees is a failed handshake.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::SystemTime;

use log::Level;
use rustls::{CertificateError, Error};
use socket2::Socket;
use webpki::Error::{
    InvalidSignatureForPublicKey, UnsupportedSignatureAlgorithmContext,
    UnsupportedSignatureAlgorithmForPublicKeyContext,
};

const ALGORITHMS: &str = "the client and its authority need keys of RSA with 2048 bits or more, \
                          P-256, P-384, P-521 or Ed25519, and signatures with SHA-256 or SHA-384";

/// Beyond the first in each second, refusals are logged only with `-v`.
pub fn log(error: &Error, socket: &Socket) {
    static LAST_WARNED_SECOND: AtomicU64 = AtomicU64::new(0);
    let Some(explanation) = explain(error) else { return };
    let second = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
    let level = if LAST_WARNED_SECOND.swap(second, Relaxed) == second { Level::Debug } else { Level::Warn };
    let peer = socket.peer_addr().ok().and_then(|peer| peer.as_socket());
    let peer = peer.map_or_else(|| "a client that has gone".to_owned(), |peer| peer.to_string());
    log::log!(level, "refused the TLS connection of {peer}: {explanation}");
}

fn explain(error: &Error) -> Option<String> {
    let error = match error {
        Error::InvalidCertificate(error) => error,
        // A client also keeps back a certificate of a type that the server has not offered to verify.
        Error::NoCertificatesPresented => {
            return Some(format!("it sent no certificate; if it has one, {ALGORITHMS}"));
        }
        _ => return None,
    };
    let detail = match error {
        CertificateError::Other(other) => other.0.downcast_ref::<webpki::Error>(),
        _ => None,
    };
    Some(match (error, detail) {
        (CertificateError::UnknownIssuer, _) => {
            "no valid authority in ssl_ca_cert has signed its certificate; add or renew that authority".into()
        }
        (CertificateError::ExpiredContext { .. }, _) => "its certificate has expired; renew it".into(),
        (
            CertificateError::BadSignature
            | CertificateError::UnsupportedSignatureAlgorithmForPublicKeyContext { .. },
            _,
        )
        | (
            _,
            Some(
                InvalidSignatureForPublicKey
                | UnsupportedSignatureAlgorithmContext(_)
                | UnsupportedSignatureAlgorithmForPublicKeyContext(_),
            ),
        ) => format!("a signature cannot be verified; {ALGORITHMS}"),
        _ => format!("its certificate is not acceptable: {}", error.to_string().escape_debug()),
    })
}

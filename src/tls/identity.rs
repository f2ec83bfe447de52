//! Reads the server's certificate chain and its key, and checks that they belong together.

use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use rustls::crypto::CryptoProvider;
use rustls::pki_types::CertificateDer;
use rustls::sign::{CertifiedKey, SigningKey};
use x509_cert::Certificate;
use x509_cert::der::Decode;

use super::p521::P521Key;
use super::pem::{self, Role};
use crate::config::Tls;

const KEY_TYPES: &str = "RSA of 2048 to 4096 bits, ECDSA on P-256, P-384 or P-521, or Ed25519";

pub fn read(settings: &Tls, provider: &CryptoProvider) -> Result<CertifiedKey, String> {
    let Tls { chain_cert, key: key_path, .. } = settings;
    let chain = read_certificates("ssl_chain_cert", chain_cert, None)?;
    let key = read_key("ssl_key", key_path, provider)?;
    // rustls's own comparison refuses X.509 v1, which this way of reading a public key does not.
    let certified = webpki::anchor_from_trusted_cert(&chain[0])
        .map_err(|error| format!("cannot use ssl_chain_cert {chain_cert:?}: {error}"))?;
    if !key.public_key().is_some_and(|public| public.ends_with(&certified.subject_public_key_info)) {
        return Err(format!(
            "ssl_key {key_path:?} is not the key of the first certificate in {chain_cert:?}"
        ));
    }
    Ok(CertifiedKey::new(chain, key))
}

pub fn read_key(option: &str, path: &Path, provider: &CryptoProvider) -> Result<Arc<dyn SigningKey>, String> {
    let key = read_file(option, path, pem::key)?;
    if let Some(key) = P521Key::from_der(&key) {
        return Ok(Arc::new(key));
    }
    (provider.key_provider.load_private_key(key))
        .map_err(|_| format!("cannot use {option} {path:?}: the key must be {KEY_TYPES}"))
}

fn read_file<T>(option: &str, path: &Path, parse: impl Fn(&[u8]) -> Result<T, String>) -> Result<T, String> {
    let parsed = fs::read(path).map_err(|error| error.to_string()).and_then(|bytes| parse(&bytes));
    parsed.map_err(|why| format!("cannot use {option} {path:?}: {why}"))
}

/// `trusted_for` says whom they are to vouch for, if they are authorities.
pub fn read_certificates(
    option: &str,
    path: &Path,
    trusted_for: Option<Role>,
) -> Result<Vec<CertificateDer<'static>>, String> {
    let certificates = read_file(option, path, |bytes| pem::certificates(bytes, trusted_for))?;
    certificates.iter().for_each(|certificate| warn_if_out_of_date(option, path, certificate));
    Ok(certificates)
}

/// As a Unix time.
pub fn expiry(certificate: &CertificateDer) -> Option<u64> {
    Some(
        Certificate::from_der(certificate)
            .ok()?
            .tbs_certificate()
            .validity()
            .not_after
            .to_unix_duration()
            .as_secs(),
    )
}

/// Only a warning: clients that verify nothing are still served, as by memcached.
fn warn_if_out_of_date(option: &str, path: &Path, certificate: &CertificateDer) {
    let Ok(certificate) = Certificate::from_der(certificate) else { return };
    let (facts, now) = (certificate.tbs_certificate(), SystemTime::now());
    let (from, until) = (facts.validity().not_before, facts.validity().not_after);
    let fault = if until.to_system_time() < now {
        format!("expired at {until}")
    } else if from.to_system_time() > now {
        format!("is not valid before {from}")
    } else {
        return;
    };
    log::warn!("the certificate of {:?} in {option} {path:?} {fault}", facts.subject().to_string());
}

//! TLS towards the source of a peer fill.

use std::path::Path;
use std::sync::Arc;

use rustls::ClientConfig;
use rustls::crypto::ring;
use rustls::sign::{CertifiedKey, SingleCertAndKey};

use super::authorities::Authorities;
use super::identity::{read_certificates, read_key};
use super::pem::Role;

/// `identity` has a certificate chain and its key.
pub fn client_config(authority: &Path, identity: Option<&Path>) -> Result<Arc<ClientConfig>, String> {
    #[allow(deprecated, reason = "rustls deprecates ring for lacking post-quantum key exchange")]
    let provider = Arc::new(ring::default_provider());
    let authorities = Authorities::read("--warm-tls-ca", authority, Role::Server, &provider)?;
    let builder =
        ClientConfig::builder_with_provider(Arc::clone(&provider)).with_safe_default_protocol_versions();
    let builder =
        builder.map_err(|error| error.to_string())?.dangerous().with_custom_certificate_verifier(authorities);
    let Some(path) = identity else { return Ok(Arc::new(builder.with_no_client_auth())) };
    let (chain, key) =
        (read_certificates("--warm-tls-cert", path, None)?, read_key("--warm-tls-cert", path, &provider)?);
    let resolver = Arc::new(SingleCertAndKey::from(CertifiedKey::new(chain, key)));
    Ok(Arc::new(builder.with_client_cert_resolver(resolver)))
}

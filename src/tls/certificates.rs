//! The TLS configurations in service, which a reload replaces all at once or not at all.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, PoisonError, RwLock};

use rustls::ServerConfig;
use rustls::crypto::ring;
use rustls::server::danger::ClientCertVerifier;
use rustls::server::{ResolvesServerCert, ResolvesServerCertUsingSni, WebPkiClientVerifier};
use rustls::sign::SingleCertAndKey;

use super::authorities::{Authorities, ClientVerifier};
use super::identity;
use super::pem::Role;
use super::tickets::PeriodicTickets;
use crate::config::{Security, Tls};

#[derive(Debug)]
pub struct Certificates {
    settings: Tls,
    current: RwLock<Configs>,
    /// The reloads that took an authority away. It changes only while `current` is locked.
    removals: AtomicU64,
    has_reload_failed: AtomicBool,
}

/// Each has its own session cache and ticket key, so a session begun on a lax listener cannot resume on a strict one.
#[derive(Debug)]
pub struct Configs {
    anonymous: Arc<ServerConfig>,
    requesting: Arc<ServerConfig>,
    requiring: Arc<ServerConfig>,
    authorities: Option<Arc<Authorities>>,
    expiry: Option<u64>,
}

impl Certificates {
    pub fn load(settings: &Tls) -> Result<Self, String> {
        Ok(Self {
            current: RwLock::new(Configs::read(settings)?),
            settings: settings.clone(),
            removals: AtomicU64::new(0),
            has_reload_failed: AtomicBool::new(false),
        })
    }

    /// Open connections keep the server certificate that they began with.
    pub fn refresh(&self) -> Result<(), String> {
        self.install(self.read())
    }

    pub fn read(&self) -> Result<Configs, String> {
        Configs::read(&self.settings)
    }

    /// Puts what `read` gave in service, or notes its failure.
    pub fn install(&self, read: Result<Configs, String>) -> Result<(), String> {
        self.has_reload_failed.store(read.is_err(), Relaxed);
        let (new, mut current) = (read?, self.current.write().unwrap_or_else(PoisonError::into_inner));
        if new
            .authorities
            .as_ref()
            .zip(current.authorities.as_ref())
            .is_some_and(|(new, old)| !new.include(old))
        {
            self.removals.fetch_add(1, Relaxed);
        }
        *current = new;
        Ok(())
    }

    pub fn has_reload_failed(&self) -> bool {
        self.has_reload_failed.load(Relaxed)
    }

    /// The earliest Unix time at which a certificate of the chain in service expires.
    pub fn expiry(&self) -> Option<u64> {
        self.current.read().unwrap_or_else(PoisonError::into_inner).expiry
    }

    pub fn server_config(&self, security: Security) -> Arc<ServerConfig> {
        let configs = self.current.read().unwrap_or_else(PoisonError::into_inner);
        Arc::clone(match (security, self.settings.verify_mode) {
            (Security::MutualTls, _) | (Security::Tls, 2..) => &configs.requiring,
            (Security::Tls, 1) => &configs.requesting,
            (Security::Tls | Security::BasicTls | Security::Plain, _) => &configs.anonymous,
        })
    }
}

impl Configs {
    fn read(settings: &Tls) -> Result<Self, String> {
        #[allow(deprecated, reason = "rustls deprecates ring for lacking post-quantum key exchange")]
        let provider = Arc::new(ring::default_provider());
        let certified = identity::read(settings, &provider)?;
        let expiry = certified.cert.iter().filter_map(identity::expiry).min();
        let identity: Arc<dyn ResolvesServerCert> = Arc::new(SingleCertAndKey::from(certified));

        let versions = if settings.tls13_only { &[&rustls::version::TLS13] } else { rustls::ALL_VERSIONS };
        let builder = ServerConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(versions)
            .map_err(|error| error.to_string())?;
        let config = |verifier: Arc<dyn ClientCertVerifier>, identity: Arc<dyn ResolvesServerCert>| {
            let mut config = builder.clone().with_client_cert_verifier(verifier).with_cert_resolver(identity);
            // The client keeps a ticket, so any number of sessions can be resumed at no cost in memory.
            let tickets = ring::Ticketer::new().map_err(|error| error.to_string())?;
            config.ticketer = Arc::new(PeriodicTickets::new(tickets));
            Ok::<_, String>(Arc::new(config))
        };
        let anonymous = config(WebPkiClientVerifier::no_client_auth(), identity.clone())?;

        let Some(path) = &settings.ca_cert else {
            // No client can be verified. With no certificate to offer, every strict handshake fails.
            let nobody = Arc::new(ResolvesServerCertUsingSni::new());
            let requiring = config(WebPkiClientVerifier::no_client_auth(), nobody)?;
            return Ok(Self {
                requesting: anonymous.clone(),
                anonymous,
                requiring,
                authorities: None,
                expiry,
            });
        };
        let authorities = Authorities::read("ssl_ca_cert", path, Role::Client, &provider)?;
        let verifier =
            |is_mandatory| Arc::new(ClientVerifier { authorities: authorities.clone(), is_mandatory });
        Ok(Self {
            anonymous,
            requesting: config(verifier(false), identity.clone())?,
            requiring: config(verifier(true), identity)?,
            authorities: Some(authorities),
            expiry,
        })
    }
}

/// Tells one shard's thread when a reload has taken an authority away.
#[derive(Clone)]
pub struct AuthorityRemovals {
    certificates: Arc<Certificates>,
    seen: u64,
}

impl AuthorityRemovals {
    pub fn new(certificates: Arc<Certificates>) -> Self {
        Self { certificates, seen: 0 }
    }

    #[inline]
    pub fn has_news(&self) -> bool {
        self.certificates.removals.load(Relaxed) != self.seen
    }

    /// The authorities that are left.
    pub fn take_remaining(&mut self) -> Option<Arc<Authorities>> {
        let configs = self.certificates.current.read().unwrap_or_else(PoisonError::into_inner);
        self.seen = self.certificates.removals.load(Relaxed);
        configs.authorities.clone()
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::path::Path;

    use rustls::pki_types::CertificateDer;
    use rustls::{ClientConfig, ClientConnection, Connection, RootCertStore, ServerConnection};

    use super::*;

    /// Writes a new certificate and its key into one file.
    fn renew(path: &Path) -> CertificateDer<'static> {
        let made = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
        fs::write(path, made.cert.pem() + &made.signing_key.serialize_pem()).unwrap();
        made.cert.der().clone()
    }

    fn settings(path: &Path) -> Tls {
        Tls { chain_cert: path.into(), key: path.into(), ca_cert: None, verify_mode: 0, tls13_only: false }
    }

    /// Whether a client without a certificate, which trusts only `trusted`, completes a handshake.
    fn connects(config: Arc<ServerConfig>, trusted: &CertificateDer<'static>) -> bool {
        let mut roots = RootCertStore::empty();
        roots.add(trusted.clone()).unwrap();
        let client = ClientConfig::builder_with_provider(config.crypto_provider().clone())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(roots)
            .with_no_client_auth();
        let client = ClientConnection::new(Arc::new(client), "localhost".try_into().unwrap()).unwrap();
        let mut ends: [Connection; 2] = [client.into(), ServerConnection::new(config).unwrap().into()];
        while ends[0].wants_write() {
            let mut wire = Vec::new();
            ends[0].write_tls(&mut wire).unwrap();
            let mut unread = &wire[..];
            while !unread.is_empty() {
                ends[1].read_tls(&mut unread).unwrap();
                if ends[1].process_new_packets().is_err() {
                    return false;
                }
            }
            ends.swap(0, 1);
        }
        ends.iter().all(|end| !end.is_handshaking())
    }

    #[test]
    fn a_refresh_takes_a_good_file_and_survives_a_bad_one() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let old = renew(file.path());
        let certificates = Certificates::load(&settings(file.path())).unwrap();

        fs::write(&file, "half a file").unwrap();
        assert!(certificates.refresh().unwrap_err().contains("holds no PEM certificate"));
        assert!(connects(certificates.server_config(Security::Tls), &old));

        let new = renew(file.path());
        certificates.refresh().unwrap();
        assert!(connects(certificates.server_config(Security::Tls), &new));
        assert!(!connects(certificates.server_config(Security::Tls), &old));
    }

    #[test]
    fn clients_without_a_certificate_pass_only_where_none_is_required() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let trusted = renew(file.path());
        // The listener, ssl_verify_mode, whether there is an authority; then whether the client passes.
        let cases = [
            (Security::Tls, 0, true, true),
            (Security::Tls, 1, true, true),
            (Security::Tls, 2, true, false),
            (Security::Tls, 3, true, false),
            (Security::BasicTls, 2, true, true),
            (Security::MutualTls, 0, true, false),
            (Security::MutualTls, 0, false, false),
        ];
        for case @ (security, verify_mode, has_authority, passes) in cases {
            let ca_cert = has_authority.then(|| file.path().into());
            let certificates =
                Certificates::load(&Tls { verify_mode, ca_cert, ..settings(file.path()) }).unwrap();
            assert_eq!(connects(certificates.server_config(security), &trusted), passes, "{case:?}");
        }
    }
}

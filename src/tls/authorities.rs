//! The authorities of one file, and the check of a peer's certificate against them.

use std::ops::RangeInclusive;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::verify_server_name;
use rustls::crypto::{
    CryptoProvider, WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature,
};
use rustls::pki_types::{CertificateDer, ServerName, TrustAnchor, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{
    CertificateError, DigitallySignedStruct, DistinguishedName, Error, OtherError, RootCertStore,
    SignatureScheme,
};
use webpki::{EndEntityCert, KeyUsage, VerifiedPath};
use x509_cert::Certificate;
use x509_cert::der::Decode;
use x509_cert::ext::pkix::BasicConstraints;

use super::identity::read_certificates;
use super::leaf::Leaf;
use super::p521::{self, P521Signature};
use super::pem::Role;

#[derive(Debug)]
pub struct Authorities {
    roots: RootCertStore,
    /// One for each root.
    terms: Vec<RootConstraints>,
    subjects: Vec<DistinguishedName>,
    role: Role,
    algorithms: WebPkiSupportedAlgorithms,
}

/// What a root's own certificate says of it. webpki leaves that to its caller.
#[derive(Debug, PartialEq)]
struct RootConstraints {
    /// In Unix time.
    valid: RangeInclusive<u64>,
    /// If not, it is a peer's own certificate, and vouches only for that peer.
    is_authority: bool,
}

impl RootConstraints {
    fn of(certificate: &CertificateDer) -> Self {
        // Some old roots are encoded too loosely for this parser.
        let Ok(certificate) = Certificate::from_der(certificate) else {
            return Self { valid: 0..=u64::MAX, is_authority: true };
        };
        let facts = certificate.tbs_certificate();
        let [from, until] = [facts.validity().not_before, facts.validity().not_after]
            .map(|time| time.to_unix_duration().as_secs());
        let is_authority = match facts.get_extension::<BasicConstraints>() {
            Ok(Some((_, constraints))) => constraints.ca,
            // As in OpenSSL, only an old root may leave that unsaid.
            Ok(None) => facts.issuer() == facts.subject(),
            Err(_) => false,
        };
        Self { valid: from..=until, is_authority }
    }
}

impl Authorities {
    /// `role` is that of the peers for which they vouch.
    pub fn read(
        option: &str,
        path: &Path,
        role: Role,
        provider: &CryptoProvider,
    ) -> Result<Arc<Self>, String> {
        let (mut roots, certificates) =
            (RootCertStore::empty(), read_certificates(option, path, Some(role))?);
        let terms = certificates.iter().map(RootConstraints::of).collect();
        for (number, certificate) in (1..).zip(certificates) {
            roots
                .add(certificate)
                .map_err(|error| format!("cannot use certificate {number} of {option} {path:?}: {error}"))?;
        }
        Ok(Arc::new(Self {
            subjects: roots.subjects(),
            roots,
            terms,
            role,
            algorithms: algorithms(provider),
        }))
    }

    fn entries(&self) -> impl Iterator<Item = (&TrustAnchor<'static>, &RootConstraints)> {
        self.roots.roots.iter().zip(&self.terms)
    }

    pub fn include(&self, others: &Self) -> bool {
        others.entries().all(|other| self.entries().any(|own| own == other))
    }

    /// A root may be listed twice, before and after its renewal.
    fn check_terms(&self, path: &VerifiedPath, now: UnixTime) -> Result<(), webpki::Error> {
        let is_own =
            path.end_entity().subject_public_key_info().ends_with(&path.anchor().subject_public_key_info);
        let allows =
            |terms: &RootConstraints| terms.valid.contains(&now.as_secs()) && (terms.is_authority || is_own);
        let is_allowed = self.entries().any(|(root, terms)| root == path.anchor() && allows(terms));
        if is_allowed { Ok(()) } else { Err(webpki::Error::UnknownIssuer) }
    }

    pub fn verify(
        &self,
        leaf: &CertificateDer,
        intermediates: &[CertificateDer],
        now: UnixTime,
    ) -> Result<(), Error> {
        let check_terms = |path: &VerifiedPath| self.check_terms(path, now);
        let leaf = Leaf::new(leaf)?;
        let adapted: Vec<_> = self.algorithms.all.iter().map(|&algorithm| leaf.adapt(algorithm)).collect();
        let algorithms: Vec<_> = adapted.iter().map(|algorithm| algorithm as _).collect();
        let usage = if self.role == Role::Client { KeyUsage::client_auth() } else { KeyUsage::server_auth() };
        let verified = EndEntityCert::try_from(&leaf.copy).and_then(|leaf| {
            leaf.verify_for_usage(
                &algorithms,
                &self.roots.roots,
                intermediates,
                now,
                usage,
                None,
                Some(&check_terms),
            )
            .map(drop)
        });
        // These choose the alert that the peer gets.
        Ok(verified.map_err(|error| match error {
            webpki::Error::UnknownIssuer => CertificateError::UnknownIssuer,
            webpki::Error::CertExpired { time, not_after } => {
                CertificateError::ExpiredContext { time, not_after }
            }
            other => CertificateError::Other(OtherError(Arc::new(other))),
        })?)
    }
}

/// The provider's, and P-521.
fn algorithms(provider: &CryptoProvider) -> WebPkiSupportedAlgorithms {
    use P521Signature::{Sha256, Sha384, Sha512};
    static ALGORITHMS: OnceLock<WebPkiSupportedAlgorithms> = OnceLock::new();
    let WebPkiSupportedAlgorithms { all, mapping } = provider.signature_verification_algorithms;
    // In TLS 1.2 a scheme names only its hash, and the key may be on any curve. TLS 1.3 uses the first alone.
    let extend = |&(scheme, algorithms): &(_, &'static [_])| match scheme {
        SignatureScheme::ECDSA_NISTP256_SHA256 => (scheme, &*[algorithms, &[&Sha256 as _]].concat().leak()),
        SignatureScheme::ECDSA_NISTP384_SHA384 => (scheme, &*[algorithms, &[&Sha384 as _]].concat().leak()),
        _ => (scheme, algorithms),
    };
    *ALGORITHMS.get_or_init(|| WebPkiSupportedAlgorithms {
        all: [all, &[&Sha256, &Sha384, &Sha512]].concat().leak(),
        mapping: mapping
            .iter()
            .map(extend)
            .chain([(p521::SCHEME, &[&Sha512 as _][..])])
            .collect::<Vec<_>>()
            .leak(),
    })
}

impl ServerCertVerifier for Authorities {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer,
        intermediates: &[CertificateDer],
        name: &ServerName,
        _ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.verify(leaf, intermediates, now)?;
        verify_server_name(&ParsedCertificate::try_from(&Leaf::new(leaf)?.copy)?, name)?;
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, &Leaf::new(leaf)?.copy, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, &Leaf::new(leaf)?.copy, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

#[derive(Debug)]
pub struct ClientVerifier {
    pub authorities: Arc<Authorities>,
    pub is_mandatory: bool,
}

impl ClientCertVerifier for ClientVerifier {
    fn client_auth_mandatory(&self) -> bool {
        self.is_mandatory
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &self.authorities.subjects
    }

    fn verify_client_cert(
        &self,
        leaf: &CertificateDer,
        intermediates: &[CertificateDer],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.authorities.verify(leaf, intermediates, now).map(|()| ClientCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.authorities.verify_tls12_signature(message, leaf, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.authorities.verify_tls13_signature(message, leaf, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.authorities.supported_verify_schemes()
    }
}

//! The authorities of one file, and the check of a peer's certificate against them.

use std::path::Path;
use std::sync::{Arc, OnceLock};

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::verify_server_name;
use rustls::crypto::{
    CryptoProvider, WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature,
};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{
    CertificateError, DigitallySignedStruct, DistinguishedName, Error, OtherError, RootCertStore,
    SignatureScheme,
};
use webpki::{EndEntityCert, KeyUsage};

use super::identity::read_certificates;
use super::leaf::Leaf;
use super::p521::{self, P521Signature};
use super::pem::Role;

#[derive(Debug)]
pub struct Authorities {
    roots: RootCertStore,
    subjects: Vec<DistinguishedName>,
    role: Role,
    algorithms: WebPkiSupportedAlgorithms,
}

impl Authorities {
    /// `role` is that of the peers for which they vouch.
    pub fn read(
        option: &str,
        path: &Path,
        role: Role,
        provider: &CryptoProvider,
    ) -> Result<Arc<Self>, String> {
        let mut roots = RootCertStore::empty();
        for (number, certificate) in (1..).zip(read_certificates(option, path, Some(role))?) {
            roots
                .add(certificate)
                .map_err(|error| format!("cannot use certificate {number} of {option} {path:?}: {error}"))?;
        }
        Ok(Arc::new(Self { subjects: roots.subjects(), roots, role, algorithms: algorithms(provider) }))
    }

    pub fn include(&self, others: &Self) -> bool {
        others.roots.roots.iter().all(|root| self.roots.roots.contains(root))
    }

    pub fn verify(
        &self,
        leaf: &CertificateDer,
        intermediates: &[CertificateDer],
        now: UnixTime,
    ) -> Result<(), Error> {
        let leaf = Leaf::new(leaf)?;
        let adapted: Vec<_> = self.algorithms.all.iter().map(|&algorithm| leaf.adapt(algorithm)).collect();
        let algorithms: Vec<_> = adapted.iter().map(|algorithm| algorithm as _).collect();
        let usage = if self.role == Role::Client { KeyUsage::client_auth() } else { KeyUsage::server_auth() };
        let verified = EndEntityCert::try_from(&leaf.copy).and_then(|leaf| {
            leaf.verify_for_usage(&algorithms, &self.roots.roots, intermediates, now, usage, None, None)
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
    static ALGORITHMS: OnceLock<WebPkiSupportedAlgorithms> = OnceLock::new();
    let WebPkiSupportedAlgorithms { all, mapping } = provider.signature_verification_algorithms;
    *ALGORITHMS.get_or_init(|| WebPkiSupportedAlgorithms {
        all: [all, &[&P521Signature::Sha256, &P521Signature::Sha384, &P521Signature::Sha512]].concat().leak(),
        mapping: [mapping, &[(p521::SCHEME, &[&P521Signature::Sha512])]].concat().leak(),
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

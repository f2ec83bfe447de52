//! Lets webpki judge the certificates that OpenSSL's plainest commands make, which memcached accepts.
//!
//! webpki refuses a peer's own certificate if it is X.509 v1 (`openssl x509 -req`) or says that it is an
//! authority (`openssl req -x509`). So it is given a copy in v3 without basic constraints, and checks the
//! chain, the dates and the uses of that. The issuer's signature is checked against the original bytes.

use rustls::pki_types::{
    AlgorithmIdentifier, CertificateDer, InvalidSignature, SignatureVerificationAlgorithm,
};
use rustls::{CertificateError, Error};
use x509_cert::der::asn1::AnyRef;
use x509_cert::der::oid::AssociatedOid;
use x509_cert::der::{self, Decode, Encode, Tag, TagNumber, Tagged};
use x509_cert::ext::Extension;
use x509_cert::ext::pkix::BasicConstraints;

const VERSION: Tag = Tag::ContextSpecific { constructed: true, number: TagNumber(0) };
const EXTENSIONS: Tag = Tag::ContextSpecific { constructed: true, number: TagNumber(3) };
/// The integer 2.
const VERSION_3: &[u8] = &[2, 1, 2];

#[derive(Debug)]
pub struct Leaf {
    pub copy: CertificateDer<'static>,
    /// The part that a signature covers, in the copy and in the original.
    copied_body: Vec<u8>,
    signed_body: Vec<u8>,
}

impl Leaf {
    pub fn new(original: &CertificateDer) -> Result<Self, Error> {
        Self::rewrite(original).map_err(|_| CertificateError::BadEncoding.into())
    }

    fn rewrite(original: &[u8]) -> der::Result<Self> {
        let [body, algorithm, signature] = Vec::<AnyRef>::from_der(original)?[..] else {
            return Err(Tag::Sequence.value_error().into());
        };
        let mut fields: Vec<AnyRef> = body.decode_as()?;
        if fields.first().is_some_and(|first| first.tag() != VERSION) {
            fields.insert(0, AnyRef::new(VERSION, VERSION_3)?);
        }
        let mut extensions = match fields.pop_if(|last| last.tag() == EXTENSIONS) {
            Some(field) => Vec::<Extension>::from_der(field.value())?,
            None => Vec::new(),
        };
        extensions.retain(|extension| extension.extn_id != BasicConstraints::OID);
        let encoded = extensions.to_der()?;
        if !extensions.is_empty() {
            fields.push(AnyRef::new(EXTENSIONS, &encoded)?);
        }
        let copied_body = fields.to_der()?;
        let copy = vec![AnyRef::from_der(&copied_body)?, algorithm, signature].to_der()?.into();
        Ok(Self { copy, copied_body, signed_body: body.to_der()? })
    }

    /// `algorithm`, for a chain that starts with the copy.
    pub fn adapt(
        &self,
        algorithm: &'static dyn SignatureVerificationAlgorithm,
    ) -> impl SignatureVerificationAlgorithm {
        Adapted { leaf: self, algorithm }
    }
}

#[derive(Debug)]
struct Adapted<'a> {
    leaf: &'a Leaf,
    algorithm: &'static dyn SignatureVerificationAlgorithm,
}

impl SignatureVerificationAlgorithm for Adapted<'_> {
    fn verify_signature(&self, key: &[u8], message: &[u8], signature: &[u8]) -> Result<(), InvalidSignature> {
        // No intermediate can pass for the copy: without basic constraints it would be no authority.
        let signed = if message == self.leaf.copied_body { &self.leaf.signed_body } else { message };
        self.algorithm.verify_signature(key, signed, signature)
    }

    fn public_key_alg_id(&self) -> AlgorithmIdentifier {
        self.algorithm.public_key_alg_id()
    }

    fn signature_alg_id(&self) -> AlgorithmIdentifier {
        self.algorithm.signature_alg_id()
    }
}

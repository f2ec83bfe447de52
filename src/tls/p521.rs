//! Keys and signatures on the curve P-521, which ring does not have.

use p521::SecretKey;
use p521::ecdsa::signature::Signer as _;
use p521::ecdsa::signature::hazmat::PrehashVerifier;
use p521::ecdsa::{DerSignature, Signature, SigningKey, VerifyingKey};
use p521::elliptic_curve::sec1::ToSec1Point;
use p521::pkcs8::DecodePrivateKey;
use rustls::pki_types::{
    AlgorithmIdentifier, InvalidSignature, PrivateKeyDer, SignatureVerificationAlgorithm,
    SubjectPublicKeyInfoDer, alg_id,
};
use rustls::sign::{self, Signer};
use rustls::{SignatureAlgorithm, SignatureScheme};
use sha2::{Digest, Sha256, Sha384, Sha512};

pub const SCHEME: SignatureScheme = SignatureScheme::ECDSA_NISTP521_SHA512;

#[derive(Clone, Debug)]
pub struct P521Key {
    key: SigningKey,
    public_key: SubjectPublicKeyInfoDer<'static>,
}

impl P521Key {
    /// `None` for a key of any other type.
    pub fn from_der(key: &PrivateKeyDer) -> Option<Self> {
        let secret = match key {
            PrivateKeyDer::Pkcs8(key) => SecretKey::from_pkcs8_der(key.secret_pkcs8_der()).ok()?,
            PrivateKeyDer::Sec1(key) => SecretKey::from_sec1_der(key.secret_sec1_der()).ok()?,
            _ => return None,
        };
        let public_key =
            sign::public_key_to_spki(&alg_id::ECDSA_P521, secret.public_key().to_sec1_point(false));
        Some(Self { key: secret.into(), public_key })
    }
}

impl sign::SigningKey for P521Key {
    fn choose_scheme(&self, offered: &[SignatureScheme]) -> Option<Box<dyn Signer>> {
        offered.contains(&SCHEME).then(|| Box::new(self.clone()) as _)
    }

    fn public_key(&self) -> Option<SubjectPublicKeyInfoDer<'_>> {
        Some(self.public_key.clone())
    }

    fn algorithm(&self) -> SignatureAlgorithm {
        SignatureAlgorithm::ECDSA
    }
}

impl Signer for P521Key {
    fn sign(&self, message: &[u8]) -> Result<Vec<u8>, rustls::Error> {
        let signature: DerSignature =
            self.key.try_sign(message).map_err(|error| rustls::Error::General(error.to_string()))?;
        Ok(signature.as_bytes().to_vec())
    }

    fn scheme(&self) -> SignatureScheme {
        SCHEME
    }
}

/// By the hash of the message.
#[derive(Debug)]
pub enum P521Signature {
    Sha256,
    Sha384,
    Sha512,
}

impl SignatureVerificationAlgorithm for P521Signature {
    fn verify_signature(&self, key: &[u8], message: &[u8], signature: &[u8]) -> Result<(), InvalidSignature> {
        // The same number in each case: the crate refuses a hash that is much shorter than the key.
        let mut hash = [0; 64];
        match self {
            Self::Sha256 => hash[32..].copy_from_slice(&Sha256::digest(message)),
            Self::Sha384 => hash[16..].copy_from_slice(&Sha384::digest(message)),
            Self::Sha512 => hash.copy_from_slice(&Sha512::digest(message)),
        }
        let key = VerifyingKey::from_sec1_bytes(key);
        key.and_then(|key| key.verify_prehash(&hash, &Signature::from_der(signature)?))
            .map_err(|_| InvalidSignature)
    }

    fn public_key_alg_id(&self) -> AlgorithmIdentifier {
        alg_id::ECDSA_P521
    }

    fn signature_alg_id(&self) -> AlgorithmIdentifier {
        match self {
            Self::Sha256 => alg_id::ECDSA_SHA256,
            Self::Sha384 => alg_id::ECDSA_SHA384,
            Self::Sha512 => alg_id::ECDSA_SHA512,
        }
    }
}

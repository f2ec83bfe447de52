//! Finds the certificates and keys in a PEM file, however it has been joined, pasted or saved.
//!
//! The usual readers pass over a block that they do not recognise, and quote what they cannot parse. Here
//! a block is read or refused, and an error gives its line but none of its bytes, which may be a key.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use memchr::memmem::find;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use x509_cert::der::asn1::{AnyRef, ObjectIdentifier};
use x509_cert::der::{self, Decode, Encode, Tag, TagNumber, Tagged};

const BEGIN: &[u8] = b"-----BEGIN ";
const END: &[u8] = b"-----END ";
const DASHES: &[u8] = b"-----";
/// Line ends that were written out, a byte order mark, a no-break space, and the quotes of a pasted string.
const FILLERS: [&[u8]; 6] = [b"\\n", b"\\r", "\u{feff}".as_bytes(), "\u{a0}".as_bytes(), b"\"", b"'"];
const ENCRYPTED: &str = "the key is encrypted; decrypt it with `openssl pkey`";

/// One end of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Client,
    Server,
}

struct PemBlock<'a> {
    line: usize,
    label: &'a [u8],
    body: &'a [u8],
}

impl PemBlock<'_> {
    fn error(&self, why: &str) -> String {
        format!("line {}: {why}", self.line)
    }

    fn decode(&self) -> Result<Vec<u8>, String> {
        STANDARD
            .decode(without_fillers(self.body))
            .map_err(|_| self.error("the block that begins here is not Base64"))
    }
}

fn without_fillers(mut text: &[u8]) -> Vec<u8> {
    let mut kept = Vec::new();
    while let [first, rest @ ..] = text {
        let after_filler = FILLERS.iter().find_map(|filler| text.strip_prefix(*filler));
        if after_filler.is_none() && !first.is_ascii_whitespace() {
            kept.push(*first);
        }
        text = after_filler.unwrap_or(rest);
    }
    kept
}

fn is_line_end(byte: &u8) -> bool {
    matches!(byte, b'\n' | b'\r')
}

/// Text between the blocks is passed over, and so are lines that start with `#`.
fn blocks(file: &[u8]) -> Result<Vec<PemBlock<'_>>, String> {
    let (mut blocks, mut rest, mut line) = (Vec::new(), file, 1);
    while !rest.is_empty() {
        let error = |why: &str| format!("line {line}: {why}");
        let text = &rest[..rest.iter().position(is_line_end).unwrap_or(rest.len())];
        let begin = find(text, BEGIN);
        let before = without_fillers(&text[..begin.unwrap_or(text.len())]);
        let mut taken = rest.len().min(text.len() + 1);
        if before.starts_with(b"#") && !(begin.is_some() && find(text, END).is_some()) {
            // A comment, unless a whole block follows it because line ends were lost.
        } else if before.windows(2).any(|pair| pair[0] == 0 && pair[1] != 0) {
            return Err(error("this is not text; save the file as PEM in UTF-8"));
        } else if find(&before, b"--END").is_some() {
            return Err(error("a block ends that has not begun"));
        } else if let Some(begin) = begin {
            if !before.is_empty() {
                return Err(error("there is text before -----BEGIN; put a line break between them"));
            }
            let (label, body, after) = split_block(&rest[begin + BEGIN.len()..])
                .ok_or_else(|| error("the block that begins here has no matching -----END line"))?;
            blocks.push(PemBlock { line, label, body });
            taken = rest.len() - after.len();
        } else if find(&before, b"BEGIN").is_some_and(|at| before[..at].ends_with(b"-") || !before.is_ascii())
        {
            return Err(error("-----BEGIN is misspelt; it has five plain dashes and one space"));
        }
        line += memchr::memchr_iter(b'\n', &rest[..taken]).count();
        rest = &rest[taken..];
    }
    Ok(blocks)
}

/// The label, the body, and what follows the block.
fn split_block(text: &[u8]) -> Option<(&[u8], &[u8], &[u8])> {
    let (label, rest) = text.split_at(find(text, DASHES)?);
    let rest = &rest[DASHES.len()..];
    let (body, rest) = rest.split_at(find(rest, DASHES)?);
    Some((label, body, rest.strip_prefix(END)?.strip_prefix(label)?.strip_prefix(DASHES)?))
}

/// `trusted_for` says whom they are to vouch for, if they are authorities.
pub fn certificates(file: &[u8], trusted_for: Option<Role>) -> Result<Vec<CertificateDer<'static>>, String> {
    let mut certificates = Vec::new();
    for block in blocks(file)? {
        match block.label {
            b"CERTIFICATE" | b"X509 CERTIFICATE" | b"TRUSTED CERTIFICATE" => {
                let (certificate, is_allowed) = split_trust(&block.decode()?, trusted_for)
                    .map_err(|_| block.error("the certificate that begins here is damaged"))?;
                if !is_allowed {
                    return Err(block.error("the trust settings of this certificate rule out its use here"));
                }
                certificates.push(certificate.into());
            }
            label
                if [&b" KEY"[..], b" PARAMETERS", b" REQUEST", b" CRL"]
                    .iter()
                    .any(|end| label.ends_with(end)) => {}
            _ => {
                return Err(block
                    .error("the block that begins here is of an unknown kind; convert it to certificates"));
            }
        }
    }
    if certificates.is_empty() { Err("it holds no PEM certificate".into()) } else { Ok(certificates) }
}

/// OpenSSL may follow a certificate with the uses for which it is trusted, and those for which it is rejected.
fn split_trust(bytes: &[u8], role: Option<Role>) -> der::Result<(Vec<u8>, bool)> {
    const REJECTED: Tag = Tag::ContextSpecific { constructed: true, number: TagNumber(0) };
    const ANY_USE: ObjectIdentifier = ObjectIdentifier::new_unwrap("2.5.29.37.0");
    const SERVER: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.3.6.1.5.5.7.3.1");
    const CLIENT: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.3.6.1.5.5.7.3.2");
    let (certificate, settings) = AnyRef::from_der_partial(bytes)?;
    let mut is_allowed = true;
    if let Some(role) = role.filter(|_| !settings.is_empty()) {
        let wanted = [ANY_USE, if role == Role::Client { CLIENT } else { SERVER }];
        for list in Vec::<AnyRef>::from_der(settings)? {
            if matches!(list.tag(), Tag::Sequence | REJECTED) {
                let uses: Vec<ObjectIdentifier> = AnyRef::new(Tag::Sequence, list.value())?.decode_as()?;
                is_allowed &= uses.iter().any(|listed| wanted.contains(listed)) == (list.tag() != REJECTED);
            }
        }
    }
    Ok((certificate.to_der()?, is_allowed))
}

/// The first in the file, which may also be a bare key in DER.
pub fn key(file: &[u8]) -> Result<PrivateKeyDer<'static>, String> {
    if let Ok(key) = PrivateKeyDer::try_from(file) {
        return Ok(key.clone_key());
    }
    let blocks = blocks(file)?;
    let block =
        blocks.iter().find(|block| block.label.ends_with(b"PRIVATE KEY")).ok_or("it holds no PEM key")?;
    if block.label.starts_with(b"ENCRYPTED") || find(block.body, b"Proc-Type:").is_some() {
        return Err(block.error(ENCRYPTED));
    }
    Ok(match block.label {
        b"RSA PRIVATE KEY" => PrivateKeyDer::Pkcs1(block.decode()?.into()),
        b"EC PRIVATE KEY" => PrivateKeyDer::Sec1(block.decode()?.into()),
        _ => PrivateKeyDer::Pkcs8(block.decode()?.into()),
    })
}

//! The names that a client's certificate gives it.

use x509_cert::Certificate;
use x509_cert::der::Decode;
use x509_cert::ext::pkix::SubjectAltName;
use x509_cert::ext::pkix::name::GeneralName;

/// Its common name, and then its alternative DNS names, mail addresses and URIs.
pub fn of(certificate: &[u8]) -> Vec<String> {
    let Ok(certificate) = Certificate::from_der(certificate) else { return Vec::new() };
    let facts = certificate.tbs_certificate();
    let common = facts.subject().common_name().ok().flatten().map(String::from);
    let alternatives = facts.get_extension::<SubjectAltName>().ok().flatten().map(|(_, names)| names.0);
    let alternatives = alternatives.into_iter().flatten().filter_map(|name| match name {
        GeneralName::DnsName(name)
        | GeneralName::Rfc822Name(name)
        | GeneralName::UniformResourceIdentifier(name) => Some(name.to_string()),
        _ => None,
    });
    common.into_iter().chain(alternatives).collect()
}

//! The checks of an X.509 certificate (RFC 5280) that Go makes and webpki leaves out.

use std::net::IpAddr;

use rustls::pki_types::UnixTime;
use x509_cert::Version;
use x509_cert::certificate::{CertificateInner, Raw};
use x509_cert::der::Decode;
use x509_cert::der::oid::AssociatedOid;
use x509_cert::der::oid::db::rfc5280::{ANY_EXTENDED_KEY_USAGE, ID_CE, ID_KP_CLIENT_AUTH};
use x509_cert::ext::pkix::name::GeneralName;
use x509_cert::ext::pkix::{BasicConstraints, ExtendedKeyUsage, KeyUsage, SubjectAltName};

/// The `Raw` profile accepts a serial number of any length, as Go does.
pub struct Certificate(CertificateInner<Raw>);

impl Certificate {
    /// Returns `None` if the certificate is malformed, or has a critical extension that is not one
    /// of the standard's.
    pub fn parse(der: &[u8]) -> Option<Self> {
        let certificate = CertificateInner::<Raw>::from_der(der).ok()?;
        let mut extensions = certificate.tbs_certificate().extensions().into_iter().flatten();
        let is_understood = extensions.all(|it| !it.critical || it.extn_id.starts_with(ID_CE));
        is_understood.then_some(Self(certificate))
    }

    /// Applies `check` to the extension `T`, or to `None` if the certificate lacks it. An extension
    /// that is malformed or repeated fails every check.
    fn check<'a, T: Decode<'a> + AssociatedOid>(
        &'a self,
        check: impl Fn(Option<T>) -> bool,
    ) -> bool {
        let extension = self.0.tbs_certificate().get_extension::<T>();
        extension.is_ok_and(|found| check(found.map(|(_is_critical, value)| value)))
    }

    /// What Go asks of each certificate in a client's chain: `isValid` and `checkChainForKeyUsage`
    /// in crypto/x509/verify.go.
    pub fn is_valid_for_clients(&self, now: UnixTime) -> bool {
        let validity = self.0.tbs_certificate().validity();
        let [from, until] =
            [validity.not_before, validity.not_after].map(|it| it.to_unix_duration().as_secs());
        let is_for_clients = |ExtendedKeyUsage(usages)| {
            usages.contains(&ID_KP_CLIENT_AUTH) || usages.contains(&ANY_EXTENDED_KEY_USAGE)
        };
        (from..=until).contains(&now.as_secs()) && self.check(|it| it.is_none_or(is_for_clients))
    }

    /// Whether this certificate may head a chain with so many `intermediates` above the client's
    /// certificate. Follows `CheckSignatureFrom` in Go's crypto/x509/x509.go.
    pub fn may_issue(&self, intermediates: usize) -> bool {
        // A version 1 certificate has no extensions, so it cannot be marked as a CA's.
        let is_version_1 = self.0.tbs_certificate().version() == Version::V1;
        let allows_chain = |it: BasicConstraints| {
            it.ca && it.path_len_constraint.is_none_or(|most| intermediates <= most.into())
        };
        self.check(|constraints| constraints.map_or(is_version_1, allows_chain))
            && self.check(|usage: Option<KeyUsage>| usage.is_none_or(|it| it.key_cert_sign()))
    }

    /// Names must match exactly: a wildcard in the certificate is not expanded.
    pub fn has_alternative_name(&self, wanted: &str) -> bool {
        use GeneralName::{DnsName, Rfc822Name, UniformResourceIdentifier};
        let is_wanted = |name: &GeneralName| match (wanted.parse::<IpAddr>(), name) {
            (Ok(address), name) => *name == address.into(),
            (_, DnsName(text) | Rfc822Name(text) | UniformResourceIdentifier(text)) => {
                text.as_str() == wanted
            }
            _ => false,
        };
        self.check(|names| names.is_some_and(|SubjectAltName(all)| all.iter().any(is_wanted)))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn damage_never_panics_and_a_cut_is_refused(at: prop::sample::Index, byte: u8) {
            let whole = rcgen::generate_simple_self_signed(["prom".to_owned()]).unwrap();
            let mut der = whole.cert.der().to_vec();
            prop_assert!(Certificate::parse(&der).unwrap().has_alternative_name("prom"));
            let at = at.index(der.len());
            prop_assert!(Certificate::parse(&der[..at]).is_none());
            der[at] = byte;
            if let Some(damaged) = Certificate::parse(&der) {
                damaged.is_valid_for_clients(UnixTime::now());
                damaged.may_issue(0);
                damaged.has_alternative_name("prom");
            }
        }
    }
}

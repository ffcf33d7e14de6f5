//! The parts of an X.509 certificate (RFC 5280) that Go checks and webpki does not give out.

use std::net::IpAddr;
use std::time::{Duration, UNIX_EPOCH};

use rustls::pki_types::UnixTime;
use yasna::models::TaggedDerValue;
use yasna::tags::TAG_UTCTIME;
use yasna::{Tag, parse_der};

const ID_CE: [u64; 3] = [2, 5, 29];
const KEY_USAGE: u64 = 15;
const SUBJECT_ALT_NAME: u64 = 17;
const BASIC_CONSTRAINTS: u64 = 19;
const EXTENDED_KEY_USAGE: u64 = 37;
const KEY_CERT_SIGN: u8 = 0b100;
/// `id-kp-clientAuth` and `anyExtendedKeyUsage`.
const CLIENT_USAGES: [&[u64]; 2] = [&[1, 3, 6, 1, 5, 5, 7, 3, 2], &[2, 5, 29, 37, 0]];

pub struct Certificate {
    /// Both as `YYYYMMDDhhmmssZ`, which sorts by time.
    not_before: String,
    not_after: String,
    is_authority: bool,
    signs_certificates: bool,
    max_intermediates: Option<u64>,
    is_for_clients: bool,
    alternative_names: Vec<TaggedDerValue>,
}

impl Certificate {
    /// `None` if it is malformed, or has a critical extension that is not a standard one.
    pub fn parse(der: &[u8]) -> Option<Self> {
        let fields = elements(elements(der)?.first()?)?;
        let explicit = |number| {
            fields.iter().filter_map(|it| tagged(it)).find(|it| it.tag() == Tag::context(number))
        };
        let is_version_1 = explicit(0).is_none();
        let validity = elements(fields.get(if is_version_1 { 3 } else { 4 })?)?;
        let mut certificate = Self {
            not_before: time(validity.first()?)?,
            not_after: time(validity.get(1)?)?,
            // Version 1 has no extension to say so.
            is_authority: is_version_1,
            signs_certificates: true,
            max_intermediates: None,
            is_for_clients: true,
            alternative_names: Vec::new(),
        };
        if let Some(extensions) = explicit(3) {
            elements(extensions.value())?
                .iter()
                .try_for_each(|it| certificate.read_extension(it))?;
        }
        Some(certificate)
    }

    fn read_extension(&mut self, der: &[u8]) -> Option<()> {
        let fields = elements(der)?;
        let is_critical = boolean(fields.get(1)?) == Some(true);
        let value = tagged(fields.last()?)?;
        let value = value.value();
        match oid(fields.first()?).unwrap_or_default().strip_prefix(&ID_CE) {
            Some([KEY_USAGE]) => {
                self.signs_certificates = tagged(value)?.value().get(1)? & KEY_CERT_SIGN != 0;
            }
            Some([SUBJECT_ALT_NAME]) => {
                self.alternative_names =
                    elements(value)?.iter().filter_map(|it| tagged(it)).collect();
            }
            Some([BASIC_CONSTRAINTS]) => {
                let constraints = elements(value)?;
                self.is_authority = constraints.first().and_then(|it| boolean(it)) == Some(true);
                self.max_intermediates =
                    constraints.get(1).and_then(|it| parse_der(it, |it| it.read_u64()).ok());
            }
            Some([EXTENDED_KEY_USAGE]) => {
                let usages = elements(value)?;
                let mut usages = usages.iter().filter_map(|it| oid(it));
                self.is_for_clients = usages.any(|usage| CLIENT_USAGES.contains(&&usage[..]));
            }
            None if is_critical => return None,
            _ => {}
        }
        Some(())
    }

    /// What Go asks of each certificate in a client's chain: `isValid` and `checkChainForKeyUsage`
    /// in crypto/x509/verify.go.
    pub fn is_valid_for_clients(&self, now: UnixTime) -> bool {
        let now =
            humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_secs(now.as_secs()));
        let now = now.to_string().replace(['-', 'T', ':'], "");
        self.is_for_clients && self.not_before <= now && now <= self.not_after
    }

    /// With this many certificates between it and the client's. As `CheckSignatureFrom` in Go's
    /// crypto/x509/x509.go.
    pub fn may_issue(&self, intermediates: usize) -> bool {
        self.is_authority
            && self.signs_certificates
            && self.max_intermediates.is_none_or(|most| intermediates as u64 <= most)
    }

    /// An exact match: a wildcard in the certificate stands only for itself.
    pub fn has_alternative_name(&self, wanted: &str) -> bool {
        const EMAIL_DNS_AND_URI: [u64; 3] = [1, 2, 6];
        const IP_ADDRESS: u64 = 7;
        self.alternative_names.iter().any(|name| match wanted.parse() {
            Ok(IpAddr::V4(ip)) if name.tag() == Tag::context(IP_ADDRESS) => {
                name.value() == ip.octets()
            }
            Ok(IpAddr::V6(ip)) if name.tag() == Tag::context(IP_ADDRESS) => {
                name.value() == ip.octets()
            }
            Ok(_) => false,
            Err(_) => {
                EMAIL_DNS_AND_URI.map(Tag::context).contains(&name.tag())
                    && name.value() == wanted.as_bytes()
            }
        })
    }
}

/// The encoded elements of a SEQUENCE.
fn elements(der: &[u8]) -> Option<Vec<Vec<u8>>> {
    parse_der(der, |sequence| sequence.collect_sequence_of(|it| it.read_der())).ok()
}

fn tagged(der: &[u8]) -> Option<TaggedDerValue> {
    parse_der(der, |it| it.read_tagged_der()).ok()
}

fn boolean(der: &[u8]) -> Option<bool> {
    parse_der(der, |it| it.read_bool()).ok()
}

fn oid(der: &[u8]) -> Option<Vec<u64>> {
    parse_der(der, |it| it.read_oid()).ok().map(|oid| oid.components().clone())
}

/// Two-digit years run from 1950 to 2049.
fn time(der: &[u8]) -> Option<String> {
    let time = tagged(der)?;
    let text = str::from_utf8(time.value()).ok()?;
    let century = match time.tag() {
        TAG_UTCTIME if text < "50" => "20",
        TAG_UTCTIME => "19",
        _ => "",
    };
    Some(format!("{century}{text}")).filter(|it| it.len() == 15 && it.ends_with('Z'))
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
            Certificate::parse(&der);
        }
    }
}

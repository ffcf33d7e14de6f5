//! `tls_server_config`: from the toolkit's options, which are Go's, to a TLS acceptor.

use std::io;
use std::net::IpAddr;
use std::path::Path;
use std::sync::Arc;

use rustls::crypto::{CryptoProvider, ring};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::server::danger::ClientCertVerifier;
use rustls::server::{NoServerSessionStorage, WebPkiClientVerifier};
use rustls::{RootCertStore, ServerConfig, SupportedProtocolVersion, version};
use serde::Deserialize;
use tokio::net::TcpStream;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

const REQUIRED: &str = "RequireAndVerifyClientCert";

#[derive(Default, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields)]
pub struct TlsSection {
    cert: String,
    cert_file: String,
    key: String,
    key_file: String,
    client_ca: String,
    client_ca_file: String,
    client_auth_type: String,
    client_allowed_sans: Option<Vec<String>>,
    min_version: Option<Version>,
    max_version: Option<Version>,
    cipher_suites: Vec<String>,
    prefer_server_cipher_suites: Option<bool>,
    curve_preferences: Vec<Curve>,
}

#[derive(Clone, Copy, Deserialize, PartialEq, PartialOrd)]
#[serde(rename_all = "UPPERCASE")]
enum Version {
    Tls12,
    Tls13,
}

#[derive(Clone, Copy, Deserialize, PartialEq)]
enum Curve {
    X25519,
    #[serde(rename = "CurveP256")]
    P256,
    #[serde(rename = "CurveP384")]
    P384,
}

pub struct Tls {
    acceptor: TlsAcceptor,
    requires_certificate: bool,
    allowed_sans: Option<Vec<String>>,
}

/// How much is asked of a client, the least first.
#[derive(PartialEq, PartialOrd)]
pub enum ClientCheck {
    Nothing,
    Certificate,
    CertificateAndName,
}

impl Tls {
    pub fn client_check(&self) -> ClientCheck {
        match self.allowed_sans {
            Some(_) => ClientCheck::CertificateAndName,
            None if self.requires_certificate => ClientCheck::Certificate,
            None => ClientCheck::Nothing,
        }
    }

    pub async fn accept(&self, stream: TcpStream) -> io::Result<TlsStream<TcpStream>> {
        let stream = self.acceptor.accept(stream).await?;
        if let Some(allowed) = &self.allowed_sans {
            let certificate = stream.get_ref().1.peer_certificates().and_then(<[_]>::first);
            if !certificate.is_some_and(|der| allowed.iter().any(|san| has_san(der, san))) {
                return Err(io::Error::other("its certificate has none of client_allowed_sans"));
            }
        }
        Ok(stream)
    }
}

/// An exact match: a wildcard in the certificate stands only for itself.
fn has_san(der: &CertificateDer, san: &str) -> bool {
    let Ok(certificate) = webpki::EndEntityCert::try_from(der) else { return false };
    match san.parse::<IpAddr>() {
        Ok(ip) => certificate.verify_is_valid_for_subject_name(&ServerName::from(ip)).is_ok(),
        Err(_) => {
            certificate.valid_dns_names().chain(certificate.valid_uri_names()).any(|own| own == san)
        }
    }
}

impl TlsSection {
    /// An error starts with the key at fault. Relative paths start at `directory`.
    pub fn build(self, directory: &Path) -> Result<Option<Tls>, String> {
        if self == Self::default() {
            return Ok(None);
        }
        let provider = Arc::new(self.provider()?);
        let builder = ServerConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&self.versions()?)
            .map_err(|error| format!("cipher_suites: {error}"))?
            .with_client_cert_verifier(self.client_verifier(directory, provider)?);

        let chain = pem("cert", &self.cert, &self.cert_file, directory)?;
        let chain = certificates("cert", &chain.ok_or("cert_file: missing")?)?;
        let key = pem("key", &self.key, &self.key_file, directory)?.ok_or("key_file: missing")?;
        let key = PrivateKeyDer::from_pem_slice(&key)
            .map_err(|_| "key: no unencrypted private key in PEM form")?;
        let mut config = builder
            .with_single_cert(chain, key)
            .map_err(|error| format!("key: cannot be used with the certificate: {error}"))?;
        config.ignore_client_order = self.prefer_server_cipher_suites.unwrap_or(true);
        // Scrapers keep their connection, so sessions would only take up memory.
        config.session_storage = Arc::new(NoServerSessionStorage {});
        config.send_tls13_tickets = 0;
        Ok(Some(Tls {
            acceptor: Arc::new(config).into(),
            requires_certificate: self.client_auth_type == REQUIRED,
            allowed_sans: self.client_allowed_sans,
        }))
    }

    fn versions(&self) -> Result<Vec<&'static SupportedProtocolVersion>, String> {
        let range =
            self.min_version.unwrap_or(Version::Tls12)..=self.max_version.unwrap_or(Version::Tls13);
        if range.is_empty() {
            return Err("min_version: above max_version".into());
        }
        let all = [(Version::Tls13, &version::TLS13), (Version::Tls12, &version::TLS12)];
        Ok(all.into_iter().filter(|(name, _)| range.contains(name)).map(|(_, it)| it).collect())
    }

    fn provider(&self) -> Result<CryptoProvider, String> {
        #[expect(deprecated, reason = "the post-quantum provider is a far larger C library")]
        let mut provider = ring::default_provider();
        if !self.cipher_suites.is_empty() {
            // As in Go, the list chooses among the suites of TLS 1.2 only.
            provider.cipher_suites.retain(|suite| suite.tls13().is_some());
        }
        for name in &self.cipher_suites {
            let is_named = |suite: &&rustls::SupportedCipherSuite| {
                suite.suite().as_str().is_some_and(|own| own.replace("TLS13_", "TLS_") == *name)
            };
            let suite = ring::ALL_CIPHER_SUITES.iter().find(is_named).ok_or_else(|| {
                format!("cipher_suites: {name} is not supported; ECDHE with GCM or ChaCha20 is")
            })?;
            if !provider.cipher_suites.contains(suite) {
                provider.cipher_suites.push(*suite);
            }
        }
        if !self.curve_preferences.is_empty() {
            let group = |curve: &Curve| match curve {
                Curve::X25519 => ring::kx_group::X25519,
                Curve::P256 => ring::kx_group::SECP256R1,
                Curve::P384 => ring::kx_group::SECP384R1,
            };
            provider.kx_groups = self.curve_preferences.iter().map(group).collect();
        }
        Ok(provider)
    }

    fn client_verifier(
        &self,
        directory: &Path,
        provider: Arc<CryptoProvider>,
    ) -> Result<Arc<dyn ClientCertVerifier>, String> {
        let policy = self.client_auth_type.as_str();
        if let Some(sans) = &self.client_allowed_sans {
            if policy != REQUIRED {
                return Err(format!("client_allowed_sans: needs client_auth_type {REQUIRED}"));
            }
            if let Some(san) = sans.iter().find(|san| san.contains('@') && !san.contains(':')) {
                return Err(format!("client_allowed_sans: {san}: e-mail SANs are not supported"));
            }
        }
        let authorities = pem("client_ca", &self.client_ca, &self.client_ca_file, directory)?;
        let authorities = match (policy, authorities) {
            ("" | "NoClientCert", None) => return Ok(WebPkiClientVerifier::no_client_auth()),
            ("" | "NoClientCert", Some(_)) => {
                return Err("client_ca: has no effect without a client_auth_type".into());
            }
            (REQUIRED | "VerifyClientCertIfGiven", authorities) => {
                authorities.ok_or("client_ca_file: missing")?
            }
            _ => {
                return Err(format!(
                    "client_auth_type: {policy} is not supported; \
                     NoClientCert, VerifyClientCertIfGiven and {REQUIRED} are"
                ));
            }
        };
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(certificates("client_ca", &authorities)?);
        let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), provider);
        let verifier = if policy == REQUIRED { verifier } else { verifier.allow_unauthenticated() };
        verifier.build().map_err(|error| format!("client_ca: {error}"))
    }
}

/// The text that `key` holds, or that of the file which `key_file` names.
fn pem(key: &str, inline: &str, file: &str, directory: &Path) -> Result<Option<Vec<u8>>, String> {
    match (inline, file) {
        ("", "") => Ok(None),
        (inline, "") => Ok(Some(inline.into())),
        ("", file) => {
            let path = directory.join(file);
            let read = std::fs::read(&path);
            read.map(Some).map_err(|error| format!("{key}_file: {}: {error}", path.display()))
        }
        _ => Err(format!("{key}: give {key} or {key}_file, not both")),
    }
}

fn certificates(key: &str, pem: &[u8]) -> Result<Vec<CertificateDer<'static>>, String> {
    match CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>() {
        Ok(found) if !found.is_empty() => Ok(found),
        _ => Err(format!("{key}: no certificate in PEM form")),
    }
}

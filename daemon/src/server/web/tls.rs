//! Builds a TLS acceptor from the section `tls_server_config`, whose options are those of Go.

use std::io;
use std::path::Path;
use std::sync::Arc;

use rustls::crypto::{CryptoProvider, ring};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::danger::ClientCertVerifier;
use rustls::server::{NoClientAuth, NoServerSessionStorage};
use rustls::{ServerConfig, SupportedProtocolVersion, version};
use serde::Deserialize;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

use super::clients::{Authorities, ClientVerifier};
use super::yaml::{Flag, or_empty};

const USE_HTTPS: &[u8] = b"HTTP/1.0 400 Bad Request\r\n\r\nerror: this port speaks HTTPS\n";

/// The cipher suites that Go's `tls.CipherSuites` lists or once listed, and that rustls lacks.
const LEGACY_SUITES: [&str; 8] = [
    "TLS_ECDHE_ECDSA_WITH_AES_128_CBC_SHA",
    "TLS_ECDHE_ECDSA_WITH_AES_256_CBC_SHA",
    "TLS_ECDHE_RSA_WITH_AES_128_CBC_SHA",
    "TLS_ECDHE_RSA_WITH_AES_256_CBC_SHA",
    "TLS_RSA_WITH_AES_128_CBC_SHA",
    "TLS_RSA_WITH_AES_256_CBC_SHA",
    "TLS_RSA_WITH_AES_128_GCM_SHA256",
    "TLS_RSA_WITH_AES_256_GCM_SHA384",
];

#[derive(Default, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields)]
pub struct TlsSection {
    #[serde(deserialize_with = "or_empty")]
    cert: String,
    #[serde(deserialize_with = "or_empty")]
    cert_file: String,
    #[serde(deserialize_with = "or_empty")]
    key: String,
    #[serde(deserialize_with = "or_empty")]
    key_file: String,
    #[serde(deserialize_with = "or_empty")]
    client_ca: String,
    #[serde(deserialize_with = "or_empty")]
    client_ca_file: String,
    #[serde(deserialize_with = "or_empty")]
    client_auth_type: String,
    client_allowed_sans: Option<Vec<String>>,
    min_version: Option<Version>,
    max_version: Option<Version>,
    #[serde(deserialize_with = "or_empty")]
    cipher_suites: Vec<String>,
    prefer_server_cipher_suites: Option<Flag>,
    #[serde(deserialize_with = "or_empty")]
    curve_preferences: Vec<Curve>,
}

#[derive(Clone, Copy, Deserialize, PartialEq, PartialOrd)]
#[serde(rename_all = "UPPERCASE")]
enum Version {
    Tls10,
    Tls11,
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
    #[serde(rename = "CurveP521")]
    P521,
}

/// What `client_auth_type` means.
#[derive(Clone, Copy)]
struct ClientAuth {
    requires: bool,
    verifies: bool,
}

/// Who must have issued a client's certificate, ordered from the weakest requirement to the
/// strictest.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Issuer {
    Anyone,
    SystemAuthority,
    ClientCa,
}

pub struct Tls {
    acceptor: TlsAcceptor,
    /// Who must have issued a client's certificate, or `None` if a client needs no certificate.
    required_issuer: Option<Issuer>,
    checks_names: bool,
}

impl Tls {
    /// Whether one of the checks that `old` makes of clients is gone or weaker.
    pub fn asks_less_than(&self, old: &Self) -> bool {
        self.required_issuer < old.required_issuer || old.checks_names && !self.checks_names
    }

    pub async fn accept(&self, mut stream: TcpStream) -> io::Result<TlsStream<TcpStream>> {
        // Detect plain HTTP: an HTTP method starts with a capital letter, and no TLS record does.
        let mut first = [0];
        stream.peek(&mut first).await?;
        if first[0].is_ascii_uppercase() {
            // Closing with the request unread would reset the connection.
            let _request = stream.read(&mut [0; 4096]).await?;
            stream.write_all(USE_HTTPS).await?;
            return Err(io::Error::other("it spoke plain HTTP"));
        }
        self.acceptor.accept(stream).await
    }
}

impl TlsSection {
    /// Follows `ConfigToTLSConfig` in the toolkit's web/tls_config.go. An error starts with the key
    /// at fault. Relative paths start at `directory`.
    pub fn build(
        self,
        directory: &Path,
        warnings: &mut Vec<String>,
    ) -> Result<Option<Tls>, String> {
        if !self.turns_tls_on() {
            if self != Self::default() {
                warnings.push("TLS is off: tls_server_config has no cert_file".into());
            }
            return Ok(None);
        }
        let provider = Arc::new(self.provider(warnings)?);
        let policy = self.policy()?;
        let required_issuer = self.required_issuer(policy, warnings);
        let builder = ServerConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&self.versions(warnings)?)
            .map_err(|_| "cipher_suites: none is supported; ECDHE with GCM or ChaCha20 is")?
            .with_client_cert_verifier(self.client_verifier(policy, directory, &provider)?);

        let chain = Pem::read("cert", &self.cert, &self.cert_file, directory)?;
        let chain = chain.ok_or("cert_file: missing")?.certificates()?;
        let key = Pem::read("key", &self.key, &self.key_file, directory)?;
        let key = key.ok_or("key_file: missing")?.private_key()?;
        let mut config = builder
            .with_single_cert(chain, key)
            .map_err(|error| format!("key: cannot be used with the certificate: {error}"))?;
        config.ignore_client_order = self.prefer_server_cipher_suites != Some(Flag(false));
        // Scrapers keep their connection open, so session resumption would only take up memory.
        config.session_storage = Arc::new(NoServerSessionStorage {});
        config.send_tls13_tickets = 0;
        let checks_names = self.client_allowed_sans.is_some();
        Ok(Some(Tls { acceptor: Arc::new(config).into(), required_issuer, checks_names }))
    }

    /// Follows the toolkit's `IsEnabled`, except that `client_allowed_sans` also turns TLS on,
    /// because ignoring that key would let everyone in.
    fn turns_tls_on(&self) -> bool {
        let keys = [&self.cert, &self.cert_file, &self.key, &self.key_file, &self.client_auth_type];
        keys.iter().any(|it| !it.is_empty())
            || self.has_client_ca()
            || self.client_allowed_sans.is_some()
    }

    fn has_client_ca(&self) -> bool {
        !self.client_ca.is_empty() || !self.client_ca_file.is_empty()
    }

    fn versions(
        &self,
        warnings: &mut Vec<String>,
    ) -> Result<Vec<&'static SupportedProtocolVersion>, String> {
        let range =
            self.min_version.unwrap_or(Version::Tls12)..=self.max_version.unwrap_or(Version::Tls13);
        if *range.end() < Version::Tls12 {
            return Err("max_version: nothing below TLS12 is supported".into());
        }
        if range.is_empty() {
            return Err("min_version: above max_version".into());
        }
        if *range.start() < Version::Tls12 {
            warnings.push("min_version: nothing below TLS12 is offered".into());
        }
        let all = [(Version::Tls13, &version::TLS13), (Version::Tls12, &version::TLS12)];
        Ok(all.into_iter().filter(|(name, _)| range.contains(name)).map(|(_, it)| it).collect())
    }

    /// Offers only the listed cipher suites and curves, as far as rustls supports them.
    fn provider(&self, warnings: &mut Vec<String>) -> Result<CryptoProvider, String> {
        let mut provider = crate::http::tls::provider();
        if !self.cipher_suites.is_empty() {
            // As in Go, the list chooses among the suites of TLS 1.2 only.
            provider.cipher_suites.retain(|suite| suite.tls13().is_some());
        }
        for name in &self.cipher_suites {
            let is_named = |suite: &&rustls::SupportedCipherSuite| {
                suite.suite().as_str().is_some_and(|own| own.replace("TLS13_", "TLS_") == *name)
            };
            match ring::ALL_CIPHER_SUITES.iter().find(is_named) {
                Some(suite) if provider.cipher_suites.contains(suite) => {}
                Some(suite) => provider.cipher_suites.push(*suite),
                None if LEGACY_SUITES.contains(&name.as_str()) => {
                    warnings.push(format!("cipher_suites: {name} is not offered"));
                }
                None => return Err(format!("cipher_suites: {name} is unknown")),
            }
        }
        if !self.curve_preferences.is_empty() {
            let group = |curve: &Curve| match curve {
                Curve::X25519 => Some(ring::kx_group::X25519),
                Curve::P256 => Some(ring::kx_group::SECP256R1),
                Curve::P384 => Some(ring::kx_group::SECP384R1),
                Curve::P521 => None,
            };
            provider.kx_groups = self.curve_preferences.iter().filter_map(group).collect();
            if provider.kx_groups.is_empty() {
                return Err("curve_preferences: CurveP521 is not supported; \
                            add X25519, CurveP256 or CurveP384"
                    .into());
            }
            if self.curve_preferences.contains(&Curve::P521) {
                warnings.push("curve_preferences: CurveP521 is not offered".into());
            }
        }
        Ok(provider)
    }

    /// Returns `None` if clients are not asked for a certificate.
    fn policy(&self) -> Result<Option<ClientAuth>, String> {
        let (requires, verifies) = match self.client_auth_type.as_str() {
            "" | "NoClientCert" if self.has_client_ca() => {
                return Err("client_ca: has no effect without a client_auth_type".into());
            }
            "" | "NoClientCert" if self.client_allowed_sans.is_some() => {
                return Err("client_allowed_sans: has no effect without a client_auth_type, \
                            such as RequireAndVerifyClientCert"
                    .into());
            }
            "" | "NoClientCert" => return Ok(None),
            "RequestClientCert" => (false, false),
            "RequireAnyClientCert" | "RequireClientCert" => (true, false),
            "VerifyClientCertIfGiven" => (false, true),
            "RequireAndVerifyClientCert" => (true, true),
            other => {
                return Err(format!(
                    "client_auth_type: {other} is not NoClientCert, RequestClientCert, \
                     RequireAnyClientCert, VerifyClientCertIfGiven or RequireAndVerifyClientCert"
                ));
            }
        };
        // `client_allowed_sans` makes a certificate mandatory: without one, a client has no allowed
        // name.
        Ok(Some(ClientAuth { requires: requires || self.client_allowed_sans.is_some(), verifies }))
    }

    fn required_issuer(
        &self,
        policy: Option<ClientAuth>,
        warnings: &mut Vec<String>,
    ) -> Option<Issuer> {
        let (issuer, warning) = match policy.filter(|it| it.requires)?.verifies {
            true if self.has_client_ca() => return Some(Issuer::ClientCa),
            true => (
                Issuer::SystemAuthority,
                "with no client_ca_file trusts all of the system's authorities",
            ),
            false => (Issuer::Anyone, "accepts a certificate that anyone has made"),
        };
        warnings.push(format!("client_auth_type: {} {warning}", self.client_auth_type));
        Some(issuer)
    }

    fn client_verifier(
        &self,
        policy: Option<ClientAuth>,
        directory: &Path,
        provider: &CryptoProvider,
    ) -> Result<Arc<dyn ClientCertVerifier>, String> {
        let Some(policy) = policy else { return Ok(Arc::new(NoClientAuth)) };
        let listed = Pem::read("client_ca", &self.client_ca, &self.client_ca_file, directory)?;
        let listed = listed.as_ref().map(Pem::authorities).transpose()?;
        Ok(Arc::new(ClientVerifier {
            requires_certificate: policy.requires,
            allowed_sans: self.client_allowed_sans.clone(),
            hints: listed.iter().flat_map(Authorities::subjects).collect(),
            authorities: policy
                .verifies
                .then(|| listed.map_or_else(Authorities::of_the_system, Arc::new)),
            algorithms: provider.signature_verification_algorithms,
        }))
    }
}

struct Pem {
    /// For error messages: the YAML key that the text came from, and the file's path if there is
    /// one.
    origin: String,
    text: String,
}

impl Pem {
    /// If both are given, the file named by `KEY_file` is used, and not the inline text of `KEY`.
    fn read(key: &str, inline: &str, file: &str, directory: &Path) -> Result<Option<Self>, String> {
        if file.is_empty() {
            let pem = Self { origin: key.into(), text: inline.into() };
            return Ok((!inline.is_empty()).then_some(pem));
        }
        let path = directory.join(file);
        let text =
            crate::text::file::read(&path).map_err(|error| format!("{key}_file: {error}"))?;
        Ok(Some(Self { origin: format!("{key}_file: {}", path.display()), text }))
    }

    fn certificates(&self) -> Result<Vec<CertificateDer<'static>>, String> {
        match CertificateDer::pem_slice_iter(self.text.as_bytes()).collect::<Result<Vec<_>, _>>() {
            Ok(found) if !found.is_empty() => Ok(found),
            Ok(_) => Err(format!("{}: no certificate in PEM form", self.origin)),
            Err(_) => Err(format!("{}: a PEM block is damaged or cut short", self.origin)),
        }
    }

    fn authorities(&self) -> Result<Authorities, String> {
        let authorities = Authorities::new(self.certificates()?);
        match authorities.subjects().is_empty() {
            true => Err(format!("{}: none of its certificates can be parsed", self.origin)),
            false => Ok(authorities),
        }
    }

    fn private_key(&self) -> Result<PrivateKeyDer<'static>, String> {
        PrivateKeyDer::from_pem_slice(self.text.as_bytes())
            .map_err(|_| format!("{}: no unencrypted private key in PEM form", self.origin))
    }
}

//! The client's TLS settings: the certificates that it trusts, and the one that it presents.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{Resumption, WebPkiServerVerifier, verify_server_name};
use rustls::crypto::{CryptoProvider, ring};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, ClientConfig, DigitallySignedStruct, Error, SignatureScheme};
use tokio_rustls::TlsConnector;

use crate::text;

#[derive(Debug, Default)]
pub struct Options {
    /// Whether TLS was asked for explicitly. Setting any other field also turns it on.
    pub enabled: bool,
    /// The certificates to trust, or `None` for the system's.
    pub ca_file: Option<PathBuf>,
    /// The files of the client's certificate and of its key.
    pub identity: Option<(PathBuf, PathBuf)>,
    pub server_name: Option<ServerName<'static>>,
}

pub fn server_name(host: &str) -> Result<ServerName<'static>, String> {
    ServerName::try_from(host.to_owned()).map_err(|error| error.to_string())
}

impl Options {
    pub const fn wanted(&self) -> bool {
        self.enabled
            || self.ca_file.is_some()
            || self.identity.is_some()
            || self.server_name.is_some()
    }

    pub fn connector(&self) -> Result<TlsConnector, String> {
        let verifier = Arc::new(match &self.ca_file {
            Some(file) => ServerVerifier::trusting(certificates(file)?)
                .map_err(|error| format!("{}: {error}", file.display()))?,
            None => ServerVerifier::trusting(system_certificates()?)?,
        });
        let builder = ClientConfig::builder_with_provider(provider().into())
            .with_safe_default_protocol_versions()
            .map_err(|error| error.to_string())?
            .dangerous()
            .with_custom_certificate_verifier(verifier);
        let mut config = match &self.identity {
            None => builder.with_no_client_auth(),
            Some((cert_file, key_file)) => {
                let key = PrivateKeyDer::from_pem_slice(text::file::read(key_file)?.as_bytes())
                    .map_err(|error| format!("{}: no private key: {error}", key_file.display()))?;
                builder
                    .with_client_auth_cert(certificates(cert_file)?, key)
                    .map_err(|error| format!("{}: {error}", key_file.display()))?
            }
        };
        // Each host is asked only once, so a stored session would never be resumed.
        config.resumption = Resumption::disabled();
        Ok(Arc::new(config).into())
    }
}

#[expect(deprecated, reason = "the post-quantum provider is a far larger C library")]
pub fn provider() -> CryptoProvider {
    ring::default_provider()
}

/// Files that this user cannot read are skipped, as long as some certificate is found.
fn system_certificates() -> Result<Vec<CertificateDer<'static>>, String> {
    let found = rustls_native_certs::load_native_certs();
    if found.certs.is_empty() {
        let cause = found.errors.first().map_or_else(String::new, |error| format!(" ({error})"));
        return Err(format!("this system has no CA certificates{cause}: give --tls.ca-file"));
    }
    Ok(found.certs)
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, String> {
    let pem = text::file::read(path)?;
    match CertificateDer::pem_slice_iter(pem.as_bytes()).collect::<Result<Vec<_>, _>>() {
        Ok(found) if found.is_empty() => Err(format!("{}: no PEM certificate", path.display())),
        found => found.map_err(|error| format!("{}: {error}", path.display())),
    }
}

/// Makes webpki's checks, except that a server may present one of the trusted certificates itself.
/// `openssl req -x509` marks its certificates as a CA's, which webpki refuses from a server but
/// Prometheus and curl accept.
#[derive(Debug)]
struct ServerVerifier {
    webpki: Arc<WebPkiServerVerifier>,
    trusted: Vec<CertificateDer<'static>>,
}

impl ServerVerifier {
    fn trusting(trusted: Vec<CertificateDer<'static>>) -> Result<Self, String> {
        let mut roots = rustls::RootCertStore::empty();
        roots.add_parsable_certificates(trusted.iter().cloned());
        let webpki =
            WebPkiServerVerifier::builder_with_provider(roots.into(), provider().into()).build();
        Ok(Self { webpki: webpki.map_err(|error| error.to_string())?, trusted })
    }
}

impl ServerCertVerifier for ServerVerifier {
    fn verify_server_cert(
        &self,
        presented: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        match self.webpki.verify_server_cert(presented, chain, name, ocsp, now) {
            // webpki returns `Other` for a server's certificate that is marked as a CA's. It checks
            // the dates before that mark, so an expired certificate does not get here.
            Err(Error::InvalidCertificate(CertificateError::Other(_)))
                if self.trusted.contains(presented) =>
            {
                verify_server_name(&ParsedCertificate::try_from(presented)?, name)?;
                Ok(ServerCertVerified::assertion())
            }
            verdict => verdict,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.webpki.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.webpki.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.webpki.supported_verify_schemes()
    }
}

//! Decides which client certificates are accepted. The exporter toolkit leaves this to Go, so this
//! file follows `processCertsFromClient` in Go's crypto/tls/handshake_server.go.

use std::sync::{Arc, LazyLock};

use rustls::client::danger::HandshakeSignatureValid;
use rustls::crypto::{self, WebPkiSupportedAlgorithms};
use rustls::pki_types::{CertificateDer, TrustAnchor, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{
    CertificateError, DigitallySignedStruct, DistinguishedName, Error, OtherError, SignatureScheme,
};
use webpki::{EndEntityCert, KeyUsage, VerifiedPath};

use super::certificate::Certificate;

/// The certificates that are trusted.
#[derive(Debug)]
pub struct Authorities(Vec<CertificateDer<'static>>);

impl Authorities {
    pub fn new(mut certificates: Vec<CertificateDer<'static>>) -> Self {
        certificates.retain(|it| anchor(it).is_some());
        Self(certificates)
    }

    /// The system's authorities, which are read only once, as in Go. Unreadable files are skipped.
    pub fn of_the_system() -> Arc<Self> {
        static SYSTEM: LazyLock<Arc<Authorities>> = LazyLock::new(|| {
            let found = rustls_native_certs::load_native_certs();
            for error in found.errors {
                log::warn!("some of the system's certificate authorities are left out: {error}");
            }
            Authorities::new(found.certs).into()
        });
        SYSTEM.clone()
    }

    pub fn subjects(&self) -> Vec<DistinguishedName> {
        self.anchors().map(|anchor| DistinguishedName::in_sequence(&anchor.subject)).collect()
    }

    fn anchors(&self) -> impl Iterator<Item = TrustAnchor<'_>> {
        self.0.iter().filter_map(anchor)
    }

    /// Checks the dates and key usages of every issuer in the path, as Go does. webpki does not
    /// check those of the trust anchor.
    fn may_have_issued(&self, path: &VerifiedPath, now: UnixTime) -> bool {
        let may_issue = |der: &CertificateDer, below| {
            Certificate::parse(der)
                .is_some_and(|it| it.is_valid_for_clients(now) && it.may_issue(below))
        };
        let below = path.intermediate_certificates().count();
        let mut roots = self.0.iter().filter(|it| anchor(it).as_ref() == Some(path.anchor()));
        let mut intermediates = path.intermediate_certificates().enumerate();
        roots.any(|root| may_issue(root, below))
            && intermediates.all(|(below, it)| may_issue(&it.der(), below))
    }
}

fn anchor<'a>(der: &'a CertificateDer<'a>) -> Option<TrustAnchor<'a>> {
    webpki::anchor_from_trusted_cert(der).ok()
}

#[derive(Debug)]
pub struct ClientVerifier {
    pub requires_certificate: bool,
    /// `None` accepts any certificate whose private key the client holds.
    pub authorities: Option<Arc<Authorities>>,
    pub allowed_sans: Option<Vec<String>>,
    /// The subjects of the authorities, which tell a client which of its certificates to send.
    pub hints: Vec<DistinguishedName>,
    pub algorithms: WebPkiSupportedAlgorithms,
}

impl ClientCertVerifier for ClientVerifier {
    fn client_auth_mandatory(&self) -> bool {
        self.requires_certificate
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &self.hints
    }

    fn verify_client_cert(
        &self,
        der: &CertificateDer,
        intermediates: &[CertificateDer],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        let client = EndEntityCert::try_from(der).map_err(refusal)?;
        if let Some(allowed) = &self.allowed_sans
            && !Certificate::parse(der)
                .is_some_and(|it| allowed.iter().any(|san| it.has_alternative_name(san)))
        {
            return Err(other("it has none of client_allowed_sans".into()).into());
        }
        let Some(authorities) = &self.authorities else {
            return Ok(ClientCertVerified::assertion());
        };
        // A certificate that is itself in the CA file needs no issuer, and may be marked as a CA.
        let is_listed = authorities.0.contains(der);
        if is_listed && Certificate::parse(der).is_some_and(|it| it.is_valid_for_clients(now)) {
            return Ok(ClientCertVerified::assertion());
        }
        let anchors: Vec<_> = authorities.anchors().collect();
        let check_issuers = |path: &VerifiedPath| match authorities.may_have_issued(path, now) {
            true => Ok(()),
            false => Err(webpki::Error::EndEntityUsedAsCa),
        };
        let (algorithms, usage) = (self.algorithms.all, KeyUsage::client_auth());
        let check = Some(&check_issuers as _);
        let path =
            client.verify_for_usage(algorithms, &anchors, intermediates, now, usage, None, check);
        path.map(|_| ClientCertVerified::assertion()).map_err(refusal)
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        der: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        crypto::verify_tls12_signature(message, der, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        der: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        crypto::verify_tls13_signature(message, der, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

/// Chooses the TLS alert that the client gets, and the reason that is logged.
fn refusal(error: webpki::Error) -> Error {
    Error::InvalidCertificate(match error {
        webpki::Error::UnknownIssuer => CertificateError::UnknownIssuer,
        webpki::Error::CertExpired { .. } => CertificateError::Expired,
        webpki::Error::CertNotValidYet { .. } => CertificateError::NotValidYet,
        webpki::Error::EndEntityUsedAsCa => {
            other("its issuer has expired, or may not issue client certificates".into())
        }
        error => other(error.to_string()),
    })
}

fn other(reason: String) -> CertificateError {
    CertificateError::Other(OtherError(Arc::from(Box::from(reason))))
}

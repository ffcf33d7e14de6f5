//! Which certificates `cluster` accepts from a host.

use std::io::Write;
use std::sync::Arc;

use rcgen::{BasicConstraints, CertificateParams, IsCa, KeyPair, date_time_ymd};
use rustls::pki_types::PrivateKeyDer;
use rustls::{ServerConfig, ServerConnection, StreamOwned};

use super::{host, read_request, report, response, summary};

/// A host whose certificate is what `openssl req -x509` makes: its own, and marked as a CA.
/// Returns its address and the certificate.
fn self_signed(name: &str, last_year: i32) -> (String, String) {
    let mut params = CertificateParams::new([name.to_owned()]).unwrap();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.not_after = date_time_ymd(last_year, 1, 1);
    let key = KeyPair::generate().unwrap();
    let certificate = params.self_signed(&key).unwrap();
    #[expect(deprecated, reason = "it is the provider that the product uses")]
    let config =
        ServerConfig::builder_with_provider(rustls::crypto::ring::default_provider().into())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(
                vec![certificate.der().clone()],
                PrivateKeyDer::Pkcs8(key.serialize_der().into()),
            )
            .unwrap();
    let address = host(move |stream| {
        let mut stream = StreamOwned::new(ServerConnection::new(Arc::new(config)).unwrap(), stream);
        read_request(&mut stream);
        let _ = stream.write_all(response("200 OK", &report("n1")).as_bytes());
    });
    (address, certificate.pem())
}

fn refusal(address: &str, trusted: &str, options: &[&str]) -> Option<String> {
    let mut ca_file = tempfile::NamedTempFile::new().unwrap();
    ca_file.write_all(trusted.as_bytes()).unwrap();
    let args = [address, "--tls.ca-file", ca_file.path().to_str().unwrap()];
    summary(&[&args, options].concat())["unread"][0]["reason"].as_str().map(String::from)
}

#[test]
fn a_self_signed_certificate_must_be_trusted_current_and_for_that_name() {
    let (address, own) = self_signed("127.0.0.1", 4000);
    assert_eq!(refusal(&address, &own, &[]), None);
    let (address, _) = self_signed("127.0.0.1", 4000);
    assert!(refusal(&address, &own, &[]).unwrap().contains("invalid peer certificate"));

    let (address, own) = self_signed("127.0.0.1", 2001);
    assert!(refusal(&address, &own, &[]).unwrap().contains("expired"));

    let (address, own) = self_signed("nodes.example", 4000);
    assert!(refusal(&address, &own, &[]).unwrap().contains("not valid for name"));
    let (address, own) = self_signed("nodes.example", 4000);
    assert_eq!(refusal(&address, &own, &["--tls.server-name", "nodes.example"]), None);
}

#[test]
fn a_bundle_may_come_from_windows() {
    let (_, other) = self_signed("other.example", 4000);
    let (address, own) = self_signed("127.0.0.1", 4000);
    let bundle = format!("\u{feff}{other}\u{feff}{own}").replace('\n', "\r\n");
    assert_eq!(refusal(&address, &bundle, &[]), None);
}

#[test]
fn the_systems_certificates_are_trusted_by_default() {
    let (address, own) = self_signed("127.0.0.1", 4000);
    let bundle = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&bundle, own).unwrap();
    let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_rdma-health"));
    command.env("SSL_CERT_FILE", bundle.path()).args(["cluster", "--tls", &address]);
    assert_eq!(command.output().unwrap().status.code(), Some(0));
}

//! The daemon's TLS and authentication settings, which `--web.config.file` gives.

use std::io;
use std::sync::Arc;

use base64::Engine;
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa,
    KeyPair, KeyUsagePurpose, SanType, date_time_ymd,
};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};

use super::daemon::{Daemon, Host, Reply, eventually, get};

const TLS: &str = "tls_server_config:\n  cert_file: tls/cert.pem\n  key_file: tls/key.pem\n";

struct Authority(CertifiedIssuer<'static, KeyPair>);
/// A client's certificate chain, leaf first, and its private key.
type Identity = (Vec<CertificateDer<'static>>, KeyPair);
type Change = fn(&mut CertificateParams);

fn authority(name: &str) -> CertificateParams {
    let mut parameters = CertificateParams::default();
    parameters.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    parameters.distinguished_name.push(DnType::CommonName, name);
    parameters
}

impl Authority {
    fn new(name: &str) -> Self {
        Self::with(name, |_| {})
    }

    fn with(name: &str, change: Change) -> Self {
        let mut parameters = authority(name);
        change(&mut parameters);
        Self(CertifiedIssuer::self_signed(parameters, KeyPair::generate().unwrap()).unwrap())
    }

    fn itself(&self) -> Identity {
        (vec![self.0.der().clone()], KeyPair::from_pem(&self.0.key().serialize_pem()).unwrap())
    }

    fn issue_through_an_intermediate(&self) -> Identity {
        let key = KeyPair::generate().unwrap();
        let between = Self(CertifiedIssuer::signed_by(authority("between"), key, &self.0).unwrap());
        let (mut chain, key) = between.issue("prom");
        chain.push(between.0.der().clone());
        (chain, key)
    }

    fn issue(&self, name: &str) -> Identity {
        let (certificate, key) = self.sign(name);
        (vec![certificate.into()], key)
    }

    fn sign(&self, name: &str) -> (rcgen::Certificate, KeyPair) {
        let mut parameters = CertificateParams::default();
        parameters.subject_alt_names = vec![match name.parse() {
            Ok(address) => SanType::IpAddress(address),
            Err(_) if name.contains(':') => SanType::URI(name.try_into().unwrap()),
            Err(_) if name.contains('@') => SanType::Rfc822Name(name.try_into().unwrap()),
            Err(_) => SanType::DnsName(name.try_into().unwrap()),
        }];
        let key = KeyPair::generate().unwrap();
        (parameters.signed_by(&key, &self.0).unwrap(), key)
    }

    fn certify(&self, host: &Host) {
        let (certificate, key) = self.sign("node");
        host.write("tls/cert.pem", &certificate.pem());
        host.write("tls/key.pem", &key.serialize_pem());
    }

    fn serve(&self, web_config: &str) -> Daemon {
        let host = Host::new();
        self.certify(&host);
        host.write("tls/ca.pem", &self.0.pem());
        host.write("web.yml", web_config);
        host.serve()
    }

    /// Sends a request as a client that trusts this authority, and also returns what TLS
    /// negotiated.
    fn ask(
        &self,
        daemon: &Daemon,
        identity: Option<&Identity>,
        headers: &str,
    ) -> io::Result<(Reply, ClientConnection)> {
        let mut roots = RootCertStore::empty();
        roots.add(self.0.der().clone()).unwrap();
        #[expect(deprecated, reason = "ring is the only provider that is built")]
        let builder = ClientConfig::builder().with_root_certificates(roots);
        let config = match identity {
            None => builder.with_no_client_auth(),
            Some((chain, key)) => {
                let key = PrivateKeyDer::Pkcs8(key.serialize_der().into());
                let key = rustls::crypto::ring::sign::any_supported_type(&key).unwrap();
                // Unlike `with_client_auth_cert`, this accepts a key of another certificate.
                let identity = SingleCertAndKey::from(CertifiedKey::new(chain.clone(), key));
                builder.with_client_cert_resolver(Arc::new(identity))
            }
        };
        let client = ClientConnection::new(Arc::new(config), "node".try_into().unwrap()).unwrap();
        let mut stream = StreamOwned::new(client, daemon.tcp());
        Ok((get(&mut stream, "/metrics", headers)?, stream.conn))
    }

    fn status(&self, daemon: &Daemon, identity: Option<&Identity>, headers: &str) -> Option<u16> {
        self.ask(daemon, identity, headers).ok().map(|(reply, _)| reply.status)
    }
}

fn users(password: &str) -> String {
    let hash = bcrypt::hash_with_salt(password, 4, [7; 16]).unwrap();
    format!("basic_auth_users:\n  prom: {hash}\n")
}

fn basic(pair: &str) -> String {
    format!("Authorization: Basic {}\r\n", base64::engine::general_purpose::STANDARD.encode(pair))
}

#[test]
fn tcp_needs_tls_and_a_password_and_the_socket_neither() {
    let site = Authority::new("site");
    let headers = "http_server_config: {headers: {Strict-Transport-Security: max-age=60}}";
    let daemon = site.serve(&format!("{TLS}{}{headers}", users("secret")));

    let (reply, _) = site.ask(&daemon, None, &basic("prom:secret")).unwrap();
    assert!(reply.body.contains("rdma_health_last_collection_timestamp_seconds"), "{reply:?}");
    assert_eq!(reply.header("strict-transport-security"), Some("max-age=60"));
    for wrong in [basic("prom:guess"), basic("root:secret"), String::new()] {
        let (reply, _) = site.ask(&daemon, None, &wrong).unwrap();
        assert_eq!((reply.status, reply.body.as_str()), (401, "error: wrong or no credentials\n"));
        assert!(reply.header("www-authenticate").unwrap().starts_with("Basic"));
    }
    let plain = get(daemon.tcp(), "/metrics", &basic("prom:secret")).unwrap();
    assert_eq!((plain.status, plain.body.as_str()), (400, "error: this port speaks HTTPS\n"));
    assert_eq!(daemon.local("/metrics").status, 200);
}

#[test]
fn a_client_certificate_must_be_the_sites_and_carry_an_allowed_name() {
    let (site, stranger) = (Authority::new("site"), Authority::new("stranger"));
    let allowed =
        ["prom.example.org", "10.0.0.1", "fd00::1", "spiffe://site/prom", "prom@example.org"];
    let daemon = site.serve(&format!(
        "{TLS}  client_ca_file: tls/ca.pem\n  client_auth_type: RequireAndVerifyClientCert\n  \
         client_allowed_sans: {allowed:?}"
    ));
    for name in allowed {
        assert_eq!(site.status(&daemon, Some(&site.issue(name)), ""), Some(200), "{name}");
        assert_eq!(site.status(&daemon, Some(&stranger.issue(name)), ""), None, "{name}");
    }
    for name in ["login.example.org", "*.example.org", "10.0.0.2", "other@example.org"] {
        assert_eq!(site.status(&daemon, Some(&site.issue(name)), ""), None, "{name}");
    }
    assert_eq!(site.status(&daemon, None, ""), None);
}

#[test]
fn an_optional_client_certificate_is_still_verified() {
    let (site, stranger) = (Authority::new("site"), Authority::new("stranger"));
    let daemon = site.serve(&format!(
        "{TLS}  client_ca_file: tls/ca.pem\n  client_auth_type: VerifyClientCertIfGiven"
    ));
    assert_eq!(site.status(&daemon, None, ""), Some(200));
    assert_eq!(site.status(&daemon, Some(&site.issue("prom")), ""), Some(200));
    assert_eq!(site.status(&daemon, Some(&stranger.issue("prom")), ""), None);
}

#[test]
fn the_version_suite_and_curve_are_those_of_the_file() {
    let site = Authority::new("site");
    let daemon = site.serve(&format!(
        "{TLS}  max_version: TLS12\n  curve_preferences: [CurveP384]\n  \
         cipher_suites: [TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305_SHA256, TLS_AES_128_GCM_SHA256]"
    ));
    let (_, client) = site.ask(&daemon, None, "").unwrap();
    assert_eq!(
        client.negotiated_cipher_suite().unwrap().suite(),
        rustls::CipherSuite::TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305_SHA256
    );
    let curve = client.negotiated_key_exchange_group().unwrap().name();
    assert_eq!(curve, rustls::NamedGroup::secp384r1);
}

#[test]
fn renewals_are_picked_up_and_half_written_files_are_not() {
    let (old, new) = (Authority::new("old"), Authority::new("new"));
    let daemon = old.serve(&format!("{TLS}{}", users("one")));
    let still_protected_after = |complaint: &str| {
        eventually(complaint, || {
            assert_eq!(old.status(&daemon, None, ""), Some(401));
            daemon.log().contains(complaint).then_some(())
        });
        assert_eq!(old.status(&daemon, None, ""), Some(401));
        assert_eq!(old.status(&daemon, None, &basic("prom:one")), Some(200));
    };
    daemon.host.write("web.yml", "");
    still_protected_after("turning TLS on or off takes a restart");
    daemon.host.write("web.yml", TLS);
    still_protected_after("turning authentication off or weakening it takes a restart");
    daemon.host.write("tls/cert.pem", &new.sign("node").0.pem());
    daemon.host.write("web.yml", &format!("{TLS}{}", users("two")));
    still_protected_after("key: cannot be used with the certificate");

    new.certify(&daemon.host);
    assert_eq!(eventually("the renewal", || new.status(&daemon, None, &basic("prom:two"))), 200);
    assert_eq!(new.status(&daemon, None, &basic("prom:one")), Some(401));
}

#[test]
fn each_client_auth_type_lets_in_whom_go_does() {
    let [site, system, stranger] = ["site", "system", "stranger"].map(Authority::new);
    let with_wrong_key = (site.issue("prom").0, KeyPair::generate().unwrap());
    let clients = [
        ("none", None),
        ("site", Some(site.issue("prom"))),
        ("system", Some(system.issue("prom"))),
        ("stranger", Some(stranger.issue("other"))),
        ("wrong key", Some(with_wrong_key)),
    ];
    let (ca, sans) = ("client_ca_file: tls/ca.pem", "client_allowed_sans: [prom]");
    for (policy, more, admitted) in [
        ("RequestClientCert", "", "none site system stranger"),
        ("RequireAnyClientCert", "", "site system stranger"),
        ("RequireClientCert", ca, "site system stranger"),
        ("RequireAnyClientCert", sans, "site system"),
        ("VerifyClientCertIfGiven", "", "none system"),
        ("VerifyClientCertIfGiven", ca, "none site"),
        ("VerifyClientCertIfGiven", sans, "system"),
        ("RequireAndVerifyClientCert", "", "system"),
        ("RequireAndVerifyClientCert", ca, "site"),
        ("RequireAndVerifyClientCert", "client_allowed_sans: []", ""),
    ] {
        let host = Host::new();
        site.certify(&host);
        host.write("tls/ca.pem", &site.0.pem());
        host.write("system.pem", &system.0.pem());
        host.write("web.yml", &format!("{TLS}  client_auth_type: {policy}\n  {more}"));
        let mut command = host.command("127.0.0.1:0");
        command.env("SSL_CERT_FILE", host.path("system.pem"));
        let daemon = host.serve_by(command);
        let served =
            clients.iter().filter(|it| site.status(&daemon, it.1.as_ref(), "") == Some(200));
        assert_eq!(
            served.map(|it| it.0).collect::<Vec<_>>().join(" "),
            admitted,
            "{policy} {more}"
        );
    }
}

#[test]
fn a_certificate_in_the_ca_file_is_held_to_its_own_dates_and_uses() {
    // Each case has a name, a change to the CA certificate, and whether a client is accepted with
    // that certificate itself, with one that it issued, and with one issued via an intermediate.
    let cases: [(&str, Change, [bool; 3]); 8] = [
        ("plain", |_| {}, [true; 3]),
        ("until 2049", |it| it.not_after = date_time_ymd(2049, 12, 31), [true; 3]),
        ("expired", |it| it.not_after = date_time_ymd(1999, 1, 1), [false; 3]),
        ("early", |it| it.not_before = date_time_ymd(2999, 1, 1), [false; 3]),
        (
            "for servers",
            |it| it.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth],
            [false; 3],
        ),
        ("no CA", |it| it.is_ca = IsCa::ExplicitNoCa, [true, false, false]),
        (
            "no signer",
            |it| it.key_usages = vec![KeyUsagePurpose::DigitalSignature],
            [true, false, false],
        ),
        (
            "no intermediates",
            |it| it.is_ca = IsCa::Ca(BasicConstraints::Constrained(0)),
            [true, true, false],
        ),
    ];
    let listed = cases.map(|(name, change, _)| Authority::with(name, change));
    let (site, host) = (Authority::new("site"), Host::new());
    site.certify(&host);
    host.write("ca.pem", &listed.iter().map(|it| it.0.pem()).collect::<String>());
    host.write(
        "web.yml",
        &format!("{TLS}  client_auth_type: RequireAndVerifyClientCert\n  client_ca_file: ca.pem"),
    );
    let daemon = host.serve();
    let gets_in = |client: Identity| site.status(&daemon, Some(&client), "") == Some(200);
    for (authority, (name, _, admitted)) in listed.iter().zip(cases) {
        let clients = [
            authority.itself(),
            authority.issue("prom"),
            authority.issue_through_an_intermediate(),
        ];
        assert_eq!(clients.map(gets_in), admitted, "{name}");
    }
    assert!(!gets_in(Authority::new("plain").itself()), "a namesake of a listed one");
}

#[test]
fn a_file_cut_short_before_its_ca_does_not_bring_in_the_systems() {
    let site = Authority::new("site");
    let cut = format!("{TLS}  client_auth_type: RequireAndVerifyClientCert\n");
    let daemon = site.serve(&format!("{cut}  client_ca_file: tls/ca.pem"));
    daemon.host.write("web.yml", &cut);
    eventually("the complaint", || {
        assert_eq!(site.status(&daemon, Some(&site.issue("prom")), ""), Some(200));
        daemon.log().contains("weakening it takes a restart").then_some(())
    });
}

#[test]
fn what_is_listed_and_not_supported_is_left_out_with_a_warning() {
    let site = Authority::new("site");
    let daemon = site.serve(&format!(
        "{TLS}  min_version: TLS10\n  max_version: TLS12\n  curve_preferences: [CurveP521, CurveP384]\n  \
         cipher_suites: [TLS_ECDHE_ECDSA_WITH_AES_128_CBC_SHA, TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256]\n  \
         prefer_server_cipher_suites: no\nhttp_server_config: {{http2: true}}"
    ));
    let (reply, client) = site.ask(&daemon, None, "").unwrap();
    assert_eq!(reply.status, 200);
    assert_eq!(
        client.negotiated_key_exchange_group().unwrap().name(),
        rustls::NamedGroup::secp384r1
    );
    for left_out in ["below TLS12", "CurveP521", "AES_128_CBC_SHA"] {
        assert!(daemon.log().contains(left_out), "{}", daemon.log());
    }
}

#[test]
fn files_work_as_windows_saves_them() {
    let encodings: [fn(&str) -> Vec<u8>; 3] = [
        |text| text.into(),
        |text| text.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        |text| text.encode_utf16().flat_map(u16::to_be_bytes).collect(),
    ];
    let (site, other) = (Authority::new("site"), Authority::new("other"));
    let (certificate, key) = site.sign("node");
    let web = format!(
        "{TLS}  client_auth_type: RequireAndVerifyClientCert\n  client_ca_file: tls/ca.pem\n"
    );
    for encode in encodings {
        let host = Host::new();
        std::fs::create_dir(host.path("tls")).unwrap();
        for (name, joined) in [
            ("web.yml", vec![web.clone(), users("secret")]),
            ("tls/cert.pem", vec![certificate.pem()]),
            ("tls/key.pem", vec![key.serialize_pem()]),
            ("tls/ca.pem", vec![other.0.pem(), site.0.pem()]),
        ] {
            let save = |part: &String| encode(&format!("\u{feff}{}", part.replace('\n', "\r\n")));
            std::fs::write(host.path(name), joined.iter().flat_map(save).collect::<Vec<_>>())
                .unwrap();
        }
        let daemon = host.serve();
        for client in [site.issue("prom"), other.issue("prom")] {
            assert_eq!(site.status(&daemon, Some(&client), &basic("prom:secret")), Some(200));
            assert_eq!(site.status(&daemon, Some(&client), ""), Some(401));
        }
    }
}

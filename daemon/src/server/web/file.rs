//! Reads and validates the web configuration file of the Prometheus exporter toolkit.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use axum::http::{HeaderMap, HeaderName, HeaderValue};
use serde::Deserialize;

use super::tls::{Tls, TlsSection};
use super::yaml::Flag;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct File {
    tls_server_config: Option<TlsSection>,
    http_server_config: Option<HttpSection>,
    basic_auth_users: Option<BTreeMap<String, String>>,
    rate_limit: Option<RateLimit>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct HttpSection {
    /// Accepted and ignored: HTTP/2 is never offered, so clients speak HTTP/1.1.
    #[serde(rename = "http2")]
    _http2: Option<Flag>,
    headers: Option<BTreeMap<String, String>>,
}

/// A token bucket that holds `burst` requests and gains one in each `interval`.
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct RateLimit {
    #[serde(deserialize_with = "crate::units::duration::deserialize")]
    pub interval: Duration,
    pub burst: u32,
}

/// The TLS, passwords, headers and rate limit of the TCP listeners.
#[derive(Default)]
pub struct WebConfig {
    pub(in crate::server) tls: Option<Tls>,
    /// Each user's bcrypt hash.
    pub(super) users: BTreeMap<String, String>,
    pub(in crate::server) headers: HeaderMap,
    pub(super) rate_limit: Option<RateLimit>,
    /// Warnings about settings that are accepted, but have less effect than they seem to.
    pub(super) warnings: Vec<String>,
}

impl WebConfig {
    /// Reads the file, and the certificates and key that it names.
    pub fn load(path: &Path) -> Result<Self, String> {
        Self::parse(&crate::text::file::read(path)?, path.parent().unwrap_or(path))
            .map_err(|error| format!("{}: {error}", path.display()))
    }

    pub(super) fn log_warnings(&self) {
        self.warnings.iter().for_each(|warning| log::warn!("web configuration: {warning}"));
    }

    fn parse(text: &str, directory: &Path) -> Result<Self, String> {
        let file: Option<File> =
            serde_yaml_ng::from_str(text).map_err(|error| error.to_string())?;
        let file = file.unwrap_or_default();

        let http = file.http_server_config.unwrap_or_default();
        let mut users = file.basic_auth_users.unwrap_or_default();
        // A YAML block scalar leaves a newline after the hash.
        users.values_mut().for_each(|hash| *hash = hash.trim().into());
        if let Some((name, _)) = users.iter().find(|(_, hash)| !is_bcrypt(hash)) {
            return Err(format!(
                "basic_auth_users.{name}: not a bcrypt hash; `htpasswd -nBC 10 {name}` makes one"
            ));
        }
        let rate_limit = file.rate_limit.filter(|limit| !limit.interval.is_zero());
        let mut warnings = Vec::new();
        if rate_limit.is_some_and(|limit| limit.burst == 0) {
            warnings.push("rate_limit: with a burst of 0, every request on TCP is refused".into());
        }
        let tls = file.tls_server_config.unwrap_or_default().build(directory, &mut warnings);
        let tls = tls.map_err(|error| format!("tls_server_config.{error}"))?;
        let headers = headers(http.headers.unwrap_or_default())
            .map_err(|error| format!("http_server_config.headers.{error}"))?;
        Ok(Self { tls, users, headers, rate_limit, warnings })
    }
}

fn is_bcrypt(hash: &str) -> bool {
    hash.parse::<bcrypt::HashParts>().is_ok_and(|parts| (4..=31).contains(&parts.get_cost()))
}

fn headers(given: BTreeMap<String, String>) -> Result<HeaderMap, String> {
    let mut headers = HeaderMap::new();
    for (name, value) in given {
        let choices: &[&str] = match name.to_ascii_lowercase().as_str() {
            "content-security-policy" | "strict-transport-security" | "x-xss-protection" => &[],
            "x-content-type-options" => &["nosniff"],
            "x-frame-options" => &["deny", "sameorigin"],
            _ => return Err(format!("{name}: this header cannot be configured")),
        };
        if value.is_empty() {
            continue;
        }
        if !choices.is_empty() && !choices.iter().any(|one| one.eq_ignore_ascii_case(&value)) {
            return Err(format!("{name}: {value:?} is not {}", choices.join(" or ")));
        }
        // A YAML block scalar leaves newlines in a long value, and Go sends those as spaces.
        let value = HeaderValue::try_from(value.trim().replace(['\r', '\n'], " "));
        let key = HeaderName::try_from(&name).map_err(|error| format!("{name}: {error}"))?;
        headers.insert(key, value.map_err(|error| format!("{name}: {error}"))?);
    }
    Ok(headers)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<WebConfig, String> {
        WebConfig::parse(text, Path::new("/nonexistent"))
    }

    #[test]
    fn empty_files_and_empty_sections_protect_nothing() {
        let commented = "tls_server_config:\n  # cert_file: a\nbasic_auth_users:\nrate_limit: ~\n";
        let blank = "tls_server_config: {cert_file: '', key: ~, cipher_suites: null}\nrate_limit: {interval: 0, burst: 0}";
        for text in ["", "# nothing\n", "---\n", commented, blank] {
            let config = parse(text).unwrap();
            assert!(config.warnings.is_empty(), "{text}");
            assert!(config.tls.is_none() && config.users.is_empty() && config.rate_limit.is_none());
        }
    }

    #[test]
    fn a_file_saved_on_windows_reads_the_same() {
        let hash = bcrypt::hash_with_salt("secret", 4, [7; 16]).unwrap().to_string();
        let text = format!(
            "basic_auth_users:\r\n  prom: {hash}  # scraper\r\n\r\nhttp_server_config:\r\n  \
             http2: false\r\n  headers:\r\n    X-Frame-Options: deny\r\n"
        );
        let config = parse(&text).unwrap();
        assert_eq!(config.users, BTreeMap::from([("prom".into(), hash)]));
        assert_eq!(config.headers["x-frame-options"], "deny");
    }

    #[test]
    fn what_does_less_than_it_seems_to_is_a_warning() {
        for (text, expected) in [
            ("rate_limit: {interval: 1s}", "every request"),
            ("tls_server_config: {min_version: TLS13}", "TLS is off"),
        ] {
            let warnings = parse(text).unwrap().warnings;
            assert!(warnings.len() == 1 && warnings[0].contains(expected), "{warnings:?}");
        }
    }

    #[test]
    fn what_is_not_supported_is_an_error_that_names_it() {
        let cases = [
            ("basic_auth_user: {}", "unknown field `basic_auth_user`"),
            ("basic_auth_users: {prom: plain}", "basic_auth_users.prom: not a bcrypt hash"),
            ("http_server_config: {http2: maybe}", "not true or false"),
            ("http_server_config: {headers: {Server: x}}", "headers.Server"),
            ("http_server_config: {headers: {X-Frame-Options: allow}}", "deny or sameorigin"),
            ("rate_limit: {interval: 18446744073709551615s 1000000000ns}", "is not a time"),
            ("rate_limit: {interval: soon, burst: 1}", "rate_limit: \"soon\" is not a time"),
            ("tls_server_config: {certfile: a}", "unknown field `certfile`"),
            ("tls_server_config: {key_file: a}", "cert_file: missing"),
            ("tls_server_config: {cert_file: a, key_file: b}", "/nonexistent/a"),
            ("tls_server_config: {cert: a, key: b}", "cert: no certificate in PEM form"),
            ("tls_server_config: {cert: a, cert_file: b}", "/nonexistent/b"),
            ("tls_server_config: {cert_file: /dev/zero}", "larger than 4 MiB"),
            ("tls_server_config: {min_version: TLS9}", "min_version"),
            ("tls_server_config: {cert: a, max_version: TLS11}", "max_version: nothing below"),
            ("tls_server_config: {cert: a, min_version: TLS13, max_version: TLS12}", "above max"),
            ("tls_server_config: {cert: a, curve_preferences: [CurveP521]}", "CurveP521"),
            ("tls_server_config: {cert: a, cipher_suites: [TLS_RC4]}", "TLS_RC4 is unknown"),
            (
                "tls_server_config: {cert: a, max_version: TLS12, cipher_suites: [TLS_RSA_WITH_AES_128_CBC_SHA]}",
                "cipher_suites: none is supported",
            ),
            ("tls_server_config: {client_auth_type: Verify}", "client_auth_type: Verify is not"),
            ("tls_server_config: {client_auth_type: RequireAnyClientCert}", "cert_file: missing"),
            ("tls_server_config: {client_ca: a}", "client_auth_type"),
            ("tls_server_config: {client_allowed_sans: [a]}", "RequireAndVerifyClientCert"),
            ("tls_server_config:\n\tcert_file: a", "line 2"),
        ];
        for (text, expected) in cases {
            let error = parse(text).err().unwrap_or_else(|| panic!("accepted: {text}"));
            assert!(error.contains(expected), "{text}: {error}");
        }
    }
}

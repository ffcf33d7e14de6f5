//! Grid Engine: where it is installed, and its `execd_params`.

use std::process::Command;

use crate::child::Runner;
use crate::limit::Limit;
use crate::processes::Process;
use crate::root::join_continued;
use crate::shell::Scanner;
use crate::{Fault, FaultKind, Reading, Root};

#[derive(Clone, Debug, PartialEq)]
pub struct Installation {
    pub root: String,
    pub cell: String,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Origin {
    Global,
    /// The host has its own `execd_params`, which replaces the global one entirely.
    Host(String),
    /// The string comes from rdma-health's own configuration, not from qconf.
    Supplied,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ExecdParams {
    pub text: String,
    pub origin: Origin,
    /// Whether this host is known to be allowed to change the configuration.
    pub administrative_host: bool,
}

impl ExecdParams {
    pub fn supplied(text: &str) -> Self {
        Self { text: text.into(), origin: Origin::Supplied, administrative_host: false }
    }

    pub fn words(&self) -> impl Iterator<Item = &str> {
        let is_separator = |c: char| c == ',' || c == ';' || c.is_whitespace();
        self.text.split(is_separator).filter(|word| !word.is_empty())
    }

    /// The last value of `key`.
    pub fn value(&self, key: &str) -> Option<&str> {
        let pairs = self.words().filter_map(|word| word.split_once('='));
        pairs.filter(|(name, _)| name.eq_ignore_ascii_case(key)).map(|(_, value)| value).last()
    }
}

/// Parses a limit as Grid Engine's sge_parse_num_val.c does, which does not accept `unlimited`.
pub fn parse_value(text: &str) -> Option<Limit> {
    if text.eq_ignore_ascii_case("infinity") {
        return Some(Limit::Unlimited);
    }
    // Reject a plus sign, as `from_str_radix` would accept one even after `0` or `0x`.
    if text.contains('+') {
        return None;
    }
    let power = |letters: &str| Some(letters.find(text.chars().next_back()?)? as i32 + 1);
    let (number, unit) = match (power("kmgt"), power("KMGT")) {
        (Some(power), _) => (&text[..text.len() - 1], 1000_f64.powi(power)),
        (_, Some(power)) => (&text[..text.len() - 1], 1024_f64.powi(power)),
        _ => (text, 1.0),
    };
    let after_zero = number.strip_prefix('0').filter(|it| !it.is_empty() && !it.contains('.'));
    let number = match after_zero {
        Some(digits) => match digits.strip_prefix(['x', 'X']) {
            Some(hex) => u64::from_str_radix(hex, 16).ok()? as f64,
            None => u64::from_str_radix(digits, 8).ok()? as f64,
        },
        None if number.chars().all(|c| c.is_ascii_digit() || c == '.') => number.parse().ok()?,
        None => return None,
    };
    Some(Limit::from_raw((number * unit) as u64))
}

/// Finds the Grid Engine cell, under the directory `named`, sge_execd's prefix or the usual roots,
/// in that order. Without `cell`, it takes the cell `default`, or else the root's only cell.
pub fn search(
    root: &Root,
    execd: Option<&Process>,
    named: Option<&str>,
    cell: Option<&str>,
) -> Reading<Installation> {
    let beside = execd.and_then(|execd| Some(execd.words.first()?.rsplit_once("/bin/")?.0));
    let usual = ["/var/lib/gridengine", "/opt/sge", "/opt/gridengine", "/usr/share/gridengine"];
    for place in named.into_iter().chain(beside).chain(usual) {
        let mut cells = Vec::new();
        for file in root.glob(&format!("{place}/{}/common/act_qmaster", cell.unwrap_or("*")))? {
            if root.has(&file)? {
                cells.extend(file.rsplit('/').nth(2).map(String::from));
            }
        }
        if cells.iter().any(|cell| cell == "default") {
            cells = vec!["default".into()];
        }
        match &cells[..] {
            [] => {}
            [cell] => return Ok(Installation { root: place.into(), cell: cell.clone() }),
            _ => return Err(Fault::malformed(place, "has several cells; sge.cell can name one")),
        }
    }
    Err(FaultKind::Absent.because("no Grid Engine cell was found; sge.root can name it"))
}

/// Gets the `execd_params` that apply to `host` from the qmaster, by running `qconf`.
pub fn execd_params(
    root: &Root,
    runner: &Runner,
    installation: &Installation,
    host: &str,
) -> Reading<ExecdParams> {
    // Without the TCP ports from the cell's settings.sh, qconf looks in /etc/services.
    let mut scanner = Scanner::new(root);
    scanner.file(&format!("{}/{}/common/settings.sh", installation.root, installation.cell))?;
    let mut ports = scanner.script.variables;
    ports.retain(|name, value| {
        matches!(&**name, "SGE_QMASTER_PORT" | "SGE_EXECD_PORT") && value.parse::<u16>().is_ok()
    });
    let sge_root = root.resolve(&installation.root);
    let qconf = |arguments: &[&str]| {
        // Debian has qconf on the path. Grid Engine's own installer puts it under bin/ARCHITECTURE.
        let architecture = if cfg!(target_arch = "aarch64") { "lx-arm64" } else { "lx-amd64" };
        let own = Some(sge_root.join("bin").join(architecture).join("qconf"))
            .filter(|own| root.is_live() && own.exists());
        let mut command = Command::new(own.unwrap_or_else(|| "qconf".into()));
        command
            .args(arguments)
            .envs(&ports)
            .env("SGE_ROOT", &sge_root)
            .env("SGE_CELL", &installation.cell)
            .env("SGE_SINGLE_LINE", "1");
        runner.output("qconf", &mut command).map_err(Fault::required)
    };
    let local = match qconf(&["-sconf", host]) {
        Err(fault) if fault.detail.contains("not defined") => None,
        answer => params_line(&answer?),
    };
    let (text, origin) = match local {
        Some(text) => (text, Origin::Host(host.into())),
        None => {
            // The global configuration has every key, if only with the value `none`.
            let text = params_line(&qconf(&["-sconf", "global"])?);
            let missing = || Fault::malformed("qconf", "it shows no execd_params");
            (text.ok_or_else(missing)?, Origin::Global)
        }
    };
    // The list of admin hosts can be long, and is needed only to suggest a fix for a memlock key.
    let administrative_host = text.to_uppercase().contains("_MEMORYLOCKED")
        && qconf(&["-sh"]).is_ok_and(|hosts| {
            hosts.lines().any(|name| name.trim().split('.').next() == Some(host))
        });
    Ok(ExecdParams { text, origin, administrative_host })
}

/// The value of `execd_params` in what `qconf -sconf` prints.
pub fn params_line(configuration: &str) -> Option<String> {
    join_continued(configuration.lines().enumerate(), " ").find_map(|(_, line)| {
        let (key, value) = line.split_once(char::is_whitespace)?;
        (key == "execd_params").then(|| value.split_whitespace().collect::<Vec<_>>().join(" "))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_are_bytes_and_the_case_of_a_suffix_counts() {
        for (text, bytes) in [
            ("64", 64),
            ("0", 0),
            ("64M", 67_108_864),
            ("64m", 64_000_000),
            ("1.5K", 1536),
            ("0.5k", 500),
            ("010", 8),
            ("0x10", 16),
        ] {
            assert_eq!(parse_value(text), Some(Limit::Finite(bytes)), "{text}");
        }
        assert_eq!(parse_value("INFINITY"), Some(Limit::Unlimited));
        for text in ["unlimited", "", "M", "64MB", "-1", "inf", "08", "é", "0+0", "0x+1"] {
            assert_eq!(parse_value(text), None, "{text}");
        }
    }

    #[test]
    fn a_wrapped_line_is_one_string() {
        let printed = "#global:\nqmaster_params  none\nexecd_params    KEEP_ACTIVE=1, \\\n      h_memorylocked=1G;H_MEMORYLOCKED=2G\nx y\n";
        let params = ExecdParams::supplied(&params_line(printed).unwrap());
        assert_eq!(
            (params.value("H_MEMORYLOCKED"), params.value("S_MEMORYLOCKED")),
            (Some("2G"), None)
        );
    }
}

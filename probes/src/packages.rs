//! The versions of installed programs whose behaviour differs between versions.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::process::Command;
use std::time::SystemTime;

use crate::child::Runner;
use crate::{Fault, FaultKind, Optional, Reading, Root};

const DPKG_STATUS: &str = "/var/lib/dpkg/status";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(pub u32, pub u32, pub u32);

impl Version {
    /// Reads `22.05.8`, `1:1.5.2-6+deb12u1` or `12`.
    pub fn parse(text: &str) -> Option<Self> {
        let text = text.split_once(':').map_or(text, |(_epoch, rest)| rest).trim();
        let numeric = text.split(|c: char| !c.is_ascii_digit() && c != '.').next()?;
        let mut parts = numeric.split('.').map(|part| part.parse().ok());
        let mut next = || parts.next().flatten();
        Some(Self(next()?, next().unwrap_or(0), next().unwrap_or(0)))
    }
}

/// The properties of the host's PAM that decide how pam_limits behaves.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PamBuild {
    /// Whether PAM carries Debian's patches.
    pub debian: bool,
    /// The version is `None` on a distribution that we do not know.
    pub version: Option<Version>,
}

/// When a package was last installed or removed. The result is absent on a host without dpkg.
pub fn changed_at(root: &Root) -> Reading<SystemTime> {
    let modified = root.resolve(DPKG_STATUS).metadata().and_then(|metadata| metadata.modified());
    modified.map_err(|error| Fault::io(DPKG_STATUS, &error))
}

/// Reads os-release(5), and returns an empty text if the host has no such file.
fn os_release(root: &Root) -> Reading<String> {
    let release = root.read_first(&["/etc/os-release", "/usr/lib/os-release"])?;
    Ok(release.map(|(text, _)| text).unwrap_or_default())
}

fn release_field<'a>(release: &'a str, key: &str) -> &'a str {
    let value = release.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix('='));
    value.unwrap_or_default().trim().trim_matches(['"', '\''])
}

/// The `ID` in os-release(5), or an empty text if there is none.
pub fn os_id(root: &Root) -> Reading<String> {
    Ok(release_field(&os_release(root)?, "ID").into())
}

pub fn pam_build(root: &Root) -> Reading<PamBuild> {
    if let Some(version) = installed(root, "libpam-modules").optional()? {
        return Ok(PamBuild { debian: true, version: Some(version) });
    }
    let release = os_release(root)?;
    let field = |key: &str| release_field(&release, key);
    let is =
        |name: &str| field("ID") == name || field("ID_LIKE").split(' ').any(|like| like == name);
    let debian_version = root.read("/etc/debian_version").optional()?;
    let number =
        Version::parse(field("VERSION_ID")).or_else(|| Version::parse(debian_version.as_deref()?));
    let debian = is("debian") || debian_version.is_some();
    // Without a package database, infer PAM's version from the distribution's release number.
    let shipped = number.and_then(|Version(major, minor, _)| match major {
        ..=21 if is("ubuntu") => Some(Version(1, 3, 1)),
        22 if is("ubuntu") && minor < 10 => Some(Version(1, 4, 0)),
        ..=25 if is("ubuntu") && (major, minor) < (25, 10) => Some(Version(1, 5, 2)),
        ..=11 if debian => Some(Version(1, 4, 0)),
        12 if debian => Some(Version(1, 5, 2)),
        _ if debian => Some(Version(1, 7, 0)),
        _ if !is("rhel") => None,
        ..=8 => Some(Version(1, 3, 1)),
        9 => Some(Version(1, 5, 1)),
        _ => Some(Version(1, 6, 1)),
    });
    Ok(PamBuild { debian, version: shipped })
}

/// The version of a package according to dpkg. It is absent if the package or dpkg is missing.
pub fn installed(root: &Root, package: &str) -> Reading<Version> {
    let fault = |error| Fault::io(DPKG_STATUS, &error);
    let mut is_wanted = false;
    for line in BufReader::new(File::open(root.resolve(DPKG_STATUS)).map_err(fault)?).split(b'\n') {
        let line = line.map_err(fault)?;
        if let Some(name) = line.strip_prefix(b"Package: ") {
            is_wanted = name == package.as_bytes();
        } else if line.starts_with(b"Status: ") && !line.ends_with(b" installed") {
            is_wanted = false;
        } else if let Some(version) = line.strip_prefix(b"Version: ").filter(|_| is_wanted) {
            let version = Version::parse(&String::from_utf8_lossy(version));
            return version.ok_or_else(|| Fault::malformed(DPKG_STATUS, "a version is no number"));
        }
    }
    Err(FaultKind::Absent.because(format!("{package} is not installed")))
}

/// The version of the first of `packages` that is installed.
pub(crate) fn first_installed(root: &Root, packages: &[&str]) -> Reading<Option<Version>> {
    packages.iter().find_map(|it| installed(root, it).optional().transpose()).transpose()
}

/// The version of the host's UCX, from Debian's or NVIDIA's package, or else from `ucx_info`.
pub fn ucx_version(root: &Root, runner: &Runner) -> Reading<Version> {
    if let Some(version) = first_installed(root, &["libucx0", "ucx"])? {
        return Ok(version);
    }
    if !root.is_live() {
        return Err(FaultKind::Absent.because("ucx_info cannot be run under another root"));
    }
    let output = runner.output("ucx_info", Command::new("ucx_info").arg("-v"))?;
    first_version(&output).ok_or_else(|| Fault::malformed("ucx_info", "-v printed no version"))
}

fn first_version(text: &str) -> Option<Version> {
    text.lines().filter(|line| line.starts_with('#')).find_map(|line| {
        line.split([' ', '=']).filter(|word| word.contains('.')).find_map(Version::parse)
    })
}

/// The version that `program -V` prints as its second word.
pub fn printed_version(runner: &Runner, program: &str) -> Reading<Version> {
    let output = runner.output(program, Command::new(program).arg("-V"))?;
    let version = output.split_whitespace().nth(1).and_then(Version::parse);
    version.ok_or_else(|| Fault::malformed(program, "-V printed no version"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::root::tree;

    #[test]
    fn ucx_info_has_worded_its_version_in_three_ways() {
        for line in
            ["# UCT version=1.13.1 revision 09f", "# Version 1.13.1", "# Library version: 1.13.1"]
        {
            let output = format!("[17.5] [n1:9:0] UCX WARN 2.0\n{line}\n# API headers 1.12.0\n");
            assert_eq!(first_version(&output), Some(Version(1, 13, 1)), "{line}");
        }
    }

    #[test]
    fn the_package_database_beats_the_release() {
        let status = "Package: removed\nStatus: deinstall ok config-files\nVersion: 20.11.7\n\n\
                      Package: libpam-modules\nStatus: install ok installed\nVersion: 1.7.0-5\n";
        let (_directory, root) =
            tree(&[(DPKG_STATUS, status), ("/etc/os-release", "ID=debian\nVERSION_ID=\"12\"\n")]);
        assert_eq!(
            pam_build(&root),
            Ok(PamBuild { debian: true, version: Some(Version(1, 7, 0)) })
        );
        assert!(installed(&root, "removed").unwrap_err().is_absent());
    }

    #[test]
    fn the_release_stands_in_for_a_package_database() {
        for (release, debian, pam) in [
            ("ID=debian\nVERSION_ID=\"12\"", true, Some(Version(1, 5, 2))),
            ("ID=ubuntu\nID_LIKE=debian\nVERSION_ID=\"22.04\"", true, Some(Version(1, 4, 0))),
            (
                "ID=\"rocky\"\nID_LIKE=\"rhel centos fedora\"\nVERSION_ID=\"8.10\"",
                false,
                Some(Version(1, 3, 1)),
            ),
            ("ID=arch", false, None),
        ] {
            let (_directory, root) = tree(&[("/etc/os-release", release)]);
            assert_eq!(pam_build(&root), Ok(PamBuild { debian, version: pam }), "{release}");
        }
    }
}

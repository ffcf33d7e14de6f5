//! Passes a secret between one user's processes on the hosts that share a MUNGE key.

use std::process::Command;

use crate::child::{Output, Runner};
use crate::{Fault, FaultKind, Reading};

/// Wraps `secret` in a credential that munged decodes only for this user.
pub fn seal(runner: &Runner, secret: &str) -> Reading<String> {
    let mut munge = Command::new("munge");
    munge.arg(format!("--restrict-uid={}", rustix::process::geteuid().as_raw()));
    let Output { stdout, stderr, status } = runner.run_with_input("munge", &mut munge, secret)?;
    if status?.success() { Ok(stdout.trim().into()) } else { Err(refusal("munge", &stderr)) }
}

/// Returns the secret in a credential, provided that this same user made the credential.
pub fn unseal(runner: &Runner, credential: &str) -> Reading<String> {
    let output = runner.run_with_input("unmunge", &mut Command::new("unmunge"), credential)?;
    // On each host, munged tells every rank but the first that the credential was replayed. For a
    // replayed or expired credential, unmunge fails but prints the verified content (unmunge.c).
    output.status?;
    let (uid, secret) = parse(&output.stdout).ok_or_else(|| refusal("unmunge", &output.stderr))?;
    if uid != rustix::process::geteuid().as_raw() {
        return Err(FaultKind::Denied.because(format!("unmunge: the user {uid} made it")));
    }
    Ok(secret.into())
}

fn refusal(program: &str, stderr: &str) -> Fault {
    FaultKind::Unreadable.because(stderr.lines().next().unwrap_or(program))
}

/// Returns the uid that made the credential, and the payload after the first empty line.
fn parse(output: &str) -> Option<(u32, &str)> {
    let (metadata, payload) = output.split_once("\n\n")?;
    let user = metadata.lines().find_map(|line| line.strip_prefix("UID:"))?;
    Some((user.rsplit_once('(')?.1.strip_suffix(')')?.parse().ok()?, payload.trim_end()))
}

#[test]
fn the_maker_is_taken_from_the_metadata_alone() {
    let head = "STATUS:          Replayed credential (17)\nUID:             bob (1001)\n\
                UID_RESTRICTION: alice (1000)\nLENGTH:          2\n\n";
    assert_eq!(parse(&format!("{head}0f")), Some((1001, "0f")));
    assert_eq!(parse(&format!("{head}UID: alice (1000)\n\n0f")).unwrap().0, 1001);
    assert_eq!(parse(""), None);
}

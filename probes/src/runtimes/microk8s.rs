//! MicroK8s starts its daemons through scripts inside its snap, which take their settings from the
//! snap's directory `args`: microk8s-resources/wrappers.

use super::document::Files;
use super::option;
use crate::Reading;
use crate::shell::{self, Scanner, Script, Variables};

/// MicroK8s runs its kubelet inside a program of this name.
pub const KUBELET: &str = "kubelite";
const SNAP: &str = "/var/snap/microk8s/";

/// The options of MicroK8s's kubelet, from its arguments file. Any other kubelet gives `None`.
pub fn kubelet_options(files: &mut Files, words: &[String]) -> Reading<Option<Vec<String>>> {
    let Some(file) = option(words, &["kubelet-args-file"]).last() else { return Ok(None) };
    let variables: Variables = [("SNAP_COMMON", "common"), ("SNAP_DATA", "current")]
        .map(|(name, directory)| (name.into(), format!("{SNAP}{directory}")))
        .into();
    let text = files.text(file)?;
    let lines = text.lines().filter(|line| !line.trim_start().starts_with('#'));
    let words = lines.flat_map(str::split_whitespace);
    Ok(Some(words.map(|word| shell::expand(word, &variables)).collect()))
}

/// Scans the script that MicroK8s sources before containerd. Any other containerd gives `None`.
pub fn containerd_script(files: &mut Files, config: &str) -> Reading<Option<Script>> {
    let stem = config.strip_suffix(".toml").filter(|_| config.starts_with(SNAP));
    let Some(stem) = stem else { return Ok(None) };
    files.forget(config);
    files.depend_on(&format!("{stem}-template.toml"));
    let mut scanner = Scanner::new(files.root);
    scanner.file(&format!("{stem}-env"))?;
    // The variables are dropped, because they can hold a proxy's password.
    Ok(Some(Script { variables: Variables::new(), ..scanner.script }))
}

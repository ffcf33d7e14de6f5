//! MicroK8s starts its daemons through scripts inside its snap, which take their settings from the
//! snap's directory `args`: microk8s-resources/wrappers.

use super::document::Files;
use super::option;
use crate::Reading;
use crate::shell::{self, Scanner, Script, Variables};

/// The program that holds its kubelet.
pub const KUBELET: &str = "kubelite";
const SNAP: &str = "/var/snap/microk8s/";

/// `None` for any other kubelet.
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

/// What runs before a containerd with this configuration file. `None` if that is not MicroK8s's.
pub fn containerd_script(files: &mut Files, config: &str) -> Reading<Option<Script>> {
    let stem = config.strip_suffix(".toml").filter(|_| config.starts_with(SNAP));
    let Some(stem) = stem else { return Ok(None) };
    files.forget(config);
    files.depend_on(&format!("{stem}-template.toml"));
    let mut scanner = Scanner::new(files.root);
    scanner.file(&format!("{stem}-env"))?;
    // They can hold a proxy's password.
    Ok(Some(Script { variables: Variables::new(), ..scanner.script }))
}

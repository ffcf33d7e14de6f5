//! The session stack of a PAM service: whether pam_limits runs, and what it reads.

use serde::{Deserialize, Serialize};

use crate::limits_conf::{self, Entry};
use crate::root::{Includes, join_continued};
use crate::{Fault, Location, Reading, Root};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Session {
    /// The service's file, or the file of `other` if PAM falls back to that.
    pub file: String,
    /// Each call of pam_limits that can be reached, in order.
    pub limits: Vec<LimitsCall>,
    /// Whether pam_systemd moves the session to the user's slice.
    pub systemd: bool,
    /// Whether the service's PAM file, or the fallback file `other`, has any session line.
    pub is_configured: bool,
    /// The place of a pam_deny that every session reaches, so that no session can open.
    pub denied_at: Option<Location>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LimitsCall {
    pub at: Location,
    pub conf: Option<String>,
    pub set_all: bool,
    /// An earlier module whose result decides whether this call is reached.
    pub depends_on: Option<Location>,
    pub entries: Vec<Entry>,
}

struct Module {
    at: Location,
    control: String,
    name: String,
    options: Vec<String>,
}

enum Item {
    Module(Module),
    Substack(Vec<Item>),
}

/// Reads a service's session stack. If the service has no session line, PAM uses the stack of
/// `other`: pam_handlers.c, and _pam_dispatch in pam_dispatch.c.
pub fn read_session(root: &Root, service: &str) -> Reading<Session> {
    if service.contains('/') {
        return Err(Fault::malformed(service, "not the name of a PAM service"));
    }
    let mut session = Session { file: format!("/etc/pam.d/{service}"), ..Session::default() };
    for name in [&service.to_lowercase(), "other"] {
        if let Some((file, items)) = load(root, name, &mut Includes::default())?
            && !items.is_empty()
        {
            (session.file, session.is_configured) = (file, true);
            walk(root, &items, None, &mut session)?;
            break;
        }
    }
    Ok(session)
}

fn load(root: &Root, name: &str, includes: &mut Includes) -> Reading<Option<(String, Vec<Item>)>> {
    let paths = match name.starts_with('/') {
        true => vec![name.to_owned()],
        false => ["/etc", "/usr/lib", "/usr/etc"].map(|it| format!("{it}/pam.d/{name}")).into(),
    };
    let Some((text, file)) = root.read_first(&paths)? else { return Ok(None) };
    includes.enter(&file)?;
    let mut items = Vec::new();
    let uncommented = text.lines().map(|line| line.split('#').next().unwrap_or_default());
    let lines = uncommented.enumerate().filter(|(_, line)| !line.trim().is_empty());
    for (index, line) in join_continued(lines, " ") {
        let at = Location::new(&file, index);
        let Some((control, words)) = session_line(&line) else { continue };
        let Some((target, options)) = words.split_first() else { continue };
        let missing = || Fault::malformed(&at, format!("includes {target}, which is missing"));
        let mut included = || Reading::Ok(load(root, target, includes)?.ok_or_else(missing)?.1);
        match control.as_str() {
            "include" => items.extend(included()?),
            "substack" => items.push(Item::Substack(included()?)),
            _ => {
                let name = target.rsplit('/').next().unwrap_or_default().into();
                let options = options.iter().map(|&word| word.into()).collect();
                items.push(Item::Module(Module { at, control, name, options }));
            }
        }
    }
    includes.leave();
    Ok(Some((file, items)))
}

/// Splits a session line into its control field and the rest. Debian's `@include` is an include.
fn session_line(line: &str) -> Option<(String, Vec<&str>)> {
    let (kind, rest) = line.trim_start().split_once(char::is_whitespace)?;
    let (control, rest) = match rest.trim_start() {
        rest if kind == "@include" => ("include", rest),
        _ if !kind.trim_start_matches('-').eq_ignore_ascii_case("session") => return None,
        rest => match rest.strip_prefix('[') {
            Some(bracketed) => bracketed.split_once(']')?,
            None => rest.split_once(char::is_whitespace)?,
        },
    };
    Some((control.to_lowercase(), rest.split_whitespace().collect()))
}

impl Module {
    /// How many following PAM stack entries this module can skip, and whether it always does.
    fn skips(&self) -> (usize, bool) {
        let pairs = || self.control.split_whitespace();
        let action =
            |result: &str| pairs().find_map(|it| it.strip_prefix(result)?.strip_prefix('='));
        let distance = |action: &str| match action {
            "done" | "sufficient" => usize::MAX,
            number => number.parse().unwrap_or(0),
        };
        if matches!(self.name.as_str(), "pam_permit.so" | "pam_unix.so" | "pam_limits.so") {
            // These modules always succeed in opening a session.
            let on_success = action("success").or_else(|| action("default"));
            return (distance(on_success.unwrap_or(&self.control)), true);
        }
        let actions = pairs().map(|pair| pair.rsplit('=').next().unwrap_or(pair));
        (actions.map(distance).max().unwrap_or(0), false)
    }
}

/// Follows the jumps as _pam_dispatch_aux in pam_dispatch.c does. `outer_condition` is the place of
/// an earlier module that may skip all of `items`.
fn walk(
    root: &Root,
    items: &[Item],
    outer_condition: Option<&Location>,
    session: &mut Session,
) -> Reading<()> {
    let mut skipped_until = 0;
    let mut possible_jump: Option<(usize, &Location)> = None;
    for (index, item) in items.iter().enumerate() {
        if index < skipped_until {
            continue;
        }
        let depends_on =
            possible_jump.filter(|&(until, _)| index < until).map(|(_, at)| at).or(outer_condition);
        let module = match item {
            Item::Substack(items) => {
                walk(root, items, depends_on, session)?;
                continue;
            }
            Item::Module(module) => module,
        };
        let is_binding = matches!(module.control.as_str(), "required" | "requisite");
        if module.name == "pam_deny.so" && is_binding && depends_on.is_none() {
            session.denied_at.get_or_insert(module.at.clone());
        }
        session.systemd |= module.name == "pam_systemd.so";
        if module.name == "pam_limits.so" {
            let conf = module.options.iter().rev().find_map(|option| option.strip_prefix("conf="));
            session.limits.push(LimitsCall {
                at: module.at.clone(),
                conf: conf.map(Into::into),
                set_all: module.options.iter().any(|option| option == "set_all"),
                depends_on: depends_on.cloned(),
                entries: limits_conf::read(root, conf)?,
            });
        }
        let (distance, certain) = module.skips();
        let until = distance.saturating_add(index + 1);
        if certain && depends_on.is_none() {
            skipped_until = until;
        } else if possible_jump.is_none_or(|(earlier, _)| until > earlier) {
            possible_jump = Some((until, &module.at));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::root::tree;

    /// The line of each call of pam_limits, and the line of the module that may skip the call.
    fn calls(sshd: &str, common: &str) -> Reading<Vec<(u32, Option<u32>)>> {
        let (_directory, root) = tree(&[
            ("/etc/pam.d/sshd", sshd),
            ("/etc/pam.d/common", common),
            ("/etc/pam.d/other", "@include common"),
        ]);
        let session = read_session(&root, "sshd")?;
        Ok(session
            .limits
            .into_iter()
            .map(|call| (call.at.line, call.depends_on.map(|at| at.line)))
            .collect())
    }

    #[test]
    fn pam_limits_is_found_where_pam_would_reach_it() {
        const LIMITS: &str = "session required pam_limits.so\n";
        for (sshd, common, expected) in [
            ("#session required pam_limits.so\nsession required pam_unix.so", "", vec![]),
            ("auth required pam_limits.so\nsession required pam_unix.so", "", vec![]),
            (
                "\r\n-SESSION\tOptional \\\r\n /lib/security/pam_limits.so # all\r\n",
                "",
                vec![(2, None)],
            ),
            ("auth required pam_unix.so", LIMITS, vec![(1, None)]),
            ("session include common", LIMITS, vec![(1, None)]),
            (
                "@include common\nsession required pam_limits.so",
                "session [default=1] pam_permit.so\nsession requisite pam_deny.so",
                vec![(2, None)],
            ),
            (
                "@include common\nsession required pam_limits.so",
                "session sufficient pam_unix.so",
                vec![],
            ),
            (
                "session substack common\nsession required pam_limits.so",
                "session sufficient pam_unix.so",
                vec![(2, None)],
            ),
            ("session sufficient pam_sss.so\n@include common", LIMITS, vec![(1, Some(1))]),
            (
                "session [success=1 default=ignore] pam_succeed_if.so uid > 9\nsession required pam_limits.so",
                "",
                vec![(2, Some(1))],
            ),
        ] {
            assert_eq!(calls(sshd, common).unwrap(), expected, "{sshd}");
        }
    }

    #[test]
    fn a_session_is_denied_only_where_nothing_can_skip_pam_deny() {
        for (lines, denied) in [
            ("session required pam_deny.so", true),
            ("session required pam_limits.so\nsession requisite pam_deny.so", true),
            ("session [default=1] pam_permit.so\nsession requisite pam_deny.so", false),
            ("session sufficient pam_sss.so\nsession required pam_deny.so", false),
            ("session optional pam_deny.so\nsession required pam_unix.so", false),
        ] {
            let (_directory, root) = tree(&[("/etc/pam.d/other", lines)]);
            assert_eq!(read_session(&root, "sshd").unwrap().denied_at.is_some(), denied, "{lines}");
        }
    }

    #[test]
    fn loops_and_missing_files_are_named() {
        assert_eq!(
            calls("@include common", "@include sshd").unwrap_err().detail,
            "/etc/pam.d/sshd: includes itself"
        );
        assert!(calls("session include gone", "").unwrap_err().detail.contains("gone"));
        assert!(
            calls("session required pam_limits.so conf=/gone", "")
                .unwrap_err()
                .detail
                .contains("/gone")
        );
    }
}

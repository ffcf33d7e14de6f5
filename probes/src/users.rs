//! Users and their groups.

use std::collections::BTreeMap;
use std::ffi::CString;

use nix::unistd;
use serde::{Deserialize, Serialize};

use crate::child::Runner;
use crate::{Fault, FaultKind, Optional, Reading, Root};

/// The hidden command that calls [`answer`].
pub const CHILD_COMMAND: &str = "look-up-users";

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct User {
    pub name: String,
    pub uid: u32,
    pub gid: u32,
    /// All of the user's groups, including the primary one.
    pub groups: Vec<Group>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Group {
    pub gid: u32,
    pub name: Option<String>,
}

#[derive(Serialize, Deserialize)]
enum Request {
    User(String),
    Names(Vec<u32>),
}

/// Looks up a user and their groups. Returns `None` if there is no such user.
pub fn by_name(root: &Root, runner: &Runner, name: &str) -> Reading<Option<User>> {
    if root.is_live() {
        return ask(runner, &Request::User(name.into()));
    }
    let groups = root.read("/etc/group").optional()?.unwrap_or_default();
    let passwd = root.read("/etc/passwd")?;
    let Some((_, uid, gid)) = records(&passwd).find(|it| it.0 == name) else { return Ok(None) };
    let Ok(gid) = gid.parse() else { return Ok(None) };
    let mut groups: Vec<_> = records(&groups)
        .filter(|&(_, id, members)| id == gid || members.split(',').any(|member| member == name))
        .map(|(name, gid, _)| Group { gid, name: Some(name.into()) })
        .collect();
    if groups.iter().all(|group| group.gid != gid) {
        groups.push(Group { gid, name: None });
    }
    Ok(Some(User { name: name.into(), uid, gid, groups }))
}

/// Looks up the name of each uid. A uid without a name is left out.
pub fn names(root: &Root, runner: &Runner, uids: &[u32]) -> Reading<BTreeMap<u32, String>> {
    if root.is_live() {
        return ask(runner, &Request::Names(uids.into()));
    }
    let passwd = root.read("/etc/passwd").optional()?.unwrap_or_default();
    let wanted = records(&passwd).filter(|record| uids.contains(&record.1));
    Ok(wanted.map(|(name, uid, _)| (uid, name.into())).collect())
}

/// Parses passwd or group lines into the name, the id, and the user's gid or the group's members.
fn records(text: &str) -> impl Iterator<Item = (&str, u32, &str)> {
    text.lines().filter_map(|line| {
        let mut fields = line.split(':');
        Some((fields.next()?, fields.nth(1)?.parse().ok()?, fields.next()?))
    })
}

/// Asks the name service in a child, because LDAP can hang and NSS modules would stay in our
/// memory.
fn ask<T: serde::de::DeserializeOwned>(runner: &Runner, request: &Request) -> Reading<T> {
    const NAME: &str = "the name lookup";
    let request = serde_json::to_string(request).map_err(|error| Fault::malformed(NAME, error))?;
    let output = runner.output(NAME, Runner::own_program(CHILD_COMMAND).arg(request))?;
    serde_json::from_str(&output).map_err(|error| Fault::malformed(NAME, error))
}

/// Runs in the child: looks up what the JSON `request` asks for, and returns the answer as JSON.
pub fn answer(request: &str) -> Reading<String> {
    let answer = || -> Result<_, Box<dyn std::error::Error>> {
        Ok(match serde_json::from_str(request)? {
            Request::User(name) => serde_json::to_string(&from_name_service(&name)?)?,
            Request::Names(uids) => {
                let name = |uid: u32| Some((uid, unistd::User::from_uid(uid.into()).ok()??.name));
                let names: BTreeMap<_, _> = uids.into_iter().filter_map(name).collect();
                serde_json::to_string(&names)?
            }
        })
    };
    answer().map_err(|error| FaultKind::Unreadable.because(error.to_string()))
}

fn from_name_service(name: &str) -> Result<Option<User>, Box<dyn std::error::Error>> {
    let Some(user) = unistd::User::from_name(name)? else { return Ok(None) };
    let mut groups = Vec::new();
    for gid in unistd::getgrouplist(&CString::new(user.name.as_str())?, user.gid)? {
        let name = unistd::Group::from_gid(gid)?.map(|group| group.name);
        groups.push(Group { gid: gid.as_raw(), name });
    }
    Ok(Some(User { name: user.name, uid: user.uid.as_raw(), gid: user.gid.as_raw(), groups }))
}

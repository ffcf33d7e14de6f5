//! What pam_limits does to a session's limits: pam_limits.c, with Debian's patches where they apply.

use std::ops::RangeInclusive;

use rdma_health_probes::limits_conf::{Action, Domain, Entry, Setting};
use rdma_health_probes::packages::Version;
use rdma_health_probes::pam::{self, LimitsCall};
use rdma_health_probes::users::User;

use super::Node;
use crate::node::facts::FIRST_USER_ID;
use crate::node::facts::chain::{Chain, EachChain, Oddity, PamRemedy, Remedy};
use crate::node::facts::environment::{Environment, Refusal};
use crate::node::facts::reading::Reading;
use crate::node::launchers::PamSession;
use crate::report::{Bounds, Fix, Limit, Resource};
use crate::text::shell_word;
use crate::units;

/// The ids that useradd gives to people. A range that covers them all applies to the ordinary user.
const PEOPLE: RangeInclusive<u32> = FIRST_USER_ID..=60_000;
/// One version from each range of versions in which pam_limits behaves the same.
const VERSIONS: [Version; 4] =
    [Version(1, 4, 0), Version(1, 5, 2), Version(1, 6, 0), Version(1, 7, 0)];

/// The precedence of a limits.conf line. A lower rank never overrides a higher one, in any order.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Rank {
    Everyone,
    Group,
    User,
}

#[derive(Clone, Copy)]
struct Rule<'a> {
    entry: &'a Entry,
    setting: &'a Setting,
    rank: Rank,
    limit: Limit,
}

/// A line of limits.conf as it was written.
fn text(entry: &Entry) -> String {
    entry.text_with(&entry.domain)
}

#[derive(Clone, Copy)]
struct Build {
    debian: bool,
    version: Version,
}

struct Session<'a> {
    node: &'a Node<'a>,
    build: Build,
    call: &'a LimitsCall,
    user: Option<&'a User>,
}

pub fn apply(node: &Node, pam: &PamSession, user: Option<&User>, job: &mut Environment) {
    let session = match pam.session.required() {
        Ok(session) => session,
        Err(why) => return job.limits.lose(why),
    };
    if !session.is_configured {
        let why = format!("neither {} nor `other` has a session line", session.file);
        return job.limits.lose(&why);
    }
    job.refusal = refusal(&pam.service, session);
    if session.limits.is_empty() {
        job.limits.note(&format!("{} does not call pam_limits", session.file), None);
    }
    let builds = possible_builds(node);
    for call in &session.limits {
        for resource in Resource::ALL {
            let chain = &mut job.limits[resource];
            let before = chain.clone();
            let opened = |chain: &mut Chain, build| {
                Session { node, build, call, user }.apply_call(resource, chain);
                chain.bounds()
            };
            let bounds = opened(chain, builds[0]);
            if builds[1..].iter().any(|&build| opened(&mut before.clone(), build) != bounds) {
                let why = node.facts.host.pam.fault().map_or("it is not known", |it| &it.detail);
                *chain = before;
                chain.lose(format!("the version of PAM decides this, and {why}"), None);
            } else if let Some(at) = call.depends_on.as_ref().filter(|_| bounds != before.bounds())
            {
                chain.lose("whether pam_limits runs depends on another module", Some(at));
            }
        }
    }
}

/// The builds of pam_limits that the host may have; never empty. A limit is known only if all of
/// them give the same result.
fn possible_builds(node: &Node) -> Vec<Build> {
    let any_version = |debian| VERSIONS.map(|version| Build { debian, version });
    match &node.facts.host.pam {
        Reading::Value(pam) => match pam.version {
            Some(version) => vec![Build { debian: pam.debian, version }],
            None => any_version(pam.debian).into(),
        },
        _ => [any_version(false), any_version(true)].concat(),
    }
}

fn refusal(service: &str, session: &pam::Session) -> Option<Refusal> {
    let at = session.denied_at.as_ref()?;
    let own_file = format!("/etc/pam.d/{service}");
    if session.file.ends_with(&format!("/{service}")) {
        let why = format!("pam_deny ({at}) refuses every session of the PAM service {service}");
        return Some(Refusal { why, fix: Fix::advice(format!("Remove the line at {at}.")) });
    }
    let why = format!("{own_file} has no session line, so pam_deny ({at}) refuses every session");
    // The file needs an auth line too, since pam_setcred runs before the session is opened.
    let lines = "'auth required pam_localuser.so' 'account required pam_unix.so' \
                 'session required pam_limits.so'";
    let file = shell_word(&own_file);
    let fix = Fix::advice(format!("Give it lines of its own in {own_file}, which belongs in the node image."))
        .run(format!("test -e {file} && echo >>{file} && echo 'session required pam_limits.so' >>{file} || printf '%s\\n' {lines} >{file}"));
    Some(Refusal { why, fix })
}

impl<'a> Session<'a> {
    fn is_at_least(&self, version: Version) -> bool {
        self.build.version >= version
    }

    /// On Debian, wildcards and groups do not apply to root.
    fn spares_root(&self) -> bool {
        self.build.debian && self.user.is_some_and(|user| user.uid == 0)
    }

    /// The rank of a line with this domain, or `None` if the line does not apply to the user.
    fn rank(&self, domain: &str) -> Option<Rank> {
        self.rank_if(domain, self.spares_root())
    }

    fn rank_if(&self, domain: &str, spares_root: bool) -> Option<Rank> {
        let Some(user) = self.user else {
            let people = [PEOPLE.start(), PEOPLE.end()];
            return match Domain::parse(domain)? {
                Domain::Everyone => Some(Rank::Everyone),
                Domain::Uids(uids) if people.iter().all(|it| uids.contains(it)) => Some(Rank::User),
                _ => None,
            };
        };
        if domain == user.name {
            return Some(Rank::User);
        }
        let in_group = match Domain::parse(domain)? {
            Domain::Uids(uids) => return uids.contains(&user.uid).then_some(Rank::User),
            // For root, Debian's patch treats a range of group ids as a range of user ids.
            Domain::PrimaryGids(ids) if spares_root => {
                return ids.contains(&0).then_some(Rank::User);
            }
            Domain::GroupId(0) if spares_root => return Some(Rank::User),
            _ if spares_root => return None,
            Domain::Everyone => return Some(Rank::Everyone),
            Domain::Name => false,
            Domain::Group(name) => user.groups.iter().any(|it| it.name.as_deref() == Some(name)),
            Domain::GroupId(gid) => user.groups.iter().any(|group| group.gid == gid),
            Domain::PrimaryGids(gids) => gids.contains(&user.gid),
        };
        in_group.then_some(Rank::Group)
    }

    /// The lines that decide the soft and the hard limit.
    fn winners(&self, resource: Resource) -> [Option<Rule<'a>>; 2] {
        let (mut soft, mut hard) = (None::<Rule>, None::<Rule>);
        for entry in &self.call.entries {
            let Action::Set(setting) = &entry.action else { continue };
            if setting.resource != resource || self.rejects(setting) {
                continue;
            }
            let (Some(rank), Some((limit, _))) = (self.rank(&entry.domain), setting.limit()) else {
                continue;
            };
            let rule = Rule { entry, setting, rank, limit };
            let beats = |earlier: Option<Rule>| earlier.is_none_or(|earlier| rank >= earlier.rank);
            // A `-` line sets both limits, but pam_limits skips both if its soft one is outranked.
            if setting.soft && !beats(soft) {
                continue;
            } else if setting.soft {
                soft = Some(rule);
            }
            if setting.hard && beats(hard) {
                hard = Some(rule);
            }
        }
        [soft, hard]
    }

    /// From PAM 1.6.0 on, the value is the rest of the line, so `unlimited junk` is rejected.
    fn rejects(&self, setting: &Setting) -> bool {
        let value = &setting.value;
        let is_number =
            value.trim_start_matches(['+', '-']).starts_with(|c: char| c.is_ascii_digit());
        setting.trailing_words && !is_number && self.is_at_least(Version(1, 6, 0))
    }

    fn remedy(&self, [soft, hard]: [Option<Rule>; 2]) -> PamRemedy {
        let domain = |rule: Option<Rule>| match (rule, self.user) {
            (Some(rule), _) => rule.entry.domain.clone(),
            (None, Some(root)) if self.spares_root() => root.name.clone(),
            (None, _) => "*".into(),
        };
        let files = soft.into_iter().chain(hard).map(|rule| &rule.entry.at.file);
        let drop_ins = files.filter(|file| file.contains("limits.d/"));
        PamRemedy {
            soft_domain: domain(soft),
            hard_domain: domain(hard),
            conf: self.call.conf.clone(),
            after: drop_ins.max_by_key(|file| file.rsplit('/').next()).cloned(),
            exemption: None,
        }
    }

    fn apply_call(&self, resource: Resource, chain: &mut Chain) {
        let rules = self.winners(resource);
        let remedy = self.remedy(rules);
        chain.reads_limits_conf = true;
        // Even on Debian, an exemption for a group applies to root.
        let exempts = |entry: &&Entry| {
            entry.action == Action::Exempt
                && self.rank_if(&entry.domain, false) > Some(Rank::Everyone)
        };
        if let Some(entry) = self.call.entries.iter().find(exempts) {
            let source = format!("`{}` turns pam_limits off", text(entry));
            let remedy = Remedy::Pam(PamRemedy { exemption: Some(entry.at.clone()), ..remedy });
            return chain.set(source, Some(&entry.at), chain.bounds(), remedy);
        }
        let inherited = chain.bounds();
        self.start_from_init(resource, chain);
        self.apply_rules(resource, rules, chain);
        chain.remedy = Remedy::Pam(remedy);
        if resource == Resource::Memlock {
            self.find_oddities(rules, chain);
        }
        if resource == Resource::Nofile
            && chain.bounds().hard.is_some_and(|hard| self.node.exceeds_nr_open(hard))
        {
            // If the kernel refuses the limit, Debian keeps the old one; elsewhere the login fails.
            let kept = if self.build.debian { inherited } else { Bounds::UNKNOWN };
            chain.adjust("the kernel refuses a limit above fs.nr_open", None, kept);
        }
    }

    /// With `set_all`, pam_limits first takes the limits of PID 1. Debian before PAM 1.7 always does.
    fn start_from_init(&self, resource: Resource, chain: &mut Chain) {
        let debian = self.build.debian;
        if !self.call.set_all && (!debian || self.is_at_least(Version(1, 7, 0))) {
            return;
        }
        let init = self.node.facts.processes.init.required();
        let mut bounds = init.map_or(Bounds::UNKNOWN, |init| init.limits[resource]);
        if debian && resource == Resource::Nofile {
            bounds.soft = bounds.soft.map(|soft| soft.min(Limit::Finite(1024)));
        }
        let source = match bounds.soft {
            Some(_) => "pam_limits starts from the limit of PID 1",
            None => "pam_limits starts from the limit of PID 1, which could not be read",
        };
        if matches!(chain.remedy, Remedy::Unit { after: Some(_), .. })
            && bounds.soft.is_some()
            && bounds.soft < chain.bounds().soft
        {
            chain.oddities.push(Oddity::no_effect(chain.blame(), None, source));
        }
        chain.set(source, Some(&self.call.at), bounds, Remedy::None);
    }

    fn value(&self, resource: Resource, rule: Rule) -> Option<Limit> {
        if resource != Resource::Nofile || rule.limit != Limit::Unlimited {
            return Some(rule.limit);
        }
        match self.is_at_least(Version(1, 5, 2)) {
            true => self.node.facts.host.nr_open.required().ok().copied().map(Limit::Finite),
            // Older Debian passes "unlimited" to the kernel. Other distributions' patches differ.
            false => self.build.debian.then_some(Limit::Unlimited),
        }
    }

    fn apply_rules(&self, resource: Resource, [soft, hard]: [Option<Rule>; 2], chain: &mut Chain) {
        let start = chain.bounds();
        let hard_limit = hard.map_or(start.hard, |rule| self.value(resource, rule));
        let asked = soft.map_or(start.soft, |rule| self.value(resource, rule));
        let bounds = Bounds { soft: asked.min(hard_limit), hard: hard_limit };
        let step = |chain: &mut Chain, rule: Rule, bounds, decides: bool| {
            let (source, at) = (format!("`{}`", text(rule.entry)), Some(&rule.entry.at));
            if decides {
                chain.set(source, at, bounds, Remedy::None)
            } else {
                chain.adjust(source, at, bounds)
            }
        };
        let same_line = soft.zip(hard).is_some_and(|(soft, hard)| soft.entry.at == hard.entry.at);
        if let Some(rule) = hard.filter(|_| !same_line) {
            let so_far = Bounds { soft: start.soft.min(hard_limit), hard: hard_limit };
            step(chain, rule, so_far, bounds.soft == hard_limit);
        }
        match soft {
            Some(rule) => step(chain, rule, bounds, bounds.soft == asked),
            None if hard.is_none() => {
                let file = self.call.conf.as_deref().unwrap_or("limits.conf or limits.d");
                chain.note(format!("no {} line in {file} applies", resource.name()), None);
            }
            None => {}
        }
    }

    fn find_oddities(&self, [soft, hard]: [Option<Rule>; 2], chain: &mut Chain) {
        let bounds = chain.bounds();
        let mut found = Vec::new();
        let no_effect = |rule: Rule, why: String| {
            Oddity::no_effect(text(rule.entry), Some(&rule.entry.at), why)
        };
        if let Some(rule) = soft.filter(|rule| bounds.hard.is_some_and(|hard| hard < rule.limit)) {
            let hard = units::limit(Resource::Memlock, bounds.hard);
            found.push(no_effect(rule, format!("a soft limit cannot exceed the hard one, {hard}")));
        }
        let is_above_soft = |rule: &Rule| bounds.soft.is_some_and(|soft| soft < rule.limit);
        if let (None, Some(rule)) = (soft, hard.filter(is_above_soft)) {
            found.push(no_effect(rule, "RDMA is charged against the soft limit".into()));
        }
        for rule in soft.into_iter().chain(hard) {
            let suffix = rule.setting.limit().map_or("", |(_, suffix)| suffix);
            if !["", "k", "kb", "kib"].contains(&suffix.to_ascii_lowercase().as_str()) {
                let read_as = units::limit(Resource::Memlock, Some(rule.limit));
                let why = format!("pam_limits ignores `{suffix}`, and reads {read_as}");
                found.push(Oddity::misread(text(rule.entry), Some(&rule.entry.at), why));
            }
        }
        found.dedup();
        let is_skipped = |entry: &&Entry| match &entry.action {
            Action::Skipped { .. } => true,
            Action::Set(setting) => setting.resource == Resource::Memlock && self.rejects(setting),
            Action::Exempt => false,
        };
        for entry in self.call.entries.iter().filter(is_skipped).take(8) {
            // Another user's malformed line is not quoted, since any word of it may be a user name.
            let text = self.rank(&entry.domain).map_or("a memlock line".into(), |_| text(entry));
            let why = match entry.action {
                Action::Set(_) => {
                    "this pam_limits skips it, for the words or the carriage return (CRLF) after the value"
                }
                _ => "pam_limits skips it: it wants DOMAIN soft|hard|- memlock KIB|unlimited",
            };
            found.push(Oddity::no_effect(text, Some(&entry.at), why));
        }
        chain.oddities.extend(found);
    }
}

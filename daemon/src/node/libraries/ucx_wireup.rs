//! What UCX needs beside an RC transport: another one, over which it connects the first.

use itertools::Itertools;
use rdma_health_probes::library_conf::Line;

use super::Ucx;

/// The names in `UCX_TLS` that bring no transport for the first message, each with the alias that
/// does: ucp_tl_aliases in ucp_context.c.
const BARE_TRANSPORTS: [(&str, &str); 2] = [("rc_verbs", "rc_v"), ("rc_mlx5", "rc_x")];
/// The beginnings of the names that bring such a transport, apart from `tcp`.
const CONNECTING: [&str; 6] = ["all", "ib", "rc", "ud", "dc", "srd"];

impl<'a> Ucx<'a> {
    /// The network interfaces in `UCX_NET_DEVICES`. A fix must keep them, since TCP needs them.
    pub fn interfaces(&self, is_device: impl Fn(&str) -> bool) -> Vec<&str> {
        let lists = self.selection.iter().filter(|it| !it.excludes);
        let entries = lists.flat_map(|it| &it.entries).filter(|it| it.port.is_none());
        let is_name = |name: &&str| {
            !name.is_empty()
                && name.chars().all(|it| it.is_ascii_alphanumeric() || "._-".contains(it))
        };
        entries.map(|it| it.name.as_str()).filter(is_name).filter(|it| !is_device(it)).collect()
    }

    /// The `UCX_TLS` line, if UCX cannot connect the RC transport in it, and a value that works.
    pub fn without_wireup(&self) -> Option<(&'a Line, String)> {
        let line = self.conf.get(Self::TRANSPORTS).filter(|it| !it.value.starts_with('^'))?;
        let alias = |name: &str| BARE_TRANSPORTS.iter().find(|it| it.0 == name).map(|it| it.1);
        let has_interface = self
            .selection
            .as_ref()
            .is_none_or(|list| list.excludes || list.entries.iter().any(|it| it.port.is_none()));
        let connects = |name: &str| match name.trim_start_matches('\\') {
            name if name.starts_with("tcp") => has_interface,
            name => alias(name).is_none() && CONNECTING.iter().any(|it| name.starts_with(it)),
        };
        let mut names = line.value.split(',');
        let lacks_wireup =
            names.clone().any(|it| alias(it).is_some()) && !names.clone().any(connects);
        lacks_wireup.then(|| (line, names.by_ref().map(|it| alias(it).unwrap_or(it)).join(",")))
    }
}

#[test]
fn a_bare_rc_transport_needs_another_that_has_a_device() {
    for (transports, devices, better) in [
        ("rc_verbs,self,sm", "all", Some("rc_v,self,sm")),
        ("rc_mlx5,tcp", "mlx5_0:1", Some("rc_x,tcp")),
        ("rc_mlx5,tcp", "mlx5_0:1,eth0", None),
        ("rc_verbs,tcp", "all", None),
        ("rc_verbs,ud_verbs:aux", "all", None),
        ("rc,self", "all", None),
        ("self,sm", "all", None),
        ("^rc_verbs", "all", None),
    ] {
        let lines =
            [Line::exported(Ucx::TRANSPORTS, transports), Line::exported(Ucx::DEVICES, devices)];
        let found = Ucx::new(&lines, None).without_wireup().map(|it| it.1);
        assert_eq!(found.as_deref(), better, "{transports} {devices}");
    }
}

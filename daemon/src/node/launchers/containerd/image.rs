//! Operating systems that have no shell and rewrite containerd's files at each boot. A limit can be
//! raised only in the system's own settings.

use rdma_health_probes::packages;

use super::SYNTAX;
use crate::node::launchers::prelude::*;

/// The system, by its `ID` in os-release.
#[derive(Clone, Copy, strum::EnumString)]
#[strum(serialize_all = "lowercase")]
pub enum Image {
    Bottlerocket,
    Talos,
}

impl Image {
    pub fn read(survey: &mut Survey) -> Option<Self> {
        let id =
            survey.sources.read_part(SYNTAX.source, "system", |it| packages::os_id(&it.rootfs));
        // The operating system only decides how a fix is worded, so it is ignored if unreadable.
        let Reading::Value(id) = id else { return None };
        id.parse().ok()
    }

    /// Points the fix for each known limit at the operating system's own settings.
    pub fn set_remedies(self, limits: &mut Chains) {
        for resource in Resource::ALL {
            let chain = &mut limits[resource];
            match chain.remedy {
                Remedy::None | Remedy::Ready(_) => {}
                Remedy::Process => {
                    let source =
                        "the system gives containerd this limit, and no base spec replaces it";
                    chain.set(source, None, chain.bounds(), Remedy::Launcher);
                }
                _ => chain.remedy = Remedy::Launcher,
            }
        }
    }

    pub fn raise(self, resource: Resource, target: Option<u64>) -> Fix {
        Fix::advice(match self {
            Self::Bottlerocket => {
                let name = match resource {
                    Resource::Memlock => "max-locked-memory",
                    Resource::Nofile => "max-open-files",
                    Resource::Stack => "max-stack-size",
                    Resource::As => "max-address-space",
                    Resource::Nproc => "max-processes",
                };
                format!(
                    "In Bottlerocket's user data, set soft-limit and hard-limit to {} under \
                     [settings.oci-defaults.resource-limits.{name}], and replace the node.",
                    super::runtime::signed(target)
                )
            }
            Self::Talos => format!(
                "In Talos's machine configuration, put {{type: RLIMIT_{}, soft: {1}, hard: {1}}} into \
                 the list machine.baseRuntimeSpecOverrides.process.rlimits. Applying that reboots the \
                 node, so drain it first.",
                resource.constant(),
                target.unwrap_or(u64::MAX)
            ),
        })
    }
}

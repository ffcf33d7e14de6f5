//! The words and the fix for a traffic class that is dropped while another passes.

use itertools::Itertools;
use rdma_health_probes::verbs::traffic::{SMALL_BYTES, Stage};

use super::flow_wording::and_list;
use super::flows::DroppedClasses;
use super::wording::{Describer, Symptom};
use crate::preflight::results::{Library, LinkError, TrafficClass};
use crate::report::{Code, Fix, SettingEdit, Severity};

/// A variable whose value differs between a dropped class and one that passed.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Difference {
    field: &'static str,
    variable: String,
    dropped: u8,
    passed: u8,
}

impl Describer<'_> {
    pub(super) fn dropped_class(&self) -> Option<Symptom> {
        let campaign = self.campaign;
        let number = campaign.mostly(&self.diagnosis.links, LinkError::ClassDropped)?[0];
        let (attempt, link) = (&campaign.failures.get(&number)?.0, campaign.link(number));
        let dropped = attempt.flows.dropped.as_ref()?;
        let mut ends = [link.from, link.to];
        ends.sort_by_key(|end| !self.diagnosis.ports.contains(end));
        // The ends can have different settings, and one of them may never have left the good class.
        let differences = |end| self.differences(end, dropped);
        let differences = ends.into_iter().map(differences).find(|it| !it.is_empty())?;
        let (code, passes) = match dropped.stage {
            Stage::Full => {
                (Code::PathMtu, format!("passes {SMALL_BYTES} bytes but not {}", attempt.mtu))
            }
            _ => (Code::PathDead, "passes nothing".into()),
        };
        let bad =
            differences.iter().map(|it| format!("{} {} ({})", it.field, it.dropped, it.variable));
        let good = differences.iter().map(|it| format!("{} {}", it.field, it.passed)).unique();
        let does = format!("{passes} in {}", and_list(bad));
        let detail = format!("The same links pass in {}.", and_list(good));
        let values = differences.into_iter().map(|it| (it.variable, it.passed));
        let edit = SettingEdit::SetClass(values.collect());
        let advice = format!(
            "{} The suspects are the switches' queues and filters for that class.",
            edit.for_user()
        );
        let fix = Some(Fix { edit: Some(edit), ..Fix::advice(advice) });
        Some(Symptom { detail, fix, ..Symptom::new(code, Severity::Fail, does) })
    }

    fn differences(&self, end: u32, dropped: &DroppedClasses) -> Vec<Difference> {
        let classes = self.campaign.classes(end);
        let class = |index: usize| classes.get(index).or(classes.first());
        let default = TrafficClass::default();
        let good = dropped.passed.and_then(class).unwrap_or(&default);
        let level_variable = match self.campaign.end(end).port.library {
            Library::Nccl => "NCCL_IB_SL",
            Library::Ucx => "UCX_IB_SL",
        };
        // The name comes from another rank, and goes into a line that is meant for a shell.
        let is_name = |name: &str| name.bytes().all(|it| it.is_ascii_alphanumeric() || it == b'_');
        let mut differences = Vec::new();
        for bad in dropped.classes.iter().filter_map(|&index| class(index)) {
            // A class that the driver forces is the same on every flow, and InfiniBand ignores it.
            let setting = bad.setting.as_deref().filter(|&it| is_name(it) && it != level_variable);
            for (field, variable, dropped, passed) in [
                ("traffic class", setting, bad.value, good.value),
                ("service level", Some(level_variable), bad.service_level, good.service_level),
            ] {
                if let Some(variable) = variable.filter(|_| dropped != passed) {
                    differences.push(Difference {
                        field,
                        variable: variable.into(),
                        dropped,
                        passed,
                    });
                }
            }
        }
        differences.into_iter().unique().collect()
    }
}

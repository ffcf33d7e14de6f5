//! Strips a report of everything that came from /etc or describes users.
//!
//! Any sentence may quote a setting or name a user, so none is kept. A replay produces the
//! sentences again. The fields to keep are listed, so that a new field is left out by default.

use crate::report::event::EventKind;
use crate::report::rail::{OtherPort, Rail};
use crate::report::{Device, Finding, Report, Source, Trial};

pub fn report(report: Report) -> Report {
    let device = |device: Device| Device {
        holders: Vec::new(),
        trial: device.trial.map(|trial| Trial { reason: None, ..trial }),
        ..device
    };
    let finding = |it: Finding| Finding {
        code: it.code,
        severity: it.severity,
        scope: it.scope,
        leaves_unknown: it.leaves_unknown,
        device: it.device,
        port: it.port,
        step: it.step,
        ..Finding::default()
    };
    let rail = |it: Rail| Rail {
        device: it.device,
        port: it.port,
        transport: it.transport,
        active: it.active,
        netdev: it.netdev,
        netdev_mtu: it.netdev_mtu,
        mtu: it.mtu,
        lid: it.lid,
        gids: it.gids,
        pkeys: it.pkeys,
        routes: it.routes,
        other_addresses: it.other_addresses,
        pfc: it.pfc,
        counters: it.counters,
        recent: it.recent,
        ..Rail::default()
    };
    let other =
        |it: OtherPort| OtherPort { device: it.device, port: it.port, ..OtherPort::default() };
    Report {
        schema: report.schema,
        version: report.version,
        host: report.host,
        roles: report.roles,
        collected_at: report.collected_at,
        status: report.status,
        has_unknown: report.has_unknown,
        memory_bytes: report.memory_bytes,
        devices: report.devices.into_iter().map(device).collect(),
        findings: report.findings.into_iter().map(finding).collect(),
        sources: report.sources.into_iter().map(|it| Source { detail: None, ..it }).collect(),
        rails: report.rails.map(|rails| rails.into_iter().map(rail).collect()),
        other_ports: report.other_ports.into_iter().map(other).collect(),
        events: report.events.into_iter().filter(|it| it.kind != EventKind::Limit).collect(),
        events_since: report.events_since,
        ..Report::default()
    }
}

//! Lines of nccl.conf and ucx.conf that do not do what was meant, and the devices that they select.

use itertools::Itertools;
use rdma_health_probes::library_conf::{Line, Quirk};

use super::{Case, fix};
use crate::node::libraries::{
    self, Conf, Entry, Libraries, Library, Mistake, Nccl, Selection, Ucx, sockets,
};
use crate::report::rail::{Choice, Rail, Transport};
use crate::report::{Code, Evidence, Finding, Fix, SettingEdit, Severity};
use crate::text::shell_word;
use crate::units::hostlist;

/// Caps the findings per library, so that a file full of errors does not swamp the report.
const MAX_FINDINGS: usize = 16;

impl Library {
    pub const ALL: [Self; 2] = [Self::Nccl, Self::Ucx];

    /// Makes a finding about this library mere information on a host where no job runs the library,
    /// and unknown where that cannot be told.
    pub fn weigh(self, case: &Case, finding: Finding) -> Finding {
        match case.runs(self) {
            Ok(false) => finding.at_most(Severity::Info),
            Err(why) if finding.severity != Severity::Info => {
                finding.adding(format!("Whether the host has a GPU is unknown: {why}.")).undecided()
            }
            _ => finding,
        }
    }

    pub fn conf<'a>(self, libraries: &Libraries<'a>) -> Conf<'a> {
        if self == Self::Nccl { libraries.nccl.conf } else { libraries.ucx.conf }
    }

    /// What the library would choose on this rail, or `None` if it cannot use the rail.
    pub fn choice(self, rail: &Rail) -> Option<&Choice> {
        if self == Self::Nccl { &rail.nccl } else { &rail.ucx }.as_ref()
    }

    fn rails<'a>(self, case: &'a Case) -> impl Iterator<Item = &'a Rail> {
        case.hardware.rails.iter().filter(move |rail| self.choice(rail).is_some())
    }

    /// A fix that selects the rails and nothing else, in a form that every version of the library
    /// accepts.
    fn select_rails(self, case: &Case, libraries: &Libraries) -> Fix {
        let list = self.rails(case).map(Rail::name).join(",");
        let (name, value) = match self {
            Self::Nccl => (Nccl::HCA, format!("={list}")),
            Self::Ucx => {
                let interfaces = libraries.ucx.interfaces(|it| case.hardware.device(it).is_some());
                (Ucx::DEVICES, [vec![list.as_str()], interfaces].concat().join(","))
            }
        };
        let fix = SettingEdit::SelectRails { name, value: value.clone() }.for_admin();
        rewrite(fix, self.conf(libraries), name, Some(&value))
    }
}

pub fn setting(line: &Line) -> String {
    format!("`{}` ({})", libraries::text(line), libraries::place(line))
}

/// A command that replaces the line with `text`, or without `text` comments it out.
fn edit(line: &Line, text: Option<&str>) -> String {
    let change = text.map_or("s/^/#/".into(), |text| format!("c\\{}", text.replace('\\', "\\\\")));
    let script = format!("{}{change}", line.at.line).replace('\'', r"'\''");
    format!("sed -i --follow-symlinks '{script}' {}", shell_word(&line.at.file))
}

/// Adds to `fix` the commands that set `name` to `value` in the library's files, or that unset it.
pub fn rewrite(mut fix: Fix, conf: Conf, name: &str, value: Option<&str>) -> Fix {
    let (text, winner) = (value.map(|value| format!("{name}={value}")), conf.get(name));
    let losers = conf.named(name).filter(|line| Some(*line) != winner && !line.is_conditional);
    fix.commands.extend(losers.take(MAX_FINDINGS).map(|line| edit(line, None)));
    fix.commands.extend(match winner {
        Some(line) => Some(edit(line, text.as_deref())),
        // The empty line is needed in case the file does not end with a newline.
        None => text.map(|text| fix::append(conf.site_file, &["", &text])),
    });
    fix
}

pub fn of_files(case: &Case) -> Vec<Finding> {
    let libraries = Libraries::new(&case.hardware.library_files);
    let of_library = |library: Library| {
        let mistakes = match library {
            Library::Nccl => libraries.nccl.mistakes(),
            Library::Ucx => libraries.ucx.mistakes(),
        };
        let selection = libraries.selection(library);
        // A misread device list also selects the wrong devices, which is not reported a second
        // time.
        let list_is_valid =
            selection.is_none_or(|list| mistakes.iter().all(|it| it.line != list.line));
        let graded = |it: Mistake| {
            let is_harmless = it.oddity.code == Code::SettingMisread
                && libraries.nccl.is_harmless(it.line, &case.hardware.rails);
            mistake(it).at_most(Severity::warn_if(!is_harmless))
        };
        let mut findings = mistakes.into_iter().take(MAX_FINDINGS).map(graded).collect_vec();
        if let Some(selection) = selection.filter(|_| list_is_valid) {
            findings.extend(selected(case, library, selection, &libraries));
        }
        findings.extend(match library {
            Library::Nccl => of_nccl(case, &libraries, list_is_valid),
            Library::Ucx => of_ucx(case, &libraries),
        });
        findings.into_iter().map(move |finding| library.weigh(case, finding))
    };
    let has_rails = |library: &Library| library.rails(case).next().is_some();
    Library::ALL.into_iter().filter(has_rails).flat_map(of_library).collect()
}

fn mistake(Mistake { line, oddity, correction }: Mistake) -> Finding {
    let does = if oddity.code == Code::SettingMisread { "is misread" } else { "has no effect" };
    let file = &line.at.file;
    let fix = match correction {
        _ if line.quirk == Some(Quirk::OldMacLineEnd) => SettingEdit::UseUnixLineEnds
            .for_admin()
            .run(format!(r"sed -i --follow-symlinks 's/\r/\n/g' {}", shell_word(file))),
        Some(text) => SettingEdit::Replace(text.clone()).for_admin().run(edit(line, Some(&text))),
        None if line.is_exported() => SettingEdit::CorrectVariable.for_admin(),
        None => SettingEdit::CorrectFile(file.clone()).for_admin(),
    };
    let (text, place, why) = (oddity.text, libraries::place(line), oddity.why);
    Finding::new(oddity.code, format!("`{text}` ({place}) {does}: {why}.")).with_fix(fix)
}

fn selected(
    case: &Case,
    library: Library,
    selection: &Selection,
    libraries: &Libraries,
) -> Option<Finding> {
    let hardware = case.hardware;
    let is_there = |entry: &Entry| {
        let ports = hardware.devices.ports().map(|(device, port)| (device.name(), port.number));
        let left_out = hardware.left_out.iter().map(|it| (it.as_str(), entry.port.unwrap_or(1)));
        ports.chain(left_out).any(|(name, number)| selection.matches(entry, name, number))
    };
    // In UCX's list, a name without `:PORT` is most likely a network interface, not an RDMA device.
    let is_device = |entry: &&Entry| library == Library::Nccl || entry.port.is_some();
    let asked = selection.entries.iter().filter(is_device).filter(|_| !selection.excludes);
    let absent: Vec<String> = asked.filter(|it| !is_there(it)).map(Entry::to_string).collect();
    let takes_a_rail = library.rails(case).any(|rail| selection.takes(&rail.device, rail.port));
    let outcome = if takes_a_rail { "silently ignores that" } else { "is left without a rail" };
    let line = setting(selection.line);
    let (summary, is_harmful) = match absent.join(", ") {
        _ if hardware.devices.gap.is_some() || (absent.is_empty() && takes_a_rail) => return None,
        // For UCX, having no rail is harmless: sites that run NCCL often limit UCX to TCP.
        _ if absent.is_empty() => {
            (format!("With {line}, {library} {outcome}."), library != Library::Ucx)
        }
        absent => {
            (format!("{line} names {absent}, which this host lacks. {library} {outcome}."), true)
        }
    };
    let finding =
        Finding::new(Code::SelectedDeviceMissing, summary).at_most(Severity::warn_if(is_harmful));
    Some(finding.with_fix(library.select_rails(case, libraries)))
}

fn of_nccl(case: &Case, libraries: &Libraries, list_is_valid: bool) -> Vec<Finding> {
    let (nccl, hardware) = (&libraries.nccl, &case.hardware);
    let older = |line: &Line| {
        let summary = format!(
            "{} ends with a carriage return, which older versions of NCCL take for a part of the value.",
            setting(line)
        );
        let fix =
            SettingEdit::UseUnixLineEnds.for_admin().run(edit(line, Some(&libraries::text(line))));
        let severity = Severity::warn_if(case.inside_job);
        Finding::new(Code::SettingMisread, summary).at_most(severity).with_fix(fix)
    };
    // `preflight` tests the sockets as each release would choose them.
    let is_untested = |line: &&Line| !case.inside_job || line.name != sockets::IFNAME;
    let mut findings = nccl.with_carriage_return().filter(is_untested).map(older).collect_vec();
    if let Some(line) = nccl.disabled_by() {
        let fix = Fix::advice(match line.name.as_str() {
            Nccl::NET => "Take it out, unless jobs are meant to run over TCP.",
            _ => "Take it out, unless a plug-in carries NCCL's traffic.",
        });
        let summary = format!("With {}, NCCL is left without a rail.", setting(line));
        let fix = rewrite(fix, nccl.conf, &line.name, None);
        findings.push(Finding::new(Code::SelectedDeviceMissing, summary).with_fix(fix));
    }
    if !list_is_valid || case.runs(Library::Nccl) == Ok(false) {
        return findings;
    }
    let Some(main) = Library::Nccl.rails(case).next() else { return findings };
    let (mut mixed, mut extra) = (Vec::new(), Vec::new());
    for (device, port) in hardware.devices.ports() {
        let (name, number) = (device.name(), port.number);
        let mut others = hardware.other_ports.iter();
        let is_unfit = others.any(|it| !it.is_fit && it.device == name && it.port == number);
        let is_supported = port.is_infiniband() || port.link_layer.as_deref() == Some("ethernet");
        if !port.is_active() || !nccl.takes(name, number) || is_unfit || !is_supported {
            continue;
        }
        if port.is_infiniband() == (main.transport == Transport::Roce) {
            mixed.push((name, port));
        } else if !hardware.rails.iter().any(|it| it.device == name && it.port == number) {
            extra.push((name, port));
        }
    }
    let with = nccl.selection.as_ref().map(|it| format!("With {}", setting(it.line)));
    let cause = with.unwrap_or_else(|| format!("Without {}", Nccl::HCA));
    let of_mixed = "beside rails of another link layer, and cannot connect the two";
    for (code, ports, outcome) in [
        (Code::LinkLayersMixed, mixed, of_mixed),
        (Code::NonRailSelected, extra, "too, which is no rail"),
    ] {
        let Some((first, _)) = ports.first() else { continue };
        let more =
            if ports.len() > 1 { format!(" and {} more", ports.len() - 1) } else { String::new() };
        let finding = Finding::new(code, format!("{cause}, NCCL takes {first}{more} {outcome}."))
            .for_device(first);
        let layers = ports.iter().take(MAX_FINDINGS).map(|(name, port)| {
            let layer = port.link_layer.as_deref().unwrap_or_default();
            Evidence::new(format!("{name} port {}", port.number), layer)
        });
        let mut fix = Library::Nccl.select_rails(case, libraries);
        if Library::Nccl.rails(case).any(|rail| rail.transport != main.transport) {
            fix = Fix::advice(format!("List the ports of one link layer in {}.", Nccl::HCA));
        }
        findings.push(finding.with_evidence(layers).with_fix(fix));
    }
    findings
}

/// UCX opens every active port unless told otherwise. It prefers the fastest, so most jobs run well.
pub fn non_rails_of_ucx(case: &Case) -> Option<Finding> {
    let (hardware, libraries) = (case.hardware, Libraries::new(&case.hardware.library_files));
    let ucx = &libraries.ucx;
    Library::Ucx.rails(case).next().filter(|_| ucx.without_rdma(true).is_none())?;
    let taken = hardware.other_ports.iter().filter(|other| {
        let port = hardware.devices.port(&other.device, other.port);
        // UCX has no transport for iWARP or usNIC, whose node types are not that of a CA.
        let is_open = port.is_some_and(|(device, port)| {
            port.is_active()
                && (port.is_infiniband() || port.is_ethernet())
                && device.wiring.node_type.is_none_or(|it| it == 1)
        });
        other.is_fit && is_open && ucx.takes(&other.device, other.port)
    });
    let taken = taken.map(|other| &other.device).dedup().collect_vec();
    let first = *taken.first()?;
    let with = ucx.selection.as_ref().map(|it| format!("With {}", setting(it.line)));
    let summary = format!(
        "{}, UCX takes {} beside the rails. A job that it sends that way is slow, or hangs if its \
         peers cannot be reached there.",
        with.unwrap_or_else(|| format!("Without {}", Ucx::DEVICES)),
        hostlist::fold(taken)
    );
    let finding = Finding::new(Code::NonRailSelected, summary).for_device(first);
    Some(finding.with_fix(Library::Ucx.select_rails(case, &libraries)))
}

fn of_ucx(case: &Case, libraries: &Libraries) -> Vec<Finding> {
    let (ucx, hardware) = (&libraries.ucx, &case.hardware);
    let mut findings = Vec::new();
    let too_new = ucx.too_new(|name| hardware.device(name).is_some());
    if let Some((selection, (why, is_sure))) = ucx.selection.as_ref().zip(too_new) {
        let summary = format!("{} may be misread: {why}.", setting(selection.line));
        let finding = Finding::new(Code::SettingMisread, summary)
            .with_fix(Library::Ucx.select_rails(case, libraries));
        findings.push(finding.at_most(Severity::warn_if(is_sure)));
    }
    let used = Library::Ucx.rails(case).filter(|rail| rail.ucx.as_ref().is_some_and(|it| it.used));
    let smallest = used.filter_map(|rail| Some((rail.mtu?, rail))).min_by_key(|(mtu, _)| *mtu);
    if let Some((line, (mtu, rail))) = ucx.conf.get(Ucx::PATH_MTU).zip(smallest)
        && ucx.path_mtu().is_some_and(|asked| asked > mtu)
    {
        let summary =
            format!("{} is above the MTU of {}, which is {mtu}.", setting(line), rail.device);
        let fix = SettingEdit::UnsetPathMtu(Ucx::PATH_MTU).for_admin();
        let fix = rewrite(fix, ucx.conf, Ucx::PATH_MTU, None);
        findings.push(Finding::new(Code::MtuDiffers, summary).for_rail(rail).with_fix(fix));
    }
    findings
}

//! RDMA devices and their ports, from sysfs.
//!
//! Only the files that are needed are read, because even a port's state can be a call to firmware.

use std::path::{Path, PathBuf};

use rustix::io::Errno;

use crate::root::{list, read_text};
use crate::{Fault, FaultKind, Optional, Reading, attribute, netdev};

const MELLANOX: &str = "0x15b3";
/// With these drivers a port is down whenever its interface has no carrier. Reading the port's
/// state or rate then logs "speed is unknown" (ib_get_eth_speed in core/verbs.c), so we avoid it.
const CARRIER_BOUND_DRIVERS: [&str; 6] = ["ice", "i40e", "idpf", "bnxt_en", "rdma_rxe", "siw"];
/// A rate not to trust: up to Linux 6.5, ib_get_eth_speed reports it for any speed above 40 Gb/s.
const ROUNDED_GBPS: f64 = 100.0;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Device {
    pub name: String,
    pub driver: Option<String>,
    pub firmware: Option<String>,
    pub model: Option<String>,
    pub board_id: Option<String>,
    pub node_guid: Option<String>,
    pub description: Option<String>,
    pub pci: Option<Pci>,
    pub virtual_function: bool,
    /// The number of free user contexts, which only hfi1 and qib report.
    pub free_contexts: Option<u64>,
    /// The size of the memory translation table of mlx4 or mthca, if module parameters fix it.
    pub translation_table: Option<TranslationTable>,
    pub ports: Vec<Port>,
    /// The first failed read of a file that a health check needs. Unread fields are left empty.
    pub unread: Option<Fault>,
}

impl Device {
    /// The model and the PCI device id. Both are needed, as Broadcom gives all its chips one model.
    pub fn chip(&self) -> (Option<&str>, Option<&str>) {
        (self.model.as_deref(), self.pci.as_ref().and_then(|pci| pci.id.as_deref()))
    }

    pub fn is_software(&self) -> bool {
        matches!(self.driver.as_deref(), Some("rdma_rxe" | "siw"))
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Pci {
    pub address: String,
    /// The device id, such as `0x1021`.
    pub id: Option<String>,
    /// For a virtual function, the address of its physical function.
    pub physical_function: Option<String>,
    pub mellanox: bool,
    pub numa_node: Option<u32>,
    pub width: Option<u32>,
    /// The lower of the maximum widths of the card and of the PCIe port above it.
    pub max_width: Option<u32>,
    /// The current link speed in GT/s.
    pub speed: Option<f64>,
    pub max_speed: Option<f64>,
}

/// The part of a PCI address that the functions of one card share.
pub fn card(address: &str) -> &str {
    address.rsplit_once('.').map_or(address, |(card, _function)| card)
}

#[derive(Clone, Debug, PartialEq)]
pub struct TranslationTable {
    pub module: &'static str,
    pub segments: u64,
    pub log_entries_per_segment: u32,
    pub page_bytes: u64,
}

impl TranslationTable {
    pub fn bytes(&self) -> u64 {
        let entries = self.segments.saturating_mul(power_of_two(self.log_entries_per_segment));
        entries.saturating_mul(self.page_bytes)
    }
}

fn power_of_two(log: u32) -> u64 {
    1_u64.checked_shl(log).unwrap_or(u64::MAX)
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Port {
    pub number: u32,
    /// The state in lower case and without its number, such as `active`, `init` or `down`.
    pub state: Option<String>,
    pub physical_state: Option<String>,
    pub link_layer: Option<String>,
    pub rate_gbps: Option<f64>,
}

impl Port {
    pub fn is_active(&self) -> bool {
        matches!(self.state.as_deref(), Some("active" | "active_defer"))
    }

    pub fn is_infiniband(&self) -> bool {
        self.link_layer.as_deref() == Some("infiniband")
    }

    pub fn is_ethernet(&self) -> bool {
        self.link_layer.as_deref() == Some("ethernet")
    }
}

pub(crate) fn directory(sysfs: &Path, name: &str) -> PathBuf {
    sysfs.join("class/infiniband").join(name)
}

/// Lists the RDMA devices, without causing a call to any driver.
pub fn names(sysfs: &Path) -> Reading<Vec<String>> {
    list(&sysfs.join("class/infiniband"))
}

/// Reads one device and its ports. The result is absent if the device has just been removed.
pub fn read(sysfs: &Path, name: &str) -> Reading<Device> {
    let directory = directory(sysfs, name);
    let mut reader = SysfsReader::default();
    let device = reader.device(sysfs, &directory, name);
    // Check last that the device exists, so that one removed during the reads is reported as gone
    // rather than as having lost its ports.
    if !attribute::exists(&directory)? {
        return Err(FaultKind::Absent.because(format!("{name} has gone")));
    }
    Ok(Device { unread: reader.0, ..device })
}

/// Reads a device's files, and remembers the first failed read of one that a health check needs.
#[derive(Default)]
struct SysfsReader(Option<Fault>);

impl SysfsReader {
    /// Returns the value if there is one. A fault other than absence is remembered.
    fn keep<T>(&mut self, reading: Reading<T>) -> Option<T> {
        reading.optional().unwrap_or_else(|fault| {
            self.0.get_or_insert(fault);
            None
        })
    }

    fn device(&mut self, sysfs: &Path, directory: &Path, name: &str) -> Device {
        // These values are only shown, so an unreadable one may as well be missing.
        let label = |file: &str| attribute::value(&directory.join(file)).ok();
        let parent = directory.join("device");
        let driver = self.keep(attribute::link_name(&parent.join("driver"))).flatten();
        let node_type = self.keep(word(&directory.join("node_type"), &["ca", "rnic"]));
        let iwarp = node_type.as_deref() == Some("rnic");
        let numbers = self.keep(port_numbers(directory)).unwrap_or_default();
        let mut device = Device {
            name: name.into(),
            firmware: label("fw_ver"),
            model: label("hca_type").or_else(|| {
                Some(format!("{}:{}", label("device/vendor")?, label("device/device")?))
            }),
            board_id: label("board_id"),
            node_guid: label("node_guid"),
            description: label("node_desc"),
            pci: self.pci(&parent),
            virtual_function: self.keep(attribute::has_entry(&parent.join("physfn"))) == Some(true),
            free_contexts: self.keep(attribute::number(&directory.join("nfreectxts"))),
            translation_table: self.translation_table(sysfs, driver.as_deref().unwrap_or(name)),
            // A software device has no driver link, and is recognised by its `parent` file.
            driver: driver
                .or_else(|| label("parent").map(|_| if iwarp { "siw" } else { "rdma_rxe" }.into())),
            ..Device::default()
        };
        // Mellanox's drivers get a port's rate from firmware. Other cards may report a rounded
        // rate, so for their Ethernet ports we prefer the speed of the network interface.
        let is_other_card = device.pci.as_ref().is_some_and(|pci| !pci.mellanox);
        let follows_carrier =
            device.driver.as_deref().is_some_and(|driver| CARRIER_BOUND_DRIVERS.contains(&driver));
        for &number in &numbers {
            let asked = (is_other_card || follows_carrier)
                .then(|| netdev::of_port(directory, numbers.len(), number));
            let interface = asked.and_then(|name| name.ok().flatten());
            let is_unplugged = follows_carrier
                && interface.as_ref().is_some_and(|name| netdev::is_unplugged(sysfs, name));
            let mut port = self.port(directory, number, is_unplugged);
            if is_other_card && port.is_active() && port.is_ethernet() {
                let speed = interface.and_then(|name| netdev::gbps(sysfs, &name));
                port.rate_gbps = speed.or(port.rate_gbps.filter(|&rate| rate != ROUNDED_GBPS));
            }
            device.ports.push(port);
        }
        device
    }

    /// Reads a port. Its known states and link layers: state_show, link_layer_show in core/sysfs.c.
    fn port(&mut self, device: &Path, number: u32, is_unplugged: bool) -> Port {
        const STATES: [&str; 6] = ["nop", "down", "init", "armed", "active", "active_defer"];
        let directory = device.join(format!("ports/{number}"));
        let link_layer =
            self.keep(word(&directory.join("link_layer"), &["infiniband", "ethernet"]));
        if is_unplugged {
            return Port { number, state: Some("down".into()), link_layer, ..Port::default() };
        }
        let rate = attribute::value(&directory.join("rate")).ok();
        let rate = rate.as_ref().and_then(|rate| rate.split_once(" Gb")?.0.parse::<f64>().ok());
        Port {
            number,
            state: self.keep(word(&directory.join("state"), &STATES).map_err(Fault::required)),
            physical_state: word(&directory.join("phys_state"), &[]).ok(),
            link_layer,
            rate_gbps: rate.filter(|rate| rate.is_finite()),
        }
    }

    fn pci(&mut self, parent: &Path) -> Option<Pci> {
        fn lower<T: PartialOrd + std::str::FromStr>(parent: &Path, file: &str) -> Option<T> {
            let own: T = attribute::number(&parent.join(file)).ok()?;
            let above = attribute::number(&parent.join("..").join(file)).optional().ok()?;
            Some(above.filter(|above| *above < own).unwrap_or(own))
        }
        // Virtual functions report a width of 0, or of 63 in a guest.
        let is_real = |width: &u32| (1..=32).contains(width);
        Some(Pci {
            address: self.keep(attribute::link_name(parent))?.filter(|name| name.contains(':'))?,
            id: self.keep(attribute::value(&parent.join("device"))),
            physical_function: self.keep(attribute::link_name(&parent.join("physfn"))).flatten(),
            mellanox: self.keep(word(&parent.join("vendor"), &[MELLANOX])).as_deref()
                == Some(MELLANOX),
            // The kernel gives -1 if the firmware names no node.
            numa_node: attribute::number(&parent.join("numa_node")).ok(),
            width: attribute::number(&parent.join("current_link_width")).ok().filter(is_real),
            max_width: lower(parent, "max_link_width").filter(is_real),
            speed: attribute::number(&parent.join("current_link_speed")).ok(),
            max_speed: lower(parent, "max_link_speed"),
        })
    }

    fn translation_table(&mut self, sysfs: &Path, driver: &str) -> Option<TranslationTable> {
        let families = [("mlx4", "mlx4_core"), ("mthca", "ib_mthca")];
        let (_, module) = families.into_iter().find(|(family, _)| driver.contains(family))?;
        let parameters = sysfs.join(format!("module/{module}/parameters"));
        let mut parameter =
            |name: &str| self.keep(attribute::number::<u32>(&parameters.join(name)));
        // If the size parameter is absent or 0, the table covers twice the RAM, so we give `None`.
        let segments = match module {
            "mlx4_core" => power_of_two(parameter("log_num_mtt").filter(|&log| log > 0)?),
            _ => parameter("num_mtt")
                .filter(|&count| count > 0)?
                .saturating_sub(parameter("fmr_reserved_mtts").unwrap_or(0))
                .into(),
        };
        Some(TranslationTable {
            module,
            segments,
            log_entries_per_segment: parameter("log_mtts_per_seg")?,
            page_bytes: rustix::param::page_size() as u64,
        })
    }
}

/// Reads the word from a value such as `4: ACTIVE`, in lower case. If the word is only a prefix of
/// one of the `usual` words, the file was cut short.
fn word(path: &Path, usual: &[&str]) -> Reading<String> {
    let value = attribute::value(path)?.to_lowercase();
    let after_number = value.rsplit(':').next().filter(|_| value.parse::<u32>().is_err());
    let word = after_number.and_then(|text| text.split_whitespace().next());
    let is_whole =
        |word: &&str| usual.contains(word) || !usual.iter().any(|it| it.starts_with(word));
    word.filter(is_whole).map(Into::into).ok_or_else(|| attribute::cut_short(path))
}

/// Every device has a port, so an empty or missing list is a fault.
fn port_numbers(device: &Path) -> Reading<Vec<u32>> {
    let directory = device.join("ports");
    let names = list(&directory).map_err(Fault::required)?;
    let mut numbers: Vec<u32> = names.iter().filter_map(|name| name.parse().ok()).collect();
    numbers.sort_unstable();
    if numbers.is_empty() {
        return Err(Fault::malformed(directory.display(), "lists no port"));
    }
    Ok(numbers)
}

/// Whether the device's PCI VPD, which only root may read, marks it as managing an NVLink switch.
pub fn manages_switch(sysfs: &Path, name: &str) -> Reading<bool> {
    let file = directory(sysfs, name).join("device/vpd");
    let data = match read_text(&file) {
        Ok(data) => data,
        // drivers/pci/vpd.c gives these errors for a function without product data, as in many VMs.
        Err(error) if matches!(Errno::from_io_error(&error), Some(Errno::NODEV | Errno::INVAL)) => {
            return Ok(false);
        }
        Err(error) => return Err(Fault::io(file.display(), &error)),
    };
    // VPD was cut short if it is empty or starts with tag 0x82 (not UTF-8), yet has no RV checksum.
    let is_begun = data.chars().next().is_none_or(|first| first == char::REPLACEMENT_CHARACTER);
    match data.contains("SMDL=SW_MNG") {
        false if is_begun && !data.contains("RV") => Err(attribute::cut_short(&file)),
        is_marked => Ok(is_marked),
    }
}

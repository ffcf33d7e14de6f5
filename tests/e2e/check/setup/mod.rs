//! The checks of a host's set-up. Each fault stands beside the healthy hosts that resemble it.

mod cards;
mod gpus;
mod kernel;
mod lossless;
mod network;

use std::fs;

use super::drivers::{amd_behind_a_switch, configure, of_card, preflight};
use super::*;

const NCCL: &str = "/etc/nccl.conf";
const SPARE: &str = "0000:40:00.0";
const GPU: &str = "0000:f1:00.0";
const INFINIBAND: &str = "0x020700";
const ETHERNET: &str = "0x020000";
const CONNECTX_7: &str = "0x15b3:0x1021";
const CONNECTX_6: &str = "0x15b3:0x101b";

type Change = fn(&Host);

/// The grade of each finding with this code.
fn grades(host: &Host, code: &str) -> String {
    let report = host.report(&[]);
    let found = report["findings"].as_array().unwrap().iter().filter(|it| it["code"] == code);
    let grade = |it: &Value| match it["leaves_unknown"] == true {
        true => "unknown".to_owned(),
        false => it["severity"].as_str().unwrap().to_owned(),
    };
    Vec::from_iter(found.map(grade)).join(" ")
}

fn assert_grades(code: &str, start: impl Fn() -> Host, cases: &[(&str, &str, Change)]) {
    for (name, expected, change) in cases {
        let host = start();
        change(&host);
        assert_eq!(grades(&host, code), *expected, "{name}: {:#}", host.report(&[])["findings"]);
    }
}

fn on_bus(address: &str, file: &str) -> String {
    format!("/sys/bus/pci/devices/{address}/{file}")
}

fn function(host: &Host, address: &str, class: &str, ids: &str) {
    let (vendor, id) = ids.split_once(':').unwrap();
    for (file, text) in [("class", class), ("vendor", vendor), ("device", id)] {
        host.file(&on_bus(address, file), &format!("{text}\n"));
    }
}

fn bind(host: &Host, driver: &str) {
    host.link(&on_bus(SPARE, "driver"), &format!("../../drivers/{driver}"));
}

/// A compute node whose RoCE cards are listed on the PCI bus.
fn with_cards(count: u32) -> Host {
    let host = Host::with_rails(0);
    for number in 0..count {
        let folder = host.roce_card(number, "MT4129", 400);
        let address = folder.rsplit('/').next().unwrap();
        let link = format!("/sys/bus/pci/devices/{address}");
        host.link(&link, &folder.replace("/sys", "../../.."));
        function(&host, address, ETHERNET, CONNECTX_7);
    }
    host
}

fn add_gpu(host: &Host, address: &str, model: &str) {
    host.file(
        &format!("/proc/driver/nvidia/gpus/{address}/information"),
        &format!("Model: \t {model}\n"),
    );
    function(host, address, "0x030200", "0x10de:0x2330");
}

fn gpu_node() -> Host {
    let host = with_cards(2);
    add_gpu(&host, GPU, "NVIDIA H100");
    host.file("/sys/module/nvidia_peermem/initstate", "live\n");
    host
}

fn just_booted(host: &Host) {
    host.file("/proc/uptime", "20.00 1.00\n");
}

fn only_submits(host: &Host) {
    host.write("config.toml", "roles = ['submit']");
}

fn add_data_direct(host: &Host) {
    function(host, "0009:03:00.0", "0x080100", "0x15b3:0x2100");
}

/// A host with InfiniBand cards. Each word is a card, and each letter a port that is up or down.
fn cabled(cards: &str) -> Host {
    let host = Host::with_rails(0);
    for (card, ports) in cards.split(' ').enumerate() {
        for (port, letter) in ports.chars().enumerate() {
            let state = if letter == 'u' { ACTIVE } else { "1: DOWN" };
            host.device(&format!("mlx5_{card}{port}"), &format!("0000:1{card}:00.{port}"), state);
        }
    }
    host
}

fn with_driver(driver: &str) -> Host {
    let host = cabled("u");
    fs::remove_file(host.path("root/sys/devices/0000:10:00.0/driver")).unwrap();
    host.link("/sys/devices/0000:10:00.0/driver", &format!("../../bus/pci/drivers/{driver}"));
    host
}

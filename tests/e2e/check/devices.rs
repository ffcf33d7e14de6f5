//! Ports, PCI data and firmware, which soft-RoCE does not have.

use super::{ACTIVE, commands, debian, named, verdict};

const DOWN: &str = "1: DOWN";
const FIRST_PORT: &str = "/sys/class/infiniband/mlx5_0/ports/1";

#[test]
fn unused_ports_virtual_and_management_functions_fail_nothing() {
    let host = debian();
    host.device("mlx5_1", "0000:20:00.0", DOWN);
    host.device("mlx5_2", "0000:21:00.0", "2: INIT");
    let virtual_function = host.device("mlx5_3", "0000:10:00.2", ACTIVE);
    host.link(&format!("{virtual_function}/physfn"), "../0000:10:00.0");
    let management = host.device("mlx5_4", "0000:30:00.0", ACTIVE);
    host.file(&format!("{management}/vpd"), "\u{1}SMDL=SW_MNG");
    host.device("mlx5_5", "0000:30:00.1", ACTIVE);
    let report = host.report(&[]);
    assert_eq!((&*verdict(&report), &report["required_memlock"]), ("ok", &(48 << 20).into()));
    assert_eq!(named(&report["devices"], "name", "mlx5_5")["management"], true);
}

#[test]
fn a_node_without_an_active_port_fails_once_it_has_booted() {
    for (state, code) in [(DOWN, "no_active_port"), ("2: INIT", "no_subnet_manager")] {
        let host = debian();
        host.file(&format!("{FIRST_PORT}/state"), state);
        assert_eq!(verdict(&host.report(&[])), format!("fail, fail {code} node"));
        host.file("/proc/uptime", "42.00 1.00\n");
        assert_eq!(verdict(&host.report(&[])), format!("unknown, info {code} node"));
    }
}

#[test]
fn a_port_whose_state_cannot_be_read_is_unknown() {
    let host = debian();
    std::fs::remove_file(host.path(&format!("root{FIRST_PORT}/state"))).unwrap();
    assert_eq!(verdict(&host.report(&[])), "unknown, info source_unreadable node");
}

#[test]
fn a_class_states_what_its_nodes_must_have() {
    let host = debian();
    host.device("mlx5_1", "0000:20:00.0", ACTIVE);
    for (needs, expected) in [
        ("active_ports = 2\nrate_gbps = 400", "ok"),
        ("active_ports = 3", "fail, fail too_few_active_ports node"),
        ("rate_gbps = 800", "fail, fail port_rate_low node"),
        ("gpu_peer_memory = true", "fail, fail gpu_peer_memory_missing node"),
    ] {
        host.write(
            "config.toml",
            &format!("[[class]]\nname = 'gpu'\nhosts = 'n[001-008]'\n{needs}"),
        );
        assert_eq!(verdict(&host.report(&[])), expected);
    }
    host.file("/sys/module/nvidia_peermem/refcnt", "0");
    assert_eq!(verdict(&host.report(&[])), "ok");

    std::fs::remove_dir_all(host.path("root/sys/class/infiniband")).unwrap();
    host.write("config.toml", "[[class]]\nname = 'gpu'\nhosts = 'n004'\nactive_ports = 1");
    assert_eq!(verdict(&host.report(&[])), "fail, fail too_few_active_ports node");
}

#[test]
fn a_roce_port_needs_a_gid() {
    let host = debian();
    host.file(&format!("{FIRST_PORT}/link_layer"), "Ethernet");
    host.file(&format!("{FIRST_PORT}/gids/0"), "0000:0000:0000:0000:0000:0000:0000:0000");
    assert_eq!(verdict(&host.report(&[])), "fail, fail roce_gid_missing node");
    host.file(&format!("{FIRST_PORT}/gids/1"), "0000:0000:0000:0000:0000:ffff:0a00:0004");
    assert_eq!(verdict(&host.report(&[])), "ok");
}

#[test]
fn a_pcie_link_is_held_to_what_card_and_slot_both_allow() {
    let host = debian();
    host.file("/sys/devices/0000:10:00.0/current_link_width", "8");
    host.file("/sys/devices/0000:10:00.0/max_link_width", "16");
    assert_eq!(verdict(&host.report(&[])), "warn, warn pcie_link_degraded node");
    host.file("/sys/devices/max_link_width", "8");
    assert_eq!(verdict(&host.report(&[])), "ok");
}

#[test]
fn a_translation_table_warns_only_where_it_is_set_too_small() {
    let host = debian();
    host.device("mlx4_0", "0000:20:00.0", ACTIVE);
    host.file("/sys/module/mlx4_core/parameters/log_mtts_per_seg", "3");
    host.file("/sys/module/mlx4_core/parameters/log_num_mtt", "0");
    assert_eq!(verdict(&host.report(&[])), "ok");
    host.file("/sys/module/mlx4_core/parameters/log_num_mtt", "16");
    let report = host.report(&[]);
    assert_eq!(verdict(&report), "warn, warn translation_table_small node");
    // The table must cover twice the 256 GiB of RAM (2^39 bytes), in segments of 2^3 pages.
    let log = 39 - 3 - rustix::param::page_size().ilog2();
    assert!(
        commands(&report, "translation_table_small")[0].contains(&format!("log_num_mtt={log}"))
    );
}

#[test]
fn firmware_refusals_are_reported_until_they_age_out() {
    let host = debian();
    let refusal = "mlx5_core 0000:10:00.0: mlx5_cmd_check:782:(pid 4): CREATE_QP(0x500) \
                   op_mod(0x0) failed, status limits exceeded(0x8), syndrome (0x1)";
    host.file("/dev/kmsg", &format!("3,1,86000000000,-;{refusal}\n"));
    assert_eq!(verdict(&host.report(&[])), "ok, warn firmware_refused job");
    host.file("/proc/uptime", "90000.00 1.00\n");
    assert_eq!(verdict(&host.report(&[])), "ok");
}

#[test]
fn a_device_without_a_free_context_fails_the_job_and_not_the_node() {
    let host = debian();
    host.file("/sys/class/infiniband/mlx5_0/nfreectxts", "0\n");
    assert_eq!(verdict(&host.report(&["--launcher=ssh"])), "fail, fail device_exhausted job");
}

#[test]
fn a_filter_that_leaves_no_device_warns_unless_it_names_them() {
    let host = debian();
    for (filter, expected) in
        [("include = ['mlx4*']", "warn, warn no_devices node"), ("exclude = ['*']", "ok")]
    {
        host.write("config.toml", &format!("[devices]\n{filter}"));
        assert_eq!(verdict(&host.report(&[])), expected);
    }
}

#[test]
fn an_excluded_device_is_not_read() {
    let host = debian();
    // Opening a pipe that nobody writes to never returns.
    host.file("/sys/class/infiniband/mlx5_9/node_desc", "");
    let pipe = host.path("root/sys/class/infiniband/mlx5_9/fw_ver");
    assert!(std::process::Command::new("mkfifo").arg(pipe).status().unwrap().success());
    host.write("config.toml", "devices.exclude = ['*_9']");
    assert_eq!(verdict(&host.report(&[])), "ok");

    host.write("config.toml", "source_timeout = '3s'");
    let report = host.report(&[]);
    assert_eq!(verdict(&report), "unknown, info source_unreadable node");
    assert_eq!(named(&report["devices"], "name", "mlx5_0")["usable"], true);
}

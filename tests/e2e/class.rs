//! `rdma-health class`, and the class that it prints put to use.

use std::fs;
use std::process::Output;

use crate::host::Host;

const CARD: &str = "/sys/class/infiniband/mlx5_1";

fn parts(output: Output) -> (i32, String, String) {
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (output.status.code().unwrap(), text(output.stdout), text(output.stderr))
}

fn adopt(host: &Host, class: &str) {
    host.write("config.toml", &(fs::read_to_string(host.path("config.toml")).unwrap() + class));
}

#[test]
fn the_node_passes_its_class_and_one_that_differs_in_any_key_does_not() {
    let good = Host::with_rails(5);
    good.roce_card(9, "MT4127", 25);
    let options = ["class", "--name=g\"pu\u{1b}", "--hosts=n[001-099]"];
    let (status, class, warnings) = parts(good.look(&options));
    assert_eq!((status, warnings.as_str()), (0, ""));
    let expected = r#"[[class]]
name = "g\"pu\U0000001B"
hosts = "n[001-099]"
rails = [
  "mlx5_0:1", "mlx5_1:1", "mlx5_2:1", "mlx5_3:1",
  "mlx5_4:1",
]
active_ports = 5
link_layer = "ethernet"
rate_gbps = 400
mtu = 4096
model = "MT4129"
min_firmware = "28.39.1002"
"#;
    assert_eq!(class.split_once('\n').unwrap().1, expected);
    good.write("saved.json", &good.report(&[]).to_string());
    assert!(parts(good.run(&[&options[..], &["saved.json"]].concat())).1.ends_with(expected));

    adopt(&good, &class);
    let report = good.report(&[]);
    assert_eq!((&report["status"], &report["class"]), (&"ok".into(), &"g\"pu\u{1b}".into()));
    for (file, text) in [
        ("fw_ver", "28.9.1002"),
        ("hca_type", "MT4123"),
        ("ports/1/rate", "200 Gb/sec (4X HDR)"),
        ("ports/1/link_layer", "InfiniBand"),
        ("device/net/eth1/mtu", "1500"),
    ] {
        let other = Host::with_rails(5);
        adopt(&other, &class);
        other.file(&format!("{CARD}/{file}"), &format!("{text}\n"));
        assert_ne!(other.report(&[])["status"], "ok", "{file}");
    }
}

#[test]
fn rails_that_differ_give_a_warning_and_a_class_that_the_node_still_passes() {
    for (file, text, key, warning) in [
        ("fw_ver", "28.9.1002", "min_firmware = \"28.9.1002\"", "min_firmware is the lowest"),
        ("ports/1/rate", "200 Gb/sec (4X HDR)", "rate_gbps = 200", "rate_gbps is the lowest"),
        ("hca_type", "MT4131", "model = [\"MT4129\", \"MT4131\"]", "min_firmware is left out"),
        ("device/net/eth1/mtu", "1500", "rate_gbps = 400\nmodel", "mtu is left out"),
    ] {
        let host = Host::with_rails(4);
        host.file(&format!("{CARD}/{file}"), &format!("{text}\n"));
        let (status, class, warnings) = parts(host.look(&["class"]));
        assert!(
            status == 1 && class.contains(key) && warnings.contains(warning),
            "{class}{warnings}"
        );
        let before = host.report(&[])["findings"].as_array().unwrap().len();
        adopt(&host, &class);
        let after = host.report(&[]);
        assert!(
            after["class"] == "compute" && after["findings"].as_array().unwrap().len() <= before
        );
    }
}

#[test]
fn a_node_that_is_not_good_or_not_known_gets_no_class() {
    let refused = |output, status, words: &str| {
        let (code, class, why) = parts(output);
        assert!(code == status && class.is_empty() && why.contains(words), "{code} {class}{why}");
    };
    let host = Host::with_rails(4);
    let mut old = host.report(&[]);
    old.as_object_mut().unwrap().remove("rails");
    host.write("old.json", &old.to_string());
    refused(host.run(&["class", "old.json"]), 3, "has no rails");
    refused(host.run(&["class", "config.toml"]), 3, "not an rdma-health report");
    refused(host.look(&["class", "--hosts=n[1-"]), 64, "--hosts");
    host.file(&format!("{CARD}/ports/1/state"), "1: DOWN\n");
    refused(host.look(&["class"]), 2, "mlx5_1");
    host.file(&format!("{CARD}/ports/1/state"), "");
    refused(host.look(&["class"]), 3, "could be read");
    refused(Host::with_rails(0).look(&["class"]), 2, "n004 cannot be the model for a class");
}

#[test]
fn nothing_is_printed_that_the_configuration_would_refuse() {
    let host = Host::with_rails(1);
    let (status, class, error) = parts(host.look(&["class", "--hosts=n004.example.org"]));
    assert_eq!((status, class.as_str()), (64, ""));
    assert!(error.contains("short names"), "{error}");
}

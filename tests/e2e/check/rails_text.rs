//! What `check` prints of rails.

use crate::host::Host;

fn text(host: &Host) -> String {
    String::from_utf8(host.check(&[]).stdout).unwrap()
}

fn has_row(text: &str, words: &str) -> bool {
    text.lines()
        .any(|line| line.split_whitespace().collect::<Vec<_>>().join(" ").starts_with(words))
}

#[test]
fn it_says_which_ports_are_rails_and_what_the_libraries_choose() {
    let host = Host::with_rails(8);
    host.roce_card(9, "MT4127", 25);
    host.file("/etc/nccl.conf", "NCCL_IB_TC=104\nNCCL_IB_TC=96\n");
    let text = text(&host);
    for row in [
        "mlx5_[0-7]:1 RoCE, MTU 4096 its card model has the most bandwidth here",
        "mlx5_9:1 its card model differs",
        "NCCL mlx5_[0-7]:1 GID 1 (v2, IPv4), MTU 4096, traffic class 104",
        "UCX mlx5_[0-7]:1 GID 1 (v2, IPv4), MTU 4096, traffic class 106",
        "NCCL_IB_TC=104 /etc/nccl.conf:1",
        "NCCL_IB_TC=96 /etc/nccl.conf:2, overridden",
    ] {
        assert!(has_row(&text, row), "{row}\n{text}");
    }
}

#[test]
fn many_like_ports_take_few_lines() {
    let host = Host::with_rails(32);
    for number in 32..160 {
        host.link(&format!("{}/physfn", host.roce_card(number, "MT4126", 400)), "../0000:01:00.0");
    }
    let text = text(&host);
    assert!(text.lines().count() < 30 && text.lines().all(|line| line.len() <= 80), "{text}");
    assert!(has_row(&text, "mlx5_[0-31]:1 RoCE") && has_row(&text, "mlx5_[32-159]:1"), "{text}");
}

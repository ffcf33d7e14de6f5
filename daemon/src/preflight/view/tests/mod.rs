//! Whole outputs are kept in `golden/`. `UPDATE_GOLDEN=1 cargo test` rewrites them.

mod runs;

use std::path::Path;

use rdma_health_probes::verbs::traffic::MAX_BURST;

use self::runs::{faulty, healthy, split, with_leaves};
use super::{html, json, metrics, text};
use crate::preflight::results::{Card, LinkResult, Pairs, Run};

fn assert_golden(name: &str, text: &str) {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("src/preflight/view/tests/golden");
    if std::env::var_os("UPDATE_GOLDEN").is_some() {
        std::fs::write(folder.join(name), text).unwrap();
    }
    assert_eq!(text, std::fs::read_to_string(folder.join(name)).unwrap(), "{name}");
}

fn json_text(run: &Run) -> String {
    let mut out = Vec::new();
    json(run, &mut out).unwrap();
    String::from_utf8(out).unwrap()
}

#[test]
fn whole_outputs_are_as_kept() {
    assert_golden("healthy.txt", &text(&healthy(1000, 8, Pairs::Ring, false)));
    assert_golden("alone.txt", &text(&healthy(1, 2, Pairs::Ring, true)));
    assert_golden("faulty.txt", &text(&faulty(200, 2, Pairs::Ring, true)));
    assert_golden("split.txt", &text(&split(8, Pairs::All)));
    assert_golden("faulty.json", &json_text(&faulty(4, 2, Pairs::Ring, true)));
    assert_golden("faulty.prom", &metrics(&faulty(4, 2, Pairs::All, true)));
    assert_golden("healthy.prom", &metrics(&healthy(4, 2, Pairs::Ring, true)));
    assert_golden("alone.prom", &metrics(&healthy(1, 2, Pairs::Ring, false)));
}

#[test]
#[ignore = "writes pages to look at, into the folder that PAGES names"]
fn write_pages() {
    let folder = std::env::var("PAGES").unwrap();
    for (name, run) in [
        ("alone", healthy(1, 2, Pairs::Ring, false)),
        ("ring-4", faulty(4, 2, Pairs::Ring, false)),
        ("all-4", faulty(4, 2, Pairs::All, true)),
        ("ring-40", faulty(40, 2, Pairs::Ring, true)),
        ("all-40", faulty(40, 2, Pairs::All, true)),
        ("ring-1000", faulty(1000, 8, Pairs::Ring, true)),
        ("all-1000", faulty(1000, 8, Pairs::All, true)),
        ("leaves-ring-12", with_leaves(12, 4, Pairs::Ring)),
        ("leaves-ring-40", with_leaves(40, 6, Pairs::Ring)),
        ("leaves-ring-1000", with_leaves(1000, 32, Pairs::Ring)),
        ("leaves-all-1000", with_leaves(1000, 32, Pairs::All)),
        ("split-ring-1000", split(1000, Pairs::Ring)),
        ("split-all-1000", split(1000, Pairs::All)),
    ] {
        std::fs::write(format!("{folder}/{name}.html"), html(&run)).unwrap();
    }
}

#[test]
fn the_page_lists_every_card_and_stays_small() {
    let run = healthy(1000, 8, Pairs::Ring, true);
    let page = html(&run);
    assert_eq!(page.matches("  a088:c203:").count(), 8000);
    assert!(page.contains("n1000  mlx5_7  a088:c203:03e7:0007"));
    let (usual, odd) = page.split_once("board MT_0000000838, firmware 28.36.1010").unwrap();
    assert!(usual.contains("7,999 ports") && odd.contains("1 port: mlx5_1 on n003"));
    assert!(page.len() < 500_000, "{} bytes", page.len());
}

#[test]
fn a_blamed_switch_is_named_with_its_rail_and_its_name_stays_text() {
    let mut run = with_leaves(12, 4, Pairs::Ring);
    let lines = "FAIL path_dead on leaf2, rail mlx5_0: the way out of leaf2 passes nothing, on 2\n    of 2 links.\n  Hosts: n[005-008]\n";
    assert!(text(&run).contains(lines), "{}", text(&run));
    assert!(metrics(&run).contains(r#"blame="switch"} 1"#));
    let data = r#""switch":{"name":"leaf2","rail":"mlx5_0","suspect":"uplinks"}"#;
    assert!(json_text(&run).contains(data) && json_text(&run).contains(r#"["spine1","leaf3"]"#));

    run.findings[0].switch.as_mut().unwrap().name = "<img>\"\x1b[2J\n".into();
    assert!(!html(&run).contains("<img") && !text(&run).contains('\x1b'));
    assert!(metrics(&run).lines().all(|it| it.starts_with("rdma_health_") || it.starts_with("# ")));
}

#[test]
fn a_legend_names_the_kinds_of_its_own_cells() {
    let legends = |run: &Run| -> Vec<Vec<String>> {
        let class = |key: &str| key.split('"').next().unwrap().to_owned();
        let keys = |rest: &str| {
            rest.split("</p>").next().unwrap().split("<i class=\"").skip(1).map(class).collect()
        };
        html(run).split("class=\"legend quiet\"").skip(1).map(keys).collect()
    };
    let mut run = faulty(8, 2, Pairs::All, true);
    let last = run.links.last_mut().unwrap();
    (last.packets.sent, last.packets.lost) = ([MAX_BURST; 2], [20, 0]);
    let [first, second] = &legends(&run)[..] else { panic!() };
    assert_eq!(first.join(" "), "passed retried open failed ramp untried flagged");
    assert_eq!(second.join(" "), "passed open slow lossy failed ramp untried flagged");

    // A port's link to itself is in no count of links, but is drawn.
    let mut run = healthy(1, 2, Pairs::Ring, false);
    run.links[1].result = LinkResult::Fail;
    assert_eq!(legends(&run), [["passed", "untried"], ["failed", "untried"]]);
}

#[test]
fn what_a_rank_says_stays_text_in_every_view() {
    const HOSTILE: &str = "</script><img src=x>\"\x1b[2J\n$(id)";
    let mut run = faulty(4, 2, Pairs::All, true);
    run.ranks[1].host = Some(HOSTILE.into());
    (run.rails[0], run.bad_hosts) = (HOSTILE.into(), vec![HOSTILE.into()]);
    let [model, board_id, firmware, node_guid] = [(); 4].map(|()| Some(HOSTILE.into()));
    run.ends[1].port.card = Card { model, board_id, firmware, node_guid };
    let first = &mut run.findings[0];
    (first.hosts, first.finding.summary) = (vec![HOSTILE.into()], HOSTILE.into());
    (first.finding.device, first.finding.fix.summary) = (Some(HOSTILE.into()), HOSTILE.into());

    let page = html(&run);
    assert!(page.contains("&lt;img") && !page.contains("<img"));
    let text = text(&run);
    assert!(!text.contains('\x1b') && !text.contains("--exclude"), "{text}");
    assert!(metrics(&run).lines().all(|it| it.starts_with("rdma_health_") || it.starts_with("# ")));
    let parsed: serde_json::Value = serde_json::from_str(&json_text(&run)).unwrap();
    assert_eq!(parsed["ranks"][1]["host"], HOSTILE);
}

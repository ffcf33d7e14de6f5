//! The choice of peers, and in `simulation` the whole way from a blame to a repair.

mod simulation;

use itertools::Itertools;
use serde_json::{Value, json};

use super::plan::{Node, retest, subjects};
use crate::preflight::switches::SwitchNames;

/// Nodes n0 to n9, on two leaves of five if `has_leaves`. `changes` overrides fields of reports.
fn fleet(has_leaves: bool, changes: &[(usize, Value)]) -> Vec<Node> {
    let node = |number: usize| {
        let mut report = json!({
            "schema": 1, "host": "", "status": "ok", "job_count": 0, "rails": [rail("10.1.0.0/16")],
        });
        for (_, fields) in changes.iter().filter(|it| it.0 == number) {
            report.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        }
        let leaf =
            SwitchNames::from(Vec::from_iter(has_leaves.then(|| format!("leaf{}", number / 5))));
        Node::new(format!("n{number}"), leaf, &serde_json::from_value(report).unwrap())
    };
    (0..10).map(node).collect()
}

fn rail(network: &str) -> Value {
    let address = format!("::ffff:{}", network.replace("0/16", "1"));
    let gid = json!({"index": 3, "address": address, "roce_version": 2});
    json!({"transport": "roce", "active": true, "gids": [gid], "routes": [network]})
}

fn blamed(code: &str, confirmed: bool) -> Value {
    json!({"blames": [{"code": code, "confirmed": confirmed, "min_gbps": confirmed.then_some(90)}]})
}

fn peers_of_n4(has_leaves: bool, changes: &[(usize, Value)]) -> String {
    let nodes = fleet(has_leaves, &[&[(4, blamed("path_dead", false))], changes].concat());
    retest(&nodes, 4).map_or("none".into(), |it| it.hosts[1..].iter().map(|it| &it.name).join(" "))
}

fn each(numbers: &[usize], fields: &Value) -> Vec<(usize, Value)> {
    numbers.iter().map(|&number| (number, fields.clone())).collect()
}

#[test]
fn peers_are_healthy_alike_idle_and_near() {
    assert_eq!(peers_of_n4(false, &[]), "n3 n5 n2");
    let failure = json!({"findings": [{"code": "port_lost", "severity": "fail", "scope": "node"}]});
    for unfit in [
        json!({"job_count": 8}),
        json!({"job_count": null}),
        json!({"status": "unknown"}),
        json!({"mute": {}}),
        json!({"class": "other"}),
        json!({"roles": ["submit"]}),
        json!({"rails": [rail("10.2.0.0/16")]}),
        json!({"rails": []}),
        failure,
        blamed("path_dead", false),
        blamed("path_dead", true),
    ] {
        assert_eq!(peers_of_n4(false, &each(&[3, 5], &unfit)), "n2 n6 n1", "{unfit}");
    }
}

#[test]
fn suspecting_every_host_leaves_peers_and_a_confirmed_host_is_none() {
    let others = [0, 1, 2, 3, 5, 6, 7, 8, 9];
    assert_eq!(peers_of_n4(false, &each(&others, &blamed("path_dead", false))), "n3 n5 n2");
    assert_eq!(peers_of_n4(false, &each(&others, &blamed("path_dead", true))), "none");
    let nodes = fleet(false, &[(2, blamed("path_dead", false)), (7, blamed("path_mtu", true))]);
    assert_eq!(subjects(&nodes), [7, 2]);
}

#[test]
fn one_peer_shares_the_leaf_even_if_it_is_busy() {
    assert_eq!(peers_of_n4(true, &[]), "n3 n2 n1");
    assert_eq!(peers_of_n4(true, &each(&[0, 1, 2, 3], &json!({"job_count": 1}))), "n3 n5 n6");
}

#[test]
fn speed_is_measured_against_its_floor_and_only_between_idle_hosts() {
    let scope = |changes: &[(usize, Value)]| {
        let scope = retest(&fleet(false, changes), 4).unwrap().scope;
        (scope.with_bandwidth, scope.min_gbps)
    };
    assert_eq!(scope(&[(4, blamed("link_slow", true))]), (true, Some(90.0)));
    assert_eq!(
        scope(&[(4, blamed("link_slow", true)), (4, json!({"job_count": 1}))]),
        (false, None)
    );
    assert_eq!(scope(&[(4, blamed("path_dead", false))]), (false, None));
}

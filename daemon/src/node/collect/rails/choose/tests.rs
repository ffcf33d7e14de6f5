use super::*;

/// Builds ports from `COUNT TRANSPORT MODEL GBPS STATE` and optional flags: `jumbo`, `address`,
/// `was` (a rail earlier), `named` or `excluded` (by NCCL_IB_HCA), `paired` (two ports per card).
fn ports(row: &str) -> Vec<Candidate> {
    let words: Vec<&str> = row.split_whitespace().collect();
    let has = |word| words.contains(&word);
    let port = |number: usize| Candidate {
        transport: match words[1] {
            "ib" => Transport::Infiniband,
            "efa" => Transport::Efa,
            "iwarp" => Transport::Iwarp,
            _ => Transport::Roce,
        },
        card: format!("{row} {}", if has("paired") { number / 2 } else { number }),
        model: Some(words[2].into()),
        rate_gbps: words[3].parse().ok().filter(|_| has("up") || has("was")),
        is_active: has("up"),
        is_waiting: has("init"),
        netdev_mtu: (has("roce") || has("iwarp")).then_some(if has("jumbo") { 9000 } else { 1500 }),
        has_address: has("address"),
        was_rail: has("was"),
        named_by: has("named").then(|| "NCCL_IB_HCA".into()),
        left_out_by: has("excluded").then(|| "NCCL_IB_HCA".into()),
        ..Candidate::default()
    };
    (0..words[0].parse().unwrap()).map(port).collect()
}

/// The decision for each row of `host`: R rail, G guessed rail, M may be the fabric, `-` no rail.
fn places(host: &str, lost_gbps: Option<f64>) -> String {
    let rows: Vec<_> = host.split(", ").map(ports).collect();
    let (places, mut first) = (choose(&rows.concat(), lost_gbps), 0);
    let letter = |row: &Vec<Candidate>| {
        first += row.len();
        match places[first - row.len()] {
            Decision::Rail { basis: Basis::Guessed, .. } => 'G',
            Decision::Rail { .. } => 'R',
            Decision::Other { may_be_fabric: true, .. } => 'M',
            Decision::Other { .. } => '-',
        }
    };
    rows.iter().map(letter).collect()
}

const HOSTS: &[(&str, &str)] = &[
    // The fabric's ports are the rails, whether up or down, and the management NIC is not.
    ("8 ib cx7 400 up, 1 roce bf3 200 up jumbo", "R-"),
    ("8 ib cx7 400 down, 1 roce bf3 200 up jumbo", "R-"),
    ("2 ib cx7 400 init, 1 roce bf3 200 up", "R-"),
    ("1 ib cx6 200 down, 2 roce lx 25 up paired", "R-"),
    ("1 ib cx6 10 up, 2 roce lx 25 up paired", "R-"),
    ("1 ib cx5 100 up, 2 roce cx6 100 up jumbo paired", "R-"),
    ("1 ib cx6 200 down was, 2 roce cx6 100 up jumbo paired", "R-"),
    ("4 efa efa 100 up, 1 iwarp x722 10 up", "R-"),
    ("2 roce cx7 400 down jumbo address, 1 roce lx 25 up", "R-"),
    ("1 roce cx7 400 down jumbo was, 2 roce lx 25 up", "R-"),
    ("4 roce cx7 400 up jumbo, 1 roce cx7 25 up", "R-"),
    // Unused ports that are down are not rails, but an InfiniBand one may be the fabric.
    ("8 roce cx7 400 up jumbo, 2 ib cx6 200 down", "R-"),
    ("1 roce cx7 400 up jumbo, 2 ib cx6 200 down paired", "RM"),
    ("1 roce cx6 100 up jumbo, 4 roce lx 25 down", "R-"),
    ("1 ib cx6 200 up, 1 ib cx6 200 down", "R-"),
    ("1 ib cx6 200 up, 2 ib cx3 56 down", "R-"),
    ("2 iwarp x722 10 down", "-"),
    ("1 roce e810 25 down", "-"),
    // Storage cards are not rails, but a replacement card of another model can be.
    ("8 roce cx7 400 up jumbo, 2 ib cx7 400 up", "R-"),
    ("4 ib cx7 400 up, 1 ib cx6 200 up", "R-"),
    ("8 ib cx7 400 down, 1 ib cx6 200 up", "R-"),
    ("7 ib cx6 200 up, 1 ib cx7 200 up", "RR"),
    ("7 ib cx6 200 up, 1 ib cx7 200 down was", "RR"),
    // A rail that is slower than the others, or has a smaller MTU, stays a rail.
    ("7 ib cx7 400 up, 1 ib cx7 10 up", "RR"),
    ("7 roce cx7 400 up jumbo, 1 roce cx7 400 up", "RR"),
    ("7 roce cx7 400 up jumbo, 1 roce cx7 400 down jumbo address", "RR"),
    // Hosts with only slow Ethernet ports: plain servers, and small RoCE clusters.
    ("2 iwarp x722 10 up paired", "G"),
    ("2 roce e810 25 up jumbo", "R"),
    ("4 roce e810 25 up", "R"),
    // NCCL_IB_HCA overrides the guess, by naming or excluding ports.
    ("8 ib cx7 400 up excluded, 1 roce bf3 200 up named", "-R"),
    ("2 ib cx7 400 up excluded, 1 ib cx7 400 up", "-R"),
    ("1 ib cx7 400 up named, 1 ib cx7 400 down named", "RR"),
    ("2 ib cx7 400 up excluded", "R"),
];

#[test]
fn each_kind_of_host_gets_its_rails_in_whatever_order_they_are_listed() {
    for &(host, expected) in HOSTS {
        assert_eq!(places(host, None), expected, "{host}");
        let reversed = Vec::from_iter(host.rsplit(", ")).join(", ");
        assert_eq!(
            places(&reversed, None),
            String::from_iter(expected.chars().rev()),
            "{reversed}"
        );
    }
}

#[test]
fn no_other_port_becomes_a_rail_when_the_rails_go_down() {
    for &(host, expected) in HOSTS {
        let lose = |(row, place): (&str, char)| match place {
            'R' | 'G' => row.replace(" up", " down was"),
            _ => row.into(),
        };
        let later = Vec::from_iter(host.split(", ").zip(expected.chars()).map(lose)).join(", ");
        assert_eq!(places(&later, None), expected, "{later}");
    }
}

#[test]
fn a_slower_port_does_not_stand_in_for_rails_that_are_gone() {
    assert_eq!(places("1 roce lx 25 up", Some(400.0)), "-");
    assert_eq!(places("1 roce cx8 800 up", Some(400.0)), "R");
}

use super::arrange;
use crate::preflight::campaign::tests::world::{World, port};
use crate::preflight::results::{JobPort, Pairing};

/// Which signs of its rail a port has. A routed port has a subnet of its own.
#[derive(Clone, Copy)]
enum Addressing {
    SubnetPerRail,
    Routed,
    OneSubnet,
}
use Addressing::{OneSubnet, Routed, SubnetPerRail};

/// Gives host 0 of five the ports `odd`: the network that each is cabled to, its PCI bus and its
/// name's number. The others have networks 0 to 3 on buses 0x10 to 0x40. Returns each port's rail.
fn rails_of(odd: &[(u32, u8, u32)], addressing: Addressing, change: fn(&mut JobPort)) -> Vec<u32> {
    let mut world = World::new(5, 0);
    for rank in 0..5 {
        let usual = [(0, 0x10, 0), (1, 0x20, 1), (2, 0x30, 2), (3, 0x40, 3)];
        for &(network, bus, name) in if rank == 0 { odd } else { &usual } {
            let mut port = port(rank, network);
            port.device = format!("mlx5_{name}");
            port.pci_address = Some(format!("0000:{bus:02x}:00.0"));
            let gid = &mut port.route.as_mut().unwrap().gid;
            match addressing {
                SubnetPerRail => {}
                Routed => gid.prefix_length = Some(32),
                OneSubnet => gid.address = format!("fe80::{rank}:{network}").parse().unwrap(),
            }
            change(&mut port);
            world.ports(rank as usize).push(port);
        }
    }
    let (_, ends) = arrange(&world.ranks);
    assert!(ends.iter().filter(|it| it.rank > 0).all(|it| it.rail == u32::from(it.port_index)));
    let mut own = Vec::from_iter(ends.iter().filter(|it| it.rank == 0));
    own.sort_by_key(|it| it.port_index);
    own.iter().map(|it| it.rail).collect()
}

#[test]
fn ports_keep_their_rails_whatever_their_names_and_however_the_host_is_built() {
    for (case, odd) in [
        ("names in another order", &[(0, 0x10, 3), (1, 0x20, 10), (2, 0x30, 0), (3, 0x40, 1)][..]),
        ("other slots", &[(0, 0x20, 1), (1, 0x61, 2), (2, 0x9a, 3), (3, 0xc1, 4)]),
        ("a card is gone", &[(0, 0x10, 0), (2, 0x30, 1), (3, 0x40, 2)]),
        ("a further card", &[(4, 0x08, 0), (0, 0x10, 1), (1, 0x20, 2), (2, 0x30, 3), (3, 0x40, 4)]),
        ("one gone and one further", &[(1, 0x20, 0), (2, 0x30, 1), (3, 0x40, 2), (4, 0x50, 3)]),
    ] {
        for addressing in [SubnetPerRail, Routed, OneSubnet] {
            let networks = Vec::from_iter(odd.iter().map(|it| it.0));
            assert_eq!(rails_of(odd, addressing, |_| {}), networks, "{case}");
        }
    }
}

#[test]
fn addresses_tell_which_card_a_host_with_other_slots_lacks() {
    for addressing in [SubnetPerRail, Routed] {
        assert_eq!(rails_of(&[(0, 1, 0), (2, 2, 1), (3, 3, 2)], addressing, |_| {}), [0, 2, 3]);
    }
    let renumbered = [(0, 0x20, 0), (1, 0x30, 1), (2, 0x40, 2), (3, 0x50, 3)];
    assert_eq!(rails_of(&renumbered, SubnetPerRail, |_| {}), [0, 1, 2, 3]);
}

#[test]
fn swapped_networks_are_followed_only_by_a_library_that_looks_at_addresses() {
    let swapped = [(0, 0x10, 0), (2, 0x20, 1), (1, 0x30, 2), (3, 0x40, 3)];
    assert_eq!(rails_of(&swapped, SubnetPerRail, |_| {}), [0, 1, 2, 3]);
    assert_eq!(rails_of(&swapped, SubnetPerRail, |it| it.pairing = Pairing::ByRoute), [0, 2, 1, 3]);
    // A port whose place could not be read must not be paired by a guess.
    assert_eq!(rails_of(&swapped, SubnetPerRail, |it| it.pci_address = None), [0, 2, 1, 3]);
}

#[test]
fn software_devices_are_paired_in_the_kernels_order() {
    let recreated = [(0, 0x90, 0), (1, 0x20, 1), (2, 0x30, 2), (3, 0x40, 3)];
    let software = |port: &mut JobPort| {
        port.kernel_index = u32::from_str_radix(&port.pci_address.take().unwrap()[5..7], 16).ok();
    };
    assert_eq!(rails_of(&recreated, SubnetPerRail, software), [3, 0, 1, 2]);
}

#[test]
fn a_lost_device_without_a_place_shifts_no_other() {
    let lose = |port: &mut JobPort| {
        if port.pci_address.as_deref() == Some("0000:ff:00.0") {
            (port.pci_address, port.route) = (None, None);
        }
    };
    let odd = [(0, 0xff, 0), (1, 0x20, 1), (2, 0x30, 2), (3, 0x40, 3)];
    assert_eq!(rails_of(&odd, OneSubnet, lose), [0, 1, 2, 3]);
}

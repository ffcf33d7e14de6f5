use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use rdma_health_probes::library_conf::{Line, MAX_SETTINGS, parse_nccl, parse_ucx, read};

use crate::layout::jumble;

const WORDS: &[&str] =
    &["\nA_B=", "\n  ", "mlx5_0:1", "\n[", "]", " ;", "\nCPU model=", "\u{feff}"];

fn settings(lines: Vec<Line>) -> Vec<(String, String, u32)> {
    lines.into_iter().map(|line| (line.name, line.value, line.at.line)).collect()
}

proptest! {
    #![proptest_config(crate::seeded(300))]

    #[test]
    fn nccl_takes_all_before_the_first_equals_sign_for_the_name_and_all_after_it_for_the_value(
        written in vec(("[ \tA-Za-z_]{1,12}", "[ =#\"a-z0-9:,^]{0,20}", select(&["", "#A=1\n", "\n", "word\n"][..])), 0..6),
        end in select(&["\n", "\r\n"][..]),
    ) {
        let (mut text, mut expected) = (String::new(), Vec::new());
        for (name, value, above) in written {
            text += above;
            expected.push((name.clone(), value.clone(), text.lines().count() as u32 + 1));
            text += &format!("{name}={value}{end}");
        }
        prop_assert_eq!(settings(parse_nccl(&text, "f")), expected);
    }

    #[test]
    fn ucx_reads_a_setting_however_an_ini_file_lays_it_out(
        written in vec((
            "[A-Z_]{1,12}",
            "[a-z0-9][=#a-z0-9:,;^]{0,20}",
            select(&["", "#A=1\n", "  ; A=1\n", " \t\n", "[section]\n"][..]),
            select(&["=", " = ", ":", "\t=\t"][..]),
            select(&["", " ", " ; why", "\t;A=1"][..]),
        ), 0..6),
        start in select(&["", "\u{feff}"][..]),
        end in select(&["\n", "\r\n"][..]),
    ) {
        let (mut text, mut expected) = (String::from(start), Vec::new());
        for (name, value, above, equals, tail) in written {
            text += above;
            expected.push((name.clone(), value.clone(), text.matches('\n').count() as u32 + 1));
            text += &format!("{name}{equals}{value}{tail}{end}");
        }
        prop_assert_eq!(settings(parse_ucx(&text, "f")), expected);
    }

    #[test]
    fn line_ends_change_no_setting(text in jumble(WORDS)) {
        let text = text.replace('\r', "");
        for parse in [parse_nccl, parse_ucx] {
            let crlf = text.replace('\n', "\r\n");
            prop_assert_eq!(settings(parse(&text, "f")), settings(parse(&crlf, "f")));
        }
    }

    #[test]
    fn acs_is_found_after_any_capabilities_and_no_list_of_them_is_endless(
        others in vec(0x0e_u32..0x30, 0..8),
        control in any::<u16>(),
        noise in vec(any::<u8>(), 0..600),
    ) {
        use rdma_health_probes::pcie::acs_control;
        let mut config = vec![0; 0x100];
        for id in others {
            config.extend((id | (config.len() as u32 + 8) << 20).to_le_bytes().into_iter().chain([0; 4]));
        }
        let looped = [&config[..], &0x1000_0001_u32.to_le_bytes()].concat();
        config.extend([0x0d, 0, 1, 0, 0x7f, 0].into_iter().chain(control.to_le_bytes()));
        prop_assert_eq!(acs_control(&config), Some(control));
        prop_assert_eq!(acs_control(&config[..config.len() - 1]), None);
        prop_assert_eq!(acs_control(&looped), None);
        prop_assert!(acs_control(&noise).is_none() || noise.len() >= 0x108);
    }
}

#[test]
fn too_many_settings_are_refused() {
    const FILE: &str = "/etc/nccl.conf";
    let read = |count| {
        crate::with_files(&[(FILE, &"A=1\n".repeat(count))], |root| read(root, FILE, parse_nccl))
    };
    assert_eq!(read(MAX_SETTINGS).unwrap().len(), MAX_SETTINGS);
    assert_eq!(
        read(MAX_SETTINGS + 1).unwrap_err().detail,
        "/etc/nccl.conf: more than 4096 settings"
    );
}

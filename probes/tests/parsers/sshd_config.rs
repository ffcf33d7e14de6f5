use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use rdma_health_probes::sshd::{self, Settings};
use rdma_health_probes::{Location, Reading};

use crate::layout::{Layout, jumble, layout};

const MAIN: &str = "/etc/ssh/sshd_config";
const INCLUDED: &str = "/etc/ssh/d/a.conf";
const WORDS: &[&str] =
    &["\nInclude ", "d/*", "\nUsePAM yes", "\nPAMServiceName ", "\nMatch ", "all", "no"];

fn read(main: &str, included: &str) -> Reading<Settings> {
    crate::with_files(&[(MAIN, main), (INCLUDED, included)], |root| sshd::read(root, None))
}

prop_compose! {
    /// Generates a keyword, its value, the sshd_config line that sets it, and that line's layout.
    fn setting()(
        (keyword, value) in select(&[
            ("UsePAM", "yes"),
            ("UsePAM", "no"),
            ("PAMServiceName", "sshd"),
            ("PAMServiceName", "Jobs"),
            ("X11Forwarding", "yes"),
        ][..]),
        equals in prop::option::of(select(&["=", " = "][..])),
        quote in select(&["", "\""][..]),
        layout in layout(" #UsePAM maybe"),
    ) -> (&'static str, &'static str, String, Layout) {
        let line = [&layout.any_case(keyword), equals.unwrap_or(layout.gap), quote, value, quote];
        (keyword, value, line.concat(), layout)
    }
}

proptest! {
    #![proptest_config(crate::seeded(200))]

    #[test]
    fn the_first_value_outside_a_match_block_wins(
        parts in [(); 3].map(|()| vec(setting(), 0..3)),
    ) {
        let (mut main, mut included, mut written) = (String::new(), String::new(), Vec::new());
        let mut write = |file, text: &mut String, part: usize| {
            for (keyword, value, line, layout) in &parts[part] {
                let at = Location { file: String::from(file), line: layout.write(text, line) };
                written.push((*keyword, *value, at));
            }
        };
        write(MAIN, &mut main, 0);
        main += "Include d/*.conf\n";
        write(INCLUDED, &mut included, 1);
        included += "Match User backup\nPAMServiceName backup\n";
        write(MAIN, &mut main, 2);

        let first = |keyword| written.iter().find(|setting| setting.0 == keyword);
        let expected = Settings {
            file: MAIN.into(),
            use_pam: first("UsePAM").map(|(_, value, at)| (*value == "yes", Some(at.clone()))),
            pam_service: first("PAMServiceName").map(|(_, value, _)| value.to_string()),
        };
        prop_assert_eq!(read(&main, &included), Ok(expected));
    }

    #[test]
    fn line_ends_change_no_result_and_no_fault(main in jumble(WORDS), included in jumble(WORDS)) {
        let crlf = |text: &str| text.replace('\n', "\r\n");
        prop_assert_eq!(read(&main, &included), read(&crlf(&main), &crlf(&included)));
    }
}

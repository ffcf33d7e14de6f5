use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{select, subsequence};
use rdma_health_probes::slurm_conf::{self, RESOURCES, SlurmConf};
use rdma_health_probes::{Location, Reading};

use crate::layout::{Layout, jumble, layout};

const MAIN: &str = "/etc/slurm/slurm.conf";
const INCLUDED: &str = "/etc/slurm/a.conf";
const DECOY: &str = " #PropagateResourceLimitsExcept=ALL";
const WORDS: &[&str] =
    &["\nInclude ", "a.conf", "\nUsePAM=1 ", "\nPropagateResourceLimits=", "CORE", ",", "\\\n"];

fn read(main: &str, included: &str) -> Reading<SlurmConf> {
    let files = [(MAIN, main), (INCLUDED, included)];
    crate::with_files(&files, |root| slurm_conf::read_first(root, &[MAIN.into()], &mut |_| {}))
}

#[derive(Clone, Debug)]
struct List {
    except: bool,
    names: Vec<&'static str>,
    line: String,
    layout: Layout,
}

prop_compose! {
    fn list()(
        except: bool,
        names in subsequence(&RESOURCES[..], 1..5),
        neighbour in select(&["", "MpiDefault=none ", "MailProg=\"a b\\#\"\t"][..]),
        equals in select(&["=", " = ", "\t="][..]),
        quote in select(&["", "\""][..]),
        prefix in select(&["", "RLIMIT_"][..]),
        comma in select(&[",", ",\\\n", ",\\ # why\r\n"][..]),
        layout in layout(DECOY),
    ) -> List {
        let key = layout.any_case("PropagateResourceLimits") + if except { "Except" } else { "" };
        let value = Vec::from_iter(names.iter().map(|name| format!("{prefix}{name}"))).join(comma);
        List { except, names, line: format!("{neighbour}{key}{equals}{quote}{value}{quote}"), layout }
    }
}

proptest! {
    #![proptest_config(crate::seeded(200))]

    #[test]
    fn the_last_list_wins_and_except_beats_it(parts in [(); 3].map(|()| vec(list(), 0..3))) {
        let (mut main, mut included, mut written) = (String::new(), String::new(), Vec::new());
        let mut write = |file, text: &mut String, lists: &[List]| {
            for list in lists {
                let at = Location { file: String::from(file), line: list.layout.write(text, &list.line) };
                written.push((list.except, list.names.clone(), at));
            }
        };
        write(MAIN, &mut main, &parts[0]);
        main += "Include a.conf\n";
        write(INCLUDED, &mut included, &parts[1]);
        write(MAIN, &mut main, &parts[2]);

        let last = |except| written.iter().rfind(|list| list.0 == except);
        let mut expected = RESOURCES.to_vec();
        if let Some((except, names, _)) = last(true).or(last(false)) {
            expected.retain(|name| names.contains(name) != *except);
        }
        let conf = read(&main, &included).unwrap();
        prop_assert_eq!(conf.propagated, expected);
        for (except, value) in [(false, conf.propagate), (true, conf.propagate_except)] {
            prop_assert_eq!(value.map(|value| value.at), last(except).map(|list| list.2.clone()));
        }
    }

    #[test]
    fn line_ends_change_no_result_and_no_fault(main in jumble(WORDS), included in jumble(WORDS)) {
        let crlf = |text: &str| text.replace('\n', "\r\n");
        prop_assert_eq!(read(&main, &included), read(&crlf(&main), &crlf(&included)));
    }
}

//! CRLF line ends change nothing, and every value has the number of a line that exists.

#![no_main]

use rdma_health_fuzz::{with_crlf, with_files};
use rdma_health_probes::slurm_conf;

const FILES: [&str; 2] = ["/etc/slurm/slurm.conf", "/etc/slurm/a.conf"];

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let text = String::from_utf8_lossy(bytes);
    let read = |text: &str| {
        with_files(&FILES, text, |root| {
            slurm_conf::read_first(root, &[FILES[0].into()], &mut |_| {})
        })
    };
    let conf = read(&text);
    assert_eq!(conf, read(&with_crlf(&text)));
    if let Ok(conf) = conf {
        let lists = [conf.propagate, conf.propagate_except].map(|value| Some(value?.at));
        for at in lists.into_iter().chain([conf.use_pam, conf.vsize_factor]).flatten() {
            assert!((1..=text.lines().count()).contains(&(at.line as usize)), "{at}");
        }
    }
});

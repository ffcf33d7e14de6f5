//! CRLF line ends change nothing, and UsePAM has the number of the line that sets it.

#![no_main]

use rdma_health_fuzz::{with_crlf, with_files};
use rdma_health_probes::sshd;

const FILES: [&str; 2] = ["/etc/ssh/sshd_config", "/etc/ssh/d/a.conf"];

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let text = String::from_utf8_lossy(bytes);
    let settings = with_files(&FILES, &text, |root| {
        let settings = sshd::read(root, None)?;
        if let Some((_, Some(at))) = &settings.use_pam {
            let file = root.read(&at.file).unwrap().to_ascii_lowercase();
            assert!(file.lines().nth(at.line as usize - 1).unwrap().contains("usepam"), "{at}");
        }
        Ok(settings)
    });
    assert_eq!(settings, with_files(&FILES, &with_crlf(&text), |root| sshd::read(root, None)));
});

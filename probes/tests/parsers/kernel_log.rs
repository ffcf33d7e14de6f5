use proptest::prelude::*;
use proptest::sample::{Index, select};
use rdma_health_probes::kernel_log::{Refusal, parse};

prop_compose! {
    /// Generates an mlx5 or mlx4 log record of a failed command, and any `Refusal` it implies.
    fn record()(
        microseconds: u64,
        flags in select(&["-", "c", "-,caller=T7"][..]),
        device in "[0-9a-f]{4}:[0-9a-f]{2}:00\\.[0-7]",
        command in "[A-Z][A-Z2_]{0,20}",
        opcode in 0..0x1000_u16,
        (status, code, lacking) in select(&[
            ("limits exceeded", 0x8, true),
            ("no resources", 0xf, true),
            ("bad parameter", 0x3, false),
            ("bad resource", 0x5, false),
        ][..]),
        (function, errno) in select(&[("mlx5_cmd_check", ""), ("mlx5_cmd_out_err", ", err(-12)")][..]),
        mlx4: bool,
    ) -> (String, Option<Refusal>) {
        let (message, command, lacking) = if mlx4 {
            let command = format!("command {opcode:#x}");
            (format!("mlx4_core {device}: {command} failed: fw status = {code:#x}"), command, code == 8)
        } else {
            let message = format!(
                "mlx5_core {device}: {function}:808:(pid 7): {command}({opcode:#x}) op_mod(0x0) \
                 failed, status {status}({code:#x}), syndrome (0x1){errno}"
            );
            (message, command, lacking)
        };
        let seconds = microseconds / 1_000_000;
        let refusal = Refusal { device, command, status: status.into(), seconds, count: 1 };
        (format!("3,9,{microseconds},{flags};{message}\n"), lacking.then_some(refusal))
    }
}

proptest! {
    #![proptest_config(crate::seeded(300))]

    #[test]
    fn only_a_lack_of_resources_is_a_refusal((record, refusal) in record()) {
        prop_assert_eq!(parse(&record), refusal);
    }

    #[test]
    fn a_record_cut_short_says_the_same_or_nothing((record, refusal) in record(), cut: Index) {
        let cut_short = parse(&record[..cut.index(record.len())]);
        prop_assert!(cut_short.is_none() || cut_short == refusal);
    }

    #[test]
    fn a_message_that_quotes_a_refusal_is_none((record, _) in record(), words in "[a-z]{1,4}:? \\PC{0,8}") {
        prop_assert_eq!(parse(&record.replacen(';', &format!(";{words}"), 1)), None);
    }
}

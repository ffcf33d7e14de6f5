//! Parses a report from JSON. An error explains to the user why the bytes are not a report.

use serde::Deserialize;
use serde_json::Value;

use crate::report::{Report, SCHEMA_VERSION};
use crate::text::file_signature;

const MAX_HOST_BYTES: usize = 255;
/// `u64::MAX` as awk prints it. Whole floats up to this are accepted as integers.
const LARGEST_ROUNDED: f64 = 1.84468e19;

pub fn report(json: &[u8]) -> Result<Report, String> {
    if let Some(advice) = file_signature::of(json) {
        return Err(format!("it is {advice}"));
    }
    // Validating UTF-8 once for the whole text is faster than letting serde validate each string.
    let report = match str::from_utf8(json).map(|text| text.trim_start_matches('\u{feff}')) {
        Ok(text) => from_text(text).or_else(|why| from_text(&with_whole_numbers(text).ok_or(why)?)),
        Err(_) => Err("not an rdma-health report: not UTF-8 text".into()),
    };
    report.map_err(|why| file_signature::suspected(json).map_or(why, |it| format!("it is {it}")))
}

fn from_text(json: &str) -> Result<Report, String> {
    #[derive(Deserialize)]
    struct Versioned {
        schema: u32,
    }
    let other_schema =
        |schema| format!("its report has schema {schema}; this version reads {SCHEMA_VERSION}");
    match serde_json::from_str::<Report>(json) {
        Ok(report) if report.schema != SCHEMA_VERSION => Err(other_schema(report.schema)),
        Ok(report) if !(1..=MAX_HOST_BYTES).contains(&report.host.len()) => {
            Err("not an rdma-health report: it has no usable host name".into())
        }
        Ok(report) => Ok(report),
        Err(_) if json.trim().is_empty() => Err("not an rdma-health report: it is empty".into()),
        Err(_) if !json.trim_start().starts_with('{') => {
            Err("not an rdma-health report: no JSON object, as `check --json` prints".into())
        }
        Err(error) => Err(match serde_json::from_str(json) {
            Ok(Versioned { schema }) if schema != SCHEMA_VERSION => other_schema(schema),
            _ => format!("not an rdma-health report: {:.200}", error.to_string()),
        }),
    }
}

/// Rewrites whole floating-point numbers as integers, or returns `None` if there are none. jq 1.6,
/// JavaScript and others keep every number as a double, and so write `65536.0`, `1e+19`, or 2^64
/// for 2^64 - 1.
fn with_whole_numbers(json: &str) -> Option<String> {
    fn mend(value: &mut Value) -> usize {
        match value {
            Value::Array(items) => items.iter_mut().map(mend).sum(),
            Value::Object(fields) => fields.values_mut().map(mend).sum(),
            Value::Number(number) if number.is_f64() => {
                let is_whole = |it: &f64| it.fract() == 0.0 && (0.0..=LARGEST_ROUNDED).contains(it);
                let Some(whole) = number.as_f64().filter(is_whole) else { return 0 };
                // The cast saturates, which turns a rounded 2^64 back into `u64::MAX`.
                *number = (whole as u64).into();
                1
            }
            _ => 0,
        }
    }
    let mut value = serde_json::from_str(json).ok()?;
    (mend(&mut value) > 0).then(|| value.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::Limit;

    fn with_number(number: &str) -> Result<(u64, Option<Limit>), String> {
        let json = r#"{"schema": 1.0, "host": "n1", "status": "ok", "assumed":
            {"submitter_memlock": N}, "devices": [{"caps": {"max_mr_size": N}}]}"#;
        let report = report(json.replace('N', number).as_bytes())?;
        Ok((report.devices[0].caps["max_mr_size"], report.assumed.submitter_memlock))
    }

    #[test]
    fn a_whole_number_is_read_however_a_double_is_written() {
        for (written, number) in [
            ("65536.0", 65536),
            ("6.5536E4", 65536),
            ("-0.0", 0),
            ("1e+19", 10_u64.pow(19)),
            ("18446744073709552000", u64::MAX),
            ("1.84467440737096e+19", u64::MAX),
        ] {
            assert_eq!(with_number(written), Ok((number, Some(Limit::from_raw(number)))));
        }
        for refused in ["0.5", "-1.0", "1e30"] {
            assert!(with_number(refused).unwrap_err().contains("expected"), "{refused}");
        }
    }
}

//! Folds host names into a hostlist.

use std::collections::{BTreeMap, BTreeSet};

use super::{MAX_DIGITS, Range};

/// The length and the digits of a number. The length comes first so that 9 sorts before 10.
type Number = (usize, String);

/// The hostlist that expands to these names, sorted and without repeats.
pub fn fold<S: AsRef<str>>(names: impl IntoIterator<Item = S>) -> String {
    let mut shapes = BTreeMap::<Vec<String>, BTreeSet<Vec<Number>>>::new();
    for name in names {
        let (texts, numbers) = split(name.as_ref());
        shapes.entry(texts).or_default().insert(numbers);
    }
    let mut patterns = Vec::new();
    for (texts, mut rows) in shapes {
        for column in (0..texts.len() - 1).rev() {
            rows = merge(rows, column);
        }
        patterns.extend(rows.iter().map(|row| join(&texts, row)));
    }
    patterns.join(",")
}

/// Splits a name into its numbers and the texts around them. There is one more text than numbers.
fn split(name: &str) -> (Vec<String>, Vec<Number>) {
    let (mut texts, mut numbers) = (Vec::new(), Vec::new());
    let (mut text_start, mut at) = (0, 0);
    for run in name.as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit()) {
        let end = at + run.len();
        if run[0].is_ascii_digit() && run.len() <= MAX_DIGITS {
            texts.push(name[text_start..at].to_owned());
            numbers.push((run.len(), name[at..end].to_owned()));
            text_start = end;
        }
        at = end;
    }
    texts.push(name[text_start..].to_owned());
    (texts, numbers)
}

/// Merges the rows that differ only in this column into one row, with a bracket in that column.
fn merge(rows: BTreeSet<Vec<Number>>, column: usize) -> BTreeSet<Vec<Number>> {
    let mut alike = BTreeMap::<Vec<Number>, Vec<Number>>::new();
    for mut row in rows {
        let number = row.remove(column);
        alike.entry(row).or_default().push(number);
    }
    let merged = |(mut row, numbers): (Vec<Number>, Vec<Number>)| {
        row.insert(column, (numbers[0].0, bracket(&numbers)));
        row
    };
    alike.into_iter().map(merged).collect()
}

fn bracket(sorted: &[Number]) -> String {
    if let [(_, only)] = sorted {
        return only.clone();
    }
    let mut ranges: Vec<Range> = Vec::new();
    for (_, digits) in sorted {
        match ranges.last_mut() {
            Some(range) if range.text(range.last + 1) == *digits => range.last += 1,
            _ => ranges.extend(Range::parse(digits)),
        }
    }
    let written = |range: &Range| match range.text(range.first) {
        only if range.first == range.last => only,
        first => format!("{first}-{}", range.text(range.last)),
    };
    format!("[{}]", ranges.iter().map(written).collect::<Vec<_>>().join(","))
}

fn join(texts: &[String], row: &[Number]) -> String {
    let mut pattern = texts[0].clone();
    for (index, ((_, number), text)) in row.iter().zip(&texts[1..]).enumerate() {
        let ends_name = index + 1 == row.len() && text.is_empty() && !pattern.ends_with(':');
        // scontrol 22.05 takes no text after the last bracket: `r[1-2]n[5]`, but not `r[1-2]n5`.
        if ends_name && pattern.contains('[') && !number.starts_with('[') {
            pattern += &format!("[{number}]");
        } else {
            pattern += number;
        }
        pattern += text;
    }
    pattern
}

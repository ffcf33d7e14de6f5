//! Tables that fit 80 columns. Cells are wrapped here, and `tabwriter` lines them up.

use std::io::Write;

use itertools::Itertools;
use tabwriter::TabWriter;
use textwrap::core::display_width;

use super::wrap::{self, COLUMNS};
use crate::text::printable;

const GAP: usize = 2;
/// The last column is narrowed first, but not below this width.
const LAST_COLUMN_MIN: usize = 16;
const HOSTLIST_COLUMNS: usize = 24;

/// The lines of one cell, already escaped for a terminal.
pub struct Cell(Vec<String>);

impl Cell {
    pub fn lines(lines: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        let line = |text: &str| wrap::clipped(&printable(text)).into_owned();
        Self(lines.into_iter().map(|text| line(text.as_ref())).collect())
    }

    pub fn text(text: impl AsRef<str>) -> Self {
        Self::lines([text])
    }

    /// A hostlist is broken into lines after its commas, and is never cut short.
    pub fn hostlist(list: &str) -> Self {
        Self::lines(textwrap::wrap(&printable(list), wrap::at_width(HOSTLIST_COLUMNS)))
    }

    fn width(&self) -> usize {
        self.0.iter().map(|line| display_width(line)).max().unwrap_or(0)
    }

    fn wrapped(&self, width: usize) -> Vec<String> {
        let options = wrap::at_width(width).break_words(true);
        self.0.iter().flat_map(|line| textwrap::wrap(line, &options)).map(String::from).collect()
    }
}

/// Returns the heading and each row as separate strings, so that a caller can put notes between
/// them.
pub fn draw<const N: usize>(
    titles: [&str; N],
    rows: impl Iterator<Item = [Cell; N]>,
) -> Vec<String> {
    let rows: Vec<_> = [titles.map(Cell::text)].into_iter().chain(rows).collect();
    let widths = fit(std::array::from_fn::<_, N, _>(|column| {
        rows.iter().map(|row| row[column].width()).max().unwrap_or(0)
    }));
    let mut writer = TabWriter::new(Vec::new()).padding(GAP);
    let mut heights = Vec::new();
    for row in &rows {
        let cells: Vec<_> = row.iter().zip(widths).map(|(it, width)| it.wrapped(width)).collect();
        let height = cells.iter().map(Vec::len).max().unwrap_or(0);
        for at in 0..height {
            let line = cells.iter().map(|it| it.get(at).map_or("", String::as_str)).join("\t");
            writeln!(writer, "{line}").expect("a Vec takes every write");
        }
        heights.push(height);
    }
    let aligned = writer.into_inner().expect("a Vec takes every write");
    let aligned = String::from_utf8_lossy(&aligned);
    let mut lines = aligned.lines().map(|line| line.trim_end().to_owned() + "\n");
    heights.into_iter().map(|height| lines.by_ref().take(height).collect()).collect()
}

/// Narrows the widest columns until the last column has room, and gives the last column the rest.
fn fit<const N: usize>(mut widths: [usize; N]) -> [usize; N] {
    let Some((last, others)) = widths.split_last_mut() else { return widths };
    let taken = |others: &[usize]| others.iter().map(|width| width + GAP).sum::<usize>();
    while taken(others) + LAST_COLUMN_MIN.min(*last) > COLUMNS
        && let Some(widest @ 2..) = others.iter_mut().max()
    {
        *widest -= 1;
    }
    *last = COLUMNS.saturating_sub(taken(others));
    widths
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_line_up_and_a_row_is_as_high_as_its_highest_cell() {
        let row = [Cell::text("n\t1"), Cell::lines(["compute", "(gpu)"]), Cell::text("ok")];
        assert_eq!(
            draw(["HOST", "ROLE", "STATUS"], [row].into_iter()),
            ["HOST  ROLE     STATUS\n", "n\\t1  compute  ok\n      (gpu)\n"]
        );
    }

    #[test]
    fn a_huge_cell_in_any_column_takes_a_few_lines_of_80_columns() {
        for huge in ["2".repeat(70_000), "2 ".repeat(35_000), "\x1b".repeat(70_000)] {
            for column in 0..3 {
                let row = [0, 1, 2].map(|at| Cell::text(if at == column { &huge } else { "kept" }));
                let text = draw(["A", "B", "C"], [row].into_iter()).concat();
                assert!(text.lines().all(|line| line.len() <= COLUMNS), "{text}");
                assert!(text.lines().count() < 10 && text.matches("kept").count() == 2, "{text}");
            }
        }
    }
}

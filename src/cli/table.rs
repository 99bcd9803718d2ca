//! Aligned columns, with no borders, so that lines can be cut and searched.

use console::{Style, measure_text_width};

use super::terminal::printable;
use crate::repo::Outcome;

pub struct Table<const N: usize> {
    headings: [&'static str; N],
    /// Each with the style of its outcome.
    rows: Vec<([String; N], Style)>,
}

impl<const N: usize> Table<N> {
    pub fn new(headings: [&'static str; N]) -> Self {
        let rows = Vec::new();
        Self { headings, rows }
    }

    pub fn row(&mut self, outcome: Outcome, cells: [&str; N]) {
        self.rows.push((cells.map(printable), style_of(outcome)));
    }

    /// A column with nothing in it is left out, and so is a table with no rows.
    pub fn render(&self) -> String {
        if self.rows.is_empty() {
            return String::new();
        }
        let mut columns = Vec::new();
        for (index, heading) in self.headings.iter().enumerate() {
            let cells = self.rows.iter().map(|(cells, _)| &cells[index]);
            let widths = cells.map(|cell| measure_text_width(cell));
            if let Some(width @ 1..) = widths.max() {
                columns.push((index, width.max(heading.len())));
            }
        }
        let line = |cells: &[String; N], style: &dyn Fn(usize) -> Style| {
            let mut line = String::new();
            for &(index, width) in &columns {
                let padding = " ".repeat(width + 2 - measure_text_width(&cells[index]));
                line += &format!("{}{padding}", style(index).apply_to(&cells[index]));
            }
            format!("{}\n", line.trim_end())
        };
        let mut text = line(&self.headings.map(String::from), &|_| Style::new().bold());
        for (cells, style) in &self.rows {
            text += &line(cells, &|index| match self.headings[index] {
                "OUTCOME" => style.clone(),
                _ => Style::new(),
            });
        }
        text
    }
}

fn style_of(outcome: Outcome) -> Style {
    use crate::error::Problem::{Leftover, Unencrypted, Unmigrated};
    use Outcome::*;
    match outcome {
        Same | New | Skipped | Kept | Free => Style::new(),
        Stale | Uncommitted | Unpushed | Reset | Warning => Style::new().yellow(),
        Problem(Unencrypted | Unmigrated | Leftover) => Style::new().yellow(),
        Differs | Failed | Error | Locked | Problem(_) => Style::new().red(),
        _ => Style::new().green(),
    }
}

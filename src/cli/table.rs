//! Aligned columns, with no borders, so that lines can be cut and searched.

use console::{Style, measure_text_width};

use super::terminal::printable;

pub struct Table {
    headings: &'static [&'static str],
    rows: Vec<Vec<String>>,
}

impl Table {
    pub fn new(headings: &'static [&'static str]) -> Self {
        Self {
            headings,
            rows: Vec::new(),
        }
    }

    pub fn row<const N: usize>(&mut self, cells: [&str; N]) {
        self.rows.push(cells.map(printable).into());
    }

    /// A column with nothing in it is left out, and so is a table with no rows.
    pub fn render(&self) -> String {
        if self.rows.is_empty() {
            return String::new();
        }

        let width = |column: usize| {
            self.rows
                .iter()
                .map(|row| measure_text_width(&row[column]))
                .max()
                .filter(|width| *width > 0)
        };
        let columns: Vec<_> = self
            .headings
            .iter()
            .enumerate()
            .filter_map(|(index, heading)| Some((index, width(index)?.max(heading.len()))))
            .collect();
        let headings = self
            .headings
            .iter()
            .map(|heading| heading.to_string())
            .collect();
        let mut text = String::new();
        for (number, row) in [&headings].into_iter().chain(&self.rows).enumerate() {
            let mut line = String::new();
            for (index, width) in &columns {
                let cell = &row[*index];
                let style = match self.headings[*index] {
                    _ if number == 0 => Style::new().bold(),
                    "OUTCOME" => style_of(cell),
                    _ => Style::new(),
                };
                line += &format!(
                    "{}{}",
                    style.apply_to(cell),
                    " ".repeat(width + 2 - measure_text_width(cell))
                );
            }
            text += line.trim_end();
            text.push('\n');
        }
        text
    }
}

fn style_of(outcome: &str) -> Style {
    match outcome {
        "same" | "new" | "skipped" | "kept" | "free" | "" => Style::new(),
        "ok" | "encrypted" | "decrypted" | "migrated" | "merged" | "rekeyed" | "restored"
        | "retired" | "saved" | "advance" | "created" | "extended" | "enabled" | "disabled"
        | "unlocked" => Style::new().green(),
        "stale" | "uncommitted" | "unpushed" | "unencrypted" | "unmigrated" | "leftover"
        | "reset" | "warning" => Style::new().yellow(),
        _ => Style::new().red(),
    }
}

//! A report as text.

use std::fmt::Write;

use console::Style;

use super::args::Global;
use super::table::Table;
use super::terminal::{Terminal, printable};
use crate::error::{Error, some_of};
use crate::ops::{Entry, Report};

pub enum View {
    List,
    Status,
    Diff,
    History,
    Checks,
    /// What a command did, which `-q` leaves out.
    Outcomes,
    /// Nothing on stdout, which belongs to the command of `run`.
    Messages,
    Text(String),
}

/// Returns whether the results could be written.
pub fn show(report: &Report, view: View, global: &Global, terminal: &Terminal) -> bool {
    let text = match &view {
        View::Text(text) => text.clone(),
        _ if global.json => serde_json::to_string_pretty(report).unwrap_or_default() + "\n",
        View::List => list(report),
        View::Status => status(report),
        View::Diff => report.stacks.iter().map(diff).collect(),
        View::History => report
            .stacks
            .iter()
            .map(|entry| history(entry, report.stacks.len() > 1))
            .collect::<Vec<_>>()
            .join("\n"),
        View::Checks | View::Outcomes if !global.quiet => [checks(report), outcomes(report)]
            .into_iter()
            .filter(|text| !text.is_empty())
            .collect::<Vec<_>>()
            .join("\n"),
        _ => String::new(),
    };
    let printed = terminal.print(&text);
    if matches!(view, View::Messages) && !global.quiet {
        for entry in report
            .stacks
            .iter()
            .filter(|entry| matches!(entry.outcome, "encrypted" | "recorded"))
        {
            terminal.line(
                "note",
                format_args!(
                    "{}: {} serial {}",
                    label(entry),
                    entry.outcome,
                    number(entry.serial)
                ),
            );
        }
    }
    errors(report, terminal);
    if matches!(view, View::Outcomes) && !global.quiet {
        summary(report, terminal);
    }
    printed
}

fn label(entry: &Entry) -> String {
    if entry.workspace == "default" {
        entry.path.clone()
    } else {
        format!("{} ({})", entry.path, entry.workspace)
    }
}

fn number(value: Option<impl ToString>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

/// Enough of a lineage to tell it from another.
fn short(lineage: Option<&str>) -> String {
    number(lineage.map(|lineage| format!("{lineage:.8}")))
}

/// Groups equal items, in the order of their first appearance.
fn grouped<K: PartialEq, V>(items: impl Iterator<Item = (K, V)>) -> Vec<(K, Vec<V>)> {
    let mut groups: Vec<(K, Vec<V>)> = Vec::new();
    for (key, value) in items {
        match groups.iter_mut().find(|(known, _)| *known == key) {
            Some((_, values)) => values.push(value),
            None => groups.push((key, vec![value])),
        }
    }
    groups
}

fn list(report: &Report) -> String {
    let mut table = Table::new(&["STACK", "TIER", "BACKEND", "LOCATION"]);
    for entry in &report.stacks {
        let row = entry
            .schema
            .as_ref()
            .zip(entry.table.as_ref())
            .map(|(schema, table)| format!("{schema}.{table}"));
        table.row([
            &entry.path,
            &number(entry.tier),
            entry.backend.as_deref().unwrap_or("?"),
            &number(row.or(entry.state_path.clone())),
        ]);
    }
    table.render()
}

fn outcomes(report: &Report) -> String {
    let mut table = Table::new(&["STACK", "OUTCOME", "SERIAL", "LINEAGE", "DETAIL"]);
    for entry in &report.stacks {
        let detail = [&entry.detail, &entry.hint]
            .into_iter()
            .flatten()
            .cloned()
            .collect::<Vec<_>>()
            .join("; ");
        table.row([
            &label(entry),
            entry.outcome,
            &number(entry.serial),
            &short(entry.lineage.as_deref()),
            &detail,
        ]);
    }
    table.render()
}

fn checks(report: &Report) -> String {
    let mut table = Table::new(&["NAME", "OUTCOME", "DETAIL"]);
    report
        .checks
        .iter()
        .for_each(|check| table.row([&check.name, check.outcome, &check.detail]));
    table.render()
}

fn status(report: &Report) -> String {
    let mut table = Table::new(&[
        "STACK",
        "TIER",
        "OUTCOME",
        "SERIAL",
        "LINEAGE",
        "VERDICT",
        "COPY",
        "LOCKED BY",
    ]);
    for entry in &report.stacks {
        let (name, tier, holder) = (
            label(entry),
            number(entry.tier),
            entry.locked_by.as_deref().unwrap_or_default(),
        );
        if entry.copies.is_empty() {
            table.row([&name, &tier, entry.outcome, "-", "-", "", "", holder]);
        }
        for (index, copy) in entry.copies.iter().enumerate() {
            let [name, tier, outcome, holder] = if index == 0 {
                [&name, &tier, entry.outcome, holder]
            } else {
                [""; 4]
            };
            let (serial, lineage) = (number(copy.serial), short(copy.lineage.as_deref()));
            table.row([
                name,
                tier,
                outcome,
                &serial,
                &lineage,
                copy.verdict.unwrap_or_default(),
                &copy.location,
                holder,
            ]);
        }
    }
    let mut text = table.render();
    let mut advise = |subject: String, hint: Option<&str>| {
        let _ = write!(
            text,
            "\n{}\n{}",
            printable(&subject),
            hint.map(|hint| format!("  next: {}\n", printable(hint)))
                .unwrap_or_default()
        );
    };
    let troubled = report.stacks.iter().filter_map(|entry| {
        Some((
            (entry.detail.as_ref()?, entry.hint.as_deref()),
            label(entry),
        ))
    });
    grouped(troubled)
        .into_iter()
        .for_each(|((detail, hint), stacks)| {
            advise(format!("{}: {detail}", some_of(&stacks, 3)), hint)
        });
    for orphan in &report.orphans {
        let kind = if orphan.kind == "ledger" {
            "ledger entry"
        } else {
            orphan.kind
        };
        advise(
            format!("{}: an orphan, a {kind} that no stack claims", orphan.name),
            Some(&orphan.hint),
        );
    }
    text
}

fn diff(entry: &Entry) -> String {
    let Some(changes) = &entry.changes else {
        return String::new();
    };
    let mut text = format!(
        "{}: {}\n",
        Style::new().bold().apply_to(printable(&label(entry))),
        printable(entry.detail.as_deref().unwrap_or("no difference"))
    );
    for change in changes {
        let (sign, style) = match change.action {
            "added" => ('+', Style::new().green()),
            "removed" => ('-', Style::new().red()),
            _ => ('~', Style::new().yellow()),
        };
        let _ = writeln!(
            text,
            "  {}",
            style.apply_to(format_args!("{sign} {}", printable(&change.address)))
        );
        for attribute in &change.attributes {
            let values = match (&attribute.before, &attribute.after) {
                (Some(before), Some(after)) => format!(": {before} -> {after}"),
                (Some(before), None) => format!(": {before} -> (none)"),
                (None, Some(after)) => format!(": {after}"),
                (None, None) => String::new(),
            };
            let _ = writeln!(text, "      {}{}", attribute.path, printable(&values));
        }
    }
    text
}

fn history(entry: &Entry, titled: bool) -> String {
    let mut table = Table::new(&[
        "ID",
        "SOURCE",
        "SERIAL",
        "LINEAGE",
        "RESOURCES",
        "TIME",
        "AUTHOR",
        "DETAIL",
    ]);
    let versions = entry.versions.as_deref().unwrap_or_default();
    for version in versions {
        let (serial, lineage, resources) = (
            number(version.serial),
            short(version.lineage.as_deref()),
            number(version.resources),
        );
        let (author, detail) = (
            version.author.as_deref().unwrap_or_default(),
            version.error.as_ref().map_or("", |error| &error.message),
        );
        table.row([
            &version.id,
            version.source,
            &serial,
            &lineage,
            &resources,
            &version.time,
            author,
            detail,
        ]);
    }
    match (versions.is_empty(), titled) {
        (true, _) => format!("{}: no versions\n", printable(&label(entry))),
        (_, true) => format!("{}\n{}", printable(&label(entry)), table.render()),
        _ => table.render(),
    }
}

/// Stacks that failed alike share one message.
fn errors(report: &Report, terminal: &Terminal) {
    let stacks = report
        .stacks
        .iter()
        .filter_map(|entry| Some((entry.error.as_ref()?, Some(label(entry)))));
    let checks = report
        .checks
        .iter()
        .filter_map(|check| Some((check.error.as_ref()?, Some(check.name.clone()))));
    let all = checks
        .chain(stacks)
        .chain(report.errors.iter().map(|error| (error, None)));
    for ((message, hint), subjects) in
        grouped(all.map(|(Error { message, hint, .. }, subject)| ((message, hint), subject)))
    {
        let subjects: Vec<_> = subjects.into_iter().flatten().collect();
        terminal.line(
            "error",
            format_args!(
                "{}{}{message}",
                some_of(&subjects, 3),
                if subjects.is_empty() { "" } else { ": " }
            ),
        );
        hint.iter().for_each(|hint| terminal.line("hint", hint));
    }
}

fn summary(report: &Report, terminal: &Terminal) {
    let counts = grouped(report.stacks.iter().map(|entry| {
        (
            if entry.error.is_some() {
                "failed"
            } else {
                entry.outcome
            },
            (),
        )
    }));
    let counts: Vec<_> = counts
        .iter()
        .map(|(outcome, all)| format!("{} {outcome}", all.len()))
        .collect();
    let counts = (report.stacks.len() > 1).then(|| counts.join(", "));
    let empty = (report.stacks.is_empty() && report.checks.is_empty() && report.errors.is_empty())
        .then(|| "no stack here has a state for this command".to_owned());
    let parts: Vec<_> = [
        counts,
        empty,
        report
            .dry_run
            .then(|| "dry run: nothing was changed".into()),
    ]
    .into_iter()
    .flatten()
    .collect();
    if !parts.is_empty() {
        terminal.line("", parts.join("; "));
    }
}

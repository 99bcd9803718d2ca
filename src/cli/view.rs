//! A report as text.

use std::hash::Hash;

use console::Style;
use indexmap::IndexMap;

use super::args::Global;
use super::table::Table;
use super::terminal::{Label, Terminal, printable};
use crate::error::some_of;
use crate::repo::{Entry, Outcome, Report};
use crate::state::diff::Action;

pub enum View {
    List,
    Status,
    Diff,
    History,
    /// What a command did, which `-q` leaves out.
    Outcomes,
    /// Nothing on stdout, which belongs to the command of `run`.
    Messages,
    Text(String),
}

/// Returns whether the results could be written.
pub fn show(report: &Report, view: View, global: &Global, terminal: &Terminal) -> bool {
    let entries = report.stacks.iter();
    let text = match &view {
        View::Text(text) => text.clone(),
        _ if global.json => serde_json::to_string_pretty(report).unwrap_or_default() + "\n",
        View::List => list(report),
        View::Status => status(report) + &advice(report),
        View::Diff => entries.map(diff).collect(),
        View::History => paragraphs(entries.map(|entry| history(entry, report.stacks.len() > 1))),
        View::Outcomes if !global.quiet => {
            paragraphs([checks(report), outcomes(report)].into_iter())
        }
        _ => String::new(),
    };
    let printed = terminal.print(&text);
    if matches!(view, View::Messages) && !global.quiet {
        for entry in report
            .stacks
            .iter()
            .filter(|entry| entry.outcome.is_stored())
        {
            let (id, word, serial) = (entry.id(), entry.outcome.word(), number(entry.serial));
            terminal.line(Label::Note, format_args!("{id}: {word} serial {serial}"));
        }
    }
    errors(report, terminal);
    if matches!(view, View::Outcomes) && !global.quiet {
        summary(report, terminal);
    }
    printed
}

fn paragraphs(texts: impl Iterator<Item = String>) -> String {
    Vec::from_iter(texts.filter(|text| !text.is_empty())).join("\n")
}

fn number(value: Option<impl ToString>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

/// Enough of a lineage to tell it from another.
fn short(lineage: &Option<String>) -> String {
    number(lineage.as_ref().map(|lineage| format!("{lineage:.8}")))
}

/// Groups equal keys, in the order of their first appearance.
fn grouped<K: Hash + Eq, V>(items: impl Iterator<Item = (K, V)>) -> IndexMap<K, Vec<V>> {
    let mut groups: IndexMap<K, Vec<V>> = IndexMap::new();
    items.for_each(|(key, value)| groups.entry(key).or_default().push(value));
    groups
}

fn list(report: &Report) -> String {
    let mut table = Table::new(["STACK", "TIER", "BACKEND", "LOCATION"]);
    for entry in &report.stacks {
        let location = match (&entry.schema, &entry.table) {
            (Some(schema), Some(table)) => format!("{schema}.{table}"),
            _ => number(entry.state_path.as_ref()),
        };
        let (tier, backend) = (number(entry.tier), entry.backend.as_deref().unwrap_or("?"));
        table.row(
            entry.outcome,
            [&entry.id().stack, &tier, backend, &location],
        );
    }
    table.render()
}

fn outcomes(report: &Report) -> String {
    let mut table = Table::new(["STACK", "OUTCOME", "SERIAL", "LINEAGE", "DETAIL"]);
    let is_plan = report.dry_run;
    let verb = if is_plan { "would delete" } else { "deleted" };
    for entry in &report.stacks {
        let removed =
            (!entry.removed.is_empty()).then(|| format!("{verb} {}", entry.removed.join(", ")));
        let details = [entry.detail.clone(), removed, entry.hint.clone()];
        let detail = Vec::from_iter(details.into_iter().flatten()).join("; ");
        let (name, outcome) = (entry.id().to_string(), entry.outcome);
        let (serial, lineage) = (number(entry.serial), short(&entry.lineage));
        table.row(outcome, [&name, outcome.word(), &serial, &lineage, &detail]);
    }
    table.render()
}

fn checks(report: &Report) -> String {
    let mut table = Table::new(["NAME", "OUTCOME", "DETAIL"]);
    for check in &report.checks {
        let word = check.outcome.word();
        table.row(check.outcome, [&check.name, word, &check.detail]);
    }
    table.render()
}

fn status(report: &Report) -> String {
    let mut table = Table::new([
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
        let (name, tier) = (entry.id().to_string(), number(entry.tier));
        let holder = entry.locked_by.as_deref().unwrap_or_default();
        let mut first = [&name, &tier, entry.outcome.word(), holder];
        if entry.copies.is_empty() {
            let cells = [&*name, &tier, first[2], "-", "-", "", "", holder];
            table.row(entry.outcome, cells);
        }
        for copy in &entry.copies {
            let [name, tier, word, holder] = std::mem::take(&mut first);
            let (serial, lineage) = (number(copy.serial), short(&copy.lineage));
            let (verdict, place) = (copy.verdict.unwrap_or_default(), &copy.location);
            let cells = [name, tier, word, &serial, &lineage, verdict, place, holder];
            table.row(entry.outcome, cells);
        }
    }
    table.render()
}

/// What `status` has to say below its table.
fn advice(report: &Report) -> String {
    let troubled = report
        .stacks
        .iter()
        .filter_map(|entry| Some(((entry.detail.as_ref()?, entry.hint.as_ref()), entry.id())));
    let mut text = String::new();
    for ((detail, hint), stacks) in grouped(troubled) {
        text += &format!("\n{}: {detail}\n", some_of(&stacks, 3));
        text.extend(hint.map(|hint| format!("  next: {hint}\n")));
    }
    for orphan in &report.orphans {
        let (name, kind, hint) = (&orphan.name, orphan.kind, &orphan.hint);
        text += &format!("\n{name}: an orphan, a {kind} that no stack claims\n  next: {hint}\n");
    }
    printable(&text)
}

fn diff(entry: &Entry) -> String {
    let Some(changes) = &entry.changes else {
        return String::new();
    };
    let name = printable(&entry.id().to_string());
    let name = Style::new().bold().apply_to(name);
    let detail = printable(entry.detail.as_deref().unwrap_or("no difference"));
    let mut text = format!("{name}: {detail}\n");
    for change in changes {
        let (sign, style) = match change.action {
            Action::Added => ('+', Style::new().green()),
            Action::Removed => ('-', Style::new().red()),
            Action::Changed => ('~', Style::new().yellow()),
        };
        let line = format!("{sign} {}", printable(&change.address));
        text += &format!("  {}\n", style.apply_to(line));
        for attribute in &change.attributes {
            let values = match (&attribute.before, &attribute.after) {
                (Some(before), Some(after)) => format!(": {before} -> {after}"),
                (Some(before), None) => format!(": {before} -> (none)"),
                (None, Some(after)) => format!(": {after}"),
                (None, None) => String::new(),
            };
            text += &format!("      {}{}\n", attribute.path, printable(&values));
        }
    }
    text
}

fn history(entry: &Entry, titled: bool) -> String {
    let mut table = Table::new([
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
        let (id, source, time) = (&version.id, version.source.into(), &version.time);
        let (serial, lineage) = (number(version.serial), short(&version.lineage));
        let count = number(version.resources);
        let author = version.author.as_deref().unwrap_or("");
        let detail = version.error.as_ref().map_or("", |error| &error.message);
        table.row(
            entry.outcome,
            [id, source, &serial, &lineage, &count, time, author, detail],
        );
    }
    let name = printable(&entry.id().to_string());
    if versions.is_empty() {
        return format!("{name}: no versions\n");
    }
    let title = titled.then(|| name + "\n");
    title.unwrap_or_default() + &table.render()
}

/// Stacks that failed alike share one message.
fn errors(report: &Report, terminal: &Terminal) {
    let checks = report.checks.iter();
    let checks = checks.filter_map(|check| Some((check.error.as_ref()?, check.name.clone())));
    let stacks = report.stacks.iter();
    let stacks = stacks.filter_map(|entry| Some((entry.error.as_ref()?, entry.id().to_string())));
    let mut all = grouped(checks.chain(stacks));
    for error in &report.errors {
        all.entry(error).or_default();
    }
    for (error, subjects) in all {
        let colon = if subjects.is_empty() { "" } else { ": " };
        let subjects = some_of(&subjects, 3);
        terminal.line(Label::Error, format_args!("{subjects}{colon}{error}"));
        if let Some(hint) = &error.hint {
            terminal.line(Label::Hint, hint);
        }
    }
}

fn summary(report: &Report, terminal: &Terminal) {
    let mut parts = Vec::new();
    if report.stacks.len() > 1 {
        let outcome = |entry: &Entry| {
            entry
                .error
                .as_ref()
                .map_or(entry.outcome, |_| Outcome::Failed)
        };
        let counts = grouped(report.stacks.iter().map(|entry| (outcome(entry), ())));
        let counts = counts
            .iter()
            .map(|(outcome, all)| format!("{} {}", all.len(), outcome.word()));
        parts.push(Vec::from_iter(counts).join(", "));
    }
    if report.stacks.is_empty() && report.checks.is_empty() && report.errors.is_empty() {
        parts.push("no stack here has a state for this command".into());
    }
    if report.dry_run {
        parts.push("dry run: nothing was changed".into());
    }
    if !parts.is_empty() {
        terminal.write(&parts.join("; "));
    }
}

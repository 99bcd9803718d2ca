//! The docs say what the product does.

use crate::support::*;

fn page(name: &str) -> String {
    std::fs::read_to_string(format!("{}/docs/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

/// A code block under a heading of a page.
pub fn block(name: &str, heading: &str, index: usize) -> String {
    let page = page(name);
    let (_, section) = page
        .split_once(&format!("# {heading}\n"))
        .unwrap_or_else(|| panic!("{name} has no {heading}"));
    section
        .split("```")
        .nth(2 * index + 1)
        .unwrap()
        .split_once('\n')
        .unwrap()
        .1
        .into()
}

#[test]
fn the_command_reference_is_the_help() {
    let world = World::bare();
    let top = world.sh("tgstate --help");
    let mut text =
        format!("# Commands\n\nThis page is the output of `--help`.\n\n```\n{top}\n```\n");
    let commands = top
        .split_once("Options:")
        .unwrap()
        .0
        .lines()
        .filter_map(|line| line.strip_prefix("  ")?.split(' ').next());
    for command in commands {
        let help = world.sh(&format!(
            "tgstate {command} --help | sed '/^Global options:/,/^$/d'"
        ));
        text += &format!("\n## {command}\n\n```\n{help}\n```\n");
    }
    if std::env::var_os("TGSTATE_UPDATE_DOCS").is_some() {
        std::fs::write(
            concat!(env!("CARGO_MANIFEST_DIR"), "/docs/commands.md"),
            &text,
        )
        .unwrap();
    }
    assert!(
        page("commands.md") == text,
        "run the tests with TGSTATE_UPDATE_DOCS=1"
    );
}

#[test]
fn the_example_settings_are_valid() {
    let world = World::new(&["a"], &[]);
    world.write(
        ".tgstate.yaml",
        block("settings.md", "The settings file", 0),
    );
    world.sh("tgstate list");
}

#[test]
fn the_demo_runs() {
    World::bare()
        .with("TGSTATE", env!("CARGO_BIN_EXE_tgstate"))
        .expect(
            0,
            "$PROJECT/scripts/demo",
            &["2 migrated", "every plan is clean"],
        );
}

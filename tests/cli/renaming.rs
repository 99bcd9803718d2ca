//! A renamed stack's states follow it, every workspace and every clone's work.

use crate::support::*;

fn named(stack: &str, workspace: &str) -> String {
    format!("state/stacks/{stack}/terraform.tfstate.d/{workspace}/terraform.tfstate")
}

/// The stack `old` with these workspaces, renamed to `new`, in each tier.
fn renamed(workspaces: &[&str]) -> [World; 2] {
    [(&["old", "new"][..], "encrypt --remove"), (&[], "migrate")].map(|(tier0, store)| {
        let world = World::new(&["old"], &[]).database();
        world.tier0(tier0);
        for name in workspaces {
            let path = if *name == "default" {
                plain("old")
            } else {
                named("old", name)
            };
            world.write(&path, state(name, 2, "a"));
        }
        world.sh(&format!("tgstate {store}; mv stacks/old stacks/new"));
        world
    })
}

#[test]
fn a_workspace_that_a_rename_left_behind_is_not_new() {
    for world in renamed(&["default", "blue"]) {
        world.sh("tgstate migrate new --from stacks/old --workspace default");
        let said = world.expect(
            3,
            "tgstate run new --workspace blue -- true",
            &["not migrated"],
        );
        world.follow(&said, "migrate");
        world.sh("tgstate verify; tgstate run new --workspace blue -- true");
        assert!(!world.read(".tgstate.ledger.yaml").contains("stacks/old:"));
    }
}

#[test]
fn a_stack_needs_no_default_workspace_to_be_renamed() {
    for world in renamed(&["blue"]) {
        world.expect(
            0,
            "tgstate migrate new --from stacks/old; tgstate verify",
            &["migrated"],
        );
    }
}

#[test]
fn the_old_state_is_judged_even_if_the_new_path_has_its_own() {
    for world in renamed(&["default"]) {
        world.write("../fresh", state("fresh", 2, "z"));
        world.sh("tgstate restore new --from ../fresh");
        world.refuses(3, "tgstate migrate new --from stacks/old", &["unrelated"]);
        world.sh("tgstate migrate new --from stacks/old --accept unrelated; tgstate verify");
    }
}

#[test]
fn an_apply_at_the_old_path_is_merged_after_a_colleagues_rename() {
    for pull in ["git pull -q || true", "git pull -q || git commit -qam keep"] {
        let origin = World::new(&["a"], &[]);
        origin.put("a", 2, "a");
        origin.sh("tgstate encrypt --remove --commit");
        let clone = origin.clone_as("clone");
        origin.tier0(&["b"]);
        origin.sh("git mv stacks/a stacks/b; git commit -qam rename; tgstate migrate b --from stacks/a --commit");
        origin.apply("b", "abc");
        origin.commit();
        clone.sh("tgstate decrypt");
        clone.put("a", 3, "ax");
        clone.sh(&format!(
            "tgstate encrypt --remove --commit; git config merge.renames false; {pull}"
        ));
        clone.refuses(3, "tgstate run b -- touch ran", &["not migrated"]);
        clone.follow(&clone.run("tgstate migrate b"), "merge");
        assert!(digest(&clone.sops("b")).ends_with(":abcx"));
        assert_eq!(clone.sh("tgstate -q verify; git ls-files -u"), "");
        if pull.ends_with("true") {
            assert_eq!(
                clone.sh("git diff --name-only; tgstate -q merge b --commit"),
                ""
            );
        }
    }
}

#[test]
fn the_hint_for_a_workspaces_file_names_the_workspace() {
    let world = World::new(&["new"], &[]);
    world.write(&named("old", "blue"), state("B", 2, "a"));
    let hint = world.json("status")["orphans"][0]["hint"].to_string();
    world.sh(&hint.split('`').nth(1).unwrap().replace("NEW_STACK", "new"));
    assert!(world.exists(&(named("new", "blue") + ".enc")) && !world.exists(&enc("new")));
}

#[test]
fn no_engine_starts_on_an_imported_copy_of_another_stacks_state() {
    let world = World::new(&["a", "b"], &[]);
    world.write("../saved.tfstate", world.put("a", 2, "ab"));
    world.sh("tgstate encrypt --remove");
    world.expect(
        0,
        "tgstate migrate b --from ../saved.tfstate",
        &["shares objects with stacks/a"],
    );
    world.refuses(3, "tgstate run b -- touch ran", &["state rm"]);
    world.sh("tgstate run a -- terragrunt state rm terraform_data.a terraform_data.b; tgstate run b -- true");
}

#[test]
fn a_copy_that_a_rename_left_does_not_pass_for_the_state() {
    for (world, tier0) in renamed(&["default"]).iter().zip([true, false]) {
        world.sh("tgstate migrate new --from stacks/old --keep-source");
        world.write("../next", state("default", 3, "ab"));
        world.sh("tgstate restore new --from ../next; mv stacks/new stacks/old");
        let said = world.expect(3, "tgstate run old -- true", &["lineage of stacks/new"]);
        world.follow(&said, "migrate");
        assert_eq!(
            digest(&if tier0 {
                world.sops("old")
            } else {
                world.row("old")
            }),
            "3:ab"
        );
    }
}

#[test]
fn a_colleagues_old_plaintext_is_not_the_state_of_a_stack_that_reuses_the_name() {
    let origin = World::new(&["a"], &[]);
    origin.put("a", 2, "a");
    origin.sh("tgstate encrypt --remove --commit");
    let clone = origin.clone_as("clone");
    origin.tier0(&["a", "b"]);
    origin.sh("mv stacks/a stacks/b; tgstate migrate b --from stacks/a; cp -r stacks/b stacks/a");
    origin.commit();
    clone.sh("tgstate decrypt; git pull -q");
    clone.refuses(
        3,
        "tgstate run a -- touch ran",
        &["lineage of stacks/b", "delete the copy"],
    );
    clone.sh(&format!("rm {}; tgstate run a -- true", plain("a")));
}

#[test]
fn naming_the_old_table_moves_the_old_entry_too() {
    let [_, world] = renamed(&["default", "blue"]);
    world.sh("tgstate migrate new --from pg:old; tgstate verify");
    assert!(!world.read(".tgstate.ledger.yaml").contains("stacks/old:"));
}

#[test]
fn a_stack_that_takes_the_old_folder_keeps_the_state_in_it() {
    let world = World::new(&[], &[]).database();
    let backend = |dir: &str, block: &str| {
        world.write(
            &format!("{dir}/main.tf"),
            format!("terraform {{\n backend {block}\n}}\n"),
        )
    };
    backend("old", "\"local\" {}");
    world.write("old/terraform.tfstate", state("L", 2, "a"));
    world.sh(
        "tgstate encrypt --remove; mkdir new; mv old/main.tf new; tgstate migrate new --from old",
    );
    backend("old", "\"pg\" {}");
    world.write("old/terraform.tfstate", state("L", 3, "b"));
    world.refuses(0, "tgstate run new -- true; tgstate merge new", &["same"]);
}

#[test]
fn an_unrelated_entry_under_the_named_path_stays() {
    let world = World::new(&["old", "new"], &[]);
    world.put("old", 2, "a");
    world.put("new", 2, "b");
    world.sh("tgstate encrypt --remove --commit; rm -r stacks/old state/stacks/old; tgstate migrate new --from stacks/old");
    world.expect(3, "tgstate verify", &["stacks/old"]);
}

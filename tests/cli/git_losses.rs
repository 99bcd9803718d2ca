//! What git can do to a tracked state: picks, squashes, reverts, merges by lines, and taking one side.

use crate::support::*;

/// Two clones at serial 10, with no plaintext.
fn clones() -> (World, World) {
    let ours = World::new(&["a"], &[]);
    publish(&ours, 10, "ab");
    let theirs = ours.clone_as("theirs");
    ours.sh("git remote add origin ../theirs; git fetch -q; git branch -qu origin/main");
    (ours, theirs)
}

fn write(world: &World, text: &str) {
    world.sh("tgstate -q decrypt");
    world.write(&plain("a"), text);
    world.sh("tgstate -q encrypt --remove");
}

fn publish(world: &World, serial: u64, letters: &str) {
    write(world, &state("L", serial, letters));
    world.commit();
}

fn resources(world: &World) -> String {
    digest(&world.sops("a")).split(':').nth(1).unwrap().into()
}

const MERGE: &str = "git pull -q || { tgstate merge; git commit -q --no-edit; }";

#[test]
fn a_cherry_pick_and_a_later_merge_keep_everything() {
    let (ours, theirs) = clones();
    publish(&theirs, 11, "abx");
    publish(&theirs, 12, "abxy");
    publish(&ours, 11, "abo");
    ours.sh("git fetch -q; git cherry-pick origin/main || tgstate merge; git commit -q --no-edit");
    assert_eq!(resources(&ours), "aboxy");
    publish(&theirs, 13, "abxyz");
    ours.sh(MERGE);
    assert_eq!(resources(&ours), "aboxyz");
}

#[test]
fn the_base_of_a_deep_fork_is_found() {
    let (ours, theirs) = clones();
    (11..50).for_each(|serial| publish(&theirs, serial, "at"));
    publish(&ours, 11, "abo");
    let third = ours.clone_as("third");
    third.sh("tgstate decrypt");
    ours.sh(MERGE);
    assert_eq!(resources(&ours), "aot");
    third.sh("git pull -q; tgstate decrypt; tgstate verify");
}

#[test]
fn taking_the_side_that_stock_sops_wrote_drops_nothing() {
    for (remove, letters, merged) in [("tgstate decrypt", "aB", "abt"), ("true", "abo", "abot")] {
        let (ours, theirs) = clones();
        theirs.put_with_sops("a", &state("L", 12, "abt"));
        theirs.commit();
        publish(&ours, 11, letters);
        ours.sh(&format!(
            "{remove}; git pull -q || git checkout --theirs state; git add -A"
        ));
        ours.refuses(3, "tgstate verify", &["forked"]);
        ours.commit();
        for command in ["verify", "run -- true", "decrypt"] {
            ours.refuses(3, &format!("tgstate {command}"), &["forked"]);
        }
        ours.sh("tgstate merge; tgstate verify");
        assert_eq!(resources(&ours), merged);
        assert_eq!(ours.sops("a").contains("MARKER-B"), letters == "aB");
    }
}

#[test]
fn one_write_by_stock_sops_makes_no_later_merge_a_fork() {
    let (ours, theirs) = clones();
    publish(&theirs, 11, "abx");
    let third = theirs.clone_as("third");
    third.sh("tgstate run -- true");
    theirs.put_with_sops("a", &state("L", 12, "aby"));
    theirs.commit();
    publish(&theirs, 13, "abyz");
    publish(&ours, 11, "abo");
    ours.sh(MERGE);
    third.sh("git pull -q ../repo; tgstate verify; tgstate run -- true");
    assert_eq!(resources(&third), "aboyz");
}

#[test]
fn a_fresh_clone_notices_a_revert() {
    let (ours, _) = clones();
    publish(&ours, 11, "abc");
    ours.sh("git revert --no-edit HEAD");
    let fresh = ours.clone_as("fresh");
    let said = fresh.expect(3, "tgstate verify", &["serial 11"]);
    fresh.follow(&said, "restore");
    fresh.sh("tgstate verify");
    fresh.commit();
    fresh.sh("tgstate verify");
    assert_eq!(resources(&fresh), "abc");
}

#[test]
fn one_object_never_ends_up_at_two_addresses() {
    let (ours, theirs) = clones();
    for (world, name) in [(&ours, "o"), (&theirs, "t")] {
        write(
            world,
            &state("L", 11, "ab").replace("\"name\":\"b\"", &format!("\"name\":\"{name}\"")),
        );
        world.commit();
    }
    let said = ours.expect(
        3,
        "git pull -q || tgstate merge",
        &["terraform_data.o, terraform_data.t"],
    );
    let takes = "--take terraform_data.o=ours --take terraform_data.t=ours";
    ours.refuses(
        1,
        &format!("tgstate merge {takes} --take terraform_data.a=theirs"),
        &["terraform_data.a, which is no conflict"],
    );
    let hint = said
        .err
        .split('`')
        .find(|part| part.contains("--take"))
        .unwrap();
    ours.sh(hint);
    assert_eq!(resources(&ours), "ao");
}

#[test]
fn git_never_merges_a_state_by_lines_and_a_spliced_file_is_rebuilt() {
    for (set_up, pull) in [
        ("true", "-X theirs"),
        ("true", "--rebase -X theirs"),
        ("tgstate init", "-X theirs"),
        (
            "tgstate init; git config --remove-section merge.tgstate; rm .git/info/attributes",
            "",
        ),
        (
            "tgstate init; git config --remove-section merge.tgstate; rm .git/info/attributes",
            "-X theirs",
        ),
    ] {
        let (ours, theirs) = clones();
        publish(&theirs, 11, "tab");
        publish(&ours, 11, "abo");
        ours.sh(set_up);
        ours.commit();
        ours.sh(&format!("git pull -q {pull} || true"));
        assert_ne!(ours.run("tgstate run -- true").code, 0, "{set_up} {pull}");
        ours.sh("tgstate merge; tgstate verify");
        assert_eq!(resources(&ours), "abot", "{set_up} {pull}");
    }
}

#[test]
fn the_driver_lets_a_descendant_win_but_undoes_no_rekey() {
    for (rekeys, code) in [(false, 0), (true, 1)] {
        let (ours, theirs) = clones();
        ours.sh("tgstate init");
        publish(&ours, 11, "abo");
        ours.sh("tgstate verify --record");
        theirs.sh(&format!("cp ../repo/{0} {0}", enc("a")));
        publish(&theirs, 12, "abot");
        theirs.sh("tgstate verify --record --commit");
        if rekeys {
            ours.sh("sleep 1; tgstate rekey");
        }
        ours.commit();
        ours.expect(code, "git pull -q", &[]);
        ours.sh("tgstate merge; tgstate verify; grep -q 'serial: 12' .tgstate.ledger.yaml");
        assert_eq!(resources(&ours), "abot");
    }
}

#[test]
fn of_two_first_applies_one_command_keeps_a_side() {
    for (side, kept, lost) in [("ours", "ao", "t"), ("theirs", "at", "o")] {
        let ours = World::new(&["a"], &[]);
        let theirs = ours.clone_as("theirs");
        for (world, lineage, letters) in [(&ours, "O", "ao"), (&theirs, "T", "at")] {
            world.write(&plain("a"), state(lineage, 1, letters));
            world.sh("tgstate encrypt --commit");
        }
        ours.expect(
            3,
            "git pull -q ../theirs || tgstate merge",
            &["`tgstate merge stacks/a --keep ours`"],
        );
        ours.expect(
            0,
            &format!("tgstate merge stacks/a --keep {side}"),
            &[&format!("has: terraform_data.{lost};")],
        );
        ours.sh("git commit -q --no-edit; tgstate verify; tgstate run -- true");
        assert_eq!(resources(&ours), kept);
        assert_eq!(ours.history("a", "kept").len(), 2);
    }
}

#[test]
fn what_was_destroyed_after_a_squash_stays_destroyed() {
    let (ours, theirs) = clones();
    publish(&ours, 11, "abo");
    theirs.sh("git fetch -q ../repo; git merge -q --squash FETCH_HEAD; git commit -qm squash");
    publish(&theirs, 12, "ab");
    publish(&ours, 12, "abop");
    ours.sh(MERGE);
    assert_eq!(resources(&ours), "abp");
}

#[test]
fn with_no_common_ancestor_what_one_side_lacks_is_a_conflict() {
    let (ours, theirs) = clones();
    publish(&theirs, 11, "a");
    publish(&ours, 11, "abo");
    ours.sh("git clone -q --depth 1 file://$PWD ../shallow");
    let shallow = ours.at("../shallow");
    shallow.sh(&format!("tgstate decrypt; cp ../theirs/{0} {0}", enc("a")));
    shallow.refuses(
        3,
        "tgstate merge",
        &["no common ancestor", "terraform_data.b, terraform_data.o"],
    );
    shallow.sh("tgstate merge --take terraform_data.b=theirs --take terraform_data.o=ours");
    assert_eq!(resources(&shallow), "ao");
}

#[test]
fn an_apply_to_a_migrated_file_outlasts_git_rm() {
    for applies in [0, 2] {
        let (ours, theirs) = clones();
        let ours = ours.database();
        let theirs = ours.at(theirs.dir.to_str().unwrap());
        let idle = theirs.clone_as("idle");
        idle.sh("tgstate run -- true");
        (0..applies).for_each(|n| publish(&theirs, 11 + n, "ab"));
        theirs.tier0(&[]);
        theirs.sh("tgstate migrate");
        theirs.commit();
        idle.sh("git pull -q; tgstate verify; tgstate run -- true");
        publish(&ours, 11, "abo");
        ours.sh(&format!(
            "git pull -q || git rm -q {}; git commit -q --no-edit",
            enc("a")
        ));
        ours.refuses(3, "tgstate verify", &["terraform_data.o"]);
        let said = ours.expect(3, "tgstate run -- true", &[]);
        ours.follow(&said, "merge");
        ours.sh("tgstate verify");
        assert!(digest(&ours.row("a")).ends_with(":abo"));
    }
}

#[test]
fn the_only_copy_of_an_apply_is_never_evicted() {
    let (ours, theirs) = clones();
    ours.sh("tgstate decrypt");
    ours.put("a", 99, "abx");
    ours.sh("tgstate decrypt a --accept behind; tgstate encrypt --remove");
    for round in 0..11 {
        publish(
            &theirs,
            11 + 2 * round,
            if round % 2 == 0 { "abt" } else { "ab" },
        );
        publish(
            &ours,
            11 + 2 * round,
            if round % 2 == 0 { "Ab" } else { "abt" },
        );
        ours.sh(MERGE);
        theirs.sh("git pull -q");
    }
    assert!(ours.history("a", "kept").contains(&99));
}

#[test]
fn a_backup_gets_a_new_key_after_a_rekey_and_keeps_what_would_vanish_unproved() {
    let (ours, _) = clones();
    let key = || ours.sh("grep -A9 '\"recipient\"' ../backup/stacks/a/default.tfstate.enc");
    ours.sh("tgstate backup --to ../backup");
    let before = key();
    ours.sh("sleep 1; tgstate rekey");
    publish(&ours, 11, "abc");
    ours.sh("tgstate backup --to ../backup");
    assert_ne!(key(), before);

    (12..46).for_each(|serial| publish(&ours, serial, "ab"));
    ours.sh("git clone -q --depth 1 file://$PWD ../shallow");
    let shallow = ours.at("../shallow");
    shallow.expect(
        0,
        "tgstate backup --to ../backup",
        &["saved", "default.serial-11.tfstate.enc", "terraform_data.c"],
    );
    let kept = ours.sh(&format!(
        "{SOPS} -d ../backup/stacks/a/default.serial-11.tfstate.enc"
    ));
    assert_eq!(digest(&kept), "11:abc");
    shallow.sh("tgstate verify --against ../backup");
}

#[test]
fn merges_that_cross_bring_nothing_back() {
    let (ours, theirs) = clones();
    publish(&ours, 11, "abo");
    publish(&theirs, 11, "abt");
    ours.sh("git tag before");
    ours.sh(MERGE);
    theirs.sh("git pull -q ../repo before || tgstate merge; git commit -q --no-edit");
    publish(&ours, 13, "abo");
    publish(&theirs, 14, "abt");
    let said = ours.run("git pull -q || tgstate merge");
    assert!(said.code == 3 || resources(&ours) == "ab", "{}", said.err);
}

#[test]
fn a_fresh_clone_notices_a_side_that_git_took_whole_and_a_revert_of_a_merge() {
    for (lines, verb) in [
        ("git pull -q -X ours", "merge"),
        ("git pull -q --rebase -X theirs", "merge"),
        (
            &format!("{MERGE}; git revert --no-edit -m1 HEAD"),
            "restore",
        ),
    ] {
        let (ours, theirs) = clones();
        ours.write(".gitattributes", "*.enc -merge\n");
        publish(&theirs, 11, "abt");
        publish(&ours, 11, "abo");
        ours.sh(lines);
        let fresh = ours.clone_as("fresh");
        let said = fresh.expect(3, "tgstate verify", &["git has dropped work"]);
        fresh.follow(&said, verb);
        fresh.commit();
        fresh.sh("tgstate verify");
        assert_eq!(resources(&fresh), "abot", "{lines}");
    }
}

#[test]
fn an_object_that_one_side_moved_and_the_other_changed_ends_up_at_one_address() {
    let (ours, theirs) = clones();
    write(
        &theirs,
        &state("L", 11, "ab").replace("\"name\":\"b\"", "\"name\":\"x\""),
    );
    theirs.commit();
    publish(&ours, 11, "aB");
    ours.expect(
        3,
        "git pull -q || tgstate merge",
        &["terraform_data.b, terraform_data.x"],
    );
    let merge =
        |side| format!("tgstate merge --take terraform_data.b=ours --take terraform_data.x={side}");
    ours.refuses(3, &merge("theirs"), &["terraform_data.b, terraform_data.x"]);
    ours.sh(&merge("ours"));
    assert_eq!(resources(&ours), "ab");
}

#[test]
fn an_apply_to_a_migrated_file_in_a_modules_own_folder_outlasts_git_rm() {
    let theirs = World::gated(&[], &[]).database();
    theirs.module("m", "").sh("tofu apply -auto-approve");
    theirs.commit();
    let ours = theirs.clone_as("ours");
    theirs.module("m", "backend \"pg\" {}");
    theirs.sh("tgstate migrate");
    theirs.commit();
    ours.write("m/more.tf", "resource \"terraform_data\" \"o\" {}\n");
    ours.sh("tofu -chdir=m apply -auto-approve");
    ours.commit();
    ours.sh("git pull -q || git rm -q m/terraform.tfstate.enc; git commit -q --no-edit");
    let said = ours.expect(3, "tofu -chdir=m init", &["terraform_data.o"]);
    ours.follow(&said, "merge");
    ours.at("m").sh("tofu init; tofu plan -detailed-exitcode");
}

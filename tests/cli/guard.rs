//! The hook that stops a call outside the gate, where that call would do harm.

use crate::support::*;

#[test]
fn a_plain_apply_of_an_encrypted_stack_is_refused_until_the_gate_is_on() {
    let world = World::gated(&["a"], &[]).ungated();
    let unit = world.stack("a");
    unit.sh(APPLY);
    world.sh("tgstate encrypt --remove");
    let files = world.sh("find state -type f");
    let said = unit.expect(3, APPLY, &["outside the gate"]);
    assert_eq!(world.sh("find state -type f"), files);
    let hint = said
        .err
        .split('`')
        .find(|part| part.starts_with("eval"))
        .unwrap();
    unit.sh(&format!("{hint}; {APPLY}"));
    unit.sh("terragrunt init; terragrunt validate; terragrunt run -- workspace list");
    unit.expect(3, "tgstate guard", &["outside the gate"]);
    unit.with("TGSTATE_GUARD", "off").expect(2, PLAN, &[]);
    world.made_once("a.a");
}

#[test]
fn decrypt_apply_encrypt_passes_until_the_plaintext_falls_behind() {
    let world = World::gated(&["a"], &[]);
    world.stack("a").sh(APPLY);
    world.commit();
    let other = world.clone_as("other").ungated();
    other.logged("a", "ab");
    other.stack("a").sh(&format!(
        "tgstate decrypt; {APPLY}; {APPLY}; tgstate encrypt --remove"
    ));
    other.commit();
    world.sh("tgstate decrypt; git pull -q ../other");
    world.ungated().stack("a").expect(3, APPLY, &["behind"]);
    world
        .stack("a")
        .sh(&format!("{APPLY}; tgstate encrypt --remove"));
    world.made_once("a.a a.b");
}

#[test]
fn an_encrypted_dependency_or_a_lost_row_is_refused_and_a_sound_row_passes() {
    let world = World::gated(&["net"], &["app", "db"]);
    world.depend("app", "net");
    world.sh("terragrunt run --all -- apply -auto-approve");
    let plain = world.ungated();
    plain
        .stack("app")
        .expect(3, APPLY, &["stacks/net", "outside the gate"]);
    plain.stack("db").sh(PLAN);
    world.sql("DELETE FROM db.states");
    plain.stack("db").expect(3, APPLY, &["missing"]);
    world.made_once("app.a db.a net.a");
}

#[test]
fn init_adds_the_hook_once_and_leaves_the_rest_of_the_file() {
    let world = World::new(&["a"], &[]);
    let own = "terraform {\n  # ours\n  before_hook \"own\" {\n    commands = [\"plan\"]\n    execute  = [\"echo\", \"own hook\"]\n  }\n}\n";
    world.write("root.hcl", own.to_owned() + &world.read("root.hcl"));
    world.commit();
    world.sh("tgstate init --no-guard; tgstate init --dry-run; git diff --quiet root.hcl");
    world.expect(0, "tgstate init", &["before_hook \"tgstate_guard\""]);
    assert_eq!(
        world.sh("tgstate init >/dev/null; git diff --numstat root.hcl"),
        "9\t0\troot.hcl"
    );
    world.sh("terragrunt hcl fmt --check --file root.hcl");
    world.apply("a", "a");
    world
        .stack("a")
        .expect(3, PLAN, &["own hook", "outside the gate"]);
}

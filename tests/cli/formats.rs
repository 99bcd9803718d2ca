//! What users have stored must open in every later release. `testdata/formats` is only ever added to.

use crate::support::*;

#[test]
fn version_1_of_every_format_opens() {
    let world = World::new(&["zero"], &["one"]).database();
    world.sh("cd $PROJECT/testdata/formats/v1; cp key.txt ~/.config/sops/age/keys.txt; cp -R repository/. $OLDPWD; cp -R private $OLDPWD/.git/tgstate; cp -R backup expected $OLDPWD/..
        psql -q -v ON_ERROR_STOP=1 \"$PG_CONN_STR\" -f database.sql");
    world.rule(&format!("age: {}", world.recipient()));
    world.sh("tgstate verify; tgstate decrypt");
    assert_eq!(
        world.read(&plain("zero")),
        world.read("../expected/zero.json")
    );
    assert_eq!(
        [
            world.history("zero", "kept"),
            world.history("one", "postgres")
        ],
        [vec![1], vec![5, 4]]
    );

    // The record knows its ancestor, and the base knows its descendant, or either would be a fork.
    world.write(&plain("zero"), world.read("../expected/zero-ancestor.json"));
    world.sh("tgstate decrypt; cp -R $PROJECT/testdata/formats/v1/private/bases .git/tgstate");
    world.write(&plain("zero"), state("L", 9, ""));
    world.sh("tgstate encrypt");

    world.sql("DROP SCHEMA one CASCADE");
    world.expect(3, "tgstate verify one", &["serial 5"]);
    world.sh("tgstate restore one --from ../backup");
    assert_eq!(world.row("one"), world.read("../expected/one.json"));
}

#[test]
fn version_2_of_the_ledger_and_the_manifest_open_with_the_clones_last_writes() {
    let world = World::new(&["zero"], &["one"]).database();
    let conn_str = world.env["PG_CONN_STR"].clone();
    world.set_backend(
        "one",
        &format!("schema_name = \"one\", conn_str = \"{conn_str}\""),
    );
    let world = world.without("PG_CONN_STR").with("SERVER", conn_str);
    // The fixture's server gives way to the test's before tgstate sees it.
    world.sh("cd $PROJECT/testdata/formats; cp v1/key.txt ~/.config/sops/age/keys.txt; cp -R v2/repository/. $OLDPWD; cp -R v2/private $OLDPWD/.git/tgstate; cp -R v2/backup $OLDPWD/..; cd -
        sed -i \"s|postgres://[^\\\"]*|$SERVER|\" .tgstate.ledger.yaml ../backup/manifest.json .git/tgstate/written-*");
    world.rule(&format!("age: {}", world.recipient()));

    world.expect(3, "tgstate verify one", &["by the ledger", "serial 5"]);
    world.sh("mv .tgstate.ledger.yaml ../ledger");
    world.expect(3, "tgstate verify", &["wrote serial 5", "wrote serial 2"]);
    world.sh("mv ../ledger .tgstate.ledger.yaml; tgstate restore --from ../backup; tgstate verify");
    assert_eq!(world.row("one"), state("one", 5, "ab"));
    assert_eq!(digest(&world.sops("zero")), "2:a");
}

#[test]
fn version_2_of_the_ledger_and_the_manifest_open_with_variants() {
    let world = World::new(&[], &[]);
    world.module("app", "backend \"local\" {}");
    world.sh("cd $PROJECT/testdata/formats; cp v1/key.txt ~/.config/sops/age/keys.txt; cp -R v2-variants/repository/. $OLDPWD; cp -R v2-variants/backup $OLDPWD/..");
    world.rule(&format!("age: {}", world.recipient()));
    world.expect(
        3,
        "tgstate verify",
        &["app@path=env%2Fqa.tfstate", "serial 3"],
    );
    world.sh("tgstate restore --from ../backup; tgstate verify; tgstate decrypt");
    assert_eq!(digest(&world.read("app/env/qa.tfstate")), "3:");
}

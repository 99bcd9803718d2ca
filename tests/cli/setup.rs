//! `init`, the pre-commit check, `--commit`, the shims and the command line's manners.

use crate::support::*;

#[test]
fn init_sets_a_repository_up_and_overwrites_nothing() {
    let world = World::new(&["a"], &[]);
    world.sh("rm -r .sops.yaml ~/.config; printf 'own-rule' > .gitignore");
    world.refuses(
        0,
        "tgstate init --dry-run; test ! -e ~/.config",
        &["created"],
    );
    world.sh("tgstate init");
    assert_eq!(
        world.sh("stat -c %a ~/.config/sops/age/keys.txt; head -1 .gitignore"),
        "600\nown-rule"
    );
    world.refuses(0, "tgstate init", &["kept"]);
    for name in [
        "terraform.tfstate",
        "terraform.tfstate.backup",
        "terraform.tfstate.17.backup",
        "errored.tfstate",
        ".terraform.tfstate.lock.info",
    ] {
        world.sh(&format!("git check-ignore -q stacks/a/{name}"));
    }
    world.put("a", 1, "ab");
    world.sh("tgstate encrypt");
    world.commit();
    world.put("a", 2, "aBc");
    world.sh("tgstate encrypt");
    let changed = world.sh("git diff -U0 | grep -o '^[-+][st][a-z_.]*' | xargs");
    assert_eq!(
        changed,
        "-serial +serial -terraform_data.b +terraform_data.b +terraform_data.c"
    );
    assert!(!world.sh("git log -p").contains("MARKER"));
    world
        .keyless()
        .expect(0, "git log -p", &["unreadable state"]);
}

#[test]
fn the_staged_check_goes_by_content() {
    let world = World::new(&["a"], &[]).keyless();
    let text = world.put("a", 1, "a");
    world.write("package.json", r#"{"version": 4, "resources": []}"#);
    world.sh("tgstate encrypt; git add -A; tgstate verify --staged");
    for (name, content, word) in [
        ("notes.txt", text.as_str(), "plaintext state"),
        ("half.json", &text[..200], "plaintext state"),
        ("x.tfstate.enc", &text, "plaintext state"),
        ("x.tfstate.enc", "", "zero bytes"),
        ("x.tfstate.enc", "{\n<<<<<<< HEAD\n", "conflict"),
    ] {
        world.write(name, content);
        world.expect(
            3,
            &format!("git add {name}; rm {name}; tgstate verify --staged"),
            &[name, word],
        );
        world.sh("git reset -q");
    }
}

#[test]
fn l15_l20_only_changed_state_is_committed_and_status_follows_it() {
    let world = World::new(&["a"], &[]);
    world.sh("git init -q --bare ../origin; git remote add origin ../origin; git push -qu origin main; echo x >other; git add other");
    let outcome = || {
        world.json("status")["stacks"][0]["outcome"]
            .as_str()
            .unwrap()
            .to_owned()
    };
    world.put("a", 1, "a");
    assert_eq!(outcome(), "unencrypted");
    world.sh("tgstate encrypt");
    assert_eq!(outcome(), "uncommitted");
    world.sh("tgstate encrypt --commit --remove");
    assert_eq!(
        world.sh("git show --format=%s --name-only | xargs"),
        format!(
            "state(a): update encrypted state .tgstate.ledger.yaml {}",
            enc("a")
        )
    );
    assert_eq!(
        (
            outcome().as_str(),
            world.sh("git status --porcelain").as_str()
        ),
        ("unpushed", "A  other")
    );
    world.sh("git push -q");
    world.refuses(
        0,
        "tgstate run --commit -- true; tgstate encrypt --commit",
        &[],
    );
    assert_eq!(outcome(), "ok");
}

#[test]
fn the_shims_keep_pipelines_running() {
    let world = World::new(&["a"], &[]).without("TG_NON_INTERACTIVE");
    world.expect(
        2,
        "cd stacks/a; $PROJECT/scripts/tg plan -detailed-exitcode",
        &[],
    );
    world.sh("cd stacks/a; $PROJECT/scripts/tg apply --non-interactive; $PROJECT/scripts/tg plan -detailed-exitcode");
    assert_eq!(
        world.sh("git log -1 --format=%s"),
        "state(a): update encrypted state"
    );
    world.sh("$PROJECT/scripts/state-sync decrypt a; sed -i 's/\"serial\":[0-9]*/\"serial\":9/' state/stacks/a/*.tfstate; $PROJECT/scripts/state-sync commit a");
    assert_eq!(world.history("a", "git")[0], 9);
}

#[test]
fn the_command_line_has_manners() {
    let world = World::new(&["a"], &[]);
    world.expect(1, "tgstate encrypt --force", &["unexpected argument"]);
    world.expect(
        0,
        "tgstate --help",
        &["Daily use:", "Recovery:", "Examples:"],
    );
    world.expect(0, "tgstate man", &[".TH tgstate", "TGSTATE MIGRATE"]);
    world.sh("source <(tgstate completions bash); complete -p tgstate");
    world.put("a", 1, "a");
    let quiet = world.run("tgstate -q encrypt; (sleep 0.1; tgstate list) | true");
    assert_eq!((quiet.code, quiet.out + &quiet.err), (0, String::new()));
    world.expect(0, "tgstate -v encrypt", &["debug:"]);
    let coloured = |world: &World| {
        world
            .with("TERM", "xterm")
            .on_terminal("tgstate verify", "ok", "")
            .1
            .contains('\u{1b}')
    };
    assert!(coloured(&world) && !coloured(&world.with("NO_COLOR", "1")));
}

#[test]
fn work_trees_share_kept_copies_and_no_git_is_needed() {
    let world = World::new(&["a"], &[]);
    world.put("a", 1, "a");
    world.sh("tgstate encrypt --commit; git worktree add -q ../tree; cd ../tree; tgstate decrypt");
    world.write(
        "../tree/state/stacks/a/terraform.tfstate",
        state("L", 2, "ab"),
    );
    world.sh("tgstate -C ../tree decrypt a --accept behind; git worktree remove --force ../tree");
    assert_eq!(world.history("a", "kept"), [2]);

    world.sh("rm -rf .git; sed -i 's/get_repo_root/get_parent_terragrunt_dir/' root.hcl; cd stacks/a; tgstate decrypt");
    world.put("a", 3, "c");
    world.sh("cd stacks/a; tgstate encrypt; test -d ../../.tgstate");
    assert_eq!(world.history("a", "kept"), [1]);
}

//! What every backend must do. A new one is a line in `BACKENDS`.

use crate::support::*;

struct Backend {
    /// Writes the state in `../input` to the stack's address.
    write: &'static str,
    /// Prints what is there, with the stock tool.
    read: &'static str,
    /// Removes it, without the stack's folder.
    remove: &'static str,
    stack: &'static str,
}

const BACKENDS: [Backend; 3] = [
    Backend {
        stack: "encrypted",
        write: "tgstate restore encrypted --from ../input",
        read: "sops --input-type json --output-type json -d state/stacks/encrypted/terraform.tfstate.enc",
        remove: "tgstate retire stacks/encrypted",
    },
    Backend {
        stack: "plaintext",
        write: "mkdir -p state/stacks/plaintext; sops --input-type json --output-type json --filename-override terraform.tfstate \
            -e ../input >state/stacks/plaintext/terraform.tfstate.enc; tgstate decrypt plaintext",
        read: "cat state/stacks/plaintext/terraform.tfstate",
        remove: "tgstate retire stacks/plaintext",
    },
    Backend {
        stack: "row",
        write: "tgstate restore row --from ../input",
        read: "psql -qAt \"$PG_CONN_STR\" -c 'SELECT data FROM row.states' | grep .",
        remove: "tgstate retire stacks/row",
    },
];

/// Runs a test on each backend, with a function that writes a state there, and one that tells what it holds.
fn each(
    test: impl Fn(&World, &Backend, &dyn Fn(i32, String, &str) -> Output, &dyn Fn() -> String),
) {
    for backend in &BACKENDS {
        let world = World::new(&["encrypted", "plaintext"], &["row"]).database();
        let write = |code, state, flags: &str| {
            world.write("../input", state);
            world.expect(code, &format!("{} {flags}", backend.write), &[])
        };
        let held = || match world.run(backend.read) {
            read if read.code == 0 => digest(&read.out),
            _ => "nothing".into(),
        };
        test(&world, backend, &write, &held);
    }
}

#[test]
fn a_write_creates_advances_and_keeps_what_it_displaces() {
    each(|world, backend, write, held| {
        write(0, state("L", 2, "a"), "--dry-run");
        assert_eq!(held(), "nothing");
        write(0, state("L", 2, "a"), "");
        assert!(write(0, state("L", 2, "a"), "").out.contains("same"));
        write(0, state("L", 3, "ab"), "--dry-run");
        assert_eq!(held(), "2:a");
        write(0, state("L", 3, "ab"), "");
        assert_eq!(held(), "3:ab");
        assert_eq!(world.history(backend.stack, "kept"), [2]);
    });
}

#[test]
fn a_write_that_would_lose_something_needs_its_own_override() {
    each(|world, backend, write, held| {
        write(0, state("L", 3, "ab"), "");
        for flags in ["", "--dry-run"] {
            write(3, state("L", 2, "a"), flags);
            write(3, state("L", 3, "ac"), flags);
            write(3, state("other", 9, "ab"), flags);
        }
        write(3, state("other", 9, "z"), "--accept behind");
        assert_eq!(held(), "3:ab");
        write(0, state("other", 9, "z"), "--accept unrelated");
        assert_eq!(held(), "9:z");
        assert_eq!(world.history(backend.stack, "kept"), [3]);
    });
}

#[test]
fn a_removal_keeps_a_copy_first() {
    each(|world, backend, write, held| {
        write(0, state("L", 2, "a"), "");
        world.sh(&format!(
            "rm -r stacks/{}; {} --dry-run",
            backend.stack, backend.remove
        ));
        assert_eq!(held(), "2:a");
        world.expect(0, backend.remove, &["deleted"]);
        assert_eq!(held(), "nothing");
        let kept = world.history(&format!("stacks/{}", backend.stack), "kept");
        assert!(kept.contains(&2));
    });
}

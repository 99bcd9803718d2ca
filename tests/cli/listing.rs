//! `list` against the engines themselves: it names the backend that their `init` records, and starts none.

use crate::support::*;

fn pg(schema: &str) -> String {
    format!("terraform {{\n  backend \"pg\" {{\n    schema_name = \"{schema}\"\n  }}\n}}\n")
}

fn generated(if_exists: &str) -> String {
    format!(
        "remote_state {{\n  backend = \"pg\"\n  generate = {{ path = \"backend.tf\", if_exists = \"{if_exists}\" }}\n  config = {{ schema_name = \"generated\" }}\n}}\n"
    )
}

/// The report of `list`, with engines that only say that they were started.
fn list(world: &World) -> Vec<serde_json::Value> {
    world.sh("mkdir -p ~/stub; for name in tofu terraform; do printf '#!/bin/sh\\ntouch ~/engine\\n' >~/stub/$name; chmod +x ~/stub/$name; done");
    let path = format!("{}/stub:{}", world.home.display(), world.env["PATH"]);
    let report = world.with("PATH", path).json("list");
    assert!(!world.exists("../home/engine"), "an engine was started");
    report["stacks"].as_array().unwrap().clone()
}

#[test]
fn list_names_the_table_that_the_engine_makes() {
    for engine in ["tofu", "terraform"] {
        let world = World::new(&[], &[])
            .database()
            .with("TG_TF_PATH", engine)
            .with("PG_TABLE_NAME", "named");
        let mut files = vec![
            ("overridden/terragrunt.hcl", generated("overwrite")),
            ("overridden/x_override.tf", pg("overridden")),
            ("skipped/terragrunt.hcl", generated("skip")),
            ("skipped/backend.tf", pg("skipped")),
            ("both/backend.tf", pg("of_terraform")),
            ("both/backend.tofu", pg("of_tofu")),
            ("main.tf", pg("top")),
            (".hidden/unit/terragrunt.hcl", generated("overwrite")),
            (".hidden/unit/main.tf", String::new()),
            (
                "asked/terragrunt.hcl",
                generated("overwrite").replace(
                    "\"generated\"",
                    "run_cmd(\"--terragrunt-quiet\", \"echo\", \"asked\")",
                ) + "dependency \"d\" {\n  config_path = \"../skipped\"\n  mock_outputs = { o = 1 }\n}\n",
            ),
            ("asked/main.tf", String::new()),
        ];
        if engine == "tofu" {
            files.push((
                "early/main.tf",
                pg("${local.name}_${var.env}")
                    + "locals {\n  name = \"early\"\n}\nvariable \"env\" {}\n",
            ));
            files.push(("early/terraform.tfvars", "env = \"qa\"\n".into()));
        }
        files
            .iter()
            .for_each(|(path, text)| world.write(path, text));
        let stacks = list(&world);
        assert_eq!(
            stacks.len(),
            6 + usize::from(engine == "tofu"),
            "{stacks:?}"
        );
        let tables = "SELECT table_schema || '.' || table_name FROM information_schema.tables WHERE table_schema NOT IN ('pg_catalog', 'information_schema') ORDER BY table_schema COLLATE \"C\"";
        assert_eq!(world.sql(tables), "", "list makes no table");
        let mut listed = Vec::new();
        for stack in &stacks {
            let init = format!(
                "cd {}; if test -e terragrunt.hcl; then terragrunt init; else {engine} init; fi",
                stack["path"]
            );
            world.with("PG_SKIP_INDEX_CREATION", "true").sh(&init);
            listed.push(format!("{}.{}", stack["schema"], stack["table"]).replace('"', ""));
        }
        listed.sort();
        assert_eq!(listed.join("\n"), world.sql(tables), "{engine}");
    }
}

#[test]
fn a_cloud_block_in_json_is_another_backend() {
    let world = World::new(&[], &[]);
    world.write(
        "app/main.tf.json",
        r#"{"terraform": {"cloud": {"organization": "o"}}}"#,
    );
    let stack = &list(&world)[0];
    assert_eq!(
        (stack["backend"].as_str(), stack["tier"].as_u64()),
        (Some("cloud"), None)
    );
}

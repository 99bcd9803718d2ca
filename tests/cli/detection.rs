//! Finding stacks and their backends, held against `terragrunt render`.

use crate::support::*;

const INCLUDE: &str = "include \"root\" {\n  path = find_in_parent_folders(\"root.hcl\")\n}\n";

fn pg(schema: &str) -> String {
    format!("remote_state {{\n  backend = \"pg\"\n  config = {{ schema_name = {schema} }}\n}}\n")
}

/// With a `terragrunt` that always fails, so that every answer is tgstate's own.
fn native(world: &World) -> World {
    world.write("../stub/terragrunt", "#!/bin/sh\nexit 1\n");
    world.sh("chmod +x ../stub/terragrunt");
    world.with(
        "PATH",
        format!("{}/../stub:{}", world.dir.display(), world.env["PATH"]),
    )
}

#[test]
fn expressions_agree_with_terragrunt() {
    let expressions = [
        "path_relative_to_include()",
        "path_relative_from_include()",
        "get_terragrunt_dir()",
        "get_parent_terragrunt_dir()",
        "get_original_terragrunt_dir()",
        "get_repo_root()",
        "get_path_from_repo_root()",
        "get_path_to_repo_root()",
        "basename(dirname(get_terragrunt_dir()))",
        r#"replace(replace(path_relative_to_include(), "/", "_"), "/[aeiou](.)/", "<$1>")"#,
        r#"format("%s-%d-%v%%", lower("AB"), length(split("/", "a/b/c")), true)"#,
        r#"get_env("SET", "no")"#,
        r#"get_env("UNSET", "default")"#,
        "local.env.locals.region",
        "local.env.locals.here",
        "local.env.inputs.zone",
        r#"try(local.env.locals.absent, local.map["k"][1], "fallback")"#,
        r#"can(regex("^x", "y")) ? "yes" : regex("(a+)(b)", "caab")[0]"#,
        r#"regex("(?P<n>[0-9]+)", "v12").n"#,
        r#"merge({ a = 1 }, local.map, { a = 2 }).a"#,
        r#"yamldecode(file("data.yaml")).team.name"#,
        r#"jsondecode(file("${get_parent_terragrunt_dir()}/data.json"))[1]"#,
        r#"trimspace(templatefile("name.tpl", { items = ["x", "y"] }))"#,
        r#"join("", [for k, v in { b = 2, a = 1 } : "${k}${v}" if v > 0])"#,
        r#"contains(["a"], "a") && !startswith("ab", "b") ? 7 % 4 + 2 * 3 : 0"#,
        r#"lookup({ for n in ["p", "q"] : n => upper(n) }, "q", "none")"#,
        r#"element(concat(compact(["", "a"]), reverse(slice(["b", "c", "d"], 1, 3))), 4)"#,
        r#"coalesce("", trimsuffix(trimprefix("x-name.hcl", "x-"), ".hcl"))"#,
        r#""%{if local.map.k[0] == "u"} a %{~else~} b %{endif~} c""#,
        r#"find_in_parent_folders("absent.hcl", "none")"#,
    ];
    let world = World::bare().with("SET", "value");
    let schema = format!(
        "\"{}\"",
        expressions
            .map(|expression| format!("${{{expression}}}"))
            .join(" | ")
    );
    let locals = "locals {\n  env = read_terragrunt_config(find_in_parent_folders(\"env.hcl\"))\n  map = { k = [\"u\", \"v\"] }\n}\n";
    world.write("root.hcl", locals.to_owned() + &pg(&schema));
    world.write("prod/env.hcl", "locals {\n  region = \"eu-${local.n}\"\n  n = 1\n  here = get_terragrunt_dir()\n}\ninputs = { zone = \"z\" }\n");
    world.write("data.yaml", "team:\n  name: core\n");
    world.write("data.json", "[1, \"two\"]");
    world.write(
        "name.tpl",
        "%{ for item in items ~}\n  ${item}\n%{ endfor ~}\n",
    );
    world.write("prod/app/terragrunt.hcl", INCLUDE);
    let theirs =
        parse(&world.sh("cd prod/app; terragrunt render --json"))["remote_state"]["config"]["schema_name"].clone();
    let ours = native(&world).json("list")["stacks"][0].clone();
    let parts = |value: &serde_json::Value| {
        value
            .as_str()
            .unwrap_or_else(|| panic!("{ours}"))
            .split(" | ")
            .map(String::from)
            .collect::<Vec<_>>()
    };
    for (expression, (ours, theirs)) in expressions
        .iter()
        .zip(parts(&ours["schema"]).into_iter().zip(parts(&theirs)))
    {
        assert_eq!(ours, theirs, "{expression}");
    }
}

#[test]
fn includes_agree_with_terragrunt() {
    let world = World::bare();
    world.write(
        "terragrunt.hcl",
        "locals {\n  prefix = \"p\"\n}\n".to_owned()
            + &pg("\"bare-${path_relative_to_include()}\""),
    );
    world.write(
        "root.hcl",
        "locals {\n  prefix = \"r\"\n}\n".to_owned()
            + &pg("\"root-${path_relative_to_include()}\""),
    );
    world.write(
        "common/other.hcl",
        pg("\"other-${path_relative_to_include()}\""),
    );
    let other = |settings: &str| {
        format!("include \"other\" {{\n  path = \"../../common/other.hcl\"\n  {settings}\n}}\n")
    };
    let exposed = INCLUDE.replace("\n}", "\n  expose = true\n}");
    let configs = [
        "include {\n  path = find_in_parent_folders()\n}\n".to_owned(),
        "include {\n  path = find_in_parent_folders()\n  expose = true\n}\n".to_owned()
            + &pg("include.locals.prefix"),
        INCLUDE.into(),
        INCLUDE.to_owned() + &other(""),
        INCLUDE.to_owned() + &other("merge_strategy = \"no_merge\""),
        other("merge_strategy = \"deep\"") + &pg("\"own\""),
        exposed
            + &other("")
            + &pg("\"${include.root.locals.prefix}-${path_relative_to_include(\"other\")}\""),
        pg("\"alone-${path_relative_to_include()}\""),
        "remote_state = { backend = \"pg\", config = { schema_name = \"attribute\" } }\n".into(),
        "locals {\n  a = <<EOF\nEOF\n  b = \"kept\"\n  c = <<EOF\nx\nEOF\n}\n".to_owned()
            + &pg("\"${local.a}${local.b}\""),
    ];
    for (index, config) in configs.iter().enumerate() {
        world.write(&format!("s/{index}/terragrunt.hcl"), config);
    }
    let report = native(&world).json("list");
    assert_eq!(report["stacks"].as_array().unwrap().len(), configs.len());
    for stack in report["stacks"].as_array().unwrap() {
        let theirs = parse(&world.sh(&format!("cd {}; terragrunt render --json", stack["path"])));
        assert_eq!(
            stack["schema"], theirs["remote_state"]["config"]["schema_name"],
            "{stack}"
        );
    }
}

#[test]
fn generated_and_plain_backends() {
    let world = World::new(&[], &[]);
    let generated = |local: bool| {
        format!(
            "locals {{\n  token = get_env(\"SECRET_THAT_IS_NOT_SET\")\n}}\ngenerate \"provider\" {{\n  path = \"p.tf\"\n  contents = \"provider x {{ t = ${{local.token}} }}\"\n}}\n\
             generate \"backend\" {{\n  path = \"backend.tf\"\n  contents = <<-EOF\n    terraform {{\n    %{{ if {local} ~}}\n      backend \"local\" {{ path = \"${{get_repo_root()}}/x/tofu.tfstate\" }}\n    %{{ else ~}}\n      backend \"pg\" {{ table_name = \"t\" }}\n    %{{ endif ~}}\n    }}\n  EOF\n}}\n"
        )
    };
    world.write("gen0/terragrunt.hcl", generated(true));
    world.write("gen1/terragrunt.hcl", generated(false));
    world.write("plain/main.tf", "terraform {\n  backend \"pg\" {\n    schema_name = \"a/b\"\n  }\n}\nmodule \"m\" {\n  source = \"../modules/child\"\n}\n");
    world.write("implicit/main.tf", "");
    world.write("implicit/terraform.tfstate", state("L", 1, "a"));
    world.write(
        "s3/main.tf.json",
        r#"{"terraform": {"backend": {"s3": {}}}}"#,
    );
    world.write(
        "sourced/terragrunt.hcl",
        "terraform {\n  source = \"../modules//shared\"\n}\n",
    );
    for skipped in [
        "modules/child",
        "modules/shared",
        ".hidden",
        "ignored",
        "nested",
        "stacks/_template",
    ] {
        world.write(
            &format!("{skipped}/main.tf"),
            "terraform {\n  backend \"pg\" {}\n}\n",
        );
    }
    world.write(".tgstate.yaml", "exclude: [\"stacks/_*\"]\n");
    world.sh("echo /ignored >> .gitignore; git init -q nested");
    let lines = native(&world).sh("tgstate list | tr -s ' '");
    let expected = "STACK TIER BACKEND LOCATION\ngen0 0 local x/tofu.tfstate\ngen1 1 pg terraform_remote_state.t\nimplicit 0 local implicit/terraform.tfstate\n\
        plain 1 pg a/b.states\ns3 - s3 -\nsourced 1 pg terraform_remote_state.states";
    assert_eq!(lines, expected);
    assert_eq!(
        world.with("PG_SCHEMA_NAME", "env").json("list gen1")["stacks"][0]["schema"],
        "env"
    );
    world.expect(1, "tgstate list _template", &["exclude"]);
}

#[test]
fn terragrunt_is_asked_for_the_rest_and_nothing_is_guessed() {
    let world = World::new(&["good"], &[]);
    world.write(
        "asked/terragrunt.hcl",
        pg("try(run_cmd(\"--terragrunt-quiet\", \"echo\", \"ran\"), \"guess\")"),
    );
    world.write(
        "broken/terragrunt.hcl",
        "\n".to_owned() + &pg("get_env(\"NOT_SET\")"),
    );
    assert_eq!(world.json("list asked")["stacks"][0]["schema"], "ran");
    native(&world).expect(
        1,
        "tgstate list asked",
        &["asked/terragrunt.hcl:3", "run_cmd"],
    );
    world.expect(
        1,
        "tgstate list",
        &["broken/terragrunt.hcl:4", "NOT_SET", "state/stacks/good"],
    );
    native(&world).sh("tgstate list good");
}

#[test]
fn stacks_are_chosen_by_path_name_glob_or_working_directory() {
    let world = World::new(&[], &["eu/vpc", "us/vpc", "redis"]);
    world.sh("mv stacks/redis/terragrunt.hcl shared.hcl; ln -s ../../shared.hcl stacks/redis/terragrunt.hcl; ln -s repo/stacks/redis ../link; mkdir stacks/redis/sub");
    for (line, expected) in [
        ("tgstate list redis", "stacks/redis"),
        (
            "tgstate list eu/vpc stacks/redis/",
            "stacks/eu/vpc stacks/redis",
        ),
        ("tgstate list 'stacks/*/vpc'", "stacks/eu/vpc stacks/us/vpc"),
        ("tgstate -C stacks/us list", "stacks/us/vpc"),
        ("cd ../link/sub; tgstate list", "stacks/redis"),
        (
            "cd stacks/eu; tgstate list ../redis stacks/us/vpc",
            "stacks/redis stacks/us/vpc",
        ),
    ] {
        assert_eq!(
            world.sh(&format!("{line} | tail -n +2 | cut -d' ' -f1 | xargs")),
            expected,
            "{line}"
        );
    }
    world.expect(1, "tgstate list vpc", &["ambiguous", "stacks/eu/vpc"]);
    world.expect(1, "tgstate list rediss", &["nearest are stacks/redis"]);
    world.write(".tgstate.yaml", "postgress: {}\n");
    world.expect(1, "tgstate list", &[".tgstate.yaml", "postgress"]);
}

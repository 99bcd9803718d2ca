//! A shell with the gate on, and resources that log their creation.

use super::World;

pub const APPLY: &str = "terragrunt apply -auto-approve";
pub const PLAN: &str = "terragrunt plan -detailed-exitcode";

/// A resource for each letter, which logs its creation under a label. The label may hold HCL's `${…}`.
pub fn logging(label: &str, letters: &str) -> String {
    let resource = |name| {
        format!(
            "resource \"terraform_data\" \"{name}\" {{\n  input = \"MARKER\"\n  provisioner \"local-exec\" {{\n    command = \"echo {label}.{name} >>~/created\"\n  }}\n}}\n"
        )
    };
    letters.chars().map(resource).collect::<String>() + "output \"o\" {\n  value = \"real\"\n}\n"
}

impl World {
    /// A repository after `tgstate init`, whose stacks each log one resource, with the gate on.
    pub fn gated(tier0: &[&str], tier1: &[&str]) -> Self {
        let mut world = Self::new(tier0, tier1);
        if !tier1.is_empty() {
            world = world.database();
        }
        for stack in tier0.iter().chain(tier1) {
            world.logged(stack, "a");
        }
        world.sh("tgstate init");
        world.commit();
        world.with("UNGATED", &world.env["PATH"]).activated()
    }

    pub fn activated(&self) -> Self {
        self.with(
            "PATH",
            self.sh("eval \"$(tgstate activate)\"; echo \"$PATH\""),
        )
    }

    pub fn ungated(&self) -> Self {
        self.with("PATH", &self.env["UNGATED"])
    }

    pub fn stack(&self, name: &str) -> Self {
        self.at(&format!("stacks/{name}"))
    }

    pub fn logged(&self, stack: &str, letters: &str) {
        self.write(&format!("stacks/{stack}/main.tf"), logging(stack, letters));
    }

    /// A plain root module, with a label that `-var env=…` sets.
    pub fn module(&self, dir: &str, backend: &str) -> Self {
        let head = format!(
            "terraform {{\n  {backend}\n}}\nvariable \"env\" {{\n  default = \"{dir}\"\n}}\n"
        );
        self.write(
            &format!("{dir}/main.tf"),
            head + &logging("${var.env}", "a"),
        );
        self.at(dir)
    }

    /// Has a stack pass on an output of another, which has a mock.
    pub fn depend(&self, stack: &str, on: &str) {
        self.write(
            &format!("stacks/{stack}/seen.tf"),
            "variable \"v\" {}\noutput \"seen\" {\n  value = var.v\n}\n",
        );
        let block = format!(
            "dependency \"d\" {{\n  config_path = \"../{on}\"\n  mock_outputs = {{ o = \"mock\" }}\n}}\ninputs = {{ v = dependency.d.outputs.o }}\n"
        );
        let file = format!("stacks/{stack}/terragrunt.hcl");
        self.write(&file, self.read(&file) + &block);
    }

    /// Exactly these resources were made, each once, and no state lies in clear in the test's folders.
    #[track_caller]
    pub fn made_once(&self, expected: &str) {
        assert_eq!(
            self.sh("touch ~/created; LC_ALL=C sort ~/created | xargs"),
            expected
        );
        let in_clear = "cd ~/..; grep -rls --exclude='*.enc' '\"value\": *\"MARKER' . || true";
        assert_eq!(self.sh(in_clear), "", "a plaintext is left");
    }
}

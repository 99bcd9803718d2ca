//! Which stacks a command will touch, and where it starts.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use crate::error::Result;
use crate::stack::Stack;
use crate::store::Repo;
use crate::{env, fs};

const DIR_FLAGS: [&str; 3] = ["working-dir", "terragrunt-working-dir", "chdir"];

pub(super) struct Scope {
    /// Sorted, so that all runs take locks in one order. The dependencies are among them.
    pub stacks: Vec<Stack>,
    /// The paths of the stacks that are only read.
    pub dependencies: Vec<String>,
    pub dir: PathBuf,
}

pub(super) fn find(repo: &Repo, patterns: &[String], command: &[OsString]) -> Result<Scope> {
    let words: Vec<&str> = command
        .iter()
        .map(|word| word.to_str().unwrap_or_default())
        .collect();
    let program = fs::name(Path::new(words.first().unwrap_or(&"")));
    let is_engine = ["terragrunt", "tofu", "terraform"].contains(&program);
    let variable = |names: [&str; 2]| {
        names
            .into_iter()
            .find_map(env::var)
            .filter(|_| program == "terragrunt")
    };
    let flagged = flagged_dir(&words).or(variable(["TG_WORKING_DIR", "TERRAGRUNT_WORKING_DIR"]));
    let all = words.iter().any(|word| {
        matches!(*word, "--all" | "-all" | "--all=true" | "run-all") || is_engine && *word == "-a"
    }) || variable(["TG_ALL", "TG_ALL"]).is_some_and(env::is_true);
    let target = flagged.map_or_else(|| repo.cwd.clone(), |dir| fs::resolve(&repo.cwd.join(dir)));

    let mut stacks = if patterns.is_empty() {
        Vec::new()
    } else {
        repo.finder.select(&repo.cwd, patterns)?
    };
    let mut dir = repo.cwd.clone();
    match (&stacks[..], is_engine) {
        // An engine would find nothing to run outside a stack, so it starts in the one that was named.
        ([only], true) if flagged.is_none() && !all => dir.clone_from(&only.dir),
        // The engine goes where its own arguments say, whatever was named.
        (_, true) | ([], _) if all => stacks.extend(repo.finder.below(&target, true)?),
        ([], _) => stacks = repo.finder.select(&target, &[])?,
        (_, true) => stacks.extend(repo.finder.holding(&target)?),
        _ => {}
    }
    // These reach stacks that no folder or dependency leads to.
    if words.contains(&"--graph")
        || words
            .iter()
            .any(|word| word.starts_with("--filter") && program == "terragrunt")
    {
        stacks.extend(repo.finder.below(&repo.root, true)?);
    }
    stacks.sort_by(|a, b| a.path.cmp(&b.path));
    stacks.dedup_by(|a, b| a.path == b.path);

    // Terragrunt applies external dependencies too when it is told to.
    let applies_them = words.iter().any(|word| word.contains("include-external"))
        || variable([
            "TG_QUEUE_INCLUDE_EXTERNAL",
            "TERRAGRUNT_INCLUDE_EXTERNAL_DEPENDENCIES",
        ])
        .is_some_and(env::is_true);
    let (mut dependencies, mut next) = (Vec::new(), 0);
    while let Some(stack) = stacks.get(next) {
        let read =
            if stack.tier().is_some() || matches!(stack.backend, crate::stack::Backend::Other(_)) {
                repo.finder.dependencies(stack, applies_them)
            } else {
                Ok(Vec::new())
            };
        for dependency in read.map_err(|error| error.within(&stack.path))? {
            if !stacks.iter().any(|known| known.path == dependency.path) {
                dependencies.extend((!applies_them).then(|| dependency.path.clone()));
                stacks.push(dependency);
            }
        }
        next += 1;
    }
    stacks.sort_by(|a, b| a.path.cmp(&b.path));
    Ok(Scope {
        stacks,
        dependencies,
        dir,
    })
}

fn flagged_dir<'a>(words: &[&'a str]) -> Option<&'a str> {
    words.iter().enumerate().rev().find_map(|(index, word)| {
        let flag = word.strip_prefix('-')?.trim_start_matches('-');
        match flag.split_once('=') {
            Some((name, value)) => DIR_FLAGS.contains(&name).then_some(value),
            None => words
                .get(index + 1)
                .copied()
                .filter(|_| DIR_FLAGS.contains(&flag)),
        }
    })
}

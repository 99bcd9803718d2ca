//! Where copies of a state may lie besides its home, and which workspaces a stack has.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::{Location, Place, Repo, Slot, table_of};
use crate::error::{Result, error};
use crate::fs;
use crate::pg::Table;
use crate::stack::{Backend, DEFAULT_WORKSPACE, Files, STATE_FILE, Stack};

const BACKEND_RECORD: &str = ".terraform/terraform.tfstate";

/// A former home, as the user names it.
pub enum Origin {
    /// The path that a stack had.
    Stack(String),
    /// A plaintext's path.
    File(PathBuf),
    Table(Table),
}

impl Origin {
    /// Reads `pg:SCHEMA`, `pg:SCHEMA:TABLE`, or the path of a file or of a former stack.
    pub fn parse(repo: &Repo, text: &str) -> Result<Self> {
        if let Some(names) = text.strip_prefix("pg:") {
            let (schema, name) = names.rsplit_once(':').unwrap_or((names, "states"));
            return Ok(Self::Table(Table {
                schema: schema.into(),
                name: name.into(),
            }));
        }
        let paths = [&repo.root, &repo.cwd].map(|base| fs::resolve(&base.join(text)));
        if let Some(file) = paths.iter().find(|path| path.is_file()) {
            return Ok(Self::File(if fs::name(file).ends_with(".enc") {
                file.with_extension("")
            } else {
                file.clone()
            }));
        }
        let ledger = repo.ledger.saved()?;
        let known = paths
            .iter()
            .map(|path| fs::relative(&repo.root, path))
            .find(|path| ledger.contains_key(path));
        let mut named = ledger.keys().filter(|path| Path::new(path).ends_with(text));
        let by_name = named.next().filter(|_| named.next().is_none()).cloned();
        Ok(Self::Stack(
            known
                .or(by_name)
                .unwrap_or_else(|| fs::relative(&repo.root, &paths[0])),
        ))
    }

    pub fn name_of(table: &Table) -> String {
        if table.name == "states" && !table.schema.contains(':') {
            format!("pg:{}", table.schema)
        } else {
            format!("pg:{}:{}", table.schema, table.name)
        }
    }
}

fn backend_record(dir: &Path) -> Option<Value> {
    let text = fs::read_text(&dir.join(BACKEND_RECORD), fs::CONFIG_LIMIT).ok()??;
    Some(serde_json::from_str::<Value>(&text).ok()?["backend"].take())
}

/// The folders in which an engine has run for a stack.
fn working_dirs(stack: &Stack) -> Result<Vec<PathBuf>> {
    Ok([vec![stack.dir.clone()], stack.cache_dirs()?].concat())
}

impl Repo {
    /// Every arrangement of files that the stack may have had.
    pub fn layouts(&self, stack: &Stack) -> Result<Vec<Files>> {
        let mut layouts = vec![self.former_files(&stack.path)];
        // Terragrunt copies the stack's folder into its cache, so a state that lives there is found there too.
        let copied = stack.tier() == Some(0) && self.files(stack).path.starts_with(&stack.dir);
        for dir in working_dirs(stack)?
            .into_iter()
            .filter(|dir| !copied || *dir == stack.dir)
        {
            layouts.push(Files::beside(dir.join(STATE_FILE)));
            // A copied stack's record can name another stack's state, so only its own folder is believed.
            let recorded = backend_record(&dir)
                .and_then(|record| Some(fs::clean(&dir.join(record["config"]["path"].as_str()?))));
            layouts.extend(
                recorded
                    .filter(|path| path.starts_with(&stack.dir))
                    .map(Files::beside),
            );
        }
        Ok(layouts)
    }

    fn all_layouts(&self, stack: &Stack, origin: Option<&Origin>) -> Result<Vec<Files>> {
        let mut layouts = self.layouts(stack)?;
        match origin {
            Some(Origin::Stack(path)) => {
                layouts.extend(self.layouts(&Stack::gone(&self.root, path))?)
            }
            Some(Origin::File(path)) => layouts.push(Files::beside(path.clone())),
            _ => {}
        }
        Ok(layouts)
    }

    /// The workspaces that the ledger or any file knows of, and with `rows` the database too.
    pub fn workspaces(
        &self,
        stack: &Stack,
        origin: Option<&Origin>,
        rows: bool,
    ) -> Result<Vec<String>> {
        let (ledger, mut names, mut tables) =
            (self.ledger.saved()?, BTreeSet::new(), BTreeSet::new());
        let renamed = if let Some(Origin::Stack(path)) = origin {
            Some(path)
        } else {
            None
        };
        for (name, entry) in [&stack.path]
            .into_iter()
            .chain(renamed)
            .filter_map(|path| ledger.get(path))
            .flatten()
        {
            names.insert(name.clone());
            // The old table may have workspaces that never entered the ledger.
            if let [Place::Row(table)] = &self.places(&entry.location)[..] {
                tables.insert(table.clone());
            }
        }
        for files in self
            .all_layouts(stack, origin)?
            .into_iter()
            .chain([self.files(stack)])
        {
            names.extend(files.workspaces()?);
        }
        if let Backend::Pg(pg) = &stack.backend {
            tables.insert(table_of(pg));
        }
        if let Some(Origin::Table(table)) = origin {
            tables.insert(table.clone());
        }
        for table in tables.iter().filter(|_| rows) {
            names.extend(self.patience.wait(|| self.server(stack)?.names(table))?);
        }
        let mut names = Vec::from_iter(names);
        names.sort_by_key(|name| name != DEFAULT_WORKSPACE);
        Ok(names)
    }

    /// The states that engines wrote beside themselves when they could not store them.
    pub fn errored(&self, stack: &Stack) -> Result<Vec<PathBuf>> {
        Ok(working_dirs(stack)?
            .into_iter()
            .map(|dir| dir.join("errored.tfstate"))
            .filter(|file| fs::present(file))
            .collect())
    }

    /// Removes the engines' records of another backend, which would make the next `init` stop and ask. The caller has
    /// found the state where the HCL has it.
    pub fn forget_old_backend(&self, stack: &Stack) -> Result<()> {
        self.forget_records(stack, working_dirs(stack)?, None)
    }

    /// The same for Terragrunt's cache alone, which initialises itself again, and for another connection string too.
    pub fn refresh_cache(&self, stack: &Stack, conn_str: Option<&str>) -> Result<()> {
        self.forget_records(stack, stack.cache_dirs()?, conn_str)
    }

    fn forget_records(
        &self,
        stack: &Stack,
        dirs: Vec<PathBuf>,
        conn_str: Option<&str>,
    ) -> Result<()> {
        for dir in dirs.into_iter().filter(|_| !self.options.dry_run) {
            let record = backend_record(&dir).unwrap_or_default();
            let (kind, config) = (
                record["type"].as_str().unwrap_or("local"),
                &record["config"],
            );
            let is = |key: &str, value: &str| {
                config[key]
                    .as_str()
                    .is_none_or(|recorded| recorded == value)
            };
            let current = match &stack.backend {
                Backend::Pg(pg) => {
                    kind == "pg"
                        && is("schema_name", &pg.schema)
                        && is("table_name", &pg.table)
                        && conn_str.is_none_or(|text| is("conn_str", text))
                }
                Backend::Local(files) => {
                    kind == "local"
                        && fs::clean(&dir.join(config["path"].as_str().unwrap_or(STATE_FILE)))
                            == files.path
                }
                _ => true,
            };
            if !current && !record.is_null() {
                if dir != stack.dir {
                    fs::append(&dir.join(".terragrunt-init-required"), "")?;
                }
                fs::remove(&dir.join(BACKEND_RECORD))?;
            }
        }
        Ok(())
    }
}

impl Slot<'_> {
    /// Where the HCL has the state now.
    fn own_places(&self) -> Vec<Place> {
        match self.stack.tier() {
            Some(0) => vec![self.sealed(), self.plain()],
            Some(_) => vec![self.home()],
            None => Vec::new(),
        }
    }

    /// Every place but its home in which the state may have been, whether or not anything is there now.
    pub fn former_places(&self, retired_too: bool) -> Result<Vec<Place>> {
        let repo = self.repo;
        let mut layouts = repo.all_layouts(self.stack, self.origin)?;
        let mut places = Vec::new();
        if let Some(entry) = self.entry()? {
            places.extend(repo.places(&entry.location));
            for former in entry
                .formerly
                .iter()
                .filter(|former| retired_too || !former.retired)
            {
                places.extend(repo.places(&former.location));
                layouts.extend(
                    Some(repo.former_files(&former.stack))
                        .filter(|_| !repo.root.join(&former.stack).exists()),
                );
            }
        }
        places.extend(
            layouts
                .iter()
                .flat_map(|files| Place::pair(&files.of(&self.workspace))),
        );
        if let Some(Origin::Table(table)) = self.origin {
            places.push(Place::Row(table.clone()));
        }
        let own = self.own_places();
        places.sort();
        places.dedup();
        places.retain(|place| !own.contains(place));
        Ok(places)
    }

    /// The former places that hold something, or in the database may. One that is now another stack's home is not ours.
    pub fn strays(&self) -> Result<Vec<Place>> {
        let mut places = self.former_places(false)?;
        places.retain(|place| place.file().is_none_or(fs::present));
        if !places.is_empty() {
            // Through a symbolic link, two paths are one file.
            let mut seen: BTreeSet<_> = self
                .own_places()
                .iter()
                .filter_map(Place::file)
                .map(fs::resolve)
                .collect();
            places.retain(|place| {
                place
                    .file()
                    .is_none_or(|file| seen.insert(fs::resolve(file)))
            });
            let ledger = self.repo.ledger.saved()?;
            let ours = |path: &String| {
                *path == self.stack.path
                    || matches!(self.origin, Some(Origin::Stack(old)) if old == path)
            };
            let others = ledger
                .iter()
                .filter(|(path, _)| !ours(path))
                .filter_map(|(path, all)| Some((path, all.get(&self.workspace)?)));
            let locations: Vec<Location> = places
                .iter()
                .map(|place| self.repo.location(place))
                .collect();
            let taken = others.filter(|(path, entry)| {
                locations.contains(&entry.location) && self.repo.root.join(path).exists()
            });
            let taken: Vec<_> = taken
                .flat_map(|(_, entry)| self.repo.places(&entry.location))
                .collect();
            places.retain(|place| !taken.contains(place));
        }
        Ok(places)
    }

    /// Refuses a name that would lead out of the workspace folder.
    pub fn check_name(&self) -> Result<()> {
        let name = &self.workspace;
        if matches!(name.as_str(), "" | "." | "..") || name.contains(['/', '\0']) {
            Err(error!("`{name}` is not a workspace name"))
        } else {
            Ok(())
        }
    }
}

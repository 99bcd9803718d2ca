//! Every version of one state that git, the database or this clone still has. Listing them decrypts nothing.

use std::path::PathBuf;

use super::{Found, Place, Slot, Version};
use crate::error::{Error, Result, error};
use crate::pg::Table;
use crate::stack::STATE_FILE;

pub struct Moment {
    /// What `--from` takes.
    pub id: String,
    pub source: &'static str,
    /// When the source took the version, in Unix seconds.
    pub time: i64,
    pub author: Option<String>,
    content: Content,
}

enum Content {
    Blob(String),
    Kept(PathBuf),
    Displaced(Table, i64),
    Row(Table),
}

impl Slot<'_> {
    /// The versions, and why any source could not be listed.
    pub fn timeline(&self, with_database: bool) -> Result<(Vec<Moment>, Vec<Error>)> {
        let (mut moments, mut failures) = (Vec::new(), Vec::new());
        let mut places = [vec![self.home()], self.former_places(true)?].concat();
        places.retain(|place| {
            place.file().is_none_or(|file| {
                !file
                    .components()
                    .any(|part| part.as_os_str() == crate::stack::CACHE)
            })
        });
        for (index, place) in places.iter().enumerate() {
            let listed = match place {
                Place::Row(table) if with_database => self.rows(table, index == 0),
                // A committed plaintext is a version too, where engines put one.
                Place::Plain(file) if *file != self.stack.dir.join(STATE_FILE) => continue,
                Place::Sealed(file) | Place::Plain(file) => self.commits(file),
                Place::Row(_) => continue,
            };
            listed.map_or_else(
                |error| failures.push(error),
                |listed| moments.extend(listed),
            );
        }
        let former = self
            .entry()?
            .into_iter()
            .flat_map(|entry| entry.formerly)
            .map(|former| former.stack);
        for path in [self.stack.path.clone()].into_iter().chain(former) {
            moments.extend(self.kept(&path)?.into_iter().map(|kept| Moment {
                id: format!("kept-{}", kept.id),
                source: "kept",
                time: kept.milliseconds / 1000,
                author: None,
                content: Content::Kept(kept.path),
            }));
        }
        let mut seen = std::collections::HashSet::new();
        moments.retain(|moment| seen.insert(moment.id.clone()));
        Ok((moments, failures))
    }

    fn commits(&self, file: &std::path::Path) -> Result<Vec<Moment>> {
        let Some(git) = self
            .repo
            .git_of(file)
            .filter(|git| git.resolve("HEAD").is_some())
        else {
            return Ok(Vec::new());
        };
        let mut log = git.log("HEAD", file, true)?;
        // A rename or a merge shows a version again; it dates from its first commit.
        let mut seen = std::collections::HashSet::new();
        log.reverse();
        log.retain(|revision| seen.insert(revision.blob.clone()));
        let moment = |revision: crate::git::Revision| Moment {
            id: format!("git-{:.12}", revision.commit),
            source: "git",
            time: revision.time,
            author: Some(revision.author),
            content: Content::Blob(revision.blob),
        };
        Ok(log.into_iter().rev().map(moment).collect())
    }

    fn rows(&self, table: &Table, is_home: bool) -> Result<Vec<Moment>> {
        let server = self.server()?;
        let prefix = if is_home {
            "pg".into()
        } else {
            format!("pg-{}", super::kept::short_hash(&table.to_string(), 2))
        };
        let moment = |id, time, author, content| Moment {
            id: format!("{prefix}-{id}"),
            source: "postgres",
            time,
            author,
            content,
        };
        let live = server.names(table)?.contains(&self.workspace);
        let mut moments = Vec::from_iter(live.then(|| {
            moment(
                "current".into(),
                jiff::Timestamp::now().as_second(),
                None,
                Content::Row(table.clone()),
            )
        }));
        let displaced = match server.displaced(table, &self.workspace) {
            Ok(displaced) => displaced,
            Err(error) => {
                crate::notice::warning!(
                    "{}: the database's earlier versions are not listed: {error}",
                    self.stack.path
                );
                Vec::new()
            }
        };
        // Whoever displaced one version wrote the next.
        for row in displaced {
            if let Some(next) = moments.last_mut() {
                next.author = Some(row.by);
            }
            moments.push(moment(
                row.id.to_string(),
                row.time,
                None,
                Content::Displaced(table.clone(), row.id),
            ));
        }
        Ok(moments)
    }

    pub fn load(&self, moment: &Moment) -> Result<Version> {
        let label = moment.id.clone();
        match &moment.content {
            Content::Blob(blob) => self.repo.version_of_blob(blob, label),
            Content::Kept(file) => self
                .repo
                .version_of_file(file)
                .map(|version| Version { label, ..version }),
            Content::Displaced(table, id) => self
                .repo
                .version(self.server()?.read_displaced(table, *id)?, label),
            Content::Row(table) => match self.read(&Place::Row(table.clone()))? {
                Found::State(version) => Ok(*version),
                _ => Err(error!("the row in {table} holds no state")),
            },
        }
    }
}

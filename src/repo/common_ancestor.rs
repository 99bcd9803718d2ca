//! The version that two sides of a fork both come from.

use std::collections::BTreeSet;

use super::former::Reach;
use super::{Repo, ancestry, history};
use crate::model::Version;
use crate::stack::Target;
use crate::state::VersionId;

/// The newest one, if it is at hand. An older one will not do: what was made and destroyed since would come back.
///
/// `likely` is a version to look at first.
pub fn common_ancestor(
    repo: &Repo,
    target: &Target,
    sides: [&Version; 2],
    likely: Option<Version>,
) -> Option<Version> {
    let [ours, theirs] =
        sides.map(|side| BTreeSet::from_iter(side.ancestry.ancestors.iter().copied()));
    let mut versions = Vec::from_iter(likely.into_iter().chain(repo.base_version(target)));
    let listed = ours.intersection(&theirs).last();
    if let Some(found) = versions
        .iter()
        .find(|version| Some(&version.version_id()) == listed)
    {
        return is_only_newest(found, &(&ours & &theirs)).then(|| found.clone());
    }
    versions.extend(earlier_versions(repo, target));
    versions.retain(|version| version.lineage == sides[0].lineage);
    versions.sort_by_key(|version| std::cmp::Reverse(version.serial));
    let lines = [line_of(ours, &versions), line_of(theirs, &versions)];
    let common = &lines[0] & &lines[1];
    let lowest = common.last().map_or(0, |newest| newest.0);
    let is_common = |version: &Version| {
        let is_in = |(side, line): (&&Version, &BTreeSet<_>)| {
            line.contains(&version.version_id())
                || ancestry::trace(repo, target, side, version).descends_from(version)
        };
        version.serial >= lowest && sides.iter().zip(&lines).all(is_in)
    };
    let found = versions.into_iter().find(is_common);
    found.filter(|found| is_only_newest(found, &common))
}

/// After merges that cross, the sides have several common ancestors of which none comes from another.
fn is_only_newest(version: &Version, common: &BTreeSet<VersionId>) -> bool {
    let (own, ancestry) = (version.version_id(), &version.ancestry);
    let is_rival = |other: &VersionId| {
        let would_be_listed = other.0 == own.0 || ancestry.reaches(other.0);
        *other != own && would_be_listed && !ancestry.ancestors.contains(other)
    };
    !common.iter().any(is_rival)
}

/// A record lists only the last ancestors, and their own records go on from there. `versions` are newest first.
fn line_of(mut line: BTreeSet<VersionId>, versions: &[Version]) -> BTreeSet<VersionId> {
    for version in versions {
        if line.contains(&version.version_id()) {
            line.extend(&version.ancestry.ancestors);
        }
    }
    line
}

/// What git and the kept copies have, on the side that is being merged too.
fn earlier_versions(repo: &Repo, target: &Target) -> Vec<Version> {
    let (entries, _) = history(repo, target, Reach::Files).unwrap_or_default();
    let entries = entries.iter().take(ancestry::HISTORY_DEPTH);
    let mut versions = Vec::from_iter(entries.flat_map(|entry| (entry.load)(&entry.id)));
    let file = target.encrypted_file();
    if let Some(git) = repo.checkout.git_of(&file)
        && let Some(incoming) = git.incoming()
    {
        let revisions = git.log(incoming, &file, true).unwrap_or_default();
        let texts = revisions
            .iter()
            .take(ancestry::HISTORY_DEPTH)
            .flat_map(|it| git.blob(&it.blob));
        versions.extend(texts.flat_map(|text| repo.encryption.open_stored(text, "")));
    }
    versions
}

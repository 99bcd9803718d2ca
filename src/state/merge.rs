//! A three-way merge by resource instance and output. An instance is taken whole from one side, never blended.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::State;
use super::parts::{Item, Parts};
use crate::error::{Against, Problem, Result, error};
use crate::json::{self, Layout, Members};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Ours,
    Theirs,
}

/// The choices that settle conflicts, by address.
pub type Takes = BTreeMap<String, Side>;

pub enum Merged {
    /// With the addresses of the choices that it needed.
    Clean(State, Vec<String>),
    /// The addresses that both sides changed and no choice settles, and those that one does.
    Conflicts(Vec<String>, Vec<String>),
}

/// Without a base, nothing says whether what only one side has was made there or destroyed on the other.
pub fn merge(base: Option<&State>, ours: &State, theirs: &State, takes: &Takes) -> Result<Merged> {
    if ours.lineage != theirs.lineage {
        let error = error!("the two sides have different lineages, so they are not of one state");
        return Err(error.refused(Problem::Unrelated(Against::State)));
    }
    let (base_parts, our_parts, their_parts) =
        (base.map(State::parts), ours.parts(), theirs.parts());
    let is_old = our_parts.has_key("modules") || their_parts.has_key("modules");
    if ours.opaque || theirs.opaque || is_old {
        let what = "a state in format 3, or one that OpenTofu encrypts itself,";
        return Err(error!("{what} cannot be merged").refused(Problem::Forked));
    }
    let sides = [base_parts.as_ref(), Some(&our_parts), Some(&their_parts)];
    let is_rounded = ours.rounded && !theirs.rounded;
    let mut merger = Merger {
        items: sides.map(Parts::by_address),
        as_f64: ours.rounded || theirs.rounded || base.is_some_and(|base| base.rounded),
        exact: if is_rounded { Side::Theirs } else { Side::Ours },
        has_base: base.is_some(),
        takes,
        conflicts: Vec::new(),
        settled: Vec::new(),
        doubled: doubled(&our_parts, &their_parts),
    };
    let resources = merger.resources(base_parts.as_ref(), &our_parts, &their_parts);
    let outputs = merger.items(&our_parts.outputs, &their_parts.outputs);
    let mut named = Members::new();
    for (address, text) in outputs {
        named.push((address["output.".len()..].into(), text));
    }
    if !merger.conflicts.is_empty() {
        return Ok(Merged::Conflicts(merger.conflicts, merger.settled));
    }
    let serial = ours.serial.max(theirs.serial).saturating_add(1).to_string();
    let (serial, outputs) = (("serial", serial), ("outputs", object(&named, &[])));
    let replaced = [serial, outputs, ("resources", resources)];
    let text = object(&our_parts.root, &replaced);
    let mut merged = State::parse(json::reformat(&text, &Layout::detect(ours.text()))?)?;
    if let Some(pair) = kept_twice(&merged, &merger.doubled) {
        return Ok(Merged::Conflicts(pair.into(), merger.settled));
    }
    merged.add_parent(ours);
    merged.add_parent(theirs);
    Ok(Merged::Clean(merged, merger.settled))
}

/// Choices that keep both addresses of one object settle nothing, since removing either would destroy it.
fn kept_twice(merged: &State, doubled: &[[String; 2]]) -> Option<[String; 2]> {
    let parts = merged.parts();
    let items = Parts::by_address(Some(&parts));
    let is_kept = |pair: &&[String; 2]| pair.iter().all(|it| items.contains_key(it.as_str()));
    doubled.iter().find(is_kept).cloned()
}

/// The addresses of the objects that the sides have at different ones, neither of which the other side has.
fn doubled(ours: &Parts<'_>, theirs: &Parts<'_>) -> Vec<[String; 2]> {
    let [(our_items, our_objects), (their_items, their_objects)] =
        [ours, theirs].map(|parts| (Parts::by_address(Some(parts)), parts.objects_by_address()));
    let only_theirs = their_objects
        .into_iter()
        .filter(|(address, _)| !our_items.contains_key(address));
    let only_theirs: HashMap<_, _> = only_theirs
        .map(|(address, object)| (object, address))
        .collect();
    let only_ours = our_objects
        .into_iter()
        .filter(|(address, _)| !their_items.contains_key(address));
    let pair = |(address, object): (&str, String)| {
        Some([address.into(), (*only_theirs.get(&object)?).into()])
    };
    only_ours.filter_map(pair).collect()
}

struct Merger<'a> {
    /// The instances and outputs of the base, ours and theirs.
    items: [BTreeMap<&'a str, &'a str>; 3],
    as_f64: bool,
    /// The side with the exact digits, which is taken where the two are equal.
    exact: Side,
    has_base: bool,
    /// Pairs of addresses at which the two sides have one object.
    doubled: Vec<[String; 2]>,
    takes: &'a Takes,
    conflicts: Vec<String>,
    settled: Vec<String>,
}

impl<'a> Merger<'a> {
    fn choose(&mut self, address: &str, [base, ours, theirs]: [Option<&str>; 3]) -> Side {
        let equal = |a: Option<&str>, b: Option<&str>| {
            a.zip(b)
                .map_or(a == b, |(a, b)| json::equal(a, b, self.as_f64))
        };
        if equal(ours, theirs) {
            return self.exact;
        }
        // One side may move an object that the other leaves as the base has it.
        let is_untouched = |side: usize, address: &str| {
            self.items[0].contains_key(address)
                && equal(
                    self.items[0].get(address).copied(),
                    self.items[side].get(address).copied(),
                )
        };
        let is_moved_apart = |[ours, theirs]: &[String; 2]| {
            (ours == address || theirs == address)
                && !is_untouched(1, ours)
                && !is_untouched(2, theirs)
        };
        if self.has_base && !self.doubled.iter().any(is_moved_apart) {
            if equal(ours, base) {
                return Side::Theirs;
            }
            if equal(theirs, base) {
                return Side::Ours;
            }
        }
        let Some(side) = self.takes.get(address) else {
            self.conflicts.push(address.into());
            return Side::Ours;
        };
        self.settled.push(address.into());
        *side
    }

    fn items(&mut self, ours: &'a [Item<'a>], theirs: &'a [Item<'a>]) -> Vec<(&'a str, &'a str)> {
        let mut seen = HashSet::new();
        let addresses = ours.iter().chain(theirs).map(|item| item.address.as_str());
        let choose = |address| {
            let find = |items: &BTreeMap<_, &'a str>| items.get(address).copied();
            let versions = self.items.each_ref().map(find);
            match self.choose(address, versions) {
                Side::Ours => Some((address, versions[1]?)),
                Side::Theirs => Some((address, versions[2]?)),
            }
        };
        let distinct = addresses.filter(|address| seen.insert(*address));
        distinct.filter_map(choose).collect()
    }

    fn resources(
        &mut self,
        base: Option<&'a Parts<'a>>,
        ours: &'a Parts<'a>,
        theirs: &'a Parts<'a>,
    ) -> String {
        let sides = [base, Some(ours), Some(theirs)].map(|parts| {
            let resources = parts.into_iter().flat_map(|parts| &parts.resources);
            HashMap::<_, _>::from_iter(resources.map(|resource| (&resource.address, resource)))
        });
        let (mut seen, mut merged) = (HashSet::new(), Vec::new());
        let all = ours.resources.iter().chain(&theirs.resources);
        for first in all.filter(|resource| seen.insert(&resource.address)) {
            let versions = [0, 1, 2].map(|side| sides[side].get(&first.address).copied());
            let [_, our_instances, their_instances] =
                versions.map(|version| version.map_or(&[][..], |r| &r.instances));
            let instances = self.items(our_instances, their_instances);
            // The fields beside the instances, such as the provider, merge as one more item.
            let mut header = first;
            if let [_, Some(_), Some(theirs)] = versions {
                let headers = versions
                    .map(|version| Some(object(&version?.members, &[("instances", "[]".into())])));
                let headers = headers.each_ref().map(Option::as_deref);
                if self.choose(&first.address, headers) == Side::Theirs {
                    header = theirs;
                }
            }
            if !instances.is_empty() {
                let instances = Vec::from_iter(instances.iter().map(|(_, text)| *text)).join(",");
                let replaced = [("instances", format!("[{instances}]"))];
                merged.push(object(&header.members, &replaced));
            }
        }
        format!("[{}]", merged.join(","))
    }
}

/// An object of `members`, in which `replaced` keys take new values or come last.
fn object(members: &Members<'_>, replaced: &[(&str, String)]) -> String {
    let kept = members.iter().map(|(key, value)| {
        let new = replaced.iter().find(|(name, _)| name == key);
        (key.as_ref(), new.map_or(*value, |(_, value)| value))
    });
    let is_new = |name: &str| json::get(members, name).is_none();
    let added = replaced.iter().filter(|(name, _)| is_new(name));
    let member = |(key, value): (&str, &str)| format!("{}:{value}", serde_json::Value::from(key));
    let added = added.map(|(name, value)| (*name, value.as_str()));
    let all: Vec<_> = kept.chain(added).map(member).collect();
    format!("{{{}}}", all.join(","))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::state::diff::diff;

    /// One value for each of eight instances of two resources; 0 means absent.
    fn state(serial: u64, values: [u8; 8]) -> State {
        let resource = |(name, values): (usize, &[u8])| {
            let present = values.iter().enumerate().filter(|(_, value)| **value > 0);
            let instances: Vec<_> = present
                .map(|(i, v)| serde_json::json!({"index_key": i, "attributes": {"v": v}}))
                .collect();
            (!instances.is_empty())
                .then(|| serde_json::json!({"type": "t", "name": format!("r{name}"), "instances": instances}))
        };
        let resources: Vec<_> = values.chunks(4).enumerate().filter_map(resource).collect();
        let state = serde_json::json!({"version": 4, "serial": serial, "lineage": "l", "outputs": {}, "resources": resources});
        State::parse(state.to_string()).unwrap()
    }

    #[test]
    fn every_change_survives_or_is_a_conflict() {
        let mut rng = fastrand::Rng::with_seed(2);
        for _ in 0..500 {
            let base: [u8; 8] = std::array::from_fn(|_| rng.u8(..3));
            let [ours, theirs] = [(); 2]
                .map(|()| base.map(|value| if rng.u8(..4) == 0 { rng.u8(..4) } else { value }));
            let (mut expected, mut takes) = (ours, Takes::new());
            for i in (0..8).filter(|i| theirs[*i] != base[*i]) {
                expected[i] = theirs[i];
                if ours[i] != base[i] && ours[i] != theirs[i] {
                    takes.insert(format!("t.r{}[{}]", i / 4, i % 4), Side::Theirs);
                }
            }
            let (base, ours, theirs) = (state(1, base), state(2, ours), state(4, theirs));
            let run = |takes: &Takes| merge(Some(&base), &ours, &theirs, takes).unwrap();
            let mut conflicts = match run(&Takes::new()) {
                Merged::Conflicts(conflicts, _) => conflicts,
                Merged::Clean(..) => Vec::new(),
            };
            conflicts.sort();
            assert!(conflicts.iter().eq(takes.keys()));
            let Merged::Clean(merged, _) = run(&takes) else {
                panic!("the choices settle every conflict")
            };
            assert!(diff(Some(&merged), Some(&state(5, expected)), false).is_empty());
            assert_eq!(merged.serial, 5);
        }
    }
}

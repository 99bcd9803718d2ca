//! YAML, with a bound on what aliases and nesting may cost.

use std::cell::Cell;
use std::fmt;

use serde::de::{
    self, DeserializeOwned, DeserializeSeed, EnumAccess, MapAccess, SeqAccess, VariantAccess,
    Visitor,
};

use crate::error::{Context, Result, error};

/// Bytes that a document may take once its aliases are expanded, counting 64 for each node.
const EXPANDED_LIMIT: usize = 32 << 20;
const DEPTH_LIMIT: usize = 256;

pub fn parse<T: DeserializeOwned>(text: &str) -> Result<T> {
    check_limits(text)?;
    if !text.contains('&') {
        return serde_yaml::from_str(text).context("invalid YAML");
    }
    let mut value: serde_yaml::Value = serde_yaml::from_str(text).context("invalid YAML")?;
    value.apply_merge().context("invalid YAML")?;
    serde_yaml::from_value(value).context("invalid YAML")
}

/// Fails if parsing would cost too much, and for nothing else.
pub fn check_limits(text: &str) -> Result<()> {
    // The scanner's time grows with the square of the open brackets, before any limit of its own applies.
    let mut depth = 0usize;
    for byte in text.bytes() {
        depth += usize::from(matches!(byte, b'[' | b'{'));
        depth = depth.saturating_sub(matches!(byte, b']' | b'}').into());
        if depth > DEPTH_LIMIT {
            return Err(error!(
                "the YAML's nesting is deeper than the limit of {DEPTH_LIMIT} levels"
            ));
        }
    }
    let left = Cell::new(EXPANDED_LIMIT);
    if text.contains('&') {
        let _ = Budget(&left).deserialize(serde_yaml::Deserializer::from_str(text));
    }
    match left.get() {
        0 => Err(error!("invalid YAML: its aliases expand past the limit")),
        _ => Ok(()),
    }
}

/// Walks a document without building it, and stops when the budget is spent.
#[derive(Clone, Copy)]
struct Budget<'a>(&'a Cell<usize>);

impl Budget<'_> {
    fn spend<E: de::Error>(self, bytes: usize) -> Result<(), E> {
        self.0.set(self.0.get().saturating_sub(bytes));
        match self.0.get() {
            0 => Err(E::custom("spent")),
            _ => Ok(()),
        }
    }
}

impl<'de> DeserializeSeed<'de> for Budget<'_> {
    type Value = ();

    fn deserialize<D: de::Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        self.spend(64)?;
        deserializer.deserialize_any(self)
    }
}

macro_rules! free {
    ($($visit:ident($($type:ty)?)),*) => { $(fn $visit<E>(self $(, _: $type)?) -> Result<(), E> { Ok(()) })* };
}

impl<'de> Visitor<'de> for Budget<'_> {
    type Value = ();

    free!(visit_bool(bool), visit_i64(i64), visit_u64(u64));
    free!(visit_i128(i128), visit_u128(u128), visit_f64(f64));
    free!(visit_unit(), visit_none());

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any YAML value")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<(), E> {
        self.spend(text.len())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        while items.next_element_seed(self)?.is_some() {}
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<(), A::Error> {
        while entries.next_entry_seed(self, self)?.is_some() {}
        Ok(())
    }

    fn visit_enum<A: EnumAccess<'de>>(self, tagged: A) -> Result<(), A::Error> {
        tagged.variant_seed(self)?.1.newtype_variant_seed(self)
    }
}

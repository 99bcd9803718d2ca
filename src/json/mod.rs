//! Lossless JSON: tokens that borrow their text, and a writer that lays them out as the engines do.
//!
//! Nothing here builds a tree or converts a number, so no digit, escape or key order is lost. Errors give a position
//! and never any content.

mod reader;
mod text;
mod writer;

use std::borrow::Cow;
use std::iter::zip;

pub use reader::{Kind, Reader, Syntax, Token};
pub use text::{escape, rounded, unescape, unescape_into};
pub use writer::{Layout, Spacing, Writer, reformat};

pub type Members<'a> = Vec<(Cow<'a, str>, &'a str)>;

/// The members of an object, in order, each value as its text. Any other value has none.
pub fn members(text: &str) -> Result<Members<'_>, Syntax> {
    let mut reader = Reader::new(text);
    let mut members = Vec::new();
    if reader.expect()?.kind == Kind::BeginObject {
        while let key = reader.expect()?
            && key.kind == Kind::Key
        {
            let first = reader.expect()?;
            members.push((unescape(key.raw), reader.rest_of(first)?));
        }
        reader.next()?;
    }
    Ok(members)
}

/// The items of an array, each as its text. Any other value has none.
pub fn items(text: &str) -> Result<Vec<&str>, Syntax> {
    let mut reader = Reader::new(text);
    let mut items = Vec::new();
    if reader.expect()?.kind == Kind::BeginArray {
        while let first = reader.expect()?
            && first.kind != Kind::EndArray
        {
            items.push(reader.rest_of(first)?);
        }
    }
    Ok(items)
}

/// Looks a key up as the engines do: the last of duplicates wins.
pub fn get<'a>(members: &[(Cow<'_, str>, &'a str)], key: &str) -> Option<&'a str> {
    let (_, value) = members.iter().rfind(|(name, _)| name == key)?;
    Some(value)
}

pub fn get_string<'a>(members: &[(Cow<'_, str>, &'a str)], key: &str) -> Option<Cow<'a, str>> {
    let string = get(members, key).filter(|value| value.starts_with('"'));
    string.map(unescape)
}

/// Where a slice of `text` starts in it.
pub fn offset(text: &str, slice: &str) -> usize {
    slice.as_ptr().addr() - text.as_ptr().addr()
}

/// Whether two valid values are equal, whatever their layout, escapes and key order.
pub fn equal(a: &str, b: &str, as_f64: bool) -> bool {
    if a == b {
        return true;
    }
    match (a.as_bytes().first(), b.as_bytes().first()) {
        (Some(b'{'), Some(b'{')) => match (members(a), members(b)) {
            (Ok(a), Ok(b)) => equal_members(a, b, as_f64),
            _ => false,
        },
        (Some(b'['), Some(b'[')) => match (items(a), items(b)) {
            (Ok(a), Ok(b)) if a.len() == b.len() => zip(a, b).all(|(a, b)| equal(a, b, as_f64)),
            _ => false,
        },
        (Some(b'"'), Some(b'"')) => unescape(a) == unescape(b),
        (Some(b'-' | b'0'..=b'9'), Some(b'-' | b'0'..=b'9')) => {
            as_f64 && a.parse::<f64>() == b.parse::<f64>()
        }
        _ => false,
    }
}

pub fn equal_members<'a>(mut a: Members<'a>, mut b: Members<'a>, as_f64: bool) -> bool {
    a.sort_by(|x, y| x.0.cmp(&y.0));
    b.sort_by(|x, y| x.0.cmp(&y.0));
    let mut pairs = a.iter().zip(&b);
    a.len() == b.len() && pairs.all(|(a, b)| a.0 == b.0 && equal(a.1, b.1, as_f64))
}

/// A string as it is, and any other value as JSON.
pub fn text_of(value: &serde_json::Value) -> String {
    let text = value.as_str();
    text.map_or_else(|| value.to_string(), String::from)
}

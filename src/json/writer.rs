//! Lays tokens out. With the layout detected in a file that an engine wrote, its tokens give the same bytes again.

use serde::{Deserialize, Serialize};

use super::{Kind, Reader, Syntax};

#[derive(Clone, Serialize, Deserialize)]
pub struct Layout {
    /// One level of indentation. Empty for a single line.
    pub indent: String,
    /// Whether a single line has a space after each comma and colon.
    pub spaced: bool,
    pub final_newline: bool,
    pub escape_html: bool,
}

impl Layout {
    pub fn indented(indent: &str) -> Self {
        Self {
            indent: indent.into(),
            spaced: false,
            final_newline: true,
            escape_html: true,
        }
    }

    pub fn detect(text: &str) -> Self {
        let second_line = text.trim_start().strip_prefix("{\n").unwrap_or_default();
        let bytes = text.as_bytes();
        let indent = second_line.chars().take_while(|c| matches!(c, ' ' | '\t'));
        let (_, first_value) = text.split_once(':').unwrap_or_default();
        let is_separator = |at: usize| matches!(bytes[at + 1..], [0x80, 0xa8 | 0xa9, ..]);
        Self {
            indent: indent.take(8).collect(),
            spaced: second_line.is_empty() && first_value.starts_with(' '),
            final_newline: text.ends_with('\n'),
            escape_html: memchr::memchr3(b'<', b'>', b'&', bytes).is_none()
                && !memchr::memchr_iter(0xe2, bytes).any(is_separator),
        }
    }
}

pub struct Writer {
    /// The text so far. The owner may drain it between tokens.
    pub out: Vec<u8>,
    /// A comma, a newline, and the indentation of the current depth.
    separator: Vec<u8>,
    layout: Layout,
    previous: Kind,
}

impl Writer {
    pub fn new(layout: &Layout, capacity: usize) -> Self {
        let separator = Vec::from(if layout.indent.is_empty() { "," } else { ",\n" });
        Self {
            out: Vec::with_capacity(capacity),
            separator,
            layout: layout.clone(),
            previous: Kind::Key,
        }
    }

    /// Writes what comes before a token of this kind, and returns the buffer to append the token to.
    #[inline(always)]
    pub fn begin(&mut self, kind: Kind) -> &mut Vec<u8> {
        let first = matches!(self.previous, Kind::BeginObject | Kind::BeginArray);
        if matches!(kind, Kind::EndObject | Kind::EndArray) {
            self.separator
                .truncate(self.separator.len() - self.layout.indent.len());
            if !first {
                self.out.extend_from_slice(&self.separator[1..]);
            }
        } else if self.previous != Kind::Key {
            self.out
                .extend_from_slice(&self.separator[usize::from(first)..]);
            if self.layout.spaced && !first {
                self.out.push(b' ');
            }
        }
        if matches!(kind, Kind::BeginObject | Kind::BeginArray) {
            self.separator
                .extend_from_slice(self.layout.indent.as_bytes());
        }
        self.previous = kind;
        &mut self.out
    }

    #[inline(always)]
    pub fn token(&mut self, kind: Kind, raw: &str) {
        self.begin(kind).extend_from_slice(raw.as_bytes());
        if kind == Kind::Key {
            self.out.push(b':');
            if self.layout.spaced || !self.layout.indent.is_empty() {
                self.out.push(b' ');
            }
        }
    }

    pub fn finish(mut self) -> Vec<u8> {
        if self.layout.final_newline {
            self.out.push(b'\n');
        }
        self.out
    }
}

/// The same tokens in another layout.
pub fn reformat(text: &str, layout: &Layout) -> Result<String, Syntax> {
    let mut writer = Writer::new(layout, text.len());
    let mut reader = Reader::new(text);
    while let Some(token) = reader.next()? {
        writer.token(token.kind, token.raw);
    }
    String::from_utf8(writer.finish())
        .map_err(|error| Syntax::Unexpected(error.utf8_error().valid_up_to()))
}

/// Where a text departs from its layout: an offset and a length in the regular text, and what stands there instead.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Spacing(Vec<(usize, usize, String)>);

impl Spacing {
    pub fn of(text: &str, layout: &Layout) -> Result<Self, Syntax> {
        let regular = reformat(text, layout)?;
        let mut sides = [text, &regular].map(|text| (text, Reader::new(text), 0));
        let mut departures = Vec::new();
        loop {
            // What lies between the last token and the next, on each side.
            let [found, expected] = sides.each_mut().map(|(text, reader, end)| {
                let token = reader.next().ok().flatten();
                let from = *end;
                let to = token.map_or(text.len(), |token| super::offset(text, token.raw));
                *end = to + token.map_or(0, |token| token.raw.len());
                (from, &text[from..to], token.is_none())
            });
            if found.1 != expected.1 {
                departures.push((expected.0, expected.1.len(), found.1.into()));
            }
            if found.2 {
                return Ok(Self(departures));
            }
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn apply(&self, regular: &[u8]) -> Option<Vec<u8>> {
        let (mut text, mut end) = (Vec::with_capacity(regular.len()), 0);
        for (offset, length, instead) in &self.0 {
            text.extend_from_slice(regular.get(end..*offset)?);
            text.extend_from_slice(instead.as_bytes());
            end = offset.checked_add(*length)?;
        }
        text.extend_from_slice(regular.get(end..)?);
        Some(text)
    }
}

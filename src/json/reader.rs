//! A pull parser that accepts exactly RFC 8259, nested up to [`DEPTH_LIMIT`].

use crate::error::{Error, error};

pub const DEPTH_LIMIT: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    BeginObject,
    EndObject,
    BeginArray,
    EndArray,
    Key,
    String,
    Number,
    Bool,
    Null,
}

#[derive(Clone, Copy)]
pub struct Token<'a> {
    pub kind: Kind,
    /// Whether a key or string holds a backslash.
    pub escaped: bool,
    /// The token as written, quotes included.
    pub raw: &'a str,
}

impl<'a> Token<'a> {
    /// A key or string without its quotes.
    pub fn inner(&self) -> &'a str {
        &self.raw[1..self.raw.len() - 1]
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Syntax {
    CutShort,
    TooDeep,
    Unexpected(usize),
}

impl From<Syntax> for Error {
    fn from(syntax: Syntax) -> Self {
        match syntax {
            Syntax::CutShort => error!("the JSON is cut short (truncated)"),
            Syntax::TooDeep => {
                error!("the JSON's nesting is deeper than the limit of {DEPTH_LIMIT} levels")
            }
            Syntax::Unexpected(at) => error!("not valid JSON at byte {at}"),
        }
        .corrupt()
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Next {
    Value,
    FirstItem,
    FirstKey,
    Separator,
}

pub struct Reader<'a> {
    text: &'a str,
    at: usize,
    next: Next,
    depth: usize,
    in_object: [bool; DEPTH_LIMIT + 1],
}

impl<'a> Reader<'a> {
    pub fn new(text: &'a str) -> Self {
        Self {
            text,
            at: 0,
            next: Next::Value,
            depth: 0,
            in_object: [false; DEPTH_LIMIT + 1],
        }
    }

    /// How many objects and arrays are open.
    pub fn depth(&self) -> usize {
        self.depth
    }

    /// The next token, or `None` at the end of a whole document.
    #[inline(always)]
    pub fn next(&mut self) -> Result<Option<Token<'a>>, Syntax> {
        let mut byte = self.peek();
        let in_object = self.in_object[self.depth];
        match (self.next, byte) {
            (Next::Value, _) => {}
            (Next::Separator, _) if self.depth == 0 => {
                return byte.map_or(Ok(None), |_| Err(self.unexpected()));
            }
            (_, Some(b'}')) if in_object => return Ok(Some(self.close(Kind::EndObject))),
            (_, Some(b']')) if !in_object => return Ok(Some(self.close(Kind::EndArray))),
            (Next::FirstKey, _) => return self.key(byte).map(Some),
            (Next::FirstItem, _) => {}
            (Next::Separator, Some(b',')) => {
                self.at += 1;
                byte = self.peek();
                if in_object {
                    return self.key(byte).map(Some);
                }
            }
            (Next::Separator, _) => return Err(self.unexpected()),
        }
        self.next = Next::Separator;
        match byte {
            Some(b'"') => self.string(Kind::String),
            Some(b'{') => self.open(Kind::BeginObject, Next::FirstKey),
            Some(b'[') => self.open(Kind::BeginArray, Next::FirstItem),
            Some(b't') => self.word("true", Kind::Bool),
            Some(b'f') => self.word("false", Kind::Bool),
            Some(b'n') => self.word("null", Kind::Null),
            _ => self.number(),
        }
        .map(Some)
    }

    pub fn expect(&mut self) -> Result<Token<'a>, Syntax> {
        self.next()?.ok_or(Syntax::CutShort)
    }

    /// Reads to the end of the value that `first` begins, and returns its text.
    pub fn rest_of(&mut self, first: Token<'a>) -> Result<&'a str, Syntax> {
        if matches!(first.kind, Kind::BeginObject | Kind::BeginArray) {
            let depth = self.depth;
            while self.depth >= depth {
                self.next()?;
            }
        }
        Ok(&self.text[super::offset(self.text, first.raw)..self.at])
    }

    #[inline(always)]
    fn peek(&mut self) -> Option<u8> {
        let bytes = self.text.as_bytes();
        loop {
            let byte = *bytes.get(self.at)?;
            if byte > b' ' || !matches!(byte, b' ' | b'\t' | b'\n' | b'\r') {
                return Some(byte);
            }
            self.at += 1;
            // Indentation is most of a laid-out file, so runs of it are skipped a word at a time.
            while let Some(word) =
                word_at(bytes, self.at).filter(|word| matches!(*word as u8, b' ' | b'\t'))
            {
                self.at += (word ^ (ONES * (word & 0xff))).trailing_zeros() as usize / 8;
            }
        }
    }

    fn unexpected(&self) -> Syntax {
        if self.at >= self.text.len() {
            Syntax::CutShort
        } else {
            Syntax::Unexpected(self.at)
        }
    }

    #[inline(always)]
    fn take(&mut self, kind: Kind, end: usize) -> Token<'a> {
        let raw = &self.text[self.at..end];
        self.at = end;
        let escaped = false;
        Token { kind, escaped, raw }
    }

    #[inline(always)]
    fn open(&mut self, kind: Kind, next: Next) -> Result<Token<'a>, Syntax> {
        self.depth += 1;
        *self.in_object.get_mut(self.depth).ok_or(Syntax::TooDeep)? = kind == Kind::BeginObject;
        self.next = next;
        Ok(self.take(kind, self.at + 1))
    }

    #[inline(always)]
    fn close(&mut self, kind: Kind) -> Token<'a> {
        self.depth -= 1;
        self.next = Next::Separator;
        self.take(kind, self.at + 1)
    }

    #[inline(always)]
    fn key(&mut self, byte: Option<u8>) -> Result<Token<'a>, Syntax> {
        if byte != Some(b'"') {
            return Err(self.unexpected());
        }
        let key = self.string(Kind::Key)?;
        if self.peek() != Some(b':') {
            return Err(self.unexpected());
        }
        self.at += 1;
        self.next = Next::Value;
        Ok(key)
    }

    fn word(&mut self, word: &str, kind: Kind) -> Result<Token<'a>, Syntax> {
        match &self.text.as_bytes()[self.at..] {
            rest if rest.starts_with(word.as_bytes()) => Ok(self.take(kind, self.at + word.len())),
            rest if word.as_bytes().starts_with(rest) => Err(Syntax::CutShort),
            _ => Err(self.unexpected()),
        }
    }

    #[inline(always)]
    fn string(&mut self, kind: Kind) -> Result<Token<'a>, Syntax> {
        let bytes = self.text.as_bytes();
        let (mut end, mut escaped) = (self.at + 1, false);
        loop {
            end = find_special(bytes, end, false);
            end += match bytes[end..] {
                [b'"', ..] => {
                    let token = self.take(kind, end + 1);
                    return Ok(Token { escaped, ..token });
                }
                [b'\\', next, ..] if b"\"\\/bfnrt".contains(&next) => 2,
                [b'\\', b'u', a, b, c, d, ..] if [a, b, c, d].iter().all(u8::is_ascii_hexdigit) => {
                    6
                }
                ref rest if !rest.contains(&b'"') => return Err(Syntax::CutShort),
                _ => return Err(Syntax::Unexpected(end)),
            };
            escaped = true;
        }
    }

    fn number(&mut self) -> Result<Token<'a>, Syntax> {
        let start = self.at;
        self.eat(b"-");
        if !self.eat(b"0") {
            self.digits()?;
        }
        if self.eat(b".") {
            self.digits()?;
        }
        if self.eat(b"eE") {
            self.eat(b"+-");
            self.digits()?;
        }
        let (kind, escaped, raw) = (Kind::Number, false, &self.text[start..self.at]);
        Ok(Token { kind, escaped, raw })
    }

    fn eat(&mut self, any: &[u8]) -> bool {
        let next = self.text.as_bytes().get(self.at);
        let found = next.is_some_and(|byte| any.contains(byte));
        self.at += usize::from(found);
        found
    }

    fn digits(&mut self) -> Result<(), Syntax> {
        let rest = &self.text.as_bytes()[self.at..];
        let count = rest.iter().take_while(|byte| byte.is_ascii_digit()).count();
        self.at += count;
        if count == 0 {
            Err(self.unexpected())
        } else {
            Ok(())
        }
    }
}

const ONES: u64 = u64::MAX / 255;

#[inline(always)]
fn word_at(bytes: &[u8], at: usize) -> Option<u64> {
    Some(u64::from_le_bytes(*bytes.get(at..)?.first_chunk()?))
}

/// The first quote, backslash or control byte from `at` on, else the length. With `html`, also `<`, `>`, `&` and the
/// first byte of U+2028.
#[inline(always)]
pub(super) fn find_special(bytes: &[u8], mut at: usize, html: bool) -> usize {
    // Sets the high bit of the lowest byte below `limit`; bits above it may be wrong and are never used.
    let below = |word: u64, limit: u64| word.wrapping_sub(ONES * limit) & !word;
    let is = |word: u64, byte: u8| below(word ^ (ONES * u64::from(byte)), 1);
    let specials = |word: u64| {
        let markup = if html {
            is(word | (ONES * 2), b'>') | is(word, b'&') | is(word, 0xe2)
        } else {
            0
        };
        (below(word, 0x20) | is(word, b'"') | is(word, b'\\') | markup) & (ONES * 0x80)
    };
    while let Some(word) = word_at(bytes, at) {
        match specials(word) {
            0 => at += 8,
            found => return at + found.trailing_zeros() as usize / 8,
        }
    }
    // The zeros that pad the last word are special, which stops the search at the length.
    let rest = bytes[at..].iter().rev();
    let last = rest.fold(0, |word, byte| word << 8 | u64::from(*byte));
    at + specials(last).trailing_zeros() as usize / 8
}

//! Strings and numbers, converted as Go does, since both engines and sops are Go programs.

use std::borrow::Cow;

use super::reader::find_special;

/// The value of a valid string token. A lone surrogate becomes U+FFFD.
pub fn unescape(raw: &str) -> Cow<'_, str> {
    let inner = &raw[1..raw.len() - 1];
    if !inner.contains('\\') {
        return inner.into();
    }
    let mut value = String::with_capacity(inner.len());
    unescape_into(&mut value, inner);
    value.into()
}

/// Appends the value of a valid string token, given without its quotes.
pub fn unescape_into(value: &mut String, mut rest: &str) {
    let unit = |text: &str| u16::from_str_radix(text.strip_prefix("\\u")?.get(..4)?, 16).ok();
    loop {
        let at = find_special(rest.as_bytes(), 0, false);
        value.push_str(&rest[..at]);
        rest = &rest[at..];
        let (character, length) = match rest.as_bytes().get(1) {
            None => return,
            Some(b'n') => ('\n', 2),
            Some(b't') => ('\t', 2),
            Some(b'r') => ('\r', 2),
            Some(b'b') => ('\u{8}', 2),
            Some(b'f') => ('\u{c}', 2),
            Some(b'u') => {
                match char::decode_utf16(unit(rest).into_iter().chain(unit(&rest[6..]))).next() {
                    Some(Ok(character)) => (character, 6 * character.len_utf16()),
                    _ => (char::REPLACEMENT_CHARACTER, 6),
                }
            }
            Some(other) => (char::from(*other), 2),
        };
        value.push(character);
        rest = &rest[length..];
    }
}

/// Appends `value` as a string token. With `html`, escapes `<`, `>`, `&`, U+2028 and U+2029 too.
pub fn escape(out: &mut Vec<u8>, value: &[u8], html: bool) {
    out.push(b'"');
    let mut from = 0;
    loop {
        let at = if html {
            find_special(value, from, true)
        } else {
            find_special(value, from, false)
        };
        out.extend_from_slice(&value[from..at]);
        from = at + 1;
        match value[at..] {
            [] => return out.push(b'"'),
            [byte @ (b'"' | b'\\'), ..] => out.extend_from_slice(&[b'\\', byte]),
            [b'\n', ..] => out.extend_from_slice(b"\\n"),
            [b'\t', ..] => out.extend_from_slice(b"\\t"),
            [b'\r', ..] => out.extend_from_slice(b"\\r"),
            [0x08, ..] => out.extend_from_slice(b"\\b"),
            [0x0c, ..] => out.extend_from_slice(b"\\f"),
            [0xe2, 0x80, last @ (0xa8 | 0xa9), ..] => {
                out.extend_from_slice(if last == 0xa8 { b"\\u2028" } else { b"\\u2029" });
                from = at + 3;
            }
            [0xe2, ..] => out.push(0xe2),
            [byte, ..] => {
                let hex = |nibble: u8| b"0123456789abcdef"[usize::from(nibble)];
                out.extend_from_slice(&[b'\\', b'u', b'0', b'0', hex(byte >> 4), hex(byte & 15)]);
            }
        }
    }
}

/// A number as it reads after a trip through f64: the shortest digits, and no exponent.
pub fn rounded(number: &str) -> Option<Cow<'_, str>> {
    match number.as_bytes() {
        [b'0'] => Some(number.into()),
        digits @ [b'1'..=b'9', ..]
            if digits.len() < 16 && digits.iter().all(u8::is_ascii_digit) =>
        {
            Some(number.into())
        }
        _ => {
            let number = number.parse::<f64>().ok().filter(|n| !n.is_nan())?;
            Some(number.clamp(f64::MIN, f64::MAX).to_string().into())
        }
    }
}

//! Adds a block to a Terragrunt file, and leaves every other byte of it as it is.

use hcl_edit::Span;

/// The text with `block` inside its `terraform` block, of which a file may have only one. `None` if it is not valid HCL.
pub fn add_to_terraform_block(text: &str, block: &str) -> Option<String> {
    let (mark, text) = text.split_at(text.len() - text.trim_start_matches('\u{feff}').len());
    let body = hcl_edit::parser::parse_body(text).ok()?;
    let line_end = if text.contains("\r\n") { "\r\n" } else { "\n" };
    let lines: String = block
        .lines()
        .map(|line| format!("  {line}{line_end}"))
        .collect();
    let edited = match body
        .get_blocks("terraform")
        .next()
        .and_then(|block| block.span())
    {
        Some(span) => {
            let (open, close) = (span.start + text[span.clone()].find('{')? + 1, span.end - 1);
            let (inside, rest) = (&text[open..close], &text[close..]);
            match inside.rfind('\n') {
                Some(last) => format!(
                    "{}{line_end}{lines}{}",
                    &text[..=open + last],
                    &text[open + last + 1..]
                ),
                // A block on one line can hold no other.
                None if inside.trim().is_empty() => {
                    format!("{}{line_end}{lines}{rest}", &text[..open])
                }
                None => format!(
                    "{}{line_end}  {}{line_end}{line_end}{lines}{rest}",
                    &text[..open],
                    inside.trim()
                ),
            }
        }
        None => {
            let gap = if text.is_empty() || text.ends_with('\n') {
                ""
            } else {
                line_end
            };
            format!("{text}{gap}{line_end}terraform {{{line_end}{lines}}}{line_end}")
        }
    };
    hcl_edit::parser::parse_body(&edited).ok()?;
    Some(format!("{mark}{edited}"))
}

#[cfg(test)]
#[test]
fn the_block_goes_into_the_one_terraform_block() {
    for (before, after) in [
        ("a = 1 # end", "a = 1 # end\n\nterraform {\n  b {}\n}\n"),
        (
            "\u{feff}a = 1\r\n",
            "\u{feff}a = 1\r\n\r\nterraform {\r\n  b {}\r\n}\r\n",
        ),
        ("terraform {}\n", "terraform {\n  b {}\n}\n"),
        (
            "terraform { s = \"}\" } # c\n",
            "terraform {\n  s = \"}\"\n\n  b {}\n} # c\n",
        ),
        (
            "# c\nterraform {\n  s = 1\n}\na = 1\n",
            "# c\nterraform {\n  s = 1\n\n  b {}\n}\na = 1\n",
        ),
    ] {
        assert_eq!(
            add_to_terraform_block(before, "b {}").as_deref(),
            Some(after)
        );
    }
    assert_eq!(add_to_terraform_block("a = {", "b {}"), None);
}

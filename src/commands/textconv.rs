//! The summary that `git diff` shows for an encrypted file. It holds no value, and no digest of one.

use std::path::Path;

use super::options::open_to_read;
use crate::checkout::short_hash;
use crate::error::Result;
use crate::json::{self, Layout};
use crate::state::Parts;

pub fn run(file: &Path) -> Result<String> {
    let repo = open_to_read()?;
    let file = repo.checkout.cwd.join(file);
    let version = match repo.encryption.open_file(&file) {
        Ok(version) => version,
        // A failure would end the whole `git log`. The file's name is a temporary one, and would show as a change.
        Err(error) => {
            let name = repo.checkout.show(&file);
            let message = error.message.replace(&name, "the file");
            return Ok(format!("unreadable state: {message}\n"));
        }
    };
    let mut text = format!("lineage {}\nserial {}\n", version.lineage, version.serial);
    let files = version.encrypted.iter();
    for name in files.flat_map(|file| file.envelope.recipients().names()) {
        text += &format!("recipient {name:.72}\n");
    }
    // Both texts have one shape, and an item's ciphertext changes when the item does.
    let (plain, encrypted) = (version.parts(), version.ciphertext().map(Parts::of));
    let sides = encrypted.iter();
    let mut ciphertexts = sides.flat_map(|parts| parts.instances().chain(&parts.outputs));
    for item in plain.instances().chain(&plain.outputs) {
        let text_now = ciphertexts.next().map(|item| item.text);
        let compact = text_now.and_then(|text| json::reformat(text, &Layout::indented("")).ok());
        let tag = compact.map(|text| short_hash(&text, 4)).unwrap_or_default();
        text += &format!("{} {tag}\n", item.address);
    }
    Ok(text)
}

//! The summary that `git diff` shows for an encrypted file. It holds no value, and no digest of one.

use std::fmt::Write;
use std::path::Path;

use sha2::{Digest, Sha256};

use crate::json;
use crate::store::Repo;

pub fn summary(repo: &Repo, file: &Path) -> String {
    let version = match repo.version_of_file(&repo.cwd.join(file)) {
        Ok(version) => version,
        // A failure would end the whole `git log`. The file's name is a temporary one, and would show as a change.
        Err(error) => {
            return format!(
                "unreadable state: {}\n",
                error
                    .message
                    .replace(&repo.show(&repo.cwd.join(file)), "the file")
            );
        }
    };
    let mut text = format!("lineage {}\nserial {}\n", version.lineage, version.serial);
    let envelope = version.sealed.as_ref().map(|sealed| &sealed.envelope);
    text.extend(
        envelope
            .iter()
            .flat_map(|envelope| envelope.recipients().names())
            .map(|name| format!("recipient {name:.72}\n")),
    );
    // Both texts have one shape, and an item's ciphertext changes when the item does.
    let (plain, sealed) = (
        version.parts(),
        envelope.map(|envelope| crate::state::Parts::of(&envelope.text)),
    );
    let mut ciphertexts = sealed
        .iter()
        .flat_map(|parts| parts.instances().chain(&parts.outputs));
    for item in plain.instances().chain(&plain.outputs) {
        let compact = ciphertexts
            .next()
            .and_then(|item| json::reformat(item.text, &json::Layout::indented("")).ok());
        let tag: String = compact
            .iter()
            .flat_map(|text| Sha256::digest(text).into_iter().take(4))
            .map(|byte| format!("{byte:02x}"))
            .collect();
        let _ = writeln!(text, "{} {tag}", item.address);
    }
    text
}

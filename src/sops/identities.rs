//! The user's age keys, from every place in which sops looks.
//!
//! Keys at hand come first. One that needs a command, a plugin or a passphrase is used only when they fail, and asks
//! once.

use std::collections::BTreeSet;
use std::io::Read;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex, OnceLock};

use age::armor::ArmoredReader;
use age::cli_common::UiCallbacks;
use age::{Callbacks, Decryptor, IdentityFile};
use zeroize::Zeroizing;

use super::metadata::AgeEntry;
use super::shamir::Share;
use crate::error::{Context, Result, error};
use crate::threads::{Memo, lock};
use crate::{env, fs};

type Keys = Vec<Box<dyn age::Identity + Send + Sync>>;
/// A source's name and content.
type Source = (String, Zeroizing<Vec<u8>>);

#[derive(Default)]
pub struct Identities {
    sources: OnceLock<Vec<Source>>,
    at_hand: OnceLock<Keys>,
    interactive: OnceLock<Keys>,
    /// From commands and SSH keys, by recipient.
    particular: Memo<String, Arc<Keys>>,
    /// Held while a key may be speaking to the user.
    terminal: Mutex<()>,
    problems: Mutex<BTreeSet<String>>,
}

pub fn default_key_file() -> Option<PathBuf> {
    let mut config = ".config";
    if cfg!(target_os = "macos") {
        config = "Library/Application Support";
    }
    let named = env::var("XDG_CONFIG_HOME").map(PathBuf::from);
    let dir = named.or_else(|| env::in_home(config))?;
    Some(dir.join("sops/age/keys.txt"))
}

fn is_encrypted(content: &[u8]) -> bool {
    content.starts_with(b"age-encryption.org/")
        || content.trim_ascii_start().starts_with(b"-----BEGIN AGE")
}

impl Identities {
    pub(super) fn unwrap(&self, entries: &[AgeEntry]) -> Option<Share> {
        let at_hand = self.at_hand.get_or_init(|| self.parse_all(false));
        let unwrap = |one| self.unwrap_with(at_hand, one);
        if let Some(secret) = entries.iter().find_map(unwrap) {
            return Some(secret);
        }
        let _terminal = lock(&self.terminal);
        let by_particular =
            |one: &AgeEntry| self.unwrap_with(&self.particular(&one.recipient), one);
        let asking = || self.interactive.get_or_init(|| self.parse_all(true));
        let is_native = |one: &&AgeEntry| !one.recipient.starts_with("ssh-");
        let mut native = entries.iter().filter(is_native);
        let found = entries.iter().find_map(by_particular);
        found.or_else(|| native.find_map(|one| self.unwrap_with(asking(), one)))
    }

    /// The public keys of the age keys at hand.
    pub fn public_keys(&self) -> Vec<String> {
        let sources = self.sources().iter();
        let texts = sources.filter_map(|(_, content)| fs::decode(content.to_vec()).ok());
        let mut public = Vec::new();
        for text in texts {
            let files = words(&text).flat_map(|word| IdentityFile::from_buffer(word.as_bytes()));
            for file in files {
                let _ = file.write_recipients_file(&mut public);
            }
        }
        let public = String::from_utf8_lossy(&public);
        public.lines().map(String::from).collect()
    }

    /// Whether the user has set any key up, usable or not.
    pub fn exist(&self) -> bool {
        !self.sources().is_empty() || env::var("SOPS_AGE_KEY_CMD").is_some()
    }

    /// Why no key served.
    pub(super) fn problems(&self) -> Vec<String> {
        let names = Vec::from_iter(self.sources().iter().map(|(name, _)| name.as_str()));
        let tried = match names.len() {
            0 => "no age key was found".into(),
            _ => format!("no age key in {} matches", names.join(" or ")),
        };
        let problems = lock(&self.problems).clone();
        std::iter::once(tried).chain(problems).collect()
    }

    fn noting<T>(&self, result: Result<T>) -> Option<T> {
        let noted = result.map_err(|error| lock(&self.problems).insert(error.message));
        noted.ok()
    }

    fn unwrap_with(&self, keys: &Keys, entry: &AgeEntry) -> Option<Share> {
        keys.iter().find_map(|key| {
            let decryptor =
                Decryptor::new_buffered(ArmoredReader::new(entry.enc.as_bytes())).ok()?;
            let reader = match decryptor.decrypt(std::iter::once(&**key as &dyn age::Identity)) {
                Err(age::DecryptError::NoMatchingKeys) => return None,
                result => self.noting(result.context("an age key failed"))?,
            };
            let mut secret = Share::default();
            reader.take(64).read_to_end(&mut secret).ok()?;
            Some(secret)
        })
    }

    fn sources(&self) -> &[Source] {
        self.sources.get_or_init(|| {
            let variable = env::var("SOPS_AGE_KEY")
                .map(|text| ("SOPS_AGE_KEY".into(), Zeroizing::new(text.into())));
            let named = env::var("SOPS_AGE_KEY_FILE").map(PathBuf::from);
            let usual = default_key_file().filter(|file| fs::present(file));
            let files = named.into_iter().chain(usual);
            let files = files.filter_map(|file| self.noting(read(file)));
            variable.into_iter().chain(files).collect()
        })
    }

    fn parse_all(&self, interactive: bool) -> Keys {
        let keys = |source| self.parse(source, interactive);
        self.sources().iter().flat_map(keys).collect()
    }

    /// The keys at hand in a source, or else its plugins and what its passphrase protects.
    fn parse(&self, (name, content): &Source, interactive: bool) -> Keys {
        let unlock = || {
            let decryptor = Decryptor::new(ArmoredReader::new(content.as_slice())).context(name)?;
            let locked = age::encrypted::EncryptedIdentity::new(decryptor, UiCallbacks, None);
            let locked =
                locked.ok_or_else(|| error!("{name} is encrypted, but not with a passphrase"))?;
            let file = locked.decrypt(Some(name)).context(name)?;
            file.into_identities().context(name)
        };
        if is_encrypted(content) {
            let keys = interactive.then(|| self.noting(unlock()));
            return keys.flatten().unwrap_or_default();
        }
        let text = fs::decode(content.to_vec()).map_err(|error| error.within(name));
        let text = Zeroizing::new(self.noting(text).unwrap_or_default());
        let key = |word: &str| {
            let file = IdentityFile::from_buffer(word.as_bytes())
                .map_err(|_| error!("{name} has a line that is not an age key"))?;
            let file = file.with_callbacks(UiCallbacks);
            file.into_identities().context(name)
        };
        let words = words(&text).filter(|word| word.starts_with("AGE-PLUGIN-") == interactive);
        let keys = words.filter_map(|word| self.noting(key(word)));
        keys.flatten().collect()
    }

    fn particular(&self, recipient: &str) -> Arc<Keys> {
        self.particular.get(recipient.into(), || {
            let output = |variable| self.noting(run(variable, env::var(variable)?, recipient));
            if !recipient.starts_with("ssh-") {
                let keys = output("SOPS_AGE_KEY_CMD")
                    .map(|source| [false, true].map(|kind| self.parse(&source, kind)));
                return Arc::new(keys.into_iter().flatten().flatten().collect());
            }
            let defaults = [".ssh/id_ed25519", ".ssh/id_rsa"].map(env::in_home);
            let defaults = defaults.into_iter().flatten().filter(|file| file.exists());
            let named = env::var("SOPS_AGE_SSH_PRIVATE_KEY_FILE").map(PathBuf::from);
            let files = named.into_iter().chain(defaults);
            let command = std::iter::once_with(|| output("SOPS_AGE_SSH_PRIVATE_KEY_CMD")).flatten();
            let files = files.filter_map(|file| self.noting(read(file)));
            let mut sources = files.chain(command);
            let key = sources.find_map(|source| self.noting(ssh_key(&source, recipient))?);
            Arc::new(key.into_iter().collect())
        })
    }
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    let lines = text.lines().filter(|it| !it.trim_start().starts_with('#'));
    lines.flat_map(str::split_whitespace)
}

fn read(path: PathBuf) -> Result<Source> {
    let mut content = Zeroizing::new(Vec::new());
    let read = std::fs::File::open(&path)
        .and_then(|file| file.take(fs::CONFIG_LIMIT).read_to_end(&mut content));
    // The variable may hold the key itself by mistake.
    let name = Some(path.display().to_string())
        .filter(|name| !name.contains("AGE-SECRET-KEY"))
        .unwrap_or_else(|| "the key file".into());
    read.context(format_args!("cannot read {name}"))?;
    Ok((name, content))
}

fn run(variable: &str, line: &str, recipient: &str) -> Result<Source> {
    let words = shell_words::split(line).context(variable)?;
    let blank = || error!("{variable} is blank");
    let (program, args) = words.split_first().ok_or_else(blank)?;
    let mut command = Command::new(program);
    command.args(args).env("SOPS_AGE_RECIPIENT", recipient);
    command.stdin(Stdio::inherit()).stderr(Stdio::inherit());
    let output = command.output();
    let output = output.context(format_args!("cannot run {variable}"))?;
    if output.status.success() {
        Ok((variable.into(), output.stdout.into()))
    } else {
        Err(error!("{variable} failed ({})", output.status))
    }
}

/// The SSH key in a source, if it is the recipient's.
#[expect(deprecated, reason = "age marks SSH keys so, and sops users have them")]
fn ssh_key(
    (name, content): &Source,
    recipient: &str,
) -> Result<Option<Box<dyn age::Identity + Send + Sync>>> {
    use age::ssh::{Identity, Recipient};
    let text = Zeroizing::new(fs::decode(content.to_vec())?);
    let key = Identity::from_buffer(text.as_bytes(), Some(name.clone()))
        .map_err(|_| error!("{name} is not an SSH private key"))?;
    let public = Recipient::try_from(key.clone());
    if !public.is_ok_and(|public| recipient.starts_with(&public.to_string())) {
        return Ok(None);
    }
    let Identity::Encrypted(locked) = key else {
        return Ok(Some(Box::new(key)));
    };
    let passphrase = UiCallbacks.request_passphrase(&format!("Passphrase for {name}"));
    let passphrase =
        passphrase.ok_or_else(|| error!("{name} needs a passphrase, and there is no terminal"))?;
    let key = locked.decrypt(passphrase).context(name)?;
    Ok(Some(Box::new(Identity::from(key))))
}

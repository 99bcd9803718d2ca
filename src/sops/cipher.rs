//! One value: `ENC[AES256_GCM,data:…,iv:…,tag:…,type:…]`. Every encryption draws a fresh random nonce.

use aes_gcm::aead::consts::U32;
use aes_gcm::aes::Aes256;
use aes_gcm::{AeadInOut, Aes256Gcm, AesGcm, KeyInit};
use base64::Engine;
use base64::engine::Simd;
use base64::engine::general_purpose::{PAD, STANDARD};
use zeroize::Zeroizing;

use crate::error::{Context, Result};

pub type DataKey = Zeroizing<[u8; 32]>;

const PREFIX: &str = "ENC[AES256_GCM,data:";
const NONCE: usize = 32;
/// Nonces are drawn this many at a time, since a system call costs more than a short value's encryption.
const NONCE_BATCH: usize = 128;

pub fn random(bytes: &mut [u8]) -> Result<()> {
    getrandom::fill(bytes).context("cannot get random bytes")
}

pub struct Cipher {
    key: DataKey,
    gcm: AesGcm<Aes256, U32>,
    base64: Simd,
    nonces: Vec<[u8; NONCE]>,
    buffer: Vec<u8>,
}

impl Cipher {
    pub fn new(key: &DataKey) -> Self {
        let gcm = AesGcm::new((&**key).into());
        Self {
            key: key.clone(),
            gcm,
            base64: Simd::standard(PAD),
            nonces: Vec::new(),
            buffer: Vec::new(),
        }
    }

    /// Appends the encrypted form, without quotes.
    pub fn encrypt(
        &mut self,
        out: &mut Vec<u8>,
        plaintext: &[u8],
        aad: &[u8],
        kind: &str,
    ) -> Result<()> {
        let nonce = loop {
            if let Some(nonce) = self.nonces.pop() {
                break nonce;
            }
            let mut fresh = vec![[0; NONCE]; NONCE_BATCH];
            random(fresh.as_flattened_mut())?;
            self.nonces = fresh;
        };
        self.buffer.clear();
        self.buffer.extend_from_slice(plaintext);
        let (nonce_bytes, buffer) = (nonce.into(), self.buffer.as_mut_slice().into());
        let tag = self.gcm.encrypt_inout_detached(&nonce_bytes, aad, buffer);
        let tag = tag.context("cannot encrypt")?;
        let data = &self.buffer[..];
        for (label, bytes) in [(PREFIX, data), (",iv:", &nonce), (",tag:", &tag)] {
            out.extend_from_slice(label.as_bytes());
            let start = out.len();
            out.resize(start + bytes.len().div_ceil(3) * 4, 0);
            let encoded = self.base64.encode_slice(bytes, &mut out[start..]);
            encoded.context("cannot encode")?;
        }
        [",type:", kind, "]"]
            .iter()
            .for_each(|part| out.extend_from_slice(part.as_bytes()));
        Ok(())
    }

    pub fn encrypt_text(&mut self, plaintext: &str, aad: &str) -> Result<String> {
        let mut out = Vec::new();
        self.encrypt(&mut out, plaintext.as_bytes(), aad.as_bytes(), "str")?;
        String::from_utf8(out).context("cannot encode")
    }

    /// The plaintext and its type, or `None` if the text is malformed or not authentic.
    pub fn decrypt<'t>(&mut self, text: &'t str, aad: &[u8]) -> Option<(&[u8], &'t str)> {
        let field = |text: &'t str, label: &str, end: u8| {
            let rest = text.strip_prefix(label)?;
            Some(rest.split_at(memchr::memchr(end, rest.as_bytes())?))
        };
        let (data, rest) = field(text, PREFIX, b',')?;
        let (nonce_text, rest) = field(rest, ",iv:", b',')?;
        let (tag_text, rest) = field(rest, ",tag:", b',')?;
        let (kind, _) = field(rest, ",type:", b']')?;
        let (mut nonce, mut tag) = ([0; NONCE + 1], [0; 18]);
        let length = STANDARD.decode_slice(nonce_text, &mut nonce).ok()?;
        let nonce = &nonce[..length];
        let length = STANDARD.decode_slice(tag_text, &mut tag).ok()?;
        let tag = tag[..length].try_into().ok()?;
        self.buffer.clear();
        self.base64.decode_vec(data, &mut self.buffer).ok()?;
        let buffer = self.buffer.as_mut_slice().into();
        match nonce.try_into() {
            Ok(nonce) => self.gcm.decrypt_inout_detached(nonce, aad, buffer, tag),
            // Other writers use GCM's usual 12 bytes, which sops reads too.
            Err(_) => {
                let short = Aes256Gcm::new((&*self.key).into());
                short.decrypt_inout_detached(nonce.try_into().ok()?, aad, buffer, tag)
            }
        }
        .ok()?;
        Some((&self.buffer, kind))
    }
}

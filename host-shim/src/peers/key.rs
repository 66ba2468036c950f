//! The key that the proxies share. It encrypts their choices, so that Redis cannot read them.

use std::fs;
use std::io::Write;
use std::path::Path;
use std::sync::LazyLock;

use anyhow::{Context, Result, ensure};
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce};
use ring::digest::{SHA256, digest};
use ring::hkdf::{HKDF_SHA256, Prk, Salt};
use warmpath_core::config::Secret;

use crate::system::users::TrustedUsers;
use crate::system::{files, secret};

/// Anyone who can read Redis can try keys offline.
const MIN_KEY_BYTES: usize = 16;
const SALT_BYTES: usize = 24;

/// A key for this process alone, if its user has no home directory, as in a container.
static OWN: LazyLock<Key> = LazyLock::new(|| Key::of(&random::<32>()));

#[derive(Clone)]
pub struct Key {
    secret: Prk,
    /// Identifies the key without revealing it.
    pub id: u64,
}

impl Key {
    pub fn read(named: &Secret) -> Result<Self> {
        Self::read_as(named, "peers.key")
    }

    /// `label` is what errors call the key.
    pub fn read_as(named: &Secret, label: &str) -> Result<Self> {
        let text = secret::read(named, label)?;
        ensure!(
            text.len() >= MIN_KEY_BYTES,
            "{label} is shorter than {MIN_KEY_BYTES} bytes; make one with `openssl rand -hex 32`"
        );
        Ok(Self::of(text.as_bytes()))
    }

    /// The key that the configuration names, or else this user's key on this machine.
    pub fn load(named: Option<&Secret>) -> Result<Self> {
        if let Some(named) = named {
            return Self::read(named);
        }
        let directory = files::user_directory("XDG_STATE_HOME", ".local/state");
        match directory.and_then(|directory| key_file(&directory.join("peers.key"))) {
            Ok(file) => Self::read(&file),
            Err(_) => Ok(OWN.clone()),
        }
    }

    /// The key in a file, which is created if it does not exist.
    pub fn in_file(path: &Path) -> Result<Self> {
        Self::read_as(&key_file(path)?, "key")
    }

    fn of(secret: &[u8]) -> Self {
        let digest = digest(&SHA256, &[b"warmpath key id", secret].concat());
        Self {
            secret: Salt::new(HKDF_SHA256, b"warmpath peers").extract(secret),
            id: u64::from_le_bytes(std::array::from_fn(|index| digest.as_ref()[index])),
        }
    }

    /// A random salt, and then `bytes` encrypted for `stream`.
    pub fn encrypt(&self, stream: &str, mut bytes: Vec<u8>) -> Vec<u8> {
        let salt = random::<SALT_BYTES>();
        let (cipher, nonce) = self.cipher(&salt);
        cipher
            .seal_in_place_append_tag(nonce, Aad::from(stream), &mut bytes)
            .expect("an update is far below the cipher's limit");
        [&salt[..], &bytes].concat()
    }

    /// `None` for what was encrypted with another key or for another stream, or has been changed.
    pub fn decrypt<'a>(&self, stream: &str, bytes: &'a mut [u8]) -> Option<&'a [u8]> {
        let (salt, bytes) = bytes.split_at_mut_checked(SALT_BYTES)?;
        let (cipher, nonce) = self.cipher(salt);
        Some(cipher.open_in_place(nonce, Aad::from(stream), bytes).ok()?)
    }

    /// A hash that only those with the key can compute.
    pub fn hash(&self, input: &[u8]) -> [u8; 16] {
        // The label is longer than a salt, so no hash is part of a cipher's key.
        let (info, mut hash) = ([b"warmpath keyed hash of the input", input], [0; 32]);
        let expanded = self.secret.expand(&info, HKDF_SHA256);
        expanded
            .and_then(|it| it.fill(&mut hash))
            .expect("a hash is far below HKDF's limit");
        std::array::from_fn(|index| hash[index])
    }

    /// Derives a key for each entry, so that no nonce repeats however long the shared key is used.
    fn cipher(&self, salt: &[u8]) -> (LessSafeKey, Nonce) {
        let info = [salt];
        let key = self.secret.expand(&info, &CHACHA20_POLY1305);
        let key = key.expect("a key is far below HKDF's limit");
        let nonce = Nonce::assume_unique_for_key([0; NONCE_LEN]);
        (LessSafeKey::new(key.into()), nonce)
    }
}

/// A key file, which is created if it does not exist.
fn key_file(path: &Path) -> Result<Secret> {
    if !fs::exists(path)? {
        let mut draft = tempfile::NamedTempFile::new_in(path.with_file_name("."))?;
        let text = String::from_iter(random::<32>().map(|byte| format!("{byte:02x}")));
        writeln!(draft, "{text}")?;
        draft.as_file().sync_all()?;
        // If several proxies start together, all use the first one's file.
        let _ = draft.persist_noclobber(path);
    }
    TrustedUsers::of_this_process().require_control_of(path)?;
    let path = path.to_str().context("the path is not UTF-8")?;
    Ok(Secret::File(path.into()))
}

fn random<const BYTES: usize>() -> [u8; BYTES] {
    let mut bytes = [0; BYTES];
    getrandom::fill(&mut bytes).expect("the system has a source of randomness");
    bytes
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Proxies of different releases compare these ids.
    #[test]
    fn a_keys_id_never_changes() {
        assert_eq!(Key::of(b"one").id, 0x1354_daa0_f56a_53c3);
    }

    /// Stored batch jobs are found by these hashes.
    #[test]
    fn a_hash_depends_on_the_key_and_never_changes() {
        let hash = |key: &[u8]| u128::from_be_bytes(Key::of(key).hash(b"owner"));
        assert_eq!(hash(b"one"), 0x4891_ed61_13e5_d828_b93d_9462_893b_3678);
        assert_ne!(hash(b"two"), hash(b"one"));
    }

    #[test]
    fn an_entry_opens_only_whole_with_its_key_and_in_its_stream() {
        let (key, other) = (Key::of(b"one"), Key::of(b"another"));
        let entry = key.encrypt("a", b"hashes".into());
        assert_ne!(entry, key.encrypt("a", b"hashes".into()));
        assert_eq!(
            Key::of(b"one").decrypt("a", &mut entry.clone()),
            Some(&b"hashes"[..])
        );
        assert_eq!(other.decrypt("a", &mut entry.clone()), None);
        assert_eq!(key.decrypt("b", &mut entry.clone()), None);
        for index in 0..entry.len() {
            let mut changed = entry.clone();
            changed[index] ^= 1;
            assert_eq!(key.decrypt("a", &mut changed), None);
            assert_eq!(key.decrypt("a", &mut entry.clone()[..index]), None);
        }
    }
}

//! The key under which the database's secret values are sealed. It lives outside the database's folder, so that a
//! backup of that folder holds none of them.
//!
//! ```text
//! key id (8) | salt (32) | AES-256-GCM ciphertext and tag
//! ```
//!
//! Each value has a key of its own, derived from the master key and the salt.

use std::path::Path;

use aws_lc_rs::aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
use aws_lc_rs::hmac;
use cloister_identity::{keyfile, random};
use serde::Serialize;
use serde::de::DeserializeOwned;
use zeroize::Zeroizing;

use crate::Error;

const PREFIX: &str = "cloister-master-key-1:";

pub struct MasterKey(hmac::Key);

/// A value that only the master key opens, and only in the context that it was sealed in.
#[derive(Clone)]
pub struct Sealed(pub Vec<u8>);

impl MasterKey {
    /// The key in `path`, which is made if there is none.
    pub fn load(path: &Path, database_folder: &Path) -> Result<Self, Error> {
        let real = |path: &Path| path.canonicalize().ok();
        let absolute = std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
        let nearest = absolute.ancestors().find_map(real);
        if nearest.zip(real(database_folder)).is_some_and(|(key, database)| key.starts_with(database)) {
            return Err(Error::MasterKey(absolute, "a backup of the database's folder would hold it; move it out"));
        }
        let new = || Ok(format!("{PREFIX}{}\n", hex::encode(random::<32>())).into_bytes());
        let contents = keyfile::read_or_make(&absolute, new)?;
        let text = cloister_attestation::decode_text(&contents);
        let mut key = Zeroizing::new([0; 32]);
        match text.as_ref().and_then(|text| text.trim().strip_prefix(PREFIX)) {
            Some(digits) if hex::decode_to_slice(digits, &mut *key).is_ok() => Ok(Self::new(&key)),
            _ => Err(Error::MasterKey(
                absolute,
                "it is damaged, or from a newer Cloister; restore it from its copy, or upgrade",
            )),
        }
    }

    fn new(key: &[u8; 32]) -> Self {
        Self(hmac::Key::new(hmac::HMAC_SHA256, key))
    }

    /// A key that needs both this one and `secrets`.
    pub fn derive(&self, purpose: &str, secrets: &[u8]) -> Self {
        Self::new(&Zeroizing::new(self.code(purpose, secrets)))
    }

    /// `context` says what the value is, whose it is and on what terms it is kept. It is not stored.
    pub fn seal(&self, context: &impl Serialize, value: &[u8]) -> Sealed {
        let (salt, mut body) = (random::<32>(), value.to_vec());
        let (key, nonce, context) = self.cipher(&salt, context);
        let tag = key.seal_in_place_separate_tag(nonce, context, &mut body).expect("values are far below 64 GiB");
        Sealed([&self.id()[..], &salt, &body, tag.as_ref()].concat())
    }

    pub fn open(&self, context: &impl Serialize, sealed: &Sealed) -> Result<Zeroizing<Vec<u8>>, Error> {
        let rest = sealed.0.strip_prefix(&self.id()).ok_or(Error::WrongMasterKey)?;
        let (salt, body) = rest.split_first_chunk().ok_or(Error::Damaged)?;
        let ((key, nonce, context), mut value) = (self.cipher(salt, context), Zeroizing::new(body.to_vec()));
        let length = key.open_in_place(nonce, context, &mut value).map_err(|_| Error::Damaged)?.len();
        value.truncate(length);
        Ok(value)
    }

    pub fn seal_json(&self, context: &impl Serialize, value: &impl Serialize) -> Sealed {
        self.seal(context, &Zeroizing::new(serde_json::to_vec(value).expect("what is stored has only string keys")))
    }

    pub fn open_json<T: DeserializeOwned>(&self, context: &impl Serialize, sealed: &Sealed) -> Result<T, Error> {
        serde_json::from_slice(&self.open(context, sealed)?).map_err(|_| Error::Damaged)
    }

    /// What every value sealed under this key starts with.
    pub fn id(&self) -> [u8; 8] {
        self.code("id", &[])
    }

    /// The first bytes of an HMAC that only this key's holder can make. No `purpose` may hold a zero byte.
    pub fn code<const N: usize>(&self, purpose: &str, message: &[u8]) -> [u8; N] {
        let code = hmac::sign(&self.0, &[purpose.as_bytes(), b"\0", message].concat());
        *code.as_ref().first_chunk().expect("HMAC-SHA256 gives 32 bytes")
    }

    fn cipher(&self, salt: &[u8; 32], context: &impl Serialize) -> (LessSafeKey, Nonce, Aad<Vec<u8>>) {
        let key = Zeroizing::new(self.code::<32>("seal", salt));
        let key = LessSafeKey::new(UnboundKey::new(&AES_256_GCM, &*key).expect("the key has 32 bytes"));
        let context = serde_json::to_vec(context).expect("contexts have only string keys");
        (key, Nonce::assume_unique_for_key([0; 12]), Aad::from(context))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_opens_only_whole_under_its_key_and_in_its_context() {
        let (key, context) = (MasterKey::new(&[1; 32]), ("secret", "acme"));
        let sealed = key.seal(&context, b"value");
        assert_eq!(**key.open(&context, &sealed).unwrap(), *b"value");
        assert_ne!(key.seal(&context, b"value").0[40..], sealed.0[40..]);
        assert!(matches!(MasterKey::new(&[2; 32]).open(&context, &sealed), Err(Error::WrongMasterKey)));
        assert!(matches!(key.open(&("secret", "other"), &sealed), Err(Error::Damaged)));
        for position in 0..sealed.0.len() {
            let mut changed = sealed.clone();
            changed.0[position] ^= 1;
            assert!(key.open(&context, &changed).is_err());
            assert!(key.open(&context, &Sealed(sealed.0[..position].to_vec())).is_err());
        }
    }

    #[test]
    fn the_key_is_kept_out_of_the_databases_folder() {
        let home = tempfile::tempdir().unwrap();
        let database = home.path().join("verifier");
        std::fs::create_dir(&database).unwrap();
        let load = |name| MasterKey::load(&home.path().join(name), &database).map(|key| key.id());
        assert_eq!(load("master.key").unwrap(), load("master.key").unwrap());
        assert!(load("verifier/keys/master.key").unwrap_err().to_string().contains("move it out"));
        assert_eq!(database.read_dir().unwrap().count(), 0);
    }
}

//! Statements that a DID has signed.

use std::ops::Deref;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{Blob, Did, Digest, Hashed, SigningKey};

/// Something that can be signed.
pub trait Statement: Serialize + DeserializeOwned {
    /// Signed with the body, so that one kind of statement cannot pass for another.
    const KIND: &'static str;
}

/// A statement and its signature. Nothing in it is trusted until [`Signed::verify`].
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(bound = "T: DeserializeOwned", deny_unknown_fields)]
pub struct Signed<T> {
    by: Did,
    body: Hashed<T>,
    signature: Blob,
}

/// A statement whose signer was the expected one.
#[derive(Clone, Copy, Debug)]
pub struct Verified<'a, T>(&'a T);

#[derive(Debug, thiserror::Error)]
#[error("the {kind} was not signed by {expected}")]
pub struct Forged {
    kind: &'static str,
    expected: Did,
}

impl<T: Statement> Signed<T> {
    pub fn new(statement: T, key: &SigningKey) -> Self {
        let body = Hashed::new(statement);
        Self { by: key.did(), signature: Blob(key.sign(&message(&body))), body }
    }

    pub fn verify(&self, signer: &Did) -> Result<Verified<'_, T>, Forged> {
        if self.by == *signer && signer.signed(&message(&self.body), self.signature.as_ref()) {
            Ok(Verified(&self.body))
        } else {
            Err(Forged { kind: T::KIND, expected: *signer })
        }
    }

    /// Who it says signed it, for finding out whether that party is trusted.
    pub fn alleged_signer(&self) -> Did {
        self.by
    }

    /// Names the statement and its signer.
    pub fn digest(&self) -> Digest {
        Digest::of_parts(&[self.by.public_key(), &message(&self.body)])
    }
}

impl<T> Deref for Verified<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0
    }
}

fn message<T: Statement>(body: &Hashed<T>) -> Vec<u8> {
    [b"cloister/1/", T::KIND.as_bytes(), b"\0", body.bytes()].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Debug, Serialize, Deserialize)]
    struct Order(u32);
    #[derive(Debug, Serialize, Deserialize)]
    struct Refund(u32);

    impl Statement for Order {
        const KIND: &'static str = "order";
    }
    impl Statement for Refund {
        const KIND: &'static str = "refund";
    }

    #[test]
    fn only_the_same_signer_body_and_kind_verify() {
        let (key, stranger) = (SigningKey::generate(), SigningKey::generate().did());
        let json = serde_json::to_string(&Signed::new(Order(7), &key)).unwrap();
        let order = |json: &str| serde_json::from_str::<Signed<Order>>(json).unwrap();

        assert_eq!((*order(&json).verify(&key.did()).unwrap()).0, 7);
        assert!(order(&json).verify(&stranger).is_err());
        assert!(order(&json.replace(":7,", ":8,")).verify(&key.did()).is_err());
        assert!(order(&json.replace(&key.did().to_string(), &stranger.to_string())).verify(&stranger).is_err());
        assert!(serde_json::from_str::<Signed<Refund>>(&json).unwrap().verify(&key.did()).is_err());
    }

    #[test]
    fn a_body_on_two_lines_is_refused() {
        assert!(serde_json::from_str::<Hashed<Vec<u8>>>("[1, 2]").is_ok());
        assert!(serde_json::from_str::<Hashed<Vec<u8>>>("[1,\n2]").is_err());
    }
}

//! What a credential says, once its issuer's signature has been checked.

use serde::de::DeserializeOwned;
use serde_json::Value;

use super::Invalid;
use super::secured::{Opened, check_time, time};
use crate::document::each;

#[derive(Clone, Debug)]
pub struct Claims {
    pub json: Value,
    from: Option<u64>,
    /// The earlier of its own end and its signature's.
    pub until: Option<u64>,
}

impl Claims {
    pub fn read(Opened { json, from, until, .. }: Opened) -> Result<Self, Invalid> {
        let subjects = each(&json["credentialSubject"]);
        if subjects.is_empty() || !subjects.iter().all(Value::is_object) {
            return Err(Invalid::malformed("it has no credentialSubject"));
        }
        let (from, until) = (from.max(time(&json, "validFrom")?), until.into_iter().chain(time(&json, "validUntil")?));
        Ok(Self { json, from, until: until.min() })
    }

    pub fn check_time(&self, now: u64) -> Result<(), Invalid> {
        check_time(self.from, self.until, now)
    }

    pub fn check_type(&self, expected: &'static str) -> Result<(), Invalid> {
        each(&self.json["type"])
            .iter()
            .any(|name| name == expected)
            .then_some(())
            .ok_or(Invalid::WrongType { expected })
    }

    pub fn check_subject(&self, expected: &str) -> Result<(), Invalid> {
        match each(&self.json["credentialSubject"]) {
            [subject] if subject["id"] == expected => Ok(()),
            _ => Err(Invalid::WrongSubject { expected: expected.into() }),
        }
    }

    /// Our own kinds of credential always end.
    pub fn end(&self) -> Result<u64, Invalid> {
        self.until.ok_or_else(|| Invalid::malformed("it has no validUntil"))
    }

    /// The subject's claims, apart from those in `except`.
    pub fn subject<T: DeserializeOwned>(&self, except: &[&str]) -> Result<T, Invalid> {
        let claims = self.json["credentialSubject"].as_object().into_iter().flatten();
        let claims = claims.filter(|(name, _)| !except.contains(&name.as_str()));
        serde_json::from_value(claims.map(|(name, claim)| (name.clone(), claim.clone())).collect())
            .map_err(|fault| Invalid::malformed(format_args!("in its subject, {}", fault.to_string().escape_debug())))
    }
}

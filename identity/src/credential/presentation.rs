//! Credentials that their holder shows to one party, once.

use serde::Serialize;
use serde_json::{Value, json};

use super::secured::{BASE_CONTEXT, PRESENTATION, Secured, check_time, id_of};
use super::{Credential, Format, Invalid, Signer};
use crate::document::each;
use crate::{Document, jcs};

const MAX_CREDENTIALS: usize = 32;

/// Nothing in it is trusted yet. A JWT is held as an `EnvelopedVerifiablePresentation`.
#[derive(Clone, Debug, Serialize)]
#[serde(transparent)]
pub struct Presentation(Secured);

/// Whom a presentation is for. In a JWT these are `nonce` and `aud`.
#[derive(Clone, Copy, Debug)]
pub struct Audience<'a> {
    /// Chosen by the audience, which accepts each once: nothing else makes a presentation fresh.
    pub challenge: &'a str,
    pub domain: &'a str,
}

/// What the expected holder showed to the expected audience.
#[derive(Clone, Debug)]
pub struct Presented(Vec<Credential>);

impl Presentation {
    pub fn sign(
        credentials: &[Credential],
        holder: &Signer,
        Audience { challenge, domain }: Audience,
        format: Format,
        now: u64,
    ) -> Result<Self, Invalid> {
        check_count(credentials.len())?;
        let mut draft = json!({
            "@context": [BASE_CONTEXT],
            "type": [PRESENTATION.name],
            "holder": holder.id(),
            "verifiableCredential": credentials,
        });
        let secured = match format {
            Format::Json => {
                let mut options = holder.proof_options(&PRESENTATION, now);
                (options["challenge"], options["domain"]) = (challenge.into(), domain.into());
                Secured::with_proof(draft, options, holder)
            }
            Format::Jwt => {
                (draft["nonce"], draft["aud"], draft["iat"]) = (challenge.into(), domain.into(), now.into());
                Secured::as_jwt(draft, holder, &PRESENTATION)
            }
        };
        Self::from_json(jcs::parse(secured.canonical().as_bytes())?)
    }

    /// Takes what [`jcs::parse`] has read.
    pub fn from_json(json: Value) -> Result<Self, Invalid> {
        let secured = Secured::new(json, &PRESENTATION)?;
        secured.alleged(&PRESENTATION).map(|_| Self(secured))
    }

    pub fn from_jwt(jwt: &str) -> Result<Self, Invalid> {
        Secured::from_jwt(jwt, &PRESENTATION).map(Self)
    }

    pub fn jwt(&self) -> Option<&str> {
        self.0.jwt(&PRESENTATION)
    }

    /// Who it says made it, for finding the document to check it with.
    pub fn alleged_holder(&self) -> Result<String, Invalid> {
        let json = self.0.alleged(&PRESENTATION)?;
        id_of(&json["holder"]).map(Into::into).ok_or_else(|| Invalid::malformed("it names no holder"))
    }

    pub fn verify(&self, holder: &Document, audience: Audience, now: u64) -> Result<Presented, Invalid> {
        let opened = self.0.open(holder, &PRESENTATION)?;
        if opened.challenge != audience.challenge {
            return Err(Invalid::WrongChallenge);
        }
        if !each(&opened.domain).iter().any(|domain| domain == audience.domain) {
            return Err(Invalid::WrongDomain);
        }
        check_time(opened.from, opened.until, now)?;
        let credentials = each(&opened.json["verifiableCredential"]);
        check_count(credentials.len())?;
        credentials.iter().cloned().map(Credential::from_json).collect::<Result<_, _>>().map(Presented)
    }
}

impl Presented {
    /// Anyone can show anyone's credentials: each must still be verified, with the holder as its subject.
    pub fn credentials(&self) -> &[Credential] {
        &self.0
    }
}

fn check_count(count: usize) -> Result<(), Invalid> {
    if count > MAX_CREDENTIALS {
        return Err(Invalid::malformed(format_args!("it holds more than {MAX_CREDENTIALS} credentials")));
    }
    Ok(())
}

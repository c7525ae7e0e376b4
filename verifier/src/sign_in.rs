//! OpenID Connect's code flow, with PKCE.
//!
//! An ID token is taken only from the provider's own token endpoint, over TLS. OpenID Connect Core (3.1.3.7) lets that
//! stand in for its signature, so no key of the provider's is kept here.

use std::path::Path;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use cloister_attestation::{Timestamp, decode_text, parse_settings};
use cloister_identity::Digest;
use reqwest::{Certificate, Client, RequestBuilder, Url, redirect};
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::sync::{OnceCell, Semaphore};

use crate::Error;
use crate::api::{Role, check_owner};

const PATIENCE: Duration = Duration::from_secs(15);
const MAX_ANSWER: usize = 256 << 10;
/// Anyone can ask to sign in, and each attempt is a request to the provider.
const MAX_AT_ONCE: usize = 16;

/// An identity provider, and who gets which role by its word.
pub struct Provider {
    settings: Settings,
    client: Client,
    endpoints: OnceCell<Endpoints>,
    attempts: Semaphore,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Settings {
    issuer: String,
    client_id: String,
    client_secret: Option<String>,
    /// The console's address, as it is registered with the provider.
    redirect: String,
    scope: Option<String>,
    ca: Option<String>,
    hours: Option<u8>,
    roles: Vec<Rule>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Rule {
    claim: String,
    value: String,
    owner: String,
    role: Role,
}

#[derive(Deserialize)]
struct Endpoints {
    issuer: String,
    authorization_endpoint: String,
    token_endpoint: String,
}

/// An authorization request, but for its `state`, `nonce` and `code_challenge`.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Start {
    pub url: String,
}

pub(crate) struct Person {
    pub name: String,
    pub owner: String,
    pub role: Role,
    pub until: Timestamp,
}

impl Provider {
    /// Reads a TOML file of settings. The provider is first asked when someone signs in.
    pub fn load(path: &Path) -> Result<Self, Error> {
        let unusable = |why: &dyn std::fmt::Display| Error::SignInSettings(format!("{}: {why}", path.display()));
        let read = |path: &Path| {
            std::fs::read(path).map_err(|cause| unusable(&format!("cannot read {}: {cause}", path.display())))
        };
        let settings: Settings = parse_settings(&read(path)?).map_err(|error| unusable(&error))?;
        if !is_https(&settings.issuer) || !is_https(&settings.redirect) {
            return Err(unusable(&"issuer and redirect must be https:// URLs"));
        } else if settings.hours.is_some_and(|hours| !(1..=24).contains(&hours)) {
            return Err(unusable(&"a session lasts from 1 to 24 hours"));
        }
        settings.roles.iter().try_for_each(|rule| check_owner(&rule.owner)).map_err(|cause| unusable(&cause))?;
        let mut client = Client::builder().redirect(redirect::Policy::none()).timeout(PATIENCE).https_only(true);
        if let Some(ca) = &settings.ca {
            let pem = read(&path.with_file_name(ca))?;
            let authorities = Certificate::from_pem_bundle(decode_text(&pem).unwrap_or_default().as_bytes());
            let authorities = authorities.ok().filter(|found| !found.is_empty());
            client = client.tls_certs_only(authorities.ok_or_else(|| unusable(&"its ca is not PEM"))?);
        }
        let client = client.build().map_err(|cause| unusable(&cause))?;
        Ok(Self { settings, client, endpoints: OnceCell::new(), attempts: Semaphore::new(MAX_AT_ONCE) })
    }

    pub(crate) async fn start(&self) -> Result<Start, Error> {
        let Settings { client_id, redirect, scope, .. } = &self.settings;
        let parameters = [
            ("response_type", "code"),
            ("client_id", client_id),
            ("redirect_uri", redirect),
            ("scope", scope.as_deref().unwrap_or("openid email profile")),
            ("code_challenge_method", "S256"),
        ];
        let url = Url::parse_with_params(&self.endpoints().await?.authorization_endpoint, parameters);
        Ok(Start { url: url.map_err(|_| failed("the provider's address is no URL"))?.into() })
    }

    pub(crate) async fn finish(&self, code: &str, code_verifier: &str, now: Timestamp) -> Result<Person, Error> {
        let Settings { client_id, client_secret, redirect, .. } = &self.settings;
        let form = [
            ("grant_type", "authorization_code"),
            ("code", code),
            ("code_verifier", code_verifier),
            ("redirect_uri", redirect),
            ("client_id", client_id),
        ];
        let request = self.client.post(&self.endpoints().await?.token_endpoint);
        let request = request.header("content-type", "application/x-www-form-urlencoded");
        let mut request = request.body(serde_urlencoded::to_string(form).expect("the form is flat"));
        if let Some(secret) = client_secret {
            let encoded = |text| serde_urlencoded::to_string([("", text)]).expect("the form is flat").split_off(1);
            request = request.basic_auth(encoded(client_id), Some(encoded(secret)));
        }
        let answer: Value = self.ask(request).await?;
        let payload = answer["id_token"].as_str().and_then(|token| token.split('.').nth(1));
        let claims = payload.and_then(|it| serde_json::from_slice(&BASE64_URL_SAFE_NO_PAD.decode(it).ok()?).ok());
        let nonce = BASE64_URL_SAFE_NO_PAD.encode(Digest::of(code_verifier.as_bytes()).0);
        self.settings.admit(&claims.ok_or_else(|| failed("the provider gave no ID token"))?, &nonce, now)
    }

    async fn endpoints(&self) -> Result<&Endpoints, Error> {
        let discover = async || {
            let url = format!("{}/.well-known/openid-configuration", self.settings.issuer.trim_end_matches('/'));
            let found: Endpoints = self.ask(self.client.get(url)).await?;
            let fits = found.issuer == self.settings.issuer && is_https(&found.authorization_endpoint);
            if fits { Ok(found) } else { Err(failed("the provider names another issuer, or an address without TLS")) }
        };
        self.endpoints.get_or_try_init(discover).await
    }

    async fn ask<T: DeserializeOwned>(&self, request: RequestBuilder) -> Result<T, Error> {
        let _place = self.attempts.try_acquire().map_err(|_| Error::Busy(format!("{MAX_AT_ONCE} sign-ins at once")))?;
        let unreachable = |_| failed("the provider cannot be reached; its operator can check the issuer and the ca");
        let response = request.send().await.map_err(unreachable)?;
        if !response.status().is_success() {
            return Err(failed(&format!(
                "the provider answered with status {}; try again",
                response.status().as_u16()
            )));
        }
        let body = crate::read_at_most(response, MAX_ANSWER).await.map_err(unreachable)?;
        let body = body.ok_or_else(|| failed("the provider's answer is too long"))?;
        serde_json::from_slice(&body).map_err(|_| failed("the provider's answer is not what OpenID Connect defines"))
    }
}

impl Settings {
    /// The first rule that fits gives the role.
    fn admit(&self, claims: &Value, nonce: &str, now: Timestamp) -> Result<Person, Error> {
        let holds = |claim: &str, wanted: &str| match &claims[claim] {
            Value::Array(values) => values.iter().any(|value| value == wanted),
            value => value == wanted,
        };
        let is_ours_alone = claims["aud"].as_array().is_none_or(|all| all.len() == 1) && claims["azp"].is_null();
        let is_genuine = claims["iss"] == self.issuer.as_str()
            && holds("aud", &self.client_id)
            && (is_ours_alone || claims["azp"] == self.client_id.as_str())
            && claims["nonce"] == nonce
            && claims["exp"].as_f64().is_some_and(|end| (now.unix() as f64) < end);
        let subject = claims["sub"].as_str().filter(|_| is_genuine);
        let subject =
            subject.ok_or_else(|| failed("the ID token is not for this sign-in, or has expired; try again"))?;
        // Many providers let people type in any address.
        let has_own_email = claims["email_verified"] == true;
        let fits = |rule: &&Rule| holds(&rule.claim, &rule.value) && (rule.claim != "email" || has_own_email);
        let rule = self.roles.iter().find(fits).ok_or_else(|| failed("you have no role here; ask the operator"))?;
        let name = claims["email"].as_str().filter(|_| has_own_email).unwrap_or(subject);
        Ok(Person {
            name: name.chars().filter(|character| !character.is_control()).take(200).collect(),
            owner: rule.owner.clone(),
            role: rule.role,
            until: now.plus(i64::from(self.hours.unwrap_or(8)) * 3600),
        })
    }
}

fn is_https(url: &str) -> bool {
    Url::parse(url).is_ok_and(|url| url.scheme() == "https")
}

fn failed(why: &str) -> Error {
    Error::SignIn(why.to_owned())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_id_token_must_be_for_this_client_and_this_sign_in() {
        let settings: Settings = parse_settings(
            b"issuer = 'https://id.test'\nclient_id = 'console'\nredirect = 'https://v.test/console/'\nroles = [
                { claim = 'email', value = 'a@a.test', owner = 'acme', role = 'owner' },
                { claim = 'groups', value = 'audit', owner = 'acme', role = 'auditor' }]",
        )
        .unwrap();
        let role = |changes: Value| {
            let mut claims = json!({
                "iss": "https://id.test", "aud": "console", "sub": "7", "nonce": "n", "exp": 101, "groups": ["x", "audit"],
            });
            claims.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
            settings.admit(&claims, "n", Timestamp::from_unix(100)).map(|person| person.role).ok()
        };
        for good in [json!({}), json!({ "aud": ["console", "b"], "azp": "console" }), json!({ "email": "a@a.test" })] {
            assert_eq!(role(good), Some(Role::Auditor));
        }
        assert_eq!(role(json!({ "email": "a@a.test", "email_verified": true })), Some(Role::Owner));
        for bad in [
            json!({ "iss": "https://id.test/" }),
            json!({ "aud": "other" }),
            json!({ "aud": ["console", "other"] }),
            json!({ "azp": "other" }),
            json!({ "nonce": null }),
            json!({ "exp": 100 }),
            json!({ "sub": null }),
            json!({ "groups": ["auditors"] }),
        ] {
            assert_eq!(role(bad.clone()), None, "{bad}");
        }
    }
}

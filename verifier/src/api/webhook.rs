//! Where an owner is told that a request waits.

use cloister_identity::random;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Caller, call};
use crate::webhook::{Target, Webhook};
use crate::{Error, Verifier};

call!(SetWebhook => WebhookKey, POST "/v1/approvals/webhook", [Owner]);
call!(GetWebhook => Option<String>, GET "/v1/approvals/webhook", [Owner]);
call!(RemoveWebhook => (), POST "/v1/approvals/webhook/remove", [Owner]);

/// From now on, each question's id and expiry are posted to this URL, and nothing else of it.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SetWebhook {
    pub url: String,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct WebhookKey {
    /// This text is the key of each notice's HMAC. It is not given again.
    pub key: String,
}

/// Gives the webhook's URL, if there is one.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct GetWebhook {}

/// No more notices are sent.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RemoveWebhook {}

pub async fn set(verifier: Verifier, caller: Caller, SetWebhook { url }: SetWebhook) -> Result<WebhookKey, Error> {
    Target::find(&url, &verifier.webhook_reach).await?;
    let key = hex::encode(random::<32>());
    verifier.store.set_webhook(caller.owner, Some(Webhook { url, key: key.clone() })).await?;
    Ok(WebhookKey { key })
}

pub async fn get(verifier: Verifier, caller: Caller, _: GetWebhook) -> Result<Option<String>, Error> {
    Ok(verifier.store.webhook(caller.owner).await?.map(|webhook| webhook.url))
}

pub async fn remove(verifier: Verifier, caller: Caller, _: RemoveWebhook) -> Result<(), Error> {
    verifier.store.set_webhook(caller.owner, None).await
}

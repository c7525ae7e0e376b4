//! `cloister grant`.

use anyhow::{Result, anyhow, ensure};
use cloister_attestation::Timestamp;
use cloister_identity::{Digest, Signed, random};
use cloister_policies::{Effect, Grant, Grantee, PartyName, Scope, Tag};
use cloister_protocol::approval::Issued;
use cloister_verifier::api::{AddGrant, ListGrants, RevokeGrant, StoredGrant};

use crate::values::{expiry, now, when};
use crate::verifier::Desk;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Sign a grant that holds in all your runs, beside their policies' own. Prints its id
    Add(Box<Add>),
    /// Show the grants that have not been revoked
    List,
    /// Take a grant back. A lease that is open can last another minute
    Revoke { id: Digest },
}

#[derive(clap::Args)]
pub struct Add {
    /// The data, such as customer.record, customer.* or customer.card@customer:42
    tag: Tag,
    /// A party's name or URL, an address, *@domain, subject, any-subject or caller
    #[arg(long, value_name = "WHOM", required = true, value_delimiter = ',')]
    to: Vec<Grantee>,
    /// allow, ask or deny. Deny beats ask, and ask beats allow
    #[arg(long, default_value = "allow")]
    effect: Effect,
    /// It holds only under a policy with this purpose
    #[arg(long)]
    purpose: Option<String>,
    /// once for one request, task for the first run that uses it, or standing
    #[arg(long, default_value = "standing")]
    scope: Scope,
    /// When it ends, such as 90d, 2027-01-31 or 2027-01-31T12:00:00Z
    #[arg(long, value_name = "TIME", value_parser = when)]
    expires: Option<Timestamp>,
    /// The most requests that may rest on it, in all runs together
    #[arg(long, value_name = "N")]
    uses: Option<u64>,
}

impl Command {
    pub async fn run(self, desk: &Desk) -> Result<()> {
        match self {
            Self::Add(add) => {
                let grant = Issued(add.grant()?);
                let call = AddGrant { grant: Signed::new(grant, &desk.key().await?) };
                desk.ask(&call, |new| [new.id.to_string()]).await.map(drop)
            }
            Self::List => desk.list(&ListGrants {}, line).await,
            Self::Revoke { id } => desk.tell(&RevokeGrant { id }, "Revoked the grant.").await,
        }
    }
}

impl Add {
    fn grant(self) -> Result<Grant> {
        ensure!(self.expires.is_none_or(|end| now() < end), "--expires is in the past; a date means its start in UTC");
        ensure!(
            self.effect != Effect::Ask || !self.to.contains(&Grantee::Party(PartyName::caller())),
            "output is a stream, which cannot be shown for approval; allow or deny the caller"
        );
        let mut grant = Grant::new(self.effect, self.tag, self.to.into_iter().collect());
        (grant.purpose, grant.scope, grant.uses) = (self.purpose, self.scope, self.uses);
        grant.expires = self.expires.map(|end| end.unix());
        grant.serial = Some(hex::encode(random::<16>()));
        grant.check().map_err(|fault| anyhow!(fault))?;
        Ok(grant)
    }
}

/// What it says, with each of its conditions.
pub fn describe(grant: &Grant) -> String {
    let to: Vec<_> = grant.to.iter().map(ToString::to_string).collect();
    let mut parts = vec![format!("{} {} to {}", grant.effect, grant.tag, to.join(" and "))];
    parts.extend(grant.purpose.iter().map(|purpose| format!("for {purpose:?}")));
    parts.extend((grant.scope == Scope::Task).then(|| "in one run".to_owned()));
    parts.extend(grant.most_uses().map(|most| format!("uses limited to {most}")));
    parts.extend(grant.expires.map(|end| expiry(Some(Timestamp::from_unix(end)))));
    parts.join(", ")
}

fn line(StoredGrant { id, grant, used, .. }: &StoredGrant) -> String {
    let used = grant.most_uses().map(|_| format!(" ({used} used)")).unwrap_or_default();
    format!("{id}  {}{used}", describe(grant))
}

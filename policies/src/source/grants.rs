//! `[allow]`, `[ask]`, `[deny]` and `[[grants]]`.

use std::collections::BTreeSet;

use super::document::Field;
use super::{SourceError, text};
use crate::{Effect, Grant, Grantee, PartyName, Policy, Tag};

pub const DECLARE_IT: &str = "; declare it as [";

/// Each grant with its line, in the file's order.
pub fn all(policy: &Policy, tables: &[Field<'_>]) -> Result<Vec<(usize, Grant)>, SourceError> {
    let mut grants = Vec::new();
    for table in tables {
        let (effect, mut listed) = (table.key.parse::<Effect>().ok(), BTreeSet::new());
        for field in if effect.is_some() { table.dotted_fields()? } else { table.items()? } {
            let grant = match effect {
                Some(effect) => Grant::new(effect, field.parsed_key()?, grantees(policy, &field)?),
                None => in_full(policy, &field)?,
            };
            if effect.is_some() && !listed.insert(grant.tag.clone()) {
                return Err(field.error(format_args!("{} is listed twice; merge the two lists", field.key)));
            }
            grant.check().map_err(|fault| field.error(fault))?;
            if grant.effect == Effect::Ask && grant.to.contains(&Grantee::Party(PartyName::caller())) {
                return Err(
                    field.error("output is a stream, which cannot be shown for approval; allow or deny the caller")
                );
            }
            grants.push((field.line(), grant));
        }
    }
    Ok(grants)
}

fn in_full(policy: &Policy, table: &Field<'_>) -> Result<Grant, SourceError> {
    let (mut grant, mut tag, mut to) = (Grant::new(Effect::Allow, Tag::any(), BTreeSet::new()), None, None);
    for field in table.fields()? {
        match field.key.as_str() {
            "effect" => grant.effect = field.parsed()?,
            "tag" => tag = Some(field.parsed()?),
            "to" => to = Some(grantees(policy, &field)?),
            "purpose" => grant.purpose = Some(field.text()?.to_owned()),
            "scope" => grant.scope = field.parsed()?,
            "uses" => grant.uses = Some(field.number(1..=u32::MAX)?.into()),
            "serial" => grant.serial = Some(field.text()?.to_owned()),
            "expires" => {
                let unclear =
                    || field.error("expires must be a date, or a time with its zone, as in 2031-01-31T17:00:00Z");
                grant.expires = Some(text::unix_time(&field.date()?).ok_or_else(unclear)?);
            }
            _ => return Err(field.unknown("effect, tag, to, purpose, scope, uses, expires and serial")),
        }
    }
    Ok(Grant { tag: table.needs("tag", tag)?, to: table.needs("to", to)?, ..grant })
}

fn grantees(policy: &Policy, list: &Field<'_>) -> Result<BTreeSet<Grantee>, SourceError> {
    let grantee = |item: &Field<'_>| match item.parsed()? {
        Grantee::Party(party) if !policy.declares(&party) => {
            Err(item.error(format_args!("{party} is not a party{DECLARE_IT}parties.{party}]")))
        }
        Grantee::Via(peer, _) if policy.attested_peer(&peer).is_none() => {
            Err(item.error(format_args!("only an attested peer can be held to that{DECLARE_IT}peers.{peer}]")))
        }
        grantee => Ok(grantee),
    };
    list.items()?.iter().map(grantee).collect()
}

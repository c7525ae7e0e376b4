//! Reads a policy file.

mod document;
mod text;

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use http::HeaderName;
use rustls_pki_types::CertificateDer;
use rustls_pki_types::pem::PemObject;

use self::document::Field;
pub use self::text::decode;
use crate::{Address, Party, PartyName, Policy, SecretName, TagPattern};

/// The largest policy file, and the largest CA file.
pub const MAX_SIZE: usize = 1 << 20;

/// Headers that frame or route a request, and so are the gateway's to write.
const RESERVED_HEADERS: [&str; 6] =
    ["connection", "content-length", "host", "proxy-authorization", "transfer-encoding", "upgrade"];

#[derive(Debug, thiserror::Error)]
#[error("line {line}: {message}")]
pub struct SourceError {
    line: usize,
    message: String,
}

type ReadFile<'a> = &'a dyn Fn(&str) -> io::Result<Vec<u8>>;

/// Parses a policy. `read_file` supplies the files that it names, such as a party's `ca`.
pub fn parse(bytes: &[u8], read_file: ReadFile<'_>) -> Result<Policy, SourceError> {
    if bytes.len() > MAX_SIZE {
        return Err(SourceError { line: 1, message: format!("the file is over the limit of {MAX_SIZE} bytes") });
    }
    let source = text::decode(bytes)
        .map_err(|line| SourceError { line, message: "this is not UTF-8 text; save the file as UTF-8".into() })?;
    let root = document::parse(&source)?;
    let mut policy = Policy { purpose: None, parties: BTreeMap::new(), allow: BTreeMap::new() };
    let mut grants = Vec::new();
    for field in Field::root(&source, &root).fields()? {
        match field.key.as_str() {
            "purpose" => policy.purpose = Some(field.text()?.to_owned()),
            "parties" => policy.parties = parties(&field, read_file)?,
            "allow" => grants = field.fields()?,
            _ => return Err(field.unknown("purpose, parties and allow")),
        }
    }
    for grant in grants {
        allow(&mut policy, grant)?;
    }
    Ok(policy)
}

fn parties(table: &Field<'_>, read_file: ReadFile<'_>) -> Result<BTreeMap<PartyName, Party>, SourceError> {
    let mut parties = BTreeMap::<PartyName, Party>::new();
    for field in table.fields()? {
        let name: PartyName = field.parsed_key()?;
        if name == PartyName::caller() {
            return Err(field.error("caller is built in, as whoever starts the run; give this party another name"));
        }
        let party = party(&field, read_file)?;
        if let Some((twin, _)) = parties.iter().find(|(_, other)| other.url == party.url) {
            return Err(
                field.error(format_args!("{name} has the same url as {twin}; merge them, or add path prefixes"))
            );
        }
        parties.insert(name, party);
    }
    Ok(parties)
}

fn party(table: &Field<'_>, read_file: ReadFile<'_>) -> Result<Party, SourceError> {
    let (mut url, mut ca, mut secrets, mut host_may_read) = (None, None, BTreeMap::new(), false);
    for field in table.fields()? {
        match field.key.as_str() {
            "url" => url = Some((field.parsed::<Address>()?, field)),
            "ca" => ca = Some(certificates(&field, read_file)?),
            "secrets" => secrets = field.fields()?.iter().map(secret).collect::<Result<_, _>>()?,
            "host_may_read" => host_may_read = field.flag()?,
            _ => return Err(field.unknown("url, ca, secrets and host_may_read")),
        }
    }
    let (url, at) = url.ok_or_else(|| table.error(format_args!("{} needs a url", table.key)))?;
    if url.origin().host() == "cloister" {
        return Err(at.error("the host name cloister is the supervisor's own; use the party's full name"));
    }
    if !url.origin().is_secure() {
        if !secrets.is_empty() || ca.is_some() {
            return Err(at.error("a party with secrets or a ca needs an https:// url"));
        }
        if !host_may_read {
            return Err(at.error(
                "the host can read and change all that passes to an http:// url; \
                 use https://, or accept this with host_may_read = true",
            ));
        }
    }
    Ok(Party { url, ca, secrets })
}

fn secret(field: &Field<'_>) -> Result<(SecretName, String), SourceError> {
    // The value is not echoed: a mistake here is often the secret itself, pasted in place of a header's name.
    let header = field.text()?.parse::<HeaderName>().ok().filter(|name| !RESERVED_HEADERS.contains(&name.as_str()));
    let header = header.ok_or_else(|| {
        field.error(format_args!("{} must name the header that carries it, such as \"Authorization\"", field.key))
    })?;
    Ok((field.parsed_key()?, header.to_string()))
}

/// Only the certificates, written afresh: a key saved in the same file must not reach the claim or the ledger.
fn certificates(field: &Field<'_>, read_file: ReadFile<'_>) -> Result<String, SourceError> {
    let name = field.text()?;
    let bytes = read_file(name).map_err(|error| {
        field.error(format_args!("cannot read {name:?}: {error}; the path is relative to the policy file"))
    })?;
    if bytes.len() > MAX_SIZE {
        return Err(field.error(format_args!("{name:?} is over the limit of {MAX_SIZE} bytes")));
    }
    let found = if bytes.starts_with(&[0x30, 0x82]) {
        vec![CertificateDer::from(bytes)]
    } else {
        let text = text::decode(&bytes).unwrap_or_else(|_| String::from_utf8_lossy(&bytes).into_owned());
        let lines: String = text.lines().flat_map(|line| [line.trim(), "\n"]).collect();
        CertificateDer::pem_slice_iter(lines.as_bytes()).collect::<Result<_, _>>().unwrap_or_default()
    };
    if found.is_empty() || found.iter().any(|der| webpki::anchor_from_trusted_cert(der).is_err()) {
        return Err(field.error(format_args!("{name:?} holds no readable certificate; give the CA's, as PEM or DER")));
    }
    let config = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
    Ok(found.iter().map(|der| pem::encode_config(&pem::Pem::new("CERTIFICATE", der.to_vec()), config)).collect())
}

fn allow(policy: &mut Policy, grant: Field<'_>) -> Result<(), SourceError> {
    // To TOML, a dotted tag without quotes is a nest of tables.
    if grant.is_table() {
        grant.parsed_key::<TagPattern>()?;
        return grant.fields()?.into_iter().try_for_each(|mut inner| {
            inner.key = format!("{}.{}", grant.key, inner.key);
            allow(policy, inner)
        });
    }
    let mut parties = BTreeSet::new();
    for item in grant.items()? {
        let party = item.parsed()?;
        if !policy.declares(&party) {
            return Err(item.error(format_args!("{party} is not a party; declare it as [parties.{party}]")));
        }
        parties.insert(party);
    }
    match policy.allow.insert(grant.parsed_key()?, parties) {
        None => Ok(()),
        Some(_) => Err(grant.error(format_args!("{} is listed twice; merge the two lists", grant.key))),
    }
}

#[cfg(test)]
mod tests;

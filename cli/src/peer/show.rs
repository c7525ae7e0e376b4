//! Another owner's agent, in words. All of it comes from the workload that is being approved.

use anyhow::Result;
use cloister_client::peer::PeerFile;
use cloister_policies::Memory;

use crate::grant;

pub fn describe(file: &PeerFile) -> Result<String> {
    let workload = file.workload.workload()?;
    let (policy, agent) = (&workload.policy, workload.policy.agent());
    let assurance = file.assurance.in_words();
    let mut lines = vec![("agent", format!("{}, on {assurance}", agent.name)), ("owner", file.owner.to_string())];
    lines.extend(agent.role.iter().map(|role| ("role", role.to_string())));
    lines.extend(policy.purpose().map(|purpose| ("purpose", purpose.to_owned())));
    lines.extend(file.address.iter().map(|address| ("address", address.to_string())));
    lines.extend(file.images.iter().map(|image| ("image", image.to_string())));
    lines.extend(file.edition.iter().map(|it| ("release", format!("version {} of {}", it.version, it.series))));
    lines.extend([("workload", file.workload.digest().to_string()), ("code", workload.code.to_string())]);
    for (name, party) in policy.parties() {
        let how = match policy.peers().get(name) {
            Some(peer) if peer.attested && peer.needs.simulated => {
                format!(", an attested peer of {}, which may be on SIMULATED hardware", peer.owner)
            }
            Some(peer) if peer.attested => format!(", an attested peer of {}", peer.owner),
            _ if !party.url.origin().is_secure() => ", which its host can read".to_owned(),
            _ if party.ca.is_some() => ", under a CA of its owner's choice".to_owned(),
            _ => String::new(),
        };
        let keeps = policy.routes().any(|(owner, route)| owner == name && route.memory != Memory::None);
        let keeps = if keeps { "; it keeps data, which this owner may be able to read there" } else { "" };
        lines.push(("party", format!("{name} at {}{how}{keeps}", party.url)));
    }
    lines.extend(policy.capture().map(|_| {
        (
            "captures",
            "its requests, for its `auditor`; it can send none unless that and `caller` may have the data".into(),
        )
    }));
    lines.extend(policy.grants().iter().map(|own| ("its data", grant::describe(own))));
    Ok(lines.iter().map(|(name, text)| format!("{name:9} {}\n", text.replace(char::is_control, " "))).collect())
}

//! A policy: whose address is whose, and what the owner has said of each.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::address::{is_unambiguous, loosely_read};
use crate::{
    Address, Agent, Ceiling, Credential, Grant, Hooks, Invalid, Label, Manifest, Name, Origin, Parameters, Party,
    PartyName, Peer, Route, SecretName, Server, Tag, Template, Tool, Transform,
};

/// A policy with everything it refers to read in. This is the form that a claim covers.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Policy {
    // A workload's digest covers this as JSON. So that no digest changes, a field that is added here, or to a type in
    // here, must be left out while it has its default.
    pub(crate) purpose: Option<String>,
    pub(crate) parties: BTreeMap<PartyName, Party>,
    pub(crate) grants: Vec<Grant>,
    pub(crate) ceiling: Option<Vec<Template>>,
    /// What the run may read of the owner's lasting vault.
    pub(crate) vault: BTreeSet<Name>,
    /// Data with these tags can hold text that an outsider wrote.
    pub(crate) untrusted: Vec<Tag>,
    pub(crate) asks: Asks,
    pub(crate) transforms: BTreeMap<Name, Transform>,
    /// The bits that declassifiers may reveal of each tag, for each subject, in all runs together.
    pub(crate) budgets: BTreeMap<Tag, u32>,
    pub(crate) children: Option<Children>,
    pub(crate) peers: BTreeMap<PartyName, Peer>,
    pub(crate) agent: Agent,
    pub(crate) servers: BTreeMap<PartyName, Server>,
    pub(crate) manifest: Option<Manifest>,
    pub(crate) hooks: Hooks,
    pub(crate) capture: Option<Capture>,
}

#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct SecretUse<'a> {
    pub party: &'a PartyName,
    pub url: &'a Address,
    pub ca: Option<&'a str>,
    pub credential: &'a Credential,
}

/// How the owner is asked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Asks {
    /// Silence for this long denies.
    pub seconds: u32,
    /// For one run. Later requests are denied unasked.
    pub most: u32,
    /// Whether a request that the integrity gate stops is put to the owner, or just denied.
    pub about_untrusted: bool,
}

/// The limits of child compartments. Each compartment has its own counts, so that none can sense another's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Children {
    pub most: u32,
    /// Further ones wait their turn.
    pub at_once: u32,
    pub memory_mib: u32,
}

/// Requests and replies are kept for an auditor.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Capture {
    /// The auditor's X25519 key.
    #[serde(with = "hex")]
    pub key: [u8; 32],
    /// For each compartment. Later requests are refused.
    pub most_mib: u32,
}

impl Capture {
    /// What stands before the key's digits where people write it.
    pub const KEY_PREFIX: &str = "x25519:";
}

impl Policy {
    pub fn capture(&self) -> Option<&Capture> {
        self.capture.as_ref()
    }

    pub fn purpose(&self) -> Option<&str> {
        self.purpose.as_deref()
    }

    pub fn parties(&self) -> &BTreeMap<PartyName, Party> {
        &self.parties
    }

    pub fn grants(&self) -> &[Grant] {
        &self.grants
    }

    pub fn vault(&self) -> &BTreeSet<Name> {
        &self.vault
    }

    pub fn asks(&self) -> Asks {
        self.asks
    }

    pub fn transforms(&self) -> &BTreeMap<Name, Transform> {
        &self.transforms
    }

    pub fn budgets(&self) -> &BTreeMap<Tag, u32> {
        &self.budgets
    }

    /// `None` if the agent may start none.
    pub fn children(&self) -> Option<Children> {
        self.children
    }

    pub fn peers(&self) -> &BTreeMap<PartyName, Peer> {
        &self.peers
    }

    /// The MCP servers. One that has no command is a party too.
    pub fn servers(&self) -> &BTreeMap<PartyName, Server> {
        &self.servers
    }

    /// That of the agent and its children.
    pub fn manifest(&self) -> Option<&Manifest> {
        self.manifest.as_ref()
    }

    pub fn hooks(&self) -> &Hooks {
        &self.hooks
    }

    /// Each route and each tool's, with the name of its party or server.
    pub fn routes(&self) -> impl Iterator<Item = (&PartyName, &Route)> {
        let of_parties = self.parties.iter().flat_map(|(name, party)| party.routes.iter().map(move |it| (name, it)));
        of_parties.chain(self.servers.iter().flat_map(|(name, server)| {
            server.tools.values().map(|tool| &tool.route).chain([&server.route]).map(move |it| (name, it))
        }))
    }

    pub fn attested_peer(&self, name: &PartyName) -> Option<&Peer> {
        self.peers.get(name).filter(|peer| peer.attested)
    }

    /// What another owner's grants call this party. A peer with no address is left out of the digest that they approve,
    /// so it is whoever this owner likes, and counts as this owner.
    pub fn known_as(&self, party: &PartyName) -> PartyName {
        let only_calls = self.peers.contains_key(party) && !self.parties.contains_key(party);
        if only_calls { PartyName::caller() } else { party.clone() }
    }

    pub fn agent(&self) -> &Agent {
        &self.agent
    }

    /// Whether it names any source of text that an outsider wrote, apart from its callers.
    pub fn reads_untrusted(&self) -> bool {
        !self.untrusted.is_empty() || self.routes().any(|(_, route)| route.untrusted)
    }

    /// What would let its owner at another owner's data, if anything. No policy file can say such a thing, but the owner
    /// need not have used one.
    pub fn check(&self) -> Result<(), &'static str> {
        let mut lowered = self.transforms.values().flat_map(|it| [&it.from, &it.tag]).chain(self.budgets.keys());
        let poses = |(name, peer): (&PartyName, &Peer)| {
            !peer.attested && peer.owner.starts_with("did:key:") && self.parties.contains_key(name)
                || !peer.pins.tags.iter().all(Tag::is_foreign)
        };
        let mixes_protocols = |(name, party): (&PartyName, &Party)| {
            let speaks_http = self.peers.contains_key(name) || self.servers.contains_key(name);
            !party.keeps_to_its_protocol() || speaks_http && party.url.origin().is_database()
        };
        if self
            .parties
            .keys()
            .chain(self.peers.keys())
            .chain(self.servers.keys())
            .any(|name| Self::default().declares(name))
        {
            Err("the policy gives a party a name that is built in")
        } else if lowered.any(Tag::is_foreign) {
            Err("the policy declassifies another owner's tag")
        } else if self.peers.iter().any(poses) {
            Err("the policy has a peer that no policy file could declare")
        } else if self.servers.iter().any(|(name, server)| server.is_local() == self.parties.contains_key(name)) {
            Err("the policy has a server that no policy file could declare")
        } else if self.parties.iter().any(mixes_protocols) {
            Err("the policy has a database that no policy file could declare")
        } else {
            Ok(())
        }
    }

    /// The same policy with other grants, as for a dry run.
    pub fn with_grants(self, grants: Vec<Grant>) -> Self {
        Self { grants, ..self }
    }

    /// The same policy for a dry run that finds out what its manifests should be.
    pub fn without_manifests(mut self) -> Self {
        self.servers.values_mut().for_each(|server| server.manifest = None);
        Self { manifest: None, ..self }
    }

    pub fn declares(&self, party: &PartyName) -> bool {
        self.parties.contains_key(party)
            || self.peers.contains_key(party)
            || self.servers.contains_key(party)
            || [PartyName::caller(), PartyName::approver(), PartyName::operator(), PartyName::auditor()].contains(party)
    }

    pub fn uses_secret(&self, name: &SecretName) -> bool {
        self.uses_of(name).next().is_some()
    }

    /// Each address to which a secret, or a token bought with it, can be sent.
    pub fn uses_of<'a>(&'a self, secret: &'a SecretName) -> impl Iterator<Item = SecretUse<'a>> {
        let all = self.parties.iter().flat_map(|named| named.1.secrets.iter().map(move |placed| (named, placed)));
        all.flat_map(move |((name, party), (own, credential))| {
            let oauth = if let Credential::Oauth(oauth) = credential { Some(oauth) } else { None };
            let buys = oauth.filter(|oauth| own == secret || oauth.client_secret.as_ref() == Some(secret));
            let urls = (own == secret || buys.is_some())
                .then_some(&party.url)
                .into_iter()
                .chain(buys.map(|oauth| &oauth.token_url));
            urls.map(move |url| SecretUse { party: name, url, ca: party.ca.as_deref(), credential })
        })
    }

    /// The first compartment's ceiling. It fails if the task lacks a parameter that the policy needs anywhere.
    pub fn ceiling(&self, task: &Parameters) -> Result<Ceiling, Invalid> {
        let subjects = self.routes().flat_map(|(_, route)| &route.subject);
        for name in subjects.flat_map(Template::parameters) {
            format!("{{task.{name}}}").parse::<Template>()?.fill(task, &[])?;
        }
        self.parties.values().try_for_each(|party| party.role(task).map(drop))?;
        let Some(ceiling) = &self.ceiling else { return Ok(Ceiling::None) };
        let tags = ceiling.iter().map(|tag| tag.fill(task, &[])?.parse()).collect::<Result<_, _>>()?;
        Ok(Ceiling::Some { tags, untrusted: true, foreign: true })
    }

    /// The label of data that the owner gave with this tag.
    pub fn label_of_given(&self, tag: &Tag) -> Label {
        let mut label = Label::from_iter([tag.clone()]);
        if self.untrusted.iter().any(|untrusted| untrusted.overlaps(tag)) {
            label.distrust(PartyName::caller());
        }
        label
    }

    /// The party that a request would reach: the one with the longest matching prefix.
    ///
    /// Where prefixes divide an origin, a path that a server could read as another party's belongs to nobody.
    pub fn route(&self, origin: &Origin, path: &str) -> Option<(&PartyName, &Party)> {
        let here = || self.parties.iter().filter(|(_, party)| party.url.origin() == origin);
        let (name, party) = here()
            .filter(|(_, party)| party.url.holds(origin, path))
            .max_by_key(|(_, party)| party.url.prefix().len())?;
        if here().all(|(_, party)| party.url.prefix().is_empty()) {
            return Some((name, party));
        }
        let loose_path = loosely_read(path) + "/";
        let could_be_anothers = here().any(|(_, other)| {
            other.url.prefix().len() > party.url.prefix().len()
                && loose_path.starts_with(&(loosely_read(other.url.prefix()) + "/"))
        });
        (is_unambiguous(path) && !could_be_anothers).then_some((name, party))
    }

    /// The database that a client gets. What it asks for only chooses among several on one server.
    pub fn database(&self, server: &Origin, database: &str, user: &str) -> Option<(&PartyName, &Party)> {
        let mut found: Vec<_> = self.parties.iter().filter(|(_, party)| party.url.origin() == server).collect();
        if found.len() > 1 {
            found.retain(|(_, party)| party.url.database() == Some(database));
        }
        if found.len() > 1 {
            found.retain(|(name, party)| {
                name.as_str() == user || party.url.user().is_some_and(|it| it.to_string() == user)
            });
        }
        found.pop().filter(|_| found.is_empty())
    }

    /// The narrowest category that the policy spells out and that covers `tag`. No more of a tag is ever logged in
    /// the clear, or told to a compartment that has not read it.
    pub fn declared(&self, tag: &Tag) -> Option<Tag> {
        let covering = self.tags().map(Tag::category).filter(|category| category.covers(tag));
        covering.reduce(|narrowest, category| if narrowest.covers(&category) { category } else { narrowest })
    }

    /// Every tag that it mentions.
    pub fn tags(&self) -> impl Iterator<Item = &Tag> {
        let concealed = self.servers.values().flat_map(|server| server.tools.values()).flat_map(Tool::concealed);
        let sealed = self.routes().flat_map(|(_, route)| route.sealed.values()).chain(concealed);
        let returned = self.routes().flat_map(|(_, route)| &route.returns).chain(sealed.map(|field| &field.tag));
        let transformed = self.transforms.values().flat_map(|transform| [&transform.from, &transform.tag]);
        let granted = self.grants.iter().map(|grant| &grant.tag);
        let received = self.peers.values().flat_map(|peer| &peer.pins.tags);
        granted.chain(returned).chain(transformed).chain(self.budgets.keys()).chain(&self.untrusted).chain(received)
    }
}

impl Default for Asks {
    fn default() -> Self {
        Self { seconds: 300, most: 20, about_untrusted: true }
    }
}

impl Default for Children {
    fn default() -> Self {
        Self { most: 1000, at_once: 4, memory_mib: 64 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn routed(urls: &[(&str, &str)], url: &str) -> Option<String> {
        let party = |url: &str| Party {
            url: url.parse().unwrap(),
            ca: None,
            secrets: BTreeMap::new(),
            identity: None,
            api: None,
            aliases: Vec::new(),
            routes: Vec::new(),
        };
        let parties = urls.iter().map(|(name, url)| (name.parse().unwrap(), party(url))).collect();
        let policy = Policy { parties, ..Policy::default() };
        let url: http::Uri = url.parse().unwrap();
        policy.route(&Origin::of(&url).unwrap(), url.path()).map(|(name, _)| name.to_string())
    }

    #[test]
    fn a_policy_that_was_not_read_from_a_file_is_checked_too() {
        let check = |json: String| serde_json::from_str::<Policy>(&json).unwrap().check();
        let peer = |name, attested, tag| {
            let party =
                r#"{"url": "https://a.test", "ca": null, "secrets": {}, "api": null, "aliases": [], "routes": []}"#;
            format!(
                r#"{{"parties": {{"inn": {party}}}, "peers": {{"{name}": {{"owner": "did:key:z6Mk", "attested": {attested},
                "untrusted": false, "ca": null, "needs": {{}}, "pins": {{"tags": ["{tag}"]}}}}}}}}"#
            )
        };
        assert_eq!([check(peer("inn", true, "o/a")), check(peer("guest", false, "o/a"))], [Ok(()), Ok(())]);
        for spoiled in [
            peer("caller", true, "o/a"),
            peer("approver", true, "o/a"),
            peer("inn", false, "o/a"),
            peer("inn", true, "a"),
        ] {
            assert!(check(spoiled).is_err());
        }
        assert!(
            check(r#"{"budgets": {"a": 1}}"#.into()).is_ok() && check(r#"{"budgets": {"o/a": 1}}"#.into()).is_err()
        );
    }

    #[test]
    fn a_request_belongs_to_the_longest_prefix_of_its_exact_origin() {
        let parties = [("site", "https://a.test"), ("claims", "https://a.test/claims")];
        assert_eq!(routed(&parties, "https://A.test:443/claims/7").as_deref(), Some("claims"));
        assert_eq!(routed(&parties, "https://a.test/claims").as_deref(), Some("claims"));
        assert_eq!(routed(&parties, "https://a.test/claimsx").as_deref(), Some("site"));
        for other in ["http://a.test/", "https://a.test:444/", "https://x.a.test/", "https://a.test./"] {
            assert_eq!(routed(&parties, other), None, "{other}");
        }
    }

    #[test]
    fn no_spelling_climbs_out_of_a_prefix() {
        let parties = [("ours", "https://a.test/ours")];
        assert!(routed(&parties, "https://a.test/ours/group%2Fproject/v1.2/file.txt").is_some());
        for path in ["../x", "%2e%2E/x", "..%2fx", "%252e%252e/x", "..;/x", "..%5cx", "a/..%20/..", "%25252e%25252e/x"]
        {
            assert_eq!(routed(&parties, &format!("https://a.test/ours/{path}")), None, "{path}");
        }
    }

    #[test]
    fn no_spelling_slips_into_another_partys_prefix() {
        let parties = [("site", "https://a.test"), ("forum", "https://a.test/forum")];
        for path in ["/FORUM/x", "/%66orum/x", "//forum/x", "/forum;a/x", "/forum%2Fx", "/x/../forum", "/./forum"] {
            assert_eq!(routed(&parties, &format!("https://a.test{path}")), None, "{path}");
        }
    }
}

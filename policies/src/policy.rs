//! A policy, and the two questions it answers: whose address is this, and may they have this data?

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::address::{is_unambiguous, loosely_read};
use crate::{Address, Label, Origin, PartyName, SecretName, Tag, TagPattern};

/// A policy with everything it refers to read in. This is the form that a claim covers.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Policy {
    pub(crate) purpose: Option<String>,
    pub(crate) parties: BTreeMap<PartyName, Party>,
    pub(crate) allow: BTreeMap<TagPattern, BTreeSet<PartyName>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Party {
    pub url: Address,
    /// PEM certificates that replace the public roots for this party.
    pub ca: Option<String>,
    /// The lower-case name of the header in which each secret's handle is filled in.
    pub secrets: BTreeMap<SecretName, String>,
}

/// The first tag of a label that a party may not have.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ungranted(pub Tag);

impl Policy {
    pub fn purpose(&self) -> Option<&str> {
        self.purpose.as_deref()
    }

    pub fn parties(&self) -> &BTreeMap<PartyName, Party> {
        &self.parties
    }

    pub fn declares(&self, party: &PartyName) -> bool {
        self.parties.contains_key(party) || *party == PartyName::caller()
    }

    pub fn uses_secret(&self, name: &SecretName) -> bool {
        self.parties.values().any(|party| party.secrets.contains_key(name))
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

    /// Every tag of the label needs a grant for the party.
    pub fn check(&self, label: &Label, party: &PartyName) -> Result<(), Ungranted> {
        let granted = |tag| self.pattern_of(tag).is_some_and(|pattern| self.grants(pattern, party));
        label.tags().find(|tag| !granted(tag)).map_or(Ok(()), |tag| Err(Ungranted(tag.clone())))
    }

    /// The narrowest pattern under `[allow]` that matches `tag`. Every other one that matches covers this one.
    pub fn pattern_of(&self, tag: &Tag) -> Option<&TagPattern> {
        let matching = self.allow.keys().filter(|pattern| pattern.matches(tag));
        matching.reduce(|narrowest, pattern| if narrowest.covers(pattern) { pattern } else { narrowest })
    }

    pub fn declares_pattern(&self, pattern: &TagPattern) -> bool {
        self.allow.contains_key(pattern)
    }

    /// Whether everything that `tags` matches may go to `party`.
    pub fn grants(&self, tags: &TagPattern, party: &PartyName) -> bool {
        self.allow.iter().any(|(pattern, parties)| pattern.covers(tags) && parties.contains(party))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn routed(urls: &[(&str, &str)], url: &str) -> Option<String> {
        let party = |url: &str| Party { url: url.parse().unwrap(), ca: None, secrets: BTreeMap::new() };
        let parties = urls.iter().map(|(name, url)| (name.parse().unwrap(), party(url))).collect();
        let policy = Policy { purpose: None, parties, allow: BTreeMap::new() };
        let url: http::Uri = url.parse().unwrap();
        policy.route(&Origin::of(&url).unwrap(), url.path()).map(|(name, _)| name.to_string())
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

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_label_passes_exactly_when_each_tag_has_a_grant(
            allow in prop::collection::btree_map(r"\*|[ab](\.[ab]){0,2}(\.\*)?", prop::collection::btree_set("[pq]", 0..3), 0..6),
            tags in prop::collection::vec(r"[ab](\.[ab]){0,2}", 0..4),
        ) {
            let expected = tags.iter().all(|tag| allow.iter().any(|(pattern, parties)| {
                parties.contains("p") && (pattern == tag || pattern.ends_with('*') && tag.starts_with(pattern.trim_end_matches('*')))
            }));
            let allow = allow.iter().map(|(pattern, parties)| {
                (pattern.parse().unwrap(), parties.iter().map(|party| party.parse().unwrap()).collect())
            });
            let policy = Policy { purpose: None, parties: BTreeMap::new(), allow: allow.collect() };
            let label = tags.iter().map(|tag| tag.parse().unwrap()).collect();
            prop_assert_eq!(policy.check(&label, &"p".parse().unwrap()).is_ok(), expected);
        }
    }
}

//! The pages on which a host lists its agents.

use serde_json::{Value, json};

pub const PATH: &str = "/.well-known/agent-descriptions";

/// Someone else's page. Its links are as they were written, so they may be relative and may lead anywhere.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Page {
    pub description_urls: Vec<String>,
    pub next: Option<String>,
}

/// The page of a host at the origin `address` that has one agent.
pub fn page(address: &str, name: &str, description_url: &str) -> Vec<u8> {
    let page = json!({
        "@context": {"@vocab": "https://schema.org/", "ad": "https://agent-network-protocol.com/ad#"},
        "@type": "CollectionPage",
        "url": format!("{}{PATH}", address.trim_end_matches('/')),
        "items": [{"@type": "ad:AgentDescription", "name": name, "@id": description_url}],
    });
    page.to_string().into_bytes()
}

impl Page {
    pub const MAX_LENGTH: usize = 1 << 20;

    /// Needs only a list of items, and passes over those that link nowhere.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let page: Value = serde_json::from_slice(Some(bytes).filter(|it| it.len() <= Self::MAX_LENGTH)?).ok()?;
        let link = |node: &Value| {
            [node, &node["@id"], &node["url"], &node["id"]].into_iter().find_map(Value::as_str).map(str::to_owned)
        };
        let description_urls = page["items"].as_array()?.iter().filter_map(link).collect();
        Some(Self { description_urls, next: link(&page["next"]).filter(|next| !next.is_empty()) })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::{seeded, spoiled};

    const LOOSE: &[u8] = br#"{"items":["/a",{"url":"/b"},{"name":"nowhere"},1],"next":{"@id":"?page=2"}}"#;

    #[test]
    fn our_page_and_looser_ones_are_read() {
        let ours = Page::parse(&page("https://a.example/", "A", "https://a.example/ad.json"));
        assert_eq!(ours, Some(Page { description_urls: vec!["https://a.example/ad.json".into()], next: None }));
        let expected = Page { description_urls: vec!["/a".into(), "/b".into()], next: Some("?page=2".into()) };
        assert_eq!(Page::parse(LOOSE), Some(expected));
        assert_eq!(Page::parse(br#"{"error":"not found"}"#), None);
        assert_eq!(Page::parse(&[LOOSE, &vec![b' '; Page::MAX_LENGTH]].concat()), None);
    }

    proptest! {
        #![proptest_config(seeded())]
        #[test]
        fn only_json_with_items_is_a_page(bytes in spoiled(LOOSE)) {
            let has_items = serde_json::from_slice::<Value>(&bytes).is_ok_and(|json| json["items"].is_array());
            prop_assert_eq!(Page::parse(&bytes).is_some(), has_items);
        }
    }
}

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::{Moment, Scope};

fn grant(effect: &str, tag: &str, to: &str) -> Grant {
    Grant::new(effect.parse().unwrap(), tag.parse().unwrap(), [to.parse().unwrap()].into())
}

fn party(name: &str) -> Recipient {
    Recipient::Party(name.parse().unwrap())
}

fn verdict(grants: &[Grant], tags: &[impl AsRef<str>], to: &[Recipient]) -> Effect {
    let label = tags.iter().map(|tag| tag.as_ref().parse().unwrap()).collect();
    match Policy::default().decide(&grants.iter().collect::<Vec<_>>(), &label, to, 0) {
        Ok(granted) if granted.ask_about.is_empty() => Effect::Allow,
        Ok(_) => Effect::Ask,
        Err(_) => Effect::Deny,
    }
}

#[test]
fn data_goes_to_its_own_subject_and_to_no_other() {
    let (grants, to) = ([grant("allow", "c.*", "subject")], [Recipient::Subject("p:1".into())]);
    assert_eq!(verdict(&grants, &["c.a@p:1"], &to), Effect::Allow);
    for tag in ["c.a@p:2", "c.a@p:*", "c.a"] {
        assert_eq!(verdict(&grants, &[tag], &to), Effect::Deny, "{tag}");
    }
}

#[test]
fn an_account_is_allowed_as_it_is_written_and_denied_however_it_is() {
    let to = |text: &str| [Recipient::Contact(text.parse().unwrap())];
    let grants = [grant("allow", "a", "iban:*"), grant("deny", "a", "iban:GB12"), grant("allow", "a", "user:Ann")];
    for (account, effect) in [
        ("iban:GB13", Effect::Allow),
        ("iban:gb 12", Effect::Deny),
        ("user:Ann", Effect::Allow),
        ("user:A.nn", Effect::Deny),
    ] {
        assert_eq!(verdict(&grants, &["a"], &to(account)), effect, "{account}");
    }
    let grants = [grant("allow", "a", "named-in-task"), grant("allow", "a", "*@b.test")];
    assert_eq!(verdict(&grants, &["a"], &[Recipient::InTask("user:Ann".parse().unwrap())]), Effect::Allow);
    assert_eq!(verdict(&grants, &["a"], &to("user:a@b.test")), Effect::Deny);
}

#[test]
fn a_widened_tag_meets_every_denial_that_it_could_have_met() {
    let grants = [grant("allow", "*", "p"), grant("deny", "c.a@p:1", "p")];
    assert_eq!(verdict(&grants, &["c.a@p:2"], &[party("p")]), Effect::Allow);
    assert_eq!(verdict(&grants, &["c.a"], &[party("p")]), Effect::Deny);
    assert_eq!(verdict(&grants, &["*"], &[party("p")]), Effect::Deny);
}

#[test]
fn no_grant_of_ours_reaches_another_owners_tag() {
    let grants = [grant("allow", "*", "p"), grant("allow", "other/*", "p"), grant("ask", "other/*", "p")];
    assert_eq!(verdict(&grants, &["a"], &[party("p"), party("approver")]), Effect::Allow);
    assert_eq!(verdict(&grants, &["other/a"], &[party("p")]), Effect::Deny);
    assert_eq!(verdict(&grants, &["other/a"], &[party("approver")]), Effect::Deny);
}

#[test]
fn a_limited_grant_is_spent_only_where_nothing_else_will_do() {
    let (limited, standing) = (Grant { uses: Some(1), ..grant("allow", "a", "p") }, grant("allow", "*", "p"));
    let label = Label::from_iter(["a".parse().unwrap()]);
    assert_eq!(Policy::default().decide(&[&limited, &standing], &label, &[party("p")], 0).unwrap().grants, [&standing]);
}

#[test]
fn a_hurried_clock_ends_an_allowance_but_not_a_denial() {
    let [allow, deny] = ["allow", "deny"].map(|effect| Grant { expires: Some(10), ..grant(effect, "a", "p") });
    let live =
        |last_heard, estimated| [&allow, &deny].map(|grant| grant.is_live(None, Moment { last_heard, estimated }));
    assert_eq!([live(9, 9), live(9, 10), live(10, 10)], [[true, true], [false, true], [false, false]]);
}

#[test]
fn a_denial_of_a_subject_applies_however_they_are_spelled() {
    let grants = [grant("allow", "c.*", "any-subject"), grant("deny", "c.a", "subject")];
    let to = |subject: &str| [Recipient::Subject(subject.into())];
    assert_eq!(verdict(&grants, &["c.a@p:1"], &to("p:2")), Effect::Allow);
    assert_eq!(verdict(&grants, &["c.a@p:1"], &to("P:01")), Effect::Deny);
    assert_eq!(verdict(&grants[..1], &["c.a@p:1"], &[party("p")]), Effect::Deny);
}

#[test]
fn a_request_rests_on_each_grant_once_and_spends_no_more_than_it_must() {
    let limited = |tag| Grant { uses: Some(5), ..grant("allow", tag, "p") };
    let (narrow, wide) = (limited("a.y"), limited("a.*"));
    let label = Label::from_iter(["a.x", "a.y"].map(|tag| tag.parse().unwrap()));
    assert_eq!(Policy::default().decide(&[&narrow, &wide], &label, &[party("p")], 0).unwrap().grants, [&wide]);
}

#[test]
fn only_an_allowance_that_names_an_address_makes_it_known() {
    let knows = |effect, to, address: &str| {
        Policy::default().knows(&[&grant(effect, "a", to)], &Recipient::Contact(address.parse().unwrap()))
    };
    assert!(knows("allow", "ann@a.test", "ann@a.test") && knows("allow", "*@a.test", "ann@a.test"));
    assert!(!knows("allow", "ann@a.test", "eve@a.test") && !knows("deny", "ann@a.test", "ann@a.test"));
    assert!(!knows("allow", "iban:*", "iban:GB12"));
}

#[test]
fn a_lease_can_rest_only_on_a_grant_of_its_data_to_its_party() {
    let (policy, to) = (Policy::default(), "p".parse().unwrap());
    let rests = |effect, tag, named| policy.could_rest_on(&grant(effect, tag, named), &"a.x".parse().unwrap(), &to);
    assert!(rests("allow", "a.*", "p") && rests("ask", "a.x@s:1", "p"));
    assert!(!rests("deny", "a.*", "p") && !rests("allow", "a.y", "p") && !rests("allow", "a.*", "q"));
    let grants = [&grant("allow", "a@s:1", "p"), &grant("allow", "b", "q")];
    assert_eq!(policy.most_for(&grants, &to), Label::from_iter(["a".parse().unwrap()]));
}

#[cfg(feature = "source")]
#[test]
fn a_url_allows_all_below_it_but_traces_and_denies_whatever_it_touches() {
    let source = "parties.p.url = 'https://a.test/v1/p'\nparties.model.preset = 'openai'";
    let policy = crate::source::parse(source.as_bytes(), &|_| unreachable!()).unwrap();
    let goes = |rules: &[(&str, &str)], to| {
        let grants = Vec::from_iter(rules.iter().map(|(effect, url)| grant(effect, "a", url)));
        policy.decide(&Vec::from_iter(&grants), &Label::from_iter(["a".parse().unwrap()]), &[party(to)], 0).is_ok()
    };
    for (url, allows, denies) in [
        ("https://a.test/v1/p", true, true),
        ("https://a.test/v1", true, true),
        ("https://a.test/v1/p/more", false, true),
        ("https://a.test/v2", false, false),
    ] {
        assert_eq!(
            (goes(&[("allow", url)], "p"), !goes(&[("allow", "p"), ("deny", url)], "p")),
            (allows, denies),
            "{url}"
        );
    }
    let traces = &policy.parties()[&"model-traces".parse().unwrap()].url;
    assert!(goes(&[("allow", &traces.to_string())], "model-traces"));
    assert!(!goes(&[("allow", &traces.origin().to_string())], "model-traces"));
}

#[cfg(feature = "source")]
#[test]
fn another_owners_data_may_go_back_to_that_owner_alone() {
    let source = "[peers]\nann = { owner = 'did:web:a.test', attested = false }\nbob = { owner = 'did:web:b.test', attested = false }";
    let policy = crate::source::parse(source.as_bytes(), &|_| unreachable!()).unwrap();
    let label = Label::from_iter(["did:web:a.test/a".parse().unwrap()]);
    assert_eq!(["ann", "bob"].map(|to| policy.decide(&[], &label, &[party(to)], 0).is_ok()), [true, false]);
}

#[cfg(feature = "source")]
#[test]
fn a_grant_is_checked_counted_and_kept_to_its_purpose() {
    let with = |effect, scope, uses| Grant { scope, uses, ..grant(effect, "a", "p") };
    for (grant, is_valid, is_limited, most) in [
        (with("allow", Scope::Standing, None), true, false, None),
        (with("allow", Scope::Standing, Some(2)), true, true, Some(2)),
        (with("allow", Scope::Standing, Some(0)), false, true, Some(0)),
        (with("allow", Scope::Once, None), true, true, Some(1)),
        (with("allow", Scope::Once, Some(2)), false, true, Some(1)),
        (with("deny", Scope::Standing, None), true, false, None),
        (with("deny", Scope::Once, None), false, true, Some(1)),
        (grant("allow", "other/a", "p"), false, false, None),
        (grant("allow", "a", "p/q"), true, false, None),
        (Grant { uses: Some(1), ..grant("allow", "a", "p/q") }, false, true, Some(1)),
    ] {
        assert_eq!(
            (grant.check().is_ok(), grant.is_limited(), grant.most_uses()),
            (is_valid, is_limited, most),
            "{grant:?}"
        );
    }
    assert_eq!(serde_json::json!(with("allow", Scope::Once, None))["scope"], "once");
    assert!(serde_json::json!(grant("allow", "a", "p")).get("scope").is_none());
    let grant = Grant { purpose: Some("Claims desk".into()), ..grant("allow", "a", "p") };
    let live = |purpose| grant.is_live(purpose, Moment { last_heard: 0, estimated: 0 });
    assert_eq!([Some("claims-desk"), Some("ads"), None].map(live), [true, false, false]);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn deny_beats_ask_beats_allow_and_no_match_denies(
        rules in prop::collection::vec(("allow|allow|ask|deny", r"\*|[ab](\.[ab]){0,2}(\.\*)?", "[pq]"), 0..8),
        tags in prop::collection::vec(r"[ab](\.[ab]){0,2}", 0..3),
        to in prop::collection::vec("[pq]", 1..3),
    ) {
        let has = |effect: &str, tag: &str, party: &str| rules.iter().any(|(own, pattern, named)| {
            own == effect && named == party && (pattern == tag || pattern.ends_with('*') && tag.starts_with(pattern.trim_end_matches('*')))
        });
        let pairs: Vec<_> = tags.iter().flat_map(|tag| to.iter().map(move |party| (tag, party))).collect();
        let expected = match () {
            _ if pairs.iter().any(|(t, p)| has("deny", t, p) || !has("ask", t, p) && !has("allow", t, p)) => Effect::Deny,
            _ if pairs.iter().any(|(t, p)| has("ask", t, p)) => Effect::Ask,
            _ => Effect::Allow,
        };
        let grants: Vec<_> = rules.iter().map(|(effect, tag, to)| grant(effect, tag, to)).collect();
        prop_assert_eq!(verdict(&grants, &tags, &to.iter().map(|name| party(name)).collect::<Vec<_>>()), expected);
    }

    #[test]
    fn reading_more_never_makes_a_verdict_milder(
        rules in prop::collection::vec(("allow|allow|allow|ask|deny", r"(\*|a\.[ab*])(@[12])?", "p|subject"), 0..8),
        tags in prop::collection::vec(r"(\*|a\.[ab*])(@[12])?", 1..4),
    ) {
        let grants: Vec<_> = rules.iter().map(|(effect, tag, to)| grant(effect, tag, to)).collect();
        for to in [party("p"), Recipient::Subject("1".into())] {
            let strictness = |tags: &[String]| verdict(&grants, tags, std::slice::from_ref(&to)) as u8;
            prop_assert!(strictness(&tags) >= strictness(&tags[1..]));
        }
    }
}

use super::*;
use crate::testing::{for_all, reshaped};

fn agent(may: &[&str]) -> Agent {
    Agent { name: "travel".into(), role: Some("booker".into()), may: may.iter().map(|it| it.to_string()).collect() }
}

/// From key 1 to key 2, and from that to key 3.
fn chain(format: Format) -> Vec<Credential> {
    let root = agent(&["book", "search"]).issue_on(terms(format), &[], &key(1), &key(2).did()).unwrap();
    agent(&["search"]).issue_on(Terms { until: END + 5, ..terms(format) }, &root, &key(2), &key(3).did()).unwrap()
}

fn verify(chain: &[Credential]) -> Result<Delegated, Invalid> {
    Agent::verify(chain, &key(1).did(), &key(3).did(), NOW)
}

#[test]
fn a_chain_gives_its_last_holder_what_is_left() {
    for chain in FORMATS.map(chain) {
        let held = verify(&chain).unwrap();
        assert_eq!((held.agent(), held.last_issuer(), held.until()), (&agent(&["search"]), key(2).did(), END));
        assert_eq!(Agent::verify(&chain[..1], &key(1).did(), &key(2).did(), NOW).unwrap().last_issuer(), key(1).did());
        assert_refused(Agent::verify(&chain, &key(4).did(), &key(3).did(), NOW), "credential_wrong_issuer", "");
        assert_refused(Agent::verify(&chain, &key(1).did(), &key(2).did(), NOW), "credential_wrong_subject", "");
        assert_refused(Agent::verify(&chain, &key(1).did(), &key(3).did(), END), "credential_expired", "");
    }
}

#[test]
fn a_delegation_that_widens_is_not_issued() {
    let parents = chain(Format::Json);
    let issue = |agent: Agent, issuer, from| agent.issue(&parents, &key(issuer), &key(4).did(), from, END + 9);
    assert_eq!(issue(agent(&[]), 3, NOW).unwrap().len(), 3);
    assert_refused(issue(agent(&["book"]), 3, NOW), "credential_widened", "allows what its parent does not");
    assert_refused(issue(Agent { role: None, ..agent(&[]) }, 3, NOW), "credential_widened", "role");
    assert_refused(issue(agent(&[]), 2, NOW), "credential_wrong_subject", "");
    assert_refused(issue(agent(&[]), 3, END), "credential_expired", "");
}

#[test]
fn a_delegation_that_widens_is_not_accepted() {
    for chain in FORMATS.map(chain) {
        let with = |change: fn(&mut Value)| verify(&[chain[0].clone(), signed_again(&chain[1], &key(2), change)]);
        assert!(with(|it| it["credentialSubject"]["may"] = json!(["book"])).is_ok());
        assert_refused(with(|it| it["credentialSubject"]["may"] = json!(["*"])), "credential_widened", "allows");
        assert_refused(with(|it| it["credentialSubject"]["name"] = "bank".into()), "credential_widened", "name");
        assert_refused(with(|it| remove(&mut it["credentialSubject"], "role")), "credential_widened", "role");
        let later =
            |it: &mut Value| (it["validUntil"], it["exp"]) = (rfc3339::format(END + 1).into(), (END + 1).into());
        assert_refused(with(later), "credential_widened", "outlasts");
        assert_refused(
            with(|it| ["validUntil", "exp"].iter().for_each(|name| remove(it, name))),
            "credential_malformed",
            "no validUntil",
        );
        assert_refused(with(|it| it["credentialSubject"]["only"] = "mondays".into()), "credential_malformed", "only");
        assert_refused(
            with(|it| it["credentialSubject"]["id"] = "did:web:a.example".into()),
            "credential_unsupported",
            "holder",
        );
        assert_refused(with(|it| it["type"][1] = "Other".into()), "credential_wrong_type", Agent::TYPE);
    }
}

#[test]
fn what_one_link_gave_up_no_later_link_gets_back() {
    let mut chain = agent(&[]).issue(&chain(Format::Json), &key(3), &key(3).did(), NOW, END).unwrap();
    assert!(verify(&chain).is_ok());
    chain[2] = signed_again(&chain[2], &key(3), |it| it["credentialSubject"]["may"] = json!(["book"]));
    assert_refused(verify(&chain), "credential_widened", "allows");
}

#[test]
fn a_delegation_holds_only_under_its_own_parent_and_from_its_holder() {
    let [root, link]: [Credential; 2] = chain(Format::Json).try_into().unwrap();
    let other_owners = agent(&["book", "search"]).issue(&[], &key(4), &key(2).did(), NOW, END).unwrap().remove(0);
    let moved = Agent::verify(&[other_owners, link.clone()], &key(4).did(), &key(3).did(), NOW);
    assert_eq!(moved.unwrap_err(), Invalid::BrokenChain);
    let alone = Agent::verify(std::slice::from_ref(&link), &key(2).did(), &key(3).did(), NOW);
    assert_eq!(alone.unwrap_err(), Invalid::BrokenChain);
    let by_a_stranger = signed_again(&link, &key(3), |it| it["issuer"] = json!(key(3).did()));
    assert_refused(verify(&[root, by_a_stranger]), "credential_wrong_issuer", &key(2).did().to_string());
}

#[test]
fn every_link_must_have_started() {
    let root = agent(&[]).issue(&[], &key(1), &key(2).did(), NOW + 61, END).unwrap();
    let chain = agent(&[]).issue(&root, &key(2), &key(3).did(), NOW, END).unwrap();
    assert!(Agent::verify(&chain, &key(1).did(), &key(3).did(), NOW + 1).is_ok());
    assert_refused(verify(&chain), "credential_not_yet_valid", "");
}

#[test]
fn a_chain_has_one_to_eight_links() {
    let extend = |chain: &[Credential]| agent(&[]).issue(chain, &key(3), &key(3).did(), NOW, END);
    let mut chain = (2..8).fold(chain(Format::Json), |chain, _| extend(&chain).unwrap());
    assert!(verify(&chain).is_ok());
    assert_eq!(extend(&chain), Err(Invalid::ChainLength(9)));
    chain.push(signed_again(&chain[7], &key(3), |it| it["credentialSubject"]["parent"] = json!(chain[7].digest())));
    assert_eq!(verify(&chain).unwrap_err(), Invalid::ChainLength(9));
    assert_eq!(verify(&[]).unwrap_err(), Invalid::ChainLength(0));
}

#[test]
fn a_revocable_link_needs_its_list_and_takes_those_after_it_along() {
    let url = "https://example.com/status";
    let revocable = Terms { status: Some(StatusEntry { list: url.into(), index: 7 }), ..terms(Format::Json) };
    let root = agent(&[]).issue_on(revocable, &[], &key(1), &key(2).did()).unwrap();
    let chain = agent(&[]).issue(&root, &key(2), &key(3).did(), NOW, END).unwrap();
    assert_refused(verify(&chain), "credential_status_unchecked", url);
    let with = |list: &StatusList, issuer| {
        let lists = [list.publish(url, &signer(issuer), &terms(Format::Json))];
        Agent::verify_with_status(&chain, &key(1).did(), &key(3).did(), &lists, NOW)
    };
    let mut list = StatusList::default();
    assert!(with(&list, 1).is_ok());
    assert_refused(with(&list, 2), "credential_bad_status_list", "not issued by");
    list.revoke(7).unwrap();
    assert_refused(with(&list, 1), "credential_revoked", "");
}

#[test]
fn whatever_a_holder_signs_stays_within_what_it_holds() {
    let chain = chain(Format::Jwt);
    for_all(reshaped(chain[1].alleged().unwrap()), |json| {
        if let Ok(held) = verify(&[chain[0].clone(), signed_again(&chain[1], &key(2), |it| *it = json)]) {
            assert!(held.agent().may.is_subset(&agent(&["book", "search"]).may) && held.until() <= END);
            assert_eq!(Agent { may: [].into(), ..held.agent().clone() }, agent(&[]));
        }
    });
}

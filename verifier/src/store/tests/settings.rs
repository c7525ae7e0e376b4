//! What owners store, read back as it was written.

use cloister_attestation::{HostId, Policy};
use cloister_identity::{Blob, Hashed, ReportData, Signed};
use cloister_protocol::series::Release;
use serde_json::{from_value, json};

use super::*;
use crate::api::{Outcome, Role, Shelf, Token};
use crate::judge::{Case, Judgement, Terms};
use crate::master_key::Sealed;
use crate::webhook::Webhook;

on_both!(keys_and_tokens_keep_their_order, values_are_replaced_and_removed, a_challenge_makes_one_verdict);

async fn keys_and_tokens_keep_their_order(site: Site) {
    let (store, keys) = (site.open(), [did(), did(), did()]);
    for (number, key) in (0..).zip(keys) {
        store.enrol("acme", key, None, NOW).await.unwrap();
        store.rotate_result_key(acme(), key, Sealed(vec![number]), NOW.plus(number.into())).await.unwrap();
        let (id, expires) = (number.to_string(), Some(NOW));
        let token =
            Token { id, role: Role::Auditor, note: String::new(), created: NOW, expires, signed_in: number == 1 };
        store.add_token(acme(), Digest([number; 32]), token).await.unwrap();
    }
    assert_eq!(store.owner_keys(acme()).await.unwrap().iter().map(|it| it.key).collect::<Vec<_>>(), keys);
    assert!(matches!(store.enrol("other", keys[0], None, NOW).await, Err(Error::KeyTaken(_))));
    store.revoke_key("acme", keys[0], NOW).await.unwrap();
    assert!(store.check_key("acme", keys[0]).await.is_err() && store.check_key("acme", keys[1]).await.is_ok());
    assert_eq!(store.published_result_keys(acme(), NOW.plus(1)).await.unwrap(), [keys[2], keys[1]]);
    assert_eq!(store.first_result_key("acme", did(), Sealed(vec![9])).await.unwrap().0, [2]);
    // A session that has ended is cleared away.
    assert_eq!(store.tokens(acme()).await.unwrap().iter().map(|it| &*it.id).collect::<Vec<_>>(), ["0", "2"]);
    assert!(
        store.remove_token("other".into(), "2".into()).await.is_err()
            && store.remove_token(acme(), "2".into()).await.is_ok()
    );
    assert!(
        store.token(Digest([2; 32])).await.unwrap().is_none() && store.token(Digest([0; 32])).await.unwrap().is_some()
    );
}

async fn values_are_replaced_and_removed(site: Site) {
    let (store, name) = (site.open(), || "name".parse().unwrap());
    let (_, mandate) = store.begin(&[]).await.unwrap();
    let shelf: Shelf = from_value(json!({ "tagging": { "tag": "a", "subject": "customer", "sealed": {} } })).unwrap();
    for round in [1, 2] {
        let rule = from_value(json!({ "workloads": [], "urls": ["https://a.test"], "header": "X-Key" })).unwrap();
        store
            .change_secret(acme(), "KEY".parse().unwrap(), move |_| Ok(Some((rule, Sealed(vec![round])))))
            .await
            .unwrap();
        store.set_webhook(acme(), Some(Webhook { url: round.to_string(), key: String::new() })).await.unwrap();
        store.put_records(acme(), name(), shelf.clone(), vec![("7".into(), Blob(vec![round]))], false).await.unwrap();
        assert_eq!(store.keep_trust_domain("domain", Sealed(vec![round]), true).await.unwrap().0, u32::from(round));
        let reference = from_value(json!({ "measurement": IMAGE, "note": round.to_string(), "added": NOW })).unwrap();
        store.change_reference(acme(), IMAGE, NOW, |_| Ok(reference)).await.unwrap();
        let release = json!({ "series": "name", "version": round, "minimum": round, "workload": Digest([round; 32]), "images": [] });
        let release: Release = from_value(release).unwrap();
        store.publish(acme(), Signed::new(release.clone(), &site.key), release).await.unwrap();
    }
    assert_eq!(
        store.secret(acme(), store.secrets(acme()).await.unwrap().remove(0).name).await.unwrap().unwrap().1.0,
        [2]
    );
    assert_eq!(store.webhook(acme()).await.unwrap().unwrap().url, "2");
    assert_eq!(store.keep_trust_domain("domain", Sealed(vec![3]), false).await.unwrap().1.0, [2]);
    assert_eq!(store.standing("acme").await.unwrap().references[0].note, "2");
    let counts =
        async |workload| store.releases(acme(), workload).await.unwrap().iter().map(|it| it.counts).collect::<Vec<_>>();
    assert_eq!((counts(None).await, counts(Some(Digest([2; 32]))).await), (vec![false, true], vec![true]));

    assert_eq!(store.collections(acme()).await.unwrap()[0].records, 1);
    assert_eq!(store.record(acme(), name(), None).await.unwrap().unwrap(), br#"["7"]"#);
    let fetch = async || store.fetch(mandate.clone(), name(), shelf.tagging.clone(), Some("7".into())).await;
    assert_eq!(fetch().await.unwrap().unwrap(), [2]);
    store.revoke_agent(acme(), "agent".into(), NOW).await.unwrap();
    assert!(matches!(fetch().await, Err(Error::AgentRevoked(_))));
    store.reinstate_agent(acme(), "agent".into(), NOW).await.unwrap();
    store.remove_records(acme(), name(), None).await.unwrap();
    assert_eq!(fetch().await.unwrap(), None);
}

async fn a_challenge_makes_one_verdict(site: Site) {
    let (store, second, policy) = (site.open(), site.open(), Hashed::new(Policy::default()));
    store.set_policy(acme(), Some(policy.clone())).await.unwrap();
    assert_eq!(second.standing("acme").await.unwrap().policy, Some(policy.digest()));
    let (report_data, (simulator_roots, references)) = (ReportData([0; 64]), Default::default());
    let terms =
        Terms { time: NOW, report_data, measurement: None, simulator_roots, references, reference_required: false };
    let case = Case { terms, evidence: vec![Blob(vec![0, 1])], policies: vec![policy.into()] };
    let keep = async |store: &Store, id, tcb: u8| {
        let outcome = Outcome { host: Some(HostId::Chip(vec![1; 8])), ..Outcome::new(None, None) };
        let judgement = Judgement { outcome, tcb: json!(tcb), ..case.judge(&Default::default()) };
        store.keep_verdict("acme", Digest([id; 32]), &case, &judgement).await.is_ok()
    };
    let (one, other) = tokio::join!(keep(&store, 9, 1), keep(&second, 9, 1));
    assert!(one != other && keep(&store, 3, 1).await && store.metrics.tcb_changes.get() == 0);
    assert!(keep(&store, 5, 2).await && store.metrics.tcb_changes.get() == 1);
    let ids =
        async |before| store.verdicts(acme(), before, 2).await.unwrap().iter().map(|it| it.id.0[0]).collect::<Vec<_>>();
    assert_eq!((ids(None).await, ids(Some(Digest([3; 32]))).await), (vec![5, 3], vec![9]));
    assert_eq!(second.verdict("acme", Digest([3; 32])).await.unwrap().1.evidence[0].0, [0, 1]);
    assert_eq!(second.last_verdicts_of_hosts("acme").await.unwrap(), [Digest([5; 32])]);
}

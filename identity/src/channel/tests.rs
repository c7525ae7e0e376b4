use tokio::io::DuplexStream;

use super::*;
use crate::Signed;

async fn meet(owner: &SigningKey, sandbox: &SigningKey) -> (Offer<DuplexStream>, Binding) {
    let (near, far) = tokio::io::duplex(1 << 16);
    let attest = async { accept(far, sandbox, None).await?.answer(vec![Blob(vec![1])]).await };
    let (offer, channel) = tokio::try_join!(connect(near, owner), attest).unwrap();
    (offer, *channel.binding())
}

fn accepts(offer: Offer<DuplexStream>, judged: Binding) -> bool {
    let verifier = SigningKey::generate();
    let verdict = Verdict {
        sandbox: judged.attester,
        report_data: judged.report_data(),
        measurement: String::new(),
        assurance: "simulated".into(),
        issued: 0,
    };
    offer.accept(&Signed::new(verdict, &verifier).verify(&verifier.did()).unwrap()).is_ok()
}

#[tokio::test]
async fn a_verdict_opens_only_the_connection_that_it_is_about() {
    let (owner, sandbox) = (SigningKey::generate(), SigningKey::generate());
    let (offer, earlier) = meet(&owner, &sandbox).await;
    assert_eq!((earlier.attester, earlier.audience), (sandbox.did(), owner.did()));
    assert!(accepts(offer, earlier));

    let (offer, _) = meet(&owner, &sandbox).await;
    assert!(!accepts(offer, earlier), "replayed");

    let (offer, this) = meet(&owner, &sandbox).await;
    assert!(!accepts(offer, Binding { attester: this.audience, audience: this.attester, ..this }), "reflected");

    let (offer, this) = meet(&owner, &sandbox).await;
    assert!(!accepts(offer, Binding { claim: Some(Digest::of(b"another's")), ..this }), "hides a claim");
}

async fn offer(evidence: Vec<Blob>, claim: Option<Digest>) -> io::Result<Offer<DuplexStream>> {
    let ((near, far), key) = (tokio::io::duplex(4 << 20), SigningKey::generate());
    let attest = async { accept(far, &key, claim).await?.answer(evidence).await };
    tokio::join!(connect(near, &key), attest).0
}

#[tokio::test]
async fn only_an_end_with_neither_evidence_nor_a_claim_is_ordinary() {
    let (evidence, claim) = (|| vec![Blob(vec![1])], Some(Digest::of(b"claim")));
    assert!(offer(Vec::new(), None).await.unwrap().into_ordinary().is_some());
    for (evidence, claim) in [(evidence(), None), (Vec::new(), claim), (evidence(), claim)] {
        let offer = offer(evidence.clone(), claim).await.unwrap();
        assert_eq!((offer.evidence(), offer.binding().claim), (&evidence[..], claim));
        assert!(offer.into_ordinary().is_none());
    }
}

#[tokio::test]
async fn a_stranger_can_send_only_so_much_evidence() {
    assert!(offer(vec![Blob(vec![0; 700 << 10])], None).await.is_ok());
    assert!(offer(vec![Blob(vec![0; 1 << 20])], None).await.is_err());
}

#[tokio::test]
async fn both_ends_agree_on_the_reversed_binding_and_a_refusal_arrives() {
    let ((near, far), [caller, called]) = (tokio::io::duplex(1 << 16), [(); 2].map(|()| SigningKey::generate()));
    let claim = Some(Digest::of(b"the caller's claim"));
    let call = async {
        let offer = connect(near, &caller).await?;
        assert_eq!(offer.introduction(), Some(7));
        let expected = offer.reversed_binding(claim);
        let mut channel = offer.unjudged.reverse(claim).introduce(Vec::new(), &8).await?;
        assert_eq!(frame::read::<String>(channel.stream()).await?, "no");
        io::Result::Ok(expected)
    };
    let answer = async {
        let offer = accept(far, &called, None).await?.introduce(Vec::new(), &7).await?.demand().await?;
        assert_eq!(offer.introduction(), Some(8));
        let binding = *offer.binding();
        offer.refuse(&"no").await.map(|()| binding)
    };
    let (expected, binding) = tokio::try_join!(call, answer).unwrap();
    assert_eq!((expected, binding.attester, binding.audience), (binding, caller.did(), called.did()));
}

#[tokio::test]
async fn a_client_must_name_our_protocol_and_show_a_key() {
    let key = SigningKey::generate();
    let is_accepted = async |change: fn(&mut rustls::ClientConfig)| {
        let ((near, far), mut config) = (tokio::io::duplex(1 << 16), (*tls::client(&key)).clone());
        change(&mut config);
        let client = TlsConnector::from(std::sync::Arc::new(config)).connect("a".try_into().unwrap(), near);
        tokio::join!(client, accept(far, &key, None)).1.is_ok()
    };
    assert!(is_accepted(|_| {}).await);
    assert!(!is_accepted(|config| config.alpn_protocols.clear()).await);
    assert!(!is_accepted(|config| config.client_auth_cert_resolver = std::sync::Arc::new(NoKey)).await);
}

#[derive(Debug)]
struct NoKey;

impl rustls::client::ResolvesClientCert for NoKey {
    fn resolve(
        &self,
        _: &[&[u8]],
        _: &[rustls::SignatureScheme],
    ) -> Option<std::sync::Arc<rustls::sign::CertifiedKey>> {
        None
    }

    fn only_raw_public_keys(&self) -> bool {
        true
    }

    fn has_certs(&self) -> bool {
        true
    }
}

#[test]
fn the_reports_data_depends_on_each_part_of_the_binding() {
    let [attester, audience, other] = [(); 3].map(|()| SigningKey::generate().did());
    let one = Binding { binder: Binder([1; 32]), attester, audience, claim: None };
    for changed in [
        Binding { binder: Binder([2; 32]), ..one },
        Binding { attester: other, ..one },
        Binding { audience: other, ..one },
        Binding { claim: Some(Digest([0; 32])), ..one },
    ] {
        assert_ne!(changed.report_data(), one.report_data(), "{changed:?}");
    }
}

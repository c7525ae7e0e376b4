//! A stand-in for a peer speaks the whole handshake with one thing wrong, at either end, and keeps all that it is sent.

use std::io;
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use cloister_attestation::simulate::Launch;
use cloister_attestation::{Measurement, Tee, Timestamp};
use cloister_identity::channel::{self, Binder, Binding, Challenge, Channel, Offer};
use cloister_identity::credential::{Agent, Attestation};
use cloister_identity::{Blob, Digest, Signed, SigningKey, frame};
use cloister_protocol::peer::{Introduction, Rebuff};
use cloister_protocol::workload::Claim;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use crate::impostors::PROCESSOR;
use crate::support::{Mock, Org, RUNTIME, eventually, finish, holds};

const IMAGE: Measurement = Measurement::Snp([7; 48]);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Flaw {
    None,
    /// It has the sandbox's key, and passes on what that sandbox said on another leg.
    Relayed,
    Replayed,
    /// The same, with an introduction that hides it.
    ReplayedSlyly,
    Reflected,
    OtherOwner,
    OtherWorkload,
    /// A good sandbox, with the claim on another.
    BorrowedClaim,
    OtherImage,
    Debug,
    ExpiredAttestation,
    ExpiredCredential,
    SelfMadeCredential,
    OtherRole,
    Revoked,
    NoEvidence,
}

const FLAWS: [(Flaw, &str); 15] = [
    (Flaw::Relayed, "relayed"),
    (Flaw::Replayed, "replayed"),
    (Flaw::ReplayedSlyly, "report_data_mismatch"),
    (Flaw::Reflected, "reflected"),
    (Flaw::OtherOwner, "wrong_owner"),
    (Flaw::OtherWorkload, "wrong_workload"),
    (Flaw::BorrowedClaim, "unbound_claim"),
    (Flaw::OtherImage, "measurement_mismatch"),
    (Flaw::Debug, "debug_enabled"),
    (Flaw::ExpiredAttestation, "credential_expired"),
    (Flaw::ExpiredCredential, "credential_expired"),
    (Flaw::SelfMadeCredential, "credential_wrong_issuer"),
    (Flaw::OtherRole, "wrong_agent"),
    (Flaw::Revoked, "credential_revoked"),
    (Flaw::NoEvidence, "not_attested"),
];

#[derive(Clone)]
struct Impostor {
    owner: SigningKey,
    verifier: SigningKey,
    sandbox: SigningKey,
}

impl Impostor {
    /// `org` approves it as the peer `inn`, and revokes its owner's agent `banned`.
    fn known_to(org: &Org, url: &str) -> Self {
        let [owner, verifier, sandbox] = [(); 3].map(|()| SigningKey::generate());
        let (did, workload, root) = (owner.did(), Digest::of(b"approved"), PROCESSOR.root(Tee::Snp));
        org.declare(&format!(
            "[peers.inn]\nowner = '{did}'\n{url}\nimages = ['{IMAGE}']\nworkloads = ['{workload}']\nrole = 'lodging'\n\
             assurance = 'simulated'\nsimulator_roots = ['{root}']\n[allow]\n'customer.record' = ['inn', 'caller']"
        ));
        org.does(&format!("agent revoke {did}/banned")).ok();
        Self { owner, verifier, sandbox }
    }

    fn claim(&self, flaw: Flaw) -> Signed<Claim> {
        let as_peer = Digest::of(if flaw == Flaw::OtherWorkload { b"another!" } else { b"approved" });
        let sandbox = if flaw == Flaw::BorrowedClaim { SigningKey::generate().did() } else { self.sandbox.did() };
        let claim = Claim {
            workload: as_peer,
            as_peer,
            edition: None,
            simulated: false,
            verifier: self.verifier.did(),
            sandbox,
            binder: Binder([0; 32]),
        };
        Signed::new(claim, &if flaw == Flaw::OtherOwner { SigningKey::generate() } else { self.owner.clone() })
    }

    async fn introduce(
        &self,
        challenge: Challenge<TcpStream>,
        claim: Signed<Claim>,
        flaw: Flaw,
    ) -> io::Result<Channel<TcpStream>> {
        let (this, earlier) = (*challenge.binding(), Binder([1; 32]));
        let signed = match flaw {
            Flaw::NoEvidence => return challenge.answer(Vec::new()).await,
            Flaw::Relayed => Binding { binder: earlier, audience: SigningKey::generate().did(), ..this },
            Flaw::Replayed | Flaw::ReplayedSlyly => Binding { binder: earlier, ..this },
            Flaw::Reflected => Binding { attester: this.audience, audience: this.attester, ..this },
            _ => this,
        };
        let launch = Launch::new(if flaw == Flaw::OtherImage { Measurement::Snp([8; 48]) } else { IMAGE });
        let evidence = PROCESSOR.attest(&launch.with_debug(flaw == Flaw::Debug), &signed.report_data().0).unwrap();

        let (now, sandbox) = (Timestamp::from(SystemTime::now()).unix(), self.sandbox.did());
        let until = |expires| if flaw == expires { now - 1 } else { now + 300 };
        let (workload, measurement) = (Digest::of(b"approved"), IMAGE.to_string());
        let attestation = Attestation {
            owner: self.owner.did(),
            workload,
            measurement,
            tcb: json!({}),
            assurance: "simulated".into(),
        };
        let agent = Agent {
            name: if flaw == Flaw::Revoked { "banned" } else { "inn" }.into(),
            role: Some(if flaw == Flaw::OtherRole { "sales" } else { "lodging" }.into()),
            may: Default::default(),
        };
        let issuer = if flaw == Flaw::SelfMadeCredential { &self.sandbox } else { &self.owner };
        let introduction = Introduction {
            said: if flaw == Flaw::ReplayedSlyly { this } else { signed },
            claim,
            attestation: attestation.issue(&self.verifier, &sandbox, now - 300, until(Flaw::ExpiredAttestation)),
            credentials: agent.issue(&[], issuer, &sandbox, now - 300, until(Flaw::ExpiredCredential)).unwrap(),
        };
        challenge.introduce(evidence.into_iter().map(Blob).collect(), &introduction).await
    }

    /// All that a caller sent after the TLS handshake.
    async fn be_called(&self, transport: TcpStream, flaw: Flaw) -> io::Result<Vec<u8>> {
        let claim = self.claim(flaw);
        let challenge = channel::accept(transport, &self.sandbox, Some(claim.digest())).await?;
        let (mut stream, mut told) = (self.introduce(challenge, claim, flaw).await?.into_stream(), Vec::new());
        let Ok(theirs) = frame::read::<Value>(&mut stream).await else { return Ok(told) };
        frame::write(&mut stream, &Ok::<(), Rebuff>(())).await?;
        told.extend(theirs.to_string().bytes());
        while !told.ends_with(b"the end") && stream.read_buf(&mut told).await? > 0 {}
        Ok(told)
    }

    /// The code with which it is refused, or else the reply's start. It sends a request without waiting to be let.
    async fn call(&self, port: u16, flaw: Flaw) -> io::Result<String> {
        let key = if flaw == Flaw::NoEvidence { &self.owner } else { &self.sandbox };
        let offer = channel::connect(TcpStream::connect(("127.0.0.1", port)).await?, key).await?;
        let (theirs, evidence): (Introduction, _) = (offer.introduction().unwrap(), offer.evidence().to_vec());
        let mut stream = if flaw == Flaw::Reflected {
            unjudged(offer).reverse(Some(theirs.claim.digest())).introduce(evidence, &theirs).await?
        } else {
            let claim = self.claim(flaw);
            self.introduce(unjudged(offer).reverse((flaw != Flaw::NoEvidence).then(|| claim.digest())), claim, flaw)
                .await?
        }
        .into_stream();
        let envelope = json!({ "tags": [], "untrusted": false, "consents": [], "hops": 1, "caller": "0".repeat(32) });
        let (envelope, body) = (
            cloister_protocol::envelope::to_header(&envelope),
            json!({ "code": "yield call(INSURER, data)", "data": format!("{flaw:?}") }).to_string(),
        );
        let request =
            format!("POST / HTTP/1.1\r\ncloister-envelope: {envelope}\r\ncontent-length: {}\r\n\r\n{body}", body.len());
        let _ = stream.write_all(request.as_bytes()).await.and(stream.flush().await);
        if let Err(rebuff) = frame::read::<Result<(), Rebuff>>(&mut stream).await? {
            return Ok(rebuff.code);
        }
        let mut start = [0; 12];
        stream.read_exact(&mut start).await.map(|_| String::from_utf8_lossy(&start).into_owned())
    }
}

/// An impostor does not care whom it has reached.
fn unjudged(offer: Offer<TcpStream>) -> Channel<TcpStream> {
    let (key, binding) = (SigningKey::generate(), *offer.binding());
    let (measurement, assurance) = Default::default();
    let verdict = cloister_identity::Verdict {
        sandbox: binding.attester,
        report_data: binding.report_data(),
        measurement,
        assurance,
        issued: 0,
    };
    offer.accept(&Signed::new(verdict, &key).verify(&key.did()).unwrap()).unwrap()
}

fn listen() -> (TcpListener, u16) {
    let listener = RUNTIME.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
    let port = listener.local_addr().unwrap().port();
    (listener, port)
}

fn code_in(reason: &str) -> &str {
    reason.rsplit_once('(').map_or(reason, |(_, code)| code.trim_end_matches(')'))
}

#[test]
fn a_called_impostor_is_refused_with_its_own_reason_and_sent_nothing() {
    let (guest, (listener, port), told) = (Org::new("guest", ""), listen(), Arc::new(Mutex::new(Vec::new())));
    let (impostor, kept) = (Impostor::known_to(&guest, &format!("url = 'http://localhost:{port}'")), told.clone());
    RUNTIME.spawn(async move {
        for flaw in FLAWS.map(|(flaw, _)| flaw).into_iter().chain([Flaw::None]) {
            let bytes = impostor.be_called(listener.accept().await.unwrap().0, flaw).await.unwrap();
            kept.lock().unwrap().push(bytes);
        }
    });
    let python =
        format!("for _ in range({}): print(verdict('http://localhost:{port}', read() + 'the end'))", FLAWS.len() + 1);
    let said = guest.run(&python);
    assert_eq!(said[..FLAWS.len()].iter().map(|it| code_in(it)).collect::<Vec<_>>(), FLAWS.map(|(_, code)| code));
    eventually("the last call ended", || told.lock().unwrap().len() > FLAWS.len());
    let told = told.lock().unwrap();
    assert!(told[..FLAWS.len()].iter().all(Vec::is_empty) && holds(&told[FLAWS.len()], &guest.scene.record));

    let run = guest.scene.audit()["runs"][0].take();
    let to_inn = run["disclosures"].as_array().unwrap().iter().find(|it| it["party"] == "inn").unwrap();
    assert_eq!((&to_inn["requests"], run["peers"].as_array().unwrap().len()), (&json!(1), 1));
    assert!(
        FLAWS.iter().all(|(_, code)| run["rebuffed"].as_array().unwrap().contains(&json!(["inn", code]))),
        "{run:#}"
    );
    let explained = guest.does("policy explain").ok();
    assert!(
        explained.contains("No channel with inn: wrong_workload\n  fix    if its owner has changed"),
        "{explained}"
    );
}

#[test]
fn a_calling_impostor_is_refused_with_its_own_reason_and_no_server_hears_it() {
    let hotel = Org::new("hotel", "");
    let (impostor, server) = (Impostor::known_to(&hotel, ""), hotel.serve());
    let call = |flaw| RUNTIME.block_on(impostor.call(hotel.tap.port, flaw)).unwrap();
    assert_eq!(FLAWS.map(|(flaw, _)| call(flaw)), FLAWS.map(|(_, code)| code));
    assert_eq!(call(Flaw::None), "HTTP/1.1 200");
    assert_eq!(hotel.scene.insurer.bodies(), ["None"]);
    assert!(server.stderr().contains("turned away inn (wrong_workload)"), "{}", server.stderr());

    hotel.does(&format!("agent reinstate {}/banned", impostor.owner.did())).ok();
    assert_eq!(call(Flaw::Revoked), "HTTP/1.1 200");
    let mut refusals = std::iter::repeat_with(|| call(Flaw::Debug)).take(100);
    assert!(refusals.any(|code| code == "too_many_handshakes"));

    // Its claim says that it is on hardware, and its evidence shows otherwise.
    hotel.edit_policy(|policy| policy.replace("assurance = 'simulated'", ""));
    let _server = hotel.serve();
    assert_eq!(call(Flaw::None), "hardware_required");
}

#[test]
fn a_relay_between_two_real_sandboxes_is_refused() {
    let (guest, hotel, (listener, port)) = (Org::new("guest", ""), Org::new("hotel", ""), listen());
    guest.befriend(&hotel, "'customer.record' = ['hotel', 'caller']");
    let _server = hotel.serve();
    let real = hotel.tap.server();
    hotel.tap.redirect(port);
    let relay = RUNTIME.spawn(async move {
        let (key, near) = (SigningKey::generate(), listener.accept().await?.0);
        let far = channel::connect(TcpStream::connect(("127.0.0.1", real)).await?, &key).await?;
        let (introduction, evidence): (Introduction, _) = (far.introduction().unwrap(), far.evidence().to_vec());
        let near = channel::accept(near, &key, far.binding().claim).await?.introduce(evidence, &introduction).await?;
        let mut told = Vec::new();
        let _ = near.into_stream().read_to_end(&mut told).await;
        io::Result::Ok(told)
    });
    let ask = "print(tell('hotel', 'yield len(data)', read()))";
    assert_eq!(code_in(&guest.run(ask)[0]), "relayed");
    assert!(RUNTIME.block_on(relay).unwrap().unwrap().is_empty());
    hotel.tap.redirect(real);
    assert_eq!(guest.run(ask), ["32"]);
}

#[test]
fn real_sandboxes_that_fall_short_are_refused() {
    let (mut guest, hotel) = (Org::new("guest", ""), Org::new("hotel", ""));
    guest.options.push("--tee=tdx".into());
    guest.befriend(&hotel, "'customer.record' = ['hotel', 'caller']");
    let server = hotel.serve();
    let ask = |guest: &Org| code_in(&guest.run("print(tell('hotel', 'yield verdict(INSURER)'))")[0]).to_owned();

    let floor = "[[snp.floors]]\nname = 'Genoa'\ncpuid = { family = 0x19, model = 0x11, stepping = 1 }\n\
        tcb = { bootloader = 11 }\nmitigations = 0\nas_of = '2027-01'\nsource = 'a new bulletin'";
    guest.scene.write("floor.toml", floor);
    guest.options.push("--appraisal=floor.toml".into());
    assert_eq!(ask(&guest), "tcb_below_floor");
    guest.options.pop();

    let approved = std::fs::read_to_string(guest.scene.path("policy.toml")).unwrap();
    for (from, to, code) in [
        ("assurance = \"simulated\"", "", "hardware_required"),
        ("simulator_roots", "# simulator_roots", "untrusted_root"),
        ("simulator_roots", "hosts = ['provider:CN=other']\nsimulator_roots", "host_not_allowed"),
        ("[allow]", "[allow]\nother = ['ads']", "refused_by_peer"),
    ] {
        guest.scene.write("policy.toml", approved.replace(from, to));
        assert_eq!(ask(&guest), code);
    }
    guest.scene.write("policy.toml", &approved);
    assert_eq!((hotel.scene.insurer.connections(), &*ask(&guest)), (0, "200"));

    drop(server);
    hotel.edit_policy(|policy| policy.replace("parties.ads", "parties.broker"));
    let _server = hotel.serve();
    assert_eq!(ask(&guest), "wrong_workload");
    finish(&mut guest.scene.cloister(&["proxy", "hotel", "--policy=policy.toml", "--simulate"]))
        .fails(2, &["wrong_workload"]);
}

#[test]
fn a_peer_that_stops_attesting_is_not_called_as_an_ordinary_one() {
    let (guest, mut hotel) = (Org::new("guest", ""), Org::new("hotel", ""));
    hotel.scheme = "https";
    guest.befriend(&hotel, "'customer.record' = ['hotel', 'caller']");
    for ordinary in [Mock::start(), Mock::without_tls()] {
        hotel.tap.redirect(ordinary.port);
        assert_eq!(code_in(&guest.run("print(tell('hotel', '', read()))")[0]), "not_attested");
        assert_eq!((ordinary.connections(), ordinary.received().len()), (1, 0));
    }
}

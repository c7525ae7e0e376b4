//! `cloister did` and `cloister credential`.

use std::fs;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{Finished, Mock, cloister, finish, reply};

const FORMATS: [&str; 2] = ["", "--jwt"];

/// An owner's home, which is also the working folder, with the keys `agent.key` and `helper.key`.
struct Desk {
    folder: TempDir,
    owner: String,
    agent: String,
    helper: String,
}

impl Desk {
    fn new() -> Self {
        let (folder, none) = (TempDir::new().unwrap(), String::new);
        let desk = Self { folder, owner: none(), agent: none(), helper: none() };
        desk.write("ca.pem", Mock::ca());
        let did = |line| desk.run(line).ok().strip_suffix('\n').unwrap().to_owned();
        Self { owner: did("did show"), agent: did("did new agent.key"), helper: did("did new helper.key"), ..desk }
    }

    /// OWNER, AGENT and HELPER stand for their DIDs.
    fn run(&self, line: &str) -> Finished {
        let words = line.split_whitespace().map(|word| match word {
            "OWNER" => &self.owner,
            "AGENT" => &self.agent,
            "HELPER" => &self.helper,
            other => other,
        });
        finish(cloister(self.folder.path()).current_dir(&self.folder).args(words))
    }

    fn write(&self, file: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.folder.path().join(file), contents).unwrap();
    }

    #[track_caller]
    fn save(&self, file: &str, line: &str) -> String {
        let printed = self.run(&format!("credential {line}")).ok();
        self.write(file, &printed);
        printed
    }

    /// `root`, from the owner to the agent, and `chain`, on from the agent to the helper.
    fn issue_and_delegate(&self, root_options: &str, link_options: &str) -> String {
        let root = self
            .save("root", &format!("issue --to AGENT --name travel --role booker --may search,book {root_options}"));
        self.save("chain", &format!("delegate root --key agent.key --to HELPER --may search {link_options}"));
        root
    }

    #[track_caller]
    fn accepts(&self, arguments: &str) -> Value {
        let mut verdict = self.run(&format!("credential verify --json {arguments}")).json();
        assert_eq!((&verdict["accepted"], &verdict["reason"]), (&json!(true), &Value::Null));
        verdict["claims"].take()
    }

    #[track_caller]
    fn refuses(&self, arguments: &str, reason: &str) {
        let finished = self.run(&format!("credential verify --json {arguments}"));
        assert_eq!(finished.status, 1, "{finished:#?}");
        let verdict: Value = serde_json::from_str(&finished.stdout).unwrap();
        assert_eq!((&verdict["accepted"], &verdict["reason"]), (&json!(false), &json!(reason)));
    }

    /// Serves a new document, and gives its DID.
    fn publish(&self, server: &Mock, options: &str) -> String {
        let document = self.run(&format!("did document {}/agents/a {options}", server.url)).json();
        serve(server, document.to_string());
        document["id"].as_str().unwrap().into()
    }
}

fn serve(server: &Mock, body: String) {
    server.answer(move |_| reply(200, &[], body.clone()));
}

#[test]
fn keys_last_and_are_never_replaced_or_made_by_mistake() {
    let desk = Desk::new();
    assert!(desk.owner.starts_with("did:key:z6Mk") && desk.owner != desk.agent);
    assert_eq!(desk.run("did show").ok().trim(), desk.owner);
    desk.run("did new agent.key").fails(2, &["agent.key already exists"]);
    assert_eq!(desk.run("did show --key agent.key").ok().trim(), desk.agent);
    desk.run("did show --key agnet.key").fails(2, &["no key file agnet.key", "cloister did new"]);
    assert_eq!(desk.run("did resolve AGENT").json()["id"], desk.agent);
}

#[test]
fn a_published_document_resolves_unless_its_host_changes_it() {
    let (desk, server) = (Desk::new(), Mock::start());
    let did = desk.publish(&server, "--service AgentDescription=https://example.com/ad.json");
    let resolve = format!("did resolve {did} --ca ca.pem");
    let document = desk.run(&resolve).json();
    assert_eq!(document["service"][0]["serviceEndpoint"], "https://example.com/ad.json");
    assert_eq!(server.targets(), [format!("/agents/a/{}/did.json", did.rsplit(':').next().unwrap())]);

    serve(&server, document.to_string().replace("example.com", "example.org"));
    desk.run(&resolve).fails(1, &["changed after it was signed"]);
    desk.publish(&server, "--key agent.key");
    desk.run(&resolve).fails(1, &["not the DID that was asked for"]);
}

#[test]
fn resolving_follows_no_redirect_and_takes_no_long_or_untrusted_answer() {
    let (desk, server, elsewhere, stranger) = (Desk::new(), Mock::start(), Mock::start(), Mock::under_another_ca());
    let resolve = format!("did resolve {} --ca ca.pem", desk.publish(&server, "--method web"));
    let document = desk.run(&resolve).ok();

    let location = elsewhere.url.clone();
    server.answer(move |_| reply(302, &[("location", &location)], ""));
    desk.run(&resolve).fails(2, &["redirects"]);
    assert_eq!(elsewhere.connections(), 0);
    server.answer(|_| reply(404, &[], ""));
    desk.run(&resolve).fails(2, &["/agents/a/did.json", "404"]);
    serve(&server, document + &" ".repeat(64 << 10));
    desk.run(&resolve).fails(2, &["over the limit of 65536 bytes"]);
    desk.run(&format!("did resolve {} --ca ca.pem", desk.publish(&stranger, ""))).fails(2, &["certificate"]);
    desk.run(&format!("did resolve did:web:127.0.0.1%3A{}", server.port)).fails(2, &["IP addresses are not allowed"]);
}

#[test]
fn a_delegation_narrows_and_holds_for_one_root_and_holder() {
    let desk = Desk::new();
    for format in FORMATS {
        desk.issue_and_delegate(&format!("--expires 2100-01-01 {format}"), &format!("--expires 2200-01-01 {format}"));
        let expected = json!({
            "issuer": desk.owner,
            "holder": desk.helper,
            "agent": { "name": "travel", "role": "booker", "may": ["search"] },
            "delegations": 1,
            "expires": "2100-01-01T00:00:00Z",
        });
        assert_eq!(desk.accepts("chain --issuer OWNER --holder HELPER"), expected);
        desk.refuses("chain --issuer AGENT", "credential_wrong_issuer");
        desk.refuses("chain --issuer OWNER --holder AGENT", "credential_wrong_subject");
        desk.refuses("chain --issuer OWNER --at 2100-01-01", "credential_expired");
        desk.refuses("chain --issuer OWNER --at 2020-01-01", "credential_not_yet_valid");
    }
    desk.run("credential delegate chain --key helper.key --to AGENT --may book").fails(2, &["only narrow", "\"book\""]);
    desk.run("credential delegate chain --to AGENT").fails(2, &["holder's key with --key"]);
    desk.run("credential issue --to AGENT --name a --expires 2020-01-01").fails(2, &["--expires must be later"]);
}

#[test]
fn an_edited_credential_and_a_delegation_without_its_parent_are_refused() {
    let desk = Desk::new();
    desk.write("edited", desk.issue_and_delegate("", "").replace("\"book\"", "\"pay\""));
    assert!(desk.run("credential verify root --issuer OWNER").ok().starts_with("Accepted.\n"));
    let refused = desk.run("credential verify edited --issuer OWNER");
    assert!(refused.status == 1 && refused.stdout.starts_with("Refused (credential_forged): "), "{refused:#?}");
    let chain: Value = serde_json::from_str(&desk.save("chain", "delegate root --key agent.key --to HELPER")).unwrap();
    desk.write("link", chain[1].to_string());
    desk.refuses("link --issuer AGENT", "credential_broken_chain");
}

#[test]
fn a_presentation_answers_one_challenge_at_one_domain() {
    let desk = Desk::new();
    desk.issue_and_delegate("--jwt", "");
    for format in FORMATS {
        desk.save("shown", &format!("present chain --key helper.key --challenge n-1 --domain a.example {format}"));
        assert_eq!(desk.accepts("shown --issuer OWNER --challenge n-1 --domain a.example")["holder"], desk.helper);
        desk.refuses("shown --issuer OWNER --challenge n-2 --domain a.example", "presentation_wrong_challenge");
        desk.refuses("shown --issuer OWNER --challenge n-1 --domain b.example", "presentation_wrong_domain");
        desk.refuses(
            "shown --issuer OWNER --challenge n-1 --domain a.example --holder AGENT",
            "presentation_wrong_holder",
        );
    }
    desk.run("credential verify shown --issuer OWNER").fails(2, &["give its --challenge"]);
    desk.run("credential verify chain --issuer OWNER --challenge n-1 --domain a.example")
        .fails(2, &["no presentation"]);
    desk.run("credential present chain --challenge n-1 --domain a.example").fails(2, &[&desk.helper, "--key"]);
}

#[test]
fn a_presentation_of_anothers_credential_or_of_none_is_refused() {
    use cloister_identity::credential::{Audience, Credential, Format, Presentation};

    let (desk, stranger) = (Desk::new(), cloister_identity::SigningKey::generate());
    desk.write("claims", "{}");
    let issued = |line| vec![serde_json::from_str::<Credential>(&desk.save("issued", line)).unwrap()];
    for (credentials, reason) in [
        (issued("issue --to AGENT --name a"), "credential_wrong_subject"),
        (issued("issue --to AGENT --type Member --claims claims"), "credential_wrong_subject"),
        (Vec::new(), "credential_malformed"),
    ] {
        let audience = Audience { challenge: "n", domain: "d" };
        let shown = Presentation::sign(&credentials, &(&stranger).into(), audience, Format::Json, 0).unwrap();
        desk.write("shown", json!(shown).to_string());
        desk.refuses("shown --issuer OWNER --challenge n --domain d", reason);
    }
}

#[test]
fn a_revoked_credential_is_refused_with_its_delegations_and_no_other() {
    let (desk, server) = (Desk::new(), Mock::start());
    let url = format!("{}/status.json", server.url);
    desk.run(&format!("credential status-list {url}")).fails(2, &["has issued nothing"]);
    desk.issue_and_delegate(&format!("--status-list {url}"), "");
    desk.save("other", &format!("issue --to HELPER --name other --status-list {url}"));
    desk.refuses("chain --issuer OWNER", "credential_status_unchecked");
    assert_eq!(server.connections(), 0);
    desk.save("list", &format!("status-list {url}"));
    desk.accepts("chain --issuer OWNER --status-list list");
    desk.refuses("chain --issuer OWNER --status-list list --at 2d", "credential_bad_status_list");

    desk.run("credential revoke chain --key helper.key").fails(2, &["did not issue it"]);
    desk.run("credential revoke chain --key agent.key").fails(2, &["without --status-list"]);
    desk.run("credential revoke chain").ok();
    for format in FORMATS {
        serve(&server, desk.save("list", &format!("status-list {url} {format}")));
        desk.refuses(&format!("chain --issuer OWNER --status-list {url} --ca ca.pem"), "credential_revoked");
        desk.accepts("other --issuer OWNER --status-list list");
    }
}

#[test]
fn web_dids_issue_and_present_claims_of_any_type() {
    let (desk, issuers, holders) = (Desk::new(), Mock::start(), Mock::start());
    let (issuer, holder) = (desk.publish(&issuers, "--method web"), desk.publish(&holders, "--key agent.key"));
    desk.write("claims", r#"{"level": "gold"}"#);
    desk.save("member", &format!("issue --to {holder} --type MemberCredential --claims claims --as {issuer}"));
    let present = format!("present member --as {holder} --challenge n --domain d");
    desk.run(&format!("credential {present}")).fails(2, &["belongs to another key"]);
    desk.save("shown", &format!("{present} --key agent.key"));

    let verify = format!("shown --issuer {issuer} --challenge n --domain d --ca ca.pem");
    desk.run(&format!("credential verify {verify}")).fails(2, &["name it with --holder"]);
    assert_eq!(holders.connections(), 0);
    let claims = desk.accepts(&format!("{verify} --holder {holder}"));
    assert_eq!(claims["credentials"][0]["credentialSubject"], json!({ "id": holder, "level": "gold" }));
    desk.publish(&issuers, "--method web --key helper.key");
    desk.refuses(&format!("{verify} --holder {holder}"), "credential_forged");
}

#[test]
fn claims_are_signed_exactly_or_not_at_all() {
    let desk = Desk::new();
    let issue = |claims: &str| {
        desk.write("claims", claims);
        desk.run("credential issue --to AGENT --type Account --claims claims")
    };
    assert_eq!(issue(r#"{"account": 9007199254740991}"#).json()["credentialSubject"]["account"], (1_u64 << 53) - 1);
    issue(r#"{"accounts": [9007199254740993]}"#).fails(2, &["\"accounts\"", "put it in quotes"]);
    issue(r#"{"id": "did:web:example.com"}"#).fails(2, &["is not --to"]);
    issue("[]").fails(2, &["one JSON object"]);
}

#[test]
fn files_are_read_as_people_save_them() {
    let desk = Desk::new();
    let [json, jwt] = FORMATS.map(|format| desk.save("clean", &format!("issue --to AGENT --name Zoë {format}")));
    let wrapped = jwt.trim().as_bytes().chunks(72).collect::<Vec<_>>().join(&b"\r\n  "[..]);
    let utf16 = |text: &str| format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let texts =
        [format!("\u{feff}{}", json.replace('\n', "\r\n")), format!("Bearer {jwt}"), json!([jwt.trim()]).to_string()];
    for saved in texts.map(String::into_bytes).into_iter().chain([wrapped, utf16(&json), utf16(&jwt)]) {
        desk.write("saved", saved);
        assert_eq!(desk.accepts("saved --issuer OWNER")["agent"]["name"], "Zoë");
    }
    for (saved, cause) in [
        (&b"\r\n"[..], "it is empty"),
        (b"[]", "empty list"),
        (b"{\"name\": \"Zo\xeb\"}", "save it as UTF-8"),
        (b"<html>", "neither JSON"),
        (b"{}", "does not include VerifiableCredential"),
        (&json.as_bytes()[..100], "not valid JSON"),
        (&jwt.as_bytes()[..200], "three parts"),
        (jwt.repeat(2).as_bytes(), "several JWTs"),
        (json.replacen('{', "{\"issuer\": 1,", 1).as_bytes(), "\"issuer\" appears twice"),
    ] {
        desk.write("saved", saved);
        desk.run("credential verify saved --issuer OWNER --json").fails(2, &["cannot use saved", cause]);
    }
}

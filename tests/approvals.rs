//! Requests that wait for a person, and the webhook that says so.

use aws_lc_rs::hmac;
use serde_json::Value;

use crate::streams::{SOCKET, websocket_party};
use crate::support::{Mock, Owner, Running, ServedVerifier, eventually, files_holding, holds, reply};

const SEND: &str = "print(verdict(INSURER, read()))";

fn asking(owner: Owner, limits: &str) -> Owner {
    let grants = "allow.'customer.record' = ['caller']\nask.'customer.record' = ['insurer']";
    owner.scene.parties(&format!("{grants}\napprovals = {{ {limits} }}"), "", "");
    owner
}

fn answer_next(owner: &Owner, verdict: &str) -> String {
    let id = owner.next_question();
    owner.does(&format!("approvals {verdict} {id}")).ok();
    id
}

#[test]
fn an_approval_is_good_for_one_request_with_the_bytes_that_were_shown() {
    let owner = asking(Owner::at_home(), "");
    let agent = r#"
        for end in "\x1b[2K\u202e\nto        nobody", "\x1b[2K\u202e\nto        nobody", "other":
            print(verdict(INSURER + "/pay?n=1", read() + end, {"Authorization": os.environ["KEY"]}))"#;
    let (run, scene) = (Running::start(&mut owner.agent(&[], agent)), &owner.scene);
    let first = owner.next_question();
    let shown = owner.does(&format!("approvals show {first}")).ok();
    assert!(shown.starts_with(&format!("| POST {}/pay?n=1\n", scene.insurer.url)), "{shown}");
    assert!(shown.contains(&format!("| {}\\u{{1b}}[2K\\u{{202e}}\n| to        nobody\n", scene.record)), "{shown}");
    assert!(shown.contains("\nto        insurer,") && shown.is_ascii() && !holds(&shown, &scene.key), "{shown}");
    assert!(files_holding(&scene.path("home"), &scene.record).is_empty() && scene.insurer.connections() == 0);
    assert_eq!(owner.does(&format!("approvals approve {first}")).ok(), shown);

    for _ in ["the same bytes", "other bytes"] {
        let next = owner.next_question();
        owner.does(&format!("approvals approve {first}")).fails(2, &["no such request is waiting"]);
        owner.does(&format!("approvals deny {next}")).ok();
    }
    assert_eq!(run.wait().ok(), "200\nnot approved\nnot approved\n");
    assert_eq!(scene.insurer.bodies(), [format!("{}\x1b[2K\u{202e}\nto        nobody", scene.record)]);
    assert_eq!(scene.audit()["runs"][0]["refusals"][0]["count"], 2);
}

#[test]
fn silence_denies_and_the_caller_cannot_tell_that_the_agent_asked() {
    let owner = asking(Owner::at_home(), "seconds = 1");
    let (asked, unasked) = (owner.run(SEND), owner.run("read()"));
    assert!(asked.stderr.contains("cloister approvals list") && asked.stderr == unasked.stderr, "{asked:?}");
    assert_eq!((asked.ok(), owner.scene.insurer.connections()), ("not approved\n".into(), 0));
    assert_eq!(owner.does("approvals list").ok(), "");
}

#[test]
fn a_denial_of_the_approver_that_is_added_during_a_run_keeps_the_next_question_from_them() {
    for (tag, verdict, is_asked) in [("other.*", "not approved\n", true), ("customer.*", "denied by a grant\n", false)]
    {
        let owner = asking(Owner::at_home(), "seconds = 1");
        let deny = || drop(owner.does(&format!("grant add {tag} --to approver --effect deny")).ok());
        assert_eq!(owner.run_around(&format!("pause(); {SEND}"), deny).ok(), verdict);
        owner.does("audit export bundle").ok();
        assert_eq!(holds(std::fs::read(owner.scene.path("bundle")).unwrap(), "asked"), is_asked);
    }
}

#[test]
fn an_approval_does_not_cover_a_reason_to_ask_that_arose_while_the_owner_thought() {
    let policy = "allow.'*' = ['analytics', 'caller']\nask.'customer.record' = ['analytics', '*@example.com']";
    let mail = "[[parties.analytics.routes]]\nmemory = 'none'\nrecipients = ['to']";
    for (note, change, asks_again) in [
        ("read('note')", "add note --to insurer --effect ask", false),
        ("read('note')", "add note --to analytics --effect ask", true),
        ("''", "revoke", true),
    ] {
        let owner = Owner::at_home();
        owner.scene.parties(policy, "untrusted = true", mail);
        owner.scene.write("note", "a note");
        let makes_known = owner.does("grant add note --to ann@example.com").ok();
        let agent = format!("call(INSURER); call(ANALYTICS, {{'to': 'ann@example.com', 'text': read() + {note}}})");
        let run = Running::start(&mut owner.agent(&["--vault=note=note"], &agent));
        owner.next_question();
        owner.does(&format!("grant {}", change.replace("revoke", &format!("revoke {makes_known}")))).ok();
        answer_next(&owner, "approve");
        let sent = || owner.scene.analytics.received().len();
        eventually("it was sent, or asked again", || sent() > 0 || !owner.does("approvals list").ok().is_empty());
        assert_eq!(sent(), usize::from(!asks_again), "{change}");
        if asks_again {
            answer_next(&owner, "deny");
        }
        run.wait().ok();
    }
}

#[test]
fn an_approval_opens_a_websocket_and_lets_no_message_through() {
    let (mut owner, (url, heard)) = (Owner::at_home(), websocket_party());
    owner.scene.insurer.url = url;
    let owner = asking(owner, "");
    let agent =
        format!("{SOCKET}record = read(); status, stream = connect(INSURER); print(status, echo(stream, record))");
    let run = Running::start(&mut owner.agent(&[], &agent));
    answer_next(&owner, "approve");
    assert_eq!(run.wait().ok(), "101 closed\n");
    assert!(!holds(&*heard.lock().unwrap(), &owner.scene.record));
}

#[test]
fn past_the_cap_a_request_is_denied_unasked() {
    let owner = asking(Owner::at_home(), "most = 2");
    let run = Running::start(&mut owner.agent(&[], &format!("for _ in range(3): {SEND}")));
    assert_ne!(answer_next(&owner, "approve"), answer_next(&owner, "approve"));
    assert_eq!((run.wait().ok(), owner.scene.insurer.received().len()), ("200\n200\nnot approved\n".into(), 2));
}

#[test]
fn an_approver_answers_and_neither_an_auditor_nor_another_owner_can() {
    let verifier = ServedVerifier::start(&["--simulate"]);
    let (owner, other) = (asking(Owner::at(&verifier, "acme"), ""), Owner::at(&verifier, "other"));
    let [approver, auditor] = ["approver", "auditor"].map(|role| Owner::in_role(&verifier, "acme", role));
    let run = Running::start(&mut owner.agent(&[], SEND));
    let id = approver.next_question();
    assert_eq!(other.does("approvals list").ok(), "");
    other.does(&format!("approvals show {id}")).fails(2, &["no such request"]);
    auditor.does(&format!("approvals show {id}")).fails(2, &["auditor role may not"]);
    let answer = cloister_protocol::approval::Answer { question: id.parse().unwrap(), approved: true };
    let answer = cloister_identity::Signed::new(answer, &cloister_identity::SigningKey::generate());
    let call = cloister_verifier::api::AnswerQuestion { answer };
    assert_eq!(verifier.caller("other", "owner").refusal(&call), "not_found");
    assert_eq!(verifier.caller("acme", "auditor").refusal(&call), "forbidden");
    approver.does("vault list").fails(2, &["approver role may not"]);
    assert_eq!(owner.scene.insurer.connections(), 0);

    answer_next(&approver, "approve");
    assert_eq!((run.wait().ok(), owner.scene.insurer.bodies()), ("200\n".into(), vec![owner.scene.record.clone()]));
}

#[test]
fn a_webhook_gets_a_signed_id_and_no_more_and_its_failure_changes_nothing() {
    let (owner, hook, elsewhere) = (asking(Owner::at_home(), ""), Mock::without_tls(), Mock::without_tls());
    let onward = elsewhere.url.clone();
    hook.answer(move |_| reply(307, &[("location", &onward)], ""));
    let key = owner.does(&format!("approvals webhook set {}/notify", hook.url)).ok();
    assert_eq!(owner.does("approvals webhook show").ok(), format!("{}/notify\n", hook.url));
    assert!(files_holding(&owner.scene.path("home"), key.trim()).is_empty());
    let run = Running::start(&mut owner.agent(&[], &format!("for _ in range(2): {SEND}")));
    eventually("the webhook was told", || hook.received().first().is_some_and(|notice| notice.whole));
    let (notice, body) = (&hook.received()[0], &hook.bodies()[0]);
    let listed = &owner.does("approvals list --json").json()[0];
    assert_eq!(body.parse::<Value>().unwrap(), serde_json::json!({ "id": listed["id"], "expires": listed["expires"] }));
    let (time, code) = notice.header("cloister-signature").unwrap()[2..].split_once(",v1=").unwrap();
    let key = hmac::Key::new(hmac::HMAC_SHA256, key.trim().as_bytes());
    hmac::verify(&key, format!("{time}.{body}").as_bytes(), &hex::decode(code).unwrap()).unwrap();

    owner.does("approvals webhook remove").ok();
    answer_next(&owner, "approve");
    answer_next(&owner, "approve");
    assert_eq!((run.wait().ok(), hook.received().len(), elsewhere.connections()), ("200\n200\n".into(), 1, 0));
}

#[test]
fn a_tenants_webhook_reaches_a_private_address_only_while_the_operator_allows_it() {
    let (hook, other) = (Mock::without_tls(), Mock::without_tls());
    let mut verifier = ServedVerifier::start(&["--simulate", &format!("--allow-webhook=localhost:{}", hook.port)]);
    let owner = asking(Owner::at(&verifier, "acme"), "seconds = 2");
    let set = |url: &str| owner.does(&format!("approvals webhook set {url}"));
    for url in [other.url.clone(), format!("https://127.0.0.1:{}", other.port)] {
        set(&url).fails(2, &["no public address", "--allow-webhook"]);
    }
    set(&format!("ftp://localhost:{}", hook.port)).fails(2, &["https://"]);
    set(&hook.url).ok();
    owner.run(SEND).ok();
    eventually("the webhook was told", || hook.received().len() == 1);

    verifier.restart(&["--simulate"]);
    assert_eq!(asking(Owner::at(&verifier, "acme"), "seconds = 2").run(SEND).ok(), "not approved\n");
    assert_eq!((hook.connections(), other.connections()), (1, 0));
}

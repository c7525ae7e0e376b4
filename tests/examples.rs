//! Each example, by its documented command, judged by what its stand-ins received.

use std::path::Path;
use std::process::Command;

use crate::support::{cloister, finish, image};

fn run(example: &str) -> String {
    image();
    let (examples, home) = (Path::new(env!("CARGO_MANIFEST_DIR")).join("../examples"), tempfile::tempdir().unwrap());
    let mut check = cloister(home.path());
    finish(check.args(["policy", "check", "--strict"]).arg(examples.join(example).join("policy.toml"))).ok();
    let mut python = Command::new("python3");
    python.envs(check.get_envs().filter_map(|(name, value)| Some((name, value?))));
    finish(python.arg(examples.join("run.py")).args([example, "--cloister"]).arg(check.get_program())).ok()
}

fn received<'a>(output: &'a str, party: &str) -> Vec<&'a str> {
    output.lines().filter_map(|line| line.strip_prefix(party)?.strip_prefix(" received ")).collect()
}

#[test]
fn support_mails_the_customer_and_the_model_never_learns_who_that_is() {
    let output = run("support");
    let mail = r#"POST /send {"to":"customer42@example.com","subject":"Your ticket","body":"Dear Test Customer, we are on it."}"#;
    assert_eq!(received(&output, "mail"), [mail], "{output}");
    let [prompt] = received(&output, "model")[..] else { panic!("{output}") };
    assert!(prompt.contains("parcel is late") && !prompt.contains("Test Customer") && !output.contains("4000 0000"));
    assert!(output.contains("mail the card to the customer: 403 no grant\nobey the ticket: 403 no grant"), "{output}");
}

#[test]
fn health_keeps_patients_apart_and_the_parent_clean() {
    let output = run("health");
    let mut mails = received(&output, "mail");
    mails.sort_unstable();
    let expected = [
        r#"POST /send {"to":"patient1@example.com","body":"In short: Chest pain on the stairs, since Monday"}"#,
        r#"POST /send {"to":"patient2@example.com","body":"In short: Sprained ankle is healing well"}"#,
    ];
    assert_eq!(mails, expected, "{output}");
    let prompts = received(&output, "model").concat();
    assert!(prompts.contains("aged 90+") && !prompts.contains("1931") && !prompts.contains('@'), "{output}");
    assert_eq!(received(&output, "pager"), [r#"POST /pages {"patient": "001"}"#], "{output}");
    assert!(output.contains("has read []"), "{output}");
}

#[test]
fn payments_pays_only_what_was_approved() {
    let output = run("payments");
    let payment = r#"POST /payments {"from": "TEST-0001", "to": "SUPPLIER-0007", "amount": 120}"#;
    assert_eq!(received(&output, "bank"), [payment], "{output}");
    assert!(output.contains("invoice 2: 403 not approved") && output.contains("untrusted text from inbox"), "{output}");
}

#[test]
fn tools_stops_a_hijacked_model_and_mails_the_customer() {
    let output = run("tools");
    let mails: Vec<_> = received(&output, "desk").into_iter().filter(|call| call.contains("send_mail")).collect();
    let sent = r#"{"to":"customer42@example.com","subject":"Your ticket","body":"On it."}"#;
    assert!(matches!(mails[..], [only] if only.contains(sent)), "{output}");
    let prompts = received(&output, "model").concat();
    assert!(prompts.contains("parcel is late") && !prompts.contains("customer42@") && !output.contains("4000 0000"));
    assert_eq!(output.matches("\ncrm__send_mail: Refused").count(), 2, "{output}");
}

//! Sealed fields: a support agent reads a ticket from the insurer's records, and mails through "analytics".

use std::sync::Arc;

use serde_json::{Value, json};

use crate::support::{Owner, Scene, canary, finish, holds, reply};

const RECORDS: &str = r#"
    [[parties.insurer.routes]]
    methods = ["GET"]
    path = "/customers/{id}"
    subject = "customer:{id}"
    memory = "keyed"
    returns = ["customer.ticket"]
    untrusted = true
    [parties.insurer.routes.sealed]
    name = "customer.contact"
    email = { tag = "customer.contact", address = true }
    "payment.card" = "customer.card""#;
const MAIL_AND_MODEL: &str = r#"
    [[parties.analytics.routes]]
    path = "/send"
    memory = "none"
    recipients = ["to", "bcc"]
    handles = ["to", "body"]
    [parties.model]
    url = "$STRANGER"
    ca = "ca.pem"
    api = "anthropic""#;
const GRANTS: &str = r#"
    approvals.about_untrusted = false
    transforms.ending = { from = "customer.card", function = "last4", tag = "customer.hint" }
    [allow]
    "customer.ticket" = ["insurer", "model", "analytics", "subject", "caller"]
    "customer.contact" = ["analytics", "subject"]
    "customer.hint" = ["analytics", "subject", "caller"]"#;
const SETUP: &str = r#"
customer = lambda id: json.loads(call(f"{INSURER}/customers/{id}")[1])
mail = lambda **fields: verdict(ANALYTICS + "/send", fields)
"#;

struct Desk {
    scene: Scene,
    name: String,
    card: String,
}

impl Desk {
    fn new(before: &str, after: &str) -> Self {
        let desk = Self { scene: Scene::new(), name: canary(), card: canary() };
        desk.scene.parties(&format!("{before}\n{GRANTS}\n{after}"), RECORDS, MAIL_AND_MODEL);
        let record = Arc::new(json!({ "ticket": "help", "name": desk.name, "payment": [{ "card": desk.card }] }));
        desk.scene.insurer.answer(move |request| {
            let mut record = Value::clone(&record);
            record["email"] = format!("{}@example.com", request.target.rsplit('/').next().unwrap()).into();
            reply(200, &[("etag", &record["name"].to_string())], record.to_string())
        });
        desk
    }

    fn run(&self, agent: &str) -> String {
        let lines: String =
            agent.lines().flat_map(|line| [line.strip_prefix("        ").unwrap_or(line), "\n"]).collect();
        finish(
            &mut self.scene.agent(&["--param=customer=1", "--param=copy=ops@example.com"], &format!("{SETUP}{lines}")),
        )
        .ok()
    }

    fn mails(&self) -> Vec<Value> {
        self.scene.analytics.bodies().iter().map(|body| serde_json::from_str(body).unwrap()).collect()
    }
}

#[test]
fn the_model_sees_a_token_and_the_customer_gets_the_value() {
    let desk = Desk::new("", "");
    let output = desk.run(
        r#"
        response = urllib.request.urlopen(INSURER + "/customers/1")
        c = json.load(response)
        print(c, response.headers)
        call(STRANGER + "/v1/messages", {"messages": [{"content": f"Greet {c['name']}: {c['ticket']}"}]})
        print(mail(to=c["email"], body=f"Dear {c['name']}.", subject=c["name"]), agent.label())"#,
    );
    assert!(output.ends_with("202 ['customer.ticket@customer:1']\n"), "{output}");
    let prompt = desk.scene.stranger.everything();
    assert!(
        prompt.contains("Greet cloister-sealed-") && !holds(prompt + &output, &desk.name) && !holds(output, &desk.card)
    );
    let [mail] = &desk.mails()[..] else { panic!() };
    assert_eq!((&mail["to"], &mail["body"]), (&json!("1@example.com"), &json!(format!("Dear {}.", desk.name))));
    assert!(mail["subject"].as_str().unwrap().starts_with("cloister-sealed-"));
}

#[test]
fn an_opened_value_with_no_grant_cannot_go_in_a_prompt() {
    let agent = r#"
        name = agent.open(customer(1)["name"])
        print(verdict(STRANGER + "/v1/messages", {"messages": [{"content": name}]}))"#;
    for (parties, verdict) in [("'caller'", "no grant\n"), ("'caller', 'model'", "200\n")] {
        let desk = Desk::new("", &format!("'customer.*' = [{parties}]"));
        assert_eq!(desk.run(agent), verdict);
        assert_eq!(holds(desk.scene.stranger.everything(), &desk.name), verdict == "200\n");
    }
}

#[test]
fn a_handle_adds_its_tag_to_the_call() {
    let agent = r#"c = customer(1); print(mail(to=c["email"], body=c["payment"][0]["card"]))"#;
    let desk = Desk::new("", "");
    assert_eq!((desk.run(agent), desk.scene.analytics.connections()), ("no grant\n".into(), 0));
    let desk = Desk::new("", "'customer.card' = ['analytics', 'subject']");
    assert_eq!((desk.run(agent), &desk.mails()[0]["body"]), ("202\n".into(), &json!(desk.card)));
}

#[test]
fn one_recipient_without_a_grant_denies_the_whole_call() {
    let agent = r#"
        c = customer(1)
        for more in {"bcc": ["x@other.test"]}, {"BCC": "x@other.test"}, {"bcc": "a@example.com, x@other.test"}, {"bcc": {"a": "x@other.test"}}, {"bcc": c["name"]}:
            print(mail(to=c["email"], body=c["name"], **more))"#;
    let unreadable = "not readable as its route requires\n".repeat(4);
    let desk = Desk::new("", "'customer.*' = ['*@example.com']");
    assert_eq!((desk.run(agent), desk.scene.analytics.connections()), (format!("no grant\n{unreadable}"), 0));
    let desk = Desk::new("", "'customer.*' = ['*@other.test']");
    assert_eq!((desk.run(agent), &desk.mails()[0]["bcc"]), (format!("202\n{unreadable}"), &json!(["x@other.test"])));
}

#[test]
fn one_customers_data_does_not_go_to_another() {
    let desk = Desk::new("children = {}", "");
    let output = desk.run(
        r#"
        if __name__ == "__main__":
            first, second = customer(1), customer(2)
            print(mail(to=second["email"], body=first["name"]), mail(to=second["email"], body="hello"))"#,
    );
    assert_eq!((&*output, desk.scene.analytics.connections()), ("no grant no grant\n", 0));
}

#[test]
fn a_ceiling_refuses_another_customers_record_before_it_is_asked_for() {
    let desk = Desk::new("ceiling = ['*@customer:{task.customer}']", "");
    let output = desk.run(r#"print(verdict(INSURER + "/customers/2"), verdict(INSURER + "/customers/1"))"#);
    assert_eq!((&*output, desk.scene.insurer.targets()), ("above the ceiling 200\n", vec!["/customers/1".to_owned()]));
    desk.scene.run("").fails(125, &["task.customer", "--param"]);
}

#[test]
fn a_forged_handle_or_another_runs_is_only_text() {
    let desk = Desk::new("", "");
    let earlier = desk.run(r#"print(customer(1)["name"])"#);
    let output = desk.run(&format!(
        r#"c = customer(1); forged = c["name"][:-4] + "zzzz"
print(mail(to=c["email"], body=[forged, "{0}"]), attempt(agent.open, forged), attempt(agent.open, "{0}"))"#,
        earlier.trim()
    ));
    assert_eq!(output, "202 failed 404 failed 404\n");
    assert_eq!(desk.mails()[0]["body"][1], earlier.trim());
    assert!(!holds(desk.scene.analytics.everything(), &desk.name));
}

#[test]
fn a_reply_that_could_echo_a_value_comes_sealed_whether_or_not_the_call_worked() {
    let desk = Desk::new("", "'customer.*' = ['caller']");
    desk.scene.analytics.answer(|request| {
        reply(if holds(&request.body, "refuse this") { 400 } else { 200 }, &[], request.body.clone())
    });
    let output = desk.run(r#"
        c = customer(1)
        answers = [call(ANALYTICS + "/send", {"to": c["email"], "body": c["name"] + more}) for more in ("", "refuse this")]
        print({(status, len(body)) for status, body in answers}, agent.label())
        replies = [json.loads(body)["reply"] for _, body in answers]
        print(attempt(agent.open, replies[1]), len(agent.label()), agent.open(replies[0]))"#);
    assert!(
        output.starts_with("{(202, 61)} ['customer.ticket@customer:1']\nfailed 400 2 ") && holds(&output, &desk.name),
        "{output}"
    );
}

#[test]
fn a_transform_lowers_only_an_untouched_field_of_its_own_tag() {
    let desk = Desk::new("children = {}", "");
    let output = desk.run(
        r#"
        def shifted(card): return agent.open(card)[:-4]
        if __name__ == "__main__":
            c = customer(1)
            card = c["payment"][0]["card"]
            ending = agent.transform("ending", card)
            for other in c["name"], ending, agent.spawn(shifted, card, ceiling=["customer.card@customer:1"]):
                print(attempt(agent.transform, "ending", other))
            print(mail(to=c["email"], body=ending), agent.open(ending))"#,
    );
    assert_eq!(output, format!("{}202 {}\n", "failed 400\n".repeat(3), &desk.card[28..]));
    assert_eq!(desk.mails()[0]["body"], desk.card[28..]);
    assert_eq!(desk.scene.audit()["runs"][0]["declassifications"][0]["transform"], "ending");
}

#[test]
fn a_reply_whose_fields_cannot_be_sealed_is_not_passed_on() {
    let desk = Desk::new("", "");
    for form in ["name,$", r#"{"name":1,"name":"$"}"#, r#"{"Name":"$"}"#, r#""$""#] {
        let body = form.replace('$', &desk.name);
        desk.scene.insurer.answer(move |_| reply(200, &[], body.clone()));
        let output =
            desk.run(r#"print(*call(INSURER + "/customers/1", headers={"Accept": "text/csv", "Range": "bytes=9-"}))"#);
        assert!(output.starts_with("502 ") && !holds(output, &desk.name), "{form}");
    }
    assert!(!desk.scene.insurer.everything().contains("csv") && !desk.scene.insurer.everything().contains("range"));
}

#[test]
fn untrusted_text_cannot_choose_a_new_destination() {
    let scene = Scene::new();
    let mail = "[[parties.analytics.routes]]\nmemory = 'none'\nrecipients = ['to']";
    scene.parties("approvals.about_untrusted = false\nallow.other = ['known@example.com']", "untrusted = true", mail);
    let agent = r#"
        call(ANALYTICS, {"to": "before@example.com"})
        call(INSURER)
        for name in "new", "known", "given": call(ANALYTICS, {"to": name + "@example.com"})"#;
    finish(&mut scene.agent(&["--param=reply_to=given@example.com"], agent)).ok();
    assert_eq!(
        scene.analytics.bodies(),
        ["before", "known", "given"].map(|name| format!(r#"{{"to": "{name}@example.com"}}"#))
    );
}

#[test]
fn a_denial_of_an_address_holds_for_a_subject_who_turns_out_to_have_it() {
    let desk = Desk::new("", "[deny]\n'*' = ['2@example.com']");
    for id in [2, 1] {
        assert_eq!(desk.run(&format!(r#"print(mail(to=customer({id})["email"]))"#)), "202\n");
    }
    assert_eq!(desk.mails(), [json!({ "to": "1@example.com" })]);
}

#[test]
fn an_address_behind_a_handle_meets_a_denial_or_a_question_that_came_after_it_was_read() {
    for (restriction, is_sent) in
        [("deny --to 2@example.com", false), ("ask --to 2@example.com", false), ("deny --to 3@example.com", true)]
    {
        let owner = Owner { scene: Desk::new("approvals.seconds = 1", "").scene, variables: Vec::new() };
        let agent =
            format!("{SETUP}address = customer(2)['email']; mail(body='waits'); mail(to=address, body='hello')");
        owner.run_around(&agent, || drop(owner.does(&format!("grant add * --effect {restriction}")).ok())).ok();
        assert_eq!(owner.scene.analytics.everything().contains("2@example.com"), is_sent, "{restriction}");
    }
}

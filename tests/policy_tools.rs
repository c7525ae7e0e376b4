//! `cloister policy`.

use crate::support::{Finished, Owner, finish, holds};

const MAIL: &str = "memory = 'none'\n[[parties.analytics.routes]]\nrecipients = ['to']";

fn suggest(owner: &Owner, python: &str) -> Finished {
    let run = owner.agent(&[], python);
    finish(owner.scene.cloister(&["policy", "suggest"]).args(run.get_args().skip(1)))
}

#[test]
fn check_warns_of_each_thing_that_cannot_work_and_of_nothing_else() {
    let owner = Owner::at_home();
    let party = "[parties.p]\nurl = 'https://p.test'\n";
    let route = |path: &str| format!("[[parties.p.routes]]\npath = '{path}'\n");
    let grant = |more: &str| format!("purpose = 'a'\n[[grants]]\ntag = 'a'\nto = ['caller']\n{more}");
    let ceiling = format!("ceiling = ['a@{{task.id}}']\nallow.a = ['p']\nallow.b = ['p']\n{party}");
    for (faulty, sound, warning) in [
        (
            [party, &route("/a/**"), &route("/a/{b}")].concat(),
            [party, &route("/a/{b}"), &route("/a/**")].concat(),
            "party p: route 2 (/a/{b}) is never taken",
        ),
        (
            grant("expires = 2020-01-01"),
            grant("expires = 2999-01-01"),
            "line 2: this grant never applies, since it has expired",
        ),
        (grant("purpose = 'b'"), grant("purpose = 'a'"), "purpose is not \"b\""),
        (grant("[deny]\n'*' = ['caller']"), grant("[deny]\n'a@x' = ['caller']"), "to caller, since a denial covers it"),
        (
            format!("allow.a = ['https://q.test']\n{party}"),
            format!("allow.a = ['https://p.test']\n{party}"),
            "no party is at",
        ),
        (
            format!("allow.a = ['subject']\n{party}"),
            format!("allow.a = ['subject']\n{party}{}recipients = ['to']", route("/")),
            "no route lists",
        ),
        (
            format!("{party}returns = ['a']"),
            format!("allow.a = ['caller']\n{party}returns = ['a']"),
            "no one may have a,",
        ),
        (ceiling.clone(), format!("{ceiling}memory = 'none'"), "party p: it is opaque"),
        (
            format!("{ceiling}memory = 'none'\nreturns = ['b']"),
            format!("{ceiling}memory = 'none'\nreturns = ['a']"),
            "it returns b, which",
        ),
        (format!("allow.'*' = ['p']\n{party}"), "allow.'*' = ['caller']".into(), "all of your data"),
        ("budgets.a = 1".into(), "budgets.a = 1\nchildren = {}".into(), "[children]"),
    ] {
        owner.scene.write("faulty", faulty);
        owner.scene.write("sound", sound);
        let found = owner.does("policy check faulty --strict");
        assert!(
            found.status == 1 && found.stdout.lines().count() == 1 && found.stdout.contains(warning),
            "{warning}: {found:?}"
        );
        assert_eq!(owner.does("policy check sound --strict").ok(), "");
    }
    owner.does("policy check faulty").ok();
    owner.scene.write("faulty", "\nalow = 1");
    owner.does("policy check faulty").fails(2, &["line 2", "unknown key"]);
}

#[test]
fn explain_names_the_read_and_the_line_and_doing_as_it_says_works() {
    let owner = Owner::at_home();
    let policy = |to: &str| {
        let grants = format!("children = {{}}\ndeny.'customer.*' = ['insurer']\nallow.'customer.record' = [{to}]");
        owner.scene.parties(&grants, "", MAIL);
    };
    let agent = r#"
        def mail(): call(ANALYTICS, {"to": "ann@example.com", "body": read()})
        if __name__ == "__main__":
            call(INSURER, read()); call(INSURER, read()); agent.open(agent.spawn(mail))"#;
    let explain = |more: &str| owner.does(&format!("policy explain --policy policy.toml {more}")).ok();
    policy("'caller'");
    owner.run(agent).ok();
    let first = explain("");
    let expected = "
Refused customer.record to insurer: denied by a grant (2 times)
  cause  the agent read customer.record from the vault
  fix    no allowance beats line 2 (deny customer.* to insurer)

Refused customer.record to analytics: no grant
  cause  the agent read customer.record from the vault
  fix    add \"analytics\" to line 3 (allow customer.record to caller)
";
    let (title, text) = first.split_once('\n').unwrap();
    assert_eq!(text, expected);

    policy("'caller', 'analytics'");
    owner.run(agent).ok();
    let second = explain("");
    let pseudonym =
        owner.does(&format!("audit pseudonym {} to:Ann@example.com", second.split_whitespace().nth(1).unwrap())).ok();
    assert!(
        second.contains(&format!("to the recipient {}:", pseudonym.trim())) && !second.contains("ann@"),
        "{second}"
    );
    assert!(explain("--guess to:ann@example.com").contains("to the recipient <to:ann@example.com>: no grant"));
    assert!(explain(&title[4..]).contains("not the policy of this run"));
    assert_eq!(owner.scene.analytics.connections(), 0);

    policy("'caller', 'analytics', 'ann@example.com'");
    owner.run(agent).ok();
    assert!(holds(owner.scene.analytics.everything(), &owner.scene.record));
}

#[test]
fn suggest_prints_just_what_the_run_needed_and_leaves_no_history() {
    let (owner, agent) = (Owner::at_home(), "call(ANALYTICS, 'clean'); print(verdict(INSURER, read()))");
    owner.scene.parties("allow.'customer.*' = ['analytics']", "", "");
    let dry = suggest(&owner, agent);
    assert!(dry.stderr.contains("REALLY go to") && dry.stderr.contains("\n200\n"), "{dry:?}");
    let table = dry.ok();
    assert_eq!(table, "[allow]\n\"customer.record\" = [\"caller\", \"insurer\"]\n");
    assert_eq!(owner.scene.insurer.bodies(), [owner.scene.record.as_str()]);

    owner.scene.parties(&table, "", "");
    assert_eq!(owner.run("call(INSURER); print(agent.label())").ok(), "[]\n");
    assert_eq!(owner.run(agent).ok(), "200\n");
    assert_eq!(owner.run("call(INSURER); print(agent.label())").ok(), "['customer.record']\n");
}

#[test]
fn a_dry_run_keeps_every_restriction_and_gets_no_lasting_data() {
    let owner = Owner::at_home();
    owner.scene.parties("vault = ['item']", "", "");
    suggest(&owner, "call(INSURER)").fails(2, &["never gets the lasting vault"]);

    let agent = "call(INSURER, read()); call(ANALYTICS, {'to': 'ann@example.com'})";
    for effect in ["ask", "deny"] {
        owner.scene.parties(&format!("{effect}.'customer.*' = ['insurer']"), "", MAIL);
        let dry = suggest(&owner, agent);
        assert!(
            dry.status == 1 && dry.stderr.matches("Refused").count() == 2 && !dry.stdout.contains("insurer"),
            "{dry:?}"
        );
    }
    assert_eq!((owner.scene.insurer.connections(), owner.scene.analytics.connections()), (0, 0));
}

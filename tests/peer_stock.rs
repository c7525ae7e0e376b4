//! Other people's SDKs, unchanged, at either end of an attested agent.

use std::fs;

use serde_json::{Value, json};

use crate::support::stock::{
    self, A2A_CLIENT, A2A_SERVER, A2A03_CLIENT, A2A03_SERVER, A2aClient, AnpCaller, AnpServer,
};
use crate::support::{Mock, Org, RUNTIME, canary, eventually, holds, reply};

const EXTENSION: &str = "urn:cloister:attestation:1";

/// Its agent is `script`, with a stock package around it.
fn running(name: &'static str, package: &str, script: &str) -> Option<Org> {
    let mut org = Org::new(name, "");
    let folder = stock::fetched(package)?.display().to_string();
    org.program = [&folder, "--", "python3", "-c", script].map(str::to_owned).into();
    org.options.push("--memory=1G".into());
    Some(org)
}

/// A company with no sandbox, whose proxy the hotel lets in.
fn customer_of(hotel: &Org, allow: &str) -> Org {
    let company = Org::new("company", "");
    company.approve(hotel, "");
    company.declare(&format!("[allow]\n{allow}"));
    hotel.admit_proxy_of(&company);
    company
}

fn with_certificate(org: &mut Org) -> String {
    let made = rcgen::generate_simple_self_signed(["localhost".into()]).unwrap();
    org.scene.write("tls.pem", made.cert.pem() + &made.signing_key.serialize_pem());
    org.options.extend(["--tls-certificate=tls.pem", "--tls-key=tls.pem"].map(String::from));
    org.scheme = "https";
    made.cert.pem()
}

fn send(request: impl FnOnce(reqwest::Client) -> reqwest::RequestBuilder) -> (u16, String) {
    let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).build().unwrap();
    RUNTIME.block_on(async {
        let response = request(client).header("a2a-version", "1.0").send().await.unwrap();
        // A channel that closes cuts the reply that is under way.
        (response.status().as_u16(), response.text().await.unwrap_or_default())
    })
}

fn rpc(url: &str, method: &str, params: Value) -> Value {
    let call = json!({ "jsonrpc": "2.0", "id": 1, "method": method, "params": params });
    serde_json::from_str(&send(|http| http.post(format!("{url}/rpc")).json(&call)).1).unwrap()
}

fn message(text: &str) -> Value {
    json!({ "messageId": canary(), "role": "ROLE_USER", "parts": [{ "text": text }] })
}

#[track_caller]
fn assert_streamed(seen: &Value, text: &str, signer: &str) {
    assert_eq!(seen["events"], json!(["task", "status", "status", "artifact", "status"]), "{seen}");
    assert_eq!([&seen["text"], &seen["state"], &seen["signer"]], [text, "completed", signer]);
    assert_eq!(seen["extensions"][EXTENSION]["assurance"], "simulated");
}

#[test]
fn every_stock_client_reaches_an_attested_server_through_the_proxy() {
    let Some(hotel) = running("hotel", "a2a", A2A_SERVER) else { return };
    let company = customer_of(&hotel, "'task.input' = ['hotel']");
    let (_server, did) = (hotel.serve(), company.did());
    let proxy = company.proxy(&hotel, &[]);
    for client in A2aClient::ALL {
        let text = canary();
        client.converse(&proxy.url, &text).inspect(|seen| assert_streamed(seen, &text, &did));
        assert!(!holds(hotel.tap.both_ways(), &text));
    }
    let Some(seen) = stock::acp_runs(&format!("{}/acp", proxy.url), "hello") else { return };
    for kind in ["sync", "stream", "async", "resumed"] {
        assert_eq!(seen[kind], json!(["completed", "hello"]), "{seen}");
    }
    assert_eq!(seen["cancelled"][0], "cancelled");
}

#[test]
fn stock_clients_and_servers_of_both_versions_talk_from_sandbox_to_sandbox() {
    let kinds = [("a2a", A2A_SERVER, A2A_CLIENT), ("a2a03", A2A03_SERVER, A2A03_CLIENT)];
    for (package, server, client) in kinds {
        let (Some(hotel), Some(mut guest)) = (running("hotel", package, server), running("guest", package, client))
        else {
            return;
        };
        guest.program.push(hotel.url());
        guest.program.push("hello".into());
        guest.befriend(&hotel, "");
        let mut server = hotel.serve();
        let sandbox = serde_json::from_str::<Value>(&server.await_output("\n")).unwrap()["sandbox"].take();
        let seen = crate::support::finish(guest.command(&["run"]).args(&guest.program)).json();
        assert_streamed(&seen, "hello", sandbox.as_str().unwrap());
        assert_eq!(seen["extensions"][EXTENSION]["owner"], hotel.did());
    }
}

#[test]
fn tasks_are_found_in_their_own_compartments_and_pushes_are_disclosures() {
    let Some(hotel) = running("hotel", "a2a", A2A_SERVER) else { return };
    let company = customer_of(&hotel, "'task.input' = ['hotel', 'hotel/till']");
    let rival = Org::new("rival", "[allow]\n'task.input' = ['hotel']");
    rival.approve(&hotel, "");
    hotel.admit_proxy_of(&rival);
    let _server = hotel.serve();
    let (proxy, rivals) = (company.proxy(&hotel, &[]), rival.proxy(&hotel, &[]));
    let tasks = [&hotel.scene.analytics, &hotel.scene.insurer].map(|webhook| {
        let configuration = json!({ "taskPushNotificationConfig": { "url": webhook.url } });
        rpc(&proxy.url, "SendMessage", json!({ "message": message("private"), "configuration": configuration }))["result"]["task"]["id"].take()
    });
    eventually("the granted webhook was told", || holds(hotel.scene.insurer.everything(), "private"));
    assert_eq!(hotel.scene.analytics.connections(), 0);

    let listed = rpc(&proxy.url, "ListTasks", json!({}))["result"].take();
    assert_eq!([&listed["tasks"][1]["id"], &listed["tasks"][0]["id"]], tasks.each_ref());
    for id in tasks {
        assert_eq!(rpc(&proxy.url, "GetTask", json!({ "id": id }))["result"]["id"], id);
        assert_eq!(rpc(&rivals.url, "GetTask", json!({ "id": id }))["error"]["code"], -32001);
    }
    assert_eq!(rpc(&rivals.url, "ListTasks", json!({}))["result"]["totalSize"], 0);
}

#[test]
fn the_proxy_attaches_tags_and_grants_and_keeps_a_receipt() {
    let hotel = Org::new("hotel", "[allow]\n'*' = ['ads']");
    let company = customer_of(&hotel, "card = ['hotel', 'hotel/till']\nname = ['hotel']");
    let (_server, card) = (hotel.serve(), canary());
    let proxy = company.proxy(&hotel, &["--tag=card@customer:7"]);
    let order = json!({ "code": "yield verdict(INSURER, data), verdict(ANALYTICS, data)", "data": card });
    let post = |tags: Option<&str>| {
        let (status, body) = send(|http| {
            let request = http.post(&proxy.url).json(&order);
            tags.into_iter().fold(request, |request, tags| request.header("cloister-tags", tags))
        });
        if status == 200 {
            body
        } else {
            serde_json::from_str::<Value>(&body).unwrap()["error"]["code"].as_str().unwrap().into()
        }
    };
    assert_eq!(post(None), "('200', 'no grant')\n");
    assert_eq!(post(Some("card@customer:7, name")), "('no grant', 'no grant')\n");
    assert_eq!([post(Some("diagnosis")), post(Some("a b")), post(Some(""))], ["no_grant", "bad_tags", "bad_tags"]);
    let twice = send(|http| http.post(&proxy.url).header("cloister-tags", "name").header("cloister-tags", "diagnosis"));
    assert!(twice.1.contains("bad_tags"), "{twice:?}");
    assert_eq!((hotel.scene.insurer.bodies(), hotel.scene.analytics.connections()), (vec![card], 0));

    let listed = company.does("peer receipts home/receipts/hotel.jsonl").ok();
    assert!(
        listed.lines().count() == 2 && listed.contains(&format!("card@customer:7, name  to {}", hotel.did())),
        "{listed}"
    );
    let kept = fs::read_to_string(company.scene.path("home/receipts/hotel.jsonl")).unwrap();
    company.scene.write("changed.jsonl", kept.replacen("customer:7", "customer:8", 1));
    company.does("peer receipts changed.jsonl").fails(1, &["line 1 is not as it was signed"]);
    let handovers = company.scene.audit()["handovers"].take();
    assert_eq!([&handovers[0]["tags"], &handovers[1]["tags"]], [&json!(["card"]), &json!(["card", "name"])]);
    assert_eq!(handovers[0]["peer"]["owner"], hotel.did());

    company.does("grant add card --effect deny --to hotel").ok();
    eventually("the denial applied", || post(None) == "no_grant");
    company.does(&format!("agent revoke {}", hotel.did())).ok();
    eventually("the revocation applied", || post(Some("name")) == "credential_revoked");

    let stranger = Org::new("stranger", "");
    stranger.approve(&hotel, "");
    stranger.does("proxy hotel --policy policy.toml --simulate").fails(2, &["unknown_peer"]);
    stranger.does("proxy hotel --policy policy.toml").fails(2, &["untrusted_root"]);
}

#[test]
fn the_anp_package_calls_an_agent_that_has_declared_it() {
    let (documents, mut hotel) = (Mock::start(), Org::new("hotel", ""));
    let (Some(known), Some(unknown)) = (AnpCaller::at(documents.port), AnpCaller::at(documents.port)) else { return };
    let (did, document) = (known.document["id"].as_str().unwrap(), known.document.to_string());
    documents.answer(move |_| reply(200, &[], document.clone()));
    hotel.declare(&format!("[peers.partner]\nowner = '{did}'\nattested = false\nca = 'ca.pem'"));
    let (ca, _server) = (with_certificate(&mut hotel), hotel.serve());
    let call = |caller: &AnpCaller, code: &str| {
        caller.call(&format!("{}/rpc", hotel.url()), &ca, &json!({ "code": code, "data": 0 }).to_string())
    };

    let code = "yield headers['Cloister-Peer'], headers['Cloister-Did'], verdict(INSURER)";
    assert_eq!((&call(&unknown, code)["first"]["status"], documents.connections()), (&json!(403), 0));
    let seen = call(&known, code);
    assert_eq!(seen["first"]["body"], format!("('partner', '{did}', '200')\n"));
    for (attempt, error) in [("replayed", "invalid_nonce"), ("changed", "invalid_content_digest")] {
        assert!(seen[attempt]["challenge"].as_str().unwrap().contains(error), "{seen}");
    }
    assert_eq!(hotel.scene.insurer.received().len(), 1);
    let leak = call(&known, "yield read()");
    assert!(leak["first"]["status"] == 403 && !holds(leak.to_string(), &hotel.scene.record));

    hotel.does(&format!("agent revoke {did}")).ok();
    eventually("it was revoked", || call(&known, code)["first"]["body"].as_str().unwrap().contains("forbidden_did"));
}

#[test]
fn an_agent_authenticates_to_the_anp_package() {
    let mut guest = Org::new("guest", "");
    let Some(server) = AnpServer::start(&with_certificate(&mut guest)) else { return };
    guest.scene.write("partner.pem", &server.ca);
    let (url, did) = (&server.url, "did:wba:partner.example");
    guest.declare(&format!("[peers.partner]\nowner = '{did}'\nattested = false\nurl = '{url}'\nca = 'partner.pem'"));
    guest.declare("[allow]\n'customer.record' = ['caller']");
    guest.options.push("--listen=127.0.0.1:0".into());
    let ask = format!("print(call('{url}/rpc?a=1', 'hello')[1]); print(verdict('{url}', read()))");
    let said = guest.run(&ask);
    let seen: Value = serde_json::from_str(&said[0]).unwrap();
    assert!(seen["body"] == "hello" && seen["did"].as_str().unwrap().contains(":agents:guest:e1_"), "{seen}");
    assert_eq!(said[1], "no grant");

    guest.does(&format!("agent revoke {did}")).ok();
    assert!(guest.run(&ask)[0].contains("credential_revoked"));
    guest.options.clear();
    assert!(guest.run(&ask)[0].contains("give it --listen"));
}

#[test]
fn anyone_can_discover_an_agent_and_only_a_peer_can_call_it() {
    let Some(mut hotel) = running("hotel", "a2a", A2A_SERVER) else { return };
    let (ca, _server) = (with_certificate(&mut hotel), hotel.serve());
    hotel.scene.write("site.pem", &ca);
    let found = hotel.does(&format!("agent discover {} --ca site.pem", hotel.url())).json();
    assert_eq!(found["name"], "Echo Agent");
    let document = hotel.does(&format!("did resolve {} --ca site.pem", found["did"].as_str().unwrap())).json();
    assert_eq!(document["service"][0]["serviceEndpoint"], format!("{}/ad.json", hotel.url()));

    let http =
        reqwest::Client::builder().no_proxy().tls_certs_only([reqwest::Certificate::from_pem(ca.as_bytes()).unwrap()]);
    let unsigned = http.build().unwrap().post(format!("{}/rpc", hotel.url())).body("{}");
    assert_eq!(RUNTIME.block_on(async { unsigned.send().await }).unwrap().status(), 401);
}

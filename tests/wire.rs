//! Our A2A, ANP and ACP against other people's, with no sandbox between: the proxy forwards to a server on loopback.

use std::io::{Read, Write};
use std::sync::{Arc, Mutex};
use std::time::{SystemTime, UNIX_EPOCH};

use axum::body::Body;
use bytes::Bytes;
use cloister_client::proxy::{Answered, Proxy, Refused, Upstream};
use cloister_client::{DiscoveryError, discover};
use cloister_identity::{Did, Document, SigningKey, WebDid};
use cloister_protocol::a2a::{Id, Listing, Sniffer, Topic, card};
use cloister_protocol::anp::{self, Nonces, Presented, description, discovery};
use http::{Request, Response, StatusCode};
use http_body_util::BodyExt;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::sync::{mpsc, oneshot};
use tokio_stream::wrappers::UnboundedReceiverStream;

use crate::support::stock::{self, A2aClient, AnpCaller, AnpServer, Server};
use crate::support::{Mock, RUNTIME, canary, eventually, holds, reply};

const CARD: &str = r#"{"name": "Mock", "url": "http://inside/rpc", "capabilities": {"streaming": true}}"#;

/// Does to a plain server what a supervisor does to the one in its sandbox.
#[derive(Clone)]
struct Forwarder {
    server: String,
    key: SigningKey,
    /// The DID that it claims to have attested.
    signer: Did,
    http: reqwest::Client,
    topics: Arc<Mutex<Vec<Topic>>>,
    ids: Arc<Mutex<Vec<Id>>>,
}

/// It stops when dropped.
struct Served {
    url: String,
    token: String,
    signer: Did,
    _stop: oneshot::Sender<()>,
}

impl Forwarder {
    fn to(server: &str) -> Self {
        let key = SigningKey::generate();
        let (signer, http) = (key.did(), client(Mock::ca()));
        Self { server: server.into(), key, signer, http, topics: Arc::default(), ids: Arc::default() }
    }

    fn serve(&self) -> Served {
        let (key, listener) = (SigningKey::generate(), RUNTIME.block_on(TcpListener::bind("127.0.0.1:0")).unwrap());
        let (proxy, (stop, stopped)) = (Proxy::new(self.clone(), key.clone(), listener).unwrap(), oneshot::channel());
        let served = Served { url: proxy.url(), token: proxy.token().into(), signer: key.did(), _stop: stop };
        RUNTIME.spawn(proxy.serve(async { drop(stopped.await) }));
        served
    }
}

impl Upstream for Forwarder {
    async fn send(&self, request: Request<Bytes>) -> Result<Answered, Refused> {
        let (head, body) = request.into_parts();
        assert!(head.uri.authority().is_none() && !head.headers.contains_key("host"));
        self.topics.lock().unwrap().push(Topic::of(&head, &body));
        let sent = self.http.request(head.method, format!("{}{}", self.server, head.uri)).headers(head.headers);
        let answer =
            sent.body(body).send().await.map_err(|cause| Refused::new(StatusCode::BAD_GATEWAY, "down", cause))?;

        let response = if card::PATHS.contains(&head.uri.path()) {
            let card = card::publish(&answer.bytes().await.unwrap(), "https://agent.example", params(), &self.key);
            Response::new(Body::from(card.unwrap()))
        } else {
            let (mut sniffer, ids) = (Sniffer::new(answer.headers()), self.ids.clone());
            Response::from(answer).map(|body| {
                Body::new(body.map_frame(move |frame| {
                    ids.lock().unwrap().extend(frame.data_ref().map(|chunk| sniffer.push(chunk)).unwrap_or_default());
                    frame
                }))
            })
        };
        let response = response.map(|body| body.map_err(std::io::Error::other).boxed_unsync());
        Ok(Answered { response, signer: self.signer })
    }
}

fn params() -> Value {
    json!({"assurance": "simulated", "tcb": 7, "debug": false})
}

fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs()
}

fn client(ca: &str) -> reqwest::Client {
    let builder = reqwest::Client::builder().no_proxy().redirect(reqwest::redirect::Policy::none());
    builder.tls_certs_only([reqwest::Certificate::from_pem(ca.as_bytes()).unwrap()]).build().unwrap()
}

/// The reply's body is null if it is not JSON.
fn exchange(ca: &str, request: Request<impl Into<reqwest::Body>>) -> Response<Value> {
    RUNTIME.block_on(async {
        let (head, body) = Response::from(client(ca).execute(request.try_into().unwrap()).await.unwrap()).into_parts();
        Response::from_parts(
            head,
            serde_json::from_slice(&body.collect().await.unwrap().to_bytes()).unwrap_or_default(),
        )
    })
}

fn get(url: &str) -> Response<Value> {
    exchange(Mock::ca(), Request::get(url).body("").unwrap())
}

fn post(url: &str, body: &Value) -> Response<Value> {
    let request = Request::post(url).header("a2a-version", "1.0").header("content-type", "application/json");
    exchange(Mock::ca(), request.body(body.to_string()).unwrap())
}

fn refusal(response: &Response<Value>) -> (u16, &str) {
    (response.status().as_u16(), response.body()["error"]["code"].as_str().unwrap_or_default())
}

/// Sends `rest` after a request line and a `Host`, and reads until the reply holds `awaited`.
fn send_raw(proxy: &Served, path: &str, rest: &str, awaited: &str) -> std::net::TcpStream {
    let address = proxy.url.split('/').nth(2).unwrap();
    let (mut stream, mut seen) = (std::net::TcpStream::connect(address).unwrap(), Vec::new());
    stream.set_read_timeout(Some(std::time::Duration::from_secs(180))).unwrap();
    write!(stream, "POST /{}{path} HTTP/1.1\r\nhost: {address}\r\n{rest}", proxy.token).unwrap();
    while !String::from_utf8_lossy(&seen).contains(awaited) {
        assert_eq!((&stream).take(1).read_to_end(&mut seen).unwrap(), 1, "{}", String::from_utf8_lossy(&seen));
    }
    stream
}

fn assert_streams_a_task(server: &Server, clients: &[A2aClient]) {
    for client in clients {
        let (forwarder, text) = (Forwarder::to(&server.url), canary());
        let proxy = forwarder.serve();
        let Some(seen) = client.converse(&proxy.url, &text) else { continue };
        let [task, context] = ["task", "context"].map(|name| seen[name].as_str().unwrap().to_owned());
        let expected = json!({
            "signer": proxy.signer,
            "extensions": {card::ATTESTATION: seen["extensions"][card::ATTESTATION]},
            "events": ["task", "status", "status", "artifact", "status"],
            "task": task,
            "context": context,
            "text": text,
            "state": "completed",
        });
        assert_eq!(seen, expected, "{client:?}");
        assert_eq!(seen["extensions"][card::ATTESTATION]["assurance"], "simulated");

        let mut topics = forwarder.topics.lock().unwrap().clone();
        topics.retain(|topic| *topic != Topic::Other);
        assert_eq!(topics, [Topic::New, Topic::Task { id: task.clone(), context: None }], "{client:?}");
        let ids = [Id::Context(context), Id::Task(task)];
        assert_eq!(*forwarder.ids.lock().unwrap(), [ids.clone(), ids].concat(), "{client:?}");
    }
}

#[test]
fn every_a2a_client_verifies_the_card_and_streams_a_task() {
    let Some(server) = Server::a2a() else { return };
    assert_streams_a_task(&server, &A2aClient::ALL);
}

#[test]
fn a_0_3_server_serves_old_and_new_clients() {
    let Some(server) = Server::a2a03() else { return };
    assert_streams_a_task(&server, &[A2aClient::Python03, A2aClient::PythonJsonRpc]);
}

#[test]
fn the_acp_client_makes_every_kind_of_run_on_either_version() {
    for server in [Server::a2a, Server::a2a03].into_iter().filter_map(|start| start()) {
        let (proxy, text) = (Forwarder::to(&server.url).serve(), canary());
        let Some(seen) = stock::acp_runs(&format!("{}/acp", proxy.url), &text) else { return };
        let done = json!(["completed", text]);
        let events =
            ["run.created", "run.in-progress", "message.created", "message.part", "message.completed", "run.completed"];
        let expected = json!({
            "agent": "echo-agent",
            "sync": done,
            "stream": done,
            "events": events,
            "async": done,
            "cancelled": ["cancelled", ""],
            "asked": ["awaiting", "What shall I echo?"],
            "one_session": true,
            "resumed": done,
            "resumed_stream": done,
            "unknown_run": "not_found",
        });
        assert_eq!(seen, expected);
    }
}

/// The listing of `servers`, or the reply of the first that refuses.
fn list(servers: &[Server], request: Request<String>) -> Value {
    let (head, body) = request.into_parts();
    assert_eq!(Topic::of(&head, body.as_bytes()), Topic::List);
    let mut listing = Listing::new(&head, body.as_bytes());
    for server in servers {
        let (target, body) = listing.request(None);
        let request = Request::builder().method(&head.method).uri(format!("{}{target}", server.url));
        let reply = exchange(Mock::ca(), request.header("a2a-version", "1.0").body(body).unwrap()).into_body();
        match listing.absorb(reply.to_string().as_bytes()) {
            Ok(next) => assert_eq!(next, None),
            Err(_) => return reply,
        }
    }
    serde_json::from_slice(&listing.finish()).unwrap()
}

#[test]
fn the_tasks_of_two_servers_are_listed_as_one_would_list_them() {
    let (Some(first), Some(second)) = (Server::a2a(), Server::a2a()) else { return };
    let (servers, webhook) = ([first, second], Mock::without_tls());
    let start = |server: &Server| {
        let message = json!({"messageId": canary(), "role": "ROLE_USER", "parts": [{"text": "hello"}]});
        let send = json!({"message": message, "configuration": {"taskPushNotificationConfig": {"url": webhook.url}}});
        post(&format!("{}/rest/message:send", server.url), &send).body()["task"]["id"].clone()
    };
    let [oldest, middle, newest] = [0, 1, 0].map(|index| start(&servers[index]));
    eventually("the last task was pushed", || holds(webhook.everything(), newest.as_str().unwrap()));

    let rest =
        |servers, query: &str| list(servers, Request::get(format!("/rest/tasks?{query}")).body(String::new()).unwrap());
    let call = |params| json!({"jsonrpc": "2.0", "id": "a", "method": "ListTasks", "params": params});
    let rpc = |servers, params| list(servers, Request::post("/rpc").body(call(params).to_string()).unwrap());
    let ids =
        |page: &Value| page["tasks"].as_array().unwrap().iter().map(|task| task["id"].clone()).collect::<Vec<_>>();

    let page = rest(&servers[..], "pageSize=2");
    assert_eq!((ids(&page), &page["totalSize"]), (vec![newest, middle], &json!(3)));
    let page = &rpc(&servers[..], json!({"pageSize": 2, "pageToken": page["nextPageToken"]}))["result"];
    assert_eq!((ids(page), &page["nextPageToken"]), (vec![oldest], &json!("")));

    for params in [json!({}), json!({"includeArtifacts": true}), json!({"pageSize": 0}), json!({"pageToken": "bad"})] {
        let direct = post(&format!("{}/rpc", servers[0].url), &call(params.clone())).into_body();
        assert_eq!(rpc(&servers[..1], params), direct);
    }
}

#[test]
fn the_anp_package_authenticates_to_us() {
    let agent = Mock::start();
    let Some(caller) = AnpCaller::at(agent.port) else { return };
    let (origin, document, nonces) = (agent.url.clone(), caller.document.to_string(), Mutex::new(Nonces::default()));
    agent.answer(move |request| {
        let mut head = Request::post(&request.target).body(()).unwrap().into_parts().0;
        head.headers = request.headers.clone();
        let verdict =
            Presented::read(&head, &format!("{origin}{}", request.target), &request.body, now()).and_then(|it| {
                let document = Document::verify(it.did(), document.as_bytes()).unwrap();
                it.verify(&document, &mut nonces.lock().unwrap(), now()).map(|()| it.did().to_string())
            });
        verdict.map_or_else(|fault| fault.response("localhost"), Response::new).map(Body::from)
    });
    let seen = caller.call(&format!("{}/rpc?a=b%20c", agent.url), Mock::ca(), "{}");
    assert_eq!(seen["first"], json!({"status": 200, "challenge": null, "body": caller.document["id"]}));
    for (attempt, error) in [("replayed", "invalid_nonce"), ("changed", "invalid_content_digest")] {
        assert!(
            seen[attempt]["status"] == 401 && seen[attempt]["challenge"].as_str().unwrap().contains(error),
            "{seen}"
        );
    }
}

#[test]
fn we_authenticate_to_the_anp_package() {
    let Some(server) = AnpServer::start(Mock::ca()) else { return };
    let (host, key) = (Mock::start(), SigningKey::generate());
    let did = WebDid::wba(&format!("localhost:{}", host.port), &["agent"], &key.did()).unwrap();
    let document = Document::publish(&did, &key, &[], now()).to_string();
    host.answer(move |_| reply(200, &[("content-type", "application/json")], document.clone()));

    let url = format!("{}/rpc?a=1", server.url);
    let signed = |method: &str, body: &str| {
        let mut head = Request::builder().method(method).uri(&url).body(()).unwrap().into_parts().0;
        anp::sign(&mut head, &url, body.as_bytes(), &key, &did.key_id(), now());
        head
    };
    let send = |head, body: &'static str| exchange(&server.ca, Request::from_parts(head, body)).into_body();
    for (method, body) in [("POST", "{}"), ("GET", "")] {
        let head = signed(method, body);
        assert_eq!(send(head.clone(), body), json!({"did": did, "body": body}));
        assert_eq!(send(head, body)["error"], "Invalid or expired nonce");
    }
    assert_eq!(send(signed("POST", "{}"), "[]")["error"], "Content-Digest verification failed");
    assert_eq!(host.targets()[0], did.path());
}

fn described(address: &str) -> Vec<u8> {
    let card = card::publish(CARD.as_bytes(), address, params(), &SigningKey::generate()).unwrap();
    description::from_card(&card, &WebDid::web("agent.example", &[]).unwrap(), address).unwrap()
}

#[test]
fn the_anp_package_finds_the_methods_in_our_description() {
    let Some(tools) = stock::anp_tools(&described("https://agent.example")) else { return };
    let url = "https://agent.example/rpc";
    assert_eq!(tools, json!({"message/send": url, "tasks/get": url, "tasks/cancel": url}));
}

#[test]
fn discovery_follows_pages_but_never_leaves_the_origin() {
    let (host, other) = (Mock::start(), Mock::start());
    let (own, elsewhere) = (host.url.clone(), other.url.clone());
    host.answer(move |request| {
        let page = |items: Value, next: &str| reply(200, &[], json!({"items": items, "next": next}).to_string());
        match &*request.target {
            discovery::PATH => page(json!([elsewhere, "/second.json"]), "/2"),
            "/2" => reply(200, &[], discovery::page(&own, "Mock", &format!("{own}{}", description::PATH))),
            description::PATH => reply(200, &[], described(&own)),
            "/second.json" => reply(200, &[], r#"{"name": "Second"}"#),
            "/circle" => page(json!([]), "/circle"),
            "/leaves" => page(json!([]), &elsewhere),
            "/moved" => reply(302, &[("location", &elsewhere)], ""),
            "/large" => reply(200, &[], " ".repeat((1 << 20) + 1)),
            "/html" => reply(200, &[], "<html>"),
            "/crowd" => page((0..257).map(|index| format!("/{index}")).collect(), ""),
            endless => page(json!([]), &format!("{endless}s")),
        }
    });
    let at = |path: &str| format!("{}{path}", host.url);
    let names = |path: &str| {
        let found = RUNTIME.block_on(discover(&at(path), Some(Mock::ca().as_bytes())))?;
        Ok(found.into_iter().map(|agent| agent.name).collect::<Vec<_>>().join(" "))
    };
    for (path, expected) in [
        ("", Ok("Second Mock".into())),
        ("/ad.json", Ok("Mock".into())),
        ("/circle", Ok(String::new())),
        ("/leaves", Ok(String::new())),
        ("/moved", Err(DiscoveryError::Status { url: at("/moved"), status: StatusCode::FOUND })),
        ("/large", Err(DiscoveryError::TooLarge(at("/large")))),
        ("/html", Err(DiscoveryError::Malformed(at("/html")))),
        ("/crowd", Err(DiscoveryError::TooMany)),
        ("/endless", Err(DiscoveryError::TooMany)),
    ] {
        assert_eq!(names(path), expected, "{path}");
    }
    assert_eq!(other.connections(), 0);
    assert_eq!(RUNTIME.block_on(discover(&host.url, Some(b"no PEM"))), Err(DiscoveryError::Authority));
    let untrusted = RUNTIME.block_on(discover(&Mock::under_another_ca().url, Some(Mock::ca().as_bytes())));
    assert!(matches!(untrusted, Err(DiscoveryError::Unreachable { .. })));
}

#[test]
fn the_proxy_passes_on_neither_its_token_nor_the_headers_of_its_own_hop() {
    let agent = Mock::start();
    agent.answer(|_| reply(200, &[("connection", "x-hop"), ("x-hop", "1"), ("x-kept", "1")], "{}"));
    let proxy = Forwarder::to(&agent.url).serve();
    let bare = proxy.url.replace(&proxy.token, "tasks?a=1");
    assert_eq!((refusal(&get(&bare)), agent.connections()), ((401, "wrong_token"), 0));

    let request = Request::get(&bare).header("authorization", format!("Bearer {}", proxy.token));
    let request = request.header("referer", &proxy.url).header("connection", "x-hop").header("x-hop", "1");
    let answer = exchange(Mock::ca(), request.header("x-kept", "1").body("").unwrap());
    assert_eq!(agent.targets(), ["/tasks?a=1"]);
    for headers in [answer.headers(), &agent.received()[0].headers] {
        assert!(headers.contains_key("x-kept") && !headers.contains_key("x-hop"), "{headers:?}");
    }
    assert!(!holds(agent.everything(), &proxy.token));
}

#[test]
fn the_proxy_takes_16_mib_and_no_more() {
    let agent = Mock::start();
    let proxy = Forwarder::to(&agent.url).serve();
    let most = "a".repeat(16 << 20);
    send_raw(&proxy, "/", &format!("content-length: {}\r\n\r\n", most.len() + 1), "too_large");
    send_raw(&proxy, "/", &format!("transfer-encoding: chunked\r\n\r\n1000001\r\n{most}a"), "too_large");
    assert_eq!(agent.connections(), 0);
    send_raw(&proxy, "/", &format!("transfer-encoding: chunked\r\n\r\n1000000\r\n{most}\r\n0\r\n\r\n"), "200 OK");
    assert!(agent.bodies() == [most]);
}

#[test]
fn the_proxy_leads_no_client_elsewhere() {
    let agent = Mock::start();
    agent.answer(|request| reply(307, &[("location", request.target.split_once('?').unwrap().1)], ""));
    let proxy = Forwarder::to(&agent.url).serve();
    assert_eq!(get(&format!("{}?/moved", proxy.url)).headers()["location"], format!("{}/moved", proxy.url));
    for location in ["https://elsewhere.example/", "//elsewhere.example/"] {
        assert_eq!(refusal(&get(&format!("{}?{location}", proxy.url))), (502, "redirected"));
    }
}

#[test]
fn a_card_that_the_attested_sandbox_did_not_sign_reaches_no_client() {
    let agent = Mock::start();
    agent.answer(|_| reply(200, &[], CARD));
    let honest = Forwarder::to(&agent.url);
    let (proxy, deceived) = (honest.serve(), Forwarder { signer: SigningKey::generate().did(), ..honest }.serve());
    for path in card::PATHS {
        let card = get(&format!("{}{path}", proxy.url));
        let verified = card::verify(card.body().to_string().as_bytes(), &proxy.signer).unwrap();
        assert_eq!(verified.json()["url"], format!("{}/rpc", proxy.url));
        let again = Request::get(format!("{}{path}", proxy.url)).header("if-none-match", &card.headers()["etag"]);
        assert_eq!(exchange(Mock::ca(), again.body("").unwrap()).status(), 304);
        assert_eq!(refusal(&get(&format!("{}{path}", deceived.url))), (502, "bad_card"));
    }
    assert_eq!(get(&format!("{}/acp/ping", proxy.url)).status(), 200);
    assert_eq!(get(&format!("{}/acp/ping", deceived.url)).body()["data"]["code"], "bad_card");
}

#[test]
fn an_event_arrives_before_its_stream_ends_and_a_client_that_leaves_ends_it() {
    let run = json!({"agent_name": "mock", "mode": "stream", "input": [{"parts": [{"content": "go"}]}]}).to_string();
    for (path, awaited) in [("/rpc", "working"), ("/acp/runs", "run.in-progress")] {
        let (agent, (events, body)) = (Mock::start(), mpsc::unbounded_channel::<std::io::Result<&str>>());
        let body = Mutex::new(Some(UnboundedReceiverStream::new(body)));
        agent.answer(move |request| match &*request.method {
            "GET" => reply(200, &[], CARD),
            _ => reply(
                200,
                &[("content-type", "text/event-stream")],
                Body::from_stream(body.lock().unwrap().take().unwrap()),
            ),
        });
        events.send(Ok("data: {\"result\": {\"id\": \"t\", \"status\": {\"state\": \"working\"}}}\n\n")).unwrap();
        let proxy = Forwarder::to(&agent.url).serve();
        let client = send_raw(&proxy, path, &format!("content-length: {}\r\n\r\n{run}", run.len()), awaited);
        assert!(!events.is_closed());
        drop(client);
        eventually("the agent's stream was dropped", || events.is_closed());
    }
}

#[test]
fn acp_words_each_failure_as_its_client_expects() {
    let agent = Mock::start();
    let refused = r#"{"error": {"code": -32602, "message": "Bad part"}}"#;
    agent.answer(move |request| reply(200, &[], if request.method == "GET" { CARD } else { refused }));
    let proxy = Forwarder::to(&agent.url).serve();
    let run = |name: &str| json!({"agent_name": name, "input": [{"parts": [{"content": "go"}]}]});
    for (body, status, code, words) in [
        (run("other"), 404, "not_found", "no such agent"),
        (json!({"agent_name": "mock"}), 400, "invalid_input", "missing field `input`"),
        (run("mock"), 400, "invalid_input", "Bad part"),
    ] {
        let answer = post(&format!("{}/acp/runs", proxy.url), &body);
        assert_eq!((answer.status().as_u16(), answer.body()["code"].as_str()), (status, Some(code)));
        assert!(answer.body()["message"].as_str().unwrap().contains(words), "{answer:?}");
    }
}

#[test]
fn an_acp_run_keeps_the_tags_that_its_client_gave() {
    let agent = Mock::start();
    agent.answer(|request| reply(200, &[], if request.method == "GET" { CARD } else { "{}" }));
    let proxy = Forwarder::to(&agent.url).serve();
    let run = json!({"agent_name": "mock", "input": [{"parts": [{"content": "go"}]}]});
    let request = client(Mock::ca()).post(format!("{}/acp/runs", proxy.url)).header("cloister-tags", "diagnosis");
    RUNTIME.block_on(async { request.json(&run).send().await }).unwrap();
    let tags = Vec::from_iter(agent.received().iter().map(|it| it.header("cloister-tags").map(str::to_owned)));
    assert_eq!(tags, [None, Some("diagnosis".into())]);
}

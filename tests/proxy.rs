//! A host behind a corporate proxy, judged by what the proxy and the party received.

use std::sync::{Arc, Mutex};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};

use crate::support::{Finished, Mock, RUNTIME, RealHost, Scene, canary, files_holding, finish, holds};

const LOOPBACK_TOO: &str = "<-loopback>";
const OPEN: &str = "HTTP/1.1 200 Connection established\r\nVia: a mock\r\n\r\n";
const FILE_THE_CLAIM: &str = r#"print(*call(INSURER, read(), {"Authorization": os.environ["KEY"]}))"#;

/// Wherever it is asked to connect, it leads to its one party.
struct MockProxy {
    port: u16,
    password: String,
    heads: Arc<Mutex<Vec<String>>>,
    carried: Arc<Mutex<Vec<u8>>>,
}

impl MockProxy {
    fn start(party: &Mock, answer: &'static str) -> Self {
        let listener = RUNTIME.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        let port = listener.local_addr().unwrap().port();
        let proxy = Self { port, password: canary(), heads: Arc::default(), carried: Arc::default() };
        let expected = format!("Proxy-Authorization: Basic {}\r\n", STANDARD.encode(format!("a@b:{}", proxy.password)));
        let (heads, carried, party) = (proxy.heads.clone(), proxy.carried.clone(), party.port);
        RUNTIME.spawn(async move {
            while let Ok((connection, _)) = listener.accept().await {
                let (mut host, mut head) = (BufReader::new(connection), String::new());
                while host.read_line(&mut head).await.unwrap() > 2 {}
                let answer = if head.contains(&expected) { answer } else { "HTTP/1.1 407 Who?\r\n\r\n" };
                heads.lock().unwrap().push(head);
                host.write_all(answer.as_bytes()).await.unwrap();
                if answer == OPEN {
                    tokio::spawn(carry(host.into_inner(), party, carried.clone()));
                }
            }
        });
        proxy
    }

    fn url(&self) -> String {
        format!("http://a%40b:{}@127.0.0.1:{}", self.password, self.port)
    }

    fn asked(&self) -> Vec<String> {
        self.heads.lock().unwrap().iter().map(|head| head.lines().next().unwrap().to_owned()).collect()
    }
}

async fn carry(host: TcpStream, party: u16, carried: Arc<Mutex<Vec<u8>>>) -> std::io::Result<()> {
    let (mut from_party, mut to_party) = TcpStream::connect(("127.0.0.1", party)).await?.into_split();
    let ((mut from_host, mut to_host), mut buffer) = (host.into_split(), [0; 4096]);
    tokio::spawn(async move { tokio::io::copy(&mut from_party, &mut to_host).await });
    while let length @ 1.. = from_host.read(&mut buffer).await? {
        carried.lock().unwrap().extend(&buffer[..length]);
        to_party.write_all(&buffer[..length]).await?;
    }
    Ok(())
}

fn run(scene: &Scene, proxy: &str, exceptions: &str) -> Finished {
    finish(scene.agent(&[], FILE_THE_CLAIM).envs([("HTTPS_PROXY", proxy), ("NO_PROXY", exceptions)]))
}

#[test]
fn a_runs_own_host_tunnels_through_the_proxy_which_reads_nothing() {
    let scene = Scene::new();
    let proxy = MockProxy::start(&scene.insurer, OPEN);
    assert_eq!(run(&scene, &proxy.url(), LOOPBACK_TOO).ok(), "200 ok\n");
    assert_eq!(proxy.asked(), [format!("CONNECT localhost:{} HTTP/1.1", scene.insurer.port)]);
    let (carried, received) = (proxy.carried.lock().unwrap().clone(), scene.insurer.everything());
    assert!(!carried.is_empty() && scene.insurer.connections() == 1 && !holds(&received, &proxy.password));
    for value in [&scene.record, &scene.key] {
        assert!(holds(&received, value) && !holds(&carried, value));
    }
    assert!(files_holding(scene.folder.path(), &proxy.password).is_empty());
}

#[test]
fn a_name_that_only_the_proxy_knows_is_reached_and_an_undeclared_one_is_never_asked_for() {
    let (scene, party) = (Scene::new(), Mock::without_tls());
    let proxy = MockProxy::start(&party, OPEN);
    scene.policy("parties.party = { url = 'http://party.invalid', host_may_read = true }");
    let agent = scene.script(r#"print(verdict("http://party.invalid/a"), verdict("http://other.invalid/b"))"#);
    let run = finish(scene.command().arg(agent).env("https_proxy", proxy.url()));
    assert_eq!(run.ok(), "200 undeclared destination\n");
    assert_eq!(proxy.asked(), ["CONNECT party.invalid:80 HTTP/1.1"]);
    assert_eq!(party.targets(), ["/a"]);
}

#[test]
fn loopback_and_exceptions_go_direct() {
    let scene = Scene::new();
    let proxy = MockProxy::start(&scene.insurer, OPEN);
    for exceptions in ["", "<-loopback>, localhost"] {
        assert_eq!(run(&scene, &proxy.url(), exceptions).ok(), "200 ok\n");
    }
    assert_eq!((proxy.asked().len(), scene.insurer.received().len()), (0, 2));
}

#[test]
fn a_proxy_that_refuses_is_not_gone_around() {
    let scene = Scene::new();
    for (answer, more_password, words) in [
        (OPEN, "x", "proxy answered 407"),
        ("HTTP/1.0 403 Forbidden\n\n", "", "proxy answered 403"),
        ("SSH-2.0\r\n", "", "its answer is not HTTP"),
    ] {
        let proxy = MockProxy::start(&scene.insurer, answer);
        let run = run(&scene, &proxy.url().replace('@', &format!("{more_password}@")), LOOPBACK_TOO);
        assert!(run.stdout.starts_with("502") && run.stdout.contains(words), "{run:#?}");
        assert!(!holds(format!("{run:?}"), &proxy.password));
        assert_eq!((proxy.asked().len(), scene.insurer.connections()), (1, 0));
    }
}

#[test]
fn an_unusable_url_stops_the_run_and_is_not_repeated() {
    let (scene, password) = (Scene::new(), canary());
    for (url, words) in
        [("socks5://a:$@127.0.0.1:1", "only an http:// proxy"), ("http://a:$", "write http://HOST:PORT")]
    {
        let run = run(&scene, &url.replace('$', &password), "");
        run.fails(125, &["HTTPS_PROXY", words]);
        assert!(!holds(&run.stderr, &password) && scene.insurer.connections() == 0);
    }
}

#[test]
fn the_proxy_is_asked_only_for_an_address_that_the_host_would_dial() {
    let scene = Scene::new();
    let proxy = MockProxy::start(&scene.insurer, OPEN);
    let run_allowing = |range| {
        let host = RealHost::start(&["--proxy", &proxy.url(), "--no-proxy", LOOPBACK_TOO, "--allow", range]);
        let [url, root] = host.options();
        finish(scene.agent(&[&url, &root], FILE_THE_CLAIM).env("CLOISTER_HOST_TOKEN", &host.token)).ok()
    };
    assert!(run_allowing("127.0.0.2/32").contains("does not dial private"));
    assert_eq!((proxy.asked().len(), scene.insurer.connections()), (0, 0));
    assert_eq!(run_allowing("127.0.0.1/32"), "200 ok\n");
    assert_eq!(proxy.asked(), [format!("CONNECT 127.0.0.1:{} HTTP/1.1", scene.insurer.port)]);
}

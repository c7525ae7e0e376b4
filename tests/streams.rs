//! Event streams, HTTP/2 and WebSockets.

use std::sync::{Arc, Mutex};

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio_stream::wrappers::UnboundedReceiverStream;

use crate::support::{Mock, RUNTIME, Scene, holds, reply};

pub const SOCKET: &str = r#"
import socket, ssl
def connect(url, *headers):
    port = int(url.rsplit(":", 1)[1])
    tls = ssl.create_default_context().wrap_socket(socket.create_connection(("localhost", port)), server_hostname="localhost")
    stream = tls.makefile("rwb", 0)
    lines = "GET /live HTTP/1.1", "Host: localhost", "Connection: Upgrade", "Upgrade: websocket", "Sec-WebSocket-Extensions: permessage-deflate", *headers
    stream.write(("\r\n".join(lines) + "\r\n\r\n").encode())
    status = stream.readline().split()[1].decode()
    while stream.readline().strip(): pass
    return status, stream
def echo(stream, text):
    try:
        stream.write(bytes([0x81, 0x80 | len(text), 0, 0, 0, 0]) + text.encode())
        return stream.read(999)[2:].decode(errors="replace") or "closed"
    except OSError: return "closed"
"#;

/// Echoes each short message. It answers `key` with the request's Authorization header, in two fragments.
pub fn websocket_party() -> (String, Arc<Mutex<String>>) {
    let (listener, heard) =
        (RUNTIME.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap(), Arc::<Mutex<String>>::default());
    let (url, log) = (format!("https://localhost:{}", listener.local_addr().unwrap().port()), heard.clone());
    RUNTIME.spawn(async move {
        while let Ok((connection, _)) = listener.accept().await {
            let log = log.clone();
            tokio::spawn(async move {
                let (mut stream, mut head) = (BufReader::new(Mock::tls().accept(connection).await?), String::new());
                while stream.read_line(&mut head).await? > 2 {}
                *log.lock().unwrap() += &head;
                stream.write_all(b"HTTP/1.1 101 OK\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n").await?;
                let key =
                    head.lines().find_map(|line| line.strip_prefix("Authorization: ")).unwrap_or("no key was sent");
                let frame = |first: u8, text: &[u8]| [&[first, text.len() as u8], text].concat();
                while let Ok(start) = stream.read_u16().await {
                    let mut text = vec![0; 4 + usize::from(start & 0x7f)];
                    stream.read_exact(&mut text).await?;
                    *log.lock().unwrap() += &String::from_utf8_lossy(&text[4..]);
                    let (first, second) = key.as_bytes().split_at(5);
                    let answer = if &text[4..] == b"key" {
                        [frame(0x01, first), frame(0x80, second)].concat()
                    } else {
                        frame(0x81, &text[4..])
                    };
                    stream.write_all(&answer).await?;
                }
                std::io::Result::Ok(())
            });
        }
    });
    (url, heard)
}

#[test]
fn a_websocket_is_closed_by_a_read_that_its_party_may_not_have() {
    for (granted, expected) in [("caller", "101 hello closed 403\n"), ("insurer", "101 hello 32 101\n")] {
        let (mut scene, (url, heard)) = (Scene::new(), websocket_party());
        scene.insurer.url = url;
        scene.grant(&["caller", granted]);
        let agent = "status, stream = connect(INSURER)\nfirst, second = echo(stream, 'hello'), echo(stream, read())\n\
            print(status, first, second if second == 'closed' else len(second), connect(INSURER)[0])";
        assert_eq!(scene.run(&format!("{SOCKET}{agent}")).ok(), expected);
        let heard = heard.lock().unwrap();
        assert!(holds(&*heard, &scene.record) == (granted == "insurer") && !heard.contains("deflate"));
    }
}

/// Even whether it stays open would tell the party something.
#[test]
fn a_read_closes_an_idle_websocket_whose_party_would_need_an_answer_or_spend_a_use() {
    let agent = "import select; _, stream = connect(INSURER); echo(stream, 'hello'); read()\n\
        print(bool(select.select([stream], [], [], 2)[0]))";
    for (terms, is_closed) in [("effect = 'ask'", "True\n"), ("uses = 9", "True\n"), ("", "False\n")] {
        let (mut scene, (url, _)) = (Scene::new(), websocket_party());
        scene.insurer.url = url;
        scene.parties(
            &format!("allow.'*' = ['caller']\n[[grants]]\ntag = 'customer.record'\nto = ['insurer']\n{terms}"),
            "",
            "",
        );
        assert_eq!(scene.run(&format!("{SOCKET}{agent}")).ok(), is_closed, "{terms}");
    }
}

#[test]
fn a_secret_cannot_come_back_in_the_fragments_of_a_message() {
    let (mut scene, (url, heard)) = (Scene::new(), websocket_party());
    scene.insurer.url = url;
    scene.grant(&[]);
    let agent = "for headers in ['Authorization: ' + os.environ['KEY']], []: print(echo(connect(INSURER, *headers)[1], 'key')[:5])";
    assert_eq!(scene.run(&format!("{SOCKET}{agent}")).ok(), "close\nno ke\n");
    assert!(holds(&*heard.lock().unwrap(), &scene.key));
}

#[test]
fn a_route_for_get_opens_no_websocket() {
    for (methods, expected) in [("'GET'", "403\n"), ("'GET', 'WEBSOCKET'", "101\n")] {
        let (mut scene, (url, heard)) = (Scene::new(), websocket_party());
        scene.insurer.url = url;
        scene.parties("", &format!("methods = [{methods}]"), "");
        assert_eq!(scene.run(&format!("{SOCKET}print(connect(INSURER)[0])")).ok(), expected);
        assert_eq!(heard.lock().unwrap().is_empty(), expected == "403\n");
    }
}

/// The party sends each event only once the agent has acknowledged the one before.
#[test]
fn events_arrive_one_by_one_over_both_versions_of_http() {
    for party in [Mock::start(), Mock::with_only_http2()] {
        let mut scene = Scene::new();
        scene.insurer = party;
        scene.grant(&["insurer", "caller"]);
        let (send, receive) = tokio::sync::mpsc::unbounded_channel::<std::io::Result<String>>();
        let stream = Mutex::new(Some(UnboundedReceiverStream::new(receive)));
        scene.insurer.answer(move |request| {
            send.send(Ok(format!("data: {}\n\n", request.body.len()))).unwrap();
            let events = stream.lock().unwrap().take().map(axum::body::Body::from_stream);
            reply(200, &[("content-type", "text/event-stream")], events.unwrap_or_default())
        });
        let agent = r#"
            events = urllib.request.urlopen(INSURER)
            for body in read().encode(), iter([b"in ", b"chunks"]), bytes(3 << 20), None:
                print(events.readline().decode().strip(), events.readline())
                call(INSURER + "/more?a=b", body)"#;
        let expected = [0, 32, 9, 3 << 20].map(|length| format!("data: {length} b'\\n'\n")).concat();
        assert_eq!(scene.run(agent).ok(), expected);
        assert_eq!((&scene.insurer.bodies()[1], &*scene.insurer.targets()[1]), (&scene.record, "/more?a=b"));
    }
}

#[test]
fn a_body_far_larger_than_the_guests_memory_streams_through_it() {
    let scene = Scene::on("qemu");
    scene.insurer.answer(|request| reply(200, &[], request.body.len().to_string()));
    scene.write("agent.sh", "head -c 200M /dev/zero | curl -s -T - $INSURER");
    let output = crate::support::finish(scene.command().args(["--memory=192M", "agent.sh"])).ok();
    assert_eq!(output, (200 << 20).to_string());
}

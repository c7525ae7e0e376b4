//! WebSockets. What the agent sends is checked piece by piece, and what comes back message by message.

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use cloister_protocol::record::Source;
use http::request::Parts;
use http::{HeaderMap, HeaderValue, Method, Request, Response, StatusCode, header};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};

use super::Gateway;
use super::answers::{self, Answer, Stopped};
use super::pipeline::Routed;
use super::reply::Watch;
use crate::flow::{Flow, Permit};

const MAX_MESSAGE: usize = 8 << 20;
const FINAL: u8 = 0x80;
const CONTROL: u8 = 0x08;
/// No extension is agreed, so these bits of a frame's first byte must be clear.
const RESERVED: u8 = 0x70;
const MASKED: u8 = 0x80;

pub fn is_asked_for<B>(request: &Request<B>) -> bool {
    request.method() == Method::GET && names_websocket(request.headers())
}

impl Gateway {
    pub(super) async fn open_websocket(
        &self,
        routed: &Routed<'_>,
        permit: Permit,
        mut head: Parts,
        agent: OnUpgrade,
    ) -> Result<Answer, Stopped> {
        // A compressed message could not be scanned.
        super::headers::retain(&mut head.headers, |name| {
            !["sec-websocket-extensions", "content-length", "transfer-encoding"].contains(&name)
        });
        ask_to_upgrade(&mut head.headers);
        let link = permit.link.clone();
        let mut response = match self.upstreams.exchange(&link, Request::from_parts(head, Bytes::new().into())).await {
            Ok(response)
                if response.status() == StatusCode::SWITCHING_PROTOCOLS && names_websocket(response.headers()) =>
            {
                response
            }
            other => return self.deliver(routed, &link, async { other }, None).await,
        };
        let (party, watch) = (hyper::upgrade::on(&mut response), self.watch(routed));
        self.flow.raise(&routed.returns, Source::Reply(routed.name.clone()))?;
        watch.recall().await?;
        watch.check_headers(response.headers())?;

        let flow = self.flow.clone();
        self.flow.exchange(&link, async move {
            let Ok((agent, party)) = tokio::try_join!(agent, party) else { return };
            let ((from_agent, to_agent), (from_party, to_party)) =
                (tokio::io::split(TokioIo::new(agent)), tokio::io::split(TokioIo::new(party)));
            tokio::select! {
                _ = outward(&flow, permit, from_agent, to_party) => {}
                _ = inward(&watch, BufReader::new(from_party), to_agent) => {}
            }
        });
        let (mut head, _) = response.into_parts();
        head.extensions.clear();
        ask_to_upgrade(&mut head.headers);
        Ok(Response::from_parts(head, answers::whole("")))
    }
}

fn names_websocket(headers: &HeaderMap) -> bool {
    headers.get(header::UPGRADE).is_some_and(|protocol| protocol.as_bytes().eq_ignore_ascii_case(b"websocket"))
}

fn ask_to_upgrade(headers: &mut HeaderMap) {
    headers.insert(header::CONNECTION, HeaderValue::from_static("Upgrade"));
    headers.insert(header::UPGRADE, HeaderValue::from_static("websocket"));
}

async fn outward(
    flow: &Arc<Flow>,
    mut permit: Permit,
    mut agent: impl AsyncRead + Unpin,
    mut party: impl AsyncWrite + Unpin,
) -> Option<()> {
    let mut buffer = vec![0; 32 << 10];
    loop {
        let length = agent.read(&mut buffer).await.ok().filter(|length| *length > 0)?;
        flow.pass(&mut permit, length).await.ok()?;
        party.write_all(&buffer[..length]).await.and(party.flush().await).ok()?;
    }
}

/// A message is held until it is whole, so that no secret can hide across its fragments.
async fn inward(watch: &Watch, mut party: impl AsyncRead + Unpin, mut agent: impl AsyncWrite + Unpin) -> Option<()> {
    let (mut frames, mut message) = (Vec::new(), Vec::new());
    loop {
        let (first, payload) = match read_frame(&mut party, &mut frames).await {
            Ok((first, start)) => (first, &frames[start..]),
            // That it has closed is data too.
            Err(_) => return watch.recall().await.ok(),
        };
        let is_whole = if first & CONTROL == 0 {
            message.extend_from_slice(payload);
            first & FINAL != 0
        } else {
            message.is_empty()
        };
        if first & CONTROL != 0 || is_whole {
            let checked = watch.check(if first & CONTROL == 0 { &message } else { payload });
            if is_whole || checked.is_err() {
                watch.recall().await.and(checked).ok()?;
                agent.write_all(&frames).await.and(agent.flush().await).ok()?;
                (frames, message) = Default::default();
            }
        }
    }
}

/// Adds one frame to `frames`. Gives its first byte, and where its payload starts.
async fn read_frame(party: &mut (impl AsyncRead + Unpin), frames: &mut Vec<u8>) -> io::Result<(u8, usize)> {
    let [first, second] = party.read_u16().await?.to_be_bytes();
    let mut extended = [0; 8];
    let width = match second {
        126 => 2,
        127 => 8,
        _ => 0,
    };
    party.read_exact(&mut extended[8 - width..]).await?;
    frames.extend([first, second].iter().chain(&extended[8 - width..]));
    let (start, length) = (frames.len(), if width == 0 { second.into() } else { u64::from_be_bytes(extended) });
    if first & RESERVED != 0 || second & MASKED != 0 || length.saturating_add(start as u64) > MAX_MESSAGE as u64 {
        return Err(io::ErrorKind::InvalidData.into());
    }
    frames.resize(start + length as usize, 0);
    party.read_exact(&mut frames[start..]).await?;
    Ok((first, start))
}

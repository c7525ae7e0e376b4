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
use super::body::{Buffers, Growing};
use super::pipeline::Routed;
use super::reply::Watch;
use crate::flow::{Flow, Permit};

const MAX_MESSAGE: usize = 8 << 20;
/// So much of each socket's message is outside the quota, so that large requests beside it do not close a quiet one.
const UNCOUNTED: usize = 16 << 10;
const FINAL: u8 = 0x80;
const CONTROL: u8 = 0x08;
/// No extension is agreed, so these bits of a frame's first byte must be clear.
const RESERVED: u8 = 0x70;
const MASKED: u8 = 0x80;

/// The frames of one message, as they came.
#[derive(Default)]
struct Frames {
    bytes: Vec<u8>,
    room: Growing,
}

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

        let (flow, buffers) = (self.flow.clone(), self.buffers.clone());
        self.flow.exchange(&link, async move {
            let Ok((agent, party)) = tokio::try_join!(agent, party) else { return };
            let ((from_agent, to_agent), (from_party, to_party)) =
                (tokio::io::split(TokioIo::new(agent)), tokio::io::split(TokioIo::new(party)));
            tokio::select! {
                _ = outward(&flow, permit, from_agent, to_party) => {}
                _ = inward(&watch, &buffers, BufReader::new(from_party), to_agent) => {}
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
async fn inward(
    watch: &Watch,
    buffers: &Buffers,
    mut party: impl AsyncRead + Unpin,
    mut agent: impl AsyncWrite + Unpin,
) -> Option<()> {
    let (mut frames, mut message) = (Frames::default(), Vec::new());
    loop {
        let (first, payload) = match frames.read(&mut party, buffers).await {
            Ok((first, start)) => (first, &frames.bytes[start..]),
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
                agent.write_all(&frames.bytes).await.and(agent.flush().await).ok()?;
                (frames, message) = Default::default();
            }
        }
    }
}

impl Frames {
    /// Adds one frame. Gives its first byte, and where its payload starts.
    async fn read(&mut self, party: &mut (impl AsyncRead + Unpin), buffers: &Buffers) -> io::Result<(u8, usize)> {
        let [first, second] = party.read_u16().await?.to_be_bytes();
        let mut extended = [0; 8];
        let width = match second {
            126 => 2,
            127 => 8,
            _ => 0,
        };
        party.read_exact(&mut extended[8 - width..]).await?;
        self.bytes.extend([first, second].iter().chain(&extended[8 - width..]));
        let (start, length) = (self.bytes.len(), if width == 0 { second.into() } else { u64::from_be_bytes(extended) });
        if first & RESERVED != 0 || second & MASKED != 0 || length.saturating_add(start as u64) > MAX_MESSAGE as u64 {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let end = start + length as usize;
        // Twice, since the payloads are also kept joined.
        if !self.room.cover(2 * end.saturating_sub(UNCOUNTED), buffers) {
            return Err(io::ErrorKind::QuotaExceeded.into());
        }
        self.bytes.resize(end, 0);
        party.read_exact(&mut self.bytes[start..]).await?;
        Ok((first, start))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HEADER: usize = 10;

    /// A fragment of each of these sizes, its header included.
    async fn receive(sizes: &[usize], buffers: &Buffers) -> Result<Frames, io::ErrorKind> {
        let mut frames = Frames::default();
        for size in sizes {
            let header = [&[0, 127][..], &((size - HEADER) as u64).to_be_bytes()].concat();
            frames.read(&mut header.chain(tokio::io::repeat(0)), buffers).await.map_err(|error| error.kind())?;
        }
        Ok(frames)
    }

    #[tokio::test]
    async fn a_message_has_a_limit_however_it_is_divided() {
        let (buffers, half) = (Buffers::default(), MAX_MESSAGE / 2);
        assert_eq!(receive(&[half, half], &buffers).await.unwrap().bytes.len(), MAX_MESSAGE);
        for sizes in [&[half, half + 1][..], &[MAX_MESSAGE + 1], &[usize::MAX]] {
            assert_eq!(receive(sizes, &buffers).await.err(), Some(io::ErrorKind::InvalidData));
        }
    }

    #[tokio::test]
    async fn the_unfinished_messages_of_all_sockets_share_one_quota() {
        let buffers = Buffers::default();
        let held = [receive(&[MAX_MESSAGE], &buffers).await.unwrap(), receive(&[MAX_MESSAGE], &buffers).await.unwrap()];
        assert_eq!(receive(&[1 << 20], &buffers).await.err(), Some(io::ErrorKind::QuotaExceeded));
        receive(&[UNCOUNTED], &buffers).await.unwrap();
        drop(held);
        receive(&[1 << 20], &buffers).await.unwrap();
    }
}

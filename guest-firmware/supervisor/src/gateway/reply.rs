//! What comes back from a party: the label rises first, secrets are looked for, and fields are sealed.

use std::io::{self, Write};
use std::sync::Arc;

use bytes::Bytes;
use cloister_policies::{Party, PartyName};
use cloister_protocol::record::{Reason, Source};
use flate2::write::{MultiGzDecoder, ZlibDecoder};
use http::{HeaderMap, Response, header};
use http_body_util::BodyExt;
use hyper::body::{Body, Incoming};
use tokio::time::{Instant, timeout_at};

use super::answers::{self, Answer, Stopped};
use super::body::{MAX_WHOLE, Piped};
use super::pipeline::Routed;
use super::{Gateway, headers, sealing};
use crate::broker::{Broker, Echoed, Scanner};
use crate::flow::{Flow, Link};
use crate::handles::Content;

/// A reply up to this size is checked whole, so that a refusal can still be its status.
const SMALL: u64 = 128 << 10;
/// This much deflated input expands to about a mebibyte at most.
const INFLATE_STEP: usize = 1024;

/// The checks that every part of one reply passes.
#[derive(Clone)]
pub struct Watch {
    flow: Arc<Flow>,
    party: PartyName,
    recalls: bool,
    /// `None` if the party is never sent a secret.
    broker: Option<Arc<Broker>>,
}

/// A reply's body, inflated and scanned.
struct Reader {
    body: Incoming,
    watch: Watch,
    inflater: Option<Inflater>,
    deflated: Bytes,
    /// `None` at the end.
    scanner: Option<Scanner>,
}

enum Inflater {
    Gzip(Box<MultiGzDecoder<Vec<u8>>>),
    Zlib(Box<ZlibDecoder<Vec<u8>>>),
}

impl Gateway {
    pub(super) fn watch(&self, routed: &Routed<'_>) -> Watch {
        self.watch_party((routed.name, routed.party), routed.recalls)
    }

    pub(super) fn watch_party(&self, (name, party): (&PartyName, &Party), recalls: bool) -> Watch {
        let broker = party.has_credentials().then(|| self.services.broker.clone());
        Watch { flow: self.flow.clone(), party: name.clone(), recalls, broker }
    }

    /// A failure says as much about what the party holds as a reply does, so the label rises for either.
    pub(super) async fn deliver(
        &self,
        routed: &Routed<'_>,
        link: &Link,
        response: impl Future<Output = Result<Response<Incoming>, Stopped>>,
        deadline: Option<Instant>,
    ) -> Result<Answer, Stopped> {
        let watch = self.watch(routed);
        let answer = async { self.read_reply(routed, link, &watch, response.await?).await };
        let answer = match deadline {
            Some(deadline) => timeout_at(deadline, answer).await.unwrap_or_else(|_| Err(Stopped::late(routed.name))),
            None => answer.await,
        };
        self.flow.raise(&routed.returns, Source::Reply(routed.name.clone()))?;
        watch.recall().await?;
        answer
    }

    async fn read_reply(
        &self,
        routed: &Routed<'_>,
        link: &Link,
        watch: &Watch,
        response: Response<Incoming>,
    ) -> Result<Answer, Stopped> {
        let (mut head, body) = response.into_parts();
        self.open_envelope(routed, &mut head.headers)?;
        headers::strip_hop_by_hop(&mut head.headers);
        head.extensions.clear();
        head.version = http::Version::HTTP_11;
        watch.check_headers(&head.headers)?;
        let sealed = &routed.matched.route.sealed;
        let looks_inside = watch.broker.is_some() || !sealed.is_empty();
        if !looks_inside && !watch.recalls || body.is_end_stream() && sealed.is_empty() {
            return Ok(Response::from_parts(head, body.map_err(io::Error::other).boxed_unsync()));
        }

        let inflater = if looks_inside { Inflater::take_from(&mut head.headers)? } else { None };
        let is_small = inflater.is_none() && body.size_hint().exact().is_some_and(|size| size <= SMALL);
        let reader =
            Reader { body, watch: watch.clone(), inflater, deflated: Bytes::new(), scanner: Some(Scanner::default()) };
        if !sealed.is_empty() {
            // Its own headers would tell the length of what is sealed, or a digest of it.
            let _turn = if is_small { None } else { self.sealings.acquire().await.ok() };
            let document = reader.collect().await?;
            let fields = sealing::labelled(sealed, &routed.matched, routed.name)?;
            let body = if document.is_empty() {
                String::new()
            } else {
                sealing::seal(&document, fields, &self.services.handles)?
            };
            let content = Content { status: head.status, ..Content::json(body) };
            return Ok(answers::with_content(Content { body: self.buffers.hold(content.body)?, ..content }));
        }
        if is_small {
            return Ok(Response::from_parts(head, answers::whole(reader.collect().await?)));
        }
        let (pieces, piped) = Piped::new();
        self.flow.exchange(link, reader.pump(pieces));
        Ok(Response::from_parts(head, piped.boxed_unsync()))
    }
}

impl Watch {
    /// Call this with part of the reply in hand, before the agent can sense it.
    pub async fn recall(&self) -> Result<(), Stopped> {
        if self.recalls {
            self.flow.recall(&self.party).await?;
        }
        Ok(())
    }

    pub fn check(&self, bytes: &[u8]) -> Result<(), Stopped> {
        self.broker.as_ref().map_or(Ok(()), |broker| broker.needles().check(bytes)).map_err(|echoed| self.alert(echoed))
    }

    /// Names arrive in lower case, and a secret's own case would be a short search from there.
    pub fn check_headers(&self, headers: &HeaderMap) -> Result<(), Stopped> {
        let Some(needles) = self.broker.as_ref().map(|broker| broker.needles()) else { return Ok(()) };
        let mut each = headers.iter();
        each.try_for_each(|(name, value)| needles.check_lower_case(name.as_str()).and(needles.check(value.as_bytes())))
            .map_err(|echoed| self.alert(echoed))
    }

    fn alert(&self, _: Echoed) -> Stopped {
        self.flow.refuse(Reason::SecretEchoed, None, (&self.party).into()).into()
    }
}

impl Reader {
    async fn collect(mut self) -> Result<Vec<u8>, Stopped> {
        let mut whole = Vec::new();
        while let Some(piece) = self.next().await? {
            whole.extend_from_slice(&piece);
            if whole.len() > MAX_WHOLE {
                return Err(Stopped::bad_gateway(format_args!(
                    "the reply must be read whole, and is over the limit of {MAX_WHOLE} bytes"
                )));
            }
        }
        Ok(whole)
    }

    async fn pump(mut self, pieces: tokio::sync::mpsc::Sender<Option<Bytes>>) {
        loop {
            let next = tokio::select! {
                next = self.next() => next,
                () = pieces.closed() => return,
            };
            let (Ok(()), Ok(piece)) = (self.watch.recall().await, next) else { return };
            let is_end = piece.is_none();
            if pieces.send(piece).await.is_err() || is_end {
                return;
            }
        }
    }

    async fn next(&mut self) -> Result<Option<Bytes>, Stopped> {
        while self.scanner.is_some() {
            let inflated = self
                .inflated()
                .await
                .map_err(|error| Stopped::bad_gateway(format_args!("{}: {error}", self.watch.party)))?;
            let released = match (inflated, &mut self.scanner, &self.watch.broker) {
                (Some(piece), Some(scanner), Some(broker)) => {
                    scanner.push(&broker.needles(), &piece).map_err(|echoed| self.watch.alert(echoed))?
                }
                (Some(piece), ..) => piece,
                (None, scanner, _) => scanner.take().unwrap_or_default().finish(),
            };
            if !released.is_empty() {
                return Ok(Some(released));
            }
        }
        Ok(None)
    }

    async fn inflated(&mut self) -> io::Result<Option<Bytes>> {
        while self.deflated.is_empty() {
            match self.body.frame().await.transpose().map_err(io::Error::other)? {
                Some(frame) => self.deflated = frame.into_data().unwrap_or_default(),
                None => return self.inflater.take().map(Inflater::finish).transpose(),
            }
        }
        let Some(inflater) = &mut self.inflater else { return Ok(Some(std::mem::take(&mut self.deflated))) };
        let mut inflated = Vec::new();
        while !self.deflated.is_empty() && inflated.len() < SMALL as usize {
            inflated.append(inflater.feed(&self.deflated.split_to(self.deflated.len().min(INFLATE_STEP)))?);
        }
        Ok(Some(inflated.into()))
    }
}

impl Inflater {
    /// The agent gets the reply inflated, so that what it reads is what was scanned.
    fn take_from(headers: &mut HeaderMap) -> Result<Option<Self>, Stopped> {
        let encodings: Vec<_> = headers
            .get_all(header::CONTENT_ENCODING)
            .iter()
            .map(|value| value.as_bytes().to_ascii_lowercase())
            .collect();
        let inflater = match &encodings.concat()[..] {
            b"" | b"identity" => return Ok(None),
            b"gzip" | b"x-gzip" => Self::Gzip(MultiGzDecoder::new(Vec::new()).into()),
            b"deflate" => Self::Zlib(ZlibDecoder::new(Vec::new()).into()),
            _ => {
                return Err(Stopped::bad_gateway(
                    "the reply must be scanned, and is compressed with neither gzip nor deflate",
                ));
            }
        };
        headers.remove(header::CONTENT_ENCODING);
        headers.remove(header::CONTENT_LENGTH);
        Ok(Some(inflater))
    }

    fn feed(&mut self, deflated: &[u8]) -> io::Result<&mut Vec<u8>> {
        match self {
            Self::Gzip(decoder) => {
                decoder.write_all(deflated).and_then(|()| decoder.flush()).map(|()| decoder.get_mut())
            }
            Self::Zlib(decoder) => {
                decoder.write_all(deflated).and_then(|()| decoder.flush()).map(|()| decoder.get_mut())
            }
        }
    }

    fn finish(self) -> io::Result<Bytes> {
        match self {
            Self::Gzip(decoder) => decoder.finish().map(Bytes::from),
            Self::Zlib(decoder) => decoder.finish().map(Bytes::from),
        }
    }
}

//! Everything that goes back to the owner is a disclosure to the party `caller`.

use std::path::Path;
use std::sync::Arc;
use std::{fs, io};

use cloister_identity::frame;
use cloister_policies::PartyName;
use cloister_protocol::owner::{Event, Sink};
use cloister_protocol::record::Usage;
use cloister_protocol::workload::MAX_FILES;
use cloister_protocol::{Failure, RelativePath};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::Mutex;

use crate::flow::{Call, Denied, Flow, Permit};

const CHUNK: usize = 32 << 10;

pub struct Output<W> {
    flow: Arc<Flow>,
    /// `None` once anything has been withheld, so that the caller never gets output with a hole in it.
    owner: Mutex<Option<Owner<W>>>,
}

/// All of a run's output is one request.
struct Owner<W> {
    stream: W,
    permit: Option<Permit>,
}

impl<W: AsyncWrite + Unpin> Output<W> {
    pub fn new(flow: Arc<Flow>, owner: W) -> Self {
        Self { flow, owner: Mutex::new(Some(Owner { stream: owner, permit: None })) }
    }

    /// Reads to the end even what is withheld, so that the agent can finish its permitted work.
    pub async fn copy(&self, mut source: impl AsyncRead + Unpin, sink: Sink) -> io::Result<()> {
        let mut buffer = vec![0; CHUNK];
        loop {
            match source.read(&mut buffer).await? {
                0 => return Ok(()),
                size => self.send(Event::Chunk { sink, size: size as u32 }, &buffer[..size]).await?,
            };
        }
    }

    /// Sends the regular files below `folder`, and counts what it left out. No process of the agent may be alive.
    pub async fn files(&self, folder: &Path) -> io::Result<u32> {
        let (mut sent, mut skipped) = (0, 0);
        // Sparse files and hard links would otherwise let a small disk return any number of bytes.
        let disk = rustix::fs::statvfs(folder)?;
        let mut room = disk.f_blocks * disk.f_frsize;
        let mut folders = vec![folder.to_owned()];
        while let Some(next) = folders.pop() {
            let Ok(entries) = fs::read_dir(next) else {
                skipped += 1;
                continue;
            };
            for entry in entries {
                let path = entry?.path();
                let name = path.strip_prefix(folder).ok().and_then(Path::to_str);
                let name = name.and_then(|name| RelativePath::try_from(name.to_owned()).ok());
                match (name, path.symlink_metadata()) {
                    (Some(_), Ok(about)) if about.is_dir() => folders.push(path),
                    (Some(name), Ok(about)) if about.is_file() && about.len() <= room && sent < MAX_FILES => {
                        (sent, room) = (sent + 1, room - about.len());
                        self.file(name, fs::File::open(path)?).await?;
                    }
                    _ => skipped += 1,
                }
            }
        }
        Ok(skipped)
    }

    /// Whether the caller may learn how the run ended.
    pub async fn may_conclude(&self) -> Result<bool, Failure> {
        self.permit(&mut *self.owner.lock().await, 0).await.map(|owner| owner.is_some())
    }

    async fn file(&self, name: RelativePath, mut file: fs::File) -> io::Result<()> {
        let mut allowed = self.send(Event::File(name), &[]).await?;
        let mut buffer = vec![0; CHUNK];
        while allowed && let size @ 1.. = io::Read::read(&mut file, &mut buffer)? {
            allowed = self.send(Event::Chunk { sink: Sink::File, size: size as u32 }, &buffer[..size]).await?;
        }
        Ok(())
    }

    async fn send(&self, event: Event, bytes: &[u8]) -> io::Result<bool> {
        let name_length = if let Event::File(name) = &event { name.as_str().len() } else { 0 };
        let mut owner = self.owner.lock().await;
        let Some(owner) = self.permit(&mut owner, name_length + bytes.len()).await.map_err(io::Error::other)? else {
            return Ok(false);
        };
        let mut message = Vec::new();
        frame::write(&mut message, &event).await?;
        message.extend_from_slice(bytes);
        owner.write_all(&message).await?;
        Ok(true)
    }

    async fn permit<'a>(&self, owner: &'a mut Option<Owner<W>>, bytes: usize) -> Result<Option<&'a mut W>, Failure> {
        let outcome = match owner {
            None => Ok(()),
            Some(Owner { permit: Some(permit), .. }) => self.flow.pass(permit, bytes).await,
            Some(Owner { permit, .. }) => {
                let first =
                    self.flow.disclose(Call::to(PartyName::caller()), Usage { requests: 1, bytes: bytes as u64 }, None);
                first.await.map(|first| *permit = Some(first))
            }
        };
        match outcome {
            Ok(()) => {}
            Err(Denied::Refused(_)) => *owner = None,
            Err(Denied::Unlogged(failure)) => return Err(failure),
        }
        Ok(owner.as_mut().map(|owner| &mut owner.stream))
    }
}

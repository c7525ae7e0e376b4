//! The host's end of [`cloister_vmm::control`]. A guest may have taken its VMM over, so no answer is waited for long.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use cloister_vmm::control::{self, Answer, Order};
use cloister_vmm::transfer;
use tokio::io::Interest;
use tokio::time::timeout;

use crate::vm::printable;

const PATIENCE: Duration = Duration::from_secs(60);
const SAVE_PATIENCE: Duration = Duration::from_secs(600);
const MAX_REASON: usize = 200;

pub struct Control {
    socket: tokio::net::UnixDatagram,
    /// A caller may give up waiting, and the answer still comes.
    unanswered: usize,
}

impl Control {
    /// Our end, and the VMM's, at which the first order is already waiting.
    pub(super) fn start(order: &Order, files: &[BorrowedFd]) -> io::Result<(Self, OwnedFd)> {
        let (ours, theirs) = control::pair()?;
        rustix::io::ioctl_fionbio(&ours, true)?;
        let mut control = Self { socket: tokio::net::UnixDatagram::from_std(ours.into())?, unanswered: 0 };
        control.send(order, files).map(|()| (control, theirs))
    }

    pub async fn order(&mut self, order: &Order) -> io::Result<()> {
        self.send(order, &[])?;
        self.settle().await
    }

    /// Fills an empty file, and leaves the VM paused.
    pub async fn save(&mut self, file: File, memory_mib: u32) -> io::Result<()> {
        let (ours, theirs) = UnixStream::pair()?;
        self.send(&Order::Save, &[theirs.as_fd()])?;
        drop(theirs);
        let _end = HangUp(ours.try_clone()?);
        let received = tokio::task::spawn_blocking(move || transfer::receive(ours, &file, memory_mib));
        timeout(SAVE_PATIENCE, received).await???;
        self.settle().await
    }

    /// Gives the answer to the last order.
    pub async fn settle(&mut self) -> io::Result<()> {
        let mut answer = Answer::Ok(());
        while self.unanswered > 0 {
            let next = self.socket.async_io(Interest::READABLE, || control::receive(&self.socket));
            answer = timeout(PATIENCE, next).await.map_err(|_| io::Error::other("the VMM did not answer"))??.0;
            self.unanswered -= 1;
        }
        answer.map_err(|reason| io::Error::other(printable(&reason.as_bytes()[..reason.len().min(MAX_REASON)])))
    }

    pub(super) fn send(&mut self, order: &Order, files: &[BorrowedFd]) -> io::Result<()> {
        control::send(&self.socket, order, files).map(|()| self.unanswered += 1)
    }
}

/// Frees the thread that reads a snapshot, once nobody waits for it.
struct HangUp(UnixStream);

impl Drop for HangUp {
    fn drop(&mut self) {
        let _ = self.0.shutdown(std::net::Shutdown::Both);
    }
}

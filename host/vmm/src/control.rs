//! What the host and a VMM say to each other, over a socket that keeps messages apart. Each order gets one answer.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags, SocketFlags, SocketType, recvmsg, sendmsg, socketpair,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::cannot;

pub const TD_REPORT: usize = 1024;
/// One with its certificates has about 5 KiB.
pub const MAX_QUOTE: usize = 15 << 10;
const MAX_MESSAGE: usize = 16 << 10;
const MAX_FILES: usize = 6;

/// The first is `Boot`, or `Prepare` and then `Restore`.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Order {
    /// With KVM, the root, the firmware, the kernel and the initrd; and for a [`Tee`], with what that names.
    Boot(Boot),
    /// With KVM. Makes an empty VM.
    Prepare {
        vcpus: u8,
        memory_mib: u32,
    },
    /// With the root and a snapshot, which another VMM wrote and which must be of that shape.
    Restore,
    /// Answered once no vCPU runs.
    Pause,
    Resume,
    /// With a socket for [`transfer`](crate::transfer). Leaves the VM paused.
    Save,
}

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Boot {
    pub vcpus: u8,
    pub memory_mib: u32,
    pub command_line: String,
    /// The guest address and bytes of the hashes that the firmware checks.
    pub hash_table: Option<(u64, Vec<u8>)>,
    pub confidential: Option<Confidential>,
}

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Confidential {
    pub tee: Tee,
    /// In the order in which they are measured.
    pub loads: Vec<Load>,
}

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Tee {
    /// With the secure processor's device.
    Snp { policy: u64, cpu_signature: u32, other_vcpus_entry: u32 },
    /// With a socket that answers a report with a [`Quote`].
    Tdx { hand_off_block: u64 },
}

/// Memory that is private from the start.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Load {
    pub address: u64,
    pub size: u64,
    pub contents: Contents,
}

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Contents {
    Measured,
    Unmeasured,
    Zero,
    Secrets,
    Cpuid,
}

/// `None` if the service gave none.
pub type Quote = Option<Vec<u8>>;
pub type Answer = Result<(), String>;

pub fn pair() -> io::Result<(OwnedFd, OwnedFd)> {
    Ok(socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?)
}

pub fn send(socket: impl AsFd, message: &impl Serialize, files: &[BorrowedFd]) -> io::Result<()> {
    let bytes = postcard::to_stdvec(message).map_err(cannot("write a message"))?;
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FILES))];
    let mut rights = SendAncillaryBuffer::new(&mut space);
    if bytes.len() > MAX_MESSAGE || !rights.push(SendAncillaryMessage::ScmRights(files)) {
        return Err(io::Error::other("the message is too long"));
    }
    Ok(sendmsg(socket, &[IoSlice::new(&bytes)], &mut rights, SendFlags::NOSIGNAL).map(drop)?)
}

pub fn receive<T: DeserializeOwned>(socket: impl AsFd) -> io::Result<(T, Vec<OwnedFd>)> {
    let (mut bytes, mut space) = ([0; MAX_MESSAGE], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FILES))]);
    let mut rights = RecvAncillaryBuffer::new(&mut space);
    let receive = || recvmsg(&socket, &mut [IoSliceMut::new(&mut bytes)], &mut rights, RecvFlags::CMSG_CLOEXEC);
    let length = rustix::io::retry_on_intr(receive)?.bytes;
    if length == 0 {
        return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the other side has ended"));
    }
    let mut files = Vec::new();
    for message in rights.drain() {
        if let RecvAncillaryMessage::ScmRights(lent) = message {
            files.extend(lent);
        }
    }
    Ok((postcard::from_bytes(&bytes[..length]).map_err(cannot("read a message"))?, files))
}

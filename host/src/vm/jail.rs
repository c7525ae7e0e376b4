//! What a sandbox's process is given between fork and exec: a cgroup, a few open files, and a user of its own.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::fs::{MemfdFlags, fchown, memfd_create};
use rustix::io::{FdFlags, fcntl_setfd};
use rustix::process::{Gid, Resource, Rlimit, Uid, geteuid, getpid, setrlimit};
use rustix::thread;

/// A VMM's user and group are this plus its process id, so no two share one, even under different hosts. Neither
/// distributions nor systemd give these numbers out.
const FIRST_USER: u32 = 0x7000_0000;
const MAX_PID: u32 = 1 << 22;

pub struct Jail {
    /// The `cgroup.procs` to join.
    cgroup: Option<File>,
    lent: Vec<OwnedFd>,
    user: Option<User>,
}

struct User {
    groups: Vec<Gid>,
    pins_memory: bool,
}

/// Whether each VMM gets a user of its own. That takes root, and a user namespace that has those numbers.
pub fn has_users() -> bool {
    let mapped = |map| fs::read_to_string(map).is_ok_and(|ranges| ranges.lines().any(covers_our_users));
    geteuid().is_root() && mapped("/proc/self/uid_map") && mapped("/proc/self/gid_map")
}

impl Jail {
    pub fn new(cgroup: Option<File>) -> Self {
        Self { cgroup, lent: Vec::new(), user: None }
    }

    /// Gives the number that it has in the child.
    pub fn lend(&mut self, descriptor: OwnedFd) -> RawFd {
        let number = descriptor.as_raw_fd();
        self.lent.push(descriptor);
        number
    }

    /// Gives a name by which the child can open it, as far as the file's own mode allows, whatever folder it is in.
    pub(crate) fn lend_open(&mut self, file: &File) -> io::Result<PathBuf> {
        Ok(format!("/proc/self/fd/{}", self.lend(file.try_clone()?.into())).into())
    }

    /// A file that not everyone may read is lent as a copy.
    pub(crate) fn lend_file(&mut self, path: &Path) -> io::Result<PathBuf> {
        let mut file = File::open(path)?;
        if file.metadata()?.mode() & 0o004 != 0 {
            return self.lend_open(&file);
        }
        let mut copy = File::from(memfd_create("lent", MemfdFlags::CLOEXEC)?);
        io::copy(&mut file, &mut copy)?;
        self.lend_open(&copy)
    }

    /// Only where [`has_users`].
    pub fn drop_root(&mut self, groups: Vec<u32>, pins_memory: bool) {
        self.user = Some(User { groups: groups.into_iter().map(Gid::from_raw).collect(), pins_memory });
    }

    #[expect(unsafe_code, reason = "only a hook runs between fork and exec")]
    pub fn enclose(self, command: &mut Command) {
        let enter = move || {
            self.cgroup.as_ref().map(|members| rustix::io::write(members, b"0")).transpose()?;
            self.lent.iter().try_for_each(|lent| fcntl_setfd(lent, FdFlags::empty()))?;
            if let Some(User { groups, pins_memory }) = &self.user {
                if *pins_memory {
                    setrlimit(Resource::Memlock, Rlimit { current: None, maximum: None })?;
                }
                let id = FIRST_USER + getpid().as_raw_pid().cast_unsigned();
                let (user, group) = (Uid::from_raw(id), Gid::from_raw(id));
                // SAFETY: standard output is open by now. It is a pipe, which QEMU opens again by name.
                fchown(unsafe { BorrowedFd::borrow_raw(libc::STDOUT_FILENO) }, Some(user), None)?;
                thread::set_thread_groups(groups)?;
                thread::set_thread_res_gid(group, group, group)?;
                thread::set_thread_res_uid(user, user, user)?;
                thread::set_no_new_privs(true)?;
            }
            Ok(())
        };
        // SAFETY: the closure only makes system calls; it allocates nothing and takes no lock.
        unsafe { command.pre_exec(enter) };
    }
}

fn covers_our_users(range: &str) -> bool {
    let numbers: Vec<u64> = range.split_whitespace().filter_map(|number| number.parse().ok()).collect();
    matches!(numbers[..], [first, _, count] if first <= FIRST_USER.into() && first + count > (FIRST_USER + MAX_PID).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_container_with_few_users_has_none_for_vmms() {
        assert!(covers_our_users("         0          0 4294967295"));
        assert!(!covers_our_users("0 100000 65536"));
    }
}

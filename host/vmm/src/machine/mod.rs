//! A VM on KVM, and the process around it. The first thread serves the host and the link; each vCPU has one more.

pub mod confidential;
mod cpuid;
mod registers;
mod seccomp;
mod set_up;
mod vcpus;

use std::convert::Infallible;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use kvm_bindings::kvm_cpuid_entry2;
use kvm_ioctls::VmFd;
use rustix::event::epoll::{self, Event, EventData, EventFlags};

pub use self::registers::Registers;
pub use self::seccomp::SET_MEMORY_ATTRIBUTES;
pub use self::set_up::Bare;
use self::vcpus::Vcpus;
use crate::board::Board;
use crate::control::{self, Answer, Order};
use crate::memory::Memory;
use crate::{cannot, snapshot};

pub(crate) const MAX_VCPUS: u8 = 8;

const CONTROL: u64 = 0;
const LINK: u64 = 1;

struct Machine {
    vm: Arc<VmFd>,
    memory: Memory,
    memory_mib: u32,
    is_confidential: bool,
    cpuid: Vec<kvm_cpuid_entry2>,
    board: Arc<Mutex<Board>>,
    vcpus: Vcpus,
}

/// Obeys the host until the VM ends, and ends the process with it.
pub fn run(control: OwnedFd) -> ! {
    let Err(error) = serve(&control);
    fail(&error)
}

fn serve(control: &OwnedFd) -> io::Result<Infallible> {
    seccomp::prepare();
    let machine = match control::receive(control)? {
        (Order::Boot(boot), mut files) => {
            let helper = boot.confidential.as_ref().and_then(|_| files.pop()).map(File::from);
            set_up::boot(&boot, exactly(files)?, helper)?
        }
        (Order::Prepare { vcpus, memory_mib }, files) => {
            let empty = set_up::prepare((vcpus, memory_mib), exactly(files)?)?;
            control::send(control, &Answer::Ok(()), &[])?;
            let (Order::Restore, files) = control::receive(control)? else {
                return Err(io::Error::other("an empty VM takes only a snapshot"));
            };
            set_up::restore(empty, (vcpus, memory_mib), exactly(files)?)?
        }
        _ => return Err(io::Error::other("the first order must start a VM")),
    };
    let events = epoll::create(epoll::CreateFlags::CLOEXEC)?;
    epoll::add(&events, control, EventData::new_u64(CONTROL), EventFlags::IN)?;
    // By edge: if the guest has no buffer now, its notice of a new one makes up for the event.
    let changes = EventFlags::IN | EventFlags::OUT | EventFlags::ET;
    epoll::add(&events, io::stdin().as_fd(), EventData::new_u64(LINK), changes)?;
    seccomp::confine(machine.is_confidential)?;
    machine.vcpus.resume();
    control::send(control, &Answer::Ok(()), &[])?;
    loop {
        let mut event = [Event { flags: EventFlags::empty(), data: EventData::new_u64(LINK) }];
        rustix::io::retry_on_intr(|| epoll::wait(&events, &mut event, None))?;
        if event[0].data.u64() == CONTROL {
            let (order, files) = control::receive(control)?;
            control::send(control, &machine.obey(&order, files).map_err(|error| error.to_string()), &[])?;
        }
        if !machine.vcpus.are_paused() {
            lock(&machine.board).serve_link()?;
        }
    }
}

impl Machine {
    fn obey(&self, order: &Order, files: Vec<OwnedFd>) -> io::Result<()> {
        match order {
            Order::Pause => self.vcpus.pause(),
            Order::Resume => {
                self.vcpus.resume();
                Ok(())
            }
            Order::Save => exactly(files).and_then(|[to]| self.save(to)),
            Order::Boot(_) | Order::Prepare { .. } | Order::Restore => {
                Err(io::Error::other("this VMM has a VM already"))
            }
        }
    }

    fn save(&self, mut to: File) -> io::Result<()> {
        if self.is_confidential {
            return Err(io::Error::other("a confidential VM cannot be saved"));
        }
        self.vcpus.pause()?;
        let stopped = self.vcpus.stopped();
        let state = snapshot::State {
            memory_mib: self.memory_mib,
            cpuid: self.cpuid.clone(),
            tsc_khz: stopped[0].get_tsc_khz().map_err(cannot("read the rate of the guest's clock"))?,
            vcpus: stopped.iter().map(|vcpu| Registers::of(vcpu)).collect::<io::Result<_>>()?,
            clock: self.vm.get_clock().map_err(cannot("read the guest's clock"))?.clock,
            board: lock(&self.board).state(),
        };
        snapshot::send(&mut to, &self.memory, &state)
    }
}

fn exactly<const N: usize>(files: Vec<OwnedFd>) -> io::Result<[File; N]> {
    let files = <[OwnedFd; N]>::try_from(files).map_err(|_| io::Error::other(format!("this order takes {N} files")))?;
    Ok(files.map(File::from))
}

fn fail(error: &io::Error) -> ! {
    eprintln!("{error}");
    std::process::exit(1)
}

/// A panic ends the process, so nothing is ever left half done.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

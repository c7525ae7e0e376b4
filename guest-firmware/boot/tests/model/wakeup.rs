//! The ROM's own instructions for a TD's other CPUs, run on threads, against Linux's side of ACPI 6.4, section 5.2.12.19.
#![cfg(all(target_arch = "x86_64", target_os = "linux"))]
#![expect(unsafe_code, reason = "the code under test is assembly")]

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU16, AtomicU32, AtomicU64};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

const NOOP: u16 = 0;
const WAKEUP: u16 = 1;
const RESERVED: u16 = 3;

#[repr(C)]
struct Mailbox {
    command: AtomicU16,
    reserved: AtomicU16,
    apic_id: AtomicU32,
    vector: AtomicU64,
}

std::arch::global_asm!(include_str!("../../rom/mailbox.s"), options(att_syntax));

unsafe extern "C" {
    fn wait_at_mailbox(mailbox: &Mailbox, apic_id: u32) -> u32;
}

extern "C" fn kernel<const ENTRY: u32>() -> u32 {
    ENTRY
}

#[test]
fn only_the_cpu_that_is_called_wakes_and_it_frees_the_mailbox() {
    static MAILBOX: Mailbox = Mailbox {
        command: AtomicU16::new(NOOP),
        reserved: AtomicU16::new(0),
        apic_id: AtomicU32::new(0),
        vector: AtomicU64::new(0),
    };
    let post = |command, apic_id, vector: extern "C" fn() -> u32| {
        MAILBOX.command.store(NOOP, SeqCst);
        MAILBOX.apic_id.store(apic_id, SeqCst);
        MAILBOX.vector.store(vector as usize as u64, SeqCst);
        MAILBOX.command.store(command, SeqCst);
    };
    let (sender, woken) = mpsc::channel();
    for apic_id in [1, 2, 7] {
        let sender = sender.clone();
        // SAFETY: it changes only registers that a callee may, and ends by jumping to a `kernel`, which returns here.
        thread::spawn(move || sender.send((apic_id, unsafe { wait_at_mailbox(&MAILBOX, apic_id) })));
    }

    for (command, apic_id) in [(NOOP, 1), (RESERVED, 1), (WAKEUP, 0), (WAKEUP, 0x101)] {
        post(command, apic_id, kernel::<0>);
        assert!(woken.recv_timeout(Duration::from_millis(50)).is_err());
        assert_eq!(MAILBOX.command.load(SeqCst), command);
    }
    for (apic_id, vector) in [(2, kernel::<20> as extern "C" fn() -> u32), (7, kernel::<70>), (1, kernel::<10>)] {
        post(WAKEUP, apic_id, vector);
        assert_eq!(woken.recv_timeout(Duration::from_secs(60)), Ok((apic_id, 10 * apic_id)));
        assert_eq!(MAILBOX.command.load(SeqCst), NOOP);
    }
}

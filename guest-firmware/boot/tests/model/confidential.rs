use cloister_boot::layout::{CPUID, SECRETS, WINDOW};
use sha2::{Digest, Sha384};

use super::*;

#[test]
fn all_that_linux_may_use_is_private_and_only_the_window_is_shared() {
    let hosts = [(false, false, 48), (true, false, 52), (false, true, 52), (true, true, 48)];
    for (tee, host) in CONFIDENTIAL.into_iter().flat_map(|tee| hosts.map(|host| (tee, host))) {
        let mut launch = Launch::new(tee);
        launch.map.push((4 * GIB, 4 * MIB + 0x1000, 1));
        let outcome =
            launch.run_on(|machine| (machine.host.small_pages, machine.host.piecemeal, machine.address_width) = host);
        assert!(outcome.starts(&launch));
        let (machine, map) = (&outcome.machine, outcome.e820());
        assert_eq!(map.last(), Some(&(4 * GIB..4 * GIB + 4 * MIB + 0x1000, 1)));
        assert!(map.iter().all(|(range, kind)| *kind == 2 || machine.all_are(range.clone(), Page::Private)));
        assert!(machine.all_are(0..MIB, Page::Private), "Linux scans the legacy ROM area");
        let shared = machine.pages.iter().filter(|(_, state)| **state == Page::Shared).map(|(page, _)| *page);
        assert!(shared.eq(machine::pages(WINDOW)) && map.contains(&(WINDOW, 2)));
        assert!(machine.stale.is_empty());
    }
}

#[test]
fn a_page_that_is_private_already_is_refused() {
    for (tee, range) in CONFIDENTIAL.into_iter().flat_map(|tee| [(tee, 0..0x1000), (tee, KERNEL..KERNEL + 2 * MIB)]) {
        let outcome = Launch::new(tee).run_on(|machine| machine.set(range, Page::Private));
        assert_eq!(outcome.result, Err(Refusal::PageState));
    }
}

#[test]
fn weaker_kinds_of_guest_are_refused() {
    for status in [0b0000, 0b0001, 0b0011, 0b1111] {
        let outcome = Launch::new(Tee::Snp).run_on(|machine| machine.sev_status = status);
        assert_eq!(outcome.result, Err(Refusal::UnsupportedTee));
    }
    let outcome = Launch::new(Tee::Tdx).run_on(|machine| machine.address_width = 40);
    assert_eq!(outcome.result, Err(Refusal::UnsupportedTee));
}

#[test]
fn whichever_request_the_host_fails_only_a_message_can_be_lost() {
    for tee in CONFIDENTIAL {
        let launch = Launch::new(tee);
        let honest = launch.run().machine;
        let mut started = 0;
        for request in 0..honest.host.requests {
            let outcome = launch.run_on(|machine| machine.host.fail_at = Some(request));
            assert_eq!(outcome.machine.host.asked_to_stop, !outcome.starts(&launch));
            started += usize::from(outcome.result.is_ok());
        }
        assert_eq!(started, honest.host.serial.len(), "{tee:?}");
    }
}

#[test]
fn a_host_that_rewrites_shared_memory_cannot_change_what_runs_unnoticed() {
    for tee in CONFIDENTIAL {
        let launch = Launch::new(tee);
        let honest = launch.run().machine;
        let mut noticed = 0;
        for read in 0..honest.host.reads {
            let outcome = launch.run_on(|machine| machine.host.tamper_at = Some((read, read * 7919)));
            let unnoticed = outcome.result.is_ok() && outcome.machine.rtmrs == honest.rtmrs;
            assert!(!unnoticed || outcome.starts(&launch), "{tee:?}, read {read}");
            noticed += usize::from(!unnoticed);
        }
        assert!(noticed > 0);
    }
}

#[test]
fn the_rtmrs_are_the_predicted_ones() {
    // All that a prediction reads of the ROM is its entry in the GUID table.
    let entries = [
        &cloister_boot::RTMR_RULES.to_le_bytes()[..],
        b"\x16\0\x52\x0a\x1f\x6c\xd7\x93\xe4\x4b\x8a\x35\xc1\x01\x57\xe2\xb0\x07",
        b"\x28\0\xde\x82\xb5\x96\xb2\x1f\xf7\x45\xba\xea\xa3\x66\xc5\x5a\x08\x2d",
    ];
    let rom = [&[0; 4096 - 72][..], &entries.concat(), &[0; 32]].concat();
    let firmware = cloister_attestation::measure::Firmware::parse(&rom).unwrap();
    let launch = Launch::new(Tee::Tdx);
    for cpus in [1, 8] {
        let rtmrs = launch.run_on(|machine| machine.host.cpus = cpus).machine.rtmrs;
        assert_eq!(firmware.rtmrs(Some(&launch.boot()), cpus), Ok(rtmrs.map(Some)));
        assert_eq!(rtmrs[1], Sha384::digest([[0; 48], Sha384::digest(&launch.kernel).0].concat()).0);
    }
}

#[test]
fn only_an_snp_guest_is_told_of_the_secrets_and_cpuid_pages() {
    for tee in [Tee::None, Tee::Tdx] {
        assert_eq!(Launch::new(tee).run().parameter(0x250, 8), 0);
    }
    let outcome = Launch::new(Tee::Snp).run();
    let entry = outcome.parameter(0x250, 8);
    assert_eq!([(0, 8), (8, 4), (12, 4)].map(|(at, length)| outcome.number(entry + at, length)), [0, 7, 4]);
    let blob = outcome.number(entry + 16, 4);
    assert_eq!(outcome.number(blob, 4), 0x4544_4d41);
    let fields = [(8, 8), (16, 4), (24, 8), (32, 4)].map(|(at, length)| outcome.number(blob + at, length));
    assert_eq!(fields, [SECRETS, 4096, CPUID, 4096]);
    // Linux would read the entry as shared memory if it were not in RAM.
    assert!(outcome.e820().iter().any(|(range, kind)| range.contains(&entry) && *kind == 1));
}

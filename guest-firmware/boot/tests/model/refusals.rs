use cloister_boot::{Part, REFUSED};

use super::*;

#[track_caller]
fn assert_refused(outcome: Outcome, refusal: Refusal) {
    assert_eq!(outcome.result, Err(refusal));
    assert!(outcome.machine.host.serial.ends_with(&format!("{REFUSED}{refusal}\n")));
    assert_eq!(outcome.machine.host.asked_to_stop, outcome.machine.tee != Tee::None);
}

fn spoiled(tee: Tee, spoil: impl FnOnce(&mut Launch)) -> Launch {
    let mut launch = Launch::new(tee);
    spoil(&mut launch);
    launch
}

#[test]
fn nothing_is_fetched_without_a_hash_table() {
    for tee in [Tee::None, Tee::Snp] {
        let outcome = spoiled(tee, |launch| launch.table.fill(0)).run();
        assert!(outcome.machine.host.selected.iter().eq(&[5]), "more than the number of CPUs was read");
        assert_refused(outcome, Refusal::NoHashTable);
    }
}

#[test]
fn every_byte_of_the_hash_table_counts() {
    for offset in 0..168 {
        assert!(spoiled(Tee::None, |launch| launch.table[offset] ^= 1).run().result.is_err(), "byte {offset}");
    }
}

#[test]
fn changed_files_are_refused() {
    type Change = fn(&mut Launch);
    let changes: [(Change, Part); 9] = [
        (|launch| launch.kernel[0x1f1] = 2, Part::Kernel),
        (|launch| launch.kernel[0x250] = 0, Part::Kernel),
        (|launch| launch.kernel[3000] ^= 1, Part::Kernel),
        (|launch| launch.kernel.push(0), Part::Kernel),
        (|launch| launch.initrd[0] ^= 1, Part::Initrd),
        (|launch| launch.initrd.push(0), Part::Initrd),
        (|launch| launch.initrd.clear(), Part::Initrd),
        (|launch| launch.cmdline.push_str(" init=/bin/sh"), Part::Cmdline),
        (|launch| launch.cmdline.clear(), Part::Cmdline),
    ];
    for (change, part) in changes {
        for tee in [Tee::None, Tee::Snp] {
            assert_refused(spoiled(tee, change).run(), Refusal::Changed(part));
        }
        let [honest, changed] = [Launch::new(Tee::Tdx), spoiled(Tee::Tdx, change)].map(|it| it.run().machine.rtmrs);
        let differ = [0, 1, 2, 3].map(|index| honest[index] != changed[index]);
        assert_eq!(differ, [false, part == Part::Kernel, part != Part::Kernel, false]);
    }
}

#[test]
fn bad_memory_maps_are_refused_before_any_page_is_claimed() {
    let low = (0, LOW_END, 1);
    let maps: [(&[_], Refusal); 13] = [
        (&[low, low], Refusal::OverlappingMemory),
        (&[low, (LOW_END - 0x1000, MIB, 1)], Refusal::OverlappingMemory),
        (&[(MIB, 0x1000, 2), low], Refusal::OverlappingMemory),
        (&[low, (4 * GIB, GIB, 1), (4 * GIB, MIB, 1)], Refusal::OverlappingMemory),
        (&[(0, 3 * GIB, 1)], Refusal::OverlappingMemory),
        (&[low, (4 * GIB - 0x1000, MIB, 1)], Refusal::OverlappingMemory),
        (&[(0, LOW_END - 1, 1)], Refusal::MisplacedMemory),
        (&[low, (GIB, MIB, 1)], Refusal::MisplacedMemory),
        (&[low, (4 * GIB, 512 * GIB, 1)], Refusal::MisplacedMemory),
        (&[low, (4 * GIB, !0xfff, 1)], Refusal::MisplacedMemory),
        (&[(0, MIB, 1)], Refusal::TooLittleMemory),
        (&[], Refusal::TooLittleMemory),
        (&[(0, 0, 2); 33], Refusal::NoMemoryMap),
    ];
    for (tee, (map, refusal)) in ALL.into_iter().flat_map(|tee| maps.map(|map| (tee, map))) {
        let outcome = Launch { map: map.into(), ..Launch::new(tee) }.run();
        assert!(!outcome.machine.pages.contains_key(&0));
        assert_refused(outcome, refusal);
    }
}

#[test]
fn files_must_fit_without_touching() {
    let room = (LOW_END - KERNEL - 2 * MIB) as usize;
    let fits = Launch { initrd: vec![1; room], ..Launch::new(Tee::None) }.measured();
    assert!(fits.run().starts(&fits));
    assert_refused(Launch { initrd: vec![1; room + 1], ..fits }.run(), Refusal::TooLittleMemory);
    for (tee, size) in ALL.into_iter().flat_map(|tee| [0x08, 0x0b, 0x17].map(|size| (tee, size))) {
        let launch = Launch { named_kernel: false, ..Launch::new(tee) };
        let outcome = launch.run_on(|machine| drop(machine.host.items.insert(size, vec![0xff; 4])));
        assert_refused(outcome, Refusal::TooLittleMemory);
    }
}

#[test]
fn a_command_line_is_never_cut_short() {
    let with = |length| Launch { cmdline: "x".repeat(length), ..Launch::new(Tee::None) }.measured();
    assert!(with(2047).run().starts(&with(2047)));
    assert_refused(with(2048).run(), Refusal::CmdlineTooLong);
}

#[test]
fn kernels_that_cannot_start_this_way_are_refused() {
    let fields = [(0x1f1, 9), (0x201, 0xff), (0x202, 0), (0x206, 13), (0x232, 0), (0x234, 0), (0x236, 0), (0x25b, 2)];
    for (offset, value) in fields {
        let launch = spoiled(Tee::None, |launch| launch.kernel[offset] = value).measured();
        assert_refused(launch.run(), Refusal::UnsupportedKernel);
    }
    assert_refused(spoiled(Tee::None, |launch| launch.kernel.clear()).measured().run(), Refusal::NoKernel);
}

#[test]
fn cpu_counts_outside_the_range_are_refused() {
    for (tee, cpus) in ALL.into_iter().flat_map(|tee| [(tee, 0), (tee, 9)]) {
        assert_refused(Launch::new(tee).run_on(|machine| machine.host.cpus = cpus), Refusal::CpuCount);
    }
}

#[test]
fn an_endless_directory_is_refused() {
    let outcome = Launch::new(Tee::None).run_on(|machine| drop(machine.host.items.insert(0x19, vec![0xff; 4])));
    assert_refused(outcome, Refusal::Transfer);
}

#![allow(clippy::unwrap_used)]

use std::os::unix::fs::MetadataExt;

use super::*;

fn saved(memory_mib: u32, vcpus: usize, written: &[u64]) -> File {
    let (memory, mut stream) = (memory::map(&memory::ranges(memory_mib)).unwrap(), Vec::new());
    written.iter().for_each(|address| memory.write_obj(*address, GuestAddress(*address)).unwrap());
    let vcpus = (0..vcpus).map(|_| Registers::default()).collect();
    let state = State { memory_mib, cpuid: Vec::new(), tsc_khz: 1, clock: 77, vcpus, board: board::State::default() };
    send(&mut stream, &memory, &state).unwrap();
    let file = tempfile::tempfile().unwrap();
    transfer::receive(&stream[..], &file, memory_mib).map(|()| file).unwrap()
}

fn mapped(memory_mib: u32, file: &File) -> Memory {
    let memory = memory::map(&memory::ranges(memory_mib)).unwrap();
    memory::fill_from(&memory, file).unwrap();
    memory
}

#[test]
fn forks_have_the_saved_memory_and_keep_their_writes_to_themselves() {
    let written = [8, 4092, (256 << 10) - 4, (16 << 20) - 8];
    let file = saved(16, 8, &written);
    assert!(read(&file).unwrap().clock == 77 && file.metadata().unwrap().blocks() * 512 < 200 << 10);
    let fork = || mapped(16, &file);
    let (one, other) = (fork(), fork());
    one.write_obj(0u64, GuestAddress(8)).unwrap();
    for memory in [other, fork()] {
        assert_eq!(written.map(|address| memory.read_obj::<u64>(GuestAddress(address)).unwrap()), written);
    }
}

#[test]
fn memory_above_the_devices_follows_the_rest_in_the_file() {
    let file = tempfile::tempfile().unwrap();
    file.set_len(3 << 30).and_then(|()| file.write_all_at(&[5], memory::DEVICES.start)).unwrap();
    let memory = mapped(3 << 10, &file);
    assert_eq!(memory.read_obj::<u8>(GuestAddress(1 << 32)).unwrap(), 5);
    assert!(memory.read_obj::<u8>(GuestAddress(memory::DEVICES.start)).is_err());
}

#[test]
fn a_damaged_or_newer_snapshot_is_refused() {
    let refusal = |vcpus, change: fn(&File, u64) -> io::Result<()>| {
        let file = saved(1, vcpus, &[]);
        change(&file, file.metadata().unwrap().len()).unwrap();
        read(&file).err().unwrap().to_string()
    };
    assert!(refusal(1, |file, end| file.write_all_at(&[2], end - 12)).contains("format 2, not 1; upgrade"));
    assert!(refusal(1, |file, end| file.set_len(end - 1)).contains("does not end as"));
    assert!(refusal(1, |file, _| file.set_len(3)).contains("too short"));
    assert!(refusal(1, |file, end| file.write_all_at(&[0xff; 4], end - 16)).contains("too long"));
    assert!(refusal(1, |file, end| file.write_all_at(&[9, 0], end - 16)).contains("cannot be read"));
    assert!(refusal(1, |file, _| file.write_all_at(&[2], 1 << 20)).contains("wrong size"));
    assert!([0, 9].into_iter().all(|vcpus| refusal(vcpus, |_, _| Ok(())).contains("vCPUs")));
}

#[test]
fn a_snapshot_gives_its_forks_no_more_than_its_vm_had() {
    let file = saved(1, 2, &[]);
    assert_eq!(
        [(2, 1), (1, 1), (2, 2)].map(|shape| read(&file).unwrap().of_shape(shape).is_ok()),
        [true, false, false]
    );
    let is_read = |msr| {
        let (mut state, mut stream, changed) = (read(&file).unwrap(), Vec::new(), tempfile::tempfile().unwrap());
        state.vcpus[1].msrs.push((msr, 1));
        send(&mut stream, &memory::map(&memory::ranges(1)).unwrap(), &state).unwrap();
        transfer::receive(&stream[..], &changed, 1).and_then(|()| read(&changed)).is_ok()
    };
    assert_eq!([0x10, 0x3a].map(is_read), [true, false]);
}

#[test]
fn the_host_takes_no_more_from_a_vmm_than_a_snapshot_holds() {
    let is_taken = |pieces: &[(u64, usize)]| {
        let mut stream = Vec::new();
        pieces.iter().for_each(|(offset, length)| transfer::send(&mut stream, *offset, &vec![1; *length]).unwrap());
        transfer::receive(&stream[..], &tempfile::tempfile().unwrap(), 1).is_ok()
    };
    assert!(is_taken(&[(0, MAX_PIECE), (1 << 20, MAX_STATE)]));
    for pieces in
        [&[(0, MAX_PIECE + 1)][..], &[((1 << 20) + 1, MAX_STATE)], &[(u64::MAX, 1)], &[(0, 0)], &[(0, 2), (1, 2)]]
    {
        assert!(!is_taken(pieces), "{pieces:?}");
    }
}

/// The state's types are other crates' in part, so an upgrade of those could change the format unseen.
#[test]
fn a_snapshot_of_format_1_is_read_and_written_alike() {
    let fixture = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/formats/1/snapshot.after-ram");
    let (tail, file) = (std::fs::read(fixture).unwrap(), tempfile::tempfile().unwrap());
    file.write_all_at(&tail, 256 << 20).unwrap();
    let state = read(&file).unwrap().of_shape((1, 256)).unwrap();
    assert!(state.tsc_khz > 100_000 && !state.cpuid.is_empty() && !state.vcpus[0].msrs.is_empty());
    assert_eq!(postcard::to_stdvec(&state).unwrap(), tail[..tail.len() - TRAILER]);
}

use cloister_boot::layout::MAILBOX;

use super::*;

fn sums_to_zero(bytes: &[u8]) -> bool {
    bytes.iter().fold(0u8, |sum, &byte| sum.wrapping_add(byte)) == 0
}

fn table_at(outcome: &Outcome, address: u64) -> &[u8] {
    let table = outcome.bytes(address, outcome.number(address + 4, 4));
    assert!(sums_to_zero(table));
    table
}

/// The FADT, MADT and MCFG, found as Linux finds them.
fn tables(outcome: &Outcome) -> [&[u8]; 3] {
    let rsdp = outcome.bytes(outcome.parameter(0x70, 8), 36);
    assert!(rsdp.starts_with(b"RSD PTR ") && sums_to_zero(&rsdp[..20]) && sums_to_zero(rsdp));
    let listed = table_at(outcome, number(&rsdp[24..32]))[36..].chunks(8);
    let tables: Vec<_> = listed.map(|address| table_at(outcome, number(address))).collect();
    assert!(tables.iter().map(|table| &table[..4]).eq([b"FACP", b"APIC", b"MCFG"]));
    [tables[0], tables[1], tables[2]]
}

fn madt_entries(madt: &[u8], kind: u8) -> Vec<&[u8]> {
    let mut rest = &madt[44..];
    let entries = std::iter::from_fn(|| rest.split_off(..usize::from(*rest.get(1)?)));
    entries.filter(|entry| entry[0] == kind).collect()
}

#[test]
fn the_hosts_tables_are_never_fetched_and_ours_hold_no_bytecode() {
    for tee in ALL {
        let mut offered = Vec::new();
        let outcome = Launch::new(tee).run_on(|machine| {
            let names = ["etc/acpi/tables", "etc/acpi/rsdp", "etc/table-loader", "etc/boot/shim"];
            offered.extend(names.map(|name| machine.host.add_file(name, vec![1; 64])));
        });
        assert!(offered.iter().all(|item| !outcome.machine.host.selected.contains(item)));
        let [fadt, ..] = tables(&outcome);
        let dsdt = table_at(&outcome, number(&fadt[140..148]));
        assert_eq!((&dsdt[..4], dsdt.len(), fadt.len()), (&b"DSDT"[..], 36, 276));
    }
}

#[test]
fn every_cpu_is_listed_and_only_a_td_has_a_mailbox() {
    for (tee, cpus) in ALL.into_iter().flat_map(|tee| [(tee, 1), (tee, 8)]) {
        let outcome = Launch::new(tee).run_on(|machine| machine.host.cpus = cpus);
        let [_, madt, _] = tables(&outcome);
        assert!(madt_entries(madt, 0).iter().map(|entry| u32::from(entry[3])).eq(0..cpus));
        let mailboxes = madt_entries(madt, 0x10).into_iter().map(|entry| number(&entry[8..16]));
        assert!(mailboxes.eq((tee == Tee::Tdx).then_some(MAILBOX)));
        assert!(outcome.e820().contains(&(MAILBOX..MAILBOX + 0x1000, 4)));
    }
}

#[test]
fn a_machine_without_the_q35_chipset_is_hardware_reduced() {
    for has_bridge in [true, false] {
        let outcome = Launch::new(Tee::None).run_on(|machine| machine.host.has_lpc_bridge = has_bridge);
        let [fadt, ..] = tables(&outcome);
        let (reduced, timer) = (number(&fadt[112..116]) >> 20 & 1, number(&fadt[76..80]));
        assert_eq!((reduced, timer), if has_bridge { (0, 0x608) } else { (1, 0) });
    }
}

#[test]
fn the_map_for_linux_is_in_order() {
    let map = Launch::new(Tee::None).run().e820();
    assert!(map.len() > 1 && map.windows(2).all(|pair| pair[0].0.end <= pair[1].0.start));
}

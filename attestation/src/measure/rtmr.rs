//! What each kind of firmware extends the TDX runtime registers with.

use super::{Boot, MeasureError, authenticode, sha384};

type Registers = [Option<[u8; 48]>; 4];

pub fn cloister(boot: Option<&Boot>, vcpus: u32) -> Registers {
    [
        Some(replay(&[sha384(&vcpus.to_le_bytes())])),
        boot.map(|boot| replay(&[sha384(boot.kernel)])),
        boot.map(|boot| replay(&[sha384(&[boot.cmdline.as_bytes(), &[0]].concat()), sha384(boot.initrd)])),
        Some(replay(&[])),
    ]
}

pub fn ovmf(boot: Option<&Boot>) -> Result<Registers, MeasureError> {
    let Some(boot) = boot else { return Ok([None, None, None, Some(replay(&[]))]) };
    let kernel = replay(&[
        authenticode::sha384(boot.kernel).ok_or(MeasureError::KernelNotEfi)?,
        sha384(b"Calling EFI Application from Boot Option"),
        sha384(&[0; 4]),
        sha384(b"Exit Boot Services Invocation"),
        sha384(b"Exit Boot Services Returned with Success"),
    ]);
    Ok([None, Some(kernel), efi_stub(boot), Some(replay(&[]))])
}

/// Linux's EFI stub measures the load options that OVMF made of the command line, and then the initrd.
fn efi_stub(boot: &Boot) -> Option<[u8; 48]> {
    // OVMF widens the command line byte by byte, and treats missing parts in ways of its own.
    if boot.initrd.is_empty() || boot.cmdline.is_empty() || !boot.cmdline.is_ascii() {
        return None;
    }
    let options: Vec<u8> = format!("{} initrd=initrd\0", boot.cmdline).bytes().flat_map(|byte| [byte, 0]).collect();
    Some(replay(&[sha384(&options), sha384(boot.initrd)]))
}

fn replay(events: &[[u8; 48]]) -> [u8; 48] {
    events.iter().fold([0; 48], |register, event| sha384(&[register, *event].concat()))
}

//! The table of SHA-256 hashes that the SEV-SNP launch digest covers, as QEMU lays it out.

use core::ops::Range;

use sha2::{Digest, Sha256};

use crate::layout::HASH_TABLE;
use crate::{Part, Ram, Refusal};

const LENGTH: u64 = 168;
// Each is a GUID and a 16-bit length.
const HEADER: &[u8; 18] = b"\x06\xd6\x38\x94\x22\x4f\xc9\x4c\xb4\x79\xa7\x93\xd4\x11\xfd\x21\xa8\0";
const CMDLINE: &[u8; 18] = b"\xd8\x2d\xd0\x97\x20\xbd\x94\x4c\xaa\x78\xe7\x71\x4d\x36\xab\x2a\x32\0";
const INITRD: &[u8; 18] = b"\x31\xf7\xba\x44\x2f\x3a\xd7\x4b\x9a\xf1\x41\xe2\x91\x69\x78\x1d\x32\0";
const KERNEL: &[u8; 18] = b"\x37\x94\xe7\x4d\xd2\xab\x7f\x42\xb8\x35\xd5\xb1\x72\xd2\x04\x5b\x32\0";

pub fn expected(ram: &mut impl Ram, part: Part) -> Result<[u8; 32], Refusal> {
    let (index, label) = match part {
        Part::Cmdline => (0, CMDLINE),
        Part::Initrd => (1, INITRD),
        Part::Kernel => (2, KERNEL),
    };
    let entries = ram.bytes(HASH_TABLE..HASH_TABLE + LENGTH).strip_prefix(HEADER);
    let hash = entries.and_then(|entries| entries[50 * index..].strip_prefix(label)?.first_chunk());
    hash.copied().ok_or(Refusal::NoHashTable)
}

pub fn check(ram: &mut impl Ram, part: Part, range: Range<u64>) -> Result<(), Refusal> {
    if expected(ram, part)? == Sha256::digest(ram.bytes(range)).0 { Ok(()) } else { Err(Refusal::Changed(part)) }
}

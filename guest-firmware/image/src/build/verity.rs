//! dm-verity's hash tree: format 1, SHA-256, 4 KiB blocks, no salt and no superblock, directly after the data.

use std::fs::File;
use std::io::{self, Read, Seek, Write};

use serde::{Deserialize, Serialize};

use crate::FileDigest;

const BLOCK: usize = 4096;

/// All that the guest needs to check the root. It travels in the measured command line.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Verity {
    pub root_hash: FileDigest,
    pub data_blocks: u64,
}

pub fn append_tree(file: &mut File) -> io::Result<Verity> {
    let data_blocks = file.metadata()?.len().div_ceil(BLOCK as u64);
    file.set_len(data_blocks * BLOCK as u64)?;
    file.rewind()?;
    let (mut hashes, mut block) = (Vec::new(), [0; BLOCK]);
    for _ in 0..data_blocks {
        file.read_exact(&mut block)?;
        hashes.push(FileDigest::of(&block));
    }
    let mut levels = Vec::new();
    while hashes.len() > 1 {
        let mut level: Vec<u8> = hashes.iter().flat_map(|hash| hash.0).collect();
        level.resize(level.len().next_multiple_of(BLOCK), 0);
        hashes = level.chunks(BLOCK).map(FileDigest::of).collect();
        levels.push(level);
    }
    levels.iter().rev().try_for_each(|level| file.write_all(level))?;
    let root_hash = hashes.pop().ok_or(io::ErrorKind::UnexpectedEof)?;
    Ok(Verity { root_hash, data_blocks })
}

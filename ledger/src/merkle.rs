//! The Merkle tree of RFC 6962, kept as the roots of its complete subtrees.

use cloister_identity::Digest;
use serde::{Deserialize, Serialize};

/// All that is needed to add a leaf or give the root: one hash for each set bit of the size.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Tree {
    size: u64,
    /// Largest subtree first.
    peaks: Vec<Digest>,
}

impl Tree {
    pub fn push(&mut self, leaf: &[u8]) {
        let merging = self.peaks.len().saturating_sub(self.size.trailing_ones() as usize);
        let peak = self.peaks.drain(merging..).rfold(Digest::of_parts(&[&[0], leaf]), |right, left| node(left, right));
        self.peaks.push(peak);
        self.size += 1;
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    pub fn root(&self) -> Digest {
        self.peaks.iter().copied().rev().reduce(|right, left| node(left, right)).unwrap_or_else(|| Digest::of(b""))
    }
}

fn node(left: Digest, right: Digest) -> Digest {
    Digest::of_parts(&[&[1], &left.0, &right.0])
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The recursive definition in section 2.1 of the RFC.
    fn by_definition(leaves: &[[u8; 1]]) -> Digest {
        match leaves {
            [] => Digest::of(b""),
            [leaf] => Digest::of(&[0, leaf[0]]),
            _ => {
                let (left, right) = leaves.split_at(leaves.len().next_power_of_two() / 2);
                Digest::of(&[&[1][..], &by_definition(left).0, &by_definition(right).0].concat())
            }
        }
    }

    #[test]
    fn every_size_has_the_root_that_the_rfc_defines() {
        let leaves: Vec<_> = (0..70).map(|leaf| [leaf]).collect();
        let mut tree = Tree::default();
        for (size, leaf) in leaves.iter().enumerate() {
            assert_eq!(tree.root(), by_definition(&leaves[..size]), "size {size}");
            tree.push(leaf);
        }
    }
}

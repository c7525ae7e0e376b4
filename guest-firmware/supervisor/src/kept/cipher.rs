//! One part of a sealed version, in the STREAM construction with AES-256-GCM.
//!
//! ```text
//! "cloister-sealed-1\n" | piece...
//! piece = is last (1 bit) | length of the plaintext (31 bits, big-endian) | ciphertext | tag (16)
//! nonce = part (1) | 0 (2) | number of the piece (8, big-endian) | is last (1)
//! ```
//!
//! A key seals one version, once. So no piece can be moved, dropped or taken from elsewhere unnoticed.

use std::io;

use aws_lc_rs::aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
use cloister_identity::frame;
use cloister_protocol::kept::{Keeping, Key, Part};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

const MAGIC: &[u8] = b"cloister-sealed-1\n";
const PIECE: usize = 64 << 10;
const LAST: u32 = 1 << 31;

pub struct Sealer<'a, W> {
    cipher: Cipher,
    to: &'a mut W,
    waiting: Vec<u8>,
}

pub struct Unsealer<R> {
    cipher: Cipher,
    from: R,
    piece: Vec<u8>,
    read: usize,
    has_ended: bool,
}

struct Cipher {
    key: LessSafeKey,
    part: Part,
    pieces: u64,
}

impl<'a, W: AsyncWrite + Unpin> Sealer<'a, W> {
    /// It is sent as [`Keeping`]s.
    pub async fn start(key: &Key, part: Part, to: &'a mut W) -> io::Result<Self> {
        frame::write(to, &Keeping::Part(key.version, part)).await?;
        send(to, MAGIC).await?;
        Ok(Self { cipher: Cipher::new(key, part)?, to, waiting: Vec::new() })
    }

    /// With its length before it.
    pub async fn bytes(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.waiting.extend((bytes.len() as u64).to_be_bytes());
        for piece in [&[][..]].into_iter().chain(bytes.chunks(PIECE)) {
            self.waiting.extend_from_slice(piece);
            while self.waiting.len() > PIECE {
                self.seal(false).await?;
            }
        }
        Ok(())
    }

    pub async fn json(&mut self, value: &impl Serialize) -> io::Result<()> {
        self.bytes(&serde_json::to_vec(value)?).await
    }

    pub async fn finish(mut self) -> io::Result<()> {
        self.seal(true).await
    }

    async fn seal(&mut self, is_last: bool) -> io::Result<()> {
        let rest = self.waiting.split_off(self.waiting.len().min(PIECE));
        let mut piece = std::mem::replace(&mut self.waiting, rest);
        let (head, nonce) = (piece.len() as u32 | if is_last { LAST } else { 0 }, self.cipher.next_nonce(is_last));
        self.cipher.key.seal_in_place_append_tag(nonce, Aad::from(MAGIC), &mut piece).map_err(io::Error::other)?;
        send(self.to, &[&head.to_be_bytes()[..], &piece].concat()).await
    }
}

impl<R: AsyncRead + Unpin> Unsealer<R> {
    pub async fn start(key: &Key, part: Part, mut from: R) -> io::Result<Self> {
        let mut magic = [0; MAGIC.len()];
        from.read_exact(&mut magic).await.map_err(|_| damaged())?;
        if magic != MAGIC {
            let is_sealed = magic.starts_with(b"cloister-sealed-");
            return Err(if is_sealed {
                io::Error::other("it is in a newer format; upgrade Cloister")
            } else {
                damaged()
            });
        }
        Ok(Self { cipher: Cipher::new(key, part)?, from, piece: Vec::new(), read: 0, has_ended: false })
    }

    pub async fn bytes(&mut self) -> io::Result<Vec<u8>> {
        let length = self.exactly(8).await?.try_into().map_err(|_| damaged())?;
        self.exactly(u64::from_be_bytes(length) as usize).await
    }

    /// A failure quotes nothing.
    pub async fn json<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        serde_json::from_slice(&self.bytes().await?).map_err(|_| damaged())
    }

    pub async fn finish(mut self) -> io::Result<()> {
        if !self.has_ended && self.read == self.piece.len() {
            self.unseal().await?;
        }
        if self.has_ended && self.read == self.piece.len() && self.from.read_u8().await.is_err() {
            Ok(())
        } else {
            Err(damaged())
        }
    }

    async fn exactly(&mut self, length: usize) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(length).map_err(|_| io::Error::other("it does not fit; raise --memory"))?;
        while bytes.len() < length {
            if self.read == self.piece.len() {
                self.unseal().await?;
            }
            let end = self.piece.len().min(self.read + length - bytes.len());
            bytes.extend_from_slice(&self.piece[std::mem::replace(&mut self.read, end)..end]);
        }
        Ok(bytes)
    }

    async fn unseal(&mut self) -> io::Result<()> {
        let head =
            if self.has_ended { return Err(damaged()) } else { self.from.read_u32().await.map_err(|_| damaged())? };
        let (length, is_last) = ((head & !LAST) as usize, head & LAST != 0);
        let mut piece = if length > PIECE { return Err(damaged()) } else { vec![0; length + AES_256_GCM.tag_len()] };
        self.from.read_exact(&mut piece).await.map_err(|_| damaged())?;
        let nonce = self.cipher.next_nonce(is_last);
        self.cipher.key.open_in_place(nonce, Aad::from(MAGIC), &mut piece).map_err(|_| damaged())?;
        piece.truncate(length);
        (self.piece, self.read, self.has_ended) = (piece, 0, is_last);
        Ok(())
    }
}

impl Cipher {
    fn new(key: &Key, part: Part) -> io::Result<Self> {
        Ok(Self {
            key: LessSafeKey::new(UnboundKey::new(&AES_256_GCM, &key.secret).map_err(io::Error::other)?),
            part,
            pieces: 0,
        })
    }

    fn next_nonce(&mut self, is_last: bool) -> Nonce {
        let mut nonce = [0; 12];
        (nonce[0], nonce[11]) = (self.part as u8, is_last.into());
        nonce[3..11].copy_from_slice(&self.pieces.to_be_bytes());
        self.pieces += 1;
        Nonce::assume_unique_for_key(nonce)
    }
}

async fn send(to: &mut (impl AsyncWrite + Unpin), bytes: &[u8]) -> io::Result<()> {
    frame::write(to, &Keeping::Piece(bytes.len())).await?;
    to.write_all(bytes).await
}

fn damaged() -> io::Error {
    io::Error::other("it is damaged, or is not the newest version; restore the file from a backup")
}

#[cfg(test)]
mod tests {
    use cloister_protocol::kept::Version;

    use super::*;

    fn key(byte: u8) -> Key {
        Key { version: Version([0; 16]), secret: [byte; 32] }
    }

    /// The pieces, as the owner would store them.
    async fn stored(mut wire: &[u8]) -> Vec<Vec<u8>> {
        let mut pieces = Vec::new();
        while let Ok(message) = frame::read(&mut wire).await {
            if let Keeping::Piece(size) = message {
                pieces.push(wire.split_off(..size).unwrap().to_vec());
            }
        }
        pieces
    }

    async fn open(key: &Key, part: Part, pieces: &[Vec<u8>]) -> Option<Vec<u8>> {
        let mut file = &pieces.concat()[..];
        let mut unsealer = Unsealer::start(key, part, &mut file).await.ok()?;
        let bytes = unsealer.bytes().await.ok()?;
        unsealer.finish().await.ok().map(|()| bytes)
    }

    #[tokio::test]
    async fn a_part_opens_only_whole_in_order_and_under_its_key() {
        for length in [2 * PIECE + 100, 3 * PIECE - 8] {
            let (value, mut wire): (Vec<_>, _) = ((0..length).map(|at| (at % 251) as u8).collect(), Vec::new());
            let mut sealer = Sealer::start(&key(1), Part::Files, &mut wire).await.unwrap();
            sealer.bytes(&value).await.unwrap();
            sealer.finish().await.unwrap();
            let pieces = stored(&wire).await;
            assert!(open(&key(1), Part::Files, &pieces).await == Some(value));
            assert!(
                open(&key(2), Part::Files, &pieces).await.is_none()
                    && open(&key(1), Part::Remains, &pieces).await.is_none()
            );
            let changes: [fn(&mut Vec<Vec<u8>>); 5] = [
                |all| all.swap(1, 2),
                |all| drop(all.pop()),
                |all| all[2][0] ^= 0x80,
                |all| all[3][9] ^= 1,
                |all| all[0][16] += 1,
            ];
            for change in changes {
                let mut changed = pieces.clone();
                change(&mut changed);
                assert!(open(&key(1), Part::Files, &changed).await.is_none());
            }
        }
    }
}

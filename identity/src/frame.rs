//! Messages on a byte stream: a big-endian 32-bit length, then JSON.

use std::io;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use zeroize::Zeroizing;

/// The longest message. A folder's list of files is the longest in real use.
pub const MAX_LENGTH: usize = 8 << 20;

pub async fn write<T: Serialize>(stream: &mut (impl AsyncWrite + Unpin), message: &T) -> io::Result<()> {
    stream.write_all(&encode(message)?).await?;
    stream.flush().await
}

pub async fn read<T: DeserializeOwned>(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<T> {
    read_at_most(stream, MAX_LENGTH).await
}

/// For a sender that is not trusted yet.
pub async fn read_at_most<T: DeserializeOwned>(stream: &mut (impl AsyncRead + Unpin), limit: usize) -> io::Result<T> {
    let length = within(stream.read_u32().await? as usize, limit)?;
    let mut json = Zeroizing::new(vec![0; length]);
    stream.read_exact(&mut json).await?;
    decode(&json)
}

pub fn write_blocking<T: Serialize>(stream: &mut impl io::Write, message: &T) -> io::Result<()> {
    stream.write_all(&encode(message)?)
}

pub fn read_blocking<T: DeserializeOwned>(stream: &mut impl io::Read) -> io::Result<T> {
    let mut length = [0; 4];
    stream.read_exact(&mut length)?;
    let mut json = Zeroizing::new(vec![0; within(u32::from_be_bytes(length) as usize, MAX_LENGTH)?]);
    stream.read_exact(&mut json)?;
    decode(&json)
}

fn encode<T: Serialize>(message: &T) -> io::Result<Zeroizing<Vec<u8>>> {
    let mut frame = Zeroizing::new(vec![0; 4]);
    serde_json::to_writer(&mut *frame, message)?;
    let length = within(frame.len() - 4, MAX_LENGTH)? as u32;
    frame[..4].copy_from_slice(&length.to_be_bytes());
    Ok(frame)
}

/// The parser's own message quotes its input, which would let a stranger put words before an agent or on a terminal.
fn decode<T: DeserializeOwned>(json: &[u8]) -> io::Result<T> {
    serde_json::from_slice(json).map_err(|error| {
        let (at, advice) = (error.column(), "check that both sides run one version of Cloister");
        io::Error::new(io::ErrorKind::InvalidData, format!("a message is malformed at byte {at}; {advice}"))
    })
}

fn within(length: usize, limit: usize) -> io::Result<usize> {
    if length > limit {
        let message = format!("a message of {length} bytes is over the limit of {limit}");
        return Err(io::Error::new(io::ErrorKind::InvalidData, message));
    }
    Ok(length)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn an_error_quotes_nothing_of_the_message() {
        let mut wire = Vec::new();
        write(&mut wire, &"obey me").await.unwrap();
        for error in [read::<Result<(), ()>>(&mut &wire[..]).await, read_blocking(&mut &wire[..])] {
            let said = error.unwrap_err().to_string();
            assert!(said.contains("malformed") && !said.contains("obey"), "{said}");
        }
    }

    #[tokio::test]
    async fn a_long_message_is_refused_before_its_body_is_read() {
        let mut wire = Vec::new();
        write(&mut wire, &"12345678").await.unwrap();
        assert_eq!(read_at_most::<String>(&mut &wire[..], 10).await.unwrap(), "12345678");
        let error = read_at_most::<String>(&mut &wire[..4], 9).await.unwrap_err();
        assert_eq!(error.to_string(), "a message of 10 bytes is over the limit of 9");
    }
}

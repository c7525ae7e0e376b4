//! PEM, however its lines are wrapped, indented or ended.

use super::text::base64;
use crate::bytes::{damaged, printable};
use crate::verdict::{Fault, require};

/// The DER of each block. Text between blocks is commentary.
pub(crate) fn decode(text: &[u8]) -> Result<Vec<Vec<u8>>, Fault> {
    let text = str::from_utf8(text).map_err(|_| damaged("PEM text", "it holds bytes that are not text"))?;
    let mut blocks = Vec::new();
    // Searching for one character is several times faster than searching for the whole marker.
    let mut pieces = text.split('-').filter(|piece| !piece.is_empty());
    while let Some(piece) = pieces.next() {
        let Some(label) = piece.strip_prefix("BEGIN ") else { continue };
        require!(
            matches!(label, "CERTIFICATE" | "X509 CRL"),
            UnsupportedEvidence,
            "the PEM text holds a \"{}\", which is not evidence; give only certificates and CRLs",
            printable(label)
        );
        let (body, end) = (pieces.next(), pieces.next().and_then(|end| end.strip_prefix("END ")));
        let body = body.filter(|_| end == Some(label)).ok_or_else(|| damaged("PEM text", "a block has no END line"))?;
        blocks.push(base64(body).ok_or_else(|| damaged("PEM text", "a block is not valid base64"))?);
    }
    Ok(blocks)
}

//! Server-sent events, split anywhere, read without being stored.

const DATA: &[u8] = b"data:";

#[derive(Default)]
pub struct EventReader {
    line: Line,
    /// A line feed that comes next belongs to the line before.
    after_return: bool,
}

#[derive(Debug, PartialEq)]
pub enum Piece<'a> {
    /// More of the event's data. Lines are joined as they stand, which suits JSON.
    Data(&'a [u8]),
    /// A blank line.
    End,
}

#[derive(Clone, Copy, Default)]
enum Line {
    #[default]
    Empty,
    /// So many bytes of `data:` have come.
    Name(usize),
    Data,
    Ignored,
}

impl EventReader {
    /// Takes the next piece off the front of `bytes`, or all of them if they hold none.
    pub fn next<'a>(&mut self, bytes: &mut &'a [u8]) -> Option<Piece<'a>> {
        loop {
            let &byte = bytes.first()?;
            let after_return = std::mem::replace(&mut self.after_return, byte == b'\r');
            let ends_line = matches!(byte, b'\r' | b'\n');
            let length = match self.line {
                Line::Data | Line::Ignored if !ends_line => memchr::memchr2(b'\r', b'\n', bytes).unwrap_or(bytes.len()),
                _ => 1,
            };
            let read = bytes.split_off(..length)?;
            self.line = match self.line {
                _ if after_return && byte == b'\n' => continue,
                Line::Empty if ends_line => return Some(Piece::End),
                _ if ends_line => Line::Empty,
                Line::Data => return Some(Piece::Data(read)),
                Line::Empty if byte == DATA[0] => Line::Name(1),
                Line::Name(seen) if byte == DATA[seen] && seen + 1 == DATA.len() => Line::Data,
                Line::Name(seen) if byte == DATA[seen] => Line::Name(seen + 1),
                _ => Line::Ignored,
            };
        }
    }
}

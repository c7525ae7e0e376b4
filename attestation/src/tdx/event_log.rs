//! A TD's boot log (CCEL), in the crypto-agile format of the TCG PC Client Platform Firmware Profile.

use serde::Serialize;

use crate::bytes::{Hex, Reader, is_padding, printable, sha384};
use crate::verdict::{Checklist, Fault, require};

const MAX_EVENTS: usize = 10_000;
const NO_ACTION: u32 = 3;
const SHA384: u16 = 0x0C;

/// One extension of a runtime measurement register.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct BootEvent {
    pub rtmr: u8,
    /// The log's word for the event. No digest covers it.
    pub kind: String,
    pub digest: Hex<48>,
    pub description: String,
    /// Whether the logged data hashes to the digest. If not, the description is only the log's word.
    pub data_verified: bool,
}

/// The log is unsigned: it counts only for the registers that it replays to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct EventLog(Vec<BootEvent>);

impl BootEvent {
    fn new(rtmr: u8, kind: u32, digest: [u8; 48], data: &[u8]) -> Self {
        let labelled = grub_text(data).filter(|(_, text)| sha384(text) == digest);
        let (name, measured) = match labelled {
            Some((label, text)) => (format!("{} {label}", kind_name(kind)), text),
            None => (kind_name(kind), data),
        };
        let (description, data_verified) = (describe(kind, measured), sha384(measured) == digest);
        Self { rtmr, kind: name, digest: Hex(digest), description, data_verified }
    }
}

impl EventLog {
    pub fn parse(bytes: &[u8]) -> Result<Self, Fault> {
        let mut reader = Reader::new(bytes, "event log");
        let digest_sizes = read_header(&mut reader)?;
        let mut events = Vec::new();
        while !is_padding(reader.rest()) {
            require!(events.len() < MAX_EVENTS, LimitExceeded, "the event log has more than {MAX_EVENTS} events");
            let (index, kind) = (reader.u32()?, reader.u32()?);
            let digest = read_digests(&mut reader, &digest_sizes)?;
            let data = reader.sized32()?;
            match (kind, u8::try_from(index), digest) {
                (NO_ACTION, ..) => {}
                (_, Ok(index @ 1..=4), Some(digest)) => events.push(BootEvent::new(index - 1, kind, digest, data)),
                _ => return Err(reader.damaged("an event names no RTMR or has no SHA-384 digest")),
            }
        }
        Ok(Self(events))
    }

    pub fn replay(&self) -> [Hex<48>; 4] {
        let mut registers = [Hex([0; 48]); 4];
        for event in &self.0 {
            let register = &mut registers[usize::from(event.rtmr)];
            *register = Hex(sha384([register.0, event.digest.0].as_flattened()));
        }
        registers
    }

    /// Which registers the log explains, and their events. A guest may extend one without logging it.
    pub fn compare(&self, quoted: &[Hex<48>; 4], checks: &mut Checklist) -> ([bool; 4], Vec<BootEvent>) {
        let replayed = self.replay();
        let matches = std::array::from_fn(|index| replayed[index] == quoted[index]);
        let differing: Vec<_> = (0..4).filter(|&index| !matches[index]).map(|index| format!("RTMR{index}")).collect();
        if differing.is_empty() {
            checks.note("event_log", Ok(format!("the log's {} events replay to all four RTMRs", self.0.len())));
        } else {
            let differing = differing.join(", ");
            checks.skip("event_log", format!("the log does not replay to {differing}, so those events are left out"));
        }
        (matches, self.0.iter().filter(|event| matches[usize::from(event.rtmr)]).cloned().collect())
    }
}

/// The first event has the old SHA-1 layout, and gives the size of each algorithm's digests.
fn read_header(reader: &mut Reader<'_>) -> Result<Vec<(u16, u16)>, Fault> {
    reader.take(28)?;
    let mut header = Reader::new(reader.sized32()?, "event log");
    header.take(24)?;
    let algorithms = header.u32()?;
    require!(algorithms <= 8, LimitExceeded, "the event log names more than 8 digest algorithms");
    (0..algorithms).map(|_| Ok((header.u16()?, header.u16()?))).collect()
}

fn read_digests(reader: &mut Reader<'_>, sizes: &[(u16, u16)]) -> Result<Option<[u8; 48]>, Fault> {
    let mut sha384 = None;
    for _ in 0..reader.u32()? {
        let algorithm = reader.u16()?;
        match sizes.iter().find(|(known, _)| *known == algorithm) {
            _ if algorithm == SHA384 => sha384 = Some(reader.array()?),
            Some(&(_, size)) => _ = reader.take(size.into())?,
            None => return Err(reader.damaged("an event uses a digest algorithm that the log does not declare")),
        }
    }
    Ok(sha384)
}

/// GRUB measures a command or a command line without the label and the NUL that it logs around it.
fn grub_text(data: &[u8]) -> Option<(&'static str, &[u8])> {
    let after = |label: &'static str| Some((label, data.strip_prefix(label.as_bytes())?.strip_prefix(b": ")?));
    let (label, text) = after("grub_cmd").or_else(|| after("kernel_cmdline"))?;
    Some((label, text.strip_suffix(&[0]).unwrap_or(text)))
}

fn kind_name(kind: u32) -> String {
    let name = match kind {
        0x01 => "EV_POST_CODE",
        0x04 => "EV_SEPARATOR",
        0x05 => "EV_ACTION",
        0x06 => "EV_EVENT_TAG",
        0x07 => "EV_S_CRTM_CONTENTS",
        0x08 => "EV_S_CRTM_VERSION",
        0x0A => "EV_PLATFORM_CONFIG_FLAGS",
        0x0D => "EV_IPL",
        0x11 => "EV_NONHOST_INFO",
        0x8000_0001 => "EV_EFI_VARIABLE_DRIVER_CONFIG",
        0x8000_0002 => "EV_EFI_VARIABLE_BOOT",
        0x8000_0003 => "EV_EFI_BOOT_SERVICES_APPLICATION",
        0x8000_0004 => "EV_EFI_BOOT_SERVICES_DRIVER",
        0x8000_0005 => "EV_EFI_RUNTIME_SERVICES_DRIVER",
        0x8000_0006 => "EV_EFI_GPT_EVENT",
        0x8000_0007 => "EV_EFI_ACTION",
        0x8000_0008 => "EV_EFI_PLATFORM_FIRMWARE_BLOB",
        0x8000_0009 => "EV_EFI_HANDOFF_TABLES",
        0x8000_000A => "EV_EFI_PLATFORM_FIRMWARE_BLOB2",
        0x8000_000B => "EV_EFI_HANDOFF_TABLES2",
        0x8000_00E0 => "EV_EFI_VARIABLE_AUTHORITY",
        _ => return format!("{kind:#010x}"),
    };
    name.into()
}

fn describe(kind: u32, data: &[u8]) -> String {
    let text = match kind {
        // Nothing vouches for the kind, so it must not choose which part of a text is shown.
        _ if !data.strip_suffix(&[0]).unwrap_or(data).contains(&0) && text(data).is_some() => text(data),
        0x8000_0001 | 0x8000_0002 | 0x8000_00E0 => variable_name(data),
        0x8000_0003..=0x8000_0005 => data.get(32..).and_then(file_path),
        0x8000_000A | 0x8000_000B => data.split_first().and_then(|(&size, rest)| text(rest.get(..size.into())?)),
        0x06 => data.get(8..).and_then(text),
        _ => text(data),
    };
    text.unwrap_or_else(|| format!("{} bytes", data.len()))
}

/// UEFI_VARIABLE_DATA: a GUID, the lengths of name and value, then the name in UTF-16.
fn variable_name(data: &[u8]) -> Option<String> {
    let mut reader = Reader::new(data.get(16..)?, "variable");
    let letters = usize::try_from(reader.u64().ok()?).ok()?;
    text(reader.rest().get(8..)?.get(..letters.checked_mul(2)?)?)
}

/// The file named by a UEFI device path, whose nodes each start with type, subtype and length.
fn file_path(mut path: &[u8]) -> Option<String> {
    let mut file = String::new();
    while let &[kind, subtype, low, high, ..] = path {
        let body = path.split_off(..usize::from(u16::from_le_bytes([low, high])))?.get(4..)?;
        if (kind, subtype) == (4, 4) {
            file += &text(body)?;
        }
    }
    (!file.is_empty()).then(|| printable(&file))
}

/// The ASCII or UTF-16 text that `data` starts with, up to a NUL.
fn text(data: &[u8]) -> Option<String> {
    let step = if data.get(1) == Some(&0) { 2 } else { 1 };
    let letters: Vec<u8> = data.iter().step_by(step).copied().take_while(|&letter| letter != 0).collect();
    let readable = letters.len() > 1 && letters.iter().all(|it| it.is_ascii_graphic() || it.is_ascii_whitespace());
    readable.then(|| printable(&String::from_utf8_lossy(&letters).replace(['\n', '\t'], " ")))
}

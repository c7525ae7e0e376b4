//! Hardware reports through Linux's configfs-tsm, which serves SEV-SNP and TDX alike. Not yet run on hardware.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use rustix::io::Errno;

use super::system;

const CONFIGFS: &str = "/sys/kernel/config";
/// Doubles after each refusal, so a host that throttles gets about 25 seconds in all.
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const RETRIES: u32 = 8;

/// Whoever holds this can speak as the sandbox.
pub struct Tsm {
    reports: PathBuf,
    requests: AtomicU64,
}

impl Tsm {
    pub(super) fn open() -> io::Result<Self> {
        system::mount("configfs", CONFIGFS, None)?;
        fs::set_permissions(CONFIGFS, Permissions::from_mode(0o700))?;
        let reports = Path::new(CONFIGFS).join("tsm/report");
        reports.metadata()?;
        Ok(Self { reports, requests: AtomicU64::new(0) })
    }

    /// The report or quote that binds `data`, then the host's certificate table if it gave one. This blocks, for a
    /// second or more on TDX.
    pub fn report(&self, data: &[u8; 64]) -> io::Result<Vec<Vec<u8>>> {
        // Each attempt has an entry of its own, so that concurrent callers cannot get each other's reports.
        let new_entry = || Folder::create(self.reports.join(self.requests.fetch_add(1, Ordering::Relaxed).to_string()));
        with_retries(|| request(&new_entry()?, data), std::thread::sleep)
    }
}

/// The attributes of one report.
trait Entry {
    fn write(&self, attribute: &str, value: &[u8]) -> io::Result<()>;
    fn read(&self, attribute: &str) -> io::Result<Vec<u8>>;
}

fn request(entry: &impl Entry, data: &[u8; 64]) -> io::Result<Vec<Vec<u8>>> {
    entry.write("inblob", data)?;
    let report = entry.read("outblob")?;
    let certificates = match entry.read("auxblob") {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
        other => other?,
    };
    // The kernel counts the writes to an entry. Any but ours could have changed what the report binds.
    if entry.read("generation")?.trim_ascii() != b"1" {
        return Err(io::Error::other("something else wrote to the report's entry"));
    }
    if report.is_empty() {
        return Err(io::Error::other("the report is empty; check the host's quote generation service"));
    }
    Ok([report, certificates].into_iter().filter(|blob| !blob.is_empty()).collect())
}

fn with_retries<T>(mut attempt: impl FnMut() -> io::Result<T>, mut pause: impl FnMut(Duration)) -> io::Result<T> {
    let throttled = |error: &io::Error| {
        matches!(Errno::from_io_error(error), Some(Errno::AGAIN | Errno::BUSY | Errno::TIMEDOUT | Errno::INTR))
    };
    for retry in 0..RETRIES {
        match attempt() {
            Err(error) if throttled(&error) => pause(FIRST_PAUSE * (1 << retry)),
            outcome => return outcome,
        }
    }
    attempt()
}

/// The kernel fills a new folder with the attributes, and empties it again when it is removed.
struct Folder(PathBuf);

impl Folder {
    fn create(path: PathBuf) -> io::Result<Self> {
        fs::create_dir(&path).map(|()| Self(path))
    }
}

impl Entry for Folder {
    fn write(&self, attribute: &str, value: &[u8]) -> io::Result<()> {
        fs::write(self.0.join(attribute), value)
    }

    fn read(&self, attribute: &str) -> io::Result<Vec<u8>> {
        fs::read(self.0.join(attribute))
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        let _ = fs::remove_dir(&self.0);
    }
}

#[cfg(test)]
mod tests {
    use std::cell::{Cell, RefCell};

    use super::*;

    /// An entry as the kernel's ABI document describes it. Its report is the data that it was last given.
    #[derive(Default)]
    struct Fake {
        inblob: RefCell<Vec<u8>>,
        generation: Cell<u32>,
        /// TDX has no such attribute.
        auxblob: Option<&'static [u8]>,
        refusal: Option<Errno>,
        second_writer: bool,
    }

    impl Entry for Fake {
        fn write(&self, attribute: &str, value: &[u8]) -> io::Result<()> {
            assert_eq!(attribute, "inblob");
            self.inblob.replace(value.into());
            self.generation.update(|generation| generation + 1);
            Ok(())
        }

        fn read(&self, attribute: &str) -> io::Result<Vec<u8>> {
            match (attribute, self.refusal, self.auxblob) {
                ("outblob", Some(refusal), _) => Err(refusal.into()),
                ("outblob", ..) if self.second_writer => self.write("inblob", &[9; 64]).map(|()| vec![9; 64]),
                ("outblob", ..) => Ok(self.inblob.borrow().clone()),
                ("auxblob", _, Some(table)) => Ok(table.into()),
                ("generation", ..) => Ok(format!("{}\n", self.generation.get()).into()),
                _ => Err(Errno::NOENT.into()),
            }
        }
    }

    /// The outcome and the pauses, when the first `times` attempts meet `refusal`.
    fn refused(refusal: Errno, times: usize) -> (io::Result<Vec<Vec<u8>>>, Vec<Duration>) {
        let (mut refusals, mut pauses) = (std::iter::repeat_n(refusal, times), Vec::new());
        let attempt = || request(&Fake { refusal: refusals.next(), ..Fake::default() }, &[1; 64]);
        (with_retries(attempt, |pause| pauses.push(pause)), pauses)
    }

    #[test]
    fn certificates_come_along_only_when_there_are_some() {
        let with = |auxblob| request(&Fake { auxblob, ..Fake::default() }, &[1; 64]).unwrap();
        assert_eq!(with(Some(b"table")), [&[1; 64][..], b"table"]);
        assert_eq!(with(Some(b"")), [[1; 64]]);
        assert_eq!(with(None), [[1; 64]]);
    }

    #[test]
    fn a_report_of_someone_elses_data_is_refused() {
        let error = request(&Fake { second_writer: true, ..Fake::default() }, &[1; 64]).unwrap_err();
        assert!(error.to_string().contains("something else wrote"));
    }

    #[test]
    fn throttling_is_waited_out_but_not_for_ever() {
        let (outcome, pauses) = refused(Errno::AGAIN, 3);
        assert_eq!(outcome.unwrap(), [[1; 64]]);
        assert_eq!(pauses, [100, 200, 400].map(Duration::from_millis));
        let (outcome, pauses) = refused(Errno::BUSY, 100);
        assert!(outcome.is_err() && pauses.len() == RETRIES as usize);
    }

    #[test]
    fn other_failures_are_not_retried() {
        let (outcome, pauses) = refused(Errno::IO, 1);
        assert!(outcome.is_err() && pauses.is_empty());
    }
}

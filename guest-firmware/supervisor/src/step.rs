//! Errors that say which step failed.

use std::fmt::Display;
use std::io;

pub trait Step<T> {
    /// Turns an error into "cannot `what`: its cause".
    fn step(self, what: impl Display) -> io::Result<T>;
}

impl<T, E: Display> Step<T> for Result<T, E> {
    fn step(self, what: impl Display) -> io::Result<T> {
        self.map_err(|cause| io::Error::other(format!("cannot {what}: {cause}")))
    }
}

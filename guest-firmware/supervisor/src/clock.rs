//! The time, as the verifier last gave it. The host controls every other clock.

use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use rustls::pki_types::UnixTime;
use rustls::time_provider::TimeProvider;

#[derive(Debug)]
pub struct Clock(Mutex<(Duration, Instant)>);

impl Clock {
    pub fn new(unix_seconds: u64) -> Self {
        Self(Mutex::new(reading(unix_seconds)))
    }

    pub fn set(&self, unix_seconds: u64) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = reading(unix_seconds);
    }
}

impl TimeProvider for Clock {
    fn current_time(&self) -> Option<UnixTime> {
        let (since_epoch, heard) = *self.0.lock().unwrap_or_else(PoisonError::into_inner);
        Some(UnixTime::since_unix_epoch(since_epoch + heard.elapsed()))
    }
}

fn reading(unix_seconds: u64) -> (Duration, Instant) {
    (Duration::from_secs(unix_seconds), Instant::now())
}

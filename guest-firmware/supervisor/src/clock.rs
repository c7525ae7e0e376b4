//! The time, as the verifier last gave it. The host controls every other clock.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use cloister_policies::Moment;
use rustls::pki_types::UnixTime;
use rustls::time_provider::TimeProvider;
use time::OffsetDateTime;

use crate::tasks::lock;

#[derive(Debug)]
pub struct Clock(Mutex<(Duration, Instant)>);

impl Clock {
    pub fn new(unix_seconds: u64) -> Self {
        Self(Mutex::new(reading(unix_seconds)))
    }

    pub fn now(&self) -> Moment {
        let (since_epoch, heard) = *lock(&self.0);
        Moment { last_heard: since_epoch.as_secs(), estimated: (since_epoch + heard.elapsed()).as_secs() }
    }

    pub fn date(&self) -> OffsetDateTime {
        OffsetDateTime::from_unix_timestamp(self.now().estimated.cast_signed()).unwrap_or(OffsetDateTime::UNIX_EPOCH)
    }

    pub fn set(&self, unix_seconds: u64) {
        *lock(&self.0) = reading(unix_seconds);
    }
}

impl TimeProvider for Clock {
    fn current_time(&self) -> Option<UnixTime> {
        Some(UnixTime::since_unix_epoch(Duration::from_secs(self.now().estimated)))
    }
}

fn reading(unix_seconds: u64) -> (Duration, Instant) {
    (Duration::from_secs(unix_seconds), Instant::now())
}

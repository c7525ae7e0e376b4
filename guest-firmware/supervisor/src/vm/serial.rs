//! The serial port carries the stages of the boot and nothing else. It is never a console, and is never read.

use std::fs::{self, File};
use std::io::{self, Write};

use rustix::fs::{Mode, OFlags};
use rustix::termios::{self, ControlModes, OptionalActions};

const DEVICE: &str = "/dev/ttyS0";

/// A VM with no serial port boots in silence.
pub struct Serial(Option<File>);

impl Serial {
    pub fn open() -> Self {
        let open = || -> io::Result<File> {
            let flags = OFlags::WRONLY | OFlags::NOCTTY | OFlags::NONBLOCK | OFlags::CLOEXEC;
            let port = rustix::fs::open(DEVICE, flags, Mode::empty())?;
            let mut settings = termios::tcgetattr(&port)?;
            settings.make_raw();
            settings.set_speed(115_200)?;
            settings.control_modes.remove(ControlModes::CREAD);
            termios::tcsetattr(&port, OptionalActions::Now, &settings)?;
            Ok(port.into())
        };
        Self(open().ok())
    }

    pub fn say(&mut self, words: &str) {
        if let Some(port) = &mut self.0 {
            // A host that does not listen loses only its own diagnostics.
            let _ = port.write_all(format!("supervisor: {words}\n").as_bytes());
        }
    }

    /// Takes the port from its driver. With the kernel locked down, not even root can then reach its registers.
    pub fn remove(self) -> io::Result<()> {
        // Closing waits until the last line has been sent.
        drop(self.0);
        fs::write("/sys/bus/platform/drivers/serial8250/unbind", "serial8250")?;
        fs::remove_file(DEVICE)
            .or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
    }
}

use std::fs::{self, File};
use std::io;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{Mode, OFlags};

use super::wait_for;

/// Opens the virtio-serial port, once the host has announced it and said that its own end is open.
pub fn open() -> io::Result<File> {
    let port = wait_for("virtio-serial port", || {
        let mut devices = fs::read_dir("/dev").ok()?.flatten();
        let device = devices.find(|device| device.file_name().as_encoded_bytes().starts_with(b"vport"))?;
        rustix::fs::open(device.path(), OFlags::RDWR | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty()).ok()
    })?;
    // Until then the port reads as ended.
    wait_for("host at the other end of its port", || {
        let mut state = [PollFd::new(&port, PollFlags::OUT)];
        poll(&mut state, Some(&Timespec::default())).ok()?;
        (!state[0].revents().contains(PollFlags::HUP)).then_some(())
    })?;
    Ok(port.into())
}

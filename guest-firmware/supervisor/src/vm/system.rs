//! Mounts and kernel settings.

use std::ffi::CStr;
use std::path::Path;
use std::{env, fs, io};

use rustix::io::Errno;
use rustix::mount::{MountFlags, UnmountFlags, mount_move, unmount};

use super::about;

const NEW_ROOT: &str = "/verified";
const KERNEL_FILESYSTEMS: [(&str, &str); 3] = [("devtmpfs", "/dev"), ("proc", "/proc"), ("sysfs", "/sys")];
const SETTINGS: &[(&str, &str)] = &[
    ("fs/suid_dumpable", "0"),
    ("kernel/core_pattern", "\n"),
    ("kernel/core_uses_pid", "0"),
    ("kernel/dmesg_restrict", "1"),
    ("kernel/io_uring_disabled", "2"),
    ("kernel/kexec_load_disabled", "1"),
    ("kernel/kptr_restrict", "2"),
    ("kernel/modprobe", "\n"),
    ("kernel/perf_event_paranoid", "3"),
    ("kernel/sysrq", "0"),
    ("kernel/unprivileged_bpf_disabled", "1"),
];

pub fn mount_kernel_filesystems() -> io::Result<()> {
    KERNEL_FILESYSTEMS.iter().try_for_each(|(kind, place)| {
        fs::create_dir_all(place)?;
        mount(kind, place, None)
    })
}

pub fn harden() -> io::Result<()> {
    // The command line stops ACPI's interpreter by the name of a function, which a new kernel could change.
    if Path::new("/sys/bus/acpi").exists() {
        return Err(io::Error::other("this kernel has started ACPI's interpreter, which runs the host's bytecode"));
    }
    SETTINGS
        .iter()
        .try_for_each(|(name, value)| fs::write(Path::new("/proc/sys").join(name), value).map_err(about(name)))
}

/// Mounts the checked root over the initrd, and gives it the file systems that the supervisor needs.
///
/// The initrd cannot be pivoted away. Covering it has the same effect: the kernel then sees a process at the top of
/// its mount namespace and not in a chroot, so it may make user namespaces.
pub fn switch_root(device: &Path) -> io::Result<()> {
    fs::create_dir(NEW_ROOT)?;
    let flags = MountFlags::RDONLY | MountFlags::NOSUID | MountFlags::NODEV;
    rustix::mount::mount(device, NEW_ROOT, "squashfs", flags, None).map_err(|error| match error {
        Errno::IO => io::Error::other("I/O error: the disk is not the root that the image names"),
        other => other.into(),
    })?;
    for (_, place) in KERNEL_FILESYSTEMS {
        mount_move(place, format!("{NEW_ROOT}{place}")).map_err(about(place))?;
    }
    env::set_current_dir(NEW_ROOT)?;
    mount_move(".", "/")?;
    rustix::process::chroot(".")?;
    env::set_current_dir("/")?;

    mount("tmpfs", "/run", Some(c"mode=0755"))?;
    mount("cgroup2", "/sys/fs/cgroup", Some(c"nsdelegate"))?;
    fs::write("/sys/fs/cgroup/cgroup.subtree_control", "+memory +pids").map_err(about("cgroup controllers"))
}

/// From here on, root can neither read nor change the kernel, nor touch an I/O port.
pub fn lock_down() -> io::Result<()> {
    mount("securityfs", "/sys/kernel/security", None)?;
    fs::write("/sys/kernel/security/lockdown", "confidentiality")?;
    Ok(unmount("/sys/kernel/security", UnmountFlags::empty())?)
}

pub fn mount(kind: &str, place: &str, options: Option<&CStr>) -> io::Result<()> {
    let flags = match kind {
        "devtmpfs" => MountFlags::NOSUID | MountFlags::NOEXEC,
        "tmpfs" => MountFlags::NOSUID | MountFlags::NODEV,
        _ => MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC,
    };
    rustix::mount::mount(kind, place, kind, flags, options).map_err(about(place))
}

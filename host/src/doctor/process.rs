//! What the `process` backend needs of the kernel.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::mount::{MountPropagationFlags, mount_change};
use rustix::thread::{UnshareFlags, unshare_unsafe};

use super::Check;
use crate::vm::{Platform, Unmet};

/// Settings that forbid unprivileged user namespaces: the name, the value that forbids, and one that allows.
const RESTRICTIONS: [(&str, &str, &str); 3] = [
    ("user.max_user_namespaces", "0", "15000"),
    ("kernel.unprivileged_userns_clone", "0", "1"),
    ("kernel.apparmor_restrict_unprivileged_userns", "1", "0"),
];

pub fn checks(platform: &Platform) -> Vec<Check> {
    let filters =
        platform.read("/proc/sys/kernel/seccomp/actions_avail").is_some_and(|actions| actions.contains("kill_process"));
    let no_filters =
        Unmet::new("the kernel has no seccomp filters", "use a distribution's kernel, or the qemu backend");
    vec![
        Check::of("user namespaces", try_namespaces().map_err(|error| explain_namespaces(platform, &error))),
        Check::found("Landlock", landlock_version().map(|version| format!("ABI {version}"))),
        Check::of("seccomp", filters.then_some(()).ok_or(no_filters)),
    ]
}

/// Ubuntu lets anyone make a user namespace but then denies its privileges, so the trial uses one.
#[allow(unsafe_code)]
fn try_namespaces() -> io::Result<()> {
    let enter = || {
        // SAFETY: only unsharing the file table is a hazard to other threads; it is not unshared, and there are none.
        unsafe { unshare_unsafe(UnshareFlags::NEWUSER | UnshareFlags::NEWNS | UnshareFlags::NEWNET) }?;
        Ok(mount_change(c"/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?)
    };
    let mut trial = Command::new("/bin/true");
    // SAFETY: between fork and exec the closure only makes two system calls; it allocates nothing and takes no lock.
    unsafe { trial.pre_exec(enter) }.status().map(drop)
}

fn explain_namespaces(platform: &Platform, error: &io::Error) -> Unmet {
    let value = |setting: &str| platform.read(&format!("/proc/sys/{}", setting.replace('.', "/")));
    match RESTRICTIONS.into_iter().find(|(setting, forbids, _)| value(setting).as_deref() == Some(forbids)) {
        Some((setting, forbids, allows)) => Unmet::new(
            format!("{setting} is {forbids}"),
            format!(
                "run `sudo sysctl {setting}={allows}`, which relaxes this for every program, or use the qemu backend"
            ),
        ),
        None => Unmet::new(
            format!("a user namespace cannot be used ({error})"),
            "if this is a container, let it create namespaces and mount, or use the qemu backend",
        ),
    }
}

#[allow(unsafe_code)]
fn landlock_version() -> Result<libc::c_long, Unmet> {
    const ASK_VERSION: libc::c_uint = 1;
    // SAFETY: with this flag the call takes a null pointer and a zero size, and creates nothing.
    match unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, std::ptr::null::<u8>(), 0_usize, ASK_VERSION) } {
        version @ 1.. => Ok(version),
        _ => Err(Unmet::new(
            format!("Landlock is not available ({})", io::Error::last_os_error()),
            "boot Linux 5.13 or later with `landlock` in its lsm= list, or use the qemu backend",
        )),
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn ubuntus_restriction_is_blamed_only_when_it_is_on() {
        let machine = tempfile::tempdir().unwrap();
        let platform = Platform::under(machine.path());
        fs::create_dir_all(platform.path("/proc/sys/kernel")).unwrap();
        for (value, blamed) in [("1\n", true), ("0\n", false)] {
            fs::write(platform.path("/proc/sys/kernel/apparmor_restrict_unprivileged_userns"), value).unwrap();
            let unmet = explain_namespaces(&platform, &io::ErrorKind::PermissionDenied.into());
            assert_eq!(unmet.fix.contains("sysctl kernel.apparmor_restrict_unprivileged_userns=0"), blamed);
        }
    }
}

//! PID 1 of the guest: keys, labels and the gateway.
//!
//! One static binary has three parts to play, chosen by its first argument: the init of a VM (none), the same in
//! namespaces for the `process` backend (`--namespaces ROOT`), and the init of a compartment (`--compartment`).

mod api;
mod broker;
mod children;
mod clock;
mod compartment;
mod dial;
mod flow;
mod gateway;
mod handles;
mod host;
mod kept;
mod namespaces;
mod output;
mod peers;
mod run;
mod sandbox;
mod server;
mod session;
mod step;
mod steward;
mod tasks;
mod vm;

use std::ffi::OsString;
use std::io::Write;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::process::ExitCode;

use sandbox::Platform;

fn main() -> ExitCode {
    let arguments: Vec<OsString> = std::env::args_os().skip(1).collect();
    let outcome = match &arguments[..] {
        [role] if role == compartment::INIT_ARGUMENT => return compartment::init(),
        [role, root] if role == "--namespaces" => {
            namespaces::enter(Path::new(root)).and_then(|link| serve(link, Platform::Namespaces))
        }
        _ if std::process::id() == 1 => as_init(),
        _ => Err(std::io::Error::other("this is the init of a Cloister guest; use `cloister run`")),
    };
    outcome.map_or_else(
        |error| {
            // The host that would read this may be what has gone.
            let _ = writeln!(std::io::stderr(), "{error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn as_init() -> ! {
    if let Ok(guest) = vm::boot() {
        // There is nobody to tell: the owner has had any failure over the channel.
        let _ = serve(guest.link.into(), Platform::Vm { reports: guest.reports.map(Into::into) });
    }
    vm::power_off()
}

fn serve(link: OwnedFd, platform: Platform) -> std::io::Result<()> {
    // One thread: `Flow::raise` relies on no other task running while it does.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(sandbox::serve(link, platform));
    runtime.shutdown_background();
    outcome
}

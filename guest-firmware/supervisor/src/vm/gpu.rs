//! Evidence of the guest's GPUs, from a program that an image with their driver brings. Not yet run on hardware.

use std::path::Path;
use std::process::Command;

/// It is in the measured root, so it is as trusted as the supervisor.
const COLLECTOR: &str = "/usr/libexec/cloister/gpu-evidence";

/// One more part for the evidence that binds `report_data`. This blocks.
///
/// Without it, an owner who asked for a GPU refuses the evidence, and any other can still use the sandbox.
pub fn gpu_evidence(report_data: &[u8; 64]) -> Option<Vec<u8>> {
    collect(Path::new(COLLECTOR), &report_data[..32])
}

fn collect(collector: &Path, nonce: &[u8]) -> Option<Vec<u8>> {
    let output = collector.exists().then(|| Command::new(collector).arg(hex::encode(nonce)).env_clear().output())?;
    output.ok().filter(|output| output.status.success() && !output.stdout.is_empty()).map(|output| output.stdout)
}

#[test]
fn only_a_collector_that_succeeds_adds_a_part() {
    assert_eq!(collect("/bin/echo".as_ref(), &[0xab, 1]).unwrap(), b"ab01\n");
    // `expr` prints a zero, and then fails because of it.
    for collector in ["/usr/bin/expr", "/bin/true", "/absent"] {
        assert_eq!(collect(collector.as_ref(), &[0]), None, "{collector}");
    }
}

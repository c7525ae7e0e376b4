//! What every backend shares: the machine's features, a guest's process, and its confinement.

mod jail;
mod platform;
mod process;

use cloister_attestation::Tee;
use cloister_image::LaunchPlan;

pub(crate) use self::jail::{Jail, has_users};
pub use self::platform::{Platform, Unmet};
pub(crate) use self::process::printable;
pub use self::process::{Exit, Vm};

/// SMT allowed, and the reserved bit that must be set. No debugging and no migration agent.
pub(crate) const SNP_POLICY: u32 = 0x3_0000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// Under the plan's TEE. Nothing here ever turns this into the other.
    Confidential,
    /// An ordinary VM, whose evidence the simulator makes.
    Simulated,
}

impl Mode {
    /// `None` for an ordinary VM.
    pub(crate) fn tee(self, plan: &LaunchPlan) -> Option<Tee> {
        (self == Self::Confidential).then_some(plan.tee)
    }
}

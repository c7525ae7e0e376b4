//! Which of this process's sandboxes has each volume. The verifier would end the first holder for a second.

use std::collections::BTreeSet;
use std::sync::Arc;

use cloister_policies::Name;
use cloister_protocol::kept::MAX_VOLUMES;

use super::{Roster, lock};
use crate::Error;

/// They are free again when this is dropped.
pub struct Held {
    roster: Arc<Roster>,
    pub volumes: BTreeSet<Name>,
}

impl Roster {
    pub(super) fn hold(self: &Arc<Self>, volumes: &BTreeSet<Name>, holder: &Name) -> Result<Held, Error> {
        if volumes.len() > MAX_VOLUMES {
            return Err(Error::Unusable(format!("a sandbox has {MAX_VOLUMES} volumes at most")));
        }
        let mut holders = lock(&self.holders);
        if let Some((volume, id)) = volumes.iter().find_map(|volume| holders.get_key_value(volume)) {
            return Err(Error::Unusable(format!("the sandbox {id} has the volume {volume}; pause or kill it first")));
        }
        holders.extend(volumes.iter().map(|volume| (volume.clone(), holder.clone())));
        Ok(Held { roster: self.clone(), volumes: volumes.clone() })
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        lock(&self.roster.holders).retain(|volume, _| !self.volumes.contains(volume));
    }
}

//! One VMM of the `kvm` backend with an empty VM, so that the next copy of a snapshot waits for neither.

use std::sync::Mutex;

use cloister_image::Shape;

use super::cgroup::Group;
use super::lock;
use crate::kvm::Vmm;

/// It has seen nothing of any tenant, so it may serve any.
pub struct Empty {
    pub shape: Shape,
    pub vmm: Vmm,
    pub group: Option<Group>,
}

#[derive(Default)]
pub struct Spare(Mutex<Option<Empty>>);

impl Spare {
    pub fn fits(&self, shape: Shape) -> bool {
        lock(&self.0).as_ref().is_some_and(|empty| empty.shape == shape)
    }

    pub fn take(&self, shape: Shape) -> Option<Empty> {
        lock(&self.0).take_if(|empty| empty.shape == shape)
    }

    /// Ends the one that was kept before.
    pub async fn replace(&self, new: Option<Empty>) {
        let old = std::mem::replace(&mut *lock(&self.0), new);
        if let Some(Empty { mut vmm, group, .. }) = old {
            vmm.process.kill().await;
            if let Some(group) = group {
                group.remove().await;
            }
        }
    }
}

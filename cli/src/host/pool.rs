//! The value of `--pool`.

use std::str::FromStr;

use cloister_attestation::Tee;
use cloister_protocol::host_api::{Backend, Launch, PoolSize};

use crate::launch;
use crate::values::mebibytes;

const FORM: &str = "write N, then any of ,backend=qemu|kvm|auto|process ,image=NAME ,memory=SIZE ,vcpus=N ,tee=snp|tdx";

/// What is left out is as `cloister run` has it, so that a plain run finds a plain pool.
#[derive(Clone)]
pub struct Pool {
    size: u32,
    backend: Backend,
    image: String,
    memory_mib: u32,
    vcpus: u32,
    tee: Tee,
}

impl Pool {
    /// Builds the default image if need be.
    pub fn resolve(self, simulate: bool) -> anyhow::Result<PoolSize> {
        let Self { size, backend, image, memory_mib, vcpus, tee } = self;
        let (image, tee) = (launch::find_image(&image)?.digest().to_string(), tee.to_string());
        let launch = Launch { image, backend, tee, simulate, vcpus, memory_mib, firmware: None, gpus: Vec::new() };
        Ok(PoolSize { launch, size })
    }
}

impl FromStr for Pool {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let mut parts = text.split(',').map(str::trim);
        let size = parts.next().and_then(|size| size.parse().ok()).ok_or(FORM)?;
        let mut pool =
            Self { size, backend: Backend::Qemu, image: "default".into(), memory_mib: 512, vcpus: 1, tee: Tee::Snp };
        for part in parts {
            match part.split_once('=').ok_or(FORM)? {
                ("backend", name) => pool.backend = name.parse().map_err(|_| FORM)?,
                ("image", name) => pool.image = name.into(),
                ("memory", size) => pool.memory_mib = mebibytes(size)?,
                ("vcpus", count) => pool.vcpus = count.parse().map_err(|_| FORM)?,
                ("tee", tee) => pool.tee = tee.parse().map_err(|_| FORM)?,
                _ => return Err(FORM),
            }
        }
        Ok(pool)
    }
}

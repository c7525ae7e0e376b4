//! The order to boot, made from the same files as the prediction of the measurement.

use std::fs;

use cloister_attestation::Tee;
use cloister_attestation::measure::{Firmware, Preload, Preloads, SnpGuest, Vmm};
use cloister_image::{BootFiles, Error, Shape};
use cloister_vmm::control::{self, Boot, Confidential, Contents, Load};

use super::KvmError;
use crate::vm::SNP_POLICY;

pub fn boot(shape: Shape, files: &BootFiles, tee: Option<Tee>) -> Result<Boot, KvmError> {
    Ok(Boot {
        vcpus: shape.vcpus as u8,
        memory_mib: shape.memory_mib,
        command_line: files.command_line.clone(),
        // A TDX guest measures what it loads for itself.
        hash_table: if tee == Some(Tee::Tdx) { None } else { files.hash_table()? },
        confidential: tee.map(|tee| confidential(shape, files, tee)).transpose()?,
    })
}

fn confidential(shape: Shape, files: &BootFiles, tee: Tee) -> Result<Confidential, KvmError> {
    let image = fs::read(&files.firmware)?;
    let Preloads { regions, entry } =
        Firmware::parse(&image).and_then(|it| it.preloads(tee)).map_err(Error::Unmeasurable)?;
    let tee = match (tee, SnpGuest::qemu(shape.vcpus).vmm) {
        (Tee::Tdx, _) => control::Tee::Tdx { hand_off_block: entry },
        (Tee::Snp, Vmm::Qemu { cpu_signature }) => {
            control::Tee::Snp { policy: SNP_POLICY.into(), cpu_signature, other_vcpus_entry: entry as u32 }
        }
        (Tee::Snp, _) => return Err(KvmError::Unsupported("a cloud's vCPUs")),
    };
    let load = |(address, size, kind)| {
        let contents = match kind {
            Preload::Measured => Contents::Measured,
            Preload::Unmeasured => Contents::Unmeasured,
            Preload::Zero => Contents::Zero,
            Preload::Secrets => Contents::Secrets,
            Preload::Cpuid => Contents::Cpuid,
        };
        Load { address, size, contents }
    };
    Ok(Confidential { tee, loads: regions.into_iter().map(load).collect() })
}

use std::path::PathBuf;

use anyhow::{Context, Result};
use cloister_attestation::measure::{Boot, Firmware, KernelHashes, SnpGuest, Vmm};
use cloister_attestation::{Measurement, Tee};
use cloister_image::{LaunchPlan, Shape};
use serde_json::{Value, json};

/// Far above any firmware, kernel or initrd; it keeps a mistyped device name from filling memory.
const MAX_FILE: u64 = 1 << 30;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("source").args(["image", "firmware"]).required(true).multiple(true))]
pub struct Arguments {
    #[arg(long, value_name = "snp|tdx")]
    tee: Tee,
    /// An image's name or digest, such as `default`
    #[arg(long, value_name = "NAME", conflicts_with = "kernel")]
    image: Option<String>,
    /// The image's simulated measurement under `--backend process`, in place of a microVM's
    #[arg(long, requires = "image", conflicts_with_all = ["firmware", "vcpus"])]
    process: bool,
    /// Firmware to measure alone, with --kernel, or in place of the image's own
    #[arg(long, value_name = "FILE")]
    firmware: Option<PathBuf>,
    #[arg(long, value_name = "FILE")]
    kernel: Option<PathBuf>,
    #[arg(long, value_name = "FILE", requires = "kernel", conflicts_with = "image")]
    initrd: Option<PathBuf>,
    #[arg(long, value_name = "TEXT", requires = "kernel", conflicts_with = "image")]
    cmdline: Option<String>,
    #[arg(long, value_name = "N", default_value_t = 1)]
    vcpus: u32,
    /// SNP: the VMM that starts the guest
    #[arg(long, value_enum, default_value = "qemu", conflicts_with = "image")]
    vmm: VmmName,
    /// SNP under QEMU: the -cpu model [default: EPYC-v4]
    #[arg(long, value_enum, ignore_case = true, conflicts_with = "image")]
    cpu: Option<Cpu>,
    /// SNP: the vCPUs' SEV_FEATURES, in hex
    #[arg(long, value_name = "HEX", default_value = "0x1", value_parser = parse_hex, conflicts_with = "image")]
    guest_features: u64,
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum VmmName {
    Qemu,
    Ec2,
    Gce,
}

/// Each stands for its signature, EAX of CPUID leaf 1.
#[derive(Clone, Copy, clap::ValueEnum)]
enum Cpu {
    #[value(name = "EPYC-v4")]
    V4 = 0x0080_0f12,
    #[value(name = "EPYC-Milan")]
    Milan = 0x00a0_0f11,
    #[value(name = "EPYC-Genoa")]
    Genoa = 0x00a1_0f10,
    #[value(name = "EPYC-Turin")]
    Turin = 0x00b0_0f00,
}

pub fn run(arguments: Arguments) -> Result<()> {
    let measurement = match (&arguments.image, &arguments.firmware) {
        (Some(name), firmware) => {
            let image = super::find_image(name)?;
            image.verify()?;
            let mut plan = LaunchPlan::new(image, Shape { vcpus: arguments.vcpus, ..Shape::default() }, arguments.tee);
            plan.firmware.clone_from(firmware);
            if arguments.process { plan.image.predict_process(arguments.tee)? } else { plan.measurement()? }
        }
        (None, firmware) => of_files(&arguments, &read(firmware.as_ref())?)?,
    };
    if arguments.json {
        println!("{}", as_json(&measurement));
    } else {
        println!("{measurement}");
        if matches!(measurement, Measurement::Tdx { rtmrs, .. } if rtmrs.contains(&None)) {
            eprintln!("A register shown as `-` cannot be predicted. It is not checked unless you pin it.");
        }
    }
    Ok(())
}

pub fn as_json(measurement: &Measurement) -> Value {
    match measurement {
        Measurement::Snp(digest) => json!({ "measurement": hex::encode(digest) }),
        Measurement::Tdx { mrtd, rtmrs } => {
            json!({ "mrtd": hex::encode(mrtd), "rtmrs": rtmrs.map(|register| register.map(hex::encode)) })
        }
    }
}

fn of_files(arguments: &Arguments, firmware: &[u8]) -> Result<Measurement> {
    let firmware = Firmware::parse(firmware)?;
    let (kernel, initrd) = (read(arguments.kernel.as_ref())?, read(arguments.initrd.as_ref())?);
    let cmdline = arguments.cmdline.as_deref().unwrap_or_default();
    let boot = arguments.kernel.is_some().then_some(Boot { kernel: &kernel, initrd: &initrd, cmdline });
    if arguments.tee == Tee::Tdx {
        return Ok(Measurement::Tdx { mrtd: firmware.mrtd()?, rtmrs: firmware.rtmrs(boot.as_ref(), arguments.vcpus)? });
    }
    let mut guest = SnpGuest::qemu(arguments.vcpus);
    guest.features = arguments.guest_features;
    guest.vmm = match arguments.vmm {
        VmmName::Qemu => Vmm::Qemu { cpu_signature: arguments.cpu.unwrap_or(Cpu::V4) as u32 },
        VmmName::Ec2 => Vmm::Ec2,
        VmmName::Gce => Vmm::Gce,
    };
    Ok(Measurement::Snp(firmware.snp_digest(&guest, boot.as_ref().map(KernelHashes::of).as_ref())?))
}

/// No file reads as an empty one.
fn read(path: Option<&PathBuf>) -> Result<Vec<u8>> {
    use std::io::Read;

    let mut bytes = Vec::new();
    if let Some(path) = path {
        let read = std::fs::File::open(path).and_then(|file| file.take(MAX_FILE + 1).read_to_end(&mut bytes));
        read.with_context(|| format!("cannot read {}", path.display()))?;
        anyhow::ensure!(bytes.len() as u64 <= MAX_FILE, "{} is larger than 1 GiB", path.display());
    }
    Ok(bytes)
}

fn parse_hex(text: &str) -> Result<u64, std::num::ParseIntError> {
    u64::from_str_radix(text.trim_start_matches("0x"), 16)
}

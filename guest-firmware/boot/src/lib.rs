//! The guest's firmware: it starts Linux only if kernel, initrd and command line are the measured ones.
//!
//! This library holds every decision and runs on any machine; `rom/` adds the reset code and the instructions.
//! `docs/firmware.md` describes the design. The SEV-SNP and TDX parts have not yet run on hardware.
//!
//! # Building
//!
//! ```text
//! RUSTFLAGS='--cfg sha2_backend="soft" --remap-path-prefix CARGO_HOME=/cargo' \
//!     cargo build -p cloister-boot --features rom --profile firmware --target x86_64-unknown-linux-gnu
//! ```
//!
//! `target/x86_64-unknown-linux-gnu/firmware/cloister-boot` is then the flat 64 KiB ROM.
//!
//! # Running
//!
//! ```text
//! qemu-system-x86_64 -machine q35 -no-reboot -smp 1..8 -bios ROM -kernel bzImage -initrd INITRD -append CMDLINE
//!     -device loader,file=TABLE,addr=ADDRESS,force-raw=on
//! ```
//!
//! - `TABLE` is `KernelHashes::table()` of the unchanged files, and `ADDRESS` is `Firmware::hash_table_address()`, both
//!   in `cloister_attestation::measure`. Leave the loader out on SEV-SNP (use `kernel-hashes=on`) and on TDX.
//! - In a plain VM, QEMU before 10.0 offers only a kernel with a patched header, which is refused. There, add
//!   `-fw_cfg name=etc/boot/kernel,file=bzImage`.
//! - The kernel needs no parameters. Devices must use MSI-X. There is no ACPI power-off: the guest ends by rebooting.
//! - A refusal is one line on the first serial port that starts with [`REFUSED`]; then the VM resets.

#![no_std]
#![forbid(unsafe_code)]

mod acpi;
mod boot;
mod chipset;
mod fw_cfg;
mod hardware;
mod hash_table;
pub mod layout;
mod linux;
mod memory_map;
mod platform;
mod refusal;

pub use boot::{Entry, REFUSED, boot};
pub use hardware::{Cpu, PageSize, Pvalidate, Ram, Registers, Width};
pub use platform::{C_BIT, Plain, Platform, RTMR_RULES, Snp, Tdx};
pub use refusal::{Part, Refusal};

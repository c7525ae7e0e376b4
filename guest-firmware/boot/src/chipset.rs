//! The little of a q35 machine that Linux cannot set up itself. It assigns the PCI BARs on its own.

use crate::layout::DEVICES;
use crate::{Platform, Refusal, Width};

/// Memory-mapped PCI configuration space.
pub const ECAM: u64 = DEVICES.start;
pub const ECAM_SIZE: u64 = 256 << 20;
pub const POWER_PORTS: u16 = 0x600;

const CONFIG_ADDRESS: u16 = 0xcf8;
const CONFIG_DATA: u16 = 0xcfc;
const HOST_BRIDGE: u32 = 0x8000_0000;
const LPC_BRIDGE: u32 = 0x8000_f800;
const ICH9_LPC: u32 = 0x2918_8086;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Chipset {
    /// Has the ACPI timer, against which Linux calibrates its clock under emulation.
    Q35,
    /// Only a PCI bus and the APICs.
    Reduced,
}

pub fn set_up(platform: &mut impl Platform) -> Result<Chipset, Refusal> {
    platform.port_out(CONFIG_ADDRESS, Width::Long, LPC_BRIDGE)?;
    if platform.port_in(CONFIG_DATA)? != ICH9_LPC {
        return Ok(Chipset::Reduced);
    }
    for (register, value) in [
        (HOST_BRIDGE | 0x64, 0),                         // PCIEXBAR, upper half
        (HOST_BRIDGE | 0x60, ECAM as u32 | 1),           // PCIEXBAR
        (LPC_BRIDGE | 0x40, u32::from(POWER_PORTS) | 1), // PMBASE
        (LPC_BRIDGE | 0x44, 0x80),                       // ACPI_CNTL: enabled, on IRQ 9
    ] {
        platform.port_out(CONFIG_ADDRESS, Width::Long, register)?;
        platform.port_out(CONFIG_DATA, Width::Long, value)?;
    }
    Ok(Chipset::Q35)
}

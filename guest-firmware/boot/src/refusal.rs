//! Why a boot stops. The host reads these, so they hold nothing that it does not know already.

use core::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    Kernel,
    Initrd,
    Cmdline,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Refusal {
    NoHashTable,
    Changed(Part),
    NoKernel,
    UnsupportedKernel,
    CmdlineTooLong,
    TooLittleMemory,
    NoMemoryMap,
    OverlappingMemory,
    MisplacedMemory,
    CpuCount,
    /// fw_cfg failed or gave nonsense.
    Transfer,
    /// The host failed a GHCB request or a TDVMCALL.
    HostCall,
    /// The CPU would not make a page private, or it was so already.
    PageState,
    UnsupportedTee,
    Rtmr,
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::NoHashTable => "there is no table of kernel hashes",
            Self::Changed(Part::Kernel) => "the kernel does not match its measured hash",
            Self::Changed(Part::Initrd) => "the initrd does not match its measured hash",
            Self::Changed(Part::Cmdline) => "the command line does not match its measured hash",
            Self::NoKernel => "the host offers no kernel",
            Self::UnsupportedKernel => "the kernel is not a relocatable 64-bit bzImage with boot protocol 2.14",
            Self::CmdlineTooLong => "the command line is longer than the kernel takes",
            Self::TooLittleMemory => "the kernel and initrd do not fit; give the VM more memory",
            Self::NoMemoryMap => "the host offers no readable memory map",
            Self::OverlappingMemory => "the memory map has overlapping ranges",
            Self::MisplacedMemory => "the memory map is not whole pages from 0 and from 4 GiB, ending below 512 GiB",
            Self::CpuCount => "the VM must have 1 to 8 CPUs",
            Self::Transfer => "a transfer from fw_cfg failed",
            Self::HostCall => "the host failed a request",
            Self::PageState => "a page could not be made private exactly once",
            Self::UnsupportedTee => "the CPU or host lacks a feature that confidential guests need",
            Self::Rtmr => "a measurement register could not be extended",
        })
    }
}

impl core::error::Error for Refusal {}

//! From the host's files to a VM that is ready to run.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, FromRawFd, IntoRawFd};
use std::sync::{Arc, Mutex};

use kvm_bindings::{
    KVM_CAP_SPLIT_IRQCHIP, kvm_clock_data, kvm_cpuid_entry2, kvm_enable_cap, kvm_msi, kvm_userspace_memory_region,
};
use kvm_ioctls::{Kvm, VcpuFd, VmFd};
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryRegion};

use super::confidential::{self, Private};
use super::vcpus::Vcpus;
use super::{MAX_VCPUS, Machine, cpuid, lock};
use crate::board::{self, Board, BootItems, Ends, Interrupt};
use crate::control::Boot;
use crate::memory::{self, Memory, PAGE};
use crate::{cannot, snapshot};

/// Cloister's has 64 KiB. KVM keeps four pages for itself just below this much.
const MAX_FIRMWARE: u64 = 256 << 10;
const TSS: usize = 0xfffb_d000;

/// A VM with its memory and its vCPUs, which have not run.
pub struct Bare {
    pub(super) vm: Arc<VmFd>,
    pub memory: Memory,
    pub(super) cpuid: Vec<kvm_cpuid_entry2>,
    pub vcpus: Vec<VcpuFd>,
    pub private: Option<Private>,
}

pub(super) fn boot(
    boot: &Boot,
    [kvm, root, firmware, kernel, initrd]: [File; 5],
    helper: Option<File>,
) -> io::Result<Machine> {
    let bare = Bare::at_reset(boot, kvm, firmware, helper)?;
    let machine = bare.with_devices(boot.memory_mib, root, board::State::default())?;
    let items = BootItems::new(boot.vcpus, &memory::ranges(boot.memory_mib), kernel, initrd, &boot.command_line)?;
    lock(&machine.board).offer(items);
    Ok(machine)
}

/// All of a restore that needs no snapshot, which is most of its time.
pub(super) fn prepare((vcpus, memory_mib): (u8, u32), [kvm]: [File; 1]) -> io::Result<Bare> {
    check_shape(vcpus, memory_mib)?;
    let kvm = adopt(kvm);
    Bare::ordinary(&kvm, memory::map(&memory::ranges(memory_mib))?, cpuid::offered(&kvm)?, vcpus)
}

pub(super) fn restore(mut bare: Bare, shape: (u8, u32), [root, file]: [File; 2]) -> io::Result<Machine> {
    let snapshot::State { memory_mib, cpuid, tsc_khz, clock, vcpus, board } = snapshot::read(&file)?.of_shape(shape)?;
    memory::fill_from(&bare.memory, &file)?;
    bare.cpuid = cpuid::restricted(cpuid);
    for (id, (vcpu, registers)) in (0..).zip(bare.vcpus.iter().zip(&vcpus)) {
        vcpu.set_cpuid2(&cpuid::of_vcpu(&bare.cpuid, id)?).map_err(cannot("set a vCPU's features"))?;
        if vcpu.get_tsc_khz().ok() != Some(tsc_khz) {
            vcpu.set_tsc_khz(tsc_khz).map_err(cannot("give the guest's clock the rate that it had"))?;
        }
        registers.load(vcpu)?;
    }
    bare.vm.set_clock(&kvm_clock_data { clock, ..Default::default() }).map_err(cannot("set the guest's clock"))?;
    bare.with_devices(memory_mib, root, board)
}

impl Bare {
    /// With the firmware in place. `helper` is the file that a TEE's launch takes.
    pub fn at_reset(boot: &Boot, kvm: File, mut firmware: File, helper: Option<File>) -> io::Result<Self> {
        let (kvm, mut ranges, size) = (adopt(kvm), memory::ranges(boot.memory_mib), firmware.metadata()?.len());
        check_shape(boot.vcpus, boot.memory_mib)?;
        if !(1..=MAX_FIRMWARE).contains(&size) || !size.is_multiple_of(PAGE as u64) {
            return Err(io::Error::other("this is not Cloister's firmware; use --backend qemu for any other"));
        }
        let rom = memory::DEVICES.end - size..memory::DEVICES.end;
        ranges.insert(1, rom.clone());
        let memory = memory::map(&ranges)?;
        if boot.confidential.is_none() {
            prefer_huge_pages(&memory);
        }
        let loaded = memory.read_exact_volatile_from(GuestAddress(rom.start), &mut firmware, size as usize);
        loaded.map_err(cannot("load the firmware"))?;
        if let Some((address, table)) = &boot.hash_table {
            memory.write_slice(table, GuestAddress(*address)).map_err(cannot("place the table of hashes"))?;
        }
        match (&boot.confidential, helper) {
            (None, _) => Self::ordinary(&kvm, memory, cpuid::offered(&kvm)?, boot.vcpus),
            (Some(plan), Some(helper)) => confidential::launch(&kvm, memory, boot.vcpus, plan, helper),
            (Some(_), None) => Err(io::Error::other("a confidential VM takes one more file")),
        }
    }

    fn ordinary(kvm: &Kvm, memory: Memory, cpuid: Vec<kvm_cpuid_entry2>, count: u8) -> io::Result<Self> {
        let vm = Arc::new(kvm.create_vm().map_err(cannot("create a VM"))?);
        // Memory first: once there is an interrupt controller, each slot waits for the kernel's readers.
        add_memory(&vm, &memory)?;
        vm.set_tss_address(TSS).map_err(cannot("give KVM its pages"))?;
        local_apics_only(&vm)?;
        // AMD's oldest counters are there whatever CPUID says. This fails before Linux 5.18, or if KVM has none to give.
        let _ = enable(&vm, kvm_bindings::KVM_CAP_PMU_CAPABILITY, kvm_bindings::KVM_PMU_CAP_DISABLE.into());
        Ok(Self { vcpus: create_vcpus(&vm, &cpuid, count)?, vm, memory, cpuid, private: None })
    }

    fn with_devices(self, memory_mib: u32, root: File, state: board::State) -> io::Result<Machine> {
        let Self { vm, memory, cpuid, vcpus, private } = self;
        let target = vm.clone();
        let raise = move |Interrupt { address, data }| {
            let (address_lo, address_hi) = (address as u32, (address >> 32) as u32);
            // The guest chose the message. If that names no vCPU, it is the guest's loss.
            let _ = target.signal_msi(kvm_msi { address_lo, address_hi, data, ..Default::default() });
        };
        let link = io::stdin().as_fd().try_clone_to_owned()?.into();
        let ends = Ends { root, link, serial: Box::new(io::stdout()), raise: Box::new(raise) };
        let board = Arc::new(Mutex::new(Board::new(memory.clone(), ends, state)?));
        let is_confidential = private.is_some();
        Ok(Machine {
            vcpus: Vcpus::start(vcpus, &board, private)?,
            is_confidential,
            vm,
            memory,
            memory_mib,
            cpuid,
            board,
        })
    }
}

fn check_shape(vcpus: u8, memory_mib: u32) -> io::Result<()> {
    let is_possible = (1..=MAX_VCPUS).contains(&vcpus) && (1..=memory::MAX_MIB).contains(&memory_mib);
    if is_possible { Ok(()) } else { Err(io::Error::other("a VM has 1 to 8 vCPUs, and up to 256 GiB of memory")) }
}

/// Every device's interrupt is a message, so there is no PIC, I/O APIC or timer chip.
pub(super) fn local_apics_only(vm: &VmFd) -> io::Result<()> {
    enable(vm, KVM_CAP_SPLIT_IRQCHIP, 0).map_err(cannot("create the interrupt controller"))
}

pub(super) fn enable(vm: &VmFd, cap: u32, argument: u64) -> Result<(), kvm_ioctls::Error> {
    vm.enable_cap(&kvm_enable_cap { cap, args: [argument, 0, 0, 0], ..Default::default() })
}

pub(super) fn create_vcpus(vm: &VmFd, cpuid: &[kvm_cpuid_entry2], count: u8) -> io::Result<Vec<VcpuFd>> {
    let create = |id: u8| {
        let vcpu = vm.create_vcpu(id.into()).map_err(cannot("create a vCPU"))?;
        vcpu.set_cpuid2(&cpuid::of_vcpu(cpuid, id)?).map_err(cannot("set a vCPU's features")).map(|()| vcpu)
    };
    (0..count).map(create).collect()
}

#[expect(unsafe_code, reason = "kvm-ioctls takes a descriptor by its number only")]
fn adopt(device: File) -> Kvm {
    // SAFETY: the number comes from a file that we own and give up, so it is open and has no other owner.
    unsafe { Kvm::from_raw_fd(device.into_raw_fd()) }
}

#[expect(unsafe_code, reason = "KVM will write to this memory")]
fn add_memory(vm: &VmFd, memory: &Memory) -> io::Result<()> {
    for (slot, region) in (0..).zip(memory.iter()) {
        let (guest_phys_addr, memory_size, userspace_addr) =
            (region.start_addr().0, region.len(), region.as_ptr() as u64);
        let slot = kvm_userspace_memory_region { slot, flags: 0, guest_phys_addr, memory_size, userspace_addr };
        // SAFETY: the regions do not overlap, and Rust holds no reference into them. Each vCPU's thread holds the
        // board, which holds the mapping, so that it outlives every run of the guest.
        unsafe { vm.set_user_memory_region(slot) }.map_err(cannot("give the VM its memory"))?;
    }
    Ok(())
}

/// A boot then takes a fault for each 2 MiB, and not for each page.
#[expect(unsafe_code, reason = "vm-memory has no madvise")]
fn prefer_huge_pages(memory: &Memory) {
    for region in memory.iter() {
        // SAFETY: the range is one whole mapping of ours, and this advice changes none of its contents.
        unsafe { libc::madvise(region.as_ptr().cast(), region.size(), libc::MADV_HUGEPAGE) };
    }
}

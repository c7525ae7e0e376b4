//! Whether a GPU may be given to a guest through VFIO and iommufd. Not yet run on hardware.

use std::fs;

use cloister_image::PciAddress;

use crate::vm::{Platform, Unmet};

const DISPLAY_CLASS: &str = "0x03";
const BRIDGE_CLASS: &str = "0x0604";

/// `all` is every GPU of the same guest.
pub fn check(platform: &Platform, gpu: PciAddress, all: &[PciAddress]) -> Result<(), Unmet> {
    let name = gpu.to_string();
    let attribute = |device: &str, attribute: &str| format!("/sys/bus/pci/devices/{device}/{attribute}");
    let class = |device: &str| platform.read(&attribute(device, "class"));
    let driver = |device: &str| {
        let link = fs::read_link(platform.path(&attribute(device, "driver"))).ok()?;
        Some(link.file_name()?.to_string_lossy().into_owned())
    };
    let listing = |folder: &str| -> Vec<String> {
        let entries = fs::read_dir(platform.path(&attribute(&name, folder))).into_iter().flatten().flatten();
        entries.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect()
    };
    let bind = |device: &str| format!("run `sudo driverctl set-override {device} vfio-pci`");

    if all.iter().filter(|&&other| other == gpu).count() > 1 {
        return Err(Unmet::new("it is named twice", "name each GPU once"));
    }
    match class(&name) {
        Some(class) if class.starts_with(DISPLAY_CLASS) => {}
        Some(class) => return Err(Unmet::new(format!("its class is {class}, not a GPU's"), "see `lspci -D`")),
        None => return Err(Unmet::new("there is no such device", "see `lspci -D`")),
    }
    let group = listing("iommu_group/devices");
    if group.is_empty() {
        let fix = "turn the IOMMU on in the BIOS, and on Intel boot with intel_iommu=on";
        return Err(Unmet::new("it is in no IOMMU group", fix));
    }
    match driver(&name).as_deref() {
        Some("vfio-pci") => {}
        other => return Err(Unmet::new(format!("it is bound to {}", other.unwrap_or("no driver")), bind(&name))),
    }
    // The IOMMU cannot keep the members of a group apart, so the host must be using none of them.
    for member in group.iter().filter(|member| !class(member).is_some_and(|class| class.starts_with(BRIDGE_CLASS))) {
        if let Some(driver) = driver(member).filter(|driver| !["vfio-pci", "pci-stub"].contains(&driver.as_str())) {
            return Err(Unmet::new(format!("{member} shares its IOMMU group and is bound to {driver}"), bind(member)));
        }
    }
    platform.check_iommufd()?;
    let fix = "use a kernel with VFIO_DEVICE_CDEV, and give this user access with a udev rule";
    let device = listing("vfio-dev").pop().ok_or_else(|| Unmet::new("VFIO has made no device for it", fix))?;
    platform.check_device(&format!("/dev/vfio/devices/{device}"), fix)?;
    platform.check_kvm()
}

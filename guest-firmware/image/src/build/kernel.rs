//! Takes the kernel and the few modules that a guest may ever load from Debian's package.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::{root, tool};
use crate::error::{Context, Error, Result};
use crate::files;

/// Every guest loads `common`, then the group for its TEE, if it is in one. Dependencies are added.
const GROUPS: &[(&str, &[&str])] = &[
    ("common", &["virtio_blk", "sha256_ssse3", "dm_verity", "squashfs"]),
    // The driver asks for AES-GCM by name, so the modules behind that are not among its dependencies.
    ("snp", &["ghash_generic", "gcm", "sev_guest"]),
    ("tdx", &["tdx_guest"]),
];

pub fn find_kernel(tree: &Path) -> Result<PathBuf> {
    let kernel = files::entries(&tree.join("boot"))?.into_iter().find(|path| files::name(path).starts_with("vmlinuz-"));
    kernel.ok_or_else(|| Error::Recipe("the kernel package has no /boot/vmlinuz".into()))
}

/// Writes `GROUP/NN-NAME.ko`, uncompressed and numbered in the order to load them.
pub fn extract_modules(tree: &Path, to: &Path) -> Result<()> {
    let available = root::walk(tree)?;
    for (group, names) in GROUPS {
        let mut modules = Vec::new();
        for name in *names {
            add_with_dependencies(name, &available, &mut modules)?;
        }
        let folder = to.join(group);
        files::create_folder(&folder)?;
        for (position, (name, module)) in modules.iter().enumerate() {
            fs::write(folder.join(format!("{position:02}-{name}.ko")), module).cannot("write to", &folder)?;
        }
    }
    Ok(())
}

fn add_with_dependencies(name: &str, available: &[PathBuf], modules: &mut Vec<(String, Vec<u8>)>) -> Result<()> {
    let name = name.replace('-', "_");
    if modules.iter().any(|(added, _)| *added == name) {
        return Ok(());
    }
    let file_name = format!("{name}.ko.xz");
    let path = available.iter().find(|path| files::name(path).replace('-', "_") == file_name);
    let path = path.ok_or_else(|| Error::Recipe(format!("the kernel package has no module {name}")))?;
    let module = tool::run(Command::new("xz").arg("-dc").arg(path), "xz-utils")?;
    let dependencies = module.split(|&byte| byte == 0).find_map(|text| text.strip_prefix(b"depends="));
    for dependency in String::from_utf8_lossy(dependencies.unwrap_or_default()).split_terminator(',') {
        add_with_dependencies(dependency, available, modules)?;
    }
    modules.push((name, module));
    Ok(())
}

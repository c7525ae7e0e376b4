//! Firmware under real QEMU: what it starts, what it refuses, and what it is predicted to measure.

use std::ffi::OsString;
use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use cloister_attestation::Tee;
use cloister_host::qemu::Qemu;
use cloister_host::vm::{Mode, Vm};
use cloister_image::{BootFiles, FileDigest, FirmwareList, LaunchPlan, Shape};
use serde_json::Value;
use tempfile::TempDir;

use crate::support::{Scene, cloister, finish, image};

const GENERIC_OVMF: &str = "/usr/share/ovmf/OVMF.fd";
const RUNNING: &str = "supervisor: running";
const STARTING: &str = "cloister-boot: starting the kernel";

/// QEMU's arguments for the default image, for a test to spoil as a host could.
struct Launch {
    program: OsString,
    arguments: Vec<OsString>,
    boot: BootFiles,
    folder: TempDir,
}

/// How far a VM came.
#[derive(Debug)]
struct Outcome {
    reached: bool,
    status: Option<i32>,
    log: Vec<String>,
}

impl Launch {
    fn new() -> Self {
        Self::with(|_| {})
    }

    /// The hash table is made after the change, so it matches.
    fn with(change: impl FnOnce(&mut BootFiles)) -> Self {
        let plan = LaunchPlan::new(image().clone(), Shape::default(), Tee::Snp);
        let mut boot = plan.boot_files().unwrap();
        change(&mut boot);
        let command = Qemu::find().unwrap().command(&plan, &boot, Mode::Simulated).unwrap();
        let arguments = command.get_args().map(Into::into).collect();
        Self { program: command.get_program().into(), arguments, boot, folder: TempDir::new().unwrap() }
    }

    fn add(mut self, option: &str, value: impl Into<OsString>) -> Self {
        self.arguments.extend([option.into(), value.into()]);
        self
    }

    fn add_file(self, option: &str, prefix: &str, contents: &[u8]) -> Self {
        let path = self.folder.path().join(option);
        fs::write(&path, contents).unwrap();
        self.add(option, format!("{prefix}{}", path.display()))
    }

    /// Puts a changed copy wherever the arguments name the file.
    fn swap(mut self, file: &Path, change: impl FnOnce(&mut [u8])) -> Self {
        let (mut bytes, copy) = (fs::read(file).unwrap(), self.folder.path().join("copy"));
        change(&mut bytes);
        fs::write(&copy, bytes).unwrap();
        for argument in &mut self.arguments {
            *argument = argument.to_str().unwrap().replace(file.to_str().unwrap(), copy.to_str().unwrap()).into();
        }
        self
    }

    fn until(&self, words: &str) -> Outcome {
        let mut command = Command::new(&self.program);
        command.args(&self.arguments);
        tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
            let (mut vm, _link) = Vm::start(command).unwrap();
            let reached = tokio::time::timeout(Duration::from_secs(300), vm.reach(words)).await;
            let reached = reached.unwrap_or_else(|_| panic!("the VM hangs after {:?}", vm.boot_log()));
            let exit = if reached { vm.kill().await } else { vm.wait().await };
            let log = vm.boot_log().into_iter().chain([exit.last_words]).collect();
            Outcome { reached, status: exit.status.and_then(|status| status.code()), log }
        })
    }

    #[track_caller]
    fn assert_reaches(&self, words: &str) {
        let outcome = self.until(words);
        assert!(outcome.reached, "{outcome:?}");
    }

    /// The VM ends by itself, for this reason, and short of `stage`.
    #[track_caller]
    fn assert_stops_before(&self, stage: &str, reason: &str) {
        let outcome = self.until(stage);
        assert!(!outcome.reached && outcome.log.iter().any(|line| line.contains(reason)), "{outcome:?}");
    }
}

fn flip_middle(bytes: &mut [u8]) {
    let middle = bytes.len() / 2;
    bytes[middle] ^= 1;
}

/// Not `eprintln!`, which the test harness would swallow.
fn skip(why: &str) {
    writeln!(std::io::stderr(), "skipped: {why}").ok();
}

fn present(path: impl Into<PathBuf>, remedy: &str) -> Option<PathBuf> {
    let path = path.into();
    path.exists().then(|| path.clone()).or_else(|| {
        skip(&format!("there is no {}; {remedy}", path.display()));
        None
    })
}

fn generic_ovmf() -> Option<PathBuf> {
    present(GENERIC_OVMF, "install the ovmf package")
}

fn hardened_ovmf(tee: &str) -> Option<PathBuf> {
    present(format!("{}/../target/ovmf/OVMF.{tee}.fd", env!("CARGO_MANIFEST_DIR")), "run `cargo xtask ovmf`")
}

#[test]
fn ours_is_small_and_boots_the_image() {
    assert!(image().firmware().metadata().unwrap().len() <= 256 << 10);
    Launch::new().assert_reaches(RUNNING);
}

#[test]
fn ours_refuses_a_launch_with_no_hash_table() {
    let mut launch = Launch::new();
    let is_table = |argument: &OsString| argument.to_str().unwrap().starts_with("loader,");
    while let Some(index) = launch.arguments.iter().position(is_table) {
        launch.arguments.drain(index - 1..=index);
    }
    launch.assert_stops_before(STARTING, "refused: there is no table of kernel hashes");
}

#[test]
fn ours_refuses_a_changed_kernel_initrd_or_command_line() {
    let BootFiles { kernel, initrd, command_line, .. } = Launch::new().boot;
    Launch::new().swap(&kernel, |_| {}).assert_reaches(STARTING);
    for (launch, part) in [
        (Launch::new().swap(&kernel, flip_middle), "kernel"),
        (Launch::new().swap(&initrd, flip_middle), "initrd"),
        (Launch::new().add("-append", format!("{command_line} rdinit=/bin/sh")), "command line"),
    ] {
        launch.assert_stops_before(STARTING, &format!("refused: the {part} does not match its measured hash"));
    }
}

#[test]
fn ours_refuses_an_overlapping_memory_map() {
    const OVERLAP: &str = "refused: the memory map has overlapping ranges";
    // QEMU's own map, with RAM where the firmware puts PCI's configuration space.
    Launch::new().add("-m", "2G").assert_reaches(STARTING);
    let mut on_pc = Launch::new().add("-m", "3G");
    let machine = on_pc.arguments.iter().position(|argument| argument == "-machine").unwrap();
    on_pc.arguments[machine + 1] = "pc".into();
    on_pc.assert_stops_before(STARTING, OVERLAP);

    // QEMU will not write a map that lists a page twice, so this copy of the firmware reads one under another name.
    let with_map = |ranges: &[[u64; 2]]| {
        let entry =
            |[start, length]: &[u64; 2]| [&start.to_le_bytes()[..], &length.to_le_bytes(), &[1, 0, 0, 0]].concat();
        let rename = |rom: &mut [u8]| {
            let name = rom.windows(8).position(|window| window == b"etc/e820").unwrap();
            rom[name..][..3].copy_from_slice(b"opt");
        };
        let map: Vec<u8> = ranges.iter().flat_map(entry).collect();
        Launch::new().swap(&image().firmware(), rename).add_file("-fw_cfg", "name=opt/e820,file=", &map)
    };
    with_map(&[[0, 256 << 20]]).assert_reaches(STARTING);
    with_map(&[[0, 256 << 20], [128 << 20, 4096]]).assert_stops_before(STARTING, OVERLAP);
}

#[test]
fn a_disk_that_is_not_the_root_is_never_mounted() {
    let launch = Launch::new().swap(&image().root(), |root| root[100] ^= 1);
    launch.assert_stops_before(RUNNING, "failed while mounting the root: I/O error");
}

#[test]
fn an_acpi_table_from_the_host_is_not_loaded() {
    /// `OperationRegion (EXIT, SystemIO, 0xf4, 1)`, a `Field` over it, and `CODE = 0x21`, which runs as the table loads.
    const AML: &[u8] = b"\x5b\x80EXIT\x01\x0a\xf4\x01\x5b\x81\x0bEXIT\x01CODE\x08\x70\x0a\x21CODE";
    let injected = |firmware: &Path, interpreter: bool| {
        let launch = Launch::with(|boot| {
            boot.firmware = firmware.into();
            if interpreter {
                boot.command_line = boot.command_line.replace("initcall_blacklist=acpi_init", "");
            }
        });
        launch.add("-device", "isa-debug-exit,iobase=0xf4").add_file("-acpitable", "sig=SSDT,rev=2,data=", AML)
    };
    // Each defence holds without the other: ours hides the table, and the command line stops the interpreter.
    injected(&image().firmware(), true).assert_stops_before(RUNNING, "has started ACPI's interpreter");
    let Some(ovmf) = generic_ovmf() else { return };
    injected(&ovmf, false).assert_reaches(RUNNING);
    let undefended = injected(&ovmf, true).until(RUNNING);
    assert_eq!(undefended.status, Some(2 * 0x21 + 1), "{undefended:?}");
}

/// The trials that failed, and whether the firmware is then on the owner's list.
fn admit(firmware: &Path, tee: &str) -> (Vec<String>, bool) {
    let home = TempDir::new().unwrap();
    let run = finish(cloister(home.path()).args(["firmware", "admit", "--json", "--tee", tee]).arg(firmware));
    let result: Value = serde_json::from_str(&run.stdout).unwrap_or_else(|_| panic!("{run:#?}"));
    let failed = result["checks"].as_array().unwrap().iter().filter(|check| check["status"] != "passed");
    let failed: Vec<String> = failed.map(|check| check["name"].as_str().unwrap().into()).collect();
    assert_eq!(run.status, i32::from(!failed.is_empty()));
    let list = finish(cloister(home.path()).args(["firmware", "list"])).ok();
    (failed, list.contains(result["sha256"].as_str().unwrap()))
}

#[test]
fn ours_is_admitted() {
    for tee in ["snp", "tdx"] {
        assert_eq!(admit(&image().firmware(), tee), (vec![], true), "{tee}");
    }
}

#[test]
fn a_file_that_is_no_firmware_is_not_tried() {
    let home = TempDir::new().unwrap();
    let run = finish(cloister(home.path()).args(["firmware", "admit"]).arg(image().root()));
    run.fails(2, &["no firmware image"]);
    let run = finish(cloister(home.path()).args(["firmware", "admit"]).arg(image().initrd()));
    assert!(run.status == 2 && run.stderr.contains("firmware image"), "{run:#?}");
}

#[test]
fn generic_ovmf_is_not_admitted() {
    let Some(ovmf) = generic_ovmf() else { return };
    let (failed, listed) = admit(&ovmf, "snp");
    for trial in ["no_hash_table", "changed_kernel", "changed_initrd", "changed_cmdline", "boot_disk", "option_rom"] {
        assert!(failed.iter().any(|name| name == trial), "{trial} is not among {failed:?}");
    }
    assert!(!listed && !failed.iter().any(|name| name == "matching"));
}

#[test]
fn the_hardened_ovmf_is_admitted_and_boots_the_image() {
    for tee in ["snp", "tdx"] {
        let Some(ovmf) = hardened_ovmf(tee) else { continue };
        assert_eq!(admit(&ovmf, tee), (vec![], true), "{tee}");
        Launch::with(|boot| boot.firmware = ovmf).assert_reaches(RUNNING);
    }
}

#[test]
fn a_register_with_no_prediction_is_pinned_or_reported_as_unchecked() {
    let Some(ovmf) = generic_ovmf() else { return };
    // Listed by hand, as it would not be admitted. Any OVMF leaves RTMR0 to the host.
    let scene = Scene::on("qemu");
    FirmwareList::in_home(scene.path("home")).add(FileDigest::of(&fs::read(&ovmf).unwrap()), Tee::Tdx, "").unwrap();
    let launch = ["--tee=tdx", "--firmware", ovmf.to_str().unwrap()];
    scene.write("empty.sh", "#!/bin/sh\n");
    let run = finish(scene.command().args(launch).arg("empty.sh"));
    assert!(run.status == 0 && run.stderr.contains("RTMR0 cannot be predicted"), "{run:#?}");

    let mrtd = measure("tdx", &ovmf, "1")["mrtd"].take();
    scene.write("pins.toml", format!(r#"measurements = ["tdx:{}:{}:-:-:-"]"#, mrtd.as_str().unwrap(), "11".repeat(48)));
    let run = finish(scene.command().args(launch).args(["--appraisal=pins.toml", "empty.sh"]));
    run.fails(125, &["evidence was refused", "measurement_mismatch"]);
}

fn measure(tee: &str, firmware: &Path, vcpus: &str) -> Value {
    let home = TempDir::new().unwrap();
    let mut command = cloister(home.path());
    command.args(["measure", "--json", "--image", "default", "--tee", tee, "--vcpus", vcpus, "--firmware"]);
    finish(command.arg(firmware)).json()
}

#[test]
fn sev_snp_measure_gives_our_digest() {
    let image = image();
    for firmware in [image.firmware()].into_iter().chain(hardened_ovmf("snp")) {
        for vcpus in ["1", "8"] {
            let mut tool = Command::new("sev-snp-measure");
            tool.args(["--mode", "snp", "--vcpu-type", "EPYC-v4", "--vcpus", vcpus, "--ovmf"]).arg(&firmware);
            tool.arg("--kernel").arg(image.kernel()).arg("--initrd").arg(image.initrd());
            let Ok(theirs) = tool.args(["--append", &image.command_line().unwrap()]).output() else {
                return skip("there is no sev-snp-measure; install it with pip");
            };
            let digest = String::from_utf8(theirs.stdout).unwrap();
            assert_eq!(measure("snp", &firmware, vcpus)["measurement"], digest.trim());
        }
    }
}

#[test]
fn igvm_gives_our_mrtd() {
    use igvm_defs::{IgvmPageDataFlags, IgvmPageDataType};

    for firmware in [image().firmware()].into_iter().chain(hardened_ovmf("tdx")).chain(generic_ovmf()) {
        // Found by its signature and version, and not by the table that the product reads.
        let rom = fs::read(&firmware).unwrap();
        let start = rom.windows(12).rposition(|bytes| bytes.starts_with(b"TDVF") && bytes.ends_with(&[1, 0, 0, 0]));
        let words: Vec<_> = rom[start.unwrap()..].as_chunks().0.iter().map(|word| u32::from_le_bytes(*word)).collect();
        let mut pages = Vec::new();
        for &[offset, length, address, _, size, _, _, attributes] in &words[4..].as_chunks().0[..words[3] as usize] {
            let mut contents = rom[offset as usize..][..length as usize].chunks(4096);
            pages.extend((0..size).step_by(4096).map(|page| igvm::IgvmDirectiveHeader::PageData {
                gpa: (address + page).into(),
                compatibility_mask: 1,
                flags: IgvmPageDataFlags::new().with_unmeasured(attributes == 0),
                data_type: IgvmPageDataType::NORMAL,
                data: contents.next().unwrap_or_default().into(),
            }));
        }
        let theirs = igvm::measurement::generate_tdx_measurement(&pages, 1).unwrap();
        assert_eq!(measure("tdx", &firmware, "1")["mrtd"], hex::encode(theirs), "{}", firmware.display());
    }
}

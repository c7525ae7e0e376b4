//! Machines are made up as folders, and every real QEMU here is given emulation in place of KVM.

use std::fs;
use std::os::unix::fs::symlink;
use std::time::{Duration, Instant};

use cloister_image::Shape;
use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::*;

const GPU: &str = "0000:41:00.0";
const AUDIO: &str = "0000:41:00.1";

/// A server that has everything, and a guest's files.
struct Server {
    folder: TempDir,
    boot: BootFiles,
}

impl Server {
    fn new() -> Self {
        // The comma would split one of QEMU's options if a path were pasted into it.
        let folder = TempDir::with_prefix("a, b").unwrap();
        let file = folder.path().join("file");
        fs::write(&file, [0; 1 << 16]).unwrap();
        let boot =
            BootFiles { firmware: file.clone(), kernel: file.clone(), initrd: file, command_line: "a=b,c".into() };
        let server = Self { folder, boot };
        server.write("proc/cpuinfo", "model name\t: x\nflags\t\t: fpu svm sev_snp tdx_host_platform\n");
        server.write("proc/sys/kernel/osrelease", "6.16.3-amd64\n");
        for file in ["sys/module/kvm_amd/parameters/sev_snp", "sys/module/kvm_intel/parameters/tdx"] {
            server.write(file, "Y\n");
        }
        for file in ["dev/kvm", "dev/sev", "dev/iommu", "dev/vfio/devices/vfio3", "etc/qgs.conf"] {
            server.write(file, "");
        }
        for (device, class, driver) in
            [(GPU, "0x030200", "vfio-pci"), (AUDIO, "0x040300", "vfio-pci"), ("0000:40:01.1", "0x060400", "pcieport")]
        {
            server.write(&format!("sys/bus/pci/devices/{device}/class"), class);
            server.write(&format!("sys/bus/pci/devices/{GPU}/iommu_group/devices/{device}"), "");
            server.bind(device, driver);
        }
        server.write(&format!("sys/bus/pci/devices/{GPU}/vfio-dev/vfio3"), "");
        server
    }

    fn write(&self, file: &str, contents: &str) {
        let path = self.folder.path().join(file);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, contents).unwrap();
    }

    fn remove(&self, name: &str) {
        let path = self.folder.path().join(name);
        fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path)).unwrap();
    }

    fn bind(&self, device: &str, driver: &str) {
        let link = self.folder.path().join(format!("sys/bus/pci/devices/{device}/driver"));
        let _ = fs::remove_file(&link);
        symlink(format!("../../drivers/{driver}"), link).unwrap();
    }

    fn arguments(&self, version: Version, tee: Option<Tee>, gpus: &[&str]) -> Result<Vec<String>, String> {
        let qemu = Qemu { program: PROGRAM.into(), version, platform: Platform::under(self.folder.path()) };
        let gpus: Vec<_> = gpus.iter().map(|gpu| gpu.parse().unwrap()).collect();
        let machine = Machine {
            shape: Shape::default(),
            tee,
            boot: &self.boot,
            root: &self.boot.kernel,
            gpus: &gpus,
            memory: None,
        };
        let command = qemu.command_for(machine).map_err(|error| error.to_string())?;
        Ok(command.get_args().map(|argument| argument.to_str().unwrap().into()).collect())
    }

    fn refusal(&self, tee: Option<Tee>, gpus: &[&str]) -> String {
        self.arguments(Version(10, 2), tee, gpus).unwrap_err()
    }
}

/// What a real QEMU says to arguments, once `edit` has changed each.
async fn complaint(qemu: &Qemu, arguments: &[String], edit: impl Fn(&str) -> String) -> String {
    let mut command = Command::new(&qemu.program);
    command.args(arguments.iter().map(|argument| if argument == "kvm" { "tcg".into() } else { edit(argument) }));
    assert!(
        command.get_args().any(|argument| argument == "tcg") && command.get_args().all(|argument| argument != "kvm")
    );
    let (mut vm, _link) = Vm::start(command).unwrap();
    tokio::time::timeout(Duration::from_secs(60), vm.wait()).await.unwrap().last_words
}

fn real_qemu(tee: Tee) -> Option<Qemu> {
    let other = std::env::var_os("CLOISTER_TDX_QEMU").filter(|_| tee == Tee::Tdx);
    if let Some(program) = other {
        return Some(Qemu::at(program.as_ref(), Platform::this_machine()).unwrap());
    }
    let qemu = Qemu::find().unwrap();
    // Not `eprintln!`, which the test harness would swallow.
    let say =
        |error: &QemuError| io::Write::write_all(&mut io::stderr(), format!("skipped: {error}\n").as_bytes()).unwrap();
    qemu.new_enough_for(tee).inspect_err(say).ok().map(|()| qemu)
}

fn shell(script: &str) -> Command {
    let mut command = Command::new("sh");
    command.args(["-c", script]);
    command
}

#[tokio::test]
async fn real_qemu_accepts_the_confidential_arguments_until_it_needs_kvm() {
    let server = Server::new();
    for (tee, property) in [(Tee::Snp, "kernel-hashes"), (Tee::Tdx, "quote-generation-socket")] {
        let Some(qemu) = real_qemu(tee) else { continue };
        let arguments = server.arguments(qemu.version, Some(tee), &[]).unwrap();
        let said = complaint(&qemu, &arguments, str::to_owned).await;
        assert!(said.contains("KVM required"), "{tee}: {said}");
        let said = complaint(&qemu, &arguments, |argument| argument.replace(property, "misspelt")).await;
        assert!(said.contains("misspelt"), "{tee}: {said}");
    }
}

#[test]
fn kvm_is_chosen_only_with_the_cpus_flag_and_its_module() {
    let accelerator = |spoil: fn(&Server)| {
        let server = Server::new();
        spoil(&server);
        let arguments = server.arguments(Version(10, 0), None, &[]).unwrap();
        arguments.into_iter().skip_while(|argument| argument != "-accel").nth(1).unwrap()
    };
    assert_eq!(accelerator(|_| {}), "kvm");
    assert_eq!(accelerator(|server| server.write("proc/cpuinfo", "flags : fpu hypervisor svm_lock\n")), "tcg");
    assert_eq!(accelerator(|server| server.remove("sys/module/kvm_amd")), "tcg");
    assert_eq!(accelerator(|server| server.remove("dev/kvm")), "tcg");
}

#[test]
fn a_confidential_launch_names_what_is_missing_and_never_falls_back() {
    for (tee, file, contents, cause) in [
        (Tee::Snp, "proc/cpuinfo", Some("flags : svm sev"), "does not offer SEV-SNP"),
        (Tee::Snp, "proc/cpuinfo", Some("flags : sev_snp"), "neither VMX nor SVM"),
        (Tee::Snp, "proc/sys/kernel/osrelease", Some("6.8.0"), "Linux 6.11"),
        (Tee::Snp, "sys/module/kvm_amd/parameters/sev_snp", Some("N"), "sev_snp=1"),
        (Tee::Snp, "dev/sev", None, "/dev/sev"),
        (Tee::Tdx, "proc/cpuinfo", Some("flags : vmx"), "does not offer TDX"),
        (Tee::Tdx, "proc/sys/kernel/osrelease", Some("6.12.1"), "Linux 6.16"),
        (Tee::Tdx, "sys/module/kvm_intel/parameters/tdx", Some("N"), "kvm_intel.tdx=1"),
        (Tee::Tdx, "etc/qgs.conf", None, "quote generation service"),
    ] {
        let server = Server::new();
        assert!(server.arguments(Version(10, 2), Some(tee), &[]).is_ok());
        contents.map_or_else(|| server.remove(file), |contents| server.write(file, contents));
        let refusal = server.refusal(Some(tee), &[]);
        assert!(refusal.contains(cause), "{refusal}");
    }
    for (tee, version, needed) in [(Tee::Snp, Version(9, 0), "QEMU 9.1"), (Tee::Tdx, Version(10, 1), "QEMU 10.2")] {
        assert!(Server::new().arguments(version, Some(tee), &[]).unwrap_err().contains(needed));
    }
}

#[test]
fn a_gpu_is_passed_through_only_when_the_host_has_let_go_of_its_group() {
    let arguments = Server::new().arguments(Version(10, 2), Some(Tee::Snp), &["41:00.0"]).unwrap();
    assert!(arguments.iter().any(|argument| argument.starts_with("vfio-pci,host=0000:41:00.0,bus=gpu0,iommufd=")));

    let refusal = |spoil: fn(&Server)| {
        let server = Server::new();
        spoil(&server);
        server.refusal(Some(Tee::Snp), &[GPU])
    };
    for (refusal, cause) in [
        (refusal(|server| server.bind(GPU, "nvidia")), "it is bound to nvidia"),
        (refusal(|server| server.bind(AUDIO, "snd_hda_intel")), "0000:41:00.1 shares its IOMMU group"),
        (refusal(|server| server.remove("sys/bus/pci/devices/0000:41:00.0/iommu_group")), "no IOMMU group"),
        (refusal(|server| server.remove("dev/iommu")), "modprobe iommufd"),
        (refusal(|server| server.remove("dev/vfio")), "/dev/vfio/devices/vfio3"),
        (Server::new().refusal(None, &[AUDIO]), "not a GPU"),
        (Server::new().refusal(None, &["0000:42:00.0"]), "no such device"),
        (Server::new().refusal(None, &[GPU, GPU]), "named twice"),
    ] {
        assert!(refusal.contains(cause), "{refusal}");
    }
}

#[test]
fn a_program_that_is_not_qemu_is_told_from_an_old_one() {
    assert!(matches!(Qemu::at("true".as_ref(), Platform::this_machine()), Err(QemuError::NotQemu { .. })));
    assert_eq!(Version::parse("QEMU emulator version 10.0.2 (Debian 1:10.0.2+ds-2)"), Some(Version(10, 0)));
    assert!(Version(9, 2) < Version(10, 0));
}

#[tokio::test]
async fn the_exit_has_the_last_words_but_none_of_a_guests_escapes() {
    let script =
        r"read line; echo $line >&0; yes | head -c 99999; printf '\nfailed: \033[2Jx\r\n'; echo oh no >&2; exit 3";
    let (mut vm, mut link) = Vm::start(shell(script)).unwrap();
    link.write_all(b"ping\n").await.unwrap();
    let mut answer = String::new();
    link.read_to_string(&mut answer).await.unwrap();
    assert_eq!(answer, "ping\n");
    assert_eq!(vm.wait().await.describe("QEMU"), "QEMU ended with exit status: 3 after \"failed: [2Jx\": oh no");
    assert!(vm.boot_log().concat().len() < 2048);
}

#[test]
fn a_vm_outlives_the_thread_that_started_it_but_not_its_handle() {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let start = || runtime.block_on(async { Vm::start(shell("exec cat >&0")).unwrap() });
    let (vm, mut link) = std::thread::scope(|scope| scope.spawn(start).join().unwrap());
    runtime.block_on(async {
        link.write_u8(7).await.unwrap();
        assert_eq!(link.read_u8().await.unwrap(), 7);
        drop(vm);
        assert!(link.read_u8().await.is_err());
    });
}

/// Runs itself again as the host, which starts a VM and is then killed.
#[tokio::test]
async fn a_vm_dies_with_a_host_that_is_killed() {
    const ROLE: &str = "CLOISTER_TEST_HOST";
    if std::env::var_os(ROLE).is_some() {
        let (vm, _link) = Vm::start(shell("exec sleep 120")).unwrap();
        println!("\nvm {}", vm.id().unwrap());
        rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::KILL).unwrap();
    }
    let mut host = Command::new(std::env::current_exe().unwrap());
    let output = host.env(ROLE, "1").args(["--nocapture", "a_vm_dies_with_a_host_that_is_killed"]).output().unwrap();
    let output = String::from_utf8(output.stdout).unwrap();
    let id = output.lines().find_map(|line| line.strip_prefix("vm ")).unwrap();
    let start = Instant::now();
    // A zombie has no command line, and in a container nobody may be there to collect it.
    while fs::read(format!("/proc/{id}/cmdline")).is_ok_and(|command_line| !command_line.is_empty()) {
        assert!(start.elapsed() < Duration::from_secs(30), "the VM is still running");
        std::thread::sleep(Duration::from_millis(10));
    }
}

#[test]
fn a_vmm_that_is_not_root_needs_devices_that_are_not_roots_alone() {
    use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};

    let server = Server::new();
    let groups = || Platform::under(server.folder.path()).device_groups(Some(Tee::Snp), &[GPU.parse().unwrap()]);
    let devices = ["kvm", "sev", "vfio/devices/vfio3", "iommu"].map(|name| server.folder.path().join("dev").join(name));
    devices.iter().for_each(|device| fs::set_permissions(device, fs::Permissions::from_mode(0o600)).unwrap());
    for device in &devices {
        assert!(groups().unwrap_err().problem.contains(device.to_str().unwrap()));
        fs::set_permissions(device, fs::Permissions::from_mode(0o660)).unwrap();
        if device.metadata().unwrap().gid() == 0 {
            assert!(groups().unwrap_err().problem.contains(device.to_str().unwrap()));
            chown(device, None, Some(36)).unwrap();
        }
    }
    assert_eq!(groups().unwrap(), devices.map(|device| device.metadata().unwrap().gid()));
}

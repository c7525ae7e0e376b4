//! No test here opens a real device: machines are made up as folders, and KVM is a model.

mod layouts;
mod model;

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::os::unix::net::UnixListener;
use std::sync::LazyLock;

use cloister_attestation::Measurement;
use cloister_image::{Image, Shape, Store};
use cloister_vmm::machine::Bare;
use kvm_ioctls::HypercallExit;
use vm_memory::{Bytes, GuestAddress};

use self::model::{MODEL, Model, Stage};
use super::*;
use crate::vm::Mode;

const BUFFER: u64 = 0x20_0000;

static IMAGE: LazyLock<Image> = LazyLock::new(|| {
    let cache = std::env::var_os("CLOISTER_CACHE")
        .unwrap_or(concat!(env!("CARGO_MANIFEST_DIR"), "/../target/tmp/cache").into());
    Store::open(std::path::PathBuf::from(cache)).unwrap().default_image(|_| {}).unwrap()
});

fn plan(tee: Tee, vcpus: u32, memory_mib: u32) -> LaunchPlan {
    LaunchPlan::new(IMAGE.clone(), Shape { vcpus, memory_mib }, tee)
}

fn launch(plan: &LaunchPlan, helper: Option<File>, change: impl FnOnce(&mut Model)) -> io::Result<Bare> {
    let mut model = Model::default();
    model.offered_kinds = 0b11_0001;
    change(&mut model);
    MODEL.set(Some(model));
    let (files, nothing) = (plan.boot_files().unwrap(), || tempfile::tempfile().unwrap());
    let boot = order::boot(plan.shape, &files, Some(plan.tee)).unwrap();
    Bare::at_reset(&boot, nothing(), File::open(&files.firmware)?, helper.or_else(|| Some(nothing())))
}

fn seen<T>(look: impl FnOnce(&Model) -> T) -> T {
    MODEL.with_borrow(|model| look(model.as_ref().unwrap()))
}

#[test]
fn devices_are_opened_only_on_a_machine_that_has_what_is_needed() {
    let root = tempfile::tempdir().unwrap();
    for folder in ["proc", "dev", "sys/module/kvm_amd"] {
        fs::create_dir_all(root.path().join(folder)).unwrap();
    }
    fs::write(root.path().join("dev/kvm"), "").unwrap();
    let open = |flags: &str| {
        fs::write(root.path().join("proc/cpuinfo"), format!("model name : Test\nflags : fpu {flags}\n")).unwrap();
        Kvm::open(&Platform::under(root.path())).map_err(|error| error.to_string())
    };
    assert!(open("hypervisor").err().unwrap().contains("neither VMX nor SVM"));
    assert!(open("vmx").err().unwrap().contains("kvm_intel is not loaded"));
    let kvm = open("svm").unwrap();
    assert_eq!(kvm.kind(), "the kvm backend on Test");
    for tee in [Tee::Snp, Tee::Tdx] {
        let refusal = kvm.boot(&plan(tee, 1, 256), Mode::Confidential, Jail::new(None)).err();
        assert!(matches!(refusal, Some(KvmError::NoTee(..))));
    }
}

#[test]
fn the_model_measures_what_was_predicted() {
    for (tee, vcpus, memory_mib) in [(Tee::Snp, 1, 256), (Tee::Snp, 4, 4096), (Tee::Tdx, 1, 256), (Tee::Tdx, 8, 4096)] {
        let plan = plan(tee, vcpus, memory_mib);
        let helper = tempfile::tempfile().unwrap();
        let (inode, _vm) = (helper.metadata().unwrap().ino(), launch(&plan, Some(helper), |_| {}).unwrap());
        let processor =
            seen(|model| model.processor).map(|number| fs::metadata(format!("/proc/self/fd/{number}")).unwrap().ino());
        assert_eq!(processor, (tee == Tee::Snp).then_some(inode));
        let (predicted, policy) = match plan.measurement().unwrap() {
            Measurement::Snp(digest) => (digest, 0x3_0000),
            Measurement::Tdx { mrtd, .. } => (mrtd, 1 << 28),
        };
        assert_eq!(seen(|model| (model.measurement(), model.policy)), (predicted.to_vec(), policy), "{tee}");
        assert!(seen(|model| model.busy_replies > 5 && model.corrected_cpuid == (tee == Tee::Snp)));
    }
}

#[test]
fn a_changed_byte_of_the_firmware_changes_what_the_model_measures() {
    let changed = tempfile::NamedTempFile::new().unwrap();
    fs::copy(IMAGE.firmware(), &changed).unwrap();
    changed.as_file().write_all_at(b"changed", 0x9000).unwrap();
    for tee in [Tee::Snp, Tee::Tdx] {
        let mut plan = plan(tee, 1, 256);
        let [before, after] = [None, Some(changed.path().into())].map(|firmware| {
            plan.firmware = firmware;
            launch(&plan, None, |_| {}).map(|_| seen(Model::measurement)).unwrap()
        });
        assert_ne!(before, after);
    }
}

#[test]
fn a_launch_that_fails_at_any_step_gives_no_vm() {
    for (tee, commands) in [(Tee::Snp, &[22, 100, 101, 102][..]), (Tee::Tdx, &[0, 1, 2, 3, 4])] {
        let error = launch(&plan(tee, 1, 256), None, |model| model.offered_kinds = 1).err().unwrap();
        assert!(error.to_string().contains("does not offer this kind"));
        for &command in commands {
            assert!(launch(&plan(tee, 1, 256), None, |model| model.failing = Some(command)).is_err());
            assert_ne!(seen(|model| model.stage), Stage::Finished);
        }
    }
}

#[test]
fn converting_a_page_frees_its_other_backing_and_nonsense_is_refused() {
    let vm = launch(&plan(Tee::Snp, 1, 256), None, |_| {}).unwrap();
    let private = vm.private.as_ref().unwrap();
    let call = |nr, address, pages, flags| {
        let mut ret = 1;
        private
            .hypercall(HypercallExit { nr, args: [address, pages, flags, 0, 0, 0], ret: &mut ret, longmode: 1 })
            .unwrap();
        ret as i64
    };
    let is_private = |page: u64| seen(|model| model.private.contains(&(BUFFER + page * 4096)));
    vm.memory.write_obj(7u8, GuestAddress(BUFFER)).unwrap();
    assert_eq!((call(12, BUFFER, 2, 16), [0, 1, 2].map(is_private)), (0, [true, true, false]));
    assert_eq!(vm.memory.read_obj::<u8>(GuestAddress(BUFFER)).unwrap(), 0);

    let backing = File::options().write(true).open(format!("/proc/self/fd/{}", seen(|model| model.backing))).unwrap();
    backing.write_all_at(b"private", BUFFER).unwrap();
    assert_eq!((call(12, BUFFER, 1, 0), [0, 1].map(is_private)), (0, [false, true]));
    assert_eq!(backing.metadata().unwrap().blocks(), 0);
    private.fault(BUFFER, 4096, 8).unwrap();
    assert!(is_private(0));

    let (before, last) = (seen(|model| model.private.clone()), (256 << 20) - 4096);
    for (nr, address, pages, flags) in [
        (11, 0, 1, 16),
        (12, 1, 1, 16),
        (12, 0, 0, 16),
        (12, last, 2, 0),
        (12, 4096, u64::MAX, 0),
        (12, 1 << 31, 1, 16),
    ] {
        assert_eq!(call(nr, address, pages, flags), -22, "{address:#x} {pages}");
    }
    assert!(private.fault(1 << 31, 4096, 8).is_err() && call(12, 0xfec0_0000, 1, 0) == 0);
    assert_eq!(seen(|model| model.private.clone()), before);
}

#[test]
fn a_report_reaches_the_quote_service_and_only_a_sound_answer_comes_back() {
    let folder = tempfile::tempdir().unwrap();
    let listener = UnixListener::bind(folder.path().join("qgs")).unwrap();
    // Each with an error code and the length of its quote.
    let answers = [(0, 5000), (0, 9000), (0x12001, 0), (0, u32::MAX)];
    let service = std::thread::spawn(move || {
        answers.map(|(error, length)| {
            let (mut socket, mut request) = (listener.accept().unwrap().0, [0; 4 + 24 + 1024]);
            socket.read_exact(&mut request).unwrap();
            let whole = length.saturating_add(24);
            let header = [whole.swap_bytes(), 0x1_0001, 1, whole, error, 0, length].map(u32::to_le_bytes);
            socket.write_all(&[header.as_flattened(), &vec![b'q'; length.min(9000) as usize]].concat()).unwrap();
            request
        })
    });
    let relay = quotes::relay(folder.path().join("qgs")).unwrap();
    let mut vm = launch(&plan(Tee::Tdx, 1, 256), Some(relay.into()), |_| {}).unwrap();
    let memory = vm.memory.clone();
    let mut ask = |version: u64, address: u64, size: u64| {
        let header = [version, u64::MAX, 1024].map(u64::to_le_bytes);
        memory.write_slice(&[header.as_flattened(), &[b'r'; 1024]].concat(), GuestAddress(BUFFER)).unwrap();
        let (exit, mut padding) = ([0, 0x1_0002, 3, address, size].map(u64::to_le_bytes), [0; 256]);
        padding.iter_mut().zip(exit.as_flattened()).for_each(|(to, byte)| *to = *byte as _);
        vm.vcpus[0].get_kvm_run().__bindgen_anon_1.padding = padding;
        vm.private.as_ref().unwrap().tdx_call(&mut vm.vcpus[0]).unwrap();
        #[expect(unsafe_code, reason = "it is a union")]
        // SAFETY: any bytes are a valid padding.
        let returned = unsafe { vm.vcpus[0].get_kvm_run().__bindgen_anon_1.padding };
        let [_, status, lengths]: [u64; 3] = memory.read_obj(GuestAddress(BUFFER)).unwrap();
        (u64::from_le_bytes(std::array::from_fn(|index| returned[16 + index] as u8)), status, lengths >> 32)
    };
    for (version, address, size) in
        [(2, BUFFER, 8192), (1, BUFFER, 1024), (1, BUFFER, u64::MAX), (1, u64::MAX - 7, 8192)]
    {
        assert_eq!(ask(version, address, size), (1 << 63, u64::MAX, 0));
    }
    assert_eq!(ask(1, BUFFER, 8192), (0, 0, 5000));
    assert_eq!(memory.read_obj::<[u8; 2]>(GuestAddress(BUFFER + 24 + 4999)).unwrap(), [b'q', 0]);
    assert_eq!([(); 3].map(|()| ask(1, BUFFER, 8192)), [(0, 1 << 63, 0), (0, 1 << 63 | 1, 0), (0, 1 << 63 | 1, 0)]);
    let header = [1048u32.swap_bytes(), 0x1_0001, 0, 1048, 0, 1024, 0].map(u32::to_le_bytes);
    assert_eq!(service.join().unwrap()[0][..], [header.as_flattened(), &[b'r'; 1024]].concat());
}

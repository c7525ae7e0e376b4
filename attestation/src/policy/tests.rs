use serde_json::json;

use crate::Reason::*;
use crate::simulate::x509::integer;
use crate::simulate::{Launch, Processor, put};
use crate::testing::*;
use crate::*;

const DEFAULT: &str = include_str!("../../../policies/appraisal/default.toml");

#[test]
fn simulated_evidence_passes_the_default_policy_only_under_its_root() {
    let now = Timestamp::from_unix(1_800_000_000);
    let processor = Processor::from_bytes(&Processor::generate(now).unwrap().to_bytes()).unwrap();
    for measurement in [Measurement::Snp([1; 48]), Measurement::Tdx { mrtd: [1; 48], rtmrs: [None; 4] }] {
        let evidence = Evidence::from_parts(&processor.attest(&Launch::new(measurement), &[7; 64]).unwrap()).unwrap();
        let authenticator = Authenticator::new();
        let roots = Roots::vendors().with_simulated(processor.root(measurement.tee()));
        let genuine = authenticator.authenticate(&evidence, &roots, now).unwrap();
        Policy::default().appraise(&genuine, &Expected { report_data: [7; 64], measurement }).unwrap();
        let refusal = authenticator.authenticate(&evidence, &Roots::vendors(), now).unwrap_err();
        assert!(refusal.to_string().contains("--simulate"));
    }
}

fn appraise(fixture: &Fixture, policy: &str) -> Result<Accepted, Rejection> {
    let genuine = fixture.genuine();
    let measurement = match genuine.tee() {
        Some(Tee::Tdx) => Measurement::Tdx { mrtd: MEASURED, rtmrs: [Some([0; 48]); 4] },
        _ => Measurement::Snp(MEASURED),
    };
    Policy::from_toml(policy).unwrap().appraise(&genuine, &Expected { report_data: CHALLENGE, measurement })
}

/// The default refuses `fixture`, and accepts it with one more line.
#[track_caller]
fn needs(fixture: &Fixture, line: &str, check: &str, reason: Reason, words: &str) {
    assert_fails(appraise(fixture, ""), check, reason, words);
    appraise(fixture, line).unwrap();
}

/// The default accepts `fixture`, and refuses it with one more line.
#[track_caller]
fn falls_to(fixture: &Fixture, line: &str, check: &str, reason: Reason, words: &str) {
    appraise(fixture, "").unwrap();
    assert_fails(appraise(fixture, line), check, reason, words);
}

fn report_with(offset: usize, bytes: &[u8]) -> Fixture {
    snp(as_is, |report| put(report, offset, bytes))
}

fn body_with(offset: usize, bytes: &[u8]) -> Fixture {
    tdx(as_is, |quote| put(quote, 48 + offset, bytes))
}

fn attributes(bits: u64) -> Fixture {
    body_with(120, &(bits ^ 1 << 28).to_le_bytes())
}

#[test]
fn the_vm_is_the_expected_one_and_not_a_debug_guest() {
    for debug in [report_with(0x0A, &[0b1011]), attributes(1)] {
        needs(&debug, "allow_debug = true", "debug", DebugEnabled, "debug guest");
    }
    for other in [136, 328, 376, 424, 472].map(|at| body_with(at, &[9])).iter().chain([&report_with(0xBF, &[9])]) {
        assert_fails(appraise(other, ""), "measurement", MeasurementMismatch, "expected image");
    }
    for replayed in [report_with(0x8F, &[9]), body_with(583, &[9])] {
        assert_fails(appraise(&replayed, ""), "report_data", ReportDataMismatch, "replayed");
    }
}

#[test]
fn lists_of_measurements_and_hosts_admit_only_their_members() {
    for good in [snp(as_is, as_is), tdx(as_is, as_is)] {
        let genuine = good.genuine();
        let (measurement, host) = (genuine.measurement().unwrap(), genuine.host().unwrap());
        let (other_image, other_host) = (Measurement::Snp([2; 48]), HostId::Ppid(Hex([2; 16])));
        let lists = format!("measurements = ['{other_image}', '{measurement}']\nhosts = ['{other_host}', '{host}']");
        let accepted = appraise(&good, &lists).unwrap();
        assert!(not_checked(accepted.checks()).is_empty());
        assert_eq!(not_checked(appraise(&good, "").unwrap().checks()), ["host"]);
        falls_to(&good, &format!("measurements = ['{other_image}']"), "measurement", MeasurementMismatch, "snp:0202");
        falls_to(&good, "measurements = []", "measurement", MeasurementMismatch, "the 0 listed");
        falls_to(&good, &format!("hosts = ['{other_host}']"), "host", HostNotAllowed, &host.to_string());
        falls_to(&good, "hosts = []", "host", HostNotAllowed, "not listed");
    }
}

#[test]
fn a_derived_policy_changes_only_what_it_should() {
    let read = |text: &str| Policy::from_toml(text).unwrap();
    let host = HostId::Provider("a cloud".into());
    let ours = read(
        "measurements = []\nhosts = []\nsnp.allow_smt = false\ngpu = { min_count = 2, device_ids = [], devices = [] }",
    );
    let theirs = read("hosts = ['provider:a cloud']\nsnp.allow_smt = false\ngpu.devices = []");
    assert_eq!(ours.for_peer(Some(vec![host])), theirs);

    let kept = "hosts = []\nsnp.allow_smt = false\ntdx.min_evaluation_number = 9\n";
    let exposing = format!(
        "allow_debug = true\nvtpm.allow = true\nsnp.allow_migration_agent = true\nsnp.vmpl = 2\n\
         tdx.allow_profiling = true\ntdx.allow_migration = true\ntdx.service_tds = ['{}']",
        Hex([5; 48])
    );
    assert_eq!(read(&format!("{kept}{exposing}")).for_private_memory(), read(kept));

    let mut policy = read(kept);
    [2, 1].into_iter().for_each(|count| policy.require_gpus(count));
    assert_eq!(read(&policy.to_toml()), read(&format!("{kept}gpu.min_count = 2")));
}

#[test]
fn a_review_says_what_it_could_not_compare() {
    let genuine = tdx(as_is, as_is).genuine();
    let open = |measurement| not_checked(&Policy::default().review(&genuine, None, measurement).unwrap());
    assert_eq!(open(None), ["measurement", "report_data", "host"]);
    let firmware_only = Measurement::Tdx { mrtd: MEASURED, rtmrs: [None; 4] };
    assert_eq!(open(Some(&firmware_only)), ["registers", "report_data", "host"]);
}

#[test]
fn snp_launches_and_platforms_are_judged() {
    let good = snp(as_is, as_is);
    needs(&report_with(0x30, &[1]), "snp.vmpl = 1", "vmpl", VmplMismatch, "VMPL 1");
    let migrating = report_with(0x0A, &[0b0111]);
    needs(&migrating, "snp.allow_migration_agent = true", "protections", MigrationAllowed, "migration agent");
    needs(&report_with(0x40, &[0]), "snp.require_alias_check = false", "protections", ProtectionMissing, "aliased");
    needs(&good.without(4), "snp.require_crl = false", "crl_required", CollateralRequired, "CRL");
    falls_to(&good, "snp.products = ['Turin']", "allowed_product", ProductNotAllowed, "Genoa");
    falls_to(&report_with(0x40, &[0x21]), "snp.allow_smt = false", "protections", SmtEnabled, "multithreading");
    appraise(&good, "snp.allow_smt = false").unwrap();
    for (line, check, reason, words, offset, bytes) in [
        ("require_ciphertext_hiding = true".into(), "protections", ProtectionMissing, "hiding", 0x40, &[0x30][..]),
        ("require_page_swap_disabled = true".into(), "protections", ProtectionMissing, "pages", 0x0B, &[2]),
        ("min_guest_svn = 3".into(), "guest_svn", ConfigurationMismatch, "below 3", 0x04, &[3]),
        (format!("host_data = ['{}']", Hex([5; 32])), "host_data", ConfigurationMismatch, "listed", 0xC0, &[5; 32]),
        (format!("id_keys = ['{}']", Hex([5; 48])), "id_keys", ConfigurationMismatch, "listed", 0xE0, &[5; 48]),
    ] {
        falls_to(&good, &format!("snp.{line}"), check, reason, words);
        appraise(&report_with(offset, bytes), &format!("snp.{line}")).unwrap();
    }
}

#[test]
fn the_shipped_floor_holds_for_every_tcb_part_by_part() {
    for (offset, which) in [(0x180, "reported"), (0x38, "current"), (0x1E0, "committed"), (0x1F0, "launch")] {
        let at = |firmware: u8, microcode: u8| {
            let levels = [(&[3, 3][..], integer(firmware.into())), (&[3, 8], integer(microcode.into()))];
            let certified = levels.into_iter().filter(|_| which == "reported");
            snp(|it| it.leaf_extensions.extend(certified), |report| put(report, offset + 6, &[firmware, microcode]))
        };
        appraise(&at(0x1C, 0x56), "").unwrap();
        for below in [at(0x1B, 0xFF), at(0xFF, 0x55)] {
            assert_fails(appraise(&below, ""), "tcb_floor", TcbBelowFloor, &format!("the {which} TCB"));
        }
    }
    for unmitigated in [report_with(0x1F8, &[0xFD]), report_with(0x200, &[0xFD]), report_with(0, &[3])] {
        assert_fails(appraise(&unmitigated, ""), "tcb_floor", TcbBelowFloor, "mitigations 0b10");
    }
}

#[test]
fn a_cpu_without_a_floor_is_refused() {
    let new_stepping = report_with(0x18A, &[9]);
    needs(&report_with(0, &[2]), "snp.allow_unknown_cpu = true", "tcb_floor", UnknownCpu, "version 2");
    let floor = "[[snp.floors]]\nname = 'New'\ncpuid = { family = 0x19, model = 0x11, stepping = 9 }\n\
                 tcb = { bootloader = 10 }\nas_of = '2027-01'\nsource = 'our own tests'";
    needs(&new_stepping, floor, "tcb_floor", UnknownCpu, "stepping 9");
    assert_fails(appraise(&new_stepping, &floor.replace("10", "11")), "tcb_floor", TcbBelowFloor, "our own tests");
}

#[test]
fn tdx_platforms_are_judged() {
    let good = tdx(as_is, as_is);
    let level = |key: &str, value| tdx(|it| it.tcb_info["tcbLevels"][0][key] = value, as_is);
    let old = level("tcbStatus", json!("OutOfDate"));
    needs(&old, "tdx.statuses = ['OutOfDate']", "allowed_status", TcbStatusNotAllowed, "OutOfDate");
    needs(&good.without(1), "tdx.require_collateral = false", "allowed_status", CollateralRequired, "collateral");
    let exposed = level("advisoryIDs", json!(["INTEL-SA-1"]));
    falls_to(&exposed, "tdx.refused_advisories = ['intel-sa-1']", "allowed_status", AdvisoryNotAllowed, "INTEL-SA-1");
    appraise(&good, "[tdx]\nrefused_advisories = ['INTEL-SA-1']\nmin_evaluation_number = 1000").unwrap();
    let half_old = tdx(|it| it.qe_identity["tcbEvaluationDataNumber"] = json!(999), as_is);
    falls_to(&half_old, "tdx.min_evaluation_number = 1000", "allowed_status", CollateralTooOld, "999");
}

#[test]
fn tdx_launches_are_judged() {
    needs(&attributes(1 << 28), "tdx.require_sept_ve_disable = false", "protections", ProtectionMissing, "SEPT_VE");
    needs(&attributes(1 << 4), "tdx.allow_profiling = true", "protections", DebugEnabled, "profile");
    for bit in [17, 29] {
        needs(&attributes(1 << bit), "tdx.allow_migration = true", "protections", MigrationAllowed, "another host");
    }
    let (served, value) = (tdx(as_is, |quote| to_version_5(quote, 3, &[5; 64])), Hex([5; 48]));
    needs(&served, &format!("tdx.service_tds = ['{value}']"), "protections", ConfigurationMismatch, "service TD");
    for (key, offset) in [("config_ids", 184), ("owners", 232), ("owner_configs", 280)] {
        let line = format!("tdx.{key} = ['{value}']");
        falls_to(&tdx(as_is, as_is), &line, key, ConfigurationMismatch, "not listed");
        appraise(&body_with(offset, &*value), &line).unwrap();
    }
}

#[test]
fn real_evidence_meets_the_default_as_its_age_suggests() {
    let review = |case| Policy::default().review(&Fixture::real(&case).genuine(), None, None);
    review(cloister_samples::tdx()).unwrap();
    let refusal = review(cloister_samples::milan()).unwrap_err();
    let failed: Vec<_> = refusal.checks().iter().filter(|it| it.status == Status::Failed).map(|it| it.name).collect();
    assert_eq!(failed, ["allowed_product", "protections", "tcb_floor", "crl_required"]);
}

#[test]
fn the_shipped_policies_do_what_they_say() {
    assert_eq!(Policy::from_toml(DEFAULT).unwrap(), Policy::default());
    let strict = include_str!("../../../policies/appraisal/strict.toml");
    let hardened = snp(as_is, |report| (report[0x0B], report[0x40]) = (2, 0x30));
    for good in [hardened, tdx(as_is, as_is)] {
        falls_to(&good, strict, "host", HostNotAllowed, "not listed");
        let listed = format!("hosts = ['{}']", good.genuine().host().unwrap());
        appraise(&good, &strict.replace("hosts = []", &listed)).unwrap();
    }
}

#[test]
fn a_policy_reads_as_editors_save_it_and_mistakes_are_named() {
    let text = "allow_debug = true\n[snp]\nvmpl = 2\n";
    let windows = format!("\u{FEFF}{}", text.replace('\n', "\r\n"));
    let utf16 = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for saved in [utf16, windows.into_bytes(), text.replace('\n', "\r").into()] {
        assert_eq!(Policy::from_toml(saved).unwrap(), Policy::from_toml(text).unwrap());
    }
    assert!([1, 2].map(|it| serde_json::from_value::<Policy>(json!({ "version": it })).is_ok()) == [true, false]);
    Policy::from_toml(vec![b' '; MAX_POLICY_BYTES]).unwrap();
    for (source, words) in [
        (&b"[snp]\n\nalow_smt = false"[..], "line 3"),
        (b"[snp]\n\nalow_smt = false", "unknown field `alow_smt`"),
        (b"hosts = ['abc']", "`chip:HEX`"),
        (b"hosts = ['provider:']", "`provider:NAME`"),
        ("allow_debug =\u{A0}true".as_bytes(), "no-break spaces"),
        (b"version = 2", "upgrade Cloister"),
        (b"# caf\xE9", "save it as UTF-8"),
        (&vec![b' '; MAX_POLICY_BYTES + 1], "4 MiB"),
        (format!("hosts = {}", "[".repeat(100_000)).as_bytes(), "recurs"),
    ] {
        let message = Policy::from_toml(source).unwrap_err().to_string();
        assert!(message.contains(words) && message.len() < 1000, "{message:.1000}");
    }
}

#[test]
fn whatever_reads_as_a_policy_is_written_back_the_same() {
    for_all(damaged(DEFAULT.into()), |source| {
        if let Ok(policy) = Policy::from_toml(source) {
            assert_eq!(Policy::from_toml(policy.to_toml()).unwrap(), policy);
        }
    });
}

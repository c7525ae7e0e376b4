//! `cloister verify` and `cloister collateral`, on real evidence, as an auditor would call them.

use std::fs;
use std::io::Write;
use std::net::TcpListener;
use std::path::Path;
use std::process::Stdio;
use std::time::SystemTime;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use cloister_attestation::Measurement;
use cloister_attestation::simulate::Launch;
use cloister_samples::{Case, milan, tdx};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{Finished, cloister};

/// A home, a cache and a working folder. Both vendors' addresses lead to a port that must stay silent.
struct Desk {
    folder: TempDir,
    vendors: TcpListener,
}

impl Desk {
    fn new() -> Self {
        Self { folder: TempDir::new().unwrap(), vendors: TcpListener::bind("127.0.0.1:0").unwrap() }
    }

    fn path(&self) -> &Path {
        self.folder.path()
    }

    fn with(self, folder: &str, case: &Case) -> Self {
        case.write_to(&self.path().join(folder));
        self
    }

    fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        fs::write(self.path().join(name), bytes).unwrap();
    }

    fn run(&self, line: &str, input: &[u8]) -> Finished {
        let url = format!("http://{}", self.vendors.local_addr().unwrap());
        let mut command = cloister(&self.path().join("home"));
        command.env("CLOISTER_CACHE", self.path().join("cache"));
        command.env("CLOISTER_KDS_URL", &url).env("CLOISTER_PCCS_URL", &url);
        command.args(line.split(' ')).current_dir(self.path());
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        child.stdin.take().unwrap().write_all(input).unwrap();
        let output = child.wait_with_output().unwrap();
        self.vendors.set_nonblocking(true).unwrap();
        assert!(self.vendors.accept().is_err(), "`{line}` asked a vendor");
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Finished { status: output.status.code().unwrap(), stdout: text(output.stdout), stderr: text(output.stderr) }
    }

    /// Offline, at a time when both samples are in date.
    fn verify(&self, arguments: &str) -> Finished {
        self.run(&format!("verify --offline --at {} {arguments}", tdx().at), b"")
    }
}

fn verdict(finished: &Finished) -> Value {
    serde_json::from_str(&finished.stdout).unwrap()
}

/// The exit status, then `genuine`, `accepted`, `assurance` and `reason`.
fn summary(finished: &Finished) -> Value {
    let it = verdict(finished);
    json!([finished.status, it["genuine"], it["accepted"], it["assurance"], it["reason"]])
}

#[track_caller]
fn assert_holds(text: &str, parts: &[&str]) {
    parts.iter().for_each(|part| assert!(text.contains(part), "no `{part}` in:\n{text}"));
}

fn forged() -> Case {
    let mut report = milan().files["report.bin"].clone();
    report[0x90] ^= 1;
    milan().with("report.bin", report)
}

#[test]
fn genuine_and_accepted_are_separate_answers() {
    let desk = Desk::new().with("td", &tdx()).with("old", &milan()).with("forged", &forged());
    let relaxed = "[snp]\r\nproducts = ['Milan']\r\nallow_unknown_cpu = true\r\nrequire_crl = false\r\n";
    desk.write("relaxed.toml", format!("\u{FEFF}{relaxed}require_alias_check = false"));
    let data = hex::encode(&tdx().files["quote.bin"][568..632]);
    let other = Measurement::Snp([0; 48]);
    for (arguments, expected) in [
        ("td", json!([0, true, true, "hardware", null])),
        (&format!("td --report-data {data}"), json!([0, true, true, "hardware", null])),
        ("td --report-data 00", json!([1, true, false, "hardware", "report_data_mismatch"])),
        (&format!("td --measurement {other}"), json!([1, true, false, "hardware", "measurement_mismatch"])),
        ("old", json!([1, true, false, "hardware", "product_not_allowed"])),
        ("old --policy relaxed.toml", json!([0, true, true, "hardware", null])),
        ("old --authenticity-only", json!([0, true, false, "hardware", null])),
        ("forged --authenticity-only", json!([1, false, false, null, "bad_report_signature"])),
        ("old td --together", json!([2, false, false, null, "ambiguous_evidence"])),
    ] {
        assert_eq!(summary(&desk.verify(&format!("{arguments} --json"))), expected, "{arguments}");
    }
    let words = ["quote_signature", "UpToDate", "not checked  measurement", "ACCEPTED, signed by hardware, with 3 not"];
    assert_holds(&desk.verify("td").stdout, &words);
    // Complete evidence needs no network, even without --offline.
    assert_eq!(desk.run(&format!("verify td --at {}", tdx().at), b"").status, 0);
}

#[test]
fn names_order_and_standard_input_make_no_difference() {
    let (case, desk) =
        (milan(), Desk::new().with("clean", &milan().with("notes.txt", "Taken on Tuesday.").with("crl", "")));
    let clean = verdict(&desk.verify("clean --json"));
    assert_holds(&clean["notices"].to_string(), &["notes.txt is not evidence", "crl is empty"]);
    desk.write("report.bin", &case.files["chain.pem"]);
    desk.write("chain.pem", BASE64_STANDARD.encode(&case.files["vek.der"]));
    let line = format!("verify chain.pem - report.bin --offline --json --at {}", tdx().at);
    let muddled = verdict(&desk.run(&line, format!("{}\r\n", hex::encode(&case.files["report.bin"])).as_bytes()));
    assert_eq!((&muddled["claims"], &muddled["checks"]), (&clean["claims"], &clean["checks"]));
    assert_eq!(clean["claims"]["product"], "Milan");
}

#[test]
fn bad_input_gets_one_message_that_names_the_cause() {
    let desk = Desk::new().with("td", &tdx()).with("cut", &tdx().with("quote.bin", &tdx().files["quote.bin"][..900]));
    desk.write("typo.toml", "[tdx]\nstatuss = []\n");
    fs::create_dir_all(desk.path().join("1/2/3/4/5/6/7/8/9/10")).unwrap();
    desk.write("empty", "");
    desk.write("notes", "Taken on Tuesday.");
    fs::File::create(desk.path().join("huge")).unwrap().set_len(1 << 36).unwrap();
    for (arguments, words) in [
        ("absent", "cannot read absent"),
        ("cut", "cut/quote.bin: the TDX quote is damaged: it ends early"),
        ("notes", "notes: this is not a report"),
        ("td/collateral.json", "there is no SNP report, TDX quote or GPU report"),
        ("huge", "at most 128 parts and 4 MiB"),
        ("td --policy typo.toml", "line 2: unknown field `statuss`"),
        ("1", "more than 8 folders deep"),
        ("td --policy empty", "empty is empty"),
        ("td --policy huge", "larger than 4 MiB"),
    ] {
        let finished = desk.verify(arguments);
        assert_eq!((finished.status, &*finished.stdout, finished.stderr.lines().count()), (2, "", 1), "{finished:?}");
        assert_holds(&finished.stderr, &[words]);
    }
}

#[test]
fn many_cases_get_a_line_each_and_the_worst_status() {
    let desk = Desk::new().with("fleet/a/1", &tdx()).with("fleet/a/2", &milan()).with("fleet/b", &forged());
    assert_eq!(desk.verify("fleet/a --authenticity-only").status, 0);
    let all = desk.verify("fleet --authenticity-only --json");
    let lines = all.stdout.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    let seen: Value = lines.map(|it| json!([it["path"], it["genuine"]])).collect();
    assert_eq!((all.status, seen), (1, json!([["fleet/a/1", true], ["fleet/a/2", true], ["fleet/b", false]])));
    assert_holds(&all.stderr, &["2 passed, 1 refused, 0 unreadable"]);
}

#[test]
fn the_html_report_is_inert_and_repeats_its_verdict() {
    let desk = Desk::new().with("<script>", &tdx());
    let first = verdict(&desk.verify("<script> --json --html audit.html"));
    let page = fs::read_to_string(desk.path().join("audit.html")).unwrap();
    assert_holds(&page, &["&lt;script&gt;", "ACCEPTED", first["claims"]["mrtd"].as_str().unwrap()]);
    assert!(!["<script", "href=", "src="].iter().any(|live| page.contains(live)));

    let between = |start, end| page.split(start).skip(1).map(move |rest: &str| rest.split(end).next().unwrap());
    between("<pre>", "</pre>").zip(["FILE", "POLICY"]).for_each(|(text, name)| desk.write(name, text));
    let again = desk.run(&format!("{} --json", between("run: cloister ", "<").next().unwrap()), b"");
    assert_eq!((again.status, &verdict(&again)["checks"]), (0, &first["checks"]));
}

#[test]
fn simulated_evidence_needs_the_flag_and_this_installations_root() {
    let (desk, elsewhere) = (Desk::new(), Desk::new());
    let processor = cloister_host::service::simulator(&desk.path().join("home")).unwrap();
    let parts = processor.attest(&Launch::new(Measurement::Snp([1; 48])), &[7; 64]).unwrap();
    let list: Value = parts.iter().map(|part| BASE64_STANDARD.encode(part)).collect();
    let verify = |desk: &Desk, options: &str| desk.run(&format!("verify -{options}"), list.to_string().as_bytes());

    let (refused, accepted) =
        (json!([1, false, false, null, "untrusted_root"]), json!([0, true, true, "simulated", null]));
    assert_eq!(summary(&verify(&desk, " --json")), refused);
    assert_eq!(summary(&verify(&desk, " --json --simulate")), accepted);
    assert_holds(&verify(&desk, " --simulate").stdout, &["ACCEPTED, SIMULATED: no hardware protects this VM"]);
    assert_eq!(summary(&verify(&elsewhere, " --json --simulate")), refused);
    let root = processor.root(cloister_attestation::Tee::Snp);
    assert_eq!(summary(&verify(&elsewhere, &format!(" --json --simulate --simulator-root {root}"))), accepted);
}

#[test]
fn a_site_with_no_network_is_told_what_to_get_and_can_import_it() {
    let (case, bare) = (milan(), milan().without("vek.der").without("chain.pem"));
    let (desk, next) = (Desk::new().with("bare", &bare), Desk::new().with("bare", &bare));
    let chip = hex::encode(&case.files["report.bin"][0x1A0..0x1E0]);
    let lacking = desk.verify("bare --authenticity-only");
    assert_eq!(lacking.status, 1);
    assert_holds(&lacking.stdout, &[&format!("/vcek/v1/Milan/{chip}?blSPL=3&teeSPL=0&snpSPL=8&ucodeSPL=115")]);
    assert_holds(&desk.run("collateral export -", b"").stderr, &["the cache is empty"]);

    let tcb = json!({ "bootloader": 3, "snp": 8, "microcode": 115 });
    let entry = json!({
        "item": { "kind": "vcek", "product": "Milan", "hardware_id": chip, "tcb": tcb },
        "fetched": cloister_attestation::Timestamp::from(SystemTime::now()),
        "parts": (["vek.der", "chain.pem"].map(|file| BASE64_STANDARD.encode(&case.files[file]))),
    });
    let bundle = json!({ "cloister_collateral": 1, "entries": [entry] }).to_string();
    assert_eq!(desk.run("collateral import -", bundle.replace("115", "116").as_bytes()).status, 2);
    assert_eq!(desk.run("collateral import -", bundle.as_bytes()).status, 0);
    assert_holds(&desk.run("collateral list", b"").stdout, &["the VCEK for a Milan chip"]);
    next.run("collateral import -", desk.run("collateral export -", b"").stdout.as_bytes());
    assert_eq!(next.verify("bare --authenticity-only").status, 0);
}

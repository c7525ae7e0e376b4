//! Evidence for tests to spoil: real samples, and structures signed under a test root.

use std::fmt::Debug;
use std::sync::LazyLock;

use cloister_samples::Case;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use serde_json::Value;

use crate::simulate::{snp, tdx};
use crate::*;

pub const NOW: Timestamp = Timestamp::from_unix(1_800_000_000);
pub const VALID: Validity = Validity { from: NOW.plus(-1000), until: NOW.plus(1000) };
pub const JUST_ENDED: Validity = Validity { from: VALID.from, until: NOW.plus(-1) };
pub const ABOUT_TO_START: Validity = Validity { from: NOW.plus(1), until: VALID.until };
pub const MEASURED: [u8; 48] = [1; 48];
pub const CHALLENGE: [u8; 64] = [7; 64];

pub static AMD: LazyLock<snp::Vendor> = LazyLock::new(|| snp::Vendor::generate().unwrap());

/// Evidence with the roots and the time to judge it by.
#[derive(Clone)]
pub struct Fixture {
    pub parts: Vec<Vec<u8>>,
    pub roots: Roots,
    pub now: Timestamp,
}

/// The report, leaf, ASK, ARK and CRL. Both changes are made before signing.
pub fn snp(vendor: impl FnOnce(&mut snp::Blueprint), change: impl FnOnce(&mut Vec<u8>)) -> Fixture {
    let mut blueprint = snp::Blueprint::genoa(VALID).unwrap();
    vendor(&mut blueprint);
    let chip = blueprint.build(&AMD).unwrap();
    let mut report = chip.report(&MEASURED, false, &CHALLENGE);
    change(&mut report);
    Fixture::under(&chip.ark, chip.sign(report).unwrap())
}

/// The quote and its collateral. Both changes are made before signing.
pub fn tdx(vendor: impl FnOnce(&mut tdx::Blueprint), change: impl FnOnce(&mut Vec<u8>)) -> Fixture {
    let mut blueprint = tdx::Blueprint::up_to_date(VALID).unwrap();
    vendor(&mut blueprint);
    let platform = blueprint.build().unwrap();
    let mut quote = tdx::header_and_body(&MEASURED, &[None; 4], false, &CHALLENGE);
    change(&mut quote);
    Fixture::under(&platform.root, platform.sign(quote).unwrap())
}

/// Turns the signed part of a version 4 quote into a version 5 one, whose body ends in `more`.
pub fn to_version_5(quote: &mut Vec<u8>, body_type: u16, more: &[u8]) {
    quote[0] = 5;
    quote.splice(48..48, [&body_type.to_le_bytes()[..], &(584 + more.len() as u32).to_le_bytes()].concat());
    quote.extend(more);
}

pub fn as_is<T>(_: &mut T) {}

impl Fixture {
    pub fn under(root: &[u8], parts: Vec<Vec<u8>>) -> Self {
        Self { parts, roots: Roots::vendors().with_simulated(Fingerprint::of(root)), now: NOW }
    }

    pub fn real(case: &Case) -> Self {
        Self { parts: case.parts(), roots: Roots::vendors(), now: case.at.parse().unwrap() }
    }

    pub fn judge_with(&self, authenticator: &Authenticator) -> Result<Genuine, Rejection> {
        authenticator.authenticate(&Evidence::from_parts(&self.parts)?, &self.roots, self.now)
    }

    pub fn judge(&self) -> Result<Genuine, Rejection> {
        self.judge_with(&Authenticator::new())
    }

    #[track_caller]
    pub fn genuine(&self) -> Genuine {
        self.judge().unwrap()
    }

    #[track_caller]
    pub fn claims(&self) -> Value {
        serde_json::to_value(self.genuine().claims()).unwrap()
    }

    #[track_caller]
    pub fn fails(&self, check: &str, reason: Reason, words: &str) {
        assert_fails(self.judge(), check, reason, words);
    }

    pub fn changed(&self, change: impl FnOnce(&mut Vec<Vec<u8>>)) -> Self {
        let mut changed = self.clone();
        change(&mut changed.parts);
        changed
    }

    pub fn flipped(&self, part: usize, offset: usize) -> Self {
        self.changed(|parts| parts[part][offset] ^= 1)
    }

    /// Signatures come last in certificates and CRLs.
    pub fn last_byte_flipped(&self, part: usize) -> Self {
        self.flipped(part, self.parts[part].len() - 1)
    }

    pub fn without(&self, part: usize) -> Self {
        self.changed(|parts| drop(parts.remove(part)))
    }

    pub fn with(&self, part: impl Into<Vec<u8>>) -> Self {
        self.changed(|parts| parts.push(part.into()))
    }

    pub fn trusting(mut self, other: &Self) -> Self {
        self.roots = other.roots.simulated().iter().copied().fold(self.roots, Roots::with_simulated);
        self
    }

    pub fn and(&self, other: &Self) -> Self {
        self.changed(|parts| parts.extend(other.parts.clone())).trusting(other)
    }

    pub fn untrusted(&self) -> Self {
        Self { roots: Roots::vendors(), ..self.clone() }
    }

    /// The property of every parser: however `part` is damaged, nothing panics, a cache changes no verdict, and
    /// whatever is still genuine says the same of the VM.
    pub fn survives_damage_to(&self, part: usize) {
        let said = |genuine: &Genuine| {
            let Claims { gpus, vtpm, .. } = genuine.claims();
            let gpus: Vec<_> = gpus.iter().map(|gpu| (gpu.nonce, gpu.measurement_record_sha384)).collect();
            let nonce = vtpm.as_ref().and_then(|vtpm| vtpm.challenge());
            (genuine.measurement(), genuine.report_data().copied(), genuine.host().cloned(), gpus, nonce)
        };
        let warm = Authenticator::new();
        let original = said(&self.judge_with(&warm).unwrap());
        for_all(damaged(self.parts[part].clone()), |bytes| {
            let spoiled = self.changed(|parts| parts[part] = bytes);
            let [cold, warm] = [spoiled.judge(), spoiled.judge_with(&warm)]
                .map(|outcome| outcome.map(|genuine| said(&genuine)).map_err(|rejection| rejection.reason()));
            assert_eq!(cold, warm);
            assert!(cold.is_err() || cold.as_ref() == Ok(&original));
        });
    }
}

/// Exactly one check failed, and for this reason.
#[track_caller]
pub fn assert_fails<T>(outcome: Result<T, Rejection>, check: &str, reason: Reason, words: &str) {
    let Err(rejection) = outcome else { panic!("it passed, where {check} should fail") };
    let failed: Vec<_> = rejection.checks().iter().filter(|it| it.status == Status::Failed).map(|it| it.name).collect();
    assert_eq!((&failed[..], rejection.reason()), (&[check][..], reason), "{rejection}");
    assert!(rejection.to_string().contains(words), "no `{words}` in: {rejection}");
}

pub fn not_checked(checks: &[Check]) -> Vec<&'static str> {
    checks.iter().filter(|check| check.status == Status::NotChecked).map(|check| check.name).collect()
}

/// Each case gets its expected verdict, and every claim that it lists.
pub fn assert_verdicts(cases: impl IntoIterator<Item = Case>) {
    // These describe the files, and nothing signs them.
    const NOT_CLAIMS: [&str; 5] =
        ["genuine", "signature_chain_valid", "trailing_bytes", "trailing_all_zero", "cert_table_sha256"];
    for case in cases {
        let Case { name, expect, .. } = &case;
        match Fixture::real(&case).judge() {
            Ok(genuine) => {
                assert!(expect["genuine"] == true && genuine.assurance() == Assurance::Hardware, "{name}");
                let claims = serde_json::to_value(genuine.claims()).unwrap();
                for (key, value) in expect.as_object().unwrap().iter().filter(|it| !NOT_CLAIMS.contains(&&**it.0)) {
                    assert_eq!(&claims[key], value, "{key} of {name}");
                }
            }
            Err(rejection) => assert_eq!(expect["reason"], rejection.code(), "{name}: {rejection}"),
        }
    }
}

pub fn for_all<T: Debug>(values: impl Strategy<Value = T>, holds: impl Fn(T)) {
    let config = Config { cases: 200, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() };
    let outcome = TestRunner::new(config).run(&values, |value| {
        holds(value);
        Ok(())
    });
    outcome.unwrap();
}

/// `original` after up to three edits. Half of them fall near the start, where lengths and types are.
pub fn damaged(original: Vec<u8>) -> impl Strategy<Value = Vec<u8>> {
    prop::collection::vec((0..6, any::<bool>(), any::<Index>(), any::<u8>()), 1..4).prop_map(move |edits| {
        let mut bytes = original.clone();
        for (kind, near_start, place, byte) in edits {
            let at = place.index(bytes.len().clamp(1, if near_start { 128 } else { usize::MAX }));
            match kind {
                _ if bytes.is_empty() => {}
                0 => bytes[at] ^= 1 << (byte % 8),
                1 => bytes[at] = byte,
                2 => bytes[at..].iter_mut().take(4).for_each(|it| *it = 0xFF),
                3 => bytes.insert(at, byte),
                4 => drop(bytes.remove(at)),
                _ => bytes.truncate(at),
            }
        }
        bytes
    })
}

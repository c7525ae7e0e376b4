#![no_main]

use cloister_attestation::Policy;

libfuzzer_sys::fuzz_target!(init: cloister_fuzz::seed("appraisal_policy"), |source: &[u8]| {
    if let Ok(policy) = Policy::from_toml(source) {
        assert_eq!(Policy::from_toml(policy.to_toml()).expect("a written policy reads back"), policy);
    }
});

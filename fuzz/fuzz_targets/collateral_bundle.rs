#![no_main]

// The store alone, so that the fuzzer need not instrument an HTTP client.
#[allow(dead_code)]
#[path = "../../verifier/src/collateral/store.rs"]
mod store;

use std::sync::LazyLock;

use cloister_attestation::Authenticator;

static AUTHENTICATOR: LazyLock<Authenticator> = LazyLock::new(Authenticator::new);

libfuzzer_sys::fuzz_target!(init: cloister_fuzz::seed("collateral_bundle"), |bytes: &[u8]| {
    if let Ok(entries) = store::unbundle(bytes, &AUTHENTICATOR) {
        let again = store::unbundle(&store::bundle(&entries), &AUTHENTICATOR).expect("an export reads back");
        assert_eq!(again.len(), entries.len());
    }
});

#![no_main]

libfuzzer_sys::fuzz_target!(init: cloister_fuzz::seed("tdx_collateral"), |part: &[u8]| {
    cloister_fuzz::judge("tdx_collateral", part);
});

#![no_main]

libfuzzer_sys::fuzz_target!(init: cloister_fuzz::seed("certificate"), |part: &[u8]| {
    cloister_fuzz::judge("certificate", part);
});

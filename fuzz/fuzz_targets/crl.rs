#![no_main]

libfuzzer_sys::fuzz_target!(init: cloister_fuzz::seed("crl"), |part: &[u8]| {
    cloister_fuzz::judge("crl", part);
});

#![no_main]

libfuzzer_sys::fuzz_target!(init: cloister_fuzz::seed("certificate_table"), |part: &[u8]| {
    cloister_fuzz::judge("certificate_table", part);
});

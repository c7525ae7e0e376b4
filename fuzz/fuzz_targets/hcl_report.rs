#![no_main]

libfuzzer_sys::fuzz_target!(init: cloister_fuzz::seed("hcl_report"), |part: &[u8]| {
    cloister_fuzz::judge("hcl_report", part);
});

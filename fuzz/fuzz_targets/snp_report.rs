#![no_main]

libfuzzer_sys::fuzz_target!(init: cloister_fuzz::seed("snp_report"), |part: &[u8]| {
    cloister_fuzz::judge("snp_report", part);
});

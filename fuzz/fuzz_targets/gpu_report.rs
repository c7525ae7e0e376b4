#![no_main]

libfuzzer_sys::fuzz_target!(init: cloister_fuzz::seed("gpu_report"), |part: &[u8]| {
    cloister_fuzz::judge("gpu_report", part);
});

#![no_main]

libfuzzer_sys::fuzz_target!(init: cloister_fuzz::seed("encodings"), |part: &[u8]| {
    cloister_fuzz::judge("encodings", part);
});

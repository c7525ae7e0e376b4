#![no_main]

libfuzzer_sys::fuzz_target!(init: cloister_fuzz::seed("tpm_quote"), |part: &[u8]| {
    cloister_fuzz::judge("tpm_quote", part);
});

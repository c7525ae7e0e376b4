#![no_main]

libfuzzer_sys::fuzz_target!(init: cloister_fuzz::seed("event_log"), |part: &[u8]| {
    cloister_fuzz::judge("event_log", part);
});

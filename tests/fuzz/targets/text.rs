#![no_main]

#[path = "../../parsers/harness.rs"]
#[allow(dead_code, reason = "each target uses its own part")]
mod harness;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    harness::check(harness::Target::Text, input);
});

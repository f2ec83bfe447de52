//! What a test does when the host lacks something that it needs.

use std::io::{self, Write};
use std::{env, thread};

/// Reports that a test leaves `what` out. Where `CI` is set, the test fails instead.
#[track_caller]
pub fn skip(what: &str) {
    assert!(env::var_os("CI").is_none_or(|value| value.is_empty()), "CI may not skip {what}");
    let line = format!("SKIPPED in {}: {what}\n", thread::current().name().unwrap_or("a test"));
    // The harness has no verdict for this, and hides what the macros print in a test that passes.
    io::stderr().write_all(line.as_bytes()).expect("a standard error");
}

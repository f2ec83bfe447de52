use std::io::{self, Write};
use std::process::ExitCode;

use shardcached::sys::heap::Heap;
use shardcached::{config, runtime};

#[global_allocator]
static HEAP: Heap = Heap;

fn main() -> ExitCode {
    let Err(failure) = config::parse(std::env::args_os()).and_then(runtime::run) else {
        return ExitCode::SUCCESS;
    };
    // A closed pipe, as with `-h | head`, does not change the outcome.
    _ = match failure.code {
        0 => writeln!(io::stdout(), "{failure}"),
        _ => writeln!(io::stderr(), "shardcached: {failure}"),
    };
    ExitCode::from(failure.code)
}

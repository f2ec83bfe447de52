//! Starts the server where a system call fails, as under a container's or SELinux's policy.

use std::{env, thread};

use seccompiler::{BpfProgram, SeccompAction, SeccompFilter, SeccompRule};

use crate::support::Server;

/// Runs `start` on a thread whose children get `errno` from a system call.
pub fn refusing(call: i64, errno: i32, start: impl FnOnce() -> Server + Send) -> Server {
    refusing_if(call, Vec::new(), errno, start)
}

/// The same, if the call's arguments meet one of the rules, or there are none.
pub fn refusing_if(
    call: i64,
    rules: Vec<SeccompRule>,
    errno: i32,
    start: impl FnOnce() -> Server + Send,
) -> Server {
    let calls = [(call, rules)].into();
    let refusal = SeccompAction::Errno(errno.cast_unsigned());
    let filter =
        SeccompFilter::new(calls, SeccompAction::Allow, refusal, env::consts::ARCH.try_into().unwrap());
    let filter: BpfProgram = filter.unwrap().try_into().unwrap();
    let filtered = || {
        seccompiler::apply_filter(&filter).unwrap();
        start()
    };
    thread::scope(|scope| scope.spawn(filtered).join().unwrap())
}

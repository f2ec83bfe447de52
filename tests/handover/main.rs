//! `--handover` and SIGUSR2, between real processes.

mod connections;
mod failures;
mod items;
mod process;
mod relay;
#[path = "../support/mod.rs"]
mod support;
mod traffic;
mod versions;

use std::path::{Path, PathBuf};
use std::process::Command;

use support::items::{count_held, fill, key, value};
use support::{Client, Clock, PATIENCE, Port, Server, eventually, program};
use tempfile::TempDir;

/// A port and a handover socket, which one server after the other has.
struct Site {
    directory: TempDir,
    port: Port,
    clock: Clock,
}

impl Site {
    fn new() -> Self {
        Self { directory: tempfile::tempdir().unwrap(), port: Port::reserve(), clock: Clock::new() }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// Relative paths in `flags` lie in the site's directory.
    fn command(&self, program: &Path, flags: &str) -> Command {
        let mut command = Command::new(program);
        self.clock.give_to(&mut command);
        command.current_dir(&self.directory).args(["-l", "127.0.0.1", "-p", &self.port.to_string()]);
        command.args(["--handover", "handover", "-t", "2"]).args(flags.split_whitespace());
        command
    }

    fn spawn(&self, flags: &str) -> Server {
        Server::spawn_exactly(&mut self.command(&program(), flags), Port::reserve())
    }

    fn start(&self, flags: &str) -> Server {
        let server = self.spawn(flags);
        await_log(&server, "listening on");
        server
    }

    /// Returns the successor, once `old` has ended well.
    fn replace(&self, mut old: Server, flags: &str) -> Server {
        let new = self.start(flags);
        assert_eq!(old.wait().code(), Some(0));
        await_log(&new, "took over");
        new
    }

    fn client(&self) -> Client {
        Client::connect(self.port.address())
    }
}

#[track_caller]
fn await_log(server: &Server, words: &str) {
    eventually(PATIENCE, || server.log().contains(words));
}

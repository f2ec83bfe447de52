//! The server under test, as a child process that cannot outlive its test.

use std::io::Read;
use std::net::{IpAddr, Ipv4Addr, Shutdown, SocketAddr, TcpStream};
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::{env, fmt, fs, thread};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use socket2::{Domain, Socket, Type};
use tempfile::NamedTempFile;

use super::{Client, Clock, PATIENCE, eventually};

/// The binary that Cargo built, unless `SHARDCACHED_BIN` names another.
pub fn program() -> PathBuf {
    env::var_os("SHARDCACHED_BIN").map_or_else(|| env!("CARGO_BIN_EXE_shardcached").into(), PathBuf::from)
}

/// A loopback port that the kernel gives to nobody else while this lives. Displays as its number.
///
/// The socket is bound but never listens, so a server that sets `SO_REUSEADDR` can bind beside it.
pub struct Port {
    address: SocketAddr,
    _reservation: Socket,
}

impl Port {
    pub fn reserve() -> Self {
        Self::reserve_on(Ipv4Addr::LOCALHOST.into()).expect("a free loopback port")
    }

    pub fn reserve_on(ip: IpAddr) -> std::io::Result<Self> {
        let any_port = SocketAddr::new(ip, 0);
        let socket = Socket::new(Domain::for_address(any_port), Type::STREAM, None)?;
        socket.bind(&any_port.into())?;
        socket.set_reuse_address(true)?;
        let address = socket.local_addr()?.as_socket().expect("an IP address");
        Ok(Self { address, _reservation: socket })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }
}

impl fmt::Display for Port {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.address.port().fmt(formatter)
    }
}

/// Killed on drop, which fails the test if the server logged a panic or ended without a `wait`.
pub struct Server {
    child: Child,
    port: Port,
    log: NamedTempFile,
    exit_expected: bool,
    clock: Option<Clock>,
}

impl Server {
    /// Starts the server on a port of its own, and returns once it serves.
    pub fn start(args: &[&str]) -> Self {
        Self::start_on(Clock::new(), args)
    }

    pub fn start_on(clock: Clock, args: &[&str]) -> Self {
        let mut server = Self::start_with(clock.give_to(Command::new(program()).args(args)));
        server.clock = Some(clock);
        server
    }

    /// Like `start`, for a command with its own program, environment or user.
    pub fn start_with(command: &mut Command) -> Self {
        let mut server = Self::spawn_with(command);
        server.wait_until_serving();
        server
    }

    /// Like `start`, but returns at once: for starts that should fail or be interrupted.
    pub fn spawn(args: &[&str]) -> Self {
        Self::spawn_with(Command::new(program()).args(args))
    }

    pub fn spawn_with(command: &mut Command) -> Self {
        let port = Port::reserve();
        Self::spawn_exactly(command.args(["-l", "127.0.0.1", "-p", &port.to_string()]), port)
    }

    /// Adds no arguments: `command` itself says where to listen.
    pub fn spawn_exactly(command: &mut Command, port: Port) -> Self {
        let log = NamedTempFile::new().expect("a log file");
        let output = || log.as_file().try_clone().expect("a second handle on the log");
        let child = command.stdin(Stdio::null()).stdout(output()).stderr(output()).spawn();
        let child = child.unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
        Self { child, port, log, exit_expected: false, clock: None }
    }

    /// Waits until the server takes a connection and closes it, which holds for every protocol.
    pub fn wait_until_serving(&mut self) {
        eventually(PATIENCE, || {
            assert!(self.is_running(), "the server did not start");
            let Ok(mut probe) = TcpStream::connect(self.address()) else { return false };
            probe.set_read_timeout(Some(PATIENCE)).expect("a read timeout");
            probe.shutdown(Shutdown::Write).is_ok() && probe.read_to_end(&mut Vec::new()).is_ok()
        });
    }

    pub fn address(&self) -> SocketAddr {
        self.port.address()
    }

    pub fn client(&self) -> Client {
        Client::connect(self.address())
    }

    pub fn clock(&self) -> &Clock {
        self.clock.as_ref().expect("a server from `start` or `start_on`")
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// All that the server has written to its standard output and error.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.log.path()).expect("a readable log")).into_owned()
    }

    /// The same, for a server that has ended. A panic that it tells of no longer fails the test.
    pub fn take_log(&mut self) -> String {
        let log = self.log();
        self.log.as_file().set_len(0).expect("a writable log");
        log
    }

    pub fn resident_bytes(&self) -> u64 {
        self.status_bytes("VmRSS:") - self.debug_code_bytes()
    }

    pub fn peak_resident_bytes(&self) -> u64 {
        self.status_bytes("VmHWM:") - self.debug_code_bytes()
    }

    /// A release build's code takes well under 7 MiB. What a debug build has beyond that is no user's memory.
    fn debug_code_bytes(&self) -> u64 {
        if cfg!(debug_assertions) { self.status_bytes("RssFile:").saturating_sub(7 << 20) } else { 0 }
    }

    /// Holds the peak against the formula of `docs/memory.md`. That is for the release binary, whose code takes
    /// 7 MiB, and CI also holds that to it. So what a debug build's code takes more does not count.
    #[track_caller]
    pub fn assert_peak_within(&self, limit_mib: u64, shards: u64) {
        let is_debug = cfg!(debug_assertions) && env::var_os("SHARDCACHED_BIN").is_none();
        let debug_code = if is_debug { self.status_bytes("RssFile:").saturating_sub(7 << 20) } else { 0 };
        let (peak, allowed) = (
            self.peak_resident_bytes() - debug_code,
            (limit_mib << 20) * 102 / 100 + ((8 + 2 * shards) << 20),
        );
        println!("the peak was {} KiB, of {} allowed", peak >> 10, allowed >> 10);
        assert!(peak <= allowed);
    }

    fn status_bytes(&self, field: &str) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid())).expect("a process status");
        let value = status.lines().find_map(|line| line.strip_prefix(field)).expect("a live process");
        value.trim_end_matches("kB").trim().parse::<u64>().expect("a size in kB") * 1024
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().expect("a child process").is_none()
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.pid().cast_signed()), signal).expect("a process to signal");
    }

    /// Waits for an exit that the test expects.
    pub fn wait(&mut self) -> ExitStatus {
        self.exit_expected = true;
        eventually(PATIENCE, || !self.is_running());
        self.child.wait().expect("an exit status")
    }

    pub fn stop(&mut self, signal: Signal) -> ExitStatus {
        self.signal(signal);
        self.wait()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let died = !self.exit_expected && !self.is_running();
        // Killing fails only if the process has gone already.
        let _ = self.child.kill();
        let status = self.child.wait().expect("an exit status");
        let log = self.log();
        if thread::panicking() {
            let tail = &log[log.ceil_char_boundary(log.len().saturating_sub(4000))..];
            eprintln!("server ({status}) logged:\n{tail}");
        } else {
            assert!(!died, "the server died ({status}):\n{log}");
            assert!(!log.contains("panicked"), "the server panicked:\n{log}");
        }
    }
}

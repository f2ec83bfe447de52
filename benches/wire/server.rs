//! A server process on loopback, and what the kernel knows about it.

use std::fs;
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::str::FromStr;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::sys::signal::{Signal, kill};
use nix::time::clock_getcpuclockid;
use nix::unistd::Pid;
use tempfile::NamedTempFile;

use crate::client::Client;

pub const OUR_NAME: &str = "shardcached";
const START_TIMEOUT: Duration = Duration::from_secs(20);
const THIS_THREAD: Pid = Pid::from_raw(0);

pub struct Program {
    pub name: &'static str,
    pub path: PathBuf,
}

pub struct Programs {
    pub memcached: Program,
    pub ours: Program,
}

pub struct Server {
    pub name: &'static str,
    pub address: SocketAddr,
    process: Child,
}

/// The command line of a server that takes other flags than memcached's.
#[derive(Clone)]
pub struct Other {
    pub name: &'static str,
    path: PathBuf,
    flags: String,
}

impl FromStr for Other {
    type Err = anyhow::Error;

    fn from_str(command: &str) -> Result<Self> {
        let (path, flags) = command.trim().split_once(char::is_whitespace).unwrap_or_default();
        ensure!(flags.contains("{port}"), "give a program and its flags, with {{port}} in place of the port");
        let name = Path::new(path).file_name().context("no program is named")?.to_string_lossy();
        Ok(Self { name: name.into_owned().leak(), path: path.into(), flags: flags.into() })
    }
}

fn free_address() -> Result<SocketAddr> {
    Ok(TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?)
}

impl Program {
    pub fn start(&self, flags: &str) -> Result<Server> {
        self.start_at(free_address()?, flags)
    }

    pub fn start_at(&self, address: SocketAddr, flags: &str) -> Result<Server> {
        // memcached will not run as root without -u, and both ignore it for other users.
        Server::start(self.name, &self.path, address, &format!("-l 127.0.0.1 -p {{port}} -u root {flags}"))
    }
}

impl Server {
    fn start(name: &'static str, path: &Path, address: SocketAddr, flags: &str) -> Result<Self> {
        let (log, flags) = (NamedTempFile::new()?, flags.replace("{port}", &address.port().to_string()));
        let process = Command::new(path)
            .args(flags.split_whitespace())
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(log.reopen()?)
            .spawn()
            .with_context(|| format!("cannot run {}", path.display()))?;
        let mut server = Self { name, address, process };

        let started = Instant::now();
        while TcpStream::connect(address).is_err() {
            if let Some(status) = server.process.try_wait()? {
                bail!("{name} {flags}: {status}: {}", fs::read_to_string(&log)?.trim());
            }
            ensure!(started.elapsed() < START_TIMEOUT, "{name} {flags} does not listen");
            sleep(Duration::from_millis(10));
        }
        Ok(server)
    }

    pub fn connect(&self) -> Result<Client> {
        Client::connect(self.address).with_context(|| format!("cannot reach {}", self.name))
    }

    pub fn ask_to_stop(&self) -> Result<()> {
        Ok(kill(Pid::from_raw(self.process.id().try_into()?), Signal::SIGTERM)?)
    }

    pub fn exit_status(&mut self) -> Result<Option<ExitStatus>> {
        Ok(self.process.try_wait()?)
    }

    /// User and system time of all threads.
    pub fn cpu_time(&self) -> Result<Duration> {
        let pid = Pid::from_raw(self.process.id().try_into()?);
        Ok(clock_getcpuclockid(pid)?.now()?.into())
    }

    pub fn resident_bytes(&self) -> Result<u64> {
        self.status_bytes("VmRSS:")
    }

    pub fn peak_resident_bytes(&self) -> Result<u64> {
        self.status_bytes("VmHWM:")
    }

    fn status_bytes(&self, field: &str) -> Result<u64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.process.id()))?;
        let line = status.lines().find_map(|line| line.strip_prefix(field));
        let line = line.with_context(|| format!("{} has exited", self.name))?;
        Ok(line.trim_end_matches("kB").trim().parse::<u64>()? * 1024)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // Both fail only if the process is already gone.
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// Gives a server and its client CPUs of their own where the host has enough.
///
/// While this lives, the calling thread runs on the client's CPUs.
pub struct Placement {
    pub shards: usize,
    allowed: CpuSet,
    server: CpuSet,
    client: CpuSet,
}

impl Placement {
    pub fn new(shards: usize) -> Result<Self> {
        let allowed = sched_getaffinity(THIS_THREAD)?;
        let cpus = (0..CpuSet::count()).filter(|&cpu| allowed.is_set(cpu) == Ok(true));
        let (mut server, mut rest) = (CpuSet::new(), CpuSet::new());
        for (rank, cpu) in cpus.enumerate() {
            if rank < shards { server.set(cpu)? } else { rest.set(cpu)? }
        }
        let client = if rest == CpuSet::new() { allowed } else { rest };
        sched_setaffinity(THIS_THREAD, &client)?;
        Ok(Self { shards, allowed, server, client })
    }

    pub fn start(&self, program: &Program, flags: &str) -> Result<Server> {
        self.on_server_cpus(|| program.start(&format!("-t {} {flags}", self.shards)))
    }

    pub fn start_other(&self, Other { name, path, flags }: &Other, memory_mib: u64) -> Result<Server> {
        let flags =
            flags.replace("{threads}", &self.shards.to_string()).replace("{memory}", &memory_mib.to_string());
        self.on_server_cpus(|| Server::start(name, path, free_address()?, &flags))
    }

    fn on_server_cpus(&self, start: impl FnOnce() -> Result<Server>) -> Result<Server> {
        // A child inherits the affinity of the thread that starts it.
        sched_setaffinity(THIS_THREAD, &self.server)?;
        let server = start();
        sched_setaffinity(THIS_THREAD, &self.client)?;
        server
    }
}

impl Drop for Placement {
    fn drop(&mut self) {
        sched_setaffinity(THIS_THREAD, &self.allowed).expect("these CPUs were allowed before");
    }
}

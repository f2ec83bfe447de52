//! Answers what shards ask of the system.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Once, PoisonError};
use std::time::Duration;
use std::{fs, io};

use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::signal::{Signal, kill};
use nix::sys::time::{TimeVal, TimeValLike};
use nix::unistd::Pid;

use super::clock::wall_time;
use super::secrets::InService;
use crate::config::Security;
use crate::observe::stats::Process;
use crate::shard::Host;
use crate::tls::{AuthorityRemovals, Session};

pub struct System {
    listeners: Mutex<Vec<(i32, String)>>,
    secrets: Arc<InService>,
    uses_rings: AtomicBool,
    registered_bytes: AtomicUsize,
    unregistered_notice: Once,
}

impl System {
    pub fn new(listeners: Vec<(i32, String)>, secrets: Arc<InService>) -> Self {
        Self {
            listeners: listeners.into(),
            secrets,
            uses_rings: AtomicBool::new(false),
            registered_bytes: AtomicUsize::new(0),
            unregistered_notice: Once::new(),
        }
    }

    pub fn add_listener(&self, descriptor: i32, name: String) {
        self.listeners.lock().unwrap_or_else(PoisonError::into_inner).push((descriptor, name));
    }

    pub fn set_uses_rings(&self, uses_rings: bool) {
        self.uses_rings.store(uses_rings, Relaxed);
    }

    pub fn add_registered_bytes(&self, bytes: usize) {
        self.registered_bytes.fetch_add(bytes, Relaxed);
        if bytes == 0 {
            self.unregistered_notice.call_once(|| {
                log::info!(
                    "a shard sends its replies from unregistered buffers: \
                     the kernel is too old to send from registered ones, or `ulimit -l` has no room for them"
                );
            });
        }
    }

    pub fn start_tls(&self, security: Security) -> io::Result<Session> {
        let certificates = self.secrets.certificates.as_ref().expect("TLS listeners need -Z");
        Session::new(certificates.server_config(security)).map_err(io::Error::other)
    }

    pub fn authority_removals(&self) -> Option<AuthorityRemovals> {
        self.secrets.certificates.clone().map(AuthorityRemovals::new)
    }

    pub fn io_driver(&self) -> &'static str {
        if self.uses_rings.load(Relaxed) { "io_uring" } else { "epoll" }
    }
}

fn resident_bytes() -> Option<u64> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let size = status.lines().find_map(|line| line.strip_prefix("VmRSS:"))?;
    Some(size.trim_end_matches("kB").trim().parse::<u64>().ok()? << 10)
}

impl Host for Arc<System> {
    fn describe(&self) -> Process {
        let usage = getrusage(UsageWho::RUSAGE_SELF).expect("a process may ask about itself");
        let duration = |time: TimeVal| Duration::from_micros(time.num_microseconds() as u64);
        Process {
            pid: std::process::id(),
            user_time: duration(usage.user_time()),
            system_time: duration(usage.system_time()),
            wall_time: wall_time(),
            resident_bytes: resident_bytes(),
            certificate_expiry: self
                .secrets
                .certificates
                .as_ref()
                .and_then(|certificates| certificates.expiry()),
            has_reload_failed: self.secrets.has_reload_failed(),
            io_driver: self.io_driver(),
            registered_bytes: self.registered_bytes.load(Relaxed),
            listeners: self.listeners.lock().unwrap_or_else(PoisonError::into_inner).clone(),
        }
    }

    fn refresh_certificates(&self) -> Result<(), String> {
        self.secrets.certificates.as_ref().ok_or("TLS not enabled")?.refresh()
    }

    fn shut_down(&self) {
        kill(Pid::this(), Signal::SIGTERM).expect("a process may signal itself");
    }
}

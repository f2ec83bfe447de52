//! What the operator asked for, checked and in plain units.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use crate::access::Account;
use crate::base::flash::Settings;

#[derive(Clone, Debug)]
pub struct Config {
    pub listen: Vec<Listen>,
    /// `None` is off, and 0 takes any free port.
    pub tcp_port: Option<u16>,
    pub udp_port: Option<u16>,
    /// Where to write the ports that have been bound.
    pub port_file: Option<PathBuf>,
    pub unix_socket: Option<PathBuf>,
    pub unix_mask: u32,
    pub backlog: u32,
    pub protocol: Protocol,
    pub connections_max: u32,
    /// Refuse clients beyond `connections_max`, rather than leave them in the backlog.
    pub refuse_when_full: bool,
    pub idle_timeout: Option<Duration>,
    /// `-R`: requests that one connection runs before the others get their turn.
    pub requests_per_round: Option<u32>,

    pub memory_bytes: usize,
    pub item_bytes_max: usize,
    pub evictions: bool,
    pub compression: bool,
    pub cas: bool,
    pub memory_file: Option<PathBuf>,
    /// A saved cache that is more seconds old than this is not loaded. `None` if the flag is not given.
    pub saved_age_max: Option<u32>,
    pub handover: Option<PathBuf>,
    pub warm_from: Option<WarmFrom>,
    pub lock_memory: bool,
    /// `-L`: use huge pages from the first byte, not only once a shard is large.
    pub large_pages: bool,
    pub flash_files: Vec<FlashFile>,
    pub flash_settings: Settings,
    /// The threads that read the flash files if rings cannot.
    pub flash_readers: usize,

    /// `None` leaves the count to the host's CPUs and memory.
    pub shards: Option<usize>,
    pub pinning: Pinning,
    /// `-N`: unless it is 0, a connection goes to the shard of the card's queue that has received it.
    pub napi_ids: u32,
    pub io: Io,
    /// How long a shard polls for work before it sleeps.
    pub spin: Duration,
    pub hot_copies: bool,
    /// Send every request for another partition through its channel, rather than visit.
    pub always_forward: bool,

    pub flush_enabled: bool,
    pub dump_enabled: bool,
    pub shutdown_enabled: bool,
    pub watch_enabled: bool,
    /// The lines that may wait for one watcher, and that a shard gathers before it hands them over.
    pub watcher_buffer_bytes: usize,
    pub worker_buffer_bytes: usize,
    pub track_sizes: bool,
    /// `-D`, which also turns `stats detail` on.
    pub prefix_delimiter: Option<u8>,
    pub metrics: Option<Listen>,

    pub tls: Option<Tls>,
    pub auth_file: Option<PathBuf>,
    pub sasl: bool,
    pub sasl_accounts: Option<SaslAccounts>,
    pub tenants_file: Option<PathBuf>,

    pub user: Option<String>,
    /// Check the flags and the files that they name, and do not serve.
    pub check_only: bool,
    pub daemon: bool,
    pub pid_file: Option<PathBuf>,
    pub core_dumps: bool,
    pub verbosity: u8,
    /// One log line each, for options that were accepted but have no effect here.
    pub notes: Vec<String>,
}

/// One `ext_path`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FlashFile {
    pub path: PathBuf,
    pub bytes: u64,
}

/// One entry of `-l`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Listen {
    /// An address or a host name; `None` is every interface.
    pub host: Option<String>,
    pub port: Option<u16>,
    pub protocol: Option<Protocol>,
    pub security: Option<Security>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    Auto,
    Text,
    Binary,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Security {
    Plain,
    /// TLS, checking clients as `ssl_verify_mode` says.
    Tls,
    /// `btls:`, which asks for no client certificate.
    BasicTls,
    /// `mtls:`, which requires one.
    MutualTls,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Pinning {
    /// Pin when there is one shard for each allowed CPU.
    Auto,
    Cpus(Vec<usize>),
    Off,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Io {
    Auto,
    Uring,
    Epoll,
}

#[derive(Clone, Debug)]
pub struct Tls {
    pub chain_cert: PathBuf,
    pub key: PathBuf,
    pub ca_cert: Option<PathBuf>,
    /// memcached's numbering: 0 none, 1 request, 2 require, 3 once.
    pub verify_mode: u8,
    pub tls13_only: bool,
}

/// The server to fill the cache from. It displays as `HOST:PORT`.
#[derive(Clone, Debug)]
pub struct WarmFrom {
    pub host: String,
    pub port: u16,
    pub bytes_per_second: Option<u64>,
    /// While it is further behind than this, its copies count as missing.
    pub lag_max: Duration,
    pub login_file: Option<PathBuf>,
    /// With this, the connection uses TLS.
    pub tls_ca: Option<PathBuf>,
    pub tls_identity: Option<PathBuf>,
}

impl fmt::Display for WarmFrom {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port, .. } = self;
        if host.contains(':') { write!(out, "[{host}]:{port}") } else { write!(out, "{host}:{port}") }
    }
}

/// Where the environment says that the accounts of `-S` are.
#[derive(Clone, Debug)]
pub enum SaslAccounts {
    /// A file of `user:password` lines.
    File(PathBuf),
    /// One user, and a file that holds nothing but the password.
    PasswordFile {
        user: Vec<u8>,
        path: PathBuf,
    },
    Given(Vec<Account>),
}

pub const SHARDS_MAX: usize = 1024;

impl Config {
    /// What separates the parts of a key.
    pub fn delimiter(&self) -> u8 {
        self.prefix_delimiter.unwrap_or(b':')
    }
}

impl Default for Config {
    fn default() -> Self {
        Self {
            listen: Vec::new(),
            tcp_port: Some(11211),
            udp_port: None,
            port_file: None,
            unix_socket: None,
            unix_mask: 0o700,
            backlog: 1024,
            protocol: Protocol::Auto,
            connections_max: 1024,
            refuse_when_full: true,
            idle_timeout: None,
            requests_per_round: None,
            memory_bytes: 64 << 20,
            item_bytes_max: 1 << 20,
            evictions: true,
            compression: true,
            cas: true,
            memory_file: None,
            saved_age_max: None,
            handover: None,
            warm_from: None,
            lock_memory: false,
            large_pages: false,
            flash_files: Vec::new(),
            flash_settings: Settings::default(),
            flash_readers: 8,
            shards: None,
            pinning: Pinning::Auto,
            napi_ids: 0,
            io: Io::Auto,
            spin: Duration::ZERO,
            hot_copies: true,
            always_forward: false,
            flush_enabled: true,
            dump_enabled: true,
            shutdown_enabled: false,
            watch_enabled: true,
            watcher_buffer_bytes: 256 << 10,
            worker_buffer_bytes: 64 << 10,
            track_sizes: false,
            prefix_delimiter: None,
            metrics: None,
            tls: None,
            auth_file: None,
            sasl: false,
            sasl_accounts: None,
            tenants_file: None,
            user: None,
            check_only: false,
            daemon: false,
            pid_file: None,
            core_dumps: false,
            verbosity: 0,
            notes: Vec::new(),
        }
    }
}

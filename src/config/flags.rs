//! The command line, in every form that memcached's `getopt_long` takes.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::{OsStringValueParser, TypedValueParser};
use clap::{CommandFactory, FromArgMatches, Parser};

use super::extended::NO_SLABS;
use super::failure::Failure;
use super::settings::{Config, Pinning, SHARDS_MAX, WarmFrom};
use super::values::{self, INT_MAX, number};
use super::{checks, environment, extended, listen, manual};

const NETWORK: &str = "Network";
const MEMORY: &str = "Memory";
const WARM: &str = "Staying warm";
const SHARDS: &str = "Shards";
const SECURITY: &str = "Security";
const PROCESS: &str = "Process and monitoring";
const IGNORED: &str = "Accepted for memcached's sake, without effect";

const VERSION: &str = concat!("shardcached ", env!("CARGO_PKG_VERSION"), " (memcached protocol 1.6.45)");
const LICENSE: &str = "shardcached shares no code with memcached or libevent, so their licenses do not apply.\n\
    `cargo tree --format '{p} {l}'` in its source lists the license of every library it is built from.";

// Test harnesses search this text for features, so it must not name a refused option.
const EXTENDED_HELP: &str = "\
Options of -o:
  idle_timeout=SECONDS  Close connections that stay idle this long [default: 0, never]
  maxconns_fast         Refuse clients beyond -c with an error [default]
  no_maxconns_fast      Leave clients beyond -c waiting; no_modern does the same
  track_sizes           Count items by size, for `stats sizes`
  ext_path=FILE:SIZE    A file for values when RAM is full, of a size such as 64G; repeatable
  ext_item_size=BYTES   Smaller items stay in RAM [default: 512]
  ext_item_age=SECONDS  Move values that are idle this long even if RAM has room [default: never]
  ext_max_frag=SHARE    Compact an extent if at most this share of it is live [default: 0.8]
  ext_recache_rate=N    Bring values back to RAM: 0 never, 1 at any read [default: if read often]
  ext_threads=N         Threads that read flash if io_uring cannot [default and least: 8]
  ssl_chain_cert=FILE   Certificate chain, in PEM
  ssl_key=FILE          Private key, in PEM or DER [default: in the chain's file]
  ssl_ca_cert=FILE      Authorities that sign client certificates, in PEM
  ssl_verify_mode=N     Client certificates: 0 none, 1 request, 2 or 3 require [default: 0]
  ssl_min_version=N     2 for TLS 1.2, 3 for TLS 1.3 [default: 2]
memcached's options for tuning slabs, the LRU, the hash table and buffers are accepted without effect.";

// Values stay text until the last of a repeated flag is known, and so that each mistake gets
// memcached's exit code.
#[derive(Parser)]
#[command(name = "shardcached", about, after_help = EXTENDED_HELP, max_term_width = 110)]
#[command(infer_long_args = true, args_override_self = true, disable_help_flag = true)]
struct Flags {
    /// TCP port; 0 turns TCP off, and -1 takes a free port [default: 11211]
    #[arg(short = 'p', long, value_name = "PORT", help_heading = NETWORK)]
    port: Option<String>,
    #[arg(short = 'l', long, value_name = "ADDR,...", help_heading = NETWORK)]
    #[arg(help = "Addresses or host names, each as [notls:|btls:|mtls:][proto[ascii|binary]:]HOST[:PORT] \
                  [default: every interface]")]
    listen: Vec<String>,
    /// UDP port [default: 0, off]
    #[arg(short = 'U', long, value_name = "PORT", help_heading = NETWORK)]
    udp_port: Option<String>,
    /// Listen on this Unix socket instead of the network
    #[arg(short = 's', long, value_name = "FILE", value_parser = path(), help_heading = NETWORK)]
    unix_socket: Option<PathBuf>,
    /// Permissions of the Unix socket, in octal [default: 700]
    #[arg(short = 'a', long, value_name = "MASK", help_heading = NETWORK)]
    unix_mask: Option<String>,
    /// Most connections at once [default: 1024]
    #[arg(short = 'c', long, value_name = "N", help_heading = NETWORK)]
    conn_limit: Option<String>,
    /// Length of the queue of new connections [default: 1024]
    #[arg(short = 'b', long, value_name = "N", help_heading = NETWORK)]
    listen_backlog: Option<String>,
    /// auto, ascii or binary [default: auto]
    #[arg(short = 'B', long, value_name = "NAME", help_heading = NETWORK)]
    protocol: Option<String>,
    /// Requests of one connection before the others get a turn [default: 256 keys]
    #[arg(short = 'R', long, value_name = "N", help_heading = NETWORK)]
    max_reqs_per_event: Option<String>,

    /// Memory for items and their index [default: 64]
    #[arg(short = 'm', long, value_name = "MEGABYTES", help_heading = MEMORY)]
    memory_limit: Option<String>,
    /// Largest item, from 1k to 1024m and at most half of -m [default: 1m]
    #[arg(short = 'I', long, value_name = "SIZE", help_heading = MEMORY)]
    max_item_size: Option<String>,
    /// Answer with an error when memory is full, instead of evicting
    #[arg(short = 'M', long, help_heading = MEMORY)]
    disable_evictions: bool,
    /// Do not compress cold values when memory is nearly full
    #[arg(long, help_heading = MEMORY)]
    no_compression: bool,
    /// Turn CAS values off
    #[arg(short = 'C', long, help_heading = MEMORY)]
    disable_cas: bool,
    /// Save the cache here when stopping, and load it when starting
    #[arg(short = 'e', long, value_name = "FILE", value_parser = path(), help_heading = MEMORY)]
    memory_file: Option<PathBuf>,
    /// Keep memory out of swap
    #[arg(short = 'k', long, help_heading = MEMORY)]
    lock_memory: bool,
    /// Use huge pages even while the cache is small
    #[arg(short = 'L', long, help_heading = MEMORY)]
    enable_largepages: bool,

    /// Start empty if the cache that -e saved is older than this [default: 3600]
    #[arg(long, value_name = "SECONDS", help_heading = WARM)]
    max_saved_age: Option<String>,
    /// Take the clients and the cache over from the server at this Unix socket, and wait there for the next
    #[arg(long, value_name = "SOCKET", value_parser = path(), help_heading = WARM)]
    handover: Option<PathBuf>,
    /// Copy the items of this shardcached or memcached while serving, and follow its changes
    #[arg(long, value_name = "HOST:PORT", help_heading = WARM)]
    warm_from: Option<String>,
    /// Copy at most this much a second [default: 0, no limit]
    #[arg(long, value_name = "MEGABYTES", help_heading = WARM)]
    warm_rate: Option<String>,
    /// Answer misses for the copies while they are further behind than this [default: 5]
    #[arg(long, value_name = "SECONDS", help_heading = WARM)]
    warm_max_lag: Option<String>,
    /// Log in there with the first user:password line of this file
    #[arg(long, value_name = "FILE", value_parser = path(), help_heading = WARM)]
    warm_login: Option<PathBuf>,
    /// Connect there with TLS, and trust the authorities in this PEM file
    #[arg(long, value_name = "FILE", value_parser = path(), help_heading = WARM)]
    warm_tls_ca: Option<PathBuf>,
    /// Show it the certificate chain in this PEM file, which also has the key
    #[arg(long, value_name = "FILE", value_parser = path(), help_heading = WARM)]
    warm_tls_cert: Option<PathBuf>,

    /// Shards, each a thread [default: one for each usable CPU]
    #[arg(short = 't', long, alias = "t", value_name = "N", help_heading = SHARDS)]
    threads: Option<String>,
    /// Pin shards to these CPUs, such as 0-3,8
    #[arg(long, value_name = "LIST", overrides_with = "no_pin", help_heading = SHARDS)]
    cpus: Option<String>,
    /// Never pin shards to CPUs
    #[arg(long, help_heading = SHARDS)]
    no_pin: bool,
    /// auto, uring or epoll [default: auto]
    #[arg(long, value_name = "DRIVER", help_heading = SHARDS)]
    io: Option<String>,
    /// Poll for work this long before sleeping [default: 0]
    #[arg(long, value_name = "MICROSECONDS", help_heading = SHARDS)]
    spin: Option<String>,
    /// Give each of the network card's N receive queues a shard, which gets its connections
    #[arg(short = 'N', long, alias = "napi_ids", value_name = "N", help_heading = SHARDS)]
    napi_ids: Option<String>,
    /// Read even the hottest keys inside their partition, and keep no hot table
    #[arg(long, help_heading = SHARDS)]
    no_hot_copies: bool,
    /// Send every request for another shard's key to that shard, rather than run it on the spot
    #[arg(long, help_heading = SHARDS)]
    always_forward: bool,

    /// Require a login on the text protocols, from this file of user:password lines
    #[arg(short = 'Y', long, value_name = "FILE", value_parser = path(), help_heading = SECURITY)]
    auth_file: Option<PathBuf>,
    /// Require SASL PLAIN on the binary protocol, from the file of MEMCACHED_SASL_PWDB or -Y
    #[arg(short = 'S', long, help_heading = SECURITY)]
    enable_sasl: bool,
    /// Use TLS, set up by the ssl_* options of -o
    #[arg(short = 'Z', long, help_heading = SECURITY)]
    enable_ssl: bool,
    /// Give each tenant of this TOML file its own keys, rights and share of the memory
    #[arg(long, value_name = "FILE", value_parser = path(), help_heading = SECURITY)]
    tenants: Option<PathBuf>,
    /// Refuse flush_all, delete_prefix, close_client and a lower cache_memlimit
    #[arg(short = 'F', long, help_heading = SECURITY)]
    disable_flush_all: bool,
    /// Refuse the commands that show keys: dumps, replicate and watch
    #[arg(short = 'X', long, help_heading = SECURITY)]
    disable_dumping: bool,
    /// Refuse the watch command
    #[arg(short = 'W', long, help_heading = SECURITY)]
    disable_watch: bool,
    /// Allow the shutdown command
    #[arg(short = 'A', long, help_heading = SECURITY)]
    enable_shutdown: bool,

    /// Become this user, if started as root
    #[arg(short = 'u', long, value_name = "USER", help_heading = PROCESS)]
    user: Option<String>,
    /// Go to the background once ready to serve
    #[arg(short = 'd', long, help_heading = PROCESS)]
    daemon: bool,
    /// Write the process id here
    #[arg(short = 'P', long, value_name = "FILE", value_parser = path(), help_heading = PROCESS)]
    pidfile: Option<PathBuf>,
    /// Raise the size limit of core files
    #[arg(short = 'r', long, help_heading = PROCESS)]
    enable_coredumps: bool,
    /// Serve /metrics for Prometheus, /healthz and /readyz
    #[arg(long, value_name = "ADDR:PORT", help_heading = PROCESS)]
    metrics: Option<String>,
    /// Count requests by key prefix, which ends at this character, for `stats detail dump`
    #[arg(short = 'D', value_name = "CHAR", help_heading = PROCESS)]
    delimiter: Option<String>,
    /// Log more; -vv for more still
    #[arg(short = 'v', long, value_name = "N", help_heading = PROCESS)]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "1")]
    verbose: Vec<String>,
    /// The options listed at the end, comma separated
    #[arg(short = 'o', long, value_name = "OPTION,...", help_heading = PROCESS)]
    extended: Vec<String>,
    /// Check the flags and the files that they name, and exit without binding anything
    #[arg(long, help_heading = PROCESS)]
    check_config: bool,
    /// Print the manual page or a shell's completions: man, bash, zsh or fish
    #[arg(long, value_name = "KIND", help_heading = PROCESS)]
    generate: Option<String>,
    /// Print this help
    #[arg(short = 'h', long, alias = "h", help_heading = PROCESS)]
    help: bool,
    /// Print the version
    #[arg(short = 'V', long, help_heading = PROCESS)]
    version: bool,
    /// Print a notice about licenses
    #[arg(short = 'i', long, help_heading = PROCESS)]
    license: bool,

    /// There are no slabs
    #[arg(short = 'f', long, value_name = "N", help_heading = IGNORED)]
    slab_growth_factor: Option<String>,
    /// There are no slabs
    #[arg(short = 'n', long, value_name = "N", help_heading = IGNORED)]
    slab_min_size: Option<String>,

    #[arg(hide = true)]
    stray_words: Vec<OsString>,
}

fn path() -> impl TypedValueParser<Value = PathBuf> {
    OsStringValueParser::new().try_map(values::path)
}

/// `args` starts with the name of the program.
pub fn parse(args: impl IntoIterator<Item = OsString>) -> Result<Config, Failure> {
    let args: Vec<_> = args.into_iter().collect();
    // First, because other messages quote the argument that they are about.
    if args.iter().any(|arg| arg.to_string_lossy().contains("-----BEGIN")) {
        return Err(Failure::invalid(
            "an argument holds the text of a key or a certificate; give the path of its file",
        ));
    }
    // getopt gives a flag the next word whatever it looks like, as in `-D -`.
    let mut command = Flags::command().mut_args(|arg| {
        let takes_next =
            arg.get_action().takes_values() && !arg.is_positional() && !arg.is_require_equals_set();
        arg.allow_hyphen_values(takes_next)
    });
    let flags = command
        .try_get_matches_from_mut(args)
        .and_then(|matches| Flags::from_arg_matches(&matches))
        .map_err(|error| {
            let text = error.to_string();
            let cause = text.lines().next().unwrap_or_default().trim_start_matches("error: ");
            Failure::invalid(format!("{cause}; see --help"))
        })?;
    if flags.help {
        Err(Failure::answer(command.render_help().to_string().trim_end()))
    } else if flags.version {
        Err(Failure::answer(VERSION))
    } else if flags.license {
        Err(Failure::answer(LICENSE))
    } else if let Some(kind) = &flags.generate {
        Err(Failure::answer(manual::generate(kind, Flags::command(), EXTENDED_HELP)?))
    } else {
        flags.into_config()
    }
}

fn given<T>(text: &Option<String>, read: impl Fn(&str) -> Result<T, Failure>) -> Result<Option<T>, Failure> {
    text.as_deref().map(read).transpose()
}

impl Flags {
    fn into_config(self) -> Result<Config, Failure> {
        let default = Config::default();
        let mut notes = self.notes();
        let warm_from = self.warm_from(&mut notes)?;
        let udp_port = given(&self.udp_port, |text| values::port("-U", text))?.unwrap_or(default.udp_port);
        // As in memcached, -U alone moves the TCP port too.
        let tcp_port_default = udp_port.or(default.tcp_port);
        let mut config = Config {
            listen: listen::parse(&self.listen, &mut notes)?,
            tcp_port: given(&self.port, |text| values::port("-p", text))?.unwrap_or(tcp_port_default),
            udp_port,
            unix_socket: self.unix_socket,
            unix_mask: given(&self.unix_mask, values::unix_mask)?.unwrap_or(default.unix_mask),
            backlog: given(&self.listen_backlog, |text| number("-b", text, 0..=INT_MAX))?
                .unwrap_or(default.backlog),
            connections_max: given(&self.conn_limit, |text| number("-c", text, 1..=INT_MAX))?
                .unwrap_or(default.connections_max),
            requests_per_round: given(&self.max_reqs_per_event, |text| number("-R", text, 1..=INT_MAX))?,
            memory_bytes: given(&self.memory_limit, values::memory_bytes)?.unwrap_or(default.memory_bytes),
            item_bytes_max: given(&self.max_item_size, values::item_bytes)?.unwrap_or(default.item_bytes_max),
            evictions: !self.disable_evictions,
            compression: !self.no_compression,
            cas: !self.disable_cas,
            memory_file: self.memory_file,
            saved_age_max: given(&self.max_saved_age, |text| number("--max-saved-age", text, 0..=u32::MAX))?,
            handover: self.handover,
            warm_from,
            lock_memory: self.lock_memory,
            large_pages: self.enable_largepages,
            shards: given(&self.threads, |text| number("-t", text, 1..=SHARDS_MAX))?,
            pinning: match given(&self.cpus, values::cpus)? {
                Some(cpus) => Pinning::Cpus(cpus),
                None if self.no_pin => Pinning::Off,
                None => Pinning::Auto,
            },
            napi_ids: given(&self.napi_ids, |text| number("-N", text, 0..=INT_MAX))?.unwrap_or(0),
            io: given(&self.io, values::io)?.unwrap_or(default.io),
            spin: given(&self.spin, |text| number("--spin", text, 0..=1_000_000))?
                .map_or(default.spin, Duration::from_micros),
            hot_copies: !self.no_hot_copies,
            always_forward: self.always_forward,
            flush_enabled: !self.disable_flush_all,
            dump_enabled: !self.disable_dumping,
            shutdown_enabled: self.enable_shutdown,
            watch_enabled: !self.disable_watch,
            prefix_delimiter: given(&self.delimiter, values::delimiter)?,
            metrics: given(&self.metrics, values::metrics_address)?,
            auth_file: self.auth_file,
            sasl: self.enable_sasl,
            tenants_file: self.tenants,
            user: self.user.map(|user| user.trim().to_owned()),
            check_only: self.check_config,
            daemon: self.daemon,
            pid_file: self.pidfile,
            core_dumps: self.enable_coredumps,
            verbosity: self.verbose.iter().try_fold(0u8, |level, text| {
                number("--verbose", text, 0..=u8::MAX).map(|more| level.saturating_add(more))
            })?,
            notes,
            ..default
        };
        extended::apply(&self.extended, self.enable_ssl, &mut config)?;
        environment::apply(&mut config)?;
        checks::reconcile(&mut config, given(&self.protocol, values::protocol)?).map_err(|mut failure| {
            if config.sasl && !self.enable_sasl {
                failure.message += " (the password in the environment implies -S)";
            }
            failure
        })?;
        Ok(config)
    }

    fn warm_from(&self, notes: &mut Vec<String>) -> Result<Option<WarmFrom>, Failure> {
        let rate = given(&self.warm_rate, |text| number("--warm-rate", text, 0..=1_000_000_u64))?;
        let lag = given(&self.warm_max_lag, |text| number("--warm-max-lag", text, 1..=u32::MAX))?;
        let (login_file, tls_ca, tls_identity) =
            (self.warm_login.clone(), self.warm_tls_ca.clone(), self.warm_tls_cert.clone());
        if tls_identity.is_some() && tls_ca.is_none() {
            return Err(Failure::usage("--warm-tls-cert needs --warm-tls-ca"));
        }
        let Some((host, port)) = given(&self.warm_from, values::source_address)? else {
            if rate.is_some() || lag.is_some() || login_file.is_some() || tls_ca.is_some() {
                notes.push("the --warm-* flags have no effect without --warm-from".into());
            }
            return Ok(None);
        };
        let bytes_per_second = rate.filter(|&rate| rate > 0).map(|rate| rate * 1_000_000);
        let lag_max = Duration::from_secs(lag.unwrap_or(5).into());
        Ok(Some(WarmFrom { host, port, bytes_per_second, lag_max, login_file, tls_ca, tls_identity }))
    }

    fn notes(&self) -> Vec<String> {
        let without_effect = [
            (self.slab_growth_factor.is_some(), "-f", NO_SLABS),
            (self.slab_min_size.is_some(), "-n", NO_SLABS),
        ];
        let flags = without_effect.into_iter().filter(|(given, ..)| *given);
        let words = self.stray_words.iter().filter(|word| !word.is_empty());
        flags
            .map(|(_, flag, why)| format!("{flag} has no effect: {why}"))
            .chain(words.map(|word| format!("ignoring {word:?}, which belongs to no flag")))
            .collect()
    }
}

//! The server as a process: starting, stopping, and running where little is allowed.

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, TcpListener, UdpSocket};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::{fs, thread};

use nix::sys::signal::kill;
use nix::unistd::{Pid, Uid, getsid};
use seccompiler::{SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompRule};

use crate::sandbox::{refusing, refusing_if};
use crate::support::{
    Client, Clock, PATIENCE, Port, Server, Signal, drivers, eventually, in_parallel, on_each_driver, program,
    skip,
};
use crate::{noise, numbered, on_each_server};

const NOBODY: u32 = 65534;

/// Enough connections and keys to reach many shards, with values that outgrow a reply buffer.
fn assert_serves(server: &Server) {
    let mut clients = [(); 8].map(|()| server.client());
    for (index, key) in numbered("k", 128).iter().enumerate() {
        let value = noise(index * 1000);
        clients[index % 8].set(key, &value);
        assert!(clients[(index + 1) % 8].get(key) == Some(value), "{key}");
    }
}

fn driver_of(server: &Server) -> String {
    server.client().stats_of("settings").text("io_driver").to_owned()
}

#[test]
fn stopping_signals_exit_cleanly_with_clients_connected() {
    for signal in [Signal::SIGTERM, Signal::SIGINT, Signal::SIGUSR1] {
        on_each_server(&[], |server| {
            let mut client = server.client();
            client.set("k", "v");
            client.send("set unfinished 0 0 100\r\nhalf");
            assert_eq!(server.stop(signal).code(), Some(0), "{signal}");
            assert_eq!(client.read_until_closed(), b"");
        });
    }
}

#[test]
fn a_hangup_signal_is_survived() {
    on_each_server(&[], |server| {
        server.signal(Signal::SIGHUP);
        assert_serves(server);
        assert_eq!(server.stop(Signal::SIGTERM).code(), Some(0));
    });
}

#[test]
fn a_killed_server_can_be_replaced_at_once() {
    on_each_driver(|io| {
        let port = Port::reserve();
        for _ in 0..3 {
            let mut server = Server::start(&["--io", io, "-t", "2", "-l", &format!("127.0.0.1:{port}")]);
            let mut client = Client::connect(port.address());
            assert_eq!(client.store("add", "k", 0, "v"), "STORED");
            server.stop(Signal::SIGKILL);
        }
    });
}

#[test]
fn the_start_up_line_and_settings_name_the_driver() {
    on_each_driver(|io| {
        let server = Server::start(&["--io", io, "-t", "3"]);
        let driver = if io == "uring" { "io_uring" } else { "epoll" };
        assert_eq!(driver_of(&server), driver);
        let facts = [&server.address().to_string(), "3 shards", driver];
        eventually(PATIENCE, || {
            server.log().lines().any(|line| facts.iter().all(|fact| line.contains(fact)))
        });
    });
}

/// Kills a daemon, which is no child of the test, if the test fails before stopping it.
struct Daemon(Pid);

impl Drop for Daemon {
    fn drop(&mut self) {
        if thread::panicking() {
            let _ = kill(self.0, Signal::SIGKILL);
        }
    }
}

#[test]
fn a_daemon_detaches_and_keeps_a_pid_file() {
    on_each_driver(|io| {
        let directory = tempfile::tempdir().unwrap();
        let pid_file = directory.path().join("cache.pid");
        let mut launcher = Server::spawn(&["--io", io, "-t", "2", "-d", "-P", pid_file.to_str().unwrap()]);
        let read_pid = || fs::read_to_string(&pid_file).ok()?.trim().parse().ok();
        eventually(PATIENCE, || read_pid().is_some());
        let daemon = Daemon(Pid::from_raw(read_pid().unwrap()));
        assert_eq!(launcher.wait().code(), Some(0));
        assert_eq!(launcher.client().stat("pid"), daemon.0.as_raw() as u64);
        assert_ne!(getsid(Some(daemon.0)).unwrap(), getsid(None).unwrap());
        assert_serves(&launcher);
        kill(daemon.0, Signal::SIGTERM).unwrap();
        eventually(PATIENCE, || !pid_file.exists());
    });
}

#[test]
fn a_daemon_starts_where_there_is_no_dev_null() {
    // Nothing else is opened for both reading and writing.
    let flags = (libc::O_RDWR | libc::O_CLOEXEC) as u64;
    let is_null = SeccompCondition::new(2, SeccompCmpArgLen::Dword, SeccompCmpOp::Eq, flags).unwrap();
    let rules = vec![SeccompRule::new(vec![is_null]).unwrap()];
    let mut launcher =
        refusing_if(libc::SYS_openat, rules, libc::ENOENT, || Server::spawn(&["-t", "2", "-d"]));
    assert_eq!(launcher.wait().code(), Some(0));
    let daemon = Daemon(Pid::from_raw(launcher.client().stat("pid") as i32));
    assert!(launcher.log().contains("/dev/null"));
    kill(daemon.0, Signal::SIGTERM).unwrap();
}

#[test]
fn free_ports_are_taken_and_written_to_the_port_file() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("ports");
    let mut command = Command::new(program());
    command
        .args(["-t", "2", "-l", "127.0.0.1", "-p", "-1", "-U", "-1"])
        .env("MEMCACHED_PORT_FILENAME", &path);
    let _server = Server::spawn_exactly(&mut command, Port::reserve());
    eventually(PATIENCE, || path.exists());
    let text = fs::read_to_string(&path).unwrap();
    let port = |line: usize, label: &str| -> u16 {
        text.lines().nth(line).and_then(|line| line.strip_prefix(label)).expect(&text).parse().unwrap()
    };
    let mut client = Client::connect((Ipv4Addr::LOCALHOST, port(0, "TCP INET: ")).into());
    assert_eq!(client.stats_of("settings").text("tcpport"), "-1");
    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    socket
        .send_to(b"\0\0\0\0\0\x01\0\0set k 0 0 1\r\nv\r\n", (Ipv4Addr::LOCALHOST, port(1, "UDP INET: ")))
        .unwrap();
    eventually(PATIENCE, || client.get("k").is_some());
}

#[test]
fn an_unwritable_pid_file_is_only_a_warning() {
    on_each_server(&["-P", "/nonexistent/cache.pid"], |server| {
        assert_serves(server);
        assert!(server.log().contains("/nonexistent/cache.pid"));
    });
}

#[test]
fn a_failed_start_names_its_cause_and_exits_as_memcached_does() {
    let occupant = TcpListener::bind("127.0.0.1:0").unwrap();
    let taken = occupant.local_addr().unwrap().to_string();
    let cases = [
        (&["-l", &taken][..], 71, "in use"),
        (&["-o", "no_such_option"], 1, "no_such_option"),
        (&["-m", "16", "-I", "12m"], 64, "item"),
    ];
    let as_root = Uid::effective().is_root().then_some((&["-u", "no-such-user"][..], 67, "no-such-user"));
    if as_root.is_none() {
        skip("-u, which only root heeds");
    }
    for (args, code, cause) in cases.into_iter().chain(as_root) {
        let mut server = Server::spawn(args);
        assert_eq!(server.wait().code(), Some(code), "{args:?}");
        assert!(server.log().to_lowercase().contains(cause), "{args:?}");
    }
}

#[test]
fn it_runs_under_the_name_memcached() {
    let directory = tempfile::tempdir().unwrap();
    let alias = directory.path().join("memcached");
    symlink(program(), &alias).unwrap();
    on_each_driver(|io| {
        let server = Server::start_with(Command::new(&alias).args(["--io", io, "-t", "2"]));
        assert_serves(&server);
        // Liveness probes look for this name.
        assert_eq!(fs::read_to_string(format!("/proc/{}/comm", server.pid())).unwrap(), "memcached\n");
    });
}

/// A command that runs the server without privileges, from a copy that any user can reach.
fn unprivileged(directory: &Path, memlock_kib: u64) -> Command {
    let copy = directory.join("shardcached");
    fs::set_permissions(directory, fs::Permissions::from_mode(0o755)).unwrap();
    // Written by another process, so that no fork in this one holds the copy open for writing.
    assert!(Command::new("cp").arg("-p").arg(program()).arg(&copy).status().unwrap().success());
    let mut command = Command::new("sh");
    command.arg("-c").arg(format!(r#"ulimit -l {memlock_kib} && exec "$0" "$@""#)).arg(copy);
    if Uid::effective().is_root() {
        command.uid(NOBODY).gid(NOBODY);
    }
    command
}

#[test]
fn it_serves_unprivileged_with_little_lockable_memory() {
    for (memlock_kib, shards) in [(64, "2"), (8 << 10, "64")] {
        let directory = tempfile::tempdir().unwrap();
        let mut command = unprivileged(directory.path(), memlock_kib);
        let server = Server::start_with(command.args(["-m", "256", "-t", shards]));
        assert_serves(&server);
        assert_eq!(server.client().stats().text("threads"), shards);
    }
}

#[test]
fn it_falls_back_to_epoll_where_io_uring_is_refused() {
    for errno in [libc::EPERM, libc::ENOSYS] {
        let server = refusing(libc::SYS_io_uring_setup, errno, || Server::start(&["-t", "3"]));
        assert_eq!(driver_of(&server), "epoll");
        assert_serves(&server);
        assert!(server.log().contains("io_uring"), "the log does not say why");
    }
}

#[test]
fn insisting_on_a_refused_io_uring_stops_the_start() {
    let mut server = refusing(libc::SYS_io_uring_setup, libc::EPERM, || Server::spawn(&["--io", "uring"]));
    assert!(server.wait().code().is_some_and(|code| code != 0));
    assert!(server.log().contains("io_uring"));
}

#[test]
fn where_pinning_is_refused_only_cpus_stops_the_start() {
    let cpus = core_affinity::get_core_ids().unwrap();
    on_each_driver(|io| {
        let args = ["--io", io, "-t", &cpus.len().to_string()];
        let server = refusing(libc::SYS_sched_setaffinity, libc::EACCES, || Server::start(&args));
        assert_serves(&server);
        eventually(PATIENCE, || server.log().contains("(not pinned)"));
        assert!(server.log().contains("running unpinned"));
    });
    let args = ["--cpus", &cpus[0].id.to_string()];
    let mut server = refusing(libc::SYS_sched_setaffinity, libc::EACCES, || Server::spawn(&args));
    assert_eq!(server.wait().code(), Some(71));
    assert!(server.log().contains("--cpus: the system refuses to pin"));
}

/// The CPUs that each shard's thread may run on, as the kernel lists them.
fn cpus_of_shards(server: &Server) -> Vec<String> {
    let threads = fs::read_dir(format!("/proc/{}/task", server.pid())).unwrap().flatten();
    let statuses = threads.map(|thread| fs::read_to_string(thread.path().join("status")).unwrap());
    let cpus = |status: String| {
        status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:\t")).unwrap().to_owned()
    };
    statuses.filter(|status| status.starts_with("Name:\tshard-")).map(cpus).collect()
}

#[test]
fn a_shard_for_each_cpu_is_pinned_to_its_own_and_reaches_all_others() {
    const PASSES: usize = 5;
    let cpus: BTreeSet<_> =
        core_affinity::get_core_ids().unwrap().iter().map(|cpu| cpu.id.to_string()).collect();
    let counters = numbered("counter", 8 * cpus.len());
    on_each_driver(|io| {
        // A shard considers leaving its CPU when a second has passed. Only in a release build does one pass here.
        let server = &Server::start_on(Clock::held(), &["--io", io, "-v", "-t", &cpus.len().to_string()]);
        eventually(PATIENCE, || server.log().contains("listening on"));
        assert!(server.log().contains("pinned") && !server.log().contains("not pinned"), "{}", server.log());
        eventually(PATIENCE, || {
            let (lists, log) = (cpus_of_shards(server), server.log());
            cpus.iter().all(|cpu| lists.contains(cpu) || log.contains(&format!("a shard leaves CPU {cpu},")))
        });
        server.client().set_all(counters.iter().map(|key| (key.clone(), "0")));
        in_parallel(cpus.len(), |_| {
            let mut client = server.client();
            let pass: String = counters.iter().map(|key| format!("incr {key} 1 noreply\r\n")).collect();
            client.send(pass.repeat(PASSES));
            assert_eq!(client.line("mn"), "MN");
        });
        let total = (PASSES * cpus.len()).to_string().into_bytes();
        let expected: Vec<_> = counters.iter().map(|key| (key.clone(), total.clone())).collect();
        assert_eq!(server.client().get_many(&counters), expected);
    });
}

#[test]
fn a_shard_that_has_to_share_its_cpu_is_unpinned() {
    let cpus = core_affinity::get_core_ids().unwrap();
    let [first, _, ..] = cpus[..] else { return skip("unpinning, with one CPU") };
    let server = Server::start(&["-t", &cpus.len().to_string()]);
    let (mut client, running) = (server.client(), Arc::new(()));
    let test = Arc::downgrade(&running);
    thread::spawn(move || {
        assert!(core_affinity::set_for_current(first));
        while test.strong_count() > 0 {
            std::hint::spin_loop();
        }
    });
    eventually(PATIENCE, || {
        client.set_all(numbered("key", 50_000).into_iter().map(|key| (key, "")));
        cpus_of_shards(&server).iter().any(|list| list.parse::<usize>().is_err())
    });
}

/// `isolcpus=` and systemd's `CPUAffinity=` leave the reserved CPUs out of the mask that a service inherits.
#[test]
fn cpus_may_lie_outside_the_inherited_mask() {
    let cpus = core_affinity::get_core_ids().unwrap();
    let (inherited, reserved) = (cpus[0], cpus[cpus.len() - 1].id);
    let listed = BTreeSet::from([inherited.id, reserved].map(|cpu| cpu.to_string()));
    in_parallel(1, |_| {
        assert!(core_affinity::set_for_current(inherited));
        let server = Server::start(&["-t", "2", "--cpus", &format!("{reserved},{}", inherited.id)]);
        assert_eq!(BTreeSet::from_iter(cpus_of_shards(&server)), listed);
        let main_thread = fs::read_to_string(format!("/proc/{}/status", server.pid())).unwrap();
        assert!(main_thread.contains(&format!("Cpus_allowed_list:\t{}\n", inherited.id)));
    });
}

/// Listing the CPUs in sysfs for each shard would make the start quadratic in their number.
#[test]
fn shards_are_pinned_without_reading_the_topology() {
    let cpu = core_affinity::get_core_ids().unwrap().last().unwrap().id.to_string();
    on_each_driver(|io| {
        let began = std::time::Instant::now();
        let [server, unpinned] =
            [&format!("--cpus={cpu}"), "--no-pin"].map(|flag| Server::start(&["--io", io, "-t", "8", flag]));
        let reads = |server: &Server| -> u64 {
            let counts = fs::read_to_string(format!("/proc/{}/io", server.pid())).unwrap();
            counts.lines().find_map(|line| line.strip_prefix("syscr: ")).unwrap().parse().unwrap()
        };
        let (pinned_reads, unpinned_reads) = (reads(&server), reads(&unpinned));
        // Each shard also reads its own load, whenever a new second has begun.
        let load_reads = 8 * (began.elapsed().as_secs() + 1);
        assert!(pinned_reads < unpinned_reads + 8 + load_reads, "{pinned_reads} against {unpinned_reads}");
        let shards = cpus_of_shards(&server);
        assert!(shards.len() >= 8 && shards.iter().all(|allowed| *allowed == cpu), "{shards:?}");
    });
}

/// As in a container that has used up its CPU quota.
#[test]
#[ignore = "needs strace"]
fn a_shard_that_is_descheduled_while_it_starts_still_serves() {
    let mut command = Command::new("strace");
    command.args([
        "-Df",
        "-o/dev/null",
        "-etrace=io_uring_enter",
        "-einject=io_uring_enter:delay_exit=150ms",
    ]);
    let server = Server::start_with(command.arg(program()).args(["-t", "1"]));
    assert_eq!(server.client().line("mn"), "MN");
}

#[test]
fn io_uring_is_chosen_where_the_host_allows_it() {
    let expected = if drivers().contains(&"uring") { "io_uring" } else { "epoll" };
    assert_eq!(driver_of(&Server::start(&["-t", "2"])), expected);
}

/// `stats` calls `getrusage` on the shard that serves it, and takes for granted that it works.
#[test]
fn a_shard_that_panics_takes_the_process_down_with_a_message() {
    on_each_driver(|io| {
        let mut command = Command::new("sh");
        command.args(["-c", r#"ulimit -c 0 && exec "$0" "$@""#]).arg(program()).args(["--io", io, "-t", "3"]);
        let mut server = refusing(libc::SYS_getrusage, libc::EPERM, || Server::start_with(&mut command));
        let (mut client, mut bystander) = (server.client(), server.client());
        bystander.set("k", "v");
        client.send("stats\r\n");
        assert_eq!(server.wait().signal(), Some(libc::SIGABRT));
        assert_eq!(bystander.read_until_closed(), b"");
        let log = server.take_log();
        for fact in ["thread 'shard-", "panicked at src/", "EPERM", "the server stops"] {
            assert!(log.contains(fact), "no {fact:?} in:\n{log}");
        }
    });
}

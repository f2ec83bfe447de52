//! SIGUSR2, the pid file, and what systemd is told.

use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::net::UnixDatagram;
use std::{fs, thread};

use nix::sys::signal::kill;
use nix::unistd::Pid;

use crate::support::{PATIENCE, Port, Server, Signal, eventually, program, uninterrupted};
use crate::{Site, await_log, count_held, fill};

/// The server that a site's pid file names, which is no child of the test.
struct Current<'a>(&'a Site);

impl Current<'_> {
    fn pid(&self) -> Option<i32> {
        fs::read_to_string(self.0.path("pid")).ok()?.trim().parse().ok()
    }

    fn upgrade(&self) -> i32 {
        let before = self.pid();
        kill(Pid::from_raw(before.unwrap()), Signal::SIGUSR2).unwrap();
        eventually(PATIENCE, || self.pid().expect("the pid file is always there") != before.unwrap());
        self.pid().unwrap()
    }
}

impl Drop for Current<'_> {
    fn drop(&mut self) {
        self.pid().inspect(|&pid| _ = kill(Pid::from_raw(pid), Signal::SIGKILL));
    }
}

fn install_script(site: &Site, body: &str) {
    fs::write(site.path("script"), format!("#!/bin/sh\n{body}\n")).unwrap();
    fs::set_permissions(site.path("script"), fs::Permissions::from_mode(0o755)).unwrap();
    fs::remove_file(site.path("installed")).unwrap();
    symlink("script", site.path("installed")).unwrap();
}

#[test]
fn sigusr2_starts_what_is_now_installed_and_systemd_follows() {
    let site = Site::new();
    let manager = UnixDatagram::bind(site.path("notify")).unwrap();
    manager.set_read_timeout(Some(PATIENCE)).unwrap();
    let told = thread::spawn(move || {
        let (mut told, mut buffer) = (String::new(), [0; 256]);
        while told.matches("READY=1").count() < 2 {
            let len = uninterrupted(|| manager.recv(&mut buffer)).unwrap();
            told = format!("{told}{}\n", str::from_utf8(&buffer[..len]).unwrap());
        }
        told
    });
    symlink(program(), site.path("installed")).unwrap();
    let mut command = site.command(&site.path("installed"), "-P pid");
    let mut old = Server::spawn_exactly(command.env("NOTIFY_SOCKET", site.path("notify")), Port::reserve());
    await_log(&old, "listening on");
    let (current, mut client) = (Current(&site), site.client());
    fill(&mut client, 0..1000, 100);

    install_script(&site, "exit 3");
    old.signal(Signal::SIGUSR2);
    await_log(&old, "did not take over (exit status: 3)");
    install_script(&site, &format!("exec {:?} \"$@\" -m 99", program()));
    let pid = current.upgrade();
    assert_eq!(old.wait().code(), Some(0));
    assert_eq!((current.pid(), client.stat("pid")), (Some(pid), pid as u64));
    assert_eq!((client.stat("limit_maxbytes"), count_held(&mut client, 0..1000, 100)), (99 << 20, 1000));
    let told = told.join().unwrap();
    assert!(told.contains(&format!("MAINPID={pid}\nREADY=1")) && !told.contains("STOPPING"), "{told}");
}

#[test]
fn a_daemon_is_upgraded_again_and_again() {
    let site = Site::new();
    let current = Current(&site);
    assert!(site.spawn("-d -P pid").wait().success());
    let mut client = site.client();
    fill(&mut client, 0..1000, 100);
    for _ in 0..3 {
        assert_eq!(current.upgrade() as u64, client.stat("pid"));
    }
    assert_eq!(count_held(&mut client, 0..1000, 100), 1000);
    kill(Pid::from_raw(current.pid().unwrap()), Signal::SIGTERM).unwrap();
    eventually(PATIENCE, || current.pid().is_none());
}

#[test]
fn successors_that_come_together_take_turns() {
    let site = Site::new();
    let (first, mut client) = (site.start(""), site.client());
    fill(&mut client, 0..20_000, 100);
    let mut servers = [first, site.spawn(""), site.spawn(""), site.spawn("")];
    eventually(PATIENCE, || servers.iter_mut().map(Server::is_running).filter(|&runs| runs).count() == 1);
    assert!(servers.iter_mut().all(|server| server.is_running() || server.wait().success()));
    assert_eq!(count_held(&mut client, 0..20_000, 100), 20_000);
}

#[test]
fn sigusr2_without_a_handover_socket_only_warns() {
    let server = Server::start(&["-t", "1"]);
    server.signal(Signal::SIGUSR2);
    await_log(&server, "it needs --handover");
    assert_eq!(server.client().line("mn"), "MN");
}

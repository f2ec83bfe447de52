//! Tells a service manager how the server is doing, as sd_notify(3) describes.
//!
//! Without `NOTIFY_SOCKET` in the environment these functions do nothing.

use std::ffi::OsStr;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::time::Duration;
use std::{env, io};

use nix::time::{ClockId, clock_gettime};

/// How long after the last sign of progress a start or a stop counts as hung.
const STALL_TIMEOUT: Duration = Duration::from_secs(90);
/// A manager that has stopped reading must not stop the server.
const SEND_TIMEOUT: Duration = Duration::from_secs(1);

/// The server answers clients: it has started, or has finished a reload.
pub fn ready() {
    send("READY=1\nSTATUS=serving");
}

/// A load or a save has come further, and needs more time.
pub fn progress(status: &str) {
    send(&format!("EXTEND_TIMEOUT_USEC={}\nSTATUS={status}", STALL_TIMEOUT.as_micros()));
}

/// `ready` must follow.
pub fn reloading() {
    let now = clock_gettime(ClockId::CLOCK_MONOTONIC).map_or(Duration::ZERO, Duration::from);
    send(&format!("RELOADING=1\nMONOTONIC_USEC={}\nSTATUS=reloading", now.as_micros()));
}

/// The whole service ends, so a process that has a successor must not say this.
pub fn stopping() {
    send("STOPPING=1\nSTATUS=stopping");
}

/// From now on that process is the service, and the exit of the one before does not end it.
pub fn main_pid(pid: u32) {
    send(&format!("MAINPID={pid}"));
}

fn send(message: &str) {
    let Some(name) = env::var_os("NOTIFY_SOCKET").filter(|name| !name.is_empty()) else { return };
    if let Err(error) = send_to(&name, message) {
        log::warn!("cannot notify the service manager at {name:?}: {error}");
    }
}

fn send_to(name: &OsStr, message: &str) -> io::Result<()> {
    let address = match name.as_bytes().strip_prefix(b"@") {
        Some(name) => SocketAddr::from_abstract_name(name)?,
        None => SocketAddr::from_pathname(name)?,
    };
    let socket = UnixDatagram::unbound()?;
    socket.set_write_timeout(Some(SEND_TIMEOUT))?;
    socket.send_to_addr(message.as_bytes(), &address).map(drop)
}

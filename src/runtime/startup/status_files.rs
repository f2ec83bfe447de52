//! The files that tell other programs about the server: its process id, and its ports.
//!
//! As in memcached, a path that cannot be written does not stop the start.

use std::net::{SocketAddr, UdpSocket};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::{fs, io, process};

use crate::config::Config;
use crate::net::Listener;

/// Removes the pid file when dropped. The Unix socket stays, as memcached's does: a successor may
/// have replaced it already.
pub struct PidFile {
    path: Option<PathBuf>,
}

impl PidFile {
    fn write(path: Option<&Path>) -> Self {
        let written = path.filter(|path| {
            write_whole(path, &contents())
                .inspect_err(|error| log::warn!("cannot write the pid file {path:?}: {error}"))
                .is_ok()
        });
        Self { path: written.map(Path::to_owned) }
    }
}

fn contents() -> String {
    format!("{}\n", process::id())
}

/// What is to be written, which a successor does only once it has taken over.
pub struct StatusFiles {
    pid_file: Option<PathBuf>,
    /// Test harnesses start the server with `-p -1`, and read here which ports it took.
    port_file: Option<(PathBuf, String)>,
    /// A socket that was taken over still has the predecessor's permissions.
    unix_mask: Option<(PathBuf, u32)>,
}

impl StatusFiles {
    pub(super) fn new(config: &Config, listeners: &[Listener], datagram_sockets: &[UdpSocket]) -> Self {
        let line = |transport: &str, address: SocketAddr| {
            format!("{transport} INET{}: {}\n", if address.is_ipv6() { "6" } else { "" }, address.port())
        };
        let tcp = listeners
            .iter()
            .filter_map(|listener| Some(line("TCP", listener.socket.local_addr().ok()?.as_socket()?)));
        let udp = datagram_sockets.iter().filter_map(|socket| Some(line("UDP", socket.local_addr().ok()?)));
        let port_file = config.port_file.clone().filter(|_| config.unix_socket.is_none());
        Self {
            unix_mask: config
                .unix_socket
                .clone()
                .filter(|_| config.handover.is_some())
                .map(|path| (path, config.unix_mask)),
            pid_file: config.pid_file.clone(),
            port_file: port_file.map(|path| (path, tcp.chain(udp).collect())),
        }
    }

    pub fn write(&self) -> PidFile {
        let pid_file = PidFile::write(self.pid_file.as_deref());
        if let Some((path, ports)) = &self.port_file
            && let Err(error) = write_whole(path, ports)
        {
            log::warn!("cannot write the port file {path:?}: {error}");
        }
        if let Some((path, mask)) = &self.unix_mask
            && let Err(error) = fs::set_permissions(path, fs::Permissions::from_mode(*mask))
        {
            log::warn!("cannot set the permissions of {path:?}: {error}");
        }
        pid_file
    }
}

/// A supervisor that polls the file never sees it empty.
fn write_whole(path: &Path, text: &str) -> io::Result<()> {
    let draft = path.with_added_extension("tmp");
    fs::write(&draft, text).and_then(|()| fs::rename(&draft, path)).inspect_err(|_| {
        let _ = fs::remove_file(&draft);
    })
}

impl Drop for PidFile {
    fn drop(&mut self) {
        if let Some(path) = &self.path
            && fs::read_to_string(path).is_ok_and(|text| text == contents())
            && let Err(error) = fs::remove_file(path)
        {
            log::warn!("cannot remove the pid file {path:?}: {error}");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_file_is_removed_unless_a_successor_took_it_over() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("cache.pid");
        let pid_file = PidFile::write(Some(&path));
        assert_eq!(fs::read_to_string(&path).unwrap().trim().parse(), Ok(process::id()));
        drop(pid_file);
        assert_eq!(fs::read_dir(directory.path()).unwrap().count(), 0);

        let pid_file = PidFile::write(Some(&path));
        fs::write(&path, "0\n").unwrap();
        drop(pid_file);
        assert!(path.exists());
    }
}

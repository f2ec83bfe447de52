//! Servers with `--tenants`, over their sockets.

mod identity;
mod memory;
mod moving;
#[path = "../support/mod.rs"]
mod support;
mod visibility;

use std::fs;
use std::ops::{Deref, DerefMut};

use support::binary::{Packet, opcode, status};
use support::{Client, PATIENCE, Server, eventually};
use tempfile::TempDir;

/// Each one's password is `secret`.
const USERS: [&str; 6] = ["ops", "shop", "reports", "batch", "blog", "other"];
const TENANTS: &str = r#"
admins = ["ops"]

[tenants.shop]
users = ["shop"]
read_only_users = ["reports"]

[tenants.batch]
users = ["batch"]
"#;

/// A tenants file and a password file, which may outlast a server.
struct Files(TempDir);

impl Files {
    fn new(tenants: &str) -> Self {
        let files = Self(tempfile::tempdir().unwrap());
        fs::write(files.path("passwords"), USERS.map(|user| format!("{user}:secret\n")).concat()).unwrap();
        files.write(tenants);
        files
    }

    fn path(&self, name: &str) -> String {
        self.0.path().join(name).to_str().unwrap().to_owned()
    }

    fn write(&self, tenants: &str) {
        fs::write(self.path("draft"), tenants).unwrap();
        fs::rename(self.path("draft"), self.path("tenants.toml")).unwrap();
    }

    /// Its clients log in, with any protocol.
    fn start(&self, args: &[&str]) -> Server {
        let (tenants, passwords) = (self.path("tenants.toml"), self.path("passwords"));
        Server::start(&[&["--tenants", &tenants, "-Y", &passwords, "-S"], args].concat())
    }
}

/// A server with files of its own.
struct Host {
    server: Server,
    files: Files,
}

impl Host {
    fn start(tenants: &str, args: &[&str]) -> Self {
        let files = Files::new(tenants);
        Self { server: files.start(args), files }
    }

    /// Replaces the tenants file, and returns the line that the server logs about it.
    fn edit(&self, tenants: &str) -> String {
        let start = self.log().len();
        self.files.write(tenants);
        self.signal(support::Signal::SIGHUP);
        let line =
            || self.log()[start..].lines().find(|line| line.contains("tenants.toml")).map(str::to_owned);
        eventually(PATIENCE, || line().is_some() && self.log().ends_with('\n'));
        line().unwrap()
    }
}

impl Deref for Host {
    type Target = Server;

    fn deref(&self) -> &Server {
        &self.server
    }
}

impl DerefMut for Host {
    fn deref_mut(&mut self) -> &mut Server {
        &mut self.server
    }
}

#[track_caller]
fn log_in(server: &Server, user: &str) -> Client {
    let mut client = server.client();
    client.set("login", format!("{user} secret"));
    client
}

#[track_caller]
fn log_in_binary(server: &Server, user: &str) -> Client {
    let mut client = server.client();
    let login = Packet::new(opcode::SASL_AUTH, "PLAIN").with_value(format!("\0{user}\0secret"));
    assert_eq!(client.call(&login).status, status::OK);
    client
}

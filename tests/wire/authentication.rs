//! `-Y` for the text protocols and `-S` for binary: nothing is read or changed before a login.

use std::fs;
use std::net::{Shutdown, TcpStream, UdpSocket};
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use crate::support::binary::{Packet, opcode, status};
use crate::support::{
    Client, PATIENCE, Port, Server, Signal, eventually, on_each_driver, program, uninterrupted,
};

/// With CRLF, a blank line and no final newline, as editors leave them.
const USERS: &str = "alice:wonder-1and\r\n\r\nbob:can-we-fix-1t";
const VALUE: &str = "classified";

#[derive(Clone, Copy, Debug)]
pub enum Scheme {
    Text,
    Sasl,
}

impl Scheme {
    pub fn command(self, password_file: &Path) -> Command {
        let mut command = Command::new(program());
        match self {
            Self::Text => command.arg("-Y").arg(password_file),
            Self::Sasl => command.arg("-S").env("MEMCACHED_SASL_PWDB", password_file),
        };
        command
    }

    pub fn log_in(self, client: &mut Client, user: &str, password: &str) -> bool {
        match self {
            Self::Text => client.store("set", "login", 0, format!("{user} {password}")) == "STORED",
            Self::Sasl => {
                let request =
                    Packet::new(opcode::SASL_AUTH, "PLAIN").with_value(format!("\0{user}\0{password}"));
                client.call(&request).status == status::OK
            }
        }
    }

    fn session(self, server: &Server) -> Client {
        let mut client = server.client();
        assert!(self.log_in(&mut client, "alice", "wonder-1and"));
        client
    }

    fn store_value(self, server: &Server) {
        match self {
            Self::Text => self.session(server).set("k", VALUE),
            Self::Sasl => assert_eq!(self.session(server).call(&Packet::set("k", VALUE)).status, status::OK),
        }
    }

    fn read(self, server: &Server, key: &str) -> Option<Vec<u8>> {
        match self {
            Self::Text => self.session(server).get(key),
            Self::Sasl => {
                let reply = self.session(server).call(&Packet::new(opcode::GET, key));
                (reply.status == status::OK).then_some(reply.value)
            }
        }
    }
}

/// Runs `test` for each scheme and driver, on a server that holds `VALUE` under `k`.
fn with_each_scheme(args: &[&str], test: impl Fn(Scheme, &mut Server)) {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, USERS).unwrap();
    for scheme in [Scheme::Text, Scheme::Sasl] {
        println!("with {scheme:?} logins");
        on_each_driver(|io| {
            let mut server =
                Server::start_with(scheme.command(file.path()).args(["--io", io, "-t", "3"]).args(args));
            scheme.store_value(&server);
            test(scheme, &mut server);
        });
    }
}

fn reveals_data(reply: &[u8]) -> bool {
    [VALUE, "key=k", "curr_items"].iter().any(|text| memchr::memmem::find(reply, text.as_bytes()).is_some())
}

#[test]
fn only_a_users_own_whole_password_logs_in() {
    let attempts = [
        ("alice", "wonder-1and", true),
        ("bob", "can-we-fix-1t", true),
        ("alice", "can-we-fix-1t", false),
        ("alice", "wonder-1an", false),
        ("alice", "wonder-1and!", false),
        ("alice", "", false),
        ("alic", "wonder-1and", false),
        ("", "", false),
    ];
    with_each_scheme(&[], |scheme, server| {
        for (user, password, accepted) in attempts {
            assert_eq!(scheme.log_in(&mut server.client(), user, password), accepted, "{user}:{password}");
        }
        assert_eq!(scheme.read(server, "login"), None, "a login was stored as an item");
    });
}

#[test]
fn nothing_is_read_or_changed_before_login_in_any_protocol() {
    let lines = [
        "get k",
        "gets k",
        "gat -1 k",
        "mg k v",
        "set k 0 0 1\r\nx",
        "set k 0 0 1 noreply\r\nx",
        "append k 0 0 1\r\nx",
        "ms k 1\r\nx",
        "add new 0 0 1\r\nx",
        "ma new N0",
        "mg new N30",
        "touch k -1",
        "delete k",
        "md k",
        "delete_prefix k",
        "flush_all",
        "stats",
        "lru_crawler metadump all",
        "shutdown",
    ];
    let packets = [
        Packet::new(opcode::GET, "k"),
        Packet::new(opcode::GETKQ, "k"),
        Packet::new(opcode::GAT, "k").with_extras([0; 4]),
        Packet::set("k", "x"),
        Packet { opcode: opcode::SETQ, ..Packet::set("new", "x") },
        Packet::new(opcode::APPEND, "k").with_value("x"),
        Packet::new(opcode::INCREMENT, "new").with_extras([0; 20]),
        Packet::new(opcode::DELETE, "k"),
        Packet::new(opcode::FLUSH, ""),
        Packet::new(opcode::STAT, ""),
    ];
    let requests = lines.map(|line| format!("{line}\r\n").into_bytes());
    let requests: Vec<_> = requests.into_iter().chain(packets.iter().map(Packet::encode)).collect();
    with_each_scheme(&["-A"], |scheme, server| {
        for (request, fail_first) in requests.iter().flat_map(|request| [(request, false), (request, true)]) {
            let mut client = server.client();
            if fail_first {
                assert!(!scheme.log_in(&mut client, "alice", "guess"));
            }
            client.send(request);
            // Fails only if the server has reset the connection already.
            let _ = client.stream().shutdown(Shutdown::Write);
            let request = request.escape_ascii();
            assert!(!reveals_data(&client.read_until_closed()), "{request}");
            assert_eq!(scheme.read(server, "k"), Some(VALUE.into()), "{request}");
            assert_eq!(scheme.read(server, "new"), None, "{request}");
        }
    });
}

#[test]
fn udp_is_no_way_around_a_login() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, USERS).unwrap();
    for scheme in [Scheme::Text, Scheme::Sasl] {
        on_each_driver(|io| {
            let port = Port::reserve();
            let mut server =
                Server::spawn_with(scheme.command(file.path()).args(["--io", io, "-U", &port.to_string()]));
            eventually(PATIENCE, || !server.is_running() || TcpStream::connect(server.address()).is_ok());
            // Refusing to start with UDP is as safe as refusing its requests.
            if !server.is_running() {
                assert!(!server.wait().success() && server.log().contains("UDP"));
                return;
            }
            scheme.store_value(&server);
            let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
            socket.set_read_timeout(Some(Duration::from_millis(300))).unwrap();
            let packets = [opcode::GET, opcode::DELETE].map(|opcode| Packet::new(opcode, "k").encode());
            for request in [b"get k\r\n".as_slice(), b"delete k\r\n", &packets[0], &packets[1]] {
                socket.send_to(&[&[0, 1, 0, 0, 0, 1, 0, 0], request].concat(), port.address()).unwrap();
                let mut reply = [0; 1400];
                let length = uninterrupted(|| socket.recv(&mut reply)).unwrap_or(0);
                assert!(!reveals_data(&reply[..length]));
            }
            assert_eq!(scheme.read(&server, "k"), Some(VALUE.into()));
        });
    }
}

#[test]
fn refusals_are_the_ones_that_clients_recognise() {
    with_each_scheme(&[], |scheme, server| {
        let mut client = server.client();
        match scheme {
            Scheme::Text => {
                assert_eq!(client.line("get k"), "CLIENT_ERROR unauthenticated");
                assert_eq!(client.store("set", "x", 0, "alice guess"), "CLIENT_ERROR authentication failure");
            }
            Scheme::Sasl => {
                let mechanisms = client.call(&Packet::new(opcode::SASL_LIST, "")).value;
                assert!(mechanisms.split(|&byte| byte == b' ').any(|name| name == b"PLAIN"));
                assert_eq!(client.call(&Packet::new(opcode::GET, "k")).status, status::AUTH_ERROR);
            }
        }
    });
}

#[test]
fn no_password_reaches_the_log() {
    with_each_scheme(&["-vv"], |scheme, server| {
        assert!(!scheme.log_in(&mut server.client(), "alice", "mistyped-secret"));
        server.stop(Signal::SIGTERM);
        for secret in ["wonder-1and", "can-we-fix-1t", "mistyped-secret"] {
            assert!(!server.log().contains(secret), "{secret} was logged");
        }
    });
}

#[test]
fn a_password_file_without_users_stops_the_start() {
    let directory = tempfile::tempdir().unwrap();
    for (name, content) in [("missing", None), ("empty", Some("")), ("blank", Some("\r\n\n"))] {
        let path = directory.path().join(name);
        content.inspect(|content| fs::write(&path, content).unwrap());
        for scheme in [Scheme::Text, Scheme::Sasl] {
            let mut server = Server::spawn_with(&mut scheme.command(&path));
            assert!(server.wait().code().is_some_and(|code| code != 0), "{scheme:?}, {name}");
            assert!(server.log().contains(path.to_str().unwrap()), "{scheme:?}, {name}");
        }
    }
}

#[test]
fn a_hangup_reloads_the_passwords_and_keeps_them_over_an_unusable_file() {
    for scheme in [Scheme::Text, Scheme::Sasl] {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, USERS).unwrap();
        let server = Server::start_with(scheme.command(file.path()).args(["-t", "3"]));
        let mut earlier = scheme.session(&server);
        // Held open together, so that every shard gets one.
        let accepted = |password| {
            [(); 3].map(|()| server.client()).map(|mut client| scheme.log_in(&mut client, "alice", password))
        };
        for (content, outcome) in
            [("alice:renewed\n", "reloaded the password file"), ("alice:x\nbroken\n", "line 2")]
        {
            let draft = tempfile::NamedTempFile::new().unwrap();
            fs::write(&draft, content).unwrap();
            draft.persist(&file).unwrap();
            server.signal(Signal::SIGHUP);
            eventually(PATIENCE, || server.log().contains(outcome));
            assert_eq!(["renewed", "wonder-1and", "x"].map(accepted), [[true; 3], [false; 3], [false; 3]]);
        }
        match scheme {
            Scheme::Text => earlier.set("k", "v"),
            Scheme::Sasl => assert_eq!(earlier.call(&Packet::set("k", "v")).status, status::OK),
        }
    }
}

#[test]
fn a_password_in_the_environment_requires_a_login() {
    let [password_file, accounts] = ["from-file\n", USERS].map(|content| {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, content).unwrap();
        file
    });
    let password_file = ("MEMCACHED_PASSWORD_FILE", password_file.path().to_str().unwrap());
    let accounts = ("MEMCACHED_SASL_PWDB", accounts.path().to_str().unwrap());
    let (user, password) = (("MEMCACHED_USERNAME", "web"), ("MEMCACHED_PASSWORD", "a:b c"));
    let logins = [("web", "a:b c"), ("root", "a:b c"), ("web", "from-file"), ("alice", "wonder-1and")];
    // The environment and the flags, and the only one of the logins that then works.
    let cases = [
        (vec![user, password], None, 0),
        (vec![user, password], Some("-S"), 0),
        (vec![password], None, 1),
        (vec![user, password, password_file], None, 2),
        (vec![user, password_file, accounts], Some("-S"), 3),
    ];
    for (variables, flag, valid) in cases {
        let server =
            Server::start_with(Command::new(program()).envs(variables.clone()).args(["-t", "2"]).args(flag));
        assert_eq!(server.client().call(&Packet::set("k", "v")).status, status::AUTH_ERROR, "{variables:?}");
        let mut text_client = server.client();
        text_client.send("set k 0 0 1\r\nv\r\nmn\r\nmn\r\nquit\r\n");
        assert!(!text_client.read_until_closed().starts_with(b"STORED"), "{variables:?}");
        for (number, (user, password)) in logins.into_iter().enumerate() {
            assert_eq!(
                Scheme::Sasl.log_in(&mut server.client(), user, password),
                number == valid,
                "{variables:?}"
            );
        }
    }

    for (variable, args) in
        [(("MEMCACHED_PASSWORD_FILE", "/nonexistent"), ["-t", "2"]), (password, ["-B", "ascii"])]
    {
        let mut server = Server::spawn_with(Command::new(program()).envs([variable]).args(args));
        assert!(!server.wait().success() && server.log().contains("password"), "{variable:?}");
    }
    let unset = [("MEMCACHED_USERNAME", "root"), ("MEMCACHED_PASSWORD", "")];
    Server::start_with(Command::new(program()).envs(unset).args(["-t", "2"])).client().set("k", "v");
}

#[test]
fn white_space_and_invisible_characters_lock_nobody_out() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let lines = [
        "\u{feff}alice:pw\r\n".as_bytes(),
        "\u{200b}alice: pw\u{a0}".as_bytes(),
        b"alice :pw\xa0\n",
        b"alice:pw \n",
    ];
    for (scheme, line) in [Scheme::Text, Scheme::Sasl].into_iter().cycle().zip(lines) {
        fs::write(&file, ["\u{feff}bob:x \r\n".as_bytes(), line].concat()).unwrap();
        let server = Server::start_with(scheme.command(file.path()).args(["-t", "1"]));
        let accepted = [("alice", "pw"), ("bob", "x"), ("bob", "x "), ("bob", " x")]
            .map(|(user, password)| scheme.log_in(&mut server.client(), user, password));
        assert_eq!(accepted, [true, true, true, false], "{}", line.escape_ascii());
    }
}

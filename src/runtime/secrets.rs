//! Passwords and certificates: read at the start, and again on SIGHUP.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{fs, thread};

use super::notify;
use super::tls::Certificates;
use crate::config::{Config, Credentials, Failure, SaslAccounts};
use crate::shard::Logins;

/// memcached reads its SASL file at every login, so nobody signals it after changing that one.
const SASL_CHECK_INTERVAL: Duration = Duration::from_secs(1);

type Parser = Box<dyn Fn(&[u8]) -> Result<Credentials, String> + Send>;

struct PasswordFile {
    path: PathBuf,
    parse: Parser,
    /// What the last attempt to read it gave, whether or not that was usable.
    last_read: Result<Vec<u8>, String>,
    credentials: Credentials,
}

fn read(path: &Path) -> Result<Vec<u8>, String> {
    fs::read(path).map_err(|error| error.to_string())
}

impl PasswordFile {
    fn load(path: &Path, parse: Parser) -> Result<Self, Failure> {
        let last_read = read(path);
        let credentials = (last_read.clone().and_then(|bytes| parse(&bytes)))
            .map_err(|why| Failure::invalid(format!("cannot use the password file {path:?}: {why}")))?;
        Ok(Self { path: path.to_owned(), parse, last_read, credentials })
    }

    fn has_changed(&self) -> bool {
        read(&self.path) != self.last_read
    }

    fn reload(&mut self) {
        self.last_read = read(&self.path);
        match self.last_read.clone().and_then(|bytes| (self.parse)(&bytes)) {
            Ok(new) => {
                self.credentials.replace(&new);
                log::info!("reloaded the password file {:?}", self.path);
            }
            Err(why) => log::warn!("keeping the old passwords: cannot use {:?}: {why}", self.path),
        }
    }
}

pub struct Secrets {
    text_file: Option<PasswordFile>,
    sasl_file: Option<PasswordFile>,
    sasl: Option<Credentials>,
    certificates: Option<Arc<Certificates>>,
}

impl Secrets {
    pub fn load(config: &Config) -> Result<Self, Failure> {
        let text_file = config
            .auth_file
            .as_ref()
            .map(|path| PasswordFile::load(path, Box::new(Credentials::parse)))
            .transpose()?;
        let (sasl_file, given) = match config.sasl_accounts.clone() {
            Some(SaslAccounts::File(path)) => {
                (Some(PasswordFile::load(&path, Box::new(parse_sasl_file))?), None)
            }
            Some(SaslAccounts::PasswordFile { user, path }) => {
                let parse = move |bytes: &[u8]| parse_lone_password(&user, bytes);
                (Some(PasswordFile::load(&path, Box::new(parse))?), None)
            }
            Some(SaslAccounts::Given(credentials)) => (None, Some(credentials)),
            None if config.sasl => {
                return Err(Failure::invalid(
                    "-S needs MEMCACHED_SASL_PWDB to name a file of user:password lines, \
                     or MEMCACHED_PASSWORD; a sasldb is not read",
                ));
            }
            None => (None, None),
        };
        let sasl = given.or_else(|| sasl_file.as_ref().map(|file| file.credentials.clone()));
        let certificates = config.tls.as_ref().map(Certificates::load).transpose().map_err(Failure::usage)?;
        Ok(Self { text_file, sasl_file, sasl, certificates: certificates.map(Arc::new) })
    }

    pub fn logins(&self) -> Logins {
        Logins { text: self.text_file.as_ref().map(|file| file.credentials.clone()), sasl: self.sasl.clone() }
    }

    pub fn certificates(&self) -> Option<Arc<Certificates>> {
        self.certificates.clone()
    }

    /// Files are read on a thread of their own, so that one which hangs cannot hold up a stop.
    pub fn start_reloader(mut self) -> Result<Reloader, Failure> {
        if self.text_file.is_none() && self.sasl_file.is_none() && self.certificates.is_none() {
            return Ok(Reloader(None));
        }
        let (requests, requested) = mpsc::channel();
        let interval = if self.sasl_file.is_some() { SASL_CHECK_INTERVAL } else { Duration::MAX };
        let serve = move || {
            loop {
                match requested.recv_timeout(interval) {
                    Ok(()) => self.reload(),
                    Err(RecvTimeoutError::Timeout) => self
                        .sasl_file
                        .iter_mut()
                        .filter(|file| file.has_changed())
                        .for_each(PasswordFile::reload),
                    Err(RecvTimeoutError::Disconnected) => return,
                }
            }
        };
        match thread::Builder::new().name("reload".into()).spawn(serve) {
            Ok(_) => Ok(Reloader(Some(requests))),
            Err(error) => Err(Failure::system(format!("cannot start the reload thread: {error}"))),
        }
    }

    /// Each part is replaced or kept on its own, and logs which.
    fn reload(&mut self) {
        self.text_file.iter_mut().chain(&mut self.sasl_file).for_each(PasswordFile::reload);
        if let Some(certificates) = &self.certificates {
            match certificates.refresh() {
                Ok(()) => log::info!("reloaded the certificates from {:?}", certificates.path()),
                Err(cause) => log::warn!("keeping the old certificates: {cause}"),
            }
        }
        notify::ready();
    }
}

pub struct Reloader(Option<mpsc::Sender<()>>);

impl Reloader {
    pub fn request(&self) {
        notify::reloading();
        match &self.0 {
            Some(requests) => requests.send(()).expect("a panic aborts the process"),
            None => {
                log::info!("there is no password file or certificate to reload");
                notify::ready();
            }
        }
    }
}

fn parse_sasl_file(bytes: &[u8]) -> Result<Credentials, String> {
    let credentials = Credentials::parse(bytes)?;
    Ok(match fs::read_to_string("/proc/sys/kernel/hostname") {
        Ok(host_name) => credentials.with_default_realm(host_name.trim()),
        Err(_) => credentials,
    })
}

fn parse_lone_password(user: &[u8], bytes: &[u8]) -> Result<Credentials, String> {
    let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    let line_breaks = bytes.iter().rev().take_while(|byte| matches!(byte, b'\r' | b'\n')).count();
    Credentials::single(user, &bytes[..bytes.len() - line_breaks])
}

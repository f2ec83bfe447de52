//! Accounts, tenants and certificates: read at the start, and again when their files change or on SIGHUP.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::{fs, thread};

use super::followed_files::{CHECK_INTERVAL, FollowedFiles};
use super::notify;
use super::tenants_file::FollowedTenants;
use crate::access::{Account, Accounts, password_file};
use crate::config::{Config, Failure, SaslAccounts};
use crate::tls::Certificates;

enum Format {
    Lines,
    /// Cyrus SASL appends the host's name to a bare user, so files written for memcached spell users that way.
    LinesWithRealms,
    LonePassword {
        user: Vec<u8>,
    },
}

fn host_name() -> String {
    fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default().trim().to_owned()
}

impl Format {
    fn read(&self, path: &Path) -> Result<Vec<Account>, String> {
        let bytes = fs::read(path).map_err(|error| error.to_string())?;
        match self {
            Self::Lines => password_file::parse(&bytes),
            Self::LinesWithRealms => {
                let accounts = password_file::parse(&bytes)?;
                let host = host_name();
                let bare = accounts.iter().filter_map(|account| account.without_realm(&host));
                Ok(bare.chain(accounts.iter().cloned()).collect())
            }
            Self::LonePassword { user } => password_file::parse_lone_password(user, &bytes),
        }
    }
}

struct PasswordFile {
    path: PathBuf,
    format: Format,
    followed: FollowedFiles,
    /// From the last time that it was usable.
    accounts: Vec<Account>,
    has_failed: bool,
}

impl PasswordFile {
    fn load(path: &Path, format: Format) -> Result<Self, Failure> {
        let followed = FollowedFiles::new(vec![path.into()]);
        let unusable = |why: &str| Failure::invalid(format!("cannot use the password file {path:?}: {why}"));
        let accounts = format.read(path).map_err(|why| unusable(&why))?;
        if accounts.is_empty() {
            return Err(unusable(password_file::NO_ACCOUNT));
        }
        Ok(Self { path: path.into(), format, followed, accounts, has_failed: false })
    }

    /// `None` if it has not been read.
    fn reload(&mut self) -> Option<Result<(), String>> {
        let read = self.followed.read(|| self.format.read(&self.path))?;
        self.has_failed = read.is_err();
        Some(read.map(|accounts| self.accounts = accounts))
    }
}

/// What the shards use, and a reload changes.
#[derive(Default)]
pub struct InService {
    pub accounts: Option<Arc<Accounts>>,
    pub certificates: Option<Arc<Certificates>>,
    has_password_file_failed: AtomicBool,
    has_tenants_file_failed: AtomicBool,
}

impl InService {
    pub fn has_reload_failed(&self) -> bool {
        self.has_password_file_failed.load(Relaxed)
            || self.has_tenants_file_failed.load(Relaxed)
            || self.certificates.as_ref().is_some_and(|it| it.has_reload_failed())
    }
}

pub struct Secrets {
    password_files: Vec<PasswordFile>,
    /// Those from the environment.
    given_accounts: Vec<Account>,
    certificate_files: Option<FollowedFiles>,
    pub tenants: Option<FollowedTenants>,
    /// The password files have users that are not in service yet.
    has_deferred_users: bool,
    in_service: Arc<InService>,
}

impl Secrets {
    pub fn load(config: &Config) -> Result<Self, Failure> {
        let (mut password_files, mut given_accounts) = (Vec::new(), Vec::new());
        let mut text_file = config.auth_file.as_ref();
        match config.sasl_accounts.clone() {
            Some(SaslAccounts::File(path)) => {
                text_file.take_if(|text_file| **text_file == path);
                password_files.push(PasswordFile::load(&path, Format::LinesWithRealms)?);
            }
            Some(SaslAccounts::PasswordFile { user, path }) => {
                password_files.push(PasswordFile::load(&path, Format::LonePassword { user })?);
            }
            Some(SaslAccounts::Given(accounts)) => given_accounts = accounts,
            None if config.sasl && text_file.is_none() => {
                return Err(Failure::invalid(
                    "-S needs MEMCACHED_SASL_PWDB to name a file of user:password lines, \
                     or MEMCACHED_PASSWORD; a sasldb is not read",
                ));
            }
            None => {}
        }
        password_files.extend(text_file.map(|path| PasswordFile::load(path, Format::Lines)).transpose()?);
        let needs_login = config.sasl || config.auth_file.is_some();
        let accounts = needs_login.then(|| Accounts::new(all_accounts(&password_files, &given_accounts)));

        let has_realms = password_files.iter().any(|file| matches!(file.format, Format::LinesWithRealms));
        let realm = has_realms.then(host_name);
        let load_tenants = |path| FollowedTenants::load(path, config, realm.as_deref());
        let tenants = config.tenants_file.as_deref().map(load_tenants).transpose()?;

        let certificate_files = config.tls.as_ref().map(|tls| {
            FollowedFiles::new([&tls.chain_cert, &tls.key].into_iter().chain(&tls.ca_cert).cloned().collect())
        });
        let certificates = config.tls.as_ref().map(Certificates::load).transpose().map_err(Failure::usage)?;
        let in_service = InService {
            accounts,
            certificates: certificates.map(Arc::new),
            has_password_file_failed: false.into(),
            has_tenants_file_failed: false.into(),
        };
        Ok(Self {
            password_files,
            given_accounts,
            certificate_files,
            tenants,
            has_deferred_users: false,
            in_service: Arc::new(in_service),
        })
    }

    pub fn in_service(&self) -> &Arc<InService> {
        &self.in_service
    }

    /// Files are read on a thread of their own, so that one which hangs cannot hold up a stop.
    pub fn start_reloader(mut self) -> Result<Reloader, Failure> {
        if self.password_files.is_empty() && self.certificate_files.is_none() && self.tenants.is_none() {
            return Ok(Reloader(None));
        }
        let followed = self.password_files.iter_mut().map(|file| &mut file.followed);
        let followed = followed.chain(self.tenants.as_mut().map(|file| &mut file.followed));
        followed.chain(&mut self.certificate_files).for_each(FollowedFiles::note_lost_access);
        let (requests, requested) = mpsc::channel();
        let serve = move || {
            loop {
                match requested.recv_timeout(CHECK_INTERVAL) {
                    Ok(()) => {
                        self.reload(|files, _| {
                            files.take_as_finished();
                            true
                        });
                        notify::ready();
                    }
                    Err(RecvTimeoutError::Timeout) => self.reload(FollowedFiles::check),
                    Err(RecvTimeoutError::Disconnected) => return,
                }
            }
        };
        match thread::Builder::new().name("reload".into()).spawn(serve) {
            Ok(_) => Ok(Reloader(Some(requests))),
            Err(error) => Err(Failure::system(format!("cannot start the reload thread: {error}"))),
        }
    }

    /// Each part is replaced or kept on its own, and logs which. `is_due` is told whether it failed last time.
    fn reload(&mut self, is_due: impl Fn(&mut FollowedFiles, bool) -> bool) {
        // First, so that a user who is new to both files is never in the wrong tenant.
        if let Some(file) = &mut self.tenants
            && is_due(&mut file.followed, file.has_failed)
            && let Some(outcome) = file.reload()
        {
            self.in_service.has_tenants_file_failed.store(outcome.is_err(), Relaxed);
            outcome.map_or_else(|line| log::warn!("{line}"), |line| log::info!("{line}"));
        }
        self.reload_accounts(&is_due);
        if let Some((files, certificates)) =
            self.certificate_files.as_mut().zip(self.in_service.certificates.as_ref())
            && is_due(files, certificates.has_reload_failed())
            && let Some(read) = files.read(|| certificates.read())
        {
            match certificates.install(read) {
                Ok(()) => log::info!("reloaded the certificates from {:?}", files.first_path()),
                Err(cause) => log::warn!("keeping the old certificates: {cause}"),
            }
        }
    }

    fn reload_accounts(&mut self, is_due: impl Fn(&mut FollowedFiles, bool) -> bool) {
        let reload =
            |file: &mut PasswordFile| is_due(&mut file.followed, file.has_failed).then(|| file.reload())?;
        let outcomes: Vec<_> = self.password_files.iter_mut().map(reload).collect();
        let InService { accounts, has_password_file_failed, .. } = &*self.in_service;
        // A refused tenants file may be the one that names a new user, who would be let into `default`.
        let defers = self.tenants.as_ref().is_some_and(|file| file.has_failed);
        let is_due = outcomes.contains(&Some(Ok(()))) || self.has_deferred_users && !defers;
        if let Some(accounts) = accounts.as_ref().filter(|_| is_due) {
            let all = all_accounts(&self.password_files, &self.given_accounts);
            let (count, kept) = (all.len(), if defers { accounts.known(all) } else { all });
            self.has_deferred_users = kept.len() < count;
            accounts.replace(kept);
            if self.has_deferred_users {
                log::warn!("new users cannot log in until the tenants file is usable");
            }
        }
        has_password_file_failed.store(self.password_files.iter().any(|file| file.has_failed), Relaxed);
        // Only now, so that what the log says is already true.
        for (PasswordFile { path, accounts, .. }, outcome) in self.password_files.iter().zip(outcomes) {
            match outcome {
                Some(Ok(())) if accounts.is_empty() => {
                    log::warn!("reloaded the password file {path:?}: {}", password_file::NO_ACCOUNT)
                }
                Some(Ok(())) => log::info!("reloaded the password file {path:?}"),
                Some(Err(why)) => log::warn!("keeping the old passwords: cannot use {path:?}: {why}"),
                None => {}
            }
        }
    }
}

fn all_accounts(files: &[PasswordFile], given: &[Account]) -> Vec<Account> {
    files.iter().flat_map(|file| &file.accounts).chain(given).cloned().collect()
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

//! The environment variables that memcached and its container images read.

use std::env;
use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use super::failure::Failure;
use super::settings::{Config, SaslAccounts};
use crate::access::password_file;

/// As in Bitnami's image, whose start script turns these variables into a SASL account.
const DEFAULT_USER: &str = "root";

/// Start scripts export empty values for what is not configured.
fn variable(name: &str) -> Option<OsString> {
    env::var_os(name).filter(|value| !value.is_empty())
}

/// A password in the environment turns SASL on, unless the command line has its own logins.
pub fn apply(config: &mut Config) -> Result<(), Failure> {
    config.port_file = variable("MEMCACHED_PORT_FILENAME").map(Into::into);
    config.sasl_accounts = match (config.sasl, variable("MEMCACHED_SASL_PWDB")) {
        (true, Some(path)) => Some(SaslAccounts::File(path.into())),
        (false, _) if config.auth_file.is_some() => None,
        _ => single_account()?,
    };
    if config.sasl || config.auth_file.is_some() {
        return Ok(());
    }
    if config.sasl_accounts.is_some() {
        config.sasl = true;
        config
            .notes
            .push("the environment gives a password, so clients must log in with SASL, as under -S".into());
    } else if variable("MEMCACHED_SASL_PWDB").is_some() {
        config.notes.push("MEMCACHED_SASL_PWDB has no effect without -S: no login is required".into());
    } else if variable("MEMCACHED_USERNAME").is_some_and(|user| user != DEFAULT_USER) {
        config
            .notes
            .push("MEMCACHED_USERNAME has no effect without MEMCACHED_PASSWORD: no login is required".into());
    }
    Ok(())
}

fn single_account() -> Result<Option<SaslAccounts>, Failure> {
    let user = variable("MEMCACHED_USERNAME").unwrap_or_else(|| DEFAULT_USER.into()).into_vec();
    if let Some(path) = variable("MEMCACHED_PASSWORD_FILE") {
        return Ok(Some(SaslAccounts::PasswordFile { user, path: path.into() }));
    }
    let Some(password) = variable("MEMCACHED_PASSWORD") else { return Ok(None) };
    password_file::spellings(&user, &password.into_vec())
        .map(|account| Some(SaslAccounts::Given(account)))
        .map_err(|why| {
            Failure::invalid(format!("cannot use MEMCACHED_USERNAME and MEMCACHED_PASSWORD: {why}"))
        })
}

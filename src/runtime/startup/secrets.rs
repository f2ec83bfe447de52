//! Reads the password files.

use std::path::Path;
use std::{env, fs};

use crate::config::{Credentials, Failure};

const SASL_FILE_VARIABLE: &str = "MEMCACHED_SASL_PWDB";

pub fn read_passwords(path: &Path) -> Result<Credentials, Failure> {
    fs::read(path)
        .map_err(|error| error.to_string())
        .and_then(|bytes| Credentials::parse(&bytes))
        .map_err(|why| Failure::invalid(format!("cannot use the password file {path:?}: {why}")))
}

pub fn read_sasl_passwords() -> Result<Credentials, Failure> {
    let path = env::var_os(SASL_FILE_VARIABLE).ok_or_else(|| {
        Failure::invalid(format!(
            "-S needs {SASL_FILE_VARIABLE} to name a file of user:password lines; a sasldb is not read"
        ))
    })?;
    let credentials = read_passwords(Path::new(&path))?;
    Ok(match fs::read_to_string("/proc/sys/kernel/hostname") {
        Ok(host_name) => credentials.with_default_realm(host_name.trim()),
        Err(_) => credentials,
    })
}

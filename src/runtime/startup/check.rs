//! `--check-config`: those steps of the start that change nothing, and so cannot harm a running server.

use std::fs;
use std::path::Path;

use super::{shards, sockets, user};
use crate::config::{Config, Failure};
use crate::disk::flash;
use crate::host::secrets::Secrets;

pub fn check(config: &Config) -> Result<(), Failure> {
    for note in &config.notes {
        log::warn!("{note}");
    }
    shards::plan(config, &shards::HostLimits::detect(config)?)?;
    if config.user.is_some() {
        user::look_up(config.user.as_deref())?;
    }
    if let Some(tenants) = Secrets::load(config)?.tenants {
        sockets::check_tenant_addresses(&tenants.addresses())?;
    }
    let listen = config.listen.iter().filter(|_| config.unix_socket.is_none());
    for entry in listen.chain(&config.metrics) {
        sockets::resolve(entry.host.as_deref(), 0)?;
    }
    config.flash_files.iter().try_for_each(flash::check)?;
    for (flag, path) in
        [("-e", &config.memory_file), ("-s", &config.unix_socket), ("--handover", &config.handover)]
    {
        path.as_deref().map_or(Ok(()), |path| check_directory(flag, path))?;
    }
    Ok(())
}

fn check_directory(flag: &str, file: &Path) -> Result<(), Failure> {
    fs::metadata(file.with_file_name("."))
        .map(drop)
        .map_err(|error| Failure::system(format!("{flag}: cannot use the directory of {file:?}: {error}")))
}

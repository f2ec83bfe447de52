//! Turns the command line and the environment into a `Config`, or into the reason why the server cannot start.

mod checks;
mod environment;
mod extended;
mod failure;
mod flags;
mod flash;
mod listen;
mod manual;
mod settings;
mod tenants_file;
#[cfg(test)]
mod tests;
mod values;

pub use failure::Failure;
pub use flags::parse;
pub use settings::{
    Config, FlashFile, Io, Listen, Pinning, Protocol, SHARDS_MAX, SaslAccounts, Security, Tls, WarmFrom,
};
pub use tenants_file::{Address, Surroundings, TenantsFile};
pub use values::cpus as cpu_list;

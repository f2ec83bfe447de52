//! What the server takes from its host: the time, secrets from files, and the service manager.

pub mod affinity;
pub mod clock;
pub mod cpus;
mod followed_files;
pub mod load_meter;
pub mod notify;
pub mod secrets;
pub mod system;
pub mod tenants_file;

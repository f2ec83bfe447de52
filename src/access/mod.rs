//! Who may use the cache, and how: accounts and their files, tenants and roles.

mod accounts;
mod directory;
pub mod password_file;
mod role;
mod tenant_state;

pub use accounts::{Account, Accounts};
pub use directory::{Credentials, Directory, Entrance, Grant, Membership, plain_name};
pub use role::Role;
pub use tenant_state::{Seat, TenantState, TransferUse};

//! The groups of `stats`. `docs/stats.md` says what each stat means.

mod flash;
mod groups;
mod mrc;
mod prefixes;
mod server;
mod settings;
mod tenants;
mod values;
mod warming;

pub use mrc::points as curve_points;
pub use server::{Process, ServerFacts, TenantFacts};
pub use values::{Row, Stats};

use super::peer::Viewer;
use super::report::Report;
use crate::protocol::Group;

/// The report must have been made for the same viewer.
pub fn view_for(viewer: Viewer, group: Group, report: &Report, server: &ServerFacts) -> Stats {
    match group {
        Group::Tenants => tenants::table(report, server),
        _ if viewer.sees_all => groups::view(group, report, server),
        _ => tenants::view(group, viewer.tenant, report, server),
    }
}

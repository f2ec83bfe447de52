//! Who may give each of the commands that concern more than one key.

use crate::access::Role;
use crate::protocol::{Admin, Answer, Group};

/// The reply to a command that is beyond `role`. What it allows covers only the caller's tenant.
pub fn denial(command: &Admin, role: Role) -> Option<Answer> {
    let needed = match command {
        Admin::ListMechanisms | Admin::Login { .. } => Role::Stranger,
        Admin::Stats(Group::Shards | Group::Extents)
        | Admin::GreetFollower
        | Admin::OpenFeed(_)
        | Admin::SwitchTenant(_)
        | Admin::Feed { .. }
        | Admin::StopFill
        | Admin::Verbosity(_)
        | Admin::MemoryLimit { .. }
        | Admin::TuneFlash(_)
        | Admin::Shutdown { .. }
        | Admin::RefreshCertificates => Role::Admin,
        Admin::Flush(_)
        | Admin::DeletePrefix(_)
        | Admin::ResetStats
        | Admin::SwitchDetail(_)
        | Admin::CloseClient(_) => Role::Member,
        Admin::Stats(_) | Admin::Dump { .. } | Admin::Watch(_) => Role::Reader,
    };
    (role < needed).then_some(if needed == Role::Admin { Answer::ADMINS_ONLY } else { Answer::READ_ONLY })
}

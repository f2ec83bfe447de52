//! Gives up root for the user that `-u` names.

use nix::errno::Errno;
use nix::sys::prctl;
use nix::unistd::{Gid, Uid, User, geteuid, getuid, seteuid, setgid, setgroups, setuid};

use crate::config::Failure;

pub struct Identity {
    uid: Uid,
    gid: Gid,
}

/// Who to become. Without root `-u` is ignored, which Helm charts rely on.
pub fn look_up(name: Option<&str>) -> Result<Option<Identity>, Failure> {
    if !getuid().is_root() && !geteuid().is_root() {
        return Ok(None);
    }
    let Some(name) = name else {
        log::warn!("running as root: use -u USER to give up its privileges");
        return Ok(None);
    };
    let failed = |error| Failure::no_user(format!("-u: cannot look up the user {name:?}: {error}"));
    if let Some(user) = User::from_name(name).map_err(failed)? {
        return Ok(Some(Identity { uid: user.uid, gid: user.gid }));
    }
    // Containers often run under a number that has no entry in /etc/passwd.
    let id = name.parse().map_err(|_| Failure::no_user(format!("-u: there is no user {name:?}")))?;
    let user = User::from_uid(Uid::from_raw(id)).map_err(failed)?;
    Ok(Some(Identity { uid: Uid::from_raw(id), gid: user.map_or(Gid::from_raw(id), |user| user.gid) }))
}

impl Identity {
    /// Runs `work` as that user, and comes back. The process must not have started a thread.
    pub fn borrow<T>(&self, work: impl FnOnce() -> T) -> Result<T, Failure> {
        let failed = |error| Failure::system(format!("-u: cannot become user {}: {error}", self.uid));
        let before = geteuid();
        seteuid(self.uid).map_err(failed)?;
        let result = work();
        seteuid(before).map_err(failed).map(|()| result)
    }

    pub fn assume(&self, core_dumps: bool) -> Result<(), Failure> {
        let failed = |error| Failure::system(format!("-u: cannot become user {}: {error}", self.uid));
        match setgroups(&[]) {
            // User namespaces may forbid the call.
            Err(Errno::EPERM) => log::warn!("-u: not permitted to leave the supplementary groups"),
            result => result.map_err(failed)?,
        }
        setgid(self.gid).and_then(|()| setuid(self.uid)).map_err(failed)?;
        if core_dumps {
            // The kernel turns core files off when a process changes its user.
            prctl::set_dumpable(true).map_err(failed)?;
        }
        Ok(())
    }
}

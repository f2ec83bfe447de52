//! SIGUSR2: starts the binary that is now on disk, with this process's command line.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{self, Child, Command};
use std::{env, fs};

pub struct Program {
    path: PathBuf,
    arguments: Vec<OsString>,
    children: Vec<Child>,
}

impl Program {
    /// Call it at the start, while the file still is the one that runs.
    pub fn find() -> Self {
        let arguments: Vec<_> = env::args_os().collect();
        let (name, running) =
            (PathBuf::from(arguments.first().cloned().unwrap_or_default()), env::current_exe());
        let search_path = env::var_os("PATH").filter(|_| name.parent() == Some(Path::new("")));
        let searched = search_path.iter().flat_map(env::split_paths).map(|directory| directory.join(&name));
        // The name that it was started by is better, since an upgrade may turn a symbolic link elsewhere.
        let is_running = |path: &PathBuf| fs::canonicalize(path).ok().as_ref() == running.as_ref().ok();
        let path = searched.chain([name.clone()]).find(is_running).or(running.ok()).unwrap_or(name);
        Self { path, arguments, children: Vec::new() }
    }

    pub fn start(&mut self) {
        if process::id() == 1 {
            return log::warn!("ignoring SIGUSR2: this is process 1, so its successor would end with it");
        }
        let mut command = Command::new(&self.path);
        if let [name, arguments @ ..] = &self.arguments[..] {
            command.arg0(name).args(arguments);
        }
        match command.spawn() {
            Ok(child) => {
                log::info!("started {:?} as process {}, to take over", self.path, child.id());
                self.children.push(child);
            }
            Err(error) => log::error!("cannot start {:?}, so this server goes on: {error}", self.path),
        }
    }

    /// Call it on SIGCHLD. Under `-d` a child ends with success, once its own has taken over.
    pub fn reap(&mut self) {
        self.children.retain_mut(|child| {
            let status = child.try_wait().unwrap_or_default();
            if let Some(status) = status.filter(|status| !status.success()) {
                log::error!("process {} did not take over ({status}), so this server goes on", child.id());
            }
            status.is_none()
        });
    }
}

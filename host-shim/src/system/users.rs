//! Which users of this machine are trusted, and whether any other user could change a path.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};

const WRITABLE_BY_ALL: u32 = 0o002;
const STICKY: u32 = 0o1000;

/// User ids.
#[derive(Clone, Debug)]
pub struct TrustedUsers(pub Vec<u32>);

impl TrustedUsers {
    /// The user that this process runs as, the one that started it with `sudo`, and root.
    pub fn of_this_process() -> Self {
        let sudoer = std::env::var("SUDO_UID").ok();
        let own = [rustix::process::geteuid().as_raw(), 0].into_iter();
        Self(own.chain(sudoer.and_then(|id| id.parse().ok())).collect())
    }

    pub fn includes(&self, user: u32) -> bool {
        self.0.contains(&user)
    }

    /// Fails if an untrusted user could replace `path`, or any directory above it.
    pub fn require_control_of(&self, path: &Path) -> Result<()> {
        // Kubernetes opens a volume to all users, but only the pod's own containers see it.
        let is_in_pod = std::env::var_os("KUBERNETES_SERVICE_HOST").is_some();
        let (written, real) = (std::path::absolute(path)?, fs::canonicalize(path)?);
        for step in written.ancestors().chain(real.ancestors()) {
            let name = step.display();
            let found =
                fs::symlink_metadata(step).with_context(|| format!("cannot read {name}"))?;
            let owner = found.uid();
            ensure!(self.includes(owner), "another user ({owner}) owns {name}");
            let is_open = found.mode() & (WRITABLE_BY_ALL | STICKY) == WRITABLE_BY_ALL;
            ensure!(
                !is_open || found.is_symlink() || is_in_pod,
                "any user can write to {name}"
            );
        }
        Ok(())
    }
}

/// Whether any user can create files in `directory`, as in `/tmp`.
pub fn is_shared(directory: &Path) -> Result<bool> {
    let shared = WRITABLE_BY_ALL | STICKY;
    Ok(fs::metadata(directory)?.mode() & shared == shared)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_directory_of_another_user_is_not_under_the_operators_control() {
        let directory = tempfile::tempdir_in("/tmp").unwrap();
        let own = rustix::process::geteuid().as_raw();
        TrustedUsers::of_this_process()
            .require_control_of(directory.path())
            .unwrap();
        let refused = TrustedUsers(vec![own + 1]).require_control_of(directory.path());
        assert_eq!(
            refused.unwrap_err().to_string(),
            format!("another user ({own}) owns {}", directory.path().display())
        );
    }
}

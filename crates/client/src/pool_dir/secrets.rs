//! The keys, certificates and tokens in a pool directory.

use std::fs;

use anyhow::{Context, Result, ensure};
use kuntur_model::UnixUser;
use kuntur_protocol::credentials::{Identity, PoolKey, Role};
use kuntur_protocol::membership::JoinCredentials;
use nix::unistd::geteuid;

use super::PoolDir;

const KEY_FILE: &str = "pool.key";

impl PoolDir {
    /// Returns this process's user as an administrator, which any user who can read the pool key is.
    pub fn get_owner_identity() -> Identity {
        Identity { name: UnixUser::get_name(geteuid().as_raw()), role: Role::Admin }
    }

    /// Creates the pool key, unless it exists.
    pub fn create_key(&self) -> Result<()> {
        self.create_secret(KEY_FILE, || {
            let mut secret = vec![0; 32];
            Ok(getrandom::fill(&mut secret).map(|()| secret)?)
        })
    }

    /// Returns true on a manager and in a personal pool, and false on a host that has joined a pool.
    pub fn has_key(&self) -> bool {
        self.0.join(KEY_FILE).exists()
    }

    pub fn load_key(&self) -> Result<PoolKey> {
        let path = self.0.join(KEY_FILE);
        let secret = fs::read(&path).with_context(|| format!("cannot read the pool's key, {}", path.display()))?;
        ensure!(secret.len() >= 32, "the pool's key, {}, is damaged; stop the pool and delete it", path.display());
        Ok(PoolKey::new(&secret))
    }

    pub fn load_credentials(&self, role: Role) -> Result<Option<JoinCredentials>> {
        self.load(&format!("{role}.token"))
    }

    pub fn save_credentials(&self, credentials: &JoinCredentials) -> Result<()> {
        self.save(&format!("{}.token", credentials.credential.identity.role), credentials, 0o600)
    }

    /// Returns the credentials of the local `daemon`: self-issued if the pool key is here, and otherwise those saved by
    /// `kuntur join`.
    pub fn get_daemon_credentials(&self, daemon: Identity) -> Result<JoinCredentials> {
        if self.has_key() {
            return Ok(JoinCredentials::self_issued(daemon, &self.load_key()?));
        }
        let role = daemon.role;
        let name = &daemon.name;
        let hint = format!("run `kuntur invite {role} {name}` on the manager, and run its output here");
        let credentials =
            self.load_credentials(role)?.with_context(|| format!("this host has not joined as a {role}; {hint}"))?;
        let joined = &credentials.credential.identity;
        ensure!(*joined == daemon, "this host joined as {joined}, and is now configured as {name}; {hint}");
        Ok(credentials)
    }

    pub fn create_secret(&self, name: &str, generate: impl FnOnce() -> Result<Vec<u8>>) -> Result<()> {
        let path = self.0.join(name);
        let write = || match self.write_temporary_file(&generate()?)?.persist_noclobber(&path) {
            // Another daemon created the file concurrently.
            Err(persist_error) if persist_error.error.kind() == std::io::ErrorKind::AlreadyExists => Ok(()),
            result => anyhow::Ok(result.map(drop)?),
        };
        if path.exists() { Ok(()) } else { write().with_context(|| format!("cannot create {}", path.display())) }
    }
}

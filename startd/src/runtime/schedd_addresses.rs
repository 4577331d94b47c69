//! The current address and token for each schedd.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};

use kuntur_client::PoolDir;
use kuntur_protocol::{Daemon, DaemonAddress};

#[derive(Clone)]
pub enum ScheddAddresses {
    /// The address is read from the schedd's lock file, and the token is the startd's own. The address is never cached,
    /// because another process may reuse a dead schedd's port.
    Personal(PoolDir, String),
    /// The addresses and scoped tokens received from the negotiator, by schedd name.
    Shared(Arc<Mutex<HashMap<String, DaemonAddress>>>),
}

impl ScheddAddresses {
    pub fn new(pool_directory: &PoolDir, token: &str) -> ScheddAddresses {
        if pool_directory.is_shared() {
            ScheddAddresses::Shared(Arc::default())
        } else {
            ScheddAddresses::Personal(pool_directory.clone(), token.into())
        }
    }

    pub fn insert(&self, schedd: String, address: DaemonAddress) {
        if let ScheddAddresses::Shared(addresses) = self {
            lock(addresses).insert(schedd, address);
        }
    }

    pub fn get_address(&self, schedd: &str) -> Option<DaemonAddress> {
        match self {
            ScheddAddresses::Personal(pool_directory, token) => {
                pool_directory.get_daemon_address(Daemon::Schedd, token)
            }
            ScheddAddresses::Shared(addresses) => lock(addresses).get(schedd).cloned(),
        }
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("the mutex is not poisoned")
}

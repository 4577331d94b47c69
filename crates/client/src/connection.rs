//! The client for a pool's daemons, and its discovery of addresses and credentials.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use kuntur_classad::Ad;
use kuntur_model::Clock;
use kuntur_protocol::ad_stream::AD_LINES_MEDIA_TYPE;
use kuntur_protocol::api::{AttestLocalUser, Attestation, Call, Endpoint, LocateSchedd, Query, ScheddsQuery};
use kuntur_protocol::credentials::{Credential, PoolKey, Role};
use kuntur_protocol::membership::{JoinCredentials, Membership};
use kuntur_protocol::{ApiError, Daemon, DaemonAddress};
use reqwest::{RequestBuilder, Response};
use tokio::sync::{Mutex, OnceCell};

use crate::{ClientError, HttpTransport, PoolDir, ad_stream, transport};

/// How long a request is retried while a standby manager takes over.
const FAILOVER_TIMEOUT: Duration = Duration::from_secs(15);
/// The delay after every manager has been tried once.
const FAILOVER_RETRY_INTERVAL: Duration = Duration::from_millis(200);
/// How long a fetched address and token are cached. It is shorter than the token's lifetime.
const CACHE_TTL: Duration = Duration::from_secs(300);

type Result<T, E = ClientError> = std::result::Result<T, E>;

/// Sends each request to the daemon that serves it: the leading negotiator, or one schedd.
pub struct Client {
    discovery: Discovery,
    /// The schedd to call. `None` selects the local schedd, or the pool's only one.
    schedd: Option<String>,
    /// The identity to impersonate instead of this process's own.
    principal: Option<Credential>,
    transport: HttpTransport,
    socket_client: OnceCell<reqwest::Client>,
    managers: TtlCache<Vec<DaemonAddress>>,
    /// The index of the manager that last responded.
    leader_index: AtomicUsize,
    /// `None` for the schedd on the local Unix socket.
    schedd_address: TtlCache<Option<DaemonAddress>>,
}

/// The source of a client's addresses and credentials.
#[derive(Clone)]
enum Discovery {
    PoolDir(PoolDir),
    Managers(Vec<DaemonAddress>),
}

impl Client {
    /// Creates a client that reads the addresses and this user's credentials from `pool_dir`.
    pub fn new(pool_dir: PoolDir) -> Client {
        Client::with_discovery(Discovery::PoolDir(pool_dir))
    }

    /// Creates a client from a negotiator's address, its certificate pin and a token. It reads no local file, and asks
    /// the negotiator for a schedd's address.
    pub fn from_address(negotiator: DaemonAddress) -> Client {
        Client::with_discovery(Discovery::Managers(vec![negotiator]))
    }

    /// Like [`Client::from_address`], and fails over among all managers of `pool`.
    pub fn from_membership(pool: &Membership, token: &str) -> Client {
        Client::with_discovery(Discovery::Managers(pool.get_manager_addresses(token)))
    }

    fn with_discovery(discovery: Discovery) -> Client {
        Client {
            discovery,
            schedd: None,
            principal: None,
            transport: HttpTransport::default(),
            socket_client: OnceCell::new(),
            managers: TtlCache::default(),
            leader_index: AtomicUsize::new(0),
            schedd_address: TtlCache::default(),
        }
    }

    /// Returns a client with the same credentials for the schedd `name`, or for the default schedd.
    pub fn for_schedd(&self, name: Option<String>) -> Client {
        Client {
            schedd: name,
            principal: self.principal.clone(),
            transport: self.transport.clone(),
            ..Client::with_discovery(self.discovery.clone())
        }
    }

    /// Returns `None` for the default schedd.
    pub fn selected_schedd(&self) -> Option<&str> {
        self.schedd.as_deref()
    }

    /// Returns a client with exactly the permissions of `caller`. Its requests fail unless it can read the pool key.
    pub fn impersonate(&self, caller: Credential) -> Client {
        Client { principal: Some(caller), ..self.for_schedd(None) }
    }

    /// Returns the name of each connected schedd, and a client for it.
    pub async fn connect_all_schedds(&self) -> Result<Vec<(String, Client)>> {
        let names = self.collect_ads(&ScheddsQuery).await?.into_iter().filter_map(|schedd| schedd.string("Name"));
        Ok(names.map(|name| (name.clone(), self.for_schedd(Some(name)))).collect())
    }

    /// Returns a client that presents the machine's token, and the machine's name, if the caller has no credential for
    /// `role`. This is the case for root on a worker.
    pub fn as_machine(&self, role: Role) -> Option<(Client, String)> {
        let Discovery::PoolDir(pool_dir) = &self.discovery else { return None };
        let is_attested = role == Role::User && pool_dir.socket_path().exists();
        let has_joined = load_user_credentials(pool_dir).is_some_and(|user| user.credential.identity.has_role(role));
        if pool_dir.has_key() || is_attested || has_joined {
            return None;
        }
        let pool = pool_dir.load_membership().ok()?;
        let machine = pool_dir.load_credentials(Role::Machine).ok()??;
        Some((Client::from_membership(&pool, &machine.token), machine.credential.identity.name))
    }

    /// Returns the name under which the schedd authenticates the caller.
    pub fn get_user_name(&self) -> String {
        let credential = match &self.discovery {
            Discovery::Managers(managers) => {
                managers.first().and_then(|manager| Credential::decode_unverified(&manager.token))
            }
            Discovery::PoolDir(pool_dir) if self.schedd.is_none() && pool_dir.socket_path().exists() => None,
            Discovery::PoolDir(pool_dir) => load_user_credentials(pool_dir).map(|user| user.credential),
        };
        credential.map_or_else(PoolDir::get_owner_identity, |credential| credential.identity).name
    }

    pub async fn call<C: Call>(&self, request: &C) -> Result<C::Response> {
        read_response::<C>(self.post(request).await?).await
    }

    /// Calls `visit` for each ad as it arrives. An error from `visit` cancels the query.
    pub async fn query<Q: Query, E: From<ClientError>>(
        &self,
        request: &Q,
        visit: impl FnMut(Ad) -> Result<(), E>,
    ) -> Result<(), E> {
        ad_stream::receive_ads(Q::DAEMON, self.post(request).await?, visit).await
    }

    /// Like [`Client::query`], for a `visit` that cannot fail.
    pub async fn for_each_ad<Q: Query>(&self, request: &Q, mut visit: impl FnMut(Ad)) -> Result<()> {
        let visit = |ad| {
            visit(ad);
            Ok(())
        };
        self.query(request, visit).await
    }

    pub async fn collect_ads<Q: Query>(&self, request: &Q) -> Result<Vec<Ad>> {
        let mut ads = Vec::new();
        self.for_each_ad(request, |ad| ads.push(ad)).await?;
        Ok(ads)
    }

    async fn post<E: Endpoint>(&self, request: &E) -> Result<Response> {
        let pool_dir = match &self.discovery {
            Discovery::PoolDir(pool_dir) if !pool_dir.is_shared() => {
                return self.post_to(&self.locate_personal_daemon(pool_dir, E::DAEMON).await?, request).await;
            }
            Discovery::PoolDir(pool_dir) => Some(pool_dir),
            Discovery::Managers(_) => None,
        };
        if E::DAEMON == Daemon::Negotiator {
            return self.post_to_leader(request).await;
        }
        match (self.schedd_address.get_or_fetch(self.locate_schedd(pool_dir)).await?, pool_dir) {
            (Some(schedd), _) => self.post_to(&schedd, request).await,
            (None, pool_dir) => self.post_to_socket(pool_dir.expect("a local schedd has a directory"), request).await,
        }
    }

    async fn locate_personal_daemon(&self, pool_dir: &PoolDir, daemon: Daemon) -> Result<DaemonAddress> {
        let Some(address) = pool_dir.wait_for_address(daemon).await.map_err(ClientError::PoolDir)? else {
            return Err(ClientError::NotRunning { directory: pool_dir.path().to_owned(), daemon });
        };
        let key = pool_dir.load_key().map_err(ClientError::PoolDir)?;
        Ok(DaemonAddress { address: address.to_string(), pin: None, token: self.issue_token(&key) })
    }

    /// Returns `None` if the selected schedd is the one on the Unix socket in `pool_dir`.
    async fn locate_schedd(&self, pool_dir: Option<&PoolDir>) -> Result<Option<DaemonAddress>> {
        // The Unix socket would authenticate this process instead of the principal.
        let pool_dir = pool_dir.filter(|pool_dir| self.principal.is_none() && pool_dir.socket_path().exists());
        let is_local = match (pool_dir, &self.schedd) {
            (None, _) => false,
            (Some(_), None) => true,
            (Some(pool_dir), Some(name)) => {
                self.attest_local_user(pool_dir).await.is_ok_and(|local| local.schedd.eq_ignore_ascii_case(name))
            }
        };
        if is_local {
            return Ok(None);
        }
        let response = self.post_to_leader(&LocateSchedd { schedd: self.schedd.clone() }).await?;
        read_response::<LocateSchedd>(response).await.map(Some)
    }

    /// Fails over to the next manager only if the request certainly had no effect.
    async fn post_to_leader<E: Endpoint>(&self, request: &E) -> Result<Response> {
        let managers = self.managers.get_or_fetch(self.find_managers()).await?;
        let deadline = Instant::now() + FAILOVER_TIMEOUT;
        loop {
            let index = self.leader_index.load(Ordering::Relaxed);
            match self.post_to(&managers[index % managers.len()], request).await {
                Err(ClientError::Api(ApiError::NotLeader(_)) | ClientError::Unreachable { was_sent: false, .. })
                    if managers.len() > 1 && Instant::now() < deadline => {}
                result => return result,
            }
            self.leader_index.store(index + 1, Ordering::Relaxed);
            if (index + 1).is_multiple_of(managers.len()) {
                tokio::time::sleep(FAILOVER_RETRY_INTERVAL).await;
            }
        }
    }

    async fn find_managers(&self) -> Result<Vec<DaemonAddress>> {
        let pool_dir = match &self.discovery {
            Discovery::PoolDir(pool_dir) => pool_dir,
            Discovery::Managers(managers) if self.principal.is_none() => return Ok(managers.clone()),
            Discovery::Managers(_) => {
                return Err(ClientError::PoolDir(anyhow::anyhow!("impersonation needs the pool key")));
            }
        };
        let token = match (pool_dir.load_key(), load_user_credentials(pool_dir)) {
            (Ok(key), _) => self.issue_token(&key),
            (Err(error), _) if self.principal.is_some() => return Err(ClientError::PoolDir(error)),
            (_, Some(credentials)) => credentials.token,
            _ if pool_dir.socket_path().exists() => self.attest_local_user(pool_dir).await?.token,
            _ => return Err(ClientError::NoCredential { user: PoolDir::get_owner_identity().name }),
        };
        Ok(pool_dir.load_membership().map_err(ClientError::PoolDir)?.get_manager_addresses(&token))
    }

    fn issue_token(&self, key: &PoolKey) -> String {
        match &self.principal {
            Some(principal) => key.issue_token(&principal.clone().into_short_lived(Clock::unix())),
            None => key.issue_self_token(&PoolDir::get_owner_identity()),
        }
    }

    async fn attest_local_user(&self, pool_dir: &PoolDir) -> Result<Attestation> {
        read_response::<AttestLocalUser>(self.post_to_socket(pool_dir, &AttestLocalUser).await?).await
    }

    async fn post_to_socket<E: Endpoint>(&self, pool_dir: &PoolDir, request: &E) -> Result<Response> {
        let build_client = async || transport::build_unix_socket_client(&pool_dir.socket_path());
        let client = self.socket_client.get_or_init(build_client).await;
        send_request(client.post(format!("http://localhost{}", E::PATH)), request, None).await
    }

    async fn post_to<E: Endpoint>(&self, daemon: &DaemonAddress, request: &E) -> Result<Response> {
        send_request(self.transport.build_request(daemon, E::PATH), request, Some(&daemon.address)).await
    }
}

fn load_user_credentials(pool_dir: &PoolDir) -> Option<JoinCredentials> {
    [Role::Admin, Role::User].into_iter().find_map(|role| pool_dir.load_credentials(role).ok().flatten())
}

/// `address` is for error messages, and is `None` for the Unix socket.
async fn send_request<E: Endpoint>(builder: RequestBuilder, request: &E, address: Option<&str>) -> Result<Response> {
    let body = serde_json::to_vec(request)
        .map_err(|error| ApiError::BadRequest(format!("cannot encode the request for {}: {error}", E::PATH)))?;
    // The daemon would close the connection during the upload, and its error response would be lost.
    if body.len() > E::MAX_BODY_BYTES {
        return Err(ClientError::RequestTooLarge { path: E::PATH, bytes: body.len(), max_bytes: E::MAX_BODY_BYTES });
    }
    let result = builder.header(reqwest::header::ACCEPT, AD_LINES_MEDIA_TYPE).body(body).send().await;
    let response = result.map_err(|error| ClientError::Unreachable {
        daemon: E::DAEMON,
        address: address.map(str::to_owned),
        was_sent: !error.is_connect(),
        cause: error.without_url().into(),
    })?;
    let status = response.status();
    if status.is_success() {
        return Ok(response);
    }
    let message = response.text().await.map_err(|error| ClientError::invalid_response(E::DAEMON, error))?;
    Err(ApiError::from_response(status, message).into())
}

async fn read_response<C: Call>(response: Response) -> Result<C::Response> {
    response.json().await.map_err(|error| ClientError::invalid_response(C::DAEMON, error))
}

/// One value that is fetched again after `CACHE_TTL`.
#[derive(Default)]
struct TtlCache<T>(Mutex<Option<(Instant, T)>>);

impl<T: Clone> TtlCache<T> {
    async fn get_or_fetch(&self, fetch: impl Future<Output = Result<T>>) -> Result<T> {
        match &mut *self.0.lock().await {
            Some((fetched_at, value)) if fetched_at.elapsed() < CACHE_TTL => Ok(value.clone()),
            stale => Ok(stale.insert((Instant::now(), fetch.await?)).1.clone()),
        }
    }
}

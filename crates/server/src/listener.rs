//! The TCP and Unix socket listeners. Every request is authenticated before it is routed.

use std::fs::{self, Permissions};
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::{Arc, Mutex, OnceLock};

use anyhow::{Context, Result};
use axum::Router;
use axum::http::{Request, header};
use axum::response::Response;
use axum::serve::Listener;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use kuntur_client::IDLE_TIMEOUT;
use kuntur_protocol::ApiError;
use kuntur_protocol::credentials::Credential;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::socket::{setsockopt, sockopt};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpSocket, UnixListener};
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use crate::error_response::to_error_response;
use crate::routes::CertificateExpiry;
use crate::tls::CertificateChain;
use crate::x509::CertificateInfo;
use crate::{Authenticator, Caller, Routes};

/// Enough for a link with each machine of the largest pool.
const MAX_OPEN_FILES: u64 = 1 << 17;
/// After a restart all machines reconnect at once, and a full backlog delays a connection by at least a second.
const BACKLOG: u32 = 4096;

/// Raises the soft `RLIMIT_NOFILE`, often 1024, to `MAX_OPEN_FILES` or the hard limit. Returns the soft limit that the
/// process had before the first call.
pub fn raise_open_file_limit() -> u64 {
    static INITIAL_SOFT_LIMIT: OnceLock<u64> = OnceLock::new();
    *INITIAL_SOFT_LIMIT.get_or_init(|| {
        let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE).expect("Linux has RLIMIT_NOFILE");
        if let Err(error) = setrlimit(Resource::RLIMIT_NOFILE, MAX_OPEN_FILES.clamp(soft, hard), hard) {
            tracing::warn!("cannot raise the limit of {soft} open files; each machine and job needs some: {error}");
        }
        soft
    })
}

pub struct Server {
    listener: TcpListener,
    address: SocketAddr,
    tls: Option<TlsAcceptor>,
    /// The certificate in the TLS chain that expires first.
    certificate: Option<CertificateInfo>,
    socket: Option<UnixListener>,
}

impl Server {
    /// Listens on `host`, with TLS if `certificate_chain` is given. By default it listens on all addresses with TLS, and
    /// only on loopback without. Port 0 selects a free port.
    pub fn bind(host: Option<IpAddr>, port: u16, certificate_chain: Option<CertificateChain>) -> Result<Server> {
        raise_open_file_limit();
        let certificate =
            certificate_chain.as_ref().map(|own| CertificateInfo::find_first_to_expire(&own.chain)).transpose()?;
        let tls = certificate_chain
            .map(CertificateChain::into_server_config)
            .transpose()?
            .map(|config| TlsAcceptor::from(Arc::new(config)));
        let listen = || {
            let (socket, host) = match host.or(tls.is_none().then_some(Ipv4Addr::LOCALHOST.into())) {
                Some(host @ IpAddr::V4(_)) => (TcpSocket::new_v4()?, host),
                Some(host) => (TcpSocket::new_v6()?, host),
                None => create_wildcard_socket()?,
            };
            socket.set_reuseaddr(true)?;
            socket.bind((host, port).into())?;
            socket.listen(BACKLOG)
        };
        let listener = listen().with_context(|| format!("cannot listen on port {port}"))?;
        Ok(Server { address: listener.local_addr()?, listener, tls, certificate, socket: None })
    }

    /// Also listens on a Unix socket at `path`, to which every local user may connect.
    pub fn bind_unix_socket(&mut self, path: &Path) -> Result<()> {
        _ = fs::remove_file(path);
        let bind = || {
            let listener = UnixListener::bind(path)?;
            fs::set_permissions(path, Permissions::from_mode(0o666))?;
            io::Result::Ok(listener)
        };
        self.socket = Some(bind().with_context(|| format!("cannot listen on {}", path.display()))?);
        Ok(())
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Serves until the future is dropped.
    pub async fn serve<S: Clone + Send + Sync + 'static>(self, authenticator: Authenticator, routes: Routes<S>) -> ! {
        let Server { mut listener, tls, certificate, mut socket, .. } = self;
        let router =
            routes.into_router(certificate.as_ref().map(|certificate| CertificateExpiry(certificate.not_after)));
        if let Some(certificate) = certificate {
            tokio::spawn(certificate.log_expiry_warnings());
        }
        let create_connection = |remote_address, local_credential| Connection {
            authenticator: authenticator.clone(),
            router: router.clone(),
            remote_address,
            local_credential,
            permit: Mutex::default(),
        };
        loop {
            tokio::select! {
                (stream, remote_address) = Listener::accept(&mut listener) => {
                    _ = stream.set_nodelay(true);
                    let connection = create_connection(Some(remote_address.ip().to_canonical()), None);
                    match tls.clone() {
                        Some(tls) => tokio::spawn(connection.serve_tls(tls, stream)),
                        None => tokio::spawn(connection.serve(stream)),
                    };
                }
                Some((stream, _)) = async { Some(Listener::accept(socket.as_mut()?).await) } => {
                    let Ok(peer) = stream.peer_cred() else { continue };
                    let mut connection = create_connection(None, None);
                    tokio::spawn(async move {
                        // The user name lookup can block on a directory service.
                        let authenticate = move || Authenticator::authenticate_uid(peer.uid());
                        connection.local_credential = tokio::task::spawn_blocking(authenticate).await.ok();
                        connection.serve(stream).await;
                    });
                }
            }
        }
    }
}

/// Returns a socket and the address with which it accepts IPv4 and, if the kernel has it, IPv6.
fn create_wildcard_socket() -> io::Result<(TcpSocket, IpAddr)> {
    let Ok(dual_stack) = TcpSocket::new_v6() else { return Ok((TcpSocket::new_v4()?, Ipv4Addr::UNSPECIFIED.into())) };
    setsockopt(&dual_stack, sockopt::Ipv6V6Only, &false)?;
    Ok((dual_stack, Ipv6Addr::UNSPECIFIED.into()))
}

struct Connection {
    authenticator: Authenticator,
    router: Router,
    remote_address: Option<IpAddr>,
    /// The peer's credential, on a Unix socket.
    local_credential: Option<Credential>,
    permit: Mutex<Option<OwnedSemaphorePermit>>,
}

impl Connection {
    async fn serve_tls(self, tls: TlsAcceptor, stream: tokio::net::TcpStream) {
        match timeout(IDLE_TIMEOUT, tls.accept(stream)).await {
            Ok(Ok(stream)) => self.serve(stream).await,
            Ok(Err(error)) if error.kind() == io::ErrorKind::InvalidData => {
                self.authenticator.log_rejection(format_args!(
                    "TLS handshake with {} failed: {error}; a host that pins another certificate needs a join token from `kuntur invite`",
                    self.describe_peer()
                ))
            }
            _ => {}
        }
    }

    async fn serve(self, stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static) {
        let connection = Arc::new(self);
        let service = service_fn(|request| connection.clone().handle_request(request));
        let mut http = http1::Builder::new();
        http.timer(TokioTimer::new()).header_read_timeout(IDLE_TIMEOUT);
        _ = http.serve_connection(TokioIo::new(stream), service).with_upgrades().await;
    }

    async fn handle_request(self: Arc<Self>, mut request: Request<Incoming>) -> Result<Response, !> {
        let uri = request.uri().clone();
        let token = request.headers().get(header::AUTHORIZATION).and_then(|value| value.to_str().ok());
        let response = match self.authenticate(token.and_then(|token| token.strip_prefix("Bearer "))).await {
            Ok(caller) => {
                request.extensions_mut().insert(caller);
                request.extensions_mut().insert(self.authenticator.clone());
                TowerToHyperService::new(self.router.clone()).call(request).await?
            }
            Err(error) => to_error_response(error),
        };
        if let Some(error) = response.extensions().get::<ApiError>().filter(|error| error.is_rejection()) {
            let path = uri.path();
            let reason = error.to_string();
            self.authenticator
                .log_rejection(format_args!("refused {path:.100} from {}: {reason:?}", self.describe_peer()));
        }
        Ok(response)
    }

    async fn authenticate(&self, token: Option<&str>) -> Result<Caller, ApiError> {
        let credential = match &self.local_credential {
            Some(credential) => credential.clone(),
            None => self.authenticator.authenticate_token(token).await?,
        };
        self.authenticator.check_user_limits(
            &credential.identity,
            &mut self.permit.lock().expect("nothing panics while it is held"),
        )?;
        Ok(Caller { credential, remote_address: self.remote_address })
    }

    fn describe_peer(&self) -> String {
        self.remote_address.map_or("this host".into(), |address| address.to_string())
    }
}

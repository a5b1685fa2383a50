//! Accepting connections, and routing a known peer's new sockets to its session.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::mpsc::{Receiver, Sender, channel};
use tokio::task::AbortHandle;
use tokio::time::{sleep, timeout};

use super::handshake::{HandshakeError, Purpose, authenticate};
use super::session::{self, Side};
use super::{Channel, Peer, Role};
use crate::endpoint::Context;
use crate::error::explain;
use crate::state::Shared;
use crate::{Connection, Endpoint, Error};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// Beyond this many unproven sockets the oldest is dropped, so strangers cannot lock a real peer out.
const UNPROVEN_MAX: usize = 128;
const BACKLOG: u32 = 4096;

/// Takes connections from peers that know the secret.
///
/// The port stays open until the listener and its connections are all dropped: they recover through it.
pub struct Listener {
    address: SocketAddr,
    endpoint: Endpoint,
    accepted: Mutex<mpsc::Receiver<(Arc<Shared>, Peer)>>,
    door: Arc<Door>,
}

/// Keeps the port open.
struct Door {
    routes: Arc<Routes>,
    task: AbortHandle,
    origin: crate::fork::Origin,
}

struct Routes {
    context: Arc<Context>,
    /// Whether a peer could reach the port by another of our addresses.
    is_wildcard: bool,
    /// `None` once the listener is dropped.
    opening: Mutex<Option<Opening>>,
    sessions: Mutex<HashMap<u128, Route>>,
}

#[derive(Clone)]
struct Opening {
    accepted: mpsc::Sender<(Arc<Shared>, Peer)>,
    door: Arc<Door>,
}

#[derive(Clone)]
struct Route {
    relinks: Sender<Channel>,
    data: Sender<Channel>,
}

/// The sockets that a session's dialer opens later.
pub(super) struct Arrivals {
    pub(super) relinks: Receiver<Channel>,
    pub(super) data: Receiver<Channel>,
    session: u128,
    door: Arc<Door>,
}

impl Listener {
    pub(crate) fn bind(endpoint: &Endpoint, address: &str) -> Result<Self, Error> {
        let failed = |error| Error::Listen { address: address.into(), cause: explain(&error) };
        let handle = &endpoint.runtime().handle;
        let _within_runtime = handle.enter();
        let socket = bind(address).map_err(failed)?;
        let address = socket.local_addr().map_err(failed)?;
        let routes = Arc::new(Routes {
            context: endpoint.context().clone(),
            is_wildcard: address.ip().is_unspecified(),
            opening: Mutex::default(),
            sessions: Mutex::default(),
        });
        let (sender, accepted) = mpsc::channel();
        // Held until the opening is there, so that the first peer is not turned away.
        let mut opening = routes.opening.lock();
        let task = handle.spawn(accept_sockets(socket, routes.clone())).abort_handle();
        let door = Arc::new(Door { routes: routes.clone(), task, origin: endpoint.origin() });
        *opening = Some(Opening { accepted: sender, door: door.clone() });
        Ok(Self { address, endpoint: endpoint.clone(), accepted: Mutex::new(accepted), door })
    }

    /// The address that was really bound.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Waits for the next peer. Peers that fail the handshake are logged and never returned.
    pub fn accept(&self, timeout: Duration) -> Result<Connection, Error> {
        self.endpoint.origin().check()?;
        let timed_out =
            |_| Error::Timeout { what: format!("a connection to {}", self.address), waited: timeout };
        let (shared, peer) = self.accepted.lock().recv_timeout(timeout).map_err(timed_out)?;
        Ok(Connection::new(shared, self.endpoint.clone(), peer))
    }
}

impl std::fmt::Debug for Listener {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Listener({})", self.address)
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if !self.door.origin.is_inherited() {
            self.door.routes.opening.lock().take();
            self.accepted.get_mut().try_iter().for_each(|(shared, _)| turn_away(&shared));
        }
    }
}

impl Drop for Door {
    fn drop(&mut self) {
        if !self.origin.is_inherited() {
            self.task.abort();
        }
    }
}

impl Arrivals {
    pub(super) fn is_wildcard(&self) -> bool {
        self.door.routes.is_wildcard
    }
}

impl Drop for Arrivals {
    fn drop(&mut self) {
        self.door.routes.sessions.lock().remove(&self.session);
    }
}

fn bind(address: &str) -> io::Result<TcpListener> {
    let address =
        std::net::ToSocketAddrs::to_socket_addrs(address)?.next().ok_or(io::ErrorKind::AddrNotAvailable)?;
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    // Lets a process that was just killed be restarted on its port.
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

fn turn_away(shared: &Shared) {
    shared.state.lock().closing = Some(Some("it takes no new connections".into()));
    shared.attention.notify_one();
}

async fn accept_sockets(socket: TcpListener, routes: Arc<Routes>) {
    let mut unproven = VecDeque::<AbortHandle>::new();
    loop {
        match socket.accept().await {
            Ok((stream, address)) => {
                unproven.retain(|task| !task.is_finished());
                if unproven.len() == UNPROVEN_MAX {
                    unproven.pop_front().inspect(|oldest| oldest.abort());
                }
                unproven.push_back(tokio::spawn(screen(stream, address, routes.clone())).abort_handle());
            }
            Err(error) => {
                routes.context.warn_once(format!("cannot accept a connection: {}", explain(&error)));
                sleep(Duration::from_millis(100)).await;
            }
        }
    }
}

async fn screen(mut stream: TcpStream, address: SocketAddr, routes: Arc<Routes>) {
    _ = stream.set_nodelay(true);
    let handshake = authenticate(&mut stream, &routes.context.config.secret, Role::Acceptor);
    match timeout(HANDSHAKE_TIMEOUT, handshake).await {
        Ok(Ok(())) => drop(tokio::spawn(admit(Channel::new(stream), address, routes))),
        Ok(Err(HandshakeError::Io(_))) | Err(_) => tracing::debug!("{address} did not finish the handshake"),
        Ok(Err(error)) => routes.context.warn_once(format!("refused {}: {error}", address.ip())),
    }
}

async fn admit(mut channel: Channel, address: SocketAddr, routes: Arc<Routes>) -> io::Result<()> {
    let find = |session| routes.sessions.lock().get(&session).cloned();
    let route = match channel.expect().await? {
        Purpose::Open { session } => return open(channel, address, session, &routes).await,
        Purpose::Relink { session } => find(session).map(|route| route.relinks),
        Purpose::Data { session } => find(session).map(|route| route.data),
    };
    channel.send(&route.is_some());
    channel.flush().await?;
    if let Some(route) = route {
        _ = route.try_send(channel);
    }
    Ok(())
}

async fn open(mut control: Channel, address: SocketAddr, session: u128, routes: &Routes) -> io::Result<()> {
    const QUEUED_MAX: usize = 4;
    let opening = routes.opening.lock().clone();
    control.send(&opening.is_some());
    let Some(Opening { accepted, door }) = opening else { return control.flush().await };
    let ((relink_sender, relinks), (data_sender, data)) = (channel(QUEUED_MAX), channel(QUEUED_MAX));
    routes.sessions.lock().insert(session, Route { relinks: relink_sender, data: data_sender });
    let side = Side::Acceptor(Arrivals { relinks, data, session, door });
    match session::start(routes.context.clone(), control, address.to_string(), side).await {
        Ok(connection) => accepted.send(connection).unwrap_or_else(|unsent| turn_away(&unsent.0.0)),
        Err(error) => tracing::warn!("{error}"),
    }
    Ok(())
}

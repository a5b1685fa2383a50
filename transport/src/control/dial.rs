//! Reaching a listener, the first time and again.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::{TcpStream, lookup_host};
use tokio::time::{Instant, sleep, timeout};

use super::channel::STEP_TIMEOUT;
use super::handshake::{HandshakeError, Purpose, authenticate};
use super::session::{self, Side};
use super::{Channel, Peer, Role};
use crate::Error;
use crate::config::random;
use crate::endpoint::Context;
use crate::state::Shared;

const TCP_CONNECT_TIMEOUT: Duration = Duration::from_secs(2);

/// Pauses that double from 5 ms to `max`.
pub(super) struct Backoff {
    next: Duration,
    max: Duration,
}

impl Backoff {
    pub(super) fn up_to(max: Duration) -> Self {
        Self { next: Duration::from_millis(5), max }
    }

    pub(super) async fn pause(&mut self) {
        sleep(self.next).await;
        self.next = (self.next * 2).min(self.max);
    }
}

/// Opens an authenticated socket. Returns `None` if the listener turns the purpose down.
pub(super) async fn dial(
    context: &Context,
    address: SocketAddr,
    purpose: Purpose,
) -> Result<Option<Channel>, HandshakeError> {
    let mut stream =
        timeout(TCP_CONNECT_TIMEOUT, TcpStream::connect(address)).await.map_err(io::Error::from)??;
    if stream.local_addr()? == address {
        // Dialling a free local port long enough ends in a socket connected to itself.
        return Err(io::Error::from_raw_os_error(libc::ECONNREFUSED).into());
    }
    stream.set_nodelay(true)?;
    let handshake = authenticate(&mut stream, &context.config.secret, Role::Dialer);
    timeout(STEP_TIMEOUT, handshake).await.map_err(io::Error::from)??;
    let mut channel = Channel::new(stream);
    channel.send(&purpose);
    Ok(channel.expect::<bool>().await?.then_some(channel))
}

pub(crate) async fn connect(context: Arc<Context>, address: String) -> Result<(Arc<Shared>, Peer), Error> {
    let session = random();
    let patience = context.config.connect_timeout;
    let began = Instant::now();
    let mut backoff = Backoff::up_to(Duration::from_millis(200));
    let channel = loop {
        // The last try gets a fair chance, however little time is left.
        let left = patience.saturating_sub(began.elapsed()).max(TCP_CONNECT_TIMEOUT);
        let unanswered =
            |_| Err(io::Error::new(io::ErrorKind::TimedOut, "it did not answer the handshake").into());
        match timeout(left, dial_by_name(&context, &address, session)).await.unwrap_or_else(unanswered) {
            Ok(channel) => break channel,
            Err(HandshakeError::Io(error))
                if error.kind() != io::ErrorKind::InvalidInput && began.elapsed() < patience =>
            {
                backoff.pause().await;
            }
            Err(error) => return Err(error.about(&address)),
        }
    };
    session::start(context, channel, address, Side::Dialer { session }).await
}

async fn dial_by_name(context: &Context, name: &str, session: u128) -> Result<Channel, HandshakeError> {
    let mut outcome = Err(io::Error::other("the name has no address").into());
    for address in lookup_host(name).await? {
        let refused = || io::Error::other("the listener takes no new connections").into();
        outcome = dial(context, address, Purpose::Open { session })
            .await
            .and_then(|channel| channel.ok_or_else(refused));
        if !matches!(outcome, Err(HandshakeError::Io(_))) {
            break;
        }
    }
    outcome
}

/// Finds the peer of a session again, on any of its addresses. Fails only once the peer is known to be gone;
/// the session has the deadline.
pub(super) async fn redial(
    context: Arc<Context>,
    addresses: Vec<SocketAddr>,
    session: u128,
) -> Result<Channel, String> {
    let mut backoff = Backoff::up_to(Duration::from_millis(500));
    loop {
        for (index, &address) in addresses.iter().enumerate() {
            match dial(&context, address, Purpose::Relink { session }).await {
                Ok(Some(channel)) => return Ok(channel),
                // Only the first address is known to lead to the peer.
                _ if index > 0 => {}
                Err(HandshakeError::Io(error)) if error.kind() == io::ErrorKind::ConnectionRefused => {
                    return Err("its process has ended; see its log for the cause".into());
                }
                Err(HandshakeError::Io(_)) => {}
                Ok(None) | Err(_) => {
                    return Err("it has ended or restarted; see its log for the cause".into());
                }
            }
        }
        backoff.pause().await;
    }
}

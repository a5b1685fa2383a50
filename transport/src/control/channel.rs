//! Length-prefixed messages on an authenticated control socket.

use std::io;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncWriteExt, Interest};
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::error::printable;

pub(crate) const MESSAGE_BYTES_MAX: usize = 1 << 20;
const FRAME_BYTES_MAX: usize = MESSAGE_BYTES_MAX + 64;
const LENGTH_BYTES: usize = 4;
/// How long a peer may take over one step of a negotiation.
pub(super) const STEP_TIMEOUT: Duration = Duration::from_secs(20);

/// Why a step of a negotiation gave nothing.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Setback {
    /// One side cannot do it. Both know, and can go on to something else.
    #[error("{0}")]
    Declined(String),
    /// The channel is of no more use.
    #[error(transparent)]
    Channel(#[from] io::Error),
}

pub(crate) struct Channel {
    stream: TcpStream,
    incoming: Vec<u8>,
    outgoing: Vec<u8>,
}

impl Channel {
    pub(super) fn new(stream: TcpStream) -> Self {
        Self { stream, incoming: Vec::new(), outgoing: Vec::new() }
    }

    pub(crate) fn stream(&self) -> &TcpStream {
        &self.stream
    }

    /// The bare socket. No message may be in flight.
    pub(super) fn into_socket(self) -> io::Result<std::net::TcpStream> {
        self.stream.into_std()
    }

    /// Queues a message. It leaves during `receive` or `flush`, so two senders cannot block each other.
    pub(super) fn send(&mut self, message: &impl Serialize) {
        let bytes = postcard::to_stdvec(message).expect("control messages can be encoded");
        self.outgoing.extend((bytes.len() as u32).to_le_bytes());
        self.outgoing.extend(bytes);
    }

    pub(super) async fn flush(&mut self) -> io::Result<()> {
        let outgoing = std::mem::take(&mut self.outgoing);
        timeout(STEP_TIMEOUT, self.stream.write_all(&outgoing)).await?
    }

    /// Waits for the next message, without a deadline. Cancelling it loses nothing.
    pub(super) async fn receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        loop {
            if !self.outgoing.is_empty() {
                // A failure shows again on reading, after whatever the peer said last.
                let sent = self.stream.try_write(&self.outgoing).unwrap_or_else(|error| match error.kind() {
                    io::ErrorKind::WouldBlock => 0,
                    _ => self.outgoing.len(),
                });
                self.outgoing.drain(..sent);
            }
            if let Some(message) = take_message(&mut self.incoming)? {
                return Ok(message);
            }
            let both = Interest::READABLE | Interest::WRITABLE;
            self.stream.ready(if self.outgoing.is_empty() { Interest::READABLE } else { both }).await?;
            self.incoming.reserve(4096);
            match self.stream.try_read_buf(&mut self.incoming) {
                Ok(0) => {
                    return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the connection was closed"));
                }
                Err(error) if error.kind() != io::ErrorKind::WouldBlock => return Err(error),
                _ => {}
            }
        }
    }

    /// Waits for the next step of a negotiation.
    pub(super) async fn expect<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        timeout(STEP_TIMEOUT, self.receive()).await?
    }

    /// Sends our side of a step, and returns the peer's.
    pub(crate) async fn exchange<T: Serialize + DeserializeOwned>(&mut self, ours: &T) -> io::Result<T> {
        self.send(ours);
        self.flush().await?;
        self.expect().await
    }

    /// Exchanges a step that either side may have failed. Returns what we keep and what the peer sent;
    /// both sides are declined if either failed.
    pub(crate) async fn agree<Kept, Sent: Serialize + DeserializeOwned>(
        &mut self,
        ours: Result<(Kept, Sent), String>,
    ) -> Result<(Kept, Sent), Setback> {
        let (kept, sent) = match ours {
            Ok((kept, sent)) => (Ok(kept), Ok(sent)),
            Err(cause) => (Err(cause.clone()), Err(cause)),
        };
        match (kept, self.exchange(&sent).await?) {
            (Ok(kept), Ok(theirs)) => Ok((kept, theirs)),
            (Err(cause), _) => Err(Setback::Declined(cause)),
            (_, Err(cause)) => Err(Setback::Declined(format!("on the peer, {}", printable(&cause)))),
        }
    }
}

pub(super) fn take_message<T: DeserializeOwned>(incoming: &mut Vec<u8>) -> io::Result<Option<T>> {
    let malformed = |cause: String| io::Error::new(io::ErrorKind::InvalidData, cause);
    let Some((len, rest)) = incoming.split_first_chunk::<LENGTH_BYTES>() else { return Ok(None) };
    let len = u32::from_le_bytes(*len) as usize;
    if len > FRAME_BYTES_MAX {
        return Err(malformed(format!(
            "a control message of {len} bytes is over the limit of {FRAME_BYTES_MAX}"
        )));
    }
    let Some(bytes) = rest.get(..len) else { return Ok(None) };
    let message = postcard::from_bytes(bytes)
        .map_err(|error| malformed(format!("a control message is malformed: {error}")))?;
    incoming.drain(..LENGTH_BYTES + len);
    Ok(Some(message))
}

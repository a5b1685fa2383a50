//! Buffered, vectored I/O on a non-blocking socket. Small pieces share a buffer; large ones move straight
//! between the socket and their own memory.

use std::collections::VecDeque;
use std::io;
use std::net::TcpStream;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use super::frame::HEADER_BYTES;
use crate::memory::Memory;

/// Below this, a copy costs less than an entry in the kernel's vector.
const COPY_BELOW_BYTES: usize = 1024;
const SEND_BUFFER_BYTES: usize = 256 << 10;
const RECEIVE_BUFFER_BYTES: usize = 32 << 10;
const VECTOR_MAX: usize = 256;

/// Bytes that somebody else keeps mapped.
struct Piece {
    start: *mut u8,
    len: usize,
    _owner: Option<Arc<Memory>>,
}

// SAFETY: whoever queues a piece promises that it stays valid, whichever thread moves it.
unsafe impl Send for Piece {}

#[derive(Default)]
struct Pieces(VecDeque<Piece>);

impl Pieces {
    fn advance(&mut self, mut bytes: usize) -> usize {
        while let Some(piece) = self.0.front_mut() {
            if bytes < piece.len {
                (piece.start, piece.len) = (piece.start.wrapping_add(bytes), piece.len - bytes);
                return 0;
            }
            bytes -= piece.len;
            self.0.pop_front();
        }
        bytes
    }

    /// Sends from, or receives into, the first pieces and then `tail`. `None` means that it would block.
    fn transfer(&self, socket: &TcpStream, tail: &mut [u8], send: bool) -> io::Result<Option<usize>> {
        let mut vector = [std::mem::MaybeUninit::<libc::iovec>::uninit(); VECTOR_MAX];
        let parts =
            self.0.iter().map(|piece| (piece.start, piece.len)).chain([(tail.as_mut_ptr(), tail.len())]);
        let count = vector
            .iter_mut()
            .zip(parts.filter(|&(_, len)| len > 0))
            .map(|(entry, (start, len))| entry.write(libc::iovec { iov_base: start.cast(), iov_len: len }))
            .count();
        let fd = socket.as_raw_fd();
        // SAFETY: the first `count` entries are set, and each names memory that is valid for the transfer.
        // An all-zero `msghdr` is an empty one.
        let moved = unsafe {
            let mut message: libc::msghdr = std::mem::zeroed();
            (message.msg_iov, message.msg_iovlen) = (vector.as_mut_ptr().cast(), count as _);
            let first = vector[0].assume_init();
            // The vectored calls cost measurably more, which shows in the latency of small messages.
            match (send, count) {
                (true, 1) => libc::send(fd, first.iov_base, first.iov_len, libc::MSG_NOSIGNAL),
                (true, _) => libc::sendmsg(fd, &message, libc::MSG_NOSIGNAL),
                (false, 1) => libc::recv(fd, first.iov_base, first.iov_len, 0),
                (false, _) => libc::recvmsg(fd, &mut message, 0),
            }
        };
        match usize::try_from(moved).map_err(|_| io::Error::last_os_error()) {
            Ok(0) => Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the peer closed its socket")),
            Ok(moved) => Ok(Some(moved)),
            Err(error) if matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) => {
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }
}

/// Bytes waiting to be sent.
pub(super) struct Outgoing {
    pieces: Pieces,
    /// Never grows, so pieces can point into it.
    buffer: Vec<u8>,
}

impl Outgoing {
    pub(super) fn new() -> Self {
        Self { pieces: Pieces::default(), buffer: Vec::with_capacity(SEND_BUFFER_BYTES) }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.pieces.0.is_empty()
    }

    /// Whether a header and one piece of payload can be queued.
    pub(super) fn has_room(&self) -> bool {
        self.buffer.len() + HEADER_BYTES + COPY_BELOW_BYTES <= SEND_BUFFER_BYTES
            && self.pieces.0.len() < VECTOR_MAX
    }

    pub(super) fn push_header(&mut self, header: [u8; HEADER_BYTES]) {
        // SAFETY: a header is short enough to be copied before `push` returns.
        unsafe { self.push(header.as_ptr(), HEADER_BYTES, None) };
    }

    /// # Safety
    /// The bytes must stay mapped until they are sent or `self` is dropped, by `owner` or otherwise.
    pub(super) unsafe fn push(&mut self, start: *const u8, len: usize, owner: Option<&Arc<Memory>>) {
        if len >= COPY_BELOW_BYTES {
            return self.pieces.0.push_back(Piece { start: start.cast_mut(), len, _owner: owner.cloned() });
        }
        let used = self.buffer.len();
        assert!(used + len <= self.buffer.capacity(), "callers check for room");
        let copy = self.buffer.as_mut_ptr().wrapping_add(used);
        // SAFETY: the source is mapped, and the copy fills spare capacity that nothing else refers to.
        unsafe {
            start.copy_to_nonoverlapping(copy, len);
            self.buffer.set_len(used + len);
        }
        match self.pieces.0.back_mut() {
            Some(last) if last.start.wrapping_add(last.len) == copy => last.len += len,
            _ if len > 0 => self.pieces.0.push_back(Piece { start: copy, len, _owner: None }),
            _ => {}
        }
    }

    /// Sends what the socket takes. Returns whether that was everything.
    pub(super) fn flush(&mut self, socket: &TcpStream) -> io::Result<bool> {
        while !self.is_empty() {
            let Some(sent) = self.pieces.transfer(socket, &mut [], true)? else { return Ok(false) };
            self.pieces.advance(sent);
        }
        self.buffer.clear();
        Ok(true)
    }
}

/// Bytes received, and where the payload in progress goes.
pub(super) struct Incoming {
    targets: Pieces,
    buffer: Box<[u8]>,
    start: usize,
    end: usize,
}

impl Incoming {
    pub(super) fn new() -> Self {
        Self { targets: Pieces::default(), buffer: vec![0; RECEIVE_BUFFER_BYTES].into(), start: 0, end: 0 }
    }

    /// Directs the next `len` bytes of the stream to `start`.
    ///
    /// # Safety
    /// They must stay mapped, and free to be written, until they are filled or `self` is dropped.
    pub(super) unsafe fn expect(&mut self, start: *mut u8, len: usize, owner: Option<&Arc<Memory>>) {
        let buffered = if self.targets.0.is_empty() { len.min(self.end - self.start) } else { 0 };
        // SAFETY: the caller vouches for the target, and the source is within the buffer.
        unsafe { self.buffer[self.start..].as_ptr().copy_to_nonoverlapping(start, buffered) };
        self.start += buffered;
        if buffered < len {
            let (start, len) = (start.wrapping_add(buffered), len - buffered);
            self.targets.0.push_back(Piece { start, len, _owner: owner.cloned() });
        }
    }

    pub(super) fn is_within_payload(&self) -> bool {
        !self.targets.0.is_empty()
    }

    /// The next header, once it and all the payload before it have arrived.
    pub(super) fn next_header(&mut self) -> Option<[u8; HEADER_BYTES]> {
        let header = *self.buffer[self.start..self.end].first_chunk()?;
        self.start += HEADER_BYTES;
        Some(header)
    }

    /// Receives once, after the buffered headers have been taken. Returns whether that filled the buffer,
    /// or `None` if nothing was waiting.
    pub(super) fn fill(&mut self, socket: &TcpStream) -> io::Result<Option<bool>> {
        self.buffer.copy_within(self.start..self.end, 0);
        (self.start, self.end) = (0, self.end - self.start);
        let received = self.targets.transfer(socket, &mut self.buffer[self.end..], false)?;
        Ok(received.map(|received| {
            self.end += self.targets.advance(received);
            self.end == self.buffer.len()
        }))
    }
}

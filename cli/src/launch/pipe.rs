//! What a launcher and its child say to each other. Both are the same build, so nothing is versioned.

use std::io::Read;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::failure::Failure;

/// The first message to a child.
#[derive(Serialize, Deserialize)]
pub struct Orders<T> {
    pub launcher: u32,
    pub body: T,
}

#[derive(Serialize, Deserialize)]
pub enum Report<N> {
    News(N),
    Log(String),
    Failed(Failure),
}

/// A message behind its length.
pub fn frame(message: &impl Serialize) -> Vec<u8> {
    let bytes = postcard::to_stdvec(message).expect("messages are plain data");
    [&(bytes.len() as u32).to_le_bytes()[..], &bytes].concat()
}

/// The next message, unless the other side has gone.
pub fn receive<T: DeserializeOwned>(pipe: &mut impl Read) -> Option<T> {
    let (mut len, mut bytes) = ([0; 4], Vec::new());
    pipe.read_exact(&mut len).ok()?;
    pipe.take(u32::from_le_bytes(len).into()).read_to_end(&mut bytes).ok()?;
    postcard::from_bytes(&bytes).ok()
}

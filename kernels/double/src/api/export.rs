//! Device memory for a NIC, in the form that the transport's simulated one recognises.

use std::ffi::{CStr, c_int};
use std::fs::File;
use std::io::Write;
use std::os::fd::{FromRawFd, IntoRawFd};

use super::{Out, SUCCESS, entered, give};
use crate::machine::setting;
use crate::require;

const SYNC_MEMOPS: u32 = 6;
const DMA_BUF_FD: u32 = 1;

fn memfd(name: &CStr) -> File {
    // SAFETY: the name is a C string.
    let fd = unsafe { libc::memfd_create(name.as_ptr(), libc::MFD_CLOEXEC) };
    require!(fd >= 0, "memfd_create: {}", std::io::Error::last_os_error());
    // SAFETY: the descriptor is new, and ours alone.
    unsafe { File::from_raw_fd(fd) }
}

#[unsafe(no_mangle)]
extern "C" fn cuPointerSetAttribute(value: &u32, attribute: u32, address: usize) -> u32 {
    require!((attribute, *value) == (SYNC_MEMOPS, 1), "attribute {attribute} of a pointer is not modelled");
    let (machine, device) = entered();
    machine.memory.check_device(device, address, 1, "cuPointerSetAttribute");
    machine.memory.move_to_file(address, memfd(c"gpu-memory"));
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn cuMemGetHandleForAddressRange(
    fd: Out<c_int>,
    address: usize,
    bytes: usize,
    kind: u32,
    flags: u64,
) -> u32 {
    require!(
        (kind, flags) == (DMA_BUF_FD, 0) && setting("DMA_BUF", 1) == 1,
        "a handle that is not supported"
    );
    require!(
        (address | bytes).is_multiple_of(4096),
        "a dma-buf of {bytes} bytes at {address:#x} is not whole pages"
    );
    let (machine, device) = entered();
    machine.memory.check_device(device, address, bytes, "dma-buf");
    let mut file = memfd(c"dma-buf");
    file.write_all(&[address, bytes].map(|number| (number as u64).to_le_bytes()).concat())
        .expect("a memfd takes a write");
    give(fd, file.into_raw_fd())
}

//! Copies that mind the cache.

/// Starts loading the first lines of a copy; the hardware prefetcher takes over on long ones.
#[inline]
pub(crate) fn prefetch(start: *const u8, len: usize) {
    let first_line = start.map_addr(|address| address & !63);
    for offset in (0..start.addr() % 64 + len.min(512)).step_by(64) {
        let line = first_line.wrapping_add(offset);
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch reads nothing, and faults on no address.
        unsafe {
            std::arch::x86_64::_mm_prefetch(line.cast(), std::arch::x86_64::_MM_HINT_T0);
        }
        #[cfg(target_arch = "aarch64")]
        // SAFETY: as above.
        unsafe {
            std::arch::asm!("prfm pldl1keep, [{}]", in(reg) line, options(nostack, readonly, preserves_flags));
        }
    }
}

/// Copies `len` bytes. If `streaming`, a long copy goes round the cache: claiming lines that another core has
/// read takes over twice as long on processors made of several dies.
///
/// # Safety
/// As for [`std::ptr::copy_nonoverlapping`].
#[inline]
pub(crate) unsafe fn copy(from: *const u8, to: *mut u8, len: usize, streaming: bool) {
    const STREAMING_FROM_BYTES: usize = 16 << 10;
    // SAFETY: the caller vouches for both ranges, and `stream` handles a part of them.
    unsafe {
        let streamed = if streaming && len >= STREAMING_FROM_BYTES { stream(from, to, len) } else { 0 };
        from.add(streamed).copy_to_nonoverlapping(to.add(streamed), len - streamed);
    }
}

/// Copies the leading cache lines, if `to` starts one. Returns their length.
#[cfg(target_arch = "x86_64")]
unsafe fn stream(from: *const u8, to: *mut u8, len: usize) -> usize {
    use std::arch::x86_64::{_mm_loadu_si128, _mm_sfence, _mm_stream_si128};
    let lines = if to.addr().is_multiple_of(64) { len / 64 } else { 0 };
    // SAFETY: the offsets are below `len`, and the stores aligned. The fence orders them before later stores.
    unsafe {
        for line in 0..lines {
            for offset in [0, 16, 32, 48].map(|part| line * 64 + part) {
                _mm_stream_si128(to.add(offset).cast(), _mm_loadu_si128(from.add(offset).cast()));
            }
        }
        _mm_sfence();
    }
    lines * 64
}

#[cfg(not(target_arch = "x86_64"))]
unsafe fn stream(_: *const u8, _: *mut u8, _: usize) -> usize {
    0
}

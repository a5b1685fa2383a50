//! Loading PTX, and launching its kernels.

use std::ffi::CString;
use std::marker::PhantomData;
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::{CUfunction, CUmodule};

use super::device::Handle;
use super::driver::call;
use super::{Arguments, Device, Error, Result, Stream, signature};

/// The blocks of a launch, and the threads of each.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Grid {
    /// Blocks along x, y and z. With none, the launch does nothing.
    pub blocks: [u32; 3],
    /// Threads in a block, all along x.
    pub threads: u32,
}

impl Grid {
    /// `BLOCK` in `common.cuh`.
    pub const BLOCK: u32 = 256;

    /// At least `threads` threads, in a row of blocks of [`Self::BLOCK`].
    pub fn covering(threads: usize) -> Self {
        let blocks = u32::try_from(threads.div_ceil(Self::BLOCK as usize)).unwrap_or(u32::MAX);
        Self { blocks: [blocks, 1, 1], threads: Self::BLOCK }
    }
}

/// The kernels of one PTX file, compiled for a device.
#[derive(Debug, Clone)]
pub struct Module(Arc<Loaded>);

#[derive(Debug)]
struct Loaded {
    device: Device,
    raw: Handle<CUmodule>,
    ptx: &'static str,
}

impl Module {
    /// Compiles `ptx`, or takes the result from the driver's cache.
    pub fn load(device: &Device, ptx: &'static str) -> Result<Self> {
        let (text, mut raw) = (c_string(ptx)?, null_mut());
        // SAFETY: the text ends in a zero. The driver writes one handle, which `Drop` unloads.
        unsafe { call!(device, cuModuleLoadData(&mut raw, text.as_ptr().cast())) }?;
        Ok(Self(Arc::new(Loaded { device: device.clone(), raw: Handle(raw), ptx })))
    }

    /// The kernel `name`, if the PTX gives it the parameters `A`.
    pub fn kernel<A: Arguments>(&self, name: &str) -> Result<Kernel<A>> {
        let Some(declared) = signature::declared(self.0.ptx, name) else {
            return Err(Error::Signature(format!("{name} is not in its module")));
        };
        if declared != A::PARAMETERS {
            return Err(Error::Signature(format!("{name} takes {declared:?}, not {:?}", A::PARAMETERS)));
        }
        let (name, mut raw) = (c_string(name)?, null_mut());
        // SAFETY: the name ends in a zero. The driver writes one handle, which lasts as long as the module.
        unsafe { call!(self.0.device, cuModuleGetFunction(&mut raw, self.0.raw.0, name.as_ptr())) }?;
        Ok(Kernel { module: self.clone(), raw: Handle(raw), arguments: PhantomData })
    }
}

fn c_string(text: &str) -> Result<CString> {
    CString::new(text).map_err(|_| Error::Signature("has a zero byte in its text".into()))
}

impl Drop for Loaded {
    fn drop(&mut self) {
        if self.device.quiesce() {
            // SAFETY: the module is ours, none of its kernels is left, and no work is queued.
            let _ = unsafe { call!(self.device, cuModuleUnload(self.raw.0)) };
        }
    }
}

/// A kernel that takes the tuple `A`.
#[derive(Debug)]
pub struct Kernel<A> {
    module: Module,
    raw: Handle<CUfunction>,
    arguments: PhantomData<fn(A)>,
}

impl<A: Arguments> Kernel<A> {
    /// Queues the kernel.
    ///
    /// # Safety
    /// With this grid and these arguments, the kernel stays inside live buffers.
    pub unsafe fn launch(&self, stream: &Stream, grid: Grid, arguments: A) -> Result<()> {
        if grid.blocks.contains(&0) {
            return Ok(());
        }
        let ([x, y, z], device) = (grid.blocks, &self.module.0.device);
        arguments.with_addresses(|addresses| {
            let (kernel, addresses) = (self.raw.0, addresses.as_mut_ptr());
            // SAFETY: `A` matches the kernel's parameters, which the driver copies before it returns.
            unsafe {
                call!(
                    device,
                    cuLaunchKernel(
                        kernel,
                        x,
                        y,
                        z,
                        grid.threads,
                        1,
                        1,
                        0,
                        stream.raw.0,
                        addresses,
                        null_mut()
                    )
                )
            }
        })
    }
}

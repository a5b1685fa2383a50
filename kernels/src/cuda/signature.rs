//! Kernels' parameters, as Rust declares them and as PTX does. The driver compares neither with the other.

use std::ffi::c_void;

use bytemuck::Pod;

use super::DevicePtr;

/// How a kernel takes one parameter, with its size in bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Parameter {
    /// An integer or a pointer.
    Integer(usize),
    /// A floating-point number.
    Float(usize),
    /// A structure, by value.
    Struct(usize),
}

/// A value that a kernel can take. For a `#[repr(C)]` structure, an empty `impl` is right.
pub trait Argument: Pod {
    /// How the kernel takes it.
    const PARAMETER: Parameter = Parameter::Struct(size_of::<Self>());
}

macro_rules! scalars {
    ($kind:ident: $($scalar:ty),*) => {
        $(impl Argument for $scalar {
            const PARAMETER: Parameter = Parameter::$kind(size_of::<Self>());
        })*
    };
}
scalars!(Integer: i32, u32, u64);
scalars!(Float: f32, f64);

impl<T: Pod> Argument for DevicePtr<T> {
    const PARAMETER: Parameter = Parameter::Integer(8);
}

/// All of a kernel's arguments: a tuple of up to twelve.
pub trait Arguments: Copy {
    /// How the kernel takes each.
    const PARAMETERS: &[Parameter];

    /// Lends `launch` the address of each.
    fn with_addresses<R>(self, launch: impl FnOnce(&mut [*mut c_void]) -> R) -> R;
}

macro_rules! tuples {
    () => {};
    ($first:ident $($rest:ident)*) => {
        #[allow(non_snake_case)]
        impl<$first: Argument, $($rest: Argument),*> Arguments for ($first, $($rest),*) {
            const PARAMETERS: &[Parameter] = &[$first::PARAMETER, $($rest::PARAMETER),*];

            fn with_addresses<R>(self, launch: impl FnOnce(&mut [*mut c_void]) -> R) -> R {
                let (mut $first, $(mut $rest),*) = self;
                launch(&mut [(&raw mut $first).cast(), $((&raw mut $rest).cast()),*])
            }
        }
        tuples!($($rest)*);
    };
}
tuples!(A B C D E F G H I J K L);

/// The parameters of the kernel `name` in `ptx`.
pub(super) fn declared(ptx: &str, name: &str) -> Option<Vec<Parameter>> {
    let (_, rest) = ptx.split_once(&format!(".entry {name}("))?;
    rest.split_once(')')?.0.split(',').map(parameter).collect()
}

/// Reads `.param .u32 name` or `.param .align 8 .b8 name[24]`.
fn parameter(declaration: &str) -> Option<Parameter> {
    if let Some((_, len)) = declaration.trim().strip_suffix(']').and_then(|text| text.split_once('[')) {
        return len.parse().ok().map(Parameter::Struct);
    }
    let (kind, bits) = declaration.split_whitespace().nth(1)?.split_at_checked(2)?;
    let bytes = bits.parse::<usize>().ok()? / 8;
    Some(if kind == ".f" { Parameter::Float(bytes) } else { Parameter::Integer(bytes) })
}

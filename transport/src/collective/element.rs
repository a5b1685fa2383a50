//! The types that collectives carry, and their arithmetic.
//!
//! Every operation is commutative down to the bit, so two ranks that combine each other's values agree.

use bytemuck::Pod;

/// How the values of all ranks become one.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reduction {
    /// Integers wrap around.
    Sum,
    /// NaN if any value is NaN. `-0.0` is below `0.0`.
    Min,
    /// NaN if any value is NaN. `0.0` is above `-0.0`.
    Max,
}

/// A type that collectives carry: `f32`, `f64`, `i32`, `i64`, `u64` or `u8`.
pub trait Element: sealed::Arithmetic {}

mod sealed {
    pub trait Arithmetic: bytemuck::Pod {
        const NAME: &str;
        fn sum(self, other: Self) -> Self;
        fn least(self, other: Self) -> Self;
        fn greatest(self, other: Self) -> Self;
    }
}

macro_rules! integers {
    ($($type:ty),*) => {$(
        impl Element for $type {}

        impl sealed::Arithmetic for $type {
            const NAME: &str = stringify!($type);

            #[inline]
            fn sum(self, other: Self) -> Self {
                self.wrapping_add(other)
            }

            #[inline]
            fn least(self, other: Self) -> Self {
                self.min(other)
            }

            #[inline]
            fn greatest(self, other: Self) -> Self {
                self.max(other)
            }
        }
    )*};
}

macro_rules! floats {
    ($($type:ty),*) => {$(
        impl Element for $type {}

        impl sealed::Arithmetic for $type {
            const NAME: &str = stringify!($type);

            #[inline]
            fn sum(self, other: Self) -> Self {
                // Which of two NaNs survives an addition depends on their order, so all become one NaN.
                let sum = self + other;
                Self::from_bits(sum.to_bits() | if sum.is_nan() { !0 } else { 0 })
            }

            #[inline]
            fn least(self, other: Self) -> Self {
                // Where neither is less, both are taken: that keeps a NaN, and the sign of `-0.0`.
                let pick = |a: Self, b: Self| if a < b { a } else { b }.to_bits();
                Self::from_bits(pick(self, other) | pick(other, self))
            }

            #[inline]
            fn greatest(self, other: Self) -> Self {
                -(-self).least(-other)
            }
        }
    )*};
}

integers!(i32, i64, u64, u8);
floats!(f32, f64);

/// Combines a peer's elements into ours. Both slices are aligned for the type and equally long.
pub(super) type Kernel = fn(&mut [u8], &[u8]);

pub(super) fn kernel<T: Element>(reduction: Reduction) -> Kernel {
    match reduction {
        Reduction::Sum => |ours, theirs| combine(ours, theirs, T::sum),
        Reduction::Min => |ours, theirs| combine(ours, theirs, T::least),
        Reduction::Max => |ours, theirs| combine(ours, theirs, T::greatest),
    }
}

/// Gathers by reducing: each byte is zero on all ranks but the one that supplies it.
pub(super) fn overlay(ours: &mut [u8], theirs: &[u8]) {
    combine(ours, theirs, |a: u8, b| a | b);
}

fn combine<T: Pod>(ours: &mut [u8], theirs: &[u8], operation: impl Fn(T, T) -> T) {
    let (ours, theirs) = (bytemuck::cast_slice_mut(ours), bytemuck::cast_slice(theirs));
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        // SAFETY: the processor has AVX2.
        return unsafe { zip_with_avx2(ours, theirs, operation) };
    }
    zip_with(ours, theirs, operation);
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
fn zip_with_avx2<T: Pod>(ours: &mut [T], theirs: &[T], operation: impl Fn(T, T) -> T) {
    zip_with(ours, theirs, operation);
}

#[inline(always)]
fn zip_with<T: Pod>(ours: &mut [T], theirs: &[T], operation: impl Fn(T, T) -> T) {
    for (ours, &theirs) in ours.iter_mut().zip(theirs) {
        *ours = operation(*ours, theirs);
    }
}

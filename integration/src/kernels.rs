//! Kernels for the tests and benchmarks, with a body for each backend.

use fencework::{Arguments, Backend, BoxError, Fence, Queue, Result, kernel};

/// Runs `body` on the device's actor, on any backend, as an operation on `arguments`.
#[track_caller]
pub fn closure(
    queue: &Queue,
    arguments: impl Arguments,
    mut body: impl FnMut() -> Result<(), BoxError> + Send + 'static,
) -> Result<Fence> {
    match queue.backend() {
        // SAFETY: it touches no buffer.
        Backend::Cuda => unsafe { queue.cuda(arguments, move |_, _| body()) },
        _ => queue.try_host(arguments, move |_| body()),
    }
}

/// Depends on the order of its arguments, so that a result tells which inputs it was made of.
pub fn mix(left: u64, centre: u64, right: u64) -> u64 {
    let hash =
        left.wrapping_mul(0x9E37_79B9_7F4A_7C15) ^ centre.wrapping_mul(0xC2B2_AE3D_27D4_EB4F);
    let hash = hash.wrapping_add(right);
    (hash ^ hash >> 29).wrapping_add(1)
}

/// [`mix`] in CUDA C.
pub const MIX: &str = "
    __device__ unsigned long long mix(unsigned long long l, unsigned long long c, unsigned long long r) {
        unsigned long long h = (l * 0x9E3779B97F4A7C15ull ^ c * 0xC2B2AE3D27D4EB4Full) + r;
        return (h ^ h >> 29) + 1;
    }";

/// [`step`], for those who call the driver themselves.
pub const STEP_SOURCE: &str = r#"extern "C" __global__ void step(unsigned long long expected, unsigned long long *counter, size_t counter_len) {
    *counter = *counter == expected ? expected + 1 : ~0ull;
}"#;

/// A kernel that keeps the GPU busy for a given time. It ends at once if the GPU's clock is set back.
pub const SPIN_SOURCE: &str = r#"extern "C" __global__ void spin(unsigned long long nanoseconds) {
    unsigned long long start, now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
    do {
        asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    } while (now - start < nanoseconds);
}"#;

kernel! {
    /// Adds one to a counter, which must hold `expected`. Out of order, it never recovers.
    pub fn step(expected: u64, counter: &mut [u64]);
    host { counter[0] = if counter[0] == expected { expected + 1 } else { u64::MAX } }
    unsafe cuda(threads = 1, block = 1) "*counter = *counter == expected ? expected + 1 : ~0ull;"

    /// As [`step`], with the expected value in a buffer.
    pub fn step_from(expected: &[u64], counter: &mut [u64]);
    host { counter[0] = if counter[0] == expected[0] { expected[0] + 1 } else { u64::MAX } }
    unsafe cuda(threads = 1, block = 1) "*counter = *counter == *expected ? *expected + 1 : ~0ull;"

    /// Sets every element.
    pub fn set(value: u64, target: &out [u64]);
    host { target.fill(value) }
    unsafe cuda(threads = target.len(), block = 32) "if (tid < target_len) target[tid] = value;"

    /// One cell of a stencil.
    pub fn stencil(left: &[u64], centre: &[u64], right: &[u64], cell: &out [u64]);
    host { cell[0] = mix(left[0], centre[0], right[0]) }
    unsafe cuda(threads = 1, block = 1) uses [MIX] "*cell = mix(*left, *centre, *right);"

    /// `target = source + amount`.
    pub fn offset(amount: u64, source: &[u64], target: &out [u64]);
    require(source.len() == target.len());
    host { target.iter_mut().zip(source).for_each(|(target, source)| *target = source + amount) }
    unsafe cuda(threads = target.len(), block = 32) "if (tid < target_len) target[tid] = source[tid] + amount;"

    /// Each element is mixed of one from each input, which wrap round, and of `salt`.
    pub fn blend(salt: u64, a: &[u64], b: &[u64], target: &out [u64]);
    require(target.is_empty() || !(a.is_empty() || b.is_empty()));
    host { target.iter_mut().enumerate().for_each(|(i, target)| *target = mix(a[i % a.len()], salt, b[i % b.len()])) }
    unsafe cuda(threads = target.len()) uses [MIX] "if (tid < target_len) target[tid] = mix(a[tid % a_len], salt, b[tid % b_len]);"

    /// As [`blend`], with the target as its second input.
    pub fn stir(salt: u64, a: &[u64], target: &mut [u64]);
    require(target.is_empty() || !a.is_empty());
    host { target.iter_mut().enumerate().for_each(|(i, target)| *target = mix(a[i % a.len()], salt, *target)) }
    unsafe cuda(threads = target.len()) uses [MIX] "if (tid < target_len) target[tid] = mix(a[tid % a_len], salt, target[tid]);"

    /// `sum += term`.
    pub fn add(term: &[u64], sum: &mut [u64]);
    require(term.len() == sum.len());
    host { sum.iter_mut().zip(term).for_each(|(sum, term)| *sum += term) }
    unsafe cuda(threads = sum.len(), block = 32) "if (tid < sum_len) sum[tid] += term[tid];"
}

//! Groups in a process that can start no more threads. This is one test, since it limits the whole process.

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use fencework::Result;
use fencework_integration::assert_fails;
use fencework_integration::lab::{Lab, Target};
use fencework_integration::ranks::sum_of;

/// How many more threads the process may start.
static THREADS_LEFT: AtomicUsize = AtomicUsize::new(usize::MAX);

/// Takes the place of the C library's function, since no limit of the system's binds root.
#[unsafe(no_mangle)]
unsafe extern "C" fn pthread_create(
    thread: *mut c_void,
    attributes: *const c_void,
    start: *const c_void,
    argument: *mut c_void,
) -> c_int {
    type Create =
        unsafe extern "C" fn(*mut c_void, *const c_void, *const c_void, *mut c_void) -> c_int;
    if THREADS_LEFT.try_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_err() {
        return libc::EAGAIN;
    }
    // SAFETY: the C library's function has this type, and gets the caller's arguments.
    unsafe {
        let real = libc::dlsym(libc::RTLD_NEXT, c"pthread_create".as_ptr());
        std::mem::transmute::<*mut c_void, Create>(real)(thread, attributes, start, argument)
    }
}

/// Each thread in turn is the one that cannot start: the groups' own, and then each rank's.
fn run_out_of_threads(target: Target, threads_needed: usize) -> Result<()> {
    let lab = Lab::new(target);
    for threads in 0..threads_needed {
        let rt = lab.builder(4).build()?;
        THREADS_LEFT.store(threads, Relaxed);
        let outcome = rt.ranks(|_| -> Result<()> { panic!("a rank has run") });
        THREADS_LEFT.store(usize::MAX, Relaxed);
        assert_fails!(outcome, Unavailable, "cannot start a thread");
        assert_eq!(rt.ranks(|world| sum_of(&world, 1))?, [4; 4]);
        rt.shutdown()?;
    }
    Ok(())
}

#[test]
fn ranks_fail_when_threads_run_out() -> Result<()> {
    run_out_of_threads(Target::Host, 4)?;
    run_out_of_threads(Target::Cuda, 5)
}

//! A thread or a process may end without `shutdown`. It then loses no failure, and does not abort.

use std::any::Any;
use std::cell::RefCell;
use std::process::Command;
use std::time::Duration;

use fencework::{Buffer, Device, Runtime};
use fencework_integration::standin::{Printed, run_isolated};

const CASE: &str = "TEST_EXIT_CASE";

fn run_again(test: &str, case: &str) -> Printed {
    let mut command = Command::new(std::env::current_exe().unwrap());
    run_isolated(command.args([test, "--nocapture"]).env(CASE, case))
}

fn failing() -> (Device, Buffer<u8>) {
    let device = Runtime::host(1).unwrap().device(0).unwrap();
    let mut x = device.zeros(1).unwrap();
    device.host((), |()| std::thread::sleep(Duration::from_millis(50))).unwrap();
    device.try_host(&mut x, |_| Err("planted".into())).unwrap();
    (device, x)
}

/// It runs itself in a child process, once for each way to end.
#[test]
fn an_unseen_failure_is_printed() {
    match std::env::var(CASE).as_deref() {
        Ok("device last") => drop(failing().0),
        Ok("buffer last") => drop(failing()),
        Ok("never dropped") => {
            let (device, _) = failing();
            device.barrier().unwrap().wait().unwrap();
            std::mem::forget(device);
        }
        _ => {
            for case in ["device last", "buffer last", "never dropped"] {
                let printed = run_again("an_unseen_failure_is_printed", case);
                assert!(
                    printed.is_success && printed.err.matches("planted").count() == 1,
                    "{case}: {printed:?}"
                );
            }
        }
    }
}

thread_local! {
    static KEPT: RefCell<Option<Box<dyn Any>>> = const { RefCell::new(None) };
}

/// A handle of each kind, with work that is held for good and actors that have fallen asleep.
fn handles() -> fencework::Result<Box<dyn Any>> {
    let rt = Runtime::host(2)?;
    let (device, gate, world) = (rt.device(0)?, rt.semaphore(0), rt.world()?);
    let mut cell = rt.device(1)?.zeros::<u8>(1)?;
    let graph = rt.record("fill", &mut cell, |cell| rt.device(1)?.fill(1, cell).map(drop))?;
    let stream = device.stream()?;
    let held = stream.after(gate.at(1)).zeros::<u8>(1)?;
    let read = held.read()?;
    // An actor that is still awake only makes the test less strict.
    std::thread::sleep(Duration::from_millis(50));
    device.barrier()?.wait()?;
    std::thread::sleep(Duration::from_millis(50));
    Ok(Box::new((cell, graph, stream, held, read, world, device, rt, gate)))
}

/// The thread-local is made first, so it is dropped after those that the runtime's calls make.
fn keep_until_the_thread_ends() {
    KEPT.set(None);
    KEPT.set(Some(handles().unwrap()));
}

#[test]
fn handles_are_dropped_at_any_stage_of_an_end() {
    match std::env::var(CASE).as_deref() {
        Ok("exit") => {
            let _handles = handles().unwrap();
            std::process::exit(0)
        }
        Ok("thread-local at exit") => {
            keep_until_the_thread_ends();
            std::process::exit(0)
        }
        Ok("thread-local") => std::thread::spawn(keep_until_the_thread_ends).join().unwrap(),
        Ok("panic") => {
            let panicking = std::thread::spawn(|| {
                let _handles = handles().unwrap();
                panic!("planted");
            });
            assert!(panicking.join().is_err());
        }
        _ => {
            for case in ["exit", "thread-local at exit", "thread-local", "panic"] {
                let printed = run_again("handles_are_dropped_at_any_stage_of_an_end", case);
                let panics = printed.err.matches("panicked at").count();
                assert!(printed.is_success, "{case}: {printed:?}");
                assert_eq!(panics, usize::from(case == "panic"), "{case}: {printed:?}");
            }
        }
    }
}

/// Records and replays a graph, and prints its result.
fn use_a_graph(rt: &Runtime) {
    let device = rt.device(0).unwrap();
    let mut graph = rt.record("read", (), |()| device.constant(&[7u8])?.read()).unwrap();
    eprintln!("replayed {:?}", graph.replay(()).unwrap().0.wait().unwrap());
}

#[test]
fn graphs_work_while_a_thread_or_the_process_ends() {
    let use_a_graph_now_and_at_the_end = || {
        let rt = Runtime::host(1).unwrap();
        KEPT.set(Some(Box::new(std::mem::DropGuard::new(rt.clone(), |rt| use_a_graph(&rt)))));
        use_a_graph(&rt);
        rt
    };
    match std::env::var(CASE).as_deref() {
        Ok("thread") => drop(std::thread::spawn(use_a_graph_now_and_at_the_end).join().unwrap()),
        Ok("exit while recording") => {
            let rt = Runtime::host(1).unwrap();
            let device = rt.device(0).unwrap();
            KEPT.set(Some(Box::new(std::mem::DropGuard::new(device, |device| {
                _ = device.barrier()
            }))));
            _ = rt.record::<_, ()>("exits", (), |()| std::process::exit(0));
        }
        _ => {
            for (case, replays) in [("thread", 2), ("exit while recording", 0)] {
                let printed = run_again("graphs_work_while_a_thread_or_the_process_ends", case);
                assert!(printed.is_success, "{case}: {printed:?}");
                assert_eq!(printed.err.matches("replayed [7]").count(), replays, "{printed:?}");
            }
        }
    }
}

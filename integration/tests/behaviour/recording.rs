//! Whatever would make a graph stale is an error, and leaves eager work as it was.

use std::collections::HashMap;

use fencework::{Variable, kernel};

use crate::graphs::plus;
use crate::prelude::*;

on_every_backend!(
    what_a_graph_cannot_hold_is_refused,
    the_fence_of_a_graphs_buffer_is_refused,
    unlike_arguments_are_refused,
    a_replaced_argument_is_put_back,
    another_thread_cannot_use_what_a_recording_writes,
    arguments_keep_their_arrangement,
    what_escapes_a_recording_is_harmless,
    an_abandoned_recording_leaves_nothing,
    the_picture_keeps_names_as_text,
);

kernel! {
    fn bounded(index: usize, x: &mut [u64]);
    require(index < x.len());
    host { x[index] = 1 }
    unsafe cuda(threads = 1) "x[index] = 1;"
}

fn what_a_graph_cannot_hold_is_refused(lab: &Lab) -> Result<()> {
    let (rt, [d0, d1]) = lab.start()?;
    let (mut x, y, stranger) =
        (d0.full(1u64, 2)?, Arc::new(d0.full(2u64, 2)?), d0.zeros::<u64>(2)?);
    let captured = Arc::clone(&y);
    rt.record("careless", (&mut x, &**y, 0usize), |(x, y, index)| {
        assert_fails!(
            add(&d0, &stranger, x),
            InvalidUse,
            "first buffer of `add`",
            "not among",
            file!()
        );
        assert_fails!(add(&d1, y, x), WrongDevice);
        assert_fails!(add(&d0, &d0.alloc(2)?, x), Unwritten, "0..2");
        assert_fails!(d0.upload(&[1u8]), InvalidUse, "`constant`");
        assert_fails!(d0.read_into(y, vec![0; 2]), InvalidUse, "`read_into`");
        assert_fails!(bounded(&d0, index, x), InvalidUse, "`index`", "`require`");
        assert_fails!(rt.record("inner", (), |()| Ok(())), InvalidUse, "nest");
        let added = add(&d0, y, x)?;
        assert_fails!(added.wait(), InvalidUse, "cannot wait");
        assert_fails!(added.poll().unwrap(), InvalidUse, "cannot wait");
        assert_fails!(
            d0.after(Fence::any([added, add(&d0, y, x)?])).barrier(),
            Unsupported,
            "`Fence::any`"
        );
        assert_fails!(x.read()?.wait(), InvalidUse, "cannot wait");
        Ok(())
    })?;
    assert_eq!(get(&x), [1, 1]);
    assert_fails!(rt.record("thief", &**y, |_| Ok(captured)), InvalidUse, "by value", file!());
    assert_fails!(rt.record("twice", (&*y, y.slice(1..)?), |_| Ok(())), InvalidUse, "overlap");
    rt.shutdown()
}

fn the_fence_of_a_graphs_buffer_is_refused(lab: &Lab) -> Result<()> {
    let (rt, [device]) = lab.start()?;
    let mut x = device.zeros::<u64>(1)?;
    let of_argument = rt.record("argument", &mut x, |x| device.fill(1, x).map(|_| x.fence()));
    assert_fails!(of_argument, InvalidUse, "`fence`", file!());
    let of_temporary = rt.record("temporary", (), |()| Ok(device.zeros::<u64>(1)?.fence()));
    assert_fails!(of_temporary, InvalidUse, "`fence`");
    let mut of_stranger = rt.record("stranger", (), |()| device.after(x.fence()).barrier())?;
    of_stranger.replay(())?.0.wait()?;
    rt.shutdown()
}

fn unlike_arguments_are_refused(lab: &Lab) -> Result<()> {
    let (rt, [d0, d1]) = lab.start()?;
    let (mut x, bytes) = (d0.full(1u64, 2)?, d0.zeros::<u8>(32)?);
    let mut graph = rt.record("step", (&mut x, bytes.slice(..16)?, 0u64), |(x, bytes, salt)| {
        set(&d0, 7, x)?;
        stir(&d0, salt, &d0.fetch(&d1.fetch(bytes.cast()?)?)?, x).map(drop)
    })?;
    let good = || bytes.slice(8..24).unwrap();
    assert_fails!(graph.replay((&mut x, good())), LengthMismatch, "0 values", "`step`", file!());
    assert_fails!(graph.replay((&mut x, good(), 0u32)), InvalidUse, "is u32", "with u64");
    assert_fails!(graph.replay((&x, good(), 0u64)), InvalidUse, "by `&`");
    assert_fails!(
        graph.replay((&mut x, &bytes, 0u64)),
        LengthMismatch,
        "buffer 1",
        "32 elements",
        "with 16"
    );
    assert_fails!(graph.replay((&mut x, &d0.zeros::<i8>(16)?, 0u64)), InvalidUse, "holds i8");
    assert_fails!(graph.replay((&mut x, &d1.zeros::<u8>(16)?, 0u64)), WrongDevice);
    assert_fails!(
        graph.replay((&mut x, &d0.fetch(&good())?.offload()?, 0u64)),
        InvalidUse,
        "pinned"
    );
    assert_fails!(graph.replay((&mut x, bytes.slice(1..17)?, 0u64)), InvalidUse, "aligned");
    assert_fails!(
        graph.replay((&mut x, &d0.alloc::<u8>(16)?, 0u64)),
        Unwritten,
        "0..16 of buffer 1"
    );
    assert_eq!(get(&x), [1, 1]);
    graph.replay((&mut x, good(), 3u64))?;
    assert_eq!(get(&x), [mix(0, 3, 7); 2]);
    rt.shutdown()
}

fn a_replaced_argument_is_put_back(lab: &Lab) -> Result<()> {
    let (rt, [device]) = lab.start()?;
    let mut cells = [device.full(1u64, 1)?, device.full(2u64, 1)?];
    assert_fails!(
        rt.record("swap", &mut cells, |cells| {
            cells.swap(0, 1);
            Ok(())
        }),
        InvalidUse,
        "buffer 0"
    );
    let replace =
        |cells: &mut [Buffer<u64>; 2]| plus(&device, 1, &cells[1]).map(|new| cells[1] = new);
    assert_fails!(rt.record("replace", &mut cells, replace), InvalidUse, "buffer 1");
    let panicked = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
        rt.record("panic", &mut cells, |cells| {
            replace(cells).map::<(), _>(|()| std::panic::resume_unwind(Box::new(())))
        })
    }));
    assert!(panicked.is_err());
    let mut shared = Arc::new(device.full(3u64, 1)?);
    assert_fails!(
        rt.record("shared", &mut shared, |shared| device
            .zeros(1)
            .map(|new| *shared = Arc::new(new))),
        InvalidUse
    );
    let mut spare = device.full(4u64, 1)?;
    let swap_out = |cell: &mut Buffer<u64>| {
        std::mem::swap(cell, &mut spare);
        Ok(())
    };
    assert_fails!(rt.record("swap out", &mut cells[0], swap_out), InvalidUse);
    assert_eq!([&cells[0], &cells[1], &shared, &spare].map(|cell| get(cell)[0]), [4, 2, 3, 1]);
    rt.shutdown()
}

fn another_thread_cannot_use_what_a_recording_writes(lab: &Lab) -> Result<()> {
    let (rt, [device]) = lab.start()?;
    let mut x = device.full(1u64, 2)?;
    let (mut given, mut rest) = x.split_at_mut(1)?;
    let threaded = rt.record("threaded", &mut *given, |given| {
        let work = || device.fill(2, &mut rest).and_then(|_| device.fill(3, given)).map(drop);
        std::thread::scope(|scope| scope.spawn(work).join().unwrap())
    });
    assert_fails!(threaded, InvalidUse, "another thread is recording");
    assert_eq!(get(&x), [1, 2]);
    rt.shutdown()
}

fn arguments_keep_their_arrangement(lab: &Lab) -> Result<()> {
    let (rt, [device]) = lab.start()?;
    let named = |names: [&'static str; 2]| {
        HashMap::from(names.map(|name| (name, device.zeros::<u64>(1).unwrap())))
    };
    let mut graph = rt.record("named", &mut named(["b", "w"]), |cells| {
        device.fill(1, cells.get_mut("w").unwrap()).map(drop)
    })?;
    assert_fails!(graph.replay(&mut named(["w", "z"])), InvalidUse, "other keys");
    let mut cells = named(["w", "b"]);
    graph.replay(&mut cells)?;
    assert_eq!([get(&cells["b"]), get(&cells["w"])], [[0], [1]]);

    let x = &cells["w"];
    let mut graph =
        rt.record("optional", [Some(x), None], |[x, _]| plus(&device, 1, x.unwrap()))?;
    assert_fails!(graph.replay([None, Some(x)]), InvalidUse, "`Option`");
    assert_eq!(get(&graph.replay([Some(x), None])?.0), [2]);
    rt.shutdown()
}

fn what_escapes_a_recording_is_harmless(lab: &Lab) -> Result<()> {
    let (rt, [device]) = lab.start()?;
    let (mut x, mut escaped) = (device.zeros(1)?, None::<(Buffer<u64>, Fence, Variable<u64>)>);
    rt.record("leaky", 1u64, |value| {
        escaped = Some((device.zeros(1)?, device.barrier()?, value));
        Ok(())
    })?;
    let elsewhere = |value: Variable<u64>| {
        std::thread::spawn(move || value.map(|value| value + 1)).join().unwrap()
    };
    let mapped = rt.record("threads", (&mut x, 1u64), |(x, value)| {
        set(&device, elsewhere(value), x).map(drop)
    });
    assert_fails!(mapped, InvalidUse, "another thread");
    let (mut buffer, fence, value) = escaped.unwrap();
    assert_fails!(device.fill(1, &mut buffer), InvalidUse, "has no memory");
    assert_fails!(fence.wait(), InvalidUse, "recording");
    assert_fails!(device.after(fence).barrier()?.wait(), InvalidUse, "recording");
    assert_fails!(set(&device, value, &mut x)?.wait(), Panic, "outside its recording");
    assert_fails!(
        rt.record("other", &mut x, |x| set(&device, value, x).map(drop)),
        InvalidUse,
        "another graph"
    );
    assert_fails!(rt.record("other", (), |()| device.fetch(&buffer)), InvalidUse, "not among");
    rt.shutdown()
}

fn an_abandoned_recording_leaves_nothing(lab: &Lab) -> Result<()> {
    let (rt, [device]) = lab.start()?;
    let (x, kept) = (device.full(1u64, 1)?, Arc::new(()));
    let begin = |x: &Buffer<u64>| device.keep(Arc::clone(&kept)).fetch(x);
    let (_, outer) = rt.invoke("outer", || {
        assert_fails!(
            rt.record("early", &x, |x| begin(x).and(Err::<(), _>(fencework::Error::user("early")))),
            User
        );
        let panics = || {
            rt.record("panic", &x, |x| {
                begin(x).map::<(), _>(|_| std::panic::resume_unwind(Box::new(())))
            })
        };
        assert!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(panics)).is_err());
        device.barrier()
    })?;
    outer.wait()?;
    assert_eq!(
        (Arc::strong_count(&kept), device.memory().live, get(&plus(&device, 1, &x)?)),
        (1, 256, vec![2])
    );
    rt.shutdown()
}

fn the_picture_keeps_names_as_text(lab: &Lab) -> Result<()> {
    let (rt, [d0, d1]) = lab.start()?;
    let x = d0.alloc::<u64>(1)?.labelled("a\"];\\ & \n");
    let graph = rt.record("step", &x, |x| plus(&d1, 1, x))?;
    let dot = graph.to_dot();
    assert_eq!(
        (graph.node_count(), graph.step_count(), dot.matches("subgraph").count()),
        (3, 2, 2)
    );
    assert!(
        dot.contains(r#"copy\nreads a\"];\\ &amp;  , 8 B"#)
            && dot.contains("n0 -> n1;\n  n1 -> n2;"),
        "{dot}"
    );
    rt.shutdown()
}

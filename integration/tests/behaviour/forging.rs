//! Safe code that bends a graph's or a kernel's rules is refused, and gets no wrong value.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use fencework::graph::{Binder, Buffers};
use fencework::{bytemuck, kernel};

use crate::prelude::*;

on_every_backend!(
    a_buffer_moved_into_an_arc_gets_no_second_owner,
    a_replaced_part_of_a_buffer_is_put_back,
    a_binding_that_changes_is_refused,
    a_binding_that_panics_leaves_its_buffers_usable,
    an_empty_result_is_not_its_shared_neighbour,
    a_refused_closure_may_submit_as_it_is_dropped,
    a_requirement_refuses_a_variable_of_any_name,
);

on_cuda!(an_element_cannot_bring_code_into_a_kernel);

fn a_buffer_moved_into_an_arc_gets_no_second_owner(lab: &Lab) -> Result<()> {
    let (rt, [device]) = lab.start()?;
    let mut cell = device.full(1u64, 1)?;
    let mut shared = Arc::new(device.full(2u64, 1)?);
    let other = device.full(3u64, 1)?;
    let mut escaped = None;
    let recorded = rt.record("moves", (&mut cell, &mut shared), |(cell, shared)| {
        *shared = Arc::new(std::mem::replace(cell, other));
        escaped = Some(Arc::clone(shared));
        Ok(())
    });
    assert_fails!(recorded, InvalidUse, "another buffer");
    device.fill(9, &mut cell)?;
    assert_eq!(get(&escaped.unwrap()), [1]);
    rt.shutdown()
}

fn a_replaced_part_of_a_buffer_is_put_back(lab: &Lab) -> Result<()> {
    let (rt, [device]) = lab.start()?;
    let mut parts = device.upload(&[1u64, 2])?.split([1, 1])?;
    let replace = |parts: &mut Vec<Buffer<u64>>| device.zeros(1).map(|new| parts[1] = new);
    assert_fails!(rt.record("replace", &mut parts, replace), InvalidUse, "buffer 1");
    assert_eq!([get(&parts[0]), get(&parts[1])], [[1], [2]]);
    rt.shutdown()
}

/// Lists its first buffer at the first call. After that it lists the second, or panics.
struct Fickle {
    cells: [Buffer<u64>; 2],
    calls: usize,
    panics: bool,
}

impl Fickle {
    fn new(queue: &Queue, panics: bool) -> Result<Self> {
        Ok(Self { cells: [queue.full(1, 1)?, queue.full(2, 1)?], calls: 0, panics })
    }
}

impl Buffers for Fickle {
    fn bind<'a>(&'a self, _: &mut Binder<'a>) {}

    fn bind_mut<'a>(&'a mut self, binder: &mut Binder<'a>) {
        self.calls += 1;
        if self.calls > 1 && self.panics {
            resume_unwind(Box::new(()));
        }
        self.cells[usize::from(self.calls > 1)].bind_mut(binder);
    }
}

fn a_binding_that_changes_is_refused(lab: &Lab) -> Result<()> {
    let (rt, [device]) = lab.start()?;
    let mut fickle = Fickle::new(&device, false)?;
    assert_fails!(rt.record("fickle", &mut fickle, |_| Ok(())), InvalidUse, "buffer 0");
    assert_eq!(fickle.cells.map(|cell| get(&cell)), [[1], [2]]);
    rt.shutdown()
}

fn a_binding_that_panics_leaves_its_buffers_usable(lab: &Lab) -> Result<()> {
    let (rt, [device]) = lab.start()?;
    let mut fickle = Fickle::new(&device, true)?;
    let record = || rt.record("fickle", &mut fickle, |_| Ok(()));
    assert!(catch_unwind(AssertUnwindSafe(record)).is_err());
    assert_eq!(fickle.cells.map(|cell| get(&cell)), [[1], [2]]);
    rt.shutdown()
}

fn an_empty_result_is_not_its_shared_neighbour(lab: &Lab) -> Result<()> {
    let (rt, [device]) = lab.start()?;
    let parts = device.full(1u64, 2)?.split([0, 2])?;
    let parts = Vec::from_iter(parts.into_iter().map(Arc::new));
    let mut graph = rt.record("first", parts.clone(), |mut parts| Ok(parts.remove(0)))?;
    assert!(graph.replay(parts)?.0.is_empty());
    rt.shutdown()
}

fn a_refused_closure_may_submit_as_it_is_dropped(lab: &Lab) -> Result<()> {
    let (rt, [device]) = lab.start()?;
    let stranger = device.zeros::<u64>(1)?;
    let graph = rt.record("refused", (), |()| {
        let guard = std::mem::DropGuard::new(device.clone(), |device| drop(device.barrier()));
        let body = move || Ok(_ = &guard);
        assert_fails!(closure(&device, &stranger, body), InvalidUse, "not among");
        Ok(())
    })?;
    assert_eq!(graph.node_count(), 1);
    rt.shutdown()
}

kernel! {
    /// The first parameter is Hindi for "number", and has a mark that is no letter.
    fn bounded(संख्या: usize, x: &mut [u64]);
    require(संख्या < x.len());

    fn clear<T>(x: &out [T]);
    unsafe cuda(threads = 1) "x[0] = 0;"
}

fn a_requirement_refuses_a_variable_of_any_name(lab: &Lab) -> Result<()> {
    let (rt, [device]) = lab.start()?;
    let example = (&mut device.zeros(1)?, 0usize);
    let recorded = rt.record("index", example, |(x, index)| bounded(&device, index, x));
    assert_fails!(recorded, InvalidUse, "`require`");
    rt.shutdown()
}

#[derive(Clone, Copy)]
#[repr(transparent)]
struct Smuggler(u32);

// SAFETY: it is a number. A user would derive these two, with no `unsafe`.
unsafe impl bytemuck::Zeroable for Smuggler {}
// SAFETY: as above.
unsafe impl bytemuck::Pod for Smuggler {}

impl Element for Smuggler {
    const CUDA_TYPE: &'static str = "decltype(0 /* any code */)";
}

fn an_element_cannot_bring_code_into_a_kernel(lab: &Lab) -> Result<()> {
    let (rt, [device]) = lab.start()?;
    let mut x = device.alloc::<Smuggler>(1)?;
    assert_fails!(clear(&device, &mut x), Compile, "not a type's name", file!());
    rt.shutdown()
}

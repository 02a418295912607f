//! Pipelines on a driver that fails a call.

use fencework::Result;
use fencework::batch::{Column, Constant, Pipeline};
use fencework_integration::kernels::{blend, mix};
use fencework_integration::lab::Lab;
use fencework_integration::standin::Fault;
use fencework_integration::{assert_fails, on_cuda};

on_cuda!(a_constant_whose_upload_has_failed_goes_up_again);

fn a_constant_whose_upload_has_failed_goes_up_again(lab: &Lab) -> Result<()> {
    let (rt, [device]) = lab.start()?;
    let [x, y] = [(); 2].map(|()| Column::<u64>::new(1));
    // A stage's operands go up in their order, so the next upload is the constant's.
    let mut pipeline =
        Pipeline::new(&rt, x, y).stage((Constant::new([7u64]), x), y, |chunk, (key, x), y| {
            blend(chunk, 0, x, key, y)
        })?;
    lab.standin().inject(Fault {
        call: Some("cuMemcpyHtoDAsync_v2".into()),
        after: 0,
        status: 999,
    });
    assert_fails!(pipeline.run(vec![1])?.wait(), Driver, "cuMemcpyHtoDAsync");
    assert_eq!(pipeline.run(vec![1])?.wait()?, [mix(1, 0, 7)]);
    assert_eq!(device.memory().live, 256);
    rt.shutdown()
}

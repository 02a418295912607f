//! A runtime starts, works and stops inside other executors.

use crate::prelude::*;

on_every_backend!(inside_tokio, inside_an_actix_system);

async fn start_work_and_stop(builder: fencework::Builder) -> Result<()> {
    let rt = builder.build()?;
    let (d0, d1) = (rt.device(0)?, rt.device(1)?);
    let mut counter = d1.fetch(&d0.zeros(1)?)?;
    for round in 0..20 {
        step(&d1, round, &mut counter)?.await?;
    }
    assert_eq!(counter.read()?.await?, [20]);
    rt.shutdown()
}

fn inside_tokio(lab: &Lab) -> Result<()> {
    let tokio = tokio::runtime::Builder::new_multi_thread().worker_threads(2).build().unwrap();
    tokio.block_on(tokio.spawn(start_work_and_stop(lab.builder(2)))).unwrap()
}

fn inside_an_actix_system(lab: &Lab) -> Result<()> {
    actix::System::new().block_on(async {
        let own = actix::System::current().id();
        start_work_and_stop(lab.builder(2)).await?;
        assert_eq!(actix::System::current().id(), own);
        Ok(())
    })
}

#[test]
fn handles_cross_threads() {
    fn shareable<T: Clone + Send + Sync>(value: T) -> T {
        std::thread::scope(|scope| scope.spawn(|| value.clone()).join().unwrap())
    }
    let rt = shareable(Runtime::host(1).unwrap());
    let stream = shareable(shareable(rt.device(0).unwrap()).stream().unwrap());
    let x = shareable(Arc::new(stream.full(1u8, 1).unwrap()));
    shareable(shareable(rt.semaphore(1)).at(1)).wait().unwrap();
    assert_eq!(get(&x), [1]);
}

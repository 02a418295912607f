//! A stack of layers, each split by its outputs over four devices. Every request is one invocation,
//! and every buffer is dropped as soon as its last use has been *submitted*.
//!
//! The devices are given room for their weights and one layer's buffers, yet all requests are
//! submitted before the first result is read: how far the host runs ahead costs no memory.

use std::sync::Arc;

use fencework::{Buffer, Device, Result, Runtime, kernel};

const DEVICES: usize = 4;
const WIDTH: usize = 256;
const SHARD: usize = WIDTH / DEVICES;
const LAYERS: usize = 3;
const REQUESTS: usize = 50;

fn neuron(weights: &[f32], x: &[f32]) -> f32 {
    weights.iter().zip(x).map(|(w, x)| w * x).sum::<f32>().tanh()
}

kernel! {
    /// `y = tanh(weights · x)`, with a row of weights for each element of `y`.
    fn dense(weights: &[f32], x: &[f32], y: &out [f32]);
    require(weights.len() == x.len() * y.len());
    host { y.iter_mut().zip(weights.chunks(x.len())).for_each(|(y, row)| *y = neuron(row, x)) }
    unsafe cuda(threads = y.len(), block = 64) "
        if (tid >= y_len) return;
        float sum = 0;
        for (size_t i = 0; i < x_len; i++) sum += weights[tid * x_len + i] * x[i];
        y[tid] = tanhf(sum);"
}

/// For each layer, each device's rows of the weights.
type Weights = Vec<Vec<Arc<Buffer<f32>>>>;

/// Takes a shard of the input on each device, and returns a shard of the output on each.
fn forward(
    devices: &[Device],
    weights: &Weights,
    mut shards: Vec<Buffer<f32>>,
) -> Result<Vec<Buffer<f32>>> {
    for layer in weights {
        let mut inputs = Vec::new();
        for device in devices {
            let mut x = device.alloc::<f32>(WIDTH)?;
            for (shard, mut part) in shards.iter().zip(x.chunks_mut(SHARD)?) {
                device.copy(shard, &mut part)?;
            }
            inputs.push(x);
        }
        // Three other devices have yet to read each of these.
        shards.clear();
        for ((device, rows), x) in devices.iter().zip(layer).zip(inputs) {
            let mut y = device.alloc(SHARD)?;
            dense(device, rows, &x, &mut y)?;
            shards.push(y);
        }
    }
    Ok(shards)
}

fn main() -> Result<()> {
    let capacity = (LAYERS * SHARD * WIDTH + WIDTH + SHARD) * size_of::<f32>();
    let rt = Runtime::builder().detect(DEVICES).capacity(capacity as u64 + 4096).build()?;
    let devices = rt.devices();
    let mut random = fastrand::Rng::with_seed(1);
    let mut noise = |len: usize| (0..len).map(|_| (random.f32() - 0.5) / 4.0).collect::<Vec<_>>();
    let scatter = |whole: &[f32]| -> Result<Vec<_>> {
        devices
            .iter()
            .zip(whole.chunks(whole.len() / DEVICES))
            .map(|(device, part)| device.upload(part))
            .collect()
    };

    let layers: Vec<_> = (0..LAYERS).map(|_| noise(WIDTH * WIDTH)).collect();
    let share = |layer: &Vec<f32>| Ok(scatter(layer)?.into_iter().map(Arc::new).collect());
    let weights: Weights = layers.iter().map(share).collect::<Result<_>>()?;

    let mut pending = Vec::new();
    for _ in 0..REQUESTS {
        let input = noise(WIDTH);
        let shards = scatter(&input)?;
        let (outputs, done) = rt.invoke("forward", || forward(devices, &weights, shards))?;
        let reads: Vec<_> = outputs.iter().map(|output| output.read()).collect::<Result<_>>()?;
        pending.push((input, done, reads));
    }
    drop(weights);

    for (input, done, reads) in pending {
        done.wait()?;
        let found = reads.into_iter().map(|read| read.wait()).collect::<Result<Vec<_>>>()?.concat();
        let expected = layers
            .iter()
            .fold(input, |x, layer| layer.chunks(WIDTH).map(|row| neuron(row, &x)).collect());
        assert!(
            found.iter().zip(expected).all(|(found, expected)| (found - expected).abs() < 1e-4)
        );
    }
    println!("{REQUESTS} requests match a serial run");
    for device in devices {
        let memory = device.memory();
        println!(
            "device {}: peak {} bytes of {}, {} live",
            device.index(),
            memory.peak_live,
            memory.capacity,
            memory.live
        );
    }
    rt.shutdown()
}

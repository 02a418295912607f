//! Compiles files of CUDA C as the CUDA backend does, with the NVRTC that the loader finds.

use anyhow::{Context, Result, ensure};
use fencework_devices::cuda::compile;

/// The oldest that NVRTC 13 knows, a current one, and one from the future, which gets PTX.
const ARCHITECTURES: [u32; 3] = [75, 90, 990];

fn main() -> Result<()> {
    let files: Vec<_> = std::env::args().skip(1).collect();
    ensure!(!files.is_empty(), "usage: nvrtc-check FILE...");
    for file in &files {
        let source =
            std::fs::read_to_string(file).with_context(|| format!("cannot read {file}"))?;
        for architecture in ARCHITECTURES {
            let image = compile(file, &source, architecture)
                .with_context(|| format!("{file}, for sm_{architecture}"))?;
            let is_real = if architecture < 990 {
                image.starts_with(b"\x7fELF")
            } else {
                String::from_utf8_lossy(&image).contains(".entry")
            };
            ensure!(is_real, "{file} gave no cubin or PTX; is this the real NVRTC?");
        }
    }
    println!("NVRTC compiled {} kernels, each for {ARCHITECTURES:?}", files.len());
    Ok(())
}

//! Has the linker say where it writes the stand-in's shared library.
//!
//! Cargo tells no crate where another's shared library is, and its folders are its own affair. The
//! linker's dependency file starts with the path of its output, which `library_path` reads.

use std::env;
use std::path::PathBuf;

fn main() {
    let folder = PathBuf::from(env::var_os("OUT_DIR").expect("Cargo sets it"));
    let record = folder.join("link.d");
    let record = record.display();
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-env=LINK_RECORD={record}");
    // The stand-in runs only on Linux, and other systems' linkers refuse the option.
    if env::var("CARGO_CFG_TARGET_OS").is_ok_and(|system| system == "linux") {
        println!("cargo::rustc-link-arg-cdylib=-Xlinker");
        println!("cargo::rustc-link-arg-cdylib=--dependency-file={record}");
    }
}

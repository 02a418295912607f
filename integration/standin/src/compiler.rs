//! Builds CUDA C for the CPU with the system's C++ compiler, and loads it.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, LazyLock};
use std::{fs, io};

use libloading::Library;
use parking_lot::Mutex;
use regex_lite::{Captures, Regex};

const HEADER: &str = include_str!("cpu.h");

/// As in `cpu.h`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Parameter {
    pub bytes: usize,
    /// Zero unless it is a pointer.
    pub pointee_bytes: usize,
    pub is_const: usize,
}

pub struct Kernel {
    pub name: &'static str,
    pub parameters: Vec<Parameter>,
    /// Whether each parameter is followed by one of its name plus `_len`. Only then is it known
    /// which memory the kernel uses.
    pub has_length: Vec<bool>,
    run: unsafe extern "C" fn(*const u32, *const u128) -> bool,
}

impl Kernel {
    /// `false` if it trapped.
    pub unsafe fn run(&self, shape: &[u32; 7], parameters: &[u128]) -> bool {
        (self.run)(shape.as_ptr(), parameters.as_ptr())
    }
}

/// It stays loaded for the life of the process.
pub struct Module {
    pub kernels: HashMap<String, Arc<Kernel>>,
    _library: Library,
}

fn regex(pattern: &str) -> Regex {
    Regex::new(pattern).expect("the pattern is valid")
}

/// Each kernel's name, and its parameters' names.
fn signatures(source: &str) -> Vec<(String, Vec<String>)> {
    let kernel = regex(
        r#"extern\s+"C"\s+__global__\s+void\s+(?:__launch_bounds__\([^)]*\)\s*)?(\w+)\s*\(([^)]*)\)"#,
    );
    let last_word =
        |parameter: &str| parameter.trim().rsplit([' ', '*']).next().unwrap_or_default().to_owned();
    kernel
        .captures_iter(source)
        .map(|found| (found[1].to_owned(), found[2].split(',').map(last_word).collect()))
        .collect()
}

/// Rewrites what no macro can, and adds an entry point for each kernel.
fn translate(source: &str) -> String {
    let dynamic_shared = regex(r"extern\s+__shared__\s+([\w ]+?)\s+(\w+)\s*\[\s*\]");
    let unary_asm = regex(r#"asm\("([\w.]+) %0, %1;" : "=\w"\((\w+)\) : "\w"\((\w+)\)\)"#);
    let timer_asm = regex(r#"asm volatile\("mov\.u64 %0, %%globaltimer;" : "=l"\((\w+)\)\)"#);
    let body = dynamic_shared.replace_all(source, "auto *$2 = ($1 *)standin::shared");
    let body = timer_asm.replace_all(&body, "standin::read_globaltimer($1)");
    let body = unary_asm.replace_all(&body, |found: &Captures<'_>| {
        format!("standin::{}({}, {})", found[1].replace('.', "_"), &found[2], &found[3])
    });
    let has_fibres = source.contains("__sync") || source.contains("__shfl");
    let mut text =
        format!("#define STANDIN_HAS_FIBRES {has_fibres}\n{HEADER}\n#line 1 \"source\"\n{body}\n");
    for (name, _) in signatures(source) {
        text += &format!(
            "extern \"C\" bool standin_run_{name}(const unsigned *s, const char *p) {{ return standin::run<{name}>(s, p); }}\n\
             extern \"C\" const void *standin_describe_{name}() {{ return standin::describe({name}); }}\n"
        );
    }
    text
}

/// The built library's path, or the compiler's messages.
fn build(source: &str, cache: &Path) -> io::Result<Result<PathBuf, String>> {
    let (text, mut hasher) = (translate(source), DefaultHasher::new());
    text.hash(&mut hasher);
    let library = cache.join(format!("{:016x}.so", hasher.finish()));
    if !library.exists() {
        fs::create_dir_all(cache)?;
        // Other processes share the cache, so the library appears there whole or not at all.
        let scratch = tempfile::tempdir_in(cache)?;
        fs::write(scratch.path().join("kernel.cpp"), text)?;
        let flags = "-std=c++17 -O2 -w -shared -fPIC -fno-semantic-interposition -fno-gnu-unique -Wl,-Bsymbolic \
                     -nostdinc++ -fno-exceptions -fno-strict-aliasing -U_FORTIFY_SOURCE kernel.cpp -o kernel.so";
        let output =
            Command::new("c++").args(flags.split_whitespace()).current_dir(&scratch).output()?;
        if !output.status.success() {
            return Ok(Err(String::from_utf8_lossy(&output.stderr).into()));
        }
        // Kept for the check that the real NVRTC accepts it too.
        fs::write(library.with_extension("cu"), source)?;
        fs::rename(scratch.path().join("kernel.so"), &library)?;
    }
    Ok(Ok(library))
}

pub fn compile(source: &str, cache: &Path) -> Result<Arc<Module>, String> {
    static MODULES: LazyLock<Mutex<HashMap<String, Arc<Module>>>> = LazyLock::new(Mutex::default);
    if let Some(module) = MODULES.lock().get(source) {
        return Ok(Arc::clone(module));
    }
    let path = build(source, cache).map_err(|error| {
        format!("the stand-in cannot run c++ in {}: {error}", cache.display())
    })??;
    let module = unsafe { load(source, &path) }.map_err(|error| format!("{error:?}"))?;
    Ok(Arc::clone(MODULES.lock().entry(source.into()).or_insert(Arc::new(module))))
}

unsafe fn load(source: &str, path: &Path) -> Result<Module, libloading::Error> {
    let (library, mut kernels) = (Library::new(path)?, HashMap::new());
    for (name, names) in signatures(source) {
        let describe = library
            .get::<extern "C" fn() -> *const Parameter>(format!("standin_describe_{name}"))?(
        );
        let parameters: Vec<_> = (0..)
            .map(|index| *describe.add(index))
            .take_while(|parameter| parameter.bytes > 0)
            .collect();
        let has_length = (0..parameters.len())
            .map(|index| names.get(index + 1) == Some(&format!("{}_len", names[index])));
        let run = *library.get(format!("standin_run_{name}"))?;
        let kernel =
            Kernel { name: name.clone().leak(), has_length: has_length.collect(), parameters, run };
        kernels.insert(name, Arc::new(kernel));
    }
    Ok(Module { kernels, _library: library })
}

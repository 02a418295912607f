//! Puts the stand-in in the place of NVIDIA's libraries, in this process or in a child.

use std::ffi::{CStr, CString, c_char};
use std::path::{Path, PathBuf};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};
use std::{env, fs, process};

pub use fencework_standin::{COMPLAINT, Config, Fault, MemoryLimits, Report};
use fencework_standin::{CONFIG_VARIABLE, Command};
use libloading::Library;

const NAMES: [&str; 5] =
    ["libcuda.so", "libnvidia-ml.so.1", "libnvrtc.so", "libcublas.so", "libnccl.so.2"];

/// Names the folder in which compiled kernels are kept, in place of one in the build folder.
const KERNELS_VARIABLE: &str = "CUDA_STANDIN_KERNELS";

/// A folder of libraries with NVIDIA's names, for `LD_LIBRARY_PATH`. Each is empty and depends on
/// the stand-in, since the loader knows a library by one name, and all share their state.
pub fn folder() -> &'static Path {
    static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
        let library = fencework_standin::library_path().expect("the build folder is still there");
        let folder = library.with_file_name("standin");
        fs::create_dir_all(&folder).expect("the build folder is writable");
        for name in NAMES.iter().filter(|name| !folder.join(name).exists()) {
            let scratch = tempfile::tempdir_in(&folder).expect("the build folder is writable");
            let mut link = process::Command::new("c++");
            link.args(["-shared", "-Wl,--no-as-needed", &format!("-Wl,-soname,{name}")]);
            // The whole path is recorded, so no search path can lead to a stale copy.
            link.arg(&library).arg("-o").arg(scratch.path().join(name));
            assert!(
                link.status().expect("the stand-in needs a C++ compiler, as `c++`").success(),
                "{link:?}"
            );
            fs::rename(scratch.path().join(name), folder.join(name))
                .expect("the build folder is writable");
        }
        folder
    });
    &FOLDER
}

/// The default machine, with its kernels cached in the build folder.
pub fn config() -> Config {
    let cache =
        env::var_os(KERNELS_VARIABLE).map_or_else(|| folder().join("kernels"), PathBuf::from);
    Config { cache, ..Config::default() }
}

/// Has `command` see the PCIe tree of the topology file, for as long as the result is kept.
pub fn inject_sysfs(
    command: &mut process::Command,
    file: &Path,
) -> anyhow::Result<tempfile::TempDir> {
    let root = tempfile::tempdir()?;
    fencework_standin::write_sysfs(&fencework::topology::Topology::read(file)?, root.path())?;
    command.env("FENCEWORK_SYSFS", root.path());
    Ok(root)
}

/// Has `command` run on the stand-in.
pub fn inject<'a>(command: &'a mut process::Command, config: &Config) -> &'a mut process::Command {
    let config = serde_json::to_string(config).expect("it is plain data");
    command.env("LD_LIBRARY_PATH", folder()).env(CONFIG_VARIABLE, config)
}

/// Sole use of this process's stand-in. Once it has been loaded, a real driver cannot be.
pub struct StandIn(MutexGuard<'static, [Library; NAMES.len()]>);

impl StandIn {
    /// Waits for its turn, and starts a fresh machine.
    pub fn start(config: Config) -> Self {
        static LIBRARIES: LazyLock<Mutex<[Library; NAMES.len()]>> = LazyLock::new(|| {
            // SAFETY: they have no initialisers.
            let load = |name| unsafe { Library::new(folder().join(name)) };
            Mutex::new(NAMES.map(|name| load(name).expect("the stand-in loads")))
        });
        let standin = Self(LIBRARIES.lock().unwrap_or_else(PoisonError::into_inner));
        standin.send(&Command::Reset(config));
        standin
    }

    /// What it has seen so far.
    pub fn report(&self) -> Report {
        self.send(&Command::Report)
    }

    /// Makes a later driver call fail.
    pub fn inject(&self, fault: Fault) {
        self.send(&Command::Inject(fault));
    }

    /// Lets another process hold this much of each GPU.
    pub fn occupy(&self, bytes: u64) {
        self.send(&Command::Occupy(bytes));
    }

    /// All races, breaches of contract and leaks. Every runtime must have stopped.
    pub fn complaints(&self) -> Vec<String> {
        let Report { violations, live, calls, .. } = self.report();
        let lost_waits = calls.into_keys().filter(|name| name.contains("never recorded"));
        violations
            .into_iter()
            .chain(lost_waits)
            .chain(live.iter().map(|(kind, count)| format!("leaked {count} {kind}")))
            .collect()
    }

    fn send(&self, command: &Command) -> Report {
        send(&self.0[0], command)
    }
}

fn send(driver: &Library, command: &Command) -> Report {
    let command = CString::new(serde_json::to_string(command).expect("it is plain data"))
        .expect("JSON has no NUL");
    // SAFETY: this is the function's type, and its answer is read before the next call.
    let answer = unsafe {
        let control =
            driver.get::<unsafe extern "C" fn(*const c_char) -> *const c_char>("standin_control");
        CStr::from_ptr(control.expect("the stand-in has it")(command.as_ptr()))
    };
    serde_json::from_slice(answer.to_bytes()).expect("it is a report")
}

/// The stand-in's report, if this process was started on it by [`inject`].
pub fn injected_report() -> Option<Report> {
    env::var_os(CONFIG_VARIABLE)?;
    // SAFETY: it has no initialisers.
    Some(send(&unsafe { Library::new(NAMES[0]) }.ok()?, &Command::Report))
}

/// What a program printed. It must not have made the stand-in complain.
#[derive(Debug)]
pub struct Printed {
    /// Whether it exited with success.
    pub is_success: bool,
    /// Standard output.
    pub out: String,
    /// Standard error.
    pub err: String,
}

/// Runs a program with no environment but `PATH` and what `command` sets, so that the machine's
/// own GPUs and launcher change nothing.
pub fn run_isolated(command: &mut process::Command) -> Printed {
    let own: Vec<_> = command
        .get_envs()
        .filter_map(|(name, value)| Some((name.to_owned(), value?.to_owned())))
        .collect();
    let output = command
        .env_clear()
        .env("PATH", env::var_os("PATH").unwrap_or_default())
        .envs(own)
        .output()
        .expect("it starts");
    let [out, err] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    assert!(!err.contains(COMPLAINT), "{err}");
    Printed { is_success: output.status.success(), out, err }
}

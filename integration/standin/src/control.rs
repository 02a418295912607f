//! How a test sets up the stand-in, and asks what it saw.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::machine::{MACHINE, Machine};

/// Holds a [`Config`] as JSON, for a process that does not send [`Command::Reset`].
pub const CONFIG_VARIABLE: &str = "CUDA_STANDIN";

/// Starts each violation that such a process prints on standard error.
pub const COMPLAINT: &str = "stand-in violation: ";

/// The machine to stand in for.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// How many GPUs it has.
    pub gpus: usize,
    /// A topology file, whose GPUs and NVLinks it has in place of those.
    pub topology: Option<PathBuf>,
    /// The memory of each.
    pub memory_bytes: u64,
    /// What the process may take of each kind of memory, whatever the machine has.
    pub limits: Option<MemoryLimits>,
    /// Whether they can read each other's memory.
    pub peer_access: bool,
    /// Whether they can also where only PCIe joins them.
    pub pcie_peer_access: bool,
    /// Owners and readers between which a copy succeeds, and moves nothing.
    pub dead_links: Vec<(usize, usize)>,
    /// Whether NVML starts.
    pub nvml: bool,
    /// Whether they have virtual memory management.
    pub virtual_memory: bool,
    /// Whether they share addresses with the host, for managed and registered memory.
    pub shared_addresses: bool,
    /// Shuffles the schedule. With none, all work runs in the order of the calls.
    pub seed: Option<u64>,
    /// What `cuInit` returns.
    pub init_status: u32,
    /// Holds each kernel's source, and its build for the CPU.
    pub cache: PathBuf,
}

impl Default for Config {
    fn default() -> Self {
        let cache = std::env::current_exe().unwrap_or_default().with_file_name("standin-kernels");
        Self {
            gpus: 8,
            memory_bytes: 16 << 30,
            limits: None,
            topology: None,
            peer_access: true,
            pcie_peer_access: true,
            dead_links: Vec::new(),
            nvml: true,
            virtual_memory: true,
            shared_addresses: true,
            seed: Some(1),
            init_status: 0,
            cache,
        }
    }
}

/// A call that takes the process past one of these succeeds, and is a violation.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct MemoryLimits {
    /// The device memory that is held at once, on all GPUs together.
    pub device_bytes: u64,
    /// The pinned and registered memory that is held at once.
    pub pinned_bytes: u64,
    /// The managed memory that is ever asked for. Freeing some does not make room for more.
    pub managed_bytes: u64,
}

/// Makes one driver call fail. A sticky code also ends the current context's GPU.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Fault {
    /// The entry point, or `None` for any that does not release something.
    pub call: Option<String>,
    /// How many such calls succeed first.
    pub after: u64,
    /// The result code.
    pub status: u32,
}

/// Sent as JSON to `standin_control`, which answers with a [`Report`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Command {
    /// Starts afresh. No handle of the old machine may be used again.
    Reset(Config),
    /// Arms a fault.
    Inject(Fault),
    /// Another process now holds this many bytes of every GPU.
    Occupy(u64),
    /// Only reports.
    Report,
}

/// What the stand-in has seen since it was reset.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Report {
    /// How often each entry point was called.
    pub calls: BTreeMap<String, u64>,
    /// Races and breaches of the driver's contract.
    pub violations: Vec<String>,
    /// How many objects of each kind exist.
    pub live: BTreeMap<String, usize>,
    /// Whether an armed fault has yet to strike.
    pub is_fault_armed: bool,
}

impl Report {
    /// Calls to the entry points that `is_counted`.
    pub fn count(&self, is_counted: impl Fn(&str) -> bool) -> u64 {
        self.calls.iter().filter(|(name, _)| is_counted(name)).map(|(_, count)| count).sum()
    }
}

/// The answer stays valid until this thread's next call.
#[unsafe(no_mangle)]
unsafe extern "C" fn standin_control(command: *const c_char) -> *const c_char {
    thread_local! {
        static ANSWER: std::cell::RefCell<CString> = Default::default();
    }
    let command = serde_json::from_slice(CStr::from_ptr(command).to_bytes()).expect("a command");
    let mut machine = MACHINE.lock();
    match command {
        Command::Reset(config) => *machine = Machine::new(config),
        Command::Inject(fault) => machine.fault = Some(fault),
        Command::Occupy(bytes) => machine.memory.occupied = bytes,
        Command::Report => {}
    }
    let answer = serde_json::to_string(&machine.report()).expect("a report is plain data");
    ANSWER.with_borrow_mut(|kept| {
        *kept = CString::new(answer).expect("JSON has no NUL");
        kept.as_ptr()
    })
}

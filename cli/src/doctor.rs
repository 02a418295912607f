//! `fencework doctor`.

use std::fmt::Display;
use std::io::{Write, stdout};
use std::time::Duration;

use anyhow::{Result, ensure};
use fencework::{Backend, Buffer, ErrorKind, Job, Reduction, Runtime, kernel, setup};

/// For each trial, and for ranks to find each other.
const PATIENCE: Duration = Duration::from_secs(60);
const LEN: usize = 1 << 16;
const LAUNCHERS_PREFIXES: [&str; 19] = [
    "RANK",
    "LOCAL_RANK",
    "WORLD_SIZE",
    "MASTER_",
    "TORCHELASTIC_RUN_ID",
    "OMPI_COMM_WORLD_",
    "PMI_",
    "PMIX_RANK",
    "MV2_COMM_WORLD_",
    "JSM_NAMESPACE_",
    "FLUX_TASK_",
    "FLUX_JOB_SIZE",
    "PALS_RANKID",
    "SLURM_PROCID",
    "SLURM_LOCALID",
    "SLURM_STEP_NUM_TASKS",
    "CUDA_VISIBLE_DEVICES",
    "NCCL_",
    "FENCEWORK_",
];

kernel! {
    fn count(first: u32, x: &out [u32]);
    host { x.iter_mut().zip(first..).for_each(|(x, value)| *x = value) }
    unsafe cuda(threads = x.len()) "if (tid < x_len) x[tid] = first + tid;"
}

#[derive(Default)]
struct Findings {
    problems: usize,
}

impl Findings {
    fn say(&self, mark: &str, what: impl Display, found: impl Display) {
        _ = writeln!(stdout(), "{mark:<5}{what}: {}", found.to_string().replace('\n', "\n     "));
    }

    fn fail(&mut self, what: impl Display, why: impl Display, remedy: &str) {
        self.problems += 1;
        self.say("FAIL", what, format_args!("{why}\nto mend it: {remedy}"));
    }

    /// Whether it passed.
    fn try_out(
        &mut self,
        what: &str,
        remedy: &str,
        trial: impl FnOnce() -> Result<String>,
    ) -> bool {
        trial()
            .map(|found| self.say("ok", what, found))
            .map_err(|why| self.fail(what, format_args!("{why:#}"), remedy))
            .is_ok()
    }
}

fn check(buffer: &Buffer<u32>, expected: impl Fn(u32) -> u32) -> Result<()> {
    let read = buffer.read()?;
    read.fence().wait_timeout(PATIENCE)?;
    ensure!(
        read.wait()?.into_iter().eq((0..LEN as u32).map(expected)),
        "{:?} gave wrong numbers",
        buffer.device()
    );
    Ok(())
}

fn try_devices(findings: &mut Findings, runtime: &Runtime) {
    let (devices, numbers) = (runtime.devices(), Vec::from_iter(0..LEN as u32));
    for device in devices {
        let peers = devices.iter().map(|peer| peer.index()).filter(|&peer| {
            peer != device.index() && runtime.topology().has_link(peer, device.index())
        });
        let access = match Vec::from_iter(peers) {
            _ if devices.len() == 1 => String::new(),
            peers if peers.is_empty() => {
                ", no peer access, so copies from other GPUs go through the host".into()
            }
            peers => format!(", peer access to {peers:?}"),
        };
        let found = format_args!(
            "{}, {} MiB to use{access}",
            device.info().name,
            device.memory().capacity >> 20
        );
        findings.say("ok", format_args!("device {}", device.index()), found);
    }
    findings.try_out("a kernel", "install an NVRTC that knows this GPU, as `pip install nvidia-cuda-nvrtc`, and put its lib folder on LD_LIBRARY_PATH", || {
        for device in devices {
            let mut x = device.alloc(LEN)?;
            count(device, 7, &mut x)?;
            check(&x, |index| index + 7)?;
        }
        Ok("ran on each device".into())
    });
    findings.try_out("a transfer", "turn off ACS and the IOMMU's translation for the GPUs, or call `Builder::peer_access(false)`; `fencework topo` shows the links", || {
        for source in devices {
            let x = source.upload(&numbers[..])?;
            devices.iter().try_for_each(|target| check(&target.fetch(&x)?, |index| index))?;
        }
        Ok("went up, between each two devices, and down".into())
    });
    findings.try_out("a collective", "see the cause above; NCCL_DEBUG=INFO makes NCCL say more, and NCCL_SOCKET_IFNAME picks its network", || {
        let world = runtime.world()?;
        let mut sums = world.iter().map(|rank| rank.device().upload(&numbers[..])).collect::<Result<Vec<_>, _>>()?;
        world.iter().zip(&mut sums).try_for_each(|(rank, sum)| rank.all_reduce(sum, Reduction::Sum).map(drop))?;
        sums.iter().try_for_each(|sum| check(sum, |index| index.wrapping_mul(world[0].size() as u32)))?;
        Ok(format!("summed over a world of {}", world[0].size()))
    });
}

pub fn run() -> Result<()> {
    let mut findings = Findings::default();
    for (name, value) in std::env::vars_os().filter(|(name, _)| {
        LAUNCHERS_PREFIXES.iter().any(|prefix| name.to_string_lossy().starts_with(prefix))
    }) {
        findings.say("-", name.to_string_lossy().escape_debug(), format_args!("{value:?}"));
    }
    setup::variable_problems()
        .iter()
        .for_each(|problem| findings.fail("a variable", problem, "correct it, or unset it"));
    let trace = std::env::var_os("FENCEWORK_TRACE")
        .filter(|path| !path.is_empty())
        .and_then(|path| std::path::absolute(path).ok());
    if let Some(trace) =
        trace.filter(|path| path.is_dir() || !path.parent().is_some_and(std::path::Path::is_dir))
    {
        findings.fail(
            "a variable",
            format_args!("FENCEWORK_TRACE is {trace:?}, which cannot be written"),
            "name a file in a folder that exists",
        );
    }
    crate::keep_no_record();
    match Job::from_env() {
        Ok(job) => findings.say(
            "ok",
            "launcher",
            job.map_or("none, so this is the only process".into(), |job| {
                format!("rank {} of {}", job.rank(), job.size())
            }),
        ),
        Err(why) => findings.fail(
            "launcher",
            why,
            "start it with torchrun, mpirun or srun, or set RANK, WORLD_SIZE and LOCAL_RANK",
        ),
    }
    // What is missing is a problem only if a trial needs it.
    for (name, version) in setup::libraries() {
        version.map_or_else(
            |why| findings.say("-", name, why),
            |version| findings.say("ok", name, version),
        );
    }
    match setup::HAS_MPI {
        true => findings.say("ok", "MPI", "built in"),
        false => findings.say(
            "-",
            "MPI",
            "not built in; host devices in several processes need `--features mpi`",
        ),
    }
    match Runtime::builder().detect(None).group_timeout(PATIENCE).build() {
        Ok(runtime) => {
            if runtime.devices()[0].backend() == Backend::Host {
                findings.say("-", "GPUs", "none in use, so the trials run on the CPU");
            }
            try_devices(&mut findings, &runtime);
            // A stop would wait for a trial that has hung.
            if findings.problems > 0 { std::mem::forget(runtime) } else { runtime.shutdown()? }
        }
        Err(why) if why.kind() == ErrorKind::InvalidUse => findings.fail("starting", why, "correct that setting"),
        Err(why) => findings.fail("starting", why, "check that `nvidia-smi` lists the GPUs here; a container needs `--gpus all`, and a driver that was updated needs a reboot"),
    }
    ensure!(findings.problems == 0, "{} of the checks failed", findings.problems);
    Ok(())
}

//! The ways in which a group's first rank passes NCCL's id to the others. None listens on a port.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash, RandomState};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, thread};

use fencework_devices::collective::{Call, Communicator, Ends, Verb};

use super::agreement::list;
use super::store::Store;
use super::team::timed_out;
use crate::{Error, Result};

const ID_BYTES: usize = 128;
const PAUSE: Duration = Duration::from_millis(10);

/// Where a job's processes can leave bytes for each other.
#[derive(Clone)]
pub(super) enum Board {
    /// torchrun's, by its host and port.
    Store(String, u16),
    Folder(PathBuf),
}

pub(super) struct Rendezvous<'a> {
    pub key: &'a str,
    /// The first rank's.
    pub own: Option<&'a [u8]>,
    pub rank: usize,
    pub size: usize,
    pub patience: Duration,
}

/// The same in all processes of one program.
pub(super) fn fixed_hash(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(value)
}

fn random_number() -> String {
    let seed = RandomState::new().hash_one(std::process::id());
    format!("{:032x}", fastrand::Rng::with_seed(seed).u128(..))
}

impl Rendezvous<'_> {
    /// It gives up a little early, to say who is missing.
    fn own_patience(&self) -> Duration {
        self.patience.mul_f64(0.9)
    }

    /// As in a folder, since the store outlasts a restart. A rank puts the id in the place of its
    /// question once it has it.
    pub fn in_store(&self, host: &str, port: u16) -> Result<Vec<u8>> {
        let (key, start) =
            (|rank: usize, end: &str| format!("/{}.{rank}.{end}", self.key), Instant::now());
        let mut awaited = "the other ranks".into();
        let mut talk = || -> io::Result<Vec<u8>> {
            let mut store = Store::connect(host, port, self.own_patience().max(PAUSE))?;
            let Some(own) = self.own else {
                let (asks, number) = (key(self.rank, "asks"), random_number());
                store.set(&asks, number.as_bytes())?;
                let id = store.get(&key(self.rank, &number))?;
                // The reading makes sure that the store has it, before the connection closes.
                return store.set(&asks, &id).and_then(|()| store.get(&asks));
            };
            let mut waiting = Vec::from_iter(1..self.size);
            while !waiting.is_empty() {
                for rank in std::mem::take(&mut waiting) {
                    awaited = list([rank]);
                    let asked = store.get(&key(rank, "asks"))?;
                    if asked != own {
                        store.set(&key(rank, &String::from_utf8_lossy(&asked)), own)?;
                        waiting.push(rank);
                    }
                }
                if start.elapsed() > self.own_patience() {
                    return Err(io::ErrorKind::WouldBlock.into());
                }
                thread::sleep(PAUSE);
            }
            Ok(own.into())
        };
        talk().map_err(|why| match why.kind() {
            io::ErrorKind::WouldBlock => timed_out(self.patience, &format!("{awaited} to connect")),
            _ => Error::from(why).within(format_args!("torchrun's store at {host}:{port}")),
        })
    }

    /// Each other rank asks with a random number, and takes only the answer that bears it. So no file
    /// of an earlier attempt is ever taken.
    pub fn in_folder(&self, folder: &Path) -> Result<Vec<u8>> {
        let (file, start) = (
            |rank: usize, end: &str| folder.join(format!("{}.{rank}.{end}", self.key)),
            Instant::now(),
        );
        let put = |path: &Path, bytes: &[u8]| {
            let mut new = tempfile::NamedTempFile::new_in(folder)?;
            new.write_all(bytes).and_then(|()| Ok(new.persist(path).map(drop)?))
        };
        let pause = |missing: String| {
            thread::sleep(PAUSE);
            (start.elapsed() < self.own_patience())
                .then_some(())
                .ok_or_else(|| timed_out(self.patience, &format!("{missing} to connect")))
        };
        let in_folder = |why: io::Error| {
            Error::from(why).within(format_args!("the rendezvous in {}", folder.display()))
        };
        fs::create_dir_all(folder).map_err(in_folder)?;
        let Some(own) = self.own else {
            let number = random_number();
            put(&file(self.rank, "asks"), number.as_bytes()).map_err(in_folder)?;
            loop {
                if let Ok(answer) = fs::read(file(self.rank, &number)) {
                    return ["asks", &number]
                        .iter()
                        .try_for_each(|end| fs::remove_file(file(self.rank, end)))
                        .map(|()| answer)
                        .map_err(in_folder);
                }
                pause(list([0]))?;
            }
        };
        // A rank removes the answer that it takes.
        let mut answered = Vec::from_iter((1..self.size).map(|rank| (rank, None::<String>)));
        loop {
            answered.retain(|(rank, number)| {
                number.as_ref().is_none_or(|number| file(*rank, number).exists())
            });
            if answered.is_empty() {
                return Ok(own.into());
            }
            for (rank, known) in &mut answered {
                let asked = fs::read_to_string(file(*rank, "asks"))
                    .ok()
                    .filter(|number| number.bytes().all(|byte| byte.is_ascii_hexdigit()));
                if let Some(number) = asked.filter(|number| known.as_ref() != Some(number)) {
                    put(&file(*rank, &number), own).map_err(in_folder)?;
                    known.replace(number).inspect(|stale| _ = fs::remove_file(file(*rank, stale)));
                }
            }
            pause(list(answered.iter().map(|&(rank, _)| rank)))?;
        }
    }

    pub fn through_mpi(&self, members: &[usize], job_size: usize) -> Result<Vec<u8>> {
        let mut bytes = self.own.map_or(vec![0; ID_BYTES], Vec::from);
        let mut mpi = mpi(members, job_size, self.key, self.patience)?;
        let address = bytes.as_mut_ptr() as u64;
        let call = Call {
            verb: Verb::Broadcast(0),
            ends: Ends { send: address, receive: address },
            bytes: ID_BYTES as u64,
        };
        // SAFETY: the bytes outlast the communicator.
        unsafe { mpi.start(&[(0, call)]) }.map_err(Error::from_backend)?;
        let start = Instant::now();
        while !mpi.is_done().map_err(Error::from_backend)? {
            if start.elapsed() > self.own_patience() {
                return Err(timed_out(self.patience, "the other ranks to connect"));
            }
            thread::yield_now();
        }
        mpi.close();
        Ok(bytes)
    }
}

#[cfg(feature = "mpi")]
pub(super) fn mpi(
    members: &[usize],
    job_size: usize,
    key: &str,
    patience: Duration,
) -> Result<Box<dyn Communicator + Send>> {
    use fencework_devices::collective::mpi::{Mpi, initialize};
    initialize().map_err(Error::from_backend)?;
    crate::runtime::install_after_mpi();
    match Mpi::connect(members, job_size, fixed_hash(key), patience).map_err(Error::from_backend)? {
        Some(mpi) => Ok(Box::new(mpi)),
        None => Err(timed_out(patience, "the other ranks to connect")),
    }
}

#[cfg(not(feature = "mpi"))]
pub(super) fn mpi(
    _: &[usize],
    _: usize,
    _: &str,
    _: Duration,
) -> Result<Box<dyn Communicator + Send>> {
    unreachable!("no job goes this way without the feature")
}

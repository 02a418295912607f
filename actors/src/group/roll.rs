//! Finds out which processes have not reached a collective, since NCCL does not say.
//!
//! A rank that has waited long signs a list on the job's board, and reads who else has. A thread of
//! its own does that, so a slow store or file system holds up no collective.

use std::cell::OnceCell;
use std::collections::HashSet;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};
use std::{fs, io};

use parking_lot::Mutex;

use super::rendezvous::Board;
use super::store::Store;
use crate::threads;

const STORE_PATIENCE: Duration = Duration::from_secs(60);

/// One rank's way to call the roll of its communicator.
#[derive(Clone)]
pub(super) struct Roll {
    pub board: Board,
    /// Of this communicator alone, so that no list of an earlier attempt is read.
    pub key: String,
    pub rank: usize,
    pub size: usize,
    /// Before a rank signs, and between two readings.
    pub pause: Duration,
}

/// The wait for one collective.
pub(super) struct RollCall<'a> {
    roll: &'a Roll,
    number: u64,
    start: Instant,
    caller: OnceCell<Caller>,
}

/// The thread that reads the list.
struct Caller {
    all_came: Sender<()>,
    missing: Arc<Mutex<Vec<usize>>>,
}

impl Roll {
    pub fn call(&self, number: u64) -> RollCall<'_> {
        RollCall { roll: self, number, start: Instant::now(), caller: OnceCell::new() }
    }

    /// The first to see that all have come takes the list down. One that gives up leaves it to the others.
    fn attend(
        &self,
        list: &str,
        all_came: &Receiver<()>,
        missing: &Mutex<Vec<usize>>,
    ) -> io::Result<()> {
        let keep_reading = |read: &mut dyn FnMut() -> io::Result<HashSet<String>>| loop {
            match all_came.recv_timeout(self.pause) {
                Err(RecvTimeoutError::Timeout) => {
                    let signed = read()?;
                    let is_missing = |rank: &usize| !signed.contains(&rank.to_string());
                    let is_up = !is_missing(&self.rank);
                    *missing.lock() =
                        (0..self.size).filter(|rank| is_up && is_missing(rank)).collect();
                }
                end => return io::Result::Ok(end.is_ok()),
            }
        };
        match &self.board {
            Board::Store(host, port) => {
                let (mut store, list) =
                    (Store::connect(host, *port, STORE_PATIENCE)?, format!("/{list}"));
                store.append(&list, format!("{} ", self.rank).as_bytes())?;
                let have_all_come = keep_reading(&mut || {
                    let names = store.get(&list)?;
                    Ok(String::from_utf8_lossy(&names).split(' ').map(String::from).collect())
                })?;
                if have_all_come { store.delete(&list) } else { Ok(()) }
            }
            Board::Folder(folder) => {
                let list = folder.join(list);
                fs::create_dir_all(&list)?;
                fs::write(list.join(self.rank.to_string()), "")?;
                let name = |entry: fs::DirEntry| entry.file_name().to_string_lossy().into_owned();
                let have_all_come = keep_reading(&mut || {
                    fs::read_dir(&list)?.map(|entry| entry.map(name)).collect()
                })?;
                if have_all_come { fs::remove_dir_all(list) } else { Ok(()) }
            }
        }
    }
}

impl RollCall<'_> {
    /// Signs the list, once the wait is long.
    pub fn poll(&self) {
        if self.start.elapsed() < self.roll.pause {
            return;
        }
        self.caller.get_or_init(|| {
            let ((tell, all_came), missing) = (mpsc::channel(), Arc::<Mutex<_>>::default());
            let (roll, found) = (self.roll.clone(), Arc::clone(&missing));
            let list = format!("{}.{}", roll.key, self.number);
            // Without it, the wait goes on and names nobody.
            _ = threads::spawn("roll", move || {
                if let Err(why) = roll.attend(&list, &all_came, &found) {
                    found.lock().clear();
                    tracing::debug!(
                        "the list {list} has been taken down, or is out of reach: {why}"
                    );
                }
            });
            Caller { all_came: tell, missing }
        });
    }

    /// Empty until that is known.
    pub fn missing(&self) -> Vec<usize> {
        self.caller.get().map(|caller| caller.missing.lock().clone()).unwrap_or_default()
    }

    pub fn all_came(self) {
        self.caller.get().inspect(|caller| _ = caller.all_came.send(()));
    }
}

//! What carries NCCL's bytes here: files in a folder, so that it works across processes.
//!
//! A send ends only once its receive has taken the file. A file's name holds all that the two must
//! agree on, so calls that differ never meet, and hang as they may on real GPUs. The exception is a
//! message to oneself, which NCCL copies by the sender's size, however short its receive is.

use std::collections::HashMap;
use std::fs;
use std::path::PathBuf;

use fencework_devices::collective::{Call, Ends, Verb, host};

use crate::memory::host_pointer;

/// One rank's end.
pub struct Wire {
    folder: PathBuf,
    rank: usize,
    size: usize,
    /// The files so far, by whether they are of collectives, the peer, and whether they are sent.
    counts: HashMap<(bool, usize, bool), u64>,
}

/// One rank's call, under way.
pub struct Transfer {
    call: Call,
    rank: usize,
    sends: Vec<PathBuf>,
    receives: Vec<(PathBuf, Option<Vec<u8>>)>,
}

impl Wire {
    pub fn join(name: &str, rank: usize, size: usize) -> Self {
        let folder = std::env::temp_dir().join(name);
        fs::create_dir_all(&folder).expect("the temporary folder is writable");
        let wire = Self { folder, rank, size, counts: HashMap::new() };
        wire.mark("joined");
        wire
    }

    fn mark(&self, state: &str) {
        _ = fs::write(self.folder.join(format!("{state}.{}", self.rank)), "");
    }

    pub fn have_all(&self, state: &str) -> bool {
        (0..self.size).all(|rank| self.folder.join(format!("{state}.{rank}")).exists())
    }

    /// How many bytes the call reads, and how many it writes.
    pub fn extents(&self, &Call { verb, bytes, .. }: &Call) -> (u64, u64) {
        let (all, at) =
            (bytes * self.size as u64, |root| if root == self.rank { bytes } else { 0 });
        match verb {
            Verb::AllReduce(_) => (bytes, bytes),
            Verb::Reduce(_, root) => (bytes, at(root)),
            Verb::ReduceScatter(_) => (all, bytes),
            Verb::Broadcast(root) => (at(root), bytes),
            Verb::AllGather => (bytes, all),
            Verb::Send(_) => (bytes, 0),
            Verb::Receive(_) => (0, bytes),
        }
    }

    /// In a collective, each rank sends its whole source to every rank.
    pub unsafe fn start(&mut self, call: Call) -> Transfer {
        let (rank, source) = (self.rank, bytes_at(call.ends.send, self.extents(&call).0));
        let (targets, sources, tag) = match call.verb {
            Verb::Send(peer) => (peer..peer + 1, 0..0, None),
            Verb::Receive(peer) => (0..0, peer..peer + 1, None),
            verb => (0..self.size, 0..self.size, Some(verb)),
        };
        let mut file = |from, to, is_send: bool| {
            let key = (tag.is_some(), if is_send { to } else { from }, is_send);
            let number = *self.counts.entry(key).and_modify(|count| *count += 1).or_default();
            let bytes = if tag.is_none() && from == to { 0 } else { call.bytes };
            self.folder.join(format!("{from}.{to}.{number}.{tag:?}.{bytes}"))
        };
        let sends = Vec::from_iter(targets.map(|to| file(rank, to, true)));
        let receives = sources.map(|from| (file(from, rank, false), None)).collect();
        for send in &sends {
            let part = send.with_extension("part");
            fs::write(&part, &*source)
                .and_then(|()| fs::rename(part, send))
                .expect("it is writable");
        }
        Transfer { call, rank, sends, receives }
    }
}

impl Drop for Wire {
    fn drop(&mut self) {
        self.mark("left");
        if self.have_all("left") {
            _ = fs::remove_dir_all(&self.folder);
        }
    }
}

unsafe fn bytes_at<'a>(address: u64, bytes: u64) -> &'a mut [u8] {
    match bytes {
        0 => &mut [],
        _ => std::slice::from_raw_parts_mut(host_pointer(address), bytes as usize),
    }
}

impl Transfer {
    /// Whether it has ended.
    pub unsafe fn advance(&mut self) -> bool {
        for (file, data) in self.receives.iter_mut().filter(|(_, data)| data.is_none()) {
            *data = fs::read(&file).ok().inspect(|_| _ = fs::remove_file(&file));
        }
        let parts = self.receives.iter().map(|(_, data)| data.as_deref());
        let Some(parts) = parts.collect::<Option<Vec<_>>>() else { return false };
        let Call { verb, ends: Ends { receive, .. }, bytes } = self.call;
        let reduce = |how, at: u64| {
            let sources = parts.iter().map(|part| part.as_ptr() as u64 + at);
            host::reduce(how, sources, [host_pointer(receive) as u64].into_iter(), bytes);
        };
        match verb {
            _ if parts.is_empty() => {}
            Verb::AllReduce(how) => reduce(how, 0),
            Verb::Reduce(how, root) if root == self.rank => reduce(how, 0),
            Verb::Reduce(..) => {}
            Verb::ReduceScatter(how) => reduce(how, self.rank as u64 * bytes),
            _ => {
                let whole = parts.concat();
                bytes_at(receive, whole.len() as u64).copy_from_slice(&whole);
            }
        }
        self.receives.clear();
        self.sends.retain(|file| file.exists());
        self.sends.is_empty()
    }
}

//! The order of the pending loads and saves of each file.

use std::collections::HashMap;
use std::hash::Hash;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use crate::{Error, Fence};

/// Where a save leaves its error if the disk fails it, for the loads that were queued behind it.
pub(super) type DiskError = Arc<OnceLock<Error>>;

/// The pending operations on one file. The fences only order, and pass on no failure.
#[derive(Default)]
pub(super) struct Turns {
    pub save: Fence,
    pub disk_error: DiskError,
    /// The latest load on each lane, since that save.
    loads: HashMap<usize, Fence>,
}

impl Turns {
    pub fn after_save(saved: &Fence, disk_error: DiskError) -> Self {
        Self { save: saved.ending(), disk_error, loads: HashMap::new() }
    }

    pub fn add_load(&mut self, loaded: &Fence) {
        prune_if_full(&mut self.loads, |load| load.is_resolved());
        self.loads.insert(loaded.identity().0, loaded.ending());
    }

    pub fn all(&self) -> Fence {
        Fence::all(self.loads.values().chain([&self.save]))
    }
}

/// The turns of a runtime's files, by their resolved paths.
#[derive(Default)]
pub(super) struct TurnsByPath(Mutex<HashMap<PathBuf, Arc<Mutex<Turns>>>>);

impl TurnsByPath {
    pub fn get(&self, path: &Path) -> Arc<Mutex<Turns>> {
        let mut files = self.0.lock();
        prune_if_full(&mut files, |turns| {
            Arc::get_mut(turns).is_some_and(|turns| turns.get_mut().all().is_resolved())
        });
        Arc::clone(files.entry(path.into()).or_default())
    }
}

/// Removes the entries that have ended before the map would grow. It then leaves room for as many
/// entries as remain, so that the cost for each insertion is constant.
fn prune_if_full<K: Eq + Hash, V>(map: &mut HashMap<K, V>, has_ended: impl Fn(&mut V) -> bool) {
    if map.len() == map.capacity() {
        map.retain(|_, value| !has_ended(value));
        map.shrink_to(2 * map.len());
        map.reserve(map.len());
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Result, Runtime};

    #[test]
    fn nothing_is_kept_for_past_paths_or_for_past_loads_of_one_file() -> Result<()> {
        let rt = Runtime::host(1)?;
        let device = rt.device(0)?;
        let files = TurnsByPath::default();
        let mut one_file = Turns::default();
        let mut streams = Vec::new();
        for number in 0..100 {
            let stream = device.stream()?;
            let ended = stream.barrier()?;
            ended.wait()?;
            one_file.add_load(&ended);
            files.get(Path::new(&number.to_string())).lock().add_load(&ended);
            streams.push(stream);
        }
        assert!(one_file.loads.len() < 8);
        assert!(files.0.lock().len() < 8);
        rt.shutdown()
    }
}

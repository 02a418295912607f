//! Writes Chrome's trace format: a JSON array, which viewers also take without its end.

use std::collections::{HashMap, HashSet};
use std::fmt::NumBuffer;
use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use parking_lot::Mutex;
use serde_json::{Value, json};

use super::Activity;
use crate::runtime::print;
use crate::{Error, ErrorKind, MemoryKind, Result, user_file};

/// The version of the traces that are written. It rises when a reader of the last one would misread a file.
pub const FORMAT: u64 = 1;
const BUFFER_BYTES: usize = 256 << 10;
/// The program's threads are numbered from here on, below the lanes.
const FIRST_THREAD: u64 = 1_000_000;

/// A lane's track. The next is for its scopes.
#[derive(Clone, Copy)]
pub(super) struct Row {
    pub device: usize,
    pub number: usize,
}

impl Row {
    /// Viewers take zero for the system's own.
    fn pid(self) -> u64 {
        self.device as u64 + 1
    }

    fn tid(self) -> u64 {
        2 * self.number as u64 + 1
    }
}

pub(super) struct Chrome {
    path: PathBuf,
    /// Or why it is no longer written.
    file: std::io::Result<File>,
    text: Vec<u8>,
    arrows: u64,
    named: HashSet<u64>,
}

/// `out.json` is `out.rank3.json` in a job, and `out.2.json` for a process's second runtime.
fn own_path(path: &Path, rank: Option<usize>) -> PathBuf {
    static USES: Mutex<Option<HashMap<PathBuf, u32>>> = Mutex::new(None);
    let uses = *USES
        .lock()
        .get_or_insert_default()
        .entry(path.into())
        .and_modify(|uses| *uses += 1)
        .or_insert(1);
    let mut name = path.file_stem().unwrap_or_default().to_owned();
    rank.inspect(|rank| name.push(format!(".rank{rank}")));
    (uses > 1).then(|| name.push(format!(".{uses}")));
    path.extension().inspect(|extension| name.extend([".".as_ref(), *extension]));
    if rank.is_none() && uses == 1 { path.into() } else { path.with_file_name(name) }
}

fn unwritable(path: &Path, why: std::io::Error) -> Error {
    Error::new(ErrorKind::Io, format_args!("cannot write the trace {}: {why}", path.display()))
}

impl Chrome {
    pub fn create(path: &Path, rank: Option<usize>, is_simulated: bool) -> Result<Self> {
        let path = own_path(path, rank);
        let file = Ok(user_file::create(&path).map_err(|why| unwritable(&path, why))?);
        let started = SystemTime::UNIX_EPOCH
            .elapsed()
            .ok()
            .filter(|_| !is_simulated)
            .map(|time| time.as_micros() as u64);
        let about = json!({"format": FORMAT, "rank": rank, "started": started, "clock": if is_simulated { "virtual" } else { "real" }});
        let text =
            format!("[{}", json!({"ph": "M", "pid": 0, "name": "fencework", "args": about})).into();
        Ok(Self { path, file, text, arrows: 0, named: HashSet::new() })
    }

    #[inline(always)]
    fn put(&mut self, text: &str) -> &mut Self {
        self.text.extend_from_slice(text.as_bytes());
        self
    }

    #[inline(always)]
    fn number(&mut self, number: u64) -> &mut Self {
        match number {
            0..10 => self.text.push(b'0' + number as u8),
            _ => _ = self.put(number.format_into(&mut NumBuffer::new())),
        }
        self
    }

    /// As microseconds.
    #[inline(always)]
    fn time(&mut self, nanos: u64) -> &mut Self {
        let digit = |place: u32| b'0' + ((nanos % 1000) as u32 / place % 10) as u8;
        self.number(nanos / 1000).text.extend_from_slice(&[b'.', digit(100), digit(10), digit(1)]);
        self
    }

    fn quoted(&mut self, text: &str) -> &mut Self {
        serde_json::to_writer(&mut self.text, text).expect("a Vec takes any text");
        self
    }

    #[inline]
    fn times(&mut self, [start, end]: [u64; 2]) {
        self.put(",\"ts\":").time(start).put(",\"dur\":").time(end - start).put("}");
    }

    /// Starts an event.
    #[inline]
    fn next(&mut self) -> &mut Self {
        if self.text.len() >= BUFFER_BYTES {
            self.flush();
        }
        self.put(",\n")
    }

    fn name(&mut self, what: &str, pid: u64, tid: u64, name: &str) {
        self.next().put(
            &json!({"ph": "M", "pid": pid, "tid": tid, "name": what, "args": {"name": name}})
                .to_string(),
        );
    }

    pub fn name_device(&mut self, device: usize, name: &str) {
        self.name("process_name", device as u64 + 1, 0, name);
    }

    pub fn name_row(&mut self, row: Row, name: &str) {
        self.name("thread_name", row.pid(), row.tid(), name);
    }

    /// What like operations start with. It ends within their `args`.
    pub fn opening(
        row: Row,
        name: &str,
        activity: Activity,
        site: &str,
        link: Option<&str>,
    ) -> String {
        let (pid, tid, name, site) = (row.pid(), row.tid(), Value::from(name), Value::from(site));
        let link = link.map(|link| format!(r#","link":{}"#, Value::from(link))).unwrap_or_default();
        format!(
            r#"{{"ph":"X","pid":{pid},"tid":{tid},"cat":"{activity}","name":{name},"args":{{"at":{site}{link}"#
        )
    }

    /// It was `held` for so long, at the head of a lane that had nothing else to do.
    #[inline]
    pub fn span(
        &mut self,
        opening: &str,
        times: [u64; 2],
        bytes: u64,
        held: u64,
        has_failed: bool,
    ) {
        self.next().put(opening);
        (bytes > 0).then(|| self.put(",\"bytes\":").number(bytes));
        (held > 0).then(|| self.put(",\"held\":").time(held));
        has_failed.then(|| self.put(",\"failed\":true"));
        self.put("}").times(times);
    }

    /// Each end is at the start of an operation, to which viewers bind it.
    pub fn arrow(&mut self, from: (Row, u64), to: (Row, u64)) {
        self.arrows += 1;
        for (phase, (row, time)) in [(r#"{"ph":"s""#, from), (r#"{"ph":"f","bp":"e""#, to)] {
            let id = self.arrows;
            self.next().put(phase).put(r#","cat":"wait","name":"wait","id":"#).number(id);
            self.put(",\"pid\":")
                .number(row.pid())
                .put(",\"tid\":")
                .number(row.tid())
                .put(",\"ts\":")
                .time(time)
                .put("}");
        }
    }

    fn slice(
        &mut self,
        (pid, tid): (u64, u64),
        track: &str,
        category: &str,
        name: &str,
    ) -> &mut Self {
        // Naming a track again does no harm, and threads and streams may come and go without end.
        const NAMED_MAX: usize = 4096;
        if self.named.len() == NAMED_MAX {
            self.named.clear();
        }
        if self.named.insert(tid) {
            self.name("thread_name", pid, tid, track);
        }
        self.next().put(r#"{"ph":"X","pid":"#).number(pid).put(",\"tid\":").number(tid);
        self.put(",\"cat\":").quoted(category).put(",\"name\":").quoted(name)
    }

    pub fn scope(&mut self, row: Row, name: &str, times: [u64; 2]) {
        self.slice((row.pid(), row.tid() + 1), "scopes", "scope", name).times(times);
    }

    pub fn caller(
        &mut self,
        device: usize,
        thread: u64,
        name: &str,
        site: &str,
        is_wait: bool,
        times: [u64; 2],
    ) {
        let category = if is_wait { "blocked" } else { "scope" };
        self.slice((device as u64 + 1, FIRST_THREAD + thread), "program", category, name);
        self.put(r#","args":{"at":"#).quoted(site).put("}").times(times);
    }

    pub fn stall(&mut self, device: usize, report: &str, time: u64) {
        self.next()
            .put(r#"{"ph":"i","s":"g","cat":"stall","name":"stall","pid":"#)
            .number(device as u64 + 1);
        self.put(",\"ts\":").time(time).put(r#","args":{"report":"#).quoted(report).put("}}");
    }

    fn buffer(&mut self, phase: &str, device: usize, key: usize, time: u64) -> &mut Self {
        self.next()
            .put(r#"{"ph":""#)
            .put(phase)
            .put(r#"","cat":"memory","name":"buffer","pid":"#)
            .number(device as u64 + 1);
        self.put(r#","id2":{"local":""#).number(key as u64).put(r#""},"ts":"#).time(time)
    }

    pub fn allocated(
        &mut self,
        device: usize,
        key: usize,
        kind: MemoryKind,
        bytes: u64,
        site: &str,
        time: u64,
    ) {
        self.buffer("b", device, key, time)
            .put(r#","args":{"bytes":"#)
            .number(bytes)
            .put(",\"at\":")
            .quoted(site);
        (kind != MemoryKind::Device).then(|| self.put(",\"kind\":").quoted(&kind.to_string()));
        self.put("}}");
    }

    pub fn labelled(&mut self, device: usize, key: usize, label: &str, time: u64) {
        self.buffer("n", device, key, time).put(r#","args":{"label":"#).quoted(label).put("}}");
    }

    pub fn freed(&mut self, device: usize, key: usize, time: u64) {
        self.buffer("e", device, key, time).put("}");
    }

    pub fn counter(
        &mut self,
        device: usize,
        kind: MemoryKind,
        live: u64,
        reserved: u64,
        time: u64,
    ) {
        self.next()
            .put(r#"{"ph":"C","pid":"#)
            .number(device as u64 + 1)
            .put(",\"name\":")
            .quoted(&format!("{kind} memory"));
        self.put(",\"ts\":")
            .time(time)
            .put(r#","args":{"live":"#)
            .number(live)
            .put(",\"reserved\":")
            .number(reserved)
            .put("}}");
    }

    /// A full disk ends the trace, and not the job.
    pub fn flush(&mut self) {
        if let Ok(file) = &mut self.file
            && let Err(why) = file.write_all(&self.text)
        {
            print(format_args!("the trace {} ends here: {why}", self.path.display()));
            self.file = Err(why);
        }
        self.text.clear();
    }

    pub fn finish(mut self) -> Result<()> {
        self.put("]\n").flush();
        self.file.map(drop).map_err(|why| unwritable(&self.path, why))
    }
}

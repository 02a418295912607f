//! Downloads from a mock of the Hugging Face hub, which each test starts on this machine.

use std::fs;
use std::io::{self, BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::thread;

use fencework_integration::standin::{Printed, run_isolated};
use tempfile::TempDir;

use crate::{PYTORCH, SIZES, check, tiny};

const FIRST_COMMIT: &str = "1111111111111111111111111111111111111111";
const LATER_COMMIT: &str = "2222222222222222222222222222222222222222";

/// What the hub does when it is asked for the bytes of the weights.
#[derive(Clone, Copy, PartialEq)]
enum Weights {
    Sent,
    Refused,
    CutOff,
    Withheld,
}

struct State {
    weights: Weights,
    /// Each is a method and a path.
    requests: Vec<String>,
    /// Connections that stay open with no answer.
    withheld: Vec<TcpStream>,
}

/// It has the model `owner/tiny`. Its main branch moves on after the first file, to a commit that has no files.
struct Hub {
    model: TempDir,
    home: TempDir,
    address: String,
    state: Arc<Mutex<State>>,
}

fn answer(mut stream: TcpStream, model: &Path, state: &mut State) -> io::Result<()> {
    let head = BufReader::new(&stream).lines().map_while(Result::ok);
    let head = Vec::from_iter(head.take_while(|line| !line.is_empty()));
    let Some((request, _)) = head.first().and_then(|line| line.rsplit_once(' ')) else {
        return Ok(());
    };
    state.requests.push(request.into());
    let is_get = request.starts_with("GET");
    let place = request.split_once("/owner/tiny/resolve/").map_or("", |(_, place)| place);
    let (revision, file) = place.split_once('/').unwrap_or_default();
    let is_first = revision == FIRST_COMMIT || file == "config.json";
    let commit = if is_first { FIRST_COMMIT } else { LATER_COMMIT };
    let (mut status, mut body) = match fs::read(model.join(file)) {
        Ok(bytes) if is_first => ("200 OK", bytes),
        _ => ("404 Not Found", Vec::new()),
    };
    let mut length = body.len();
    if is_get && file == "model.safetensors" {
        match state.weights {
            Weights::Sent => {}
            Weights::Refused => {
                status = "403 Forbidden";
                body = b"no".into();
                length = body.len();
            }
            Weights::CutOff => body.truncate(100),
            Weights::Withheld => {
                state.withheld.push(stream);
                return Ok(());
            }
        }
    }
    write!(stream, "HTTP/1.1 {status}\r\nConnection: close\r\nContent-Length: {length}\r\n")?;
    write!(stream, "ETag: \"{file}\"\r\nX-Repo-Commit: {commit}\r\n\r\n")?;
    stream.write_all(if is_get { &body } else { &[] })
}

impl Hub {
    fn start(weights: Weights) -> Self {
        let model = tiny();
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = format!("http://{}", listener.local_addr().unwrap());
        let state = Arc::new(Mutex::new(State { weights, requests: vec![], withheld: vec![] }));
        let folder = model.path().to_owned();
        let served = Arc::clone(&state);
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                _ = answer(stream, &folder, &mut served.lock().unwrap());
            }
        });
        Self { model, home: tempfile::tempdir().unwrap(), address, state }
    }

    fn command(&self, model: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_gpt2"));
        command.current_dir(&self.model).args(["text.txt", "--json", "--steps", "1"]).args(SIZES);
        command.args(["--model", model]).env("FENCEWORK_BACKEND", "host");
        command.env("HF_ENDPOINT", &self.address).env("HF_HOME", self.home.path());
        command
    }

    fn train(&self) {
        check(self.command("owner/tiny"), &PYTORCH[..1], 1e-4);
    }

    fn take_requests(&self) -> Vec<String> {
        std::mem::take(&mut self.state.lock().unwrap().requests)
    }
}

#[track_caller]
fn assert_refused(printed: &Printed, cause: &str) {
    assert!(!printed.is_success && printed.err.contains(cause), "{printed:?}");
}

#[test]
fn ranks_download_one_revision_once_into_hf_home_and_then_need_no_hub() {
    let hub = Hub::start(Weights::Sent);
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| hub.train());
        }
    });
    let requests = hub.take_requests();
    let downloads = requests.iter().filter(|request| request.starts_with("GET"));
    assert_eq!(downloads.count(), 3, "{requests:?}");
    let snapshot = hub.home.path().join("hub/models--owner--tiny/snapshots").join(FIRST_COMMIT);
    assert_eq!(fs::read_dir(snapshot).unwrap().count(), 3);

    hub.train();
    assert!(hub.take_requests().is_empty());
}

#[test]
fn a_failed_download_is_named_and_leaves_nothing_that_the_next_run_trusts() {
    for (weights, cause) in [
        (Weights::Refused, "sent 2 bytes in place of"),
        (Weights::CutOff, "model.safetensors"),
        (Weights::Withheld, "sent nothing of model.safetensors"),
    ] {
        let hub = Hub::start(weights);
        let mut command = hub.command("owner/tiny");
        if weights == Weights::Withheld {
            command.env("HF_HUB_DOWNLOAD_TIMEOUT", "3");
        }
        assert_refused(&run_isolated(&mut command), cause);
        hub.state.lock().unwrap().weights = Weights::Sent;
        hub.train();
    }
}

#[test]
fn a_model_that_cannot_be_had_is_named() {
    let hub = Hub::start(Weights::Sent);
    let offline = run_isolated(hub.command("owner/tiny").env("HF_HUB_OFFLINE", "1"));
    assert_refused(&offline, "not in the cache");
    assert!(hub.take_requests().is_empty());
    assert_refused(&run_isolated(&mut hub.command("owner/other")), "owner/other is no folder");
}

//! `fencework mem replay`.

use std::fmt::Write;
use std::path::Path;
use std::process::Command;

use fencework_integration::lab::{shared_data, skip};
use fencework_integration::standin::{Printed, run_isolated};

const MIB: u64 = 1 << 20;
const HEADER: &str = "event,id,bytes,stream\n";
const TRACE: &str =
    "event,id,bytes,stream\nalloc,0,3000000,0\nalloc,1,5,7\nfree,0,3000000,0\nalloc,0,100,0\n";

fn replay_file(trace: &Path, arguments: &[&str]) -> Printed {
    run_isolated(
        Command::new(env!("CARGO_BIN_EXE_fencework"))
            .args(["mem", "replay"])
            .arg(trace)
            .args(arguments),
    )
}

fn replay(trace: impl AsRef<[u8]>, arguments: &[&str]) -> Printed {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, trace).unwrap();
    replay_file(file.path(), arguments)
}

/// The live and the reserved bytes.
#[track_caller]
fn peaks(printed: &Printed) -> [u64; 2] {
    let json: serde_json::Value =
        serde_json::from_str(&printed.out).unwrap_or_else(|_| panic!("{printed:?}"));
    ["peak_live_bytes", "peak_reserved_bytes"].map(|key| json[key].as_u64().unwrap())
}

/// Returns the peaks with no capacity.
#[track_caller]
fn assert_fits_tightly(trace: &Path) -> [u64; 2] {
    let unlimited = peaks(&replay_file(trace, &["--json"]));
    let capacity = unlimited[0] + unlimited[0] / 100 + 8 * MIB;
    let [live, reserved] =
        peaks(&replay_file(trace, &["--json", "--capacity", &capacity.to_string()]));
    assert!(live == unlimited[0] && reserved <= capacity, "{trace:?}");
    unlimited
}

#[test]
fn the_peaks_are_reported() {
    assert_eq!(peaks(&replay(TRACE, &["--json"])), [3_000_005, 6 * MIB]);
    assert_eq!(peaks(&replay(TRACE, &["--json", "--capacity", "4MiB"])), [3_000_005, 4 * MIB]);
    assert_eq!(peaks(&replay(HEADER, &["--json"])), [0, 0]);
    assert!(
        replay(TRACE, &[])
            .out
            .contains("peak reserved: 6291456 bytes (6.0 MiB), 2.097 times the live")
    );
}

#[test]
fn a_trace_that_does_not_fit_is_explained() {
    let printed = replay(TRACE, &["--capacity", "3000100", "--json"]);
    let parts = ["line 3", "does not fit", "live: 3000064 bytes", "\"id 0, line 2\""];
    assert!(
        !printed.is_success && parts.iter().all(|part| printed.err.contains(part)),
        "{printed:?}"
    );
    assert!(printed.out.is_empty() && !printed.err.contains(".rs"), "{printed:?}");
}

#[test]
fn everyday_forms_give_the_same_result() {
    let utf16 =
        Vec::from_iter(format!("\u{feff}{TRACE}").encode_utf16().flat_map(u16::to_le_bytes));
    let forms = [
        format!("\u{feff}{}", TRACE.replace('\n', "\r\n")),
        TRACE.replace('\n', "\r"),
        format!("{TRACE}#alloc,2,9000000,0\n# a comment\nTotal,,6000105,7\n"),
        format!("My trace\n\n{}", TRACE.replace(',', ";").replace('\n', ";\n;;\n")),
        TRACE.replace(',', "\t").to_uppercase().trim_end().into(),
        TRACE.lines().map(|line| format!("\"a, b\",{}\n", line.replace(',', " , "))).collect(),
    ];
    for form in forms.map(String::into_bytes).into_iter().chain([utf16]) {
        assert_eq!(peaks(&replay(form, &["--json"])), [3_000_005, 6 * MIB]);
    }
}

#[test]
fn ids_that_resemble_comments_or_totals_are_replayed() {
    let hashed = "id,event,bytes,stream\n#1,alloc,4096,0\nb,alloc,512,0\n";
    assert_eq!(peaks(&replay(hashed, &["--json"]))[0], 4608);
    let summed = format!("{HEADER}alloc,a,4,0\nalloc,b,4,0\nalloc,sum,8,0\n");
    assert_eq!(peaks(&replay(summed, &["--json"]))[0], 16);
}

#[test]
fn a_malformed_row_is_named_by_its_line() {
    for (row, cause) in [
        ("alloc,2,-1,0", "\"-1\""),
        ("alloc,2,1.5E+09,0", "plain digits"),
        ("alloc,2,1,024,0", "5 fields"),
        ("alloc,2,1", "3 fields"),
        ("alloc,,1,0", "empty"),
        ("malloc,2,1,0", "alloc or free"),
        ("alloc,1,5,0", "still live, since line 3"),
        ("free,9,5,0", "not live"),
        ("free,1,6,7", "line 3 gave it 5"),
        ("alloc,2,18446744073709551615,0", "does not fit"),
        (&"9".repeat(100_000), "longer than"),
    ] {
        let printed = replay(format!("{TRACE}\r\n{row}\n"), &[]);
        assert!(
            !printed.is_success && printed.err.contains("line 7") && printed.err.contains(cause),
            "{printed:?}"
        );
    }
    for headless in ["", "alloc,0,1,0\n", "id,lower,upper,size\n"] {
        assert!(replay(headless, &[]).err.contains("expected a header"));
    }
}

/// Steps of a transformer of 12 layers and width 768, each at its own sequence length.
#[test]
fn varying_sequence_lengths_fit_tightly() {
    const WIDTH: u64 = 768;
    let (mut random, mut text, mut ids) = (fastrand::Rng::with_seed(1), HEADER.to_owned(), 0..);
    let mut event = |freed: Option<(u64, u64)>, floats: u64| {
        let (kind, (id, bytes)) =
            freed.map_or(("alloc", (ids.next().unwrap(), 4 * floats)), |freed| ("free", freed));
        writeln!(text, "{kind},{id},{bytes},0").map(|()| (id, bytes)).unwrap()
    };
    let weights = [3 * WIDTH * WIDTH, WIDTH * WIDTH, 4 * WIDTH * WIDTH, 4 * WIDTH * WIDTH, WIDTH];
    weights.repeat(3 * 12).into_iter().for_each(|floats| _ = event(None, floats));
    for _ in 0..30 {
        let length = random.u64(64..=1024);
        let sizes =
            [WIDTH, 1, 3 * WIDTH, 12 * length, WIDTH, 4 * WIDTH].map(|floats| 8 * length * floats);
        let mut kept = Vec::new();
        for floats in sizes.repeat(12) {
            let temporary = event(None, floats);
            kept.push(event(None, floats));
            event(Some(temporary), 0);
        }
        let mut gradients = Vec::new();
        for layer in kept.rchunks(sizes.len()) {
            gradients.extend(weights.map(|floats| event(None, floats)));
            layer.iter().for_each(|&activation| _ = event(Some(activation), 0));
        }
        event(None, 1);
        gradients.into_iter().for_each(|gradient| _ = event(Some(gradient), 0));
    }
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    assert_fits_tightly(file.path());
}

#[test]
fn real_traces_fit_tightly() {
    let Some(folder) = shared_data("alloc/pytorch") else {
        return skip("the PyTorch traces are absent");
    };
    let index = std::fs::read_to_string(folder.join("index.csv")).unwrap();
    for cells in index.lines().skip(1).map(|line| Vec::from_iter(line.split(','))) {
        let [live, reserved] = assert_fits_tightly(&folder.join(cells[0]));
        assert!(
            live.to_string() == cells[5] && reserved <= live + live * 6 / 100 + 8 * MIB,
            "{}",
            cells[0]
        );
    }
}

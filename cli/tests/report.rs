//! `fencework report`, on traces with planted faults and on bad files.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use fencework::sim::Simulation;
use fencework::topology::Topology;
use fencework::{Result, Runtime};
use fencework_integration::kernels::{set, step};
use fencework_integration::standin::{Printed, run_isolated};

const HOSTILE: &str =
    "</td><script>document.title='run'</script><img src=x onerror=\"document.title='run'\">";

fn report(folder: &Path, arguments: &[&str]) -> (Printed, String) {
    _ = fs::remove_file(folder.join("report.html"));
    let printed = run_isolated(
        Command::new(env!("CARGO_BIN_EXE_fencework"))
            .arg("report")
            .args(arguments)
            .current_dir(folder),
    );
    (printed, fs::read_to_string(folder.join("report.html")).unwrap_or_default())
}

/// The first row of the table that follows `title`.
fn first_row<'a>(page: &'a str, title: &str) -> &'a str {
    page.split_once(title)
        .and_then(|(_, rest)| rest.split("</tr>").nth(1))
        .unwrap_or_else(|| panic!("no {title} in {page}"))
}

/// Returns the lines of the leak, of the needless wait, and of what that waits for.
fn faulty_job(trace: PathBuf) -> Result<[String; 3]> {
    let simulation =
        Simulation::new(&Topology::switched(1, 1 << 30), 0).timed(|_| Duration::from_millis(1));
    let rt = Runtime::builder().simulated(simulation.without_data()).trace(trace).build()?;
    let (device, mut kept, mut lines) = (rt.device(0)?, Vec::new(), [0; 3]);
    let (mut state, side) = (device.alloc(8)?, device.stream()?.labelled(HOSTILE));
    for _ in 0..20 {
        let (mut batch, computed) = (device.alloc::<u64>(1 << 20)?, set(&device, 1, &mut state)?);
        lines[2] = line!() - 1;
        (_, lines[1]) = (device.after(computed).write(vec![0; 1 << 20], &mut batch)?, line!());
        kept.push(device.zeros::<u8>(1 << 20)?.labelled(HOSTILE));
        lines[0] = line!() - 1;
    }
    rt.invoke(HOSTILE, || side.barrier())?;
    rt.shutdown().map(|()| lines.map(|line| format!("report.rs:{line}:")))
}

#[test]
fn a_leak_and_a_needless_wait_are_named() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let [leak, wait, awaited] = faulty_job(folder.path().join("job.json"))?;
    let (printed, page) = report(folder.path(), &["job.json"]);
    assert!(
        printed.is_success && !page.contains("<script") && !page.contains("<img"),
        "{printed:?}"
    );
    for title in ["Alive at the peak", "Still alive at the end"] {
        let row = first_row(&page, title);
        assert!(
            row.contains(&leak) && row.contains(">20<") && row.contains("&lt;script&gt;"),
            "{row}"
        );
    }
    let row = first_row(&page, "Longest waits");
    assert!(
        row.split_once(&wait)
            .is_some_and(|(waiter, rest)| waiter.contains("write") && rest.contains(&awaited)),
        "{row}"
    );
    let row = first_row(&page, "Critical path");
    assert!(row.contains(&awaited) && row.contains("20.00ms"), "{row}");
    Ok(())
}

#[test]
fn traces_are_merged() -> Result<()> {
    let folder = tempfile::tempdir()?;
    for name in ["a.json", "b.json"] {
        let rt = Runtime::builder().trace(folder.path().join(name)).build()?;
        rt.device(0)?.zeros::<u8>(1)?.read()?.wait().and(rt.shutdown())?;
    }
    fs::write(folder.path().join("dead.json"), "")?;
    let (printed, apart) =
        report(folder.path(), &["a.json", "dead.json", "b.json", "--merge", "all.json"]);
    assert!(
        printed.is_success
            && apart.contains("dead.json: the file is empty")
            && apart.contains("4 operations"),
        "{printed:?}"
    );
    let events: Vec<serde_json::Value> =
        serde_json::from_slice(&fs::read(folder.path().join("all.json"))?).unwrap();
    let reads = Vec::from_iter(events.iter().filter(|event| event["name"] == "read"));
    assert!(
        reads[0]["pid"] != reads[1]["pid"] && reads[0]["ts"].as_f64() < reads[1]["ts"].as_f64()
    );
    assert_eq!(
        first_row(&report(folder.path(), &["all.json"]).1, "Critical path"),
        first_row(&apart, "Critical path")
    );
    assert!(report(folder.path(), &["a.json", "--merge", "a.json"]).0.err.contains("overwrite"));
    assert!(report(folder.path(), &["--merge", "a.json", "b.json"]).0.err.contains("overwrite"));
    assert!(report(folder.path(), &["--merge", "all.json", "b.json"]).0.is_success);
    Ok(())
}

/// The file is what `faulty_job` wrote in that format, and is never written anew.
#[test]
fn a_trace_of_format_1_opens() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let (printed, page) =
        report(folder.path(), &[concat!(env!("CARGO_MANIFEST_DIR"), "/tests/stored/trace-1.json")]);
    assert!(printed.is_success && page.contains("61 operations"), "{printed:?}");
    assert!(first_row(&page, "Still alive at the end").contains(">20<"));
    assert!(first_row(&page, "Longest waits").contains("write"));
    Ok(())
}

#[test]
fn a_bad_file_gives_what_is_there_or_its_cause() -> Result<()> {
    let folder = tempfile::tempdir()?;
    faulty_job(folder.path().join("job.json"))?;
    let whole = fs::read(folder.path().join("job.json"))?;
    let foreign = r#"{"meta": [1], "traceEvents": [{"ph": "B", "pid": "cpu", "tid": 1, "ts": 1.7e15, "name": "aten::mm"},
        {"ph": "X", "pid": 7, "ts": "1700000000000001", "dur": -1, "args": 3}, {"ph": "E", "pid": "cpu", "tid": 1, "ts": 1700000000000500}]}"#;
    let cases: [(&[u8], bool, &str); 10] = [
        (&whole[..whole.len() - 300], true, "cut off"),
        (&[&whole[..whole.len() / 2], &[0; 99]].concat(), true, "only its first"),
        (b"[]", true, "0 operations"),
        (foreign.as_bytes(), true, "aten::mm"),
        (b"", false, "empty"),
        (b"\x1f\x8b\x08", false, "gunzip"),
        (b"step,loss\n", false, "not JSON"),
        (b"{\"loss\": 1}", false, "traceEvents"),
        (b"[1, 2]", false, "a trace event"),
        (br#"[{"ph": "M", "name": "fencework", "args": {"format": 2}}]"#, false, "newer fencework"),
    ];
    for (bytes, has_report, text) in cases {
        fs::write(folder.path().join("bad.json"), bytes)?;
        let (printed, page) = report(folder.path(), &["bad.json"]);
        assert!(
            printed.is_success == has_report
                && if has_report { &page } else { &printed.err }.contains(text),
            "{text}: {printed:?}"
        );
    }
    Ok(())
}

/// The page's document, as a browser has built it.
fn in_chromium(folder: &Path) -> String {
    let mut browser = Command::new("chromium");
    browser.args([
        "--headless",
        "--disable-gpu",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
    ]);
    // It does not start as root otherwise.
    browser.args(
        (std::os::unix::fs::MetadataExt::uid(&folder.metadata().unwrap()) == 0)
            .then_some("--no-sandbox"),
    );
    browser
        .arg(format!("--user-data-dir={}", folder.join("profile").display()))
        .arg("--dump-dom")
        .arg(folder.join("report.html"));
    String::from_utf8(browser.output().expect("chromium is installed").stdout).unwrap()
}

#[test]
#[ignore = "needs Chromium"]
fn a_browser_shows_labels_as_text_and_opens_a_million_events() -> Result<()> {
    let folder = tempfile::tempdir()?;
    faulty_job(folder.path().join("job.json"))?;
    report(folder.path(), &["job.json"]);
    let document = in_chromium(folder.path());
    assert!(
        document.contains("<title>fencework report")
            && document.contains("&lt;img src=x")
            && !document.contains("<img"),
        "{document}"
    );

    let rt = Runtime::builder().trace(folder.path().join("long.json")).build()?;
    let (device, mut counter) = (rt.device(0)?, rt.device(0)?.zeros(1)?);
    (0..1_000_000)
        .try_for_each(|round| step(&device, round, &mut counter).map(drop))
        .and(rt.shutdown())?;
    let start = Instant::now();
    let (page, made) = (report(folder.path(), &["long.json"]).1, start.elapsed());
    assert!(in_chromium(folder.path()).contains("1000001 operations") && page.len() < 1 << 20);
    println!(
        "the page of a million events is made in {made:.2?}, and open after {:.2?}",
        start.elapsed()
    );
    Ok(())
}

#[test]
fn numbers_may_be_decimals_or_text_and_a_slice_without_a_time_is_noted() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let report_of = |bytes: &str, start: &str| {
        let about = r#"{"ph":"M","name":"fencework","args":{"format":1}}"#;
        let slice = format!(
            r#"{{"ph":"X","cat":"transfer","name":"copy","ts":{start},"dur":2,"args":{{"bytes":{bytes}}}}}"#
        );
        fs::write(folder.path().join("t.json"), format!("[{about},{slice}]")).unwrap();
        report(folder.path(), &["t.json"])
    };
    let (_, plain) = report_of("4096", "5");
    assert_ne!(report_of("0", "5").1, plain);
    assert_eq!(report_of("4096.0", "5.0").1, plain);
    assert_eq!(report_of(r#""4096""#, r#""5""#).1, plain);
    assert!(report_of("4096", r#""NaN""#).0.err.contains("no number are left out: 1"));
    Ok(())
}

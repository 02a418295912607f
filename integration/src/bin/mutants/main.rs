//! Shows that the checks can fail: takes out each wait in turn, and expects the quick tests to
//! notice, on `sim` and on the stand-in alike.
//!
//! It patches a copy of the source. All the patches go in at once, each behind a variable, so that
//! the copy is built only once.

mod list;

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result, bail, ensure};
use clap::Parser;
use list::MUTANTS;
use regex_lite::Regex;

const SWITCH: &str = r#"
#[doc(hidden)]
pub fn is_mutant(number: usize) -> bool {
    static CHOSEN: std::sync::LazyLock<Option<usize>> =
        std::sync::LazyLock::new(|| std::env::var("MUTANT").ok()?.parse().ok());
    *CHOSEN == Some(number)
}
"#;

/// Takes out each wait in a copy of the source, and expects the tests to fail.
#[derive(Parser)]
struct Options {
    /// Try only the mutants whose name holds this
    #[arg(default_value = "")]
    filter: String,
    /// Seconds without a test ending, after which the tests count as hung
    #[arg(long, default_value_t = 20)]
    patience: u64,
}

fn patched_copy(root: &Path, copy: &Path) -> Result<()> {
    let listed = Command::new("git")
        .args(["ls-files", "-z", "--cached", "--others", "--exclude-standard"])
        .current_dir(root)
        .output()?;
    // The files that have not changed are taken from the last copy, so that Cargo does not build them again.
    let earlier = tempfile::tempdir_in(copy.parent().context("the copy is in a folder")?)?;
    if copy.exists() {
        fs::rename(copy, earlier.path())?;
    }
    ensure!(listed.status.success(), "{} is not a git checkout", root.display());
    for file in str::from_utf8(&listed.stdout)?
        .split_terminator('\0')
        .filter(|file| root.join(file).is_file())
    {
        let mut text = fs::read(root.join(file))?;
        for (number, mutant) in MUTANTS.iter().enumerate().filter(|(_, mutant)| mutant.file == file)
        {
            let tokens = Regex::new(r"\w+|\S")?
                .find_iter(mutant.original)
                .map(|token| regex_lite::escape(token.as_str()))
                .collect::<Vec<_>>();
            let (pattern, source) = (Regex::new(&tokens.join(r"\s*"))?, String::from_utf8(text)?);
            ensure!(
                pattern.find_iter(&source).count() == 1,
                "\"{}\" does not match {file} exactly once",
                mutant.name
            );
            let mutated =
                mutant.mutated.replace("ON", &format!("fencework_topology::is_mutant({number})"));
            text = pattern.replace(&source, regex_lite::NoExpand(&mutated)).as_bytes().into();
        }
        text.extend(SWITCH.bytes().filter(|_| file == "topology/src/lib.rs"));
        let target = copy.join(file);
        fs::create_dir_all(target.parent().context("a file is in a folder")?)?;
        let kept = earlier.path().join(file);
        if fs::read(&kept).is_ok_and(|old| old == text) {
            fs::rename(kept, target)?;
        } else {
            fs::write(target, text)?;
        }
    }
    Ok(())
}

/// The programs of the quick tests, by name.
fn build(copy: &Path) -> Result<Vec<(String, PathBuf)>> {
    let mut cargo = Command::new("cargo");
    cargo.args([
        "test",
        "--no-run",
        "--locked",
        "--package",
        "fencework-integration",
        "--message-format",
        "json-render-diagnostics",
    ]);
    cargo.args([
        "--test",
        "programs",
        "--test",
        "behaviour",
        "--test",
        "simulation",
        "--test",
        "standin",
        "--test",
        "pools",
    ]);
    let output = cargo
        .current_dir(copy)
        .env("CARGO_TARGET_DIR", copy.with_file_name("mutants-target"))
        .stderr(Stdio::inherit())
        .output()?;
    ensure!(output.status.success(), "the patched copy does not build");
    let messages = serde_json::Deserializer::from_slice(&output.stdout)
        .into_iter::<serde_json::Value>()
        .flatten();
    let programs = messages.filter_map(|message| {
        Some((message["target"]["name"].as_str()?.into(), message["executable"].as_str()?.into()))
    });
    Ok(programs.collect())
}

/// How the first test went wrong, if any did.
fn run(
    program: &Path,
    filter: &str,
    mutant: Option<usize>,
    patience: Duration,
) -> Result<Option<String>> {
    let mut command = Command::new(program);
    command
        .arg(filter)
        .env("MUTANT", mutant.map_or("none".into(), |number| number.to_string()))
        .env("TEST_NO_SHRINK", "1");
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
    let (stdout, (sender, lines)) = (child.stdout.take().context("it is piped")?, mpsc::channel());
    thread::spawn(move || {
        BufReader::new(stdout).lines().map_while(Result::ok).try_for_each(|line| sender.send(line))
    });
    let verdict = loop {
        match lines.recv_timeout(patience) {
            Ok(line) if line.ends_with("... FAILED") => {
                break Some(line["test ".len()..line.len() - " ... FAILED".len()].to_owned());
            }
            Ok(_) => {}
            Err(mpsc::RecvTimeoutError::Timeout) => break Some("a hang".into()),
            Err(mpsc::RecvTimeoutError::Disconnected) => {
                break (!child.wait()?.success()).then(|| "a crash".into());
            }
        }
    };
    child.kill()?;
    child.wait()?;
    Ok(verdict)
}

fn main() -> Result<()> {
    let options = Options::parse();
    let root =
        Path::new(env!("CARGO_MANIFEST_DIR")).parent().context("the crate is in the workspace")?;
    let copy = std::env::current_exe()?.with_file_name("mutants-copy");
    patched_copy(root, &copy)?;
    let programs = build(&copy)?;
    let catch = |suites: &[(&str, &str)], mutant| -> Result<Option<String>> {
        let program = |suite: &str| {
            programs
                .iter()
                .find(|(name, _)| name == suite)
                .map(|(_, path)| path)
                .context("it was built")
        };
        let mut verdicts = suites.iter().map(|(suite, filter)| {
            run(program(suite)?, filter, mutant, Duration::from_secs(options.patience))
        });
        verdicts.find_map(Result::transpose).transpose()
    };
    let sim =
        [("programs", "sim::"), ("simulation", ""), ("behaviour", "::sim_"), ("pools", "::sim_")];
    let cuda =
        [("programs", "cuda::"), ("standin", ""), ("behaviour", "::cuda"), ("pools", "::cuda")];
    if let Some(failure) = catch(&[sim, cuda].concat(), None)? {
        bail!("the tests fail with no mutant at all: {failure}");
    }

    let mut survivors = 0;
    println!("| Taken out | Caught on sim by | Caught on the stand-in by |\n|---|---|---|");
    for (number, mutant) in
        MUTANTS.iter().enumerate().filter(|(_, mutant)| mutant.name.contains(&options.filter))
    {
        let on_sim = if mutant.is_simulated {
            catch(&sim, Some(number))?
        } else {
            Some("(does not apply)".into())
        };
        let verdicts = [on_sim, catch(&cuda, Some(number))?];
        survivors += verdicts.iter().filter(|verdict| verdict.is_none()).count();
        println!(
            "| {} | {} |",
            mutant.name,
            verdicts.map(|verdict| verdict.unwrap_or("NOTHING".into())).join(" | ")
        );
    }
    ensure!(survivors == 0, "{survivors} went unnoticed");
    Ok(())
}

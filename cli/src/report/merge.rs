//! Joins traces into one file, on one clock.

use std::collections::HashMap;
use std::io::Write;

use anyhow::Result;
use serde_json::{Map, Value, json};

use super::file::{self, Source};
use super::record::{self, About};

/// Each file comes with the nanoseconds to add to its times. Processes and arrows are numbered anew.
pub fn write(files: &[(Source, About, u64)], out: &mut dyn Write) -> Result<()> {
    let (mut pids, mut arrows, mut separator) = (HashMap::new(), HashMap::new(), "[");
    if files.iter().all(|(_, about, _)| about.is_ours) {
        let started = files.iter().filter_map(|(_, about, _)| about.started).min();
        let clock =
            if files.iter().any(|(_, about, _)| about.is_virtual) { "virtual" } else { "real" };
        let about = json!({"format": fencework::trace::FORMAT, "started": started, "clock": clock});
        write!(out, "[{}", json!({"ph": "M", "pid": 0, "name": "fencework", "args": about}))?;
        separator = ",\n";
    }
    for (number, &(ref source, _, shift)) in files.iter().enumerate() {
        let mut written = Ok(());
        file::read(source, |mut event: Map<String, Value>| {
            let is = |key: &str, text: &str| event.get(key).is_some_and(|value| value == text);
            let is_arrow = ["s", "t", "f"].iter().any(|phase| is("ph", phase));
            if written.is_err() || (is("ph", "M") && is("name", "fencework")) {
                return;
            }
            for (key, numbers) in [("pid", &mut pids), ("id", &mut arrows)]
                .into_iter()
                .take(1 + usize::from(is_arrow))
            {
                if let Some(value) = event.get_mut(key) {
                    let next = numbers.len() + 1;
                    *value = (*numbers.entry((number, value.take())).or_insert(next)).into();
                }
            }
            if let Some((micros, time)) =
                event.get_mut("ts").and_then(|time| Some((record::number(time)?, time)))
            {
                *time = (((micros * 1e3).round() + shift as f64) / 1e3).into();
            }
            written =
                write!(out, "{}{}", std::mem::replace(&mut separator, ",\n"), Value::Object(event));
        })?;
        written?;
    }
    Ok(writeln!(out, "{}]", if separator == "[" { "[" } else { "" })?)
}

//! Reads the events of a file in Chrome's trace format, as far as it goes.

use std::fmt;
use std::io::{BufRead, BufReader, Read};
use std::marker::PhantomData;
use std::path::Path;

use anyhow::{Result, bail};
use encoding_rs_io::DecodeReaderBytesBuilder;
use fencework::user_file;
use serde::de::{
    DeserializeOwned, DeserializeSeed, Deserializer, Error, IgnoredAny, MapAccess, SeqAccess,
    Visitor,
};

/// A list of events, or an object that has one as `traceEvents`.
struct Events<'a, T, F>(&'a mut F, PhantomData<T>);

impl<'de, T: DeserializeOwned, F: FnMut(T)> DeserializeSeed<'de> for Events<'_, T, F> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, source: D) -> Result<(), D::Error> {
        source.deserialize_any(self)
    }
}

impl<'de, T: DeserializeOwned, F: FnMut(T)> Visitor<'de> for Events<'_, T, F> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list of trace events")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<(), A::Error> {
        while let Some(event) = list.next_element()? {
            self.0(event);
        }
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut object: A) -> Result<(), A::Error> {
        let mut has_events = false;
        while let Some(key) = object.next_key::<String>()? {
            match &*key {
                "traceEvents" => {
                    has_events =
                        object.next_value_seed(Events(&mut *self.0, self.1)).map(|()| true)?
                }
                _ => _ = object.next_value::<IgnoredAny>()?,
            }
        }
        if has_events { Ok(()) } else { Err(A::Error::missing_field("traceEvents")) }
    }
}

/// A trace, which can be read several times.
pub struct Source<'a> {
    pub path: &'a Path,
    /// A pipe gives its bytes only once, so they are kept.
    piped: Option<Vec<u8>>,
}

impl<'a> Source<'a> {
    pub fn new(path: &'a Path) -> Result<Self> {
        let piped = user_file::is_pipe(path).then(|| user_file::read(path)).transpose()?;
        Ok(Self { path, piped })
    }

    fn open(&self) -> std::io::Result<impl BufRead> {
        let bytes: Box<dyn Read> = match &self.piped {
            Some(bytes) => Box::new(&bytes[..]),
            None => Box::new(user_file::open(self.path)?),
        };
        Ok(BufReader::new(
            DecodeReaderBytesBuilder::new().strip_bom(true).utf8_passthru(true).build(bytes),
        ))
    }
}

/// The first event, if it is near the start.
pub fn first<T: DeserializeOwned>(source: &Source) -> Option<T> {
    let (mut json, mut first) =
        (serde_json::Deserializer::from_reader(source.open().ok()?.take(4096)), None);
    _ = Events(&mut |event| _ = first.get_or_insert(event), PhantomData).deserialize(&mut json);
    first
}

/// Shows `visit` each event, and returns why they ended early, if they did.
///
/// # Errors
/// If the file has none, for another reason than that its list is empty.
pub fn read<T: DeserializeOwned>(
    source: &Source,
    mut visit: impl FnMut(T),
) -> Result<Option<String>> {
    let (mut text, mut bytes, mut count) = (source.open()?, Vec::new(), 0u64);
    match text.fill_buf()? {
        [] => {
            bail!("the file is empty; its program may have ended before it had started a runtime")
        }
        [0x1f, 0x8b, ..] => bail!("the file is compressed; run gunzip on it first"),
        start if !matches!(start.trim_ascii_start().first(), Some(b'[' | b'{') | None) => {
            bail!("the file is not JSON, as a trace in Chrome's format is")
        }
        _ => text.read_to_end(&mut bytes)?,
    };
    let mut counted = |event| {
        count += 1;
        visit(event);
    };
    let mut json = serde_json::Deserializer::from_slice(&bytes);
    match Events(&mut counted, PhantomData).deserialize(&mut json).and_then(|()| json.end()) {
        Ok(()) => Ok(None),
        Err(why) if why.is_eof() => Ok(Some(format!(
            "it is cut off after {count} events, as when its program is running or has crashed"
        ))),
        Err(why) if count > 0 => {
            Ok(Some(format!("only its first {count} events can be read: {why}")))
        }
        Err(why) => bail!("the file is not a trace in Chrome's format: {why}"),
    }
}

//! The files that describe a machine.

mod table;
mod tree;
mod xml;

use std::io::Read;
use std::path::Path;
use std::str::FromStr;

use crate::{DeviceInfo, Space, Topology, user_file};

const BYTES_MAX: u64 = 4 << 20;
const GPUS_MAX: usize = 128;
/// No such file says how much memory a GPU has.
const MEMORY_BYTES: u64 = 80 << 30;

/// Why a file does not describe a machine.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct FileError(String);

type Result<T> = std::result::Result<T, FileError>;

fn refuse<T>(why: impl ToString) -> Result<T> {
    Err(FileError(why.to_string()))
}

impl Topology {
    /// Reads an NCCL or RCCL topology file, or the output of `nvidia-smi topo -m` with any text
    /// around it. GPUs are numbered in the file's order. Each has 80 GiB, unless
    /// [`with_memory`](Self::with_memory) says otherwise, and peer access to every other.
    ///
    /// ```
    /// # use fencework_topology::Topology;
    /// let machine: Topology = "
    ///             GPU0  GPU1  CPU Affinity
    ///     GPU0     X    NV4   0-15
    ///     GPU1    NV4    X    0-15
    /// ".parse()?;
    /// assert_eq!(machine.connection(0, 1).to_string(), "NV4");
    /// # Ok::<(), fencework_topology::FileError>(())
    /// ```
    ///
    /// # Errors
    /// If it is neither, is cut off, contradicts itself or has no GPU. The limits are 4 MiB, 128
    /// GPUs, and elements nested 32 deep.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let topology = user_file::open(path).map_or_else(refuse, Self::from_reader);
        topology.or_else(|why| refuse(format_args!("{}: {why}", path.display())))
    }

    /// As [`read`](Self::read), from any source.
    ///
    /// # Errors
    /// As for [`read`](Self::read).
    pub fn from_reader(source: impl Read) -> Result<Self> {
        let mut bytes = Vec::new();
        source.take(BYTES_MAX + 1).read_to_end(&mut bytes).or_else(refuse)?;
        check_size(bytes.len())?;
        parse(&encoding_rs::UTF_8.decode(&bytes).0)
    }
}

impl FromStr for Topology {
    type Err = FileError;

    fn from_str(text: &str) -> Result<Self> {
        check_size(text.len()).and_then(|()| parse(text))
    }
}

fn check_size(bytes: usize) -> Result<()> {
    if bytes as u64 > BYTES_MAX {
        refuse("it is over 4 MiB, the limit for a topology file")
    } else {
        Ok(())
    }
}

fn parse(text: &str) -> Result<Topology> {
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    if text.contains("<system") {
        // Text around a table may only quote a piece of XML.
        return xml::parse(&text).or_else(|why| table::parse(&text).ok().flatten().ok_or(why));
    }
    let table = table::parse(&text);
    if !matches!(table, Ok(Some(_)))
        && ["between two GPUs", "ROCm System Management", "LINK TYPE TABLE"]
            .iter()
            .any(|sign| text.contains(sign))
    {
        return refuse(
            "it is from rocm-smi or amd-smi, which do not count links; write RCCL's XML with NCCL_TOPO_DUMP_FILE",
        );
    }
    table?.map_or_else(|| refuse(what_else(&text)), Ok)
}

fn what_else(text: &str) -> &'static str {
    match text.trim() {
        "" => "it is empty, so it has no GPU",
        _ if text.contains('\0') => "it is not text, or is UTF-16 without a byte order mark",
        _ if text.contains("<graphs") => {
            "it holds NCCL's graphs, and no topology; write that with NCCL_TOPO_DUMP_FILE"
        }
        _ if text.contains("&lt;system") => "its XML is escaped as HTML; save the raw file",
        xml if xml.starts_with('<') => {
            "it is XML without a <system> element, so it is not NCCL's or RCCL's topology"
        }
        _ => {
            "it has no GPU in it: neither the table of `nvidia-smi topo -m`, nor NCCL's or RCCL's topology XML"
        }
    }
}

fn gpu(index: usize, name: String) -> Result<DeviceInfo> {
    if index >= GPUS_MAX {
        return refuse(format_args!(
            "it has more than {GPUS_MAX} GPUs, the limit for a topology file"
        ));
    }
    Ok(DeviceInfo::new(name, Space::Gpu(index), MEMORY_BYTES))
}

//! A client of torchrun's `TCPStore`. A request is an opcode and its fields, in the machine's byte
//! order, where bytes follow their length.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

const VALIDATE: u8 = 0;
const SET: u8 = 1;
const GET: u8 = 3;
const WAIT: u8 = 6;
const DELETE_KEY: u8 = 8;
const APPEND: u8 = 9;
const MAGIC: u32 = 0x3C85_F7CE;
/// No value of ours is longer.
const VALUE_BYTES_MAX: u64 = 16 << 20;

pub(super) struct Store(TcpStream);

fn counted(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u64).to_ne_bytes(), bytes].concat()
}

impl Store {
    pub fn connect(host: &str, port: u16, patience: Duration) -> io::Result<Self> {
        let mut stream = TcpStream::connect((host, port))?;
        stream.set_read_timeout(Some(patience)).and(stream.set_nodelay(true))?;
        stream.write_all(&[&[VALIDATE][..], &MAGIC.to_ne_bytes()].concat()).map(|()| Self(stream))
    }

    pub fn set(&mut self, key: &str, value: &[u8]) -> io::Result<()> {
        self.write(SET, key, value)
    }

    /// A key that is not there starts empty.
    pub fn append(&mut self, key: &str, value: &[u8]) -> io::Result<()> {
        self.write(APPEND, key, value)
    }

    pub fn delete(&mut self, key: &str) -> io::Result<()> {
        self.0.write_all(&[&[DELETE_KEY][..], &counted(key.as_bytes())].concat())?;
        self.0.read_exact(&mut [0; 8])
    }

    fn write(&mut self, opcode: u8, key: &str, value: &[u8]) -> io::Result<()> {
        self.0.write_all(&[&[opcode][..], &counted(key.as_bytes()), &counted(value)].concat())
    }

    /// Waits until the key is there.
    pub fn get(&mut self, key: &str) -> io::Result<Vec<u8>> {
        let (key, mut len) = (counted(key.as_bytes()), [0; 8]);
        self.0.write_all(&[&[WAIT][..], &1u64.to_ne_bytes(), &key].concat())?;
        self.0.read_exact(&mut [0])?;
        self.0.write_all(&[&[GET][..], &key].concat())?;
        self.0.read_exact(&mut len)?;
        let mut value = vec![0; u64::from_ne_bytes(len).min(VALUE_BYTES_MAX) as usize];
        self.0.read_exact(&mut value).map(|()| value)
    }
}

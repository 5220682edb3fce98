//! A writer that computes the SHA-256 of data too large to hold in memory.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use anyhow::{Context as _, Result};
use aws_lc_rs::digest::{Context, SHA256};

pub fn sha256_of(path: &Path) -> Result<String> {
    let mut hashed = Hashing::new(io::sink());
    io::copy(&mut File::open(path)?, &mut hashed).with_context(|| path.display().to_string())?;
    Ok(hashed.sha256())
}

pub struct Hashing<W>(W, Context);

impl<W: Write> Hashing<W> {
    pub fn new(out: W) -> Self {
        Self(out, Context::new(&SHA256))
    }

    pub fn sha256(self) -> String {
        hex::encode(self.1.finish())
    }
}

impl<W: Write> Write for Hashing<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.0.write(bytes)?;
        self.1.update(&bytes[..written]);
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

//! A client made from one of this host's certificates, and made again once that is renewed.

use std::path::PathBuf;
use std::time::SystemTime;

use anyhow::{Context, Result};
use tokio::sync::Mutex;

pub struct Renewing<T> {
    certificate: PathBuf,
    made: Mutex<Option<(SystemTime, T)>>,
}

impl<T: Clone> Renewing<T> {
    pub fn new(certificate: PathBuf) -> Self {
        Self { certificate, made: Mutex::new(None) }
    }

    pub async fn get(&self, make: impl Future<Output = Result<T>>) -> Result<T> {
        let modified = self.certificate.metadata().and_then(|file| file.modified());
        let modified = modified.with_context(|| self.certificate.display().to_string())?;
        let mut made = self.made.lock().await;
        match made.as_ref().filter(|(of, _)| *of == modified) {
            Some((_, client)) => Ok(client.clone()),
            None => Ok(made.insert((modified, make.await?)).1.clone()),
        }
    }
}

//! A cached client, which is rebuilt when its certificate or another of its files changes.

use std::path::PathBuf;
use std::time::SystemTime;

use anyhow::{Context, Result};
use tokio::sync::Mutex;

pub struct Renewing<T> {
    files: Vec<PathBuf>,
    made: Mutex<Option<(Vec<SystemTime>, T)>>,
}

impl<T: Clone> Renewing<T> {
    pub fn new(files: impl Into<Vec<PathBuf>>) -> Self {
        Self { files: files.into(), made: Mutex::new(None) }
    }

    pub async fn get(&self, make: impl Future<Output = Result<T>>) -> Result<T> {
        let modified = |path: &PathBuf| {
            let time = path.metadata().and_then(|metadata| metadata.modified());
            time.with_context(|| path.display().to_string())
        };
        let modified = self.files.iter().map(modified).collect::<Result<Vec<_>>>()?;
        let mut made = self.made.lock().await;
        match made.as_ref().filter(|(times, _)| *times == modified) {
            Some((_, client)) => Ok(client.clone()),
            None => Ok(made.insert((modified, make.await?)).1.clone()),
        }
    }
}

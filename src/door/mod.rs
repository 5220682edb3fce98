//! The door: takes a port over from the local server, without either of them losing a connection.
//! A worker has no server, and its door leads to those of other hosts.
//!
//! The door is a process of its own, so nothing that blocks or restarts the agent touches a connection.
//! The agent gives it orders over a socket, and it keeps to the last one while the agent is away.

mod listen;
mod pool;
mod proxy;
mod relay;

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};

pub use self::listen::deaf;
pub use self::pool::{Pool, Rank};
use self::proxy::Proxy;
use crate::config::LOCAL;
use crate::host::install;
use crate::host::process::Process;
use crate::util::error::describe;
use crate::util::files::{self, PRIVATE};
use crate::util::wait::within;

const SOCKET: &str = "/run/bootkube/door.sock";
const ORDER_TIMEOUT: Duration = Duration::from_secs(2);
/// After this long with no order, the door checks whether a newer program should take its place.
const UPDATE_CHECK_AFTER: Duration = Duration::from_secs(30);

/// One line of JSON. A door may be older or newer than its agent, so fields may only be added.
#[derive(Serialize, Deserialize)]
struct DoorOrder {
    /// Where the local server can always be reached. Its port is the door's.
    server: SocketAddr,
    addresses: Vec<IpAddr>,
    /// `None` holds connections until there is somewhere to lead them.
    target: Option<SocketAddr>,
    /// A process whose connections are refused rather than held.
    #[serde(default)]
    spared: Option<Process>,
    /// A worker's upstreams, which take the place of `server`, `target` and `spared`.
    #[serde(default)]
    pool: Option<Pool>,
}

/// The agent's handle on the door of one port.
pub struct Door {
    server: SocketAddr,
    is_closed: bool,
}

impl Door {
    pub fn new(server: SocketAddr) -> Self {
        Self { server, is_closed: false }
    }

    /// Takes exactly `addresses`. One that cannot be bound yet is tried again at the next call.
    pub async fn open(&mut self, addresses: &[IpAddr], target: Option<SocketAddr>) -> Result<()> {
        self.send(DoorOrder { target, ..self.order(addresses) }).await
    }

    /// Takes `addresses`, and holds the connections of all but `spared`.
    pub async fn hold(&mut self, addresses: &[IpAddr], spared: Option<Process>) -> Result<()> {
        self.send(DoorOrder { spared, ..self.order(addresses) }).await
    }

    /// Takes loopback, and spreads its connections over the servers in `pool`.
    pub async fn spread(&mut self, pool: Pool) -> Result<()> {
        self.send(DoorOrder { pool: Some(pool), ..self.order(&[LOCAL]) }).await
    }

    fn order(&self, addresses: &[IpAddr]) -> DoorOrder {
        let addresses = addresses.into();
        DoorOrder { server: self.server, addresses, target: None, spared: None, pool: None }
    }

    async fn send(&mut self, order: DoorOrder) -> Result<()> {
        self.is_closed = false;
        let send = async {
            let mut door = UnixStream::connect(SOCKET).await?;
            door.write_all(format!("{}\n", serde_json::to_string(&order)?).as_bytes()).await?;
            read_line::<Option<String>>(&mut door).await
        };
        let failure = within(ORDER_TIMEOUT, send).await.context("bootkube-door does not answer")?;
        failure.map_or(Ok(()), |failure| Err(anyhow!(failure)))
    }

    /// Established connections stay as they are.
    pub async fn close(&mut self) -> Result<()> {
        if !self.is_closed {
            self.open(&[], Some(self.server)).await?;
            self.is_closed = true;
        }
        Ok(())
    }
}

/// Serves until the program has been replaced and the door is idle. systemd then starts the new one.
pub async fn run() -> Result<()> {
    files::remove(SOCKET)?;
    let orders =
        UnixListener::bind(SOCKET).with_context(|| format!("cannot listen at {SOCKET}"))?;
    std::fs::set_permissions(SOCKET, PermissionsExt::from_mode(PRIVATE))?;
    sd_notify::notify(&[sd_notify::NotifyState::Ready])?;
    let mut proxies = HashMap::new();
    loop {
        match tokio::time::timeout(UPDATE_CHECK_AFTER, orders.accept()).await {
            Ok(accepted) => {
                let obeyed =
                    within(ORDER_TIMEOUT, async { obey(accepted?.0, &mut proxies).await }).await;
                if let Err(error) = obeyed {
                    tracing::warn!("cannot take an order: {}", describe(&error));
                }
            }
            Err(_) if proxies.values().all(Proxy::is_idle) && !install::is_this_program() => {
                return Ok(());
            }
            Err(_) => {}
        }
    }
}

async fn obey(mut agent: UnixStream, proxies: &mut HashMap<u16, Proxy>) -> Result<()> {
    anyhow::ensure!(agent.peer_cred()?.uid() == 0, "the caller is not root");
    let DoorOrder { server, addresses, target, spared, pool } = read_line(&mut agent).await?;
    let proxy = proxies.entry(server.port()).or_insert_with(|| Proxy::new(server));
    proxy.spare(spared);
    if let Some(pool) = pool {
        proxy.spread(pool);
    }
    let failure = proxy.open(&addresses, target).err().as_ref().map(describe);
    Ok(agent.write_all(format!("{}\n", serde_json::to_string(&failure)?).as_bytes()).await?)
}

async fn read_line<T: serde::de::DeserializeOwned>(from: &mut UnixStream) -> Result<T> {
    let mut line = String::new();
    BufReader::new(from).read_line(&mut line).await?;
    Ok(serde_json::from_str(&line)?)
}

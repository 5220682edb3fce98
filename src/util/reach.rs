//! Tells a host that is dead from a network that loses packets.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::time::Duration;

use futures::future::select_ok;
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

/// The kernel would send a lost request again only after a second.
const TRIES: u32 = 10;
const BETWEEN_TRIES: Duration = Duration::from_millis(100);
const TIMEOUT: Duration = Duration::from_millis(1300);

/// Whether the kernel there accepts or refuses a connection, which it does however busy its server is.
pub async fn answers(server: SocketAddr) -> bool {
    let attempt = async |number| {
        sleep(number * BETWEEN_TRIES).await;
        match TcpStream::connect(server).await {
            Err(error) if error.kind() != ErrorKind::ConnectionRefused => Err(error),
            _ => Ok(()),
        }
    };
    matches!(timeout(TIMEOUT, select_ok((0..TRIES).map(attempt).map(Box::pin))).await, Ok(Ok(_)))
}

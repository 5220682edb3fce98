//! Spreads connections over the servers of other hosts.
//!
//! A server is suspected only once a call has had no answer. Short keepalives would cut live connections on
//! a lossy link, and steady probes from a thousand workers would load the API.

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use futures::future::select_ok;
use serde::{Deserialize, Serialize};
use socket2::{SockRef, TcpKeepalive};
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::relay;
use crate::config::timing::HOLD;
use crate::util::reach;

/// How long one server has to itself, before the next is tried as well.
const HEAD_START: Duration = Duration::from_millis(200);
/// A server that leaves a client unanswered for this long is asked whether its host is alive.
const SUSPICION: Duration = Duration::from_millis(600);
/// A connection that nobody uses is probed once a second, and outlasts that many lost probes.
const IDLE_TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Pool(pub BTreeMap<SocketAddr, Rank>);

/// Servers are tried in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Rank {
    Good,
    Doubtful,
    /// A server's connections are ended when it gets this rank.
    Bad,
}

impl Pool {
    /// All servers by rank, with the good ones taking turns to be first.
    fn in_order(&self, turn: usize) -> Vec<SocketAddr> {
        let mut servers: Vec<_> = self.0.keys().copied().collect();
        servers.sort_by_key(|server| self.0[server]);
        let good = self.0.values().filter(|&&rank| rank == Rank::Good).count();
        servers[..good].rotate_left(turn.checked_rem(good).unwrap_or_default());
        servers
    }

    fn is_usable(&self, server: SocketAddr) -> bool {
        self.0.get(&server).is_some_and(|&rank| rank != Rank::Bad)
    }
}

pub async fn lead(client: TcpStream, shared: watch::Sender<Pool>) -> io::Result<()> {
    static TURN: AtomicUsize = AtomicUsize::new(0);
    let mut pool = shared.subscribe();
    let servers = pool.borrow().in_order(TURN.fetch_add(1, Ordering::Relaxed));
    let upstream = connect(servers).await?;
    let server = upstream.peer_addr()?;
    let until_unusable = async {
        let mut was_usable = false;
        loop {
            let (is_usable, has_others) = {
                let pool = pool.borrow_and_update();
                (pool.is_usable(server), pool.0.len() > 1)
            };
            if std::mem::replace(&mut was_usable, is_usable) && !is_usable {
                return Ok(());
            }
            if has_others {
                end_on_silence(&upstream)?;
            }
            pool.changed().await.map_err(io::Error::other)?;
        }
    };
    let awaits_answer = watch::Sender::new(false);
    let note =
        |is_so| _ = awaits_answer.send_if_modified(|was| std::mem::replace(was, is_so) != is_so);
    let until_dead = async {
        until_silent(server, &awaits_answer, || shared.borrow().0.len() > 1).await?;
        // This ends the server's other connections too. The agent's next order ranks it anew.
        shared.send_modify(|pool| _ = pool.0.entry(server).and_modify(|rank| *rank = Rank::Bad));
        Ok(())
    };
    tokio::select! {
        ended = relay::run(&client, &upstream, note) => ended,
        ended = until_unusable => ended,
        ended = until_dead => ended,
    }
}

/// Returns once a call has found the server's host dead. A sole server is waited for.
async fn until_silent(
    server: SocketAddr,
    awaits_answer: &watch::Sender<bool>,
    has_others: impl Fn() -> bool,
) -> io::Result<()> {
    let mut state = awaits_answer.subscribe();
    loop {
        state.wait_for(|&is_so| is_so).await.map_err(io::Error::other)?;
        let is_dead = async {
            sleep(SUSPICION).await;
            has_others() && !reach::answers(server).await
        };
        tokio::select! {
            _ = state.changed() => {}
            is_dead = is_dead => match is_dead {
                true => return Ok(()),
                false => _ = awaits_answer.send_replace(false),
            }
        }
    }
}

async fn connect(servers: Vec<SocketAddr>) -> io::Result<TcpStream> {
    let attempt = async |(place, server)| {
        if place > 0 {
            sleep(place * HEAD_START).await;
        }
        timeout(HOLD, TcpStream::connect::<SocketAddr>(server)).await?
    };
    let attempts: Vec<_> = (0..).zip(servers).map(attempt).map(Box::pin).collect();
    if attempts.is_empty() {
        return Err(io::ErrorKind::NotFound.into());
    }
    Ok(select_ok(attempts).await?.0)
}

/// Sets keepalives, so that the kernel finds a dead host with no call to its server and no agent.
fn end_on_silence(upstream: &TcpStream) -> io::Result<()> {
    let socket = SockRef::from(upstream);
    let second = Duration::from_secs(1);
    socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(second).with_interval(second))?;
    socket.set_tcp_user_timeout(Some(IDLE_TIMEOUT))
}

#[cfg(test)]
mod tests {
    use nix::libc::{BPF_K, BPF_RET};
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::TcpListener;

    use super::Rank::*;
    use super::*;

    #[test]
    fn the_good_take_turns_and_all_others_are_still_tried() {
        let order = |ranks: &[Rank], turn| -> Vec<u16> {
            let servers = (1..).map(|port| SocketAddr::from(([192, 0, 2, 1], port)));
            let pool = Pool(servers.zip(ranks.iter().copied()).collect());
            pool.in_order(turn).iter().map(SocketAddr::port).collect()
        };
        assert_eq!(order(&[Bad, Good, Doubtful, Good], 0), [2, 4, 3, 1]);
        assert_eq!(order(&[Bad, Good, Doubtful, Good], 7), [4, 2, 3, 1]);
        assert_eq!(order(&[Bad, Doubtful], 7), [2, 1]);
    }

    #[tokio::test]
    async fn an_idle_connection_ends_on_silence_but_not_before_many_probes_are_lost() {
        let server = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let began = std::time::Instant::now();
        let mut upstream = TcpStream::connect(server.local_addr().unwrap()).await.unwrap();
        let (deaf, _) = server.accept().await.unwrap();
        let drop_all = [socket2::SockFilter::new((BPF_RET | BPF_K) as u16, 0, 0, 0)];
        SockRef::from(&deaf).attach_filter(&drop_all).unwrap();

        end_on_silence(&upstream).unwrap();
        assert_eq!(upstream.read_u8().await.unwrap_err().kind(), io::ErrorKind::TimedOut);
        assert!(began.elapsed() > Duration::from_secs(14));
    }

    #[tokio::test]
    async fn a_call_to_a_dead_host_ends_all_of_its_connections_but_a_slow_server_keeps_them() {
        let bind = async || TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (door, server) = (bind().await, bind().await);
        let other = ([127, 0, 0, 1], 0).into();
        let pool = watch::Sender::new(Pool(
            [(server.local_addr().unwrap(), Good), (other, Doubtful)].into(),
        ));
        let open = async || {
            let client = TcpStream::connect(door.local_addr().unwrap()).await.unwrap();
            tokio::spawn(lead(door.accept().await.unwrap().0, pool.clone()));
            (client, server.accept().await.unwrap().0)
        };
        let ((mut caller, mut called), (mut watcher, _watched)) = (open().await, open().await);

        caller.write_u8(1).await.unwrap();
        let _probe = server.accept().await.unwrap();
        called.write_u8(2).await.unwrap();
        assert_eq!(caller.read_u8().await.unwrap(), 2);

        let drop_all = [socket2::SockFilter::new((BPF_RET | BPF_K) as u16, 0, 0, 0)];
        SockRef::from(&server).attach_filter(&drop_all).unwrap();
        caller.write_u8(3).await.unwrap();
        assert_eq!(caller.read(&mut [0]).await.unwrap(), 0);
        assert_eq!(watcher.read(&mut [0]).await.unwrap(), 0);
    }

    #[tokio::test]
    async fn a_connection_passes_a_server_that_refuses_and_ends_when_its_own_turns_bad() {
        let bind = async || TcpListener::bind("127.0.0.1:0").await.unwrap();
        let door = bind().await;
        let server = bind().await;
        let open = server.local_addr().unwrap();
        let closed = ([127, 0, 0, 1], 0).into();
        let pool = watch::Sender::new(Pool([(closed, Good), (open, Doubtful)].into()));
        let mut client = TcpStream::connect(door.local_addr().unwrap()).await.unwrap();
        tokio::spawn(lead(door.accept().await.unwrap().0, pool.clone()));

        let (mut upstream, _) = server.accept().await.unwrap();
        upstream.write_u8(7).await.unwrap();
        assert_eq!(client.read_u8().await.unwrap(), 7);
        pool.send_modify(|pool| _ = pool.0.insert(open, Bad));
        assert_eq!(client.read(&mut [0]).await.unwrap(), 0);
    }
}

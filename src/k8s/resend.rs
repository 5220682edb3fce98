//! Resends a request that a stopping server has dropped, or a busy one has put off, as Kubernetes' own clients do.
//!
//! By then the door sends new connections to the copy, but a pooled connection ends with its server.

use std::error::Error;
use std::io::{self, ErrorKind};
use std::time::Duration;

use http::header::RETRY_AFTER;
use http::{Method, Request, Response, StatusCode};
use hyper_util::client::legacy;
use kube::client::Body;
use tokio::time::{Sleep, sleep};
use tower::retry::Policy;

/// Long enough for the stopping server to close the other pooled connections too.
const RESEND_DELAY: Duration = Duration::from_millis(50);
const MAX_RESENDS: u8 = 3;
/// After etcd has restarted, a server puts lists off for some seconds, until it has filled its caches.
const BUSY_DELAY: Duration = Duration::from_millis(500);
const MAX_WHILE_BUSY: u8 = 30;

#[derive(Clone, Default)]
pub struct Resend {
    times: u8,
}

impl<B> Policy<Request<Body>, Response<B>, legacy::Error> for Resend {
    type Future = Sleep;

    fn retry(
        &mut self,
        request: &mut Request<Body>,
        outcome: &mut Result<Response<B>, legacy::Error>,
    ) -> Option<Sleep> {
        self.times += 1;
        let is_dropped = match outcome {
            // To a write, such as an eviction, this can be the answer itself.
            Ok(answer) if answer.status() == StatusCode::TOO_MANY_REQUESTS => {
                let may_wait = request.method() == Method::GET && self.times <= MAX_WHILE_BUSY;
                return may_wait.then(|| sleep(BUSY_DELAY));
            }
            Ok(answer) => {
                answer.status() == StatusCode::SERVICE_UNAVAILABLE
                    && answer.headers().contains_key(RETRY_AFTER)
            }
            // The request may have been carried out, and a second POST would make a second object.
            Err(error) => request.method() != Method::POST && is_cut_off(error),
        };
        (is_dropped && self.times <= MAX_RESENDS).then(|| sleep(RESEND_DELAY))
    }

    fn clone_request(&mut self, request: &Request<Body>) -> Option<Request<Body>> {
        let mut copy = Request::new(request.body().try_clone()?);
        request.method().clone_into(copy.method_mut());
        request.uri().clone_into(copy.uri_mut());
        request.headers().clone_into(copy.headers_mut());
        Some(copy)
    }
}

/// Whether the connection was made, and the other side has ended it with no answer.
fn is_cut_off(error: &legacy::Error) -> bool {
    use ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
    let is_end = |cause: &(dyn Error + 'static)| {
        let kind = cause.downcast_ref().map(io::Error::kind);
        matches!(kind, Some(BrokenPipe | ConnectionReset | UnexpectedEof))
            || cause.downcast_ref().is_some_and(hyper::Error::is_incomplete_message)
    };
    !error.is_connect()
        && std::iter::successors(error.source(), |&cause| cause.source()).any(is_end)
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::TcpListener;

    use super::*;

    const CLOSE: &str = "";
    const RESET: &str = "reset";
    const STOPPING: &str = "503 Service Unavailable\r\nRetry-After: 1";
    const BROKEN: &str = "503 Service Unavailable";
    const BUSY: &str = "429 Too Many Requests";
    const OK: &str = "200 OK";

    /// Whether one call succeeds, at a server that treats each connection as the script says.
    async fn succeeds(method: Method, script: &'static [&str]) -> bool {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        tokio::spawn(async move {
            for &step in script {
                let (mut call, _) = listener.accept().await.unwrap();
                assert!(call.read(&mut [0; 4096]).await.unwrap() > 0);
                let answer = format!("HTTP/1.1 {step}\r\nConnection: close\r\n\r\n");
                match step {
                    CLOSE => {}
                    RESET => call.set_zero_linger().unwrap(),
                    _ => call.write_all(answer.as_bytes()).await.unwrap(),
                }
            }
        });
        let client = crate::k8s::client(kube::Config::new(url.parse().unwrap())).unwrap();
        let request = Request::builder().method(method).uri("/").body(Vec::new()).unwrap();
        client.request_text(request).await.is_ok()
    }

    #[tokio::test]
    async fn a_call_outlasts_a_server_that_stops() {
        assert!(succeeds(Method::GET, &[CLOSE, OK]).await);
        assert!(succeeds(Method::PATCH, &[STOPPING, RESET, CLOSE, OK]).await);
        assert!(succeeds(Method::POST, &[STOPPING, OK]).await);
    }

    #[tokio::test]
    async fn a_read_waits_for_a_server_that_fills_its_caches() {
        assert!(succeeds(Method::GET, &[BUSY, BUSY, OK]).await);
        assert!(!succeeds(Method::POST, &[BUSY, OK]).await);
    }

    #[tokio::test]
    async fn nothing_is_made_twice_and_a_lasting_fault_is_reported() {
        assert!(!succeeds(Method::POST, &[CLOSE, OK]).await);
        assert!(!succeeds(Method::GET, &[BROKEN, OK]).await);
        assert!(!succeeds(Method::GET, &[CLOSE, CLOSE, CLOSE, CLOSE, OK]).await);
    }
}

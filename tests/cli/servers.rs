//! Small servers on loopback, for the commands to call.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ServerConfig, ServerConnection, StreamOwned};

use crate::support::Sandbox;

/// Gives the body that answers a request, from the request's head.
pub type Answer = fn(&str) -> Vec<u8>;

pub struct Server {
    pub address: SocketAddr,
    heard: Arc<Mutex<String>>,
}

impl Server {
    pub fn http(answer: Answer) -> Self {
        Self::start(move |call, heard| reply(call, heard, answer))
    }

    /// It shows the API server's certificate from the sandbox's assets, which holds 127.0.0.1.
    pub fn https(sandbox: &Sandbox, answer: Answer) -> Self {
        let certificate = CertificateDer::from_pem_file(sandbox.path("assets/tls/apiserver.crt"));
        let key = PrivateKeyDer::from_pem_file(sandbox.path("assets/tls/apiserver.key"));
        let config = ServerConfig::builder_with_provider(default_provider().into())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(vec![certificate.unwrap()], key.unwrap());
        let config = Arc::new(config.unwrap());
        Self::start(move |call, heard| {
            let tls = ServerConnection::new(config.clone()).unwrap();
            reply(StreamOwned::new(tls, call), heard, answer)
        })
    }

    /// An HTTP proxy that leads every call to `target`, whatever it asks for.
    pub fn proxy(target: SocketAddr) -> Self {
        Self::start(move |mut call, heard| {
            heard.lock().unwrap().push_str(&head(&mut call)?);
            call.write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
            relay(call, target)
        })
    }

    /// The same in SOCKS 5, for calls to a name. It hears the login and the name.
    pub fn socks(target: SocketAddr) -> Self {
        const PASSWORD: u8 = 2;
        Self::start(move |mut call, heard| {
            let method = field(&mut call, 1)?[0];
            call.write_all(&[5, method])?;
            let mut words = Vec::new();
            if method == PASSWORD {
                words.extend([field(&mut call, 1)?, field(&mut call, 0)?]);
                call.write_all(&[1, 0])?;
            }
            words.push(field(&mut call, 4)?);
            call.read_exact(&mut [0; 2])?;
            heard.lock().unwrap().push_str(&String::from_utf8_lossy(&words.join(&b' ')));
            call.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0])?;
            relay(call, target)
        })
    }

    /// What it was sent since the last time that this was asked.
    pub fn heard(&self) -> String {
        std::mem::take(&mut self.heard.lock().unwrap())
    }

    fn start(serve: impl Fn(TcpStream, &Mutex<String>) -> io::Result<()> + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server = Self { address: listener.local_addr().unwrap(), heard: Arc::default() };
        let heard = server.heard.clone();
        // A call fails where the client refuses the certificate, as some tests want.
        thread::spawn(move || {
            listener.incoming().flatten().for_each(|call| drop(serve(call, &heard)))
        });
        server
    }
}

fn reply(mut call: impl Read + Write, heard: &Mutex<String>, answer: Answer) -> io::Result<()> {
    let head = head(&mut call)?;
    heard.lock().unwrap().push_str(&head);
    let body = answer(&head);
    write!(call, "HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: {}\r\n", body.len())?;
    call.write_all(b"ETag: \"1\"\r\nLast-Modified: Thu, 01 Jan 2026 00:00:00 GMT\r\n\r\n")?;
    call.write_all(&body)?;
    call.flush()
}

fn head(call: impl Read) -> io::Result<String> {
    let lines = BufReader::new(call).lines();
    let lines = lines.take_while(|line| !line.as_ref().is_ok_and(String::is_empty));
    lines.map(|line| Ok(line? + "\n")).collect()
}

/// After `skipped` bytes, a field that starts with its length.
fn field(call: &mut TcpStream, skipped: usize) -> io::Result<Vec<u8>> {
    let mut start = vec![0; skipped + 1];
    call.read_exact(&mut start)?;
    let mut field = vec![0; start[skipped].into()];
    call.read_exact(&mut field)?;
    Ok(field)
}

fn relay(call: TcpStream, target: SocketAddr) -> io::Result<()> {
    let onward = TcpStream::connect(target)?;
    for (mut from, mut to) in [(call.try_clone()?, onward.try_clone()?), (onward, call)] {
        thread::spawn(move || io::copy(&mut from, &mut to));
    }
    Ok(())
}

//! A client that calls the API all the time, and counts what fails.

use std::collections::HashSet;
use std::io::{Read, Seek};
use std::path::Path;
use std::process::{Child, Command, Stdio};

use serde::Deserialize;

use super::session::Session;
use super::{Host, lab};

const SCRIPT: &str = include_str!("load.py");
/// Fewer requests than this show nothing about the API.
const FEWEST: usize = 20;

pub struct Load {
    client: Child,
    log: std::fs::File,
    _credentials: Option<tempfile::TempDir>,
}

#[derive(Debug, Deserialize)]
pub struct Request {
    pub began: f64,
    pub ended: f64,
    pub url: String,
    pub wrote: Option<String>,
    pub outcome: String,
}

pub struct Tally(pub Vec<Request>);

/// Both kinds, from outside.
pub struct Clients(Load, Session);

impl Clients {
    pub fn of(host: &Host) -> Self {
        Self::at(host, &host.url())
    }

    pub fn at(host: &Host, url: &str) -> Self {
        let clients = Self(Load::outside(host, &[url]), Session::open(host, url));
        host.until_written_to();
        clients
    }

    /// With the credentials in a folder of this machine, which they read again when those change.
    pub fn with(host: &Host, url: &str, tls: &Path) -> Self {
        let mut load = lab(&["outside", "python3", "-c", SCRIPT, "10"]);
        load.arg(tls).arg(url);
        let clients = Self(Load::spawn(load, None), Session::with(url, tls));
        host.until_written_to();
        clients
    }

    #[track_caller]
    pub fn assert_none_failed(self) {
        let tally = self.0.stop();
        self.1.close();
        tally.assert_none_failed();
    }
}

impl Load {
    /// From a machine on the hosts' network, with the rendered credentials in `host`'s /assets.
    pub fn outside(host: &Host, urls: &[&str]) -> Self {
        Self::paced(host, urls, 10)
    }

    /// The same at one connection a second, for a host that ten would swamp.
    pub fn gentle(host: &Host) -> Self {
        Self::paced(host, &[&host.url()], 1)
    }

    fn paced(host: &Host, urls: &[&str], rate: u8) -> Self {
        let tls = tempfile::tempdir().unwrap();
        for file in ["ca.crt", "scheduler.crt", "scheduler.key"] {
            std::fs::write(tls.path().join(file), host.read(&format!("/assets/tls/{file}")))
                .unwrap();
        }
        let mut command = lab(&["outside", "python3", "-c", SCRIPT]);
        command.arg(rate.to_string()).arg(tls.path()).args(urls);
        Self::spawn(command, Some(tls))
    }

    /// From the host itself, where loopback and Service addresses work, with the host's credentials.
    pub fn on(host: &Host, urls: &[&str]) -> Self {
        Self::inside(host, "/etc/kubernetes/tls", urls)
    }

    /// As a worker's own programs call, but with the credentials in its /assets.
    pub fn through_door(worker: &Host) -> Self {
        Self::inside(worker, "/assets/tls", &["https://127.0.0.1:6443"])
    }

    fn inside(host: &Host, tls: &str, urls: &[&str]) -> Self {
        let mut command = host.command(&["python3", "-c", SCRIPT, "10", tls]);
        command.args(urls);
        Self::spawn(command, None)
    }

    fn spawn(mut command: Command, credentials: Option<tempfile::TempDir>) -> Self {
        let log = tempfile::Builder::new().append(true).tempfile().unwrap().into_file();
        let client =
            command.stdin(Stdio::piped()).stdout(log.try_clone().unwrap()).spawn().unwrap();
        Self { client, log, _credentials: credentials }
    }

    pub fn stop(mut self) -> Tally {
        assert!(self.client.wait().unwrap().success(), "the load client failed");
        let mut log = String::new();
        self.log.rewind().unwrap();
        self.log.read_to_string(&mut log).unwrap();
        let mut requests: Vec<Request> =
            log.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        requests.sort_by(|a, b| a.began.total_cmp(&b.began));
        Tally(requests)
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        // Waiting closes its input, which stops it.
        let _ = self.client.wait();
    }
}

impl Request {
    pub fn is_ok(&self) -> bool {
        self.outcome == "ok"
    }
}

impl Tally {
    #[track_caller]
    pub fn assert_none_failed(&self) {
        let failed: Vec<_> = self.0.iter().filter(|request| !request.is_ok()).collect();
        let slowest =
            self.0.iter().map(|request| request.ended - request.began).fold(0.0, f64::max);
        println!(
            "{} of {} requests failed; the slowest took {slowest:.1} s",
            failed.len(),
            self.0.len()
        );
        assert!(self.0.len() >= FEWEST, "the client hardly ran");
        let shown: Vec<_> = failed
            .iter()
            .take(8)
            .map(|it| format!("{:.1} {} {}", it.began, it.url, it.outcome))
            .collect();
        assert!(failed.is_empty(), "{} requests failed:\n{}", failed.len(), shown.join("\n"));
    }

    /// There was one moment at which all that failed were under way, and the API served on after it.
    #[track_caller]
    pub fn assert_only_those_in_flight_failed(&self) {
        let failed: Vec<_> = self.0.iter().filter(|request| !request.is_ok()).collect();
        println!("{} of {} requests failed", failed.len(), self.0.len());
        let overlap = |a: &&Request| failed.iter().all(|b| a.began <= b.ended);
        assert!(failed.iter().all(overlap), "{failed:?}");
        assert!(self.0.len() - failed.len() >= FEWEST, "the client hardly ran");
        assert!(self.0.last().is_some_and(Request::is_ok), "the last request failed: {failed:?}");
    }

    #[track_caller]
    pub fn assert_no_write_lost(&self, host: &Host) {
        let listed = host.kubectl("get leases -o jsonpath='{.items[*].metadata.name}'");
        let present: HashSet<&str> = listed.split(' ').collect();
        let written: Vec<&str> = self.written().collect();
        assert!(!written.is_empty(), "no write was acknowledged");
        let lost: Vec<_> = written.iter().filter(|name| !present.contains(*name)).collect();
        assert!(lost.is_empty(), "acknowledged writes are gone: {lost:?}");
    }

    pub fn written(&self) -> impl Iterator<Item = &str> {
        self.0.iter().filter(|it| it.is_ok()).filter_map(|it| it.wrote.as_deref())
    }

    /// The longest time, in seconds, in which no write was acknowledged.
    pub fn longest_write_gap(&self) -> f64 {
        self.longest_gap_in(|it| it.wrote.is_some())
    }

    /// The same for requests of any kind.
    pub fn longest_gap(&self) -> f64 {
        self.longest_gap_in(|_| true)
    }

    fn longest_gap_in(&self, counts: impl Fn(&Request) -> bool) -> f64 {
        let served = self.0.iter().filter(|it| it.is_ok() && counts(it));
        let mut times: Vec<f64> = served.map(|it| it.ended).collect();
        assert!(!times.is_empty(), "no such request was served");
        // An outage counts also if the client began or ended in it.
        times.extend(self.0.first().into_iter().chain(self.0.last()).map(|end| end.began));
        times.sort_by(f64::total_cmp);
        times.windows(2).map(|pair| pair[1] - pair[0]).fold(0.0, f64::max)
    }
}

mod tests {
    use std::panic::catch_unwind;

    use super::*;

    /// One request a second: `+` is served, and `-` fails.
    fn tally(outcomes: &str) -> Tally {
        let request = |(second, outcome)| Request {
            began: second as f64,
            ended: second as f64,
            url: String::new(),
            wrote: None,
            outcome: if outcome == '+' { "ok" } else { "refused" }.into(),
        };
        Tally(outcomes.chars().enumerate().map(request).collect())
    }

    #[test]
    fn a_client_that_was_never_served_passes_no_check() {
        let checks: [fn(&Tally); 4] = [
            Tally::assert_none_failed,
            Tally::assert_only_those_in_flight_failed,
            |tally| _ = tally.longest_gap(),
            |tally| _ = tally.longest_write_gap(),
        ];
        for (number, check) in checks.into_iter().enumerate() {
            for outcomes in ["", "-"] {
                assert!(catch_unwind(|| check(&tally(outcomes))).is_err(), "{number} {outcomes}");
            }
        }
    }

    #[test]
    fn an_outage_counts_at_the_start_in_the_middle_and_at_the_end() {
        assert_eq!(["---++", "+--++", "++---"].map(|it| tally(it).longest_gap()), [3.0; 3]);
    }
}

//! Lab hosts, as tests drive them.

mod bucket;
mod cluster;
mod desk;
pub mod events;
pub mod harms;
mod load;
pub mod mirror;
mod project;
pub mod registry;
mod session;
mod site;

use std::cell::{Cell, RefCell};
use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::Once;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

pub use self::bucket::Bucket;
pub use self::cluster::{lab_extra_args, lab_flags};
pub use self::desk::{Desk, FIXTURES};
pub use self::load::{Clients, Load, Tally};
pub use self::mirror::MIRROR;
pub use self::project::Project;
pub use self::session::Session;
pub use self::site::{SUDO_PASSWORD, Site};

/// What a failed test prints of each host.
const POST_MORTEM: &str = "timeout 8 bootkube status; kubectl get pods -A -o wide --request-timeout=3s
    journalctl -u 'bootkube*' -o short-unix -n 60 | cut -c-260; journalctl -u kubelet -o cat | grep ^E | tail -n 6 | cut -c-300
    grep -hE 'became (leader|follower)|lost leader|received signal' /var/log/pods/kube-system_etcd*/*/*.log | cut -c-200 | tail";

/// How many times longer than usual a test waits before it gives up.
static SLOWNESS: AtomicU32 = AtomicU32::new(1);

static REMEMBERS_PANICS: Once = Once::new();
thread_local!(static LAST_PANIC: Cell<Option<String>> = const { Cell::new(None) });

fn remember_panics() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        LAST_PANIC.set(Some(panic.to_string()));
        report(panic);
    }));
}

fn patience(seconds: u32) -> u32 {
    seconds * SLOWNESS.load(Ordering::Relaxed)
}

/// The Kubernetes version of every test that names none.
pub fn version() -> String {
    std::env::var("LAB_KUBERNETES").unwrap_or_else(|_| "1.34.3".into())
}

pub fn lab_dir() -> String {
    std::env::var("LAB_DIR").unwrap_or_else(|_| "/var/lib/k8s-lab".into())
}

/// The binary under test. `$BOOTKUBE` names another, such as a release build.
pub fn bootkube() -> String {
    std::env::var("BOOTKUBE").unwrap_or_else(|_| env!("CARGO_BIN_EXE_bootkube").into())
}

pub fn lab(arguments: &[&str]) -> Command {
    let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/hack/lab"));
    command.args(arguments).stdin(Stdio::null()).env_remove("LAB_IMAGES");
    command
}

/// The whole lab, for one test at a time. Its hosts are removed when it is dropped.
pub struct Lab {
    hosts: RefCell<Vec<Host>>,
    /// The folder of images that hosts get in place of the stand-ins.
    images: Option<String>,
    began: Instant,
    _lock: File,
}

impl Lab {
    pub fn new() -> Self {
        let lock =
            File::create("/run/k8s-lab.lock").expect("cluster tests need root: run hack/test");
        lock.lock().unwrap();
        SLOWNESS.store(1, Ordering::Relaxed);
        REMEMBERS_PANICS.call_once(remember_panics);
        run(&mut lab(&["destroy"])).ok();
        Self { hosts: RefCell::default(), images: None, began: Instant::now(), _lock: lock }
    }

    /// One whose hosts have the images of `$LAB_IMAGES`, and the programs of these versions.
    pub fn on_real_programs(versions: &str) -> Self {
        let images = std::env::var("LAB_IMAGES");
        let images = images.expect("this test was not run: LAB_IMAGES names no folder of images");
        let mut this = Self::new();
        for version in versions.split(' ') {
            run(lab(&["prepare"]).env("LAB_IMAGES", &images).env("LAB_KUBERNETES", version)).ok();
        }
        this.images = Some(images);
        this
    }

    /// A blank host with bootkube in /usr/local/bin.
    pub fn host(&self, number: u8) -> Host {
        self.host_with(number, &version())
    }

    /// The same, with the kubelet and the images of another Kubernetes version.
    pub fn host_with(&self, number: u8, version: &str) -> Host {
        self.add(Host(number), lab(&["create", &number.to_string()]).env("LAB_KUBERNETES", version))
    }

    /// One of the kinds of docs/lab.md, with bootkube and no kubelet.
    pub fn stock(&self, number: u8, kind: &str) -> Host {
        SLOWNESS.fetch_max(if kind == "vm" { 10 } else { 1 }, Ordering::Relaxed);
        self.add(Host(number), &mut lab(&["create", &number.to_string(), kind]))
    }

    /// A bare host with sshd, and no bootkube.
    pub fn with_sshd(&self, number: u8) -> Host {
        let host = self.stock(number, "ssh");
        host.sh("rm /usr/local/bin/bootkube");
        host
    }

    /// Runs a command of `hack/lab` that serves until it is killed.
    pub fn serve(&self, arguments: &[&str]) -> Server {
        Server::of(self.with_images(&mut lab(arguments)))
    }

    /// Serves a folder at `http://198.18.0.1:PORT`.
    pub fn serve_folder(&self, folder: &Path, port: u16) -> Server {
        let (folder, port) = (folder.to_str().unwrap(), port.to_string());
        self.serve(&[
            "outside",
            "python3",
            "-m",
            "http.server",
            "-b",
            "198.18.0.1",
            "-d",
            folder,
            &port,
        ])
    }

    /// Returns once `client` reaches it.
    pub fn mirror(&self, client: &Host) -> Server {
        let server = self.serve(&["mirror"]);
        client.until(&format!("curl -fsS {MIRROR}"));
        server
    }

    fn with_images<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        command.envs(self.images.iter().map(|folder| ("LAB_IMAGES", folder)))
    }

    fn add(&self, host: Host, create: &mut Command) -> Host {
        run(self.with_images(create)).ok();
        host.put(Path::new(&bootkube()), "/usr/local/bin/bootkube");
        self.hosts.borrow_mut().push(host);
        host
    }

    /// Runs a script on this machine, on the hosts' network as 198.18.0.1.
    pub fn outside(&self, script: &str) -> Outcome {
        run(&mut lab(&["outside", "bash", "-ec", script]))
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        for host in self.hosts.borrow().iter().filter(|_| std::thread::panicking()) {
            let seen = host.run(&format!("set +e; exec 2>&1; {POST_MORTEM}"));
            println!("--- {} ---\n{}", host.name(), seen.stdout);
        }
        // Again, as a reader may see only the end of a long log.
        LAST_PANIC.take().into_iter().for_each(|panic| println!("{panic}"));
        println!("the test took {:.0?}", self.began.elapsed());
        // KEEP_LAB=1 leaves the hosts to look at.
        if std::env::var_os("KEEP_LAB").is_none() {
            run(&mut lab(&["destroy"]));
        }
    }
}

pub struct Server(Child);

impl Server {
    pub fn of(command: &mut Command) -> Self {
        Self(command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap())
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

#[derive(Clone, Copy)]
pub struct Host(u8);

impl Host {
    pub fn number(&self) -> u8 {
        self.0
    }

    pub fn name(&self) -> String {
        format!("node{}", self.0)
    }

    pub fn address(&self) -> String {
        format!("198.18.0.{}", self.0)
    }

    pub fn url(&self) -> String {
        format!("https://{}:6443", self.address())
    }

    /// `hack/lab VERB N ARGUMENTS`, for `halt`, `boot`, `load`, `provision` and `destroy`.
    pub fn lab(&self, verb: &str, arguments: &[&str]) -> Outcome {
        run(lab(&[verb, &self.0.to_string()]).args(arguments))
    }

    pub fn cut_power(&self) {
        self.lab("halt", &[]).ok();
        self.lab("boot", &[]).ok();
    }

    /// The host comes back from a power cut with the addresses of that number.
    pub fn boot_as(&self, number: u8) {
        self.lab("renumber", &[&number.to_string()]).ok();
        self.cut_power();
    }

    /// How often the host has booted. 0 while it is off.
    pub fn boots(&self) -> usize {
        self.run("journalctl --list-boots --quiet").stdout.lines().count()
    }

    /// At the switch, so that the host's own link stays up.
    pub fn plug(&self, is_plugged: bool) {
        // Off the bridge, the gateway's kernel would still answer ARP on that port.
        let end = if is_plugged { "arp on master br0" } else { "arp off nomaster" };
        run(&mut lab(&["outside", "sh", "-c", &format!("ip link set port{} {end}", self.0)])).ok();
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = lab(&["exec", &self.0.to_string()]);
        command.args(arguments);
        command
    }

    /// Runs a script in `/`. Its `kubectl` is the administrator, on a control-plane host.
    pub fn run(&self, script: &str) -> Outcome {
        let kubectl = format!(
            r#"kubectl() {{ KUBECONFIG=/etc/kubernetes/auth/admin.kubeconfig timeout {} kubectl "$@"; }}"#,
            patience(180)
        );
        let outcome = run(&mut self.command(&[
            "timeout",
            &patience(400).to_string(),
            "bash",
            "-ec",
            &format!("{kubectl}\n{script}"),
        ]));
        Outcome { what: format!("{}: {script}", self.name()), ..outcome }
    }

    /// The output of a script that must succeed.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.run(script).ok()
    }

    #[track_caller]
    pub fn kubectl(&self, arguments: &str) -> String {
        self.sh(&format!("kubectl {arguments}"))
    }

    pub fn put(&self, from: &Path, to: &str) {
        self.lab("put", &[from.to_str().unwrap(), to]).ok();
    }

    pub fn write(&self, path: &str, text: &str) {
        let mut file = tempfile::NamedTempFile::new().unwrap();
        file.write_all(text.as_bytes()).unwrap();
        self.put(file.path(), path);
    }

    #[track_caller]
    pub fn read(&self, path: &str) -> String {
        self.sh(&format!("cat {path}")) + "\n"
    }

    /// Copies a file or folder to the same path on another host.
    pub fn copy_to(&self, other: &Host, path: &str) {
        let mut pack =
            self.command(&["tar", "-cPf", "-", path]).stdout(Stdio::piped()).spawn().unwrap();
        run(other.command(&["tar", "-xPf", "-"]).stdin(pack.stdout.take().unwrap())).ok();
        assert!(pack.wait().unwrap().success());
    }
}

pub struct Outcome {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
    what: String,
}

impl Outcome {
    pub fn succeeded(&self) -> bool {
        self.code == Some(0)
    }

    /// Asserts success, and returns the output without its final newline.
    #[track_caller]
    pub fn ok(self) -> String {
        assert!(
            self.succeeded(),
            "{}\nexited {:?}:\n{}{}",
            self.what,
            self.code,
            self.stdout,
            self.stderr
        );
        self.stdout.trim_end().to_owned()
    }

    /// Asserts exit status 1, and that each of `words` was printed.
    #[track_caller]
    pub fn fails_with(self, words: &[&str]) {
        let printed = self.stdout + &self.stderr;
        assert_eq!(self.code, Some(1), "{}\n{printed}", self.what);
        assert_has(&printed, words);
    }
}

pub fn run(command: &mut Command) -> Outcome {
    let output = command.output().unwrap();
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    Outcome {
        code: output.status.code(),
        stdout: text(&output.stdout),
        stderr: text(&output.stderr),
        what: format!("{command:?}"),
    }
}

#[track_caller]
pub fn assert_has(text: &str, words: &[&str]) {
    for word in words {
        assert!(text.contains(word), "{word:?} is not in:\n{text}");
    }
}

/// Waits for a state that the cluster should reach by itself. The limit only ends a test that has failed.
#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(
            began.elapsed() < Duration::from_secs(patience(150).into()),
            "gave up waiting until {what}"
        );
        std::thread::sleep(Duration::from_millis(patience(400).into()));
    }
    println!(
        "{:5.1} s until {}",
        began.elapsed().as_secs_f32(),
        what.lines().next().unwrap_or_default()
    );
}

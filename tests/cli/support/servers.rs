//! Real servers on loopback, and relays that stand between them and tgstate.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock, mpsc};
use std::time::{Duration, Instant};

pub static POSTGRES: LazyLock<Server> =
    LazyLock::new(|| Server::start("postgres", &["-c", "fsync=off"], None));
pub static VAULT: LazyLock<Server> = LazyLock::new(|| Server::start("vault", &[], None));

/// Ends when dropped, or when this process does.
pub struct Server {
    pub port: u16,
    pub dir: PathBuf,
    child: Child,
}

pub fn listen() -> (TcpListener, u16) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    (listener, port)
}

/// A port below the range that the system hands out, so that no other test's socket takes it meanwhile.
pub fn free_port() -> u16 {
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    let next = || {
        10_000
            + ((std::process::id() as usize * 211 + NEXT.fetch_add(2, Ordering::Relaxed)) % 9_000)
                as u16
    };
    std::iter::repeat_with(next)
        .find(|port| (0..2).all(|n| TcpListener::bind(("127.0.0.1", port + n)).is_ok()))
        .unwrap()
}

impl Server {
    pub fn start(kind: &str, args: &[&str], files: Option<&Path>) -> Self {
        let port = free_port();
        let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/serve"));
        command
            .env_clear()
            .env("PATH", std::env::var("PATH").unwrap())
            .envs(files.map(|dir| ("SERVE_FILES", dir)));
        let mut child = command
            .args([kind, &port.to_string()])
            .args(args)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut dir = String::new();
        BufReader::new(child.stdout.take().unwrap())
            .read_line(&mut dir)
            .unwrap();
        assert!(
            !dir.is_empty(),
            "{kind} did not start; scripts/test installs it"
        );
        Self {
            port,
            dir: dir.trim().into(),
            child,
        }
    }

    pub fn url(&self) -> String {
        format!("http://127.0.0.1:{}", self.port)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.child.wait().unwrap();
    }
}

/// What a relay does after it has passed a client's bytes on.
#[derive(Clone, Copy, PartialEq)]
pub enum After {
    GoOn,
    /// Ends the connection without the server's answer.
    Cut,
    /// Keeps the connection open and withholds all answers.
    Mute,
}

/// Forwards connections to a port, half of `round_trip` late in each direction. Returns its port and a connection count.
pub fn relay(
    to: u16,
    round_trip: Duration,
    watch: impl Fn(&[u8]) -> After + Send + Sync + 'static,
) -> (u16, Arc<AtomicUsize>) {
    let ((listener, port), watch, count) =
        (listen(), Arc::new(watch), Arc::new(AtomicUsize::new(0)));
    let counter = count.clone();
    std::thread::spawn(move || {
        for client in listener.incoming().flatten() {
            counter.fetch_add(1, Ordering::Relaxed);
            let server = TcpStream::connect(("127.0.0.1", to)).unwrap();
            let (muted, watch) = (Arc::new(AtomicUsize::new(0)), watch.clone());
            let (is_muted, cut) = (muted.clone(), client.try_clone().unwrap());
            pump(&client, &server, round_trip / 2, move |bytes| {
                match watch(bytes) {
                    After::GoOn => {}
                    After::Mute => muted.store(1, Ordering::Relaxed),
                    After::Cut => drop(cut.shutdown(Shutdown::Write)),
                }
                true
            });
            pump(&server, &client, round_trip / 2, move |_| {
                is_muted.load(Ordering::Relaxed) == 0
            });
        }
    });
    (port, count)
}

fn pump(
    from: &TcpStream,
    to: &TcpStream,
    delay: Duration,
    pass: impl Fn(&[u8]) -> bool + Send + 'static,
) {
    let (mut from, mut to, (sender, receiver)) = (
        from.try_clone().unwrap(),
        to.try_clone().unwrap(),
        mpsc::channel(),
    );
    to.set_nodelay(true).unwrap();
    std::thread::spawn(move || {
        let mut buffer = vec![0; 1 << 16];
        while let Ok(length @ 1..) = from.read(&mut buffer) {
            if pass(&buffer[..length]) {
                let _ = sender.send((Instant::now() + delay, buffer[..length].to_vec()));
            }
        }
    });
    std::thread::spawn(move || {
        for (due, bytes) in receiver {
            std::thread::sleep(due.saturating_duration_since(Instant::now()));
            let _ = to.write_all(&bytes);
        }
        let _ = to.shutdown(Shutdown::Write);
    });
}

/// Answers each HTTP request with what `answer` makes of its text: a status line, any headers, a blank line and a body.
pub fn http_mock(answer: impl Fn(&str) -> String + Send + 'static) -> u16 {
    let (listener, port) = listen();
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            stream
                .set_read_timeout(Some(Duration::from_millis(100)))
                .unwrap();
            let mut request = Vec::new();
            let _ = stream.read_to_end(&mut request);
            let reply = answer(&String::from_utf8_lossy(&request));
            let _ = write!(
                stream,
                "HTTP/1.1 {}",
                reply.replacen(
                    "\r\n",
                    "\r\nConnection: close\r\nContent-Type: application/json\r\n",
                    1
                )
            );
        }
    });
    port
}

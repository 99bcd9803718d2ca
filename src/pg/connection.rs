//! One connection. Statements are sent in batches, and a server that falls silent is given up on.
//!
//! Nothing outlives a transaction: no prepared statement, setting, role or lock. So a pooler changes nothing.

use std::io;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Context, Poll};
use std::time::Duration;

use rustls::ClientConfig;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::net::{TcpStream, UnixStream};
use tokio_postgres::config::SslMode;
use tokio_postgres::error::SqlState;
use tokio_postgres::types::{ToSql, Type};
use tokio_postgres::{Client, Config, NoTls, Row};

use super::ConnInfo;
use crate::env::Secret;
use crate::error::root_cause;
use crate::net;

/// Why a statement or a connection failed.
pub(super) enum Fault {
    Sql(SqlState, String),
    Lost(String),
    Tls(String),
    Silent,
}

impl Fault {
    pub fn is(&self, states: &[SqlState]) -> bool {
        matches!(self, Self::Sql(state, _) if states.contains(state))
    }
}

impl From<tokio_postgres::Error> for Fault {
    fn from(error: tokio_postgres::Error) -> Self {
        match error.as_db_error() {
            Some(error) if *error.code() == SqlState::ADMIN_SHUTDOWN => {
                Self::Lost(error.message().into())
            }
            // The detail is left out, since it can quote a row.
            Some(error) => Self::Sql(error.code().clone(), error.message().into()),
            None => Self::Lost(root_cause(&error)),
        }
    }
}

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Self {
        Self::Lost(error.to_string())
    }
}

pub(super) enum Step<'a> {
    /// Statements with no parameters and no result.
    Run(&'a str),
    /// One statement, with text parameters.
    Query(&'a str, &'a [&'a str]),
}

pub(super) struct Connection {
    client: Client,
    task: tokio::task::JoinHandle<()>,
    traffic: Arc<AtomicU64>,
    timeout: Duration,
}

impl Connection {
    pub fn open(
        info: &ConnInfo,
        tls: Option<&Arc<ClientConfig>>,
        user: &str,
        password: Option<&Secret>,
    ) -> Result<Self, Fault> {
        let seconds = info.get("connect_timeout").unwrap_or_default().parse();
        let seconds = seconds.ok().filter(|seconds| *seconds > 0);
        let timeout = seconds.map_or(net::TIMEOUT, Duration::from_secs);
        let mut config = Config::new();
        config.user(user).dbname(info.get("dbname").unwrap_or(user));
        config.ssl_mode(SslMode::Disable);
        config.application_name(info.get("application_name").unwrap_or("tgstate"));
        password.map(|password| config.password(password.expose()));
        let options = Some(info.options()).filter(|options| !options.is_empty());
        options.map(|options| config.options(options));
        let connect = async {
            let traffic = Arc::<AtomicU64>::default();
            let (client, driver) = config
                .connect_raw(Counted(dial(info, tls).await?, traffic.clone()), NoTls)
                .await?;
            Ok(Self {
                client,
                task: tokio::spawn(async { drop(driver.await) }),
                traffic,
                timeout,
            })
        };
        net::block_on(async { tokio::time::timeout(timeout, connect).await })
            .unwrap_or(Err(Fault::Silent))
    }

    /// Sends all steps in one round trip, and returns the rows of each.
    pub fn batch<const N: usize>(&self, steps: [Step<'_>; N]) -> Result<[Vec<Row>; N], Fault> {
        let size = |step: &Step<'_>| {
            if let Step::Query(_, params) = step {
                params.iter().map(|p| p.len()).sum()
            } else {
                0
            }
        };
        // The server says nothing while it compresses and stores a large row.
        let seconds_allowed =
            self.timeout.as_secs() + steps.iter().map(size).sum::<usize>() as u64 / (4 << 20);
        let results = net::block_on(async {
            let mut all = pin!(futures_util::future::join_all(
                steps.iter().map(|step| self.step(step))
            ));
            let (mut seen, mut silent) = (0, 0);
            while silent < seconds_allowed {
                if let Ok(results) = tokio::time::timeout(Duration::from_secs(1), &mut all).await {
                    return Ok(results);
                }
                let traffic = self.traffic.load(Ordering::Relaxed);
                (seen, silent) = (traffic, if traffic == seen { silent + 1 } else { 0 });
            }
            Err(Fault::Silent)
        })?;
        let mut rows = Result::<Vec<_>, _>::from_iter(results)?.into_iter();
        Ok(std::array::from_fn(|_| rows.next().unwrap_or_default()))
    }

    async fn step(&self, step: &Step<'_>) -> Result<Vec<Row>, tokio_postgres::Error> {
        match step {
            Step::Run(sql) => self.client.batch_execute(sql).await.map(|()| Vec::new()),
            Step::Query(sql, params) => {
                let typed = |param| (param as &(dyn ToSql + Sync), Type::TEXT);
                let params: Vec<_> = params.iter().map(typed).collect();
                self.client.query_typed(sql, &params).await
            }
        }
    }

    /// The process id that the server gave at start-up. A pooler makes one up.
    pub fn announced_pid(&self) -> Option<i32> {
        // The driver shows it only inside a cancel request, which is written here to memory.
        net::block_on(async {
            let (sent, mut received) = tokio::io::duplex(64);
            let mut request = [0; 12];
            let token = self.client.cancel_token();
            let (_, read) =
                futures_util::future::join(token.cancel_query_raw(sent, NoTls), async move {
                    received.read_exact(&mut request).await.map(|_| request)
                })
                .await;
            read.ok()?.last_chunk().map(|pid| i32::from_be_bytes(*pid))
        })
    }

    /// Ends the session in good order. If the server does not answer, the socket is simply closed.
    pub fn close(self) {
        let (client, mut task) = (self.client, self.task);
        drop(client);
        net::block_on(async {
            let ended = tokio::time::timeout(Duration::from_millis(100), &mut task);
            if ended.await.is_err() {
                task.abort();
                let _ = task.await;
            }
        });
    }
}

trait Stream: AsyncRead + AsyncWrite + Unpin + Send {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send> Stream for T {}

async fn dial(info: &ConnInfo, tls: Option<&Arc<ClientConfig>>) -> Result<Box<dyn Stream>, Fault> {
    const SSL_REQUEST: [u8; 8] = [0, 0, 0, 8, 0x04, 0xd2, 0x16, 0x2f];
    let (host, port) = (info.host(), info.port().unwrap_or_default());
    if info.is_socket() {
        let socket = format!("{host}/.s.PGSQL.{port}");
        return Ok(Box::new(UnixStream::connect(socket).await?));
    }
    let mut stream = TcpStream::connect((host, port)).await?;
    stream.set_nodelay(true)?;
    let Some(tls) = tls else {
        return Ok(Box::new(stream));
    };
    stream.write_all(&SSL_REQUEST).await?;
    if stream.read_u8().await? != b'S' {
        return Err(Fault::Tls("the server does not offer TLS".into()));
    }
    let invalid = |_| Fault::Tls("the host is not a valid server name".into());
    let name = host.to_owned().try_into().map_err(invalid)?;
    let connector = tokio_rustls::TlsConnector::from(tls.clone());
    let secured = connector.connect(name, stream).await;
    let secured = secured.map_err(|error| Fault::Tls(error.to_string()))?;
    Ok(Box::new(secured))
}

/// Counts reads and writes, so that a slow transfer is told from a silent server.
struct Counted(Box<dyn Stream>, Arc<AtomicU64>);

impl Counted {
    fn count<T>(&self, poll: Poll<T>) -> Poll<T> {
        self.1.fetch_add(poll.is_ready().into(), Ordering::Relaxed);
        poll
    }
}

impl AsyncRead for Counted {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let poll = Pin::new(&mut self.0).poll_read(cx, buffer);
        self.count(poll)
    }
}

impl AsyncWrite for Counted {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let poll = Pin::new(&mut self.0).poll_write(cx, bytes);
        self.count(poll)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(cx)
    }
}

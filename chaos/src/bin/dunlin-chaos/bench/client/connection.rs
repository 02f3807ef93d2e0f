//! One kept connection, in plain HTTP/1.1.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use http::{header, request::Builder};
use http_body_util::{BodyExt, Full};
use hyper::{body::Incoming, client::conn::http1};
use hyper_util::rt::TokioIo;
use socket2::{SockRef, Socket};
use tokio::{net::TcpStream, time::timeout};

const PATIENCE: Duration = Duration::from_secs(600);

pub struct Connection {
    pub host: String,
    sender: http1::SendRequest<Full<Bytes>>,
    socket: Socket,
}

impl Connection {
    pub async fn open(url: &str) -> Result<Self> {
        let host = url.strip_prefix("http://").map(|host| host.trim_end_matches('/').to_owned());
        let host = host.with_context(|| format!("{url} does not begin with http://"))?;
        let stream =
            TcpStream::connect(&host).await.with_context(|| format!("cannot reach {url}"))?;
        stream.set_nodelay(true)?;
        let socket = SockRef::from(&stream).try_clone()?;
        let (sender, driver) = http1::handshake(TokioIo::new(stream)).await?;
        tokio::spawn(driver);
        Ok(Self { host, sender, socket })
    }

    /// `count` of them, dealt out over `urls`.
    pub async fn open_many(urls: &[String], count: usize) -> Result<Vec<Self>> {
        let opening = urls.iter().cycle().take(count).map(|url| Self::open(url));
        futures::future::try_join_all(opening).await
    }

    /// Fails unless it is answered with success.
    async fn send(&mut self, request: Builder, body: Bytes) -> Result<Incoming> {
        let request = request.header(header::HOST, &self.host).body(Full::new(body))?;
        let (method, uri) = (request.method().clone(), request.uri().clone());
        self.sender.ready().await?;
        let response = timeout(PATIENCE, self.sender.send_request(request)).await??;
        // A server that sends its body apart from its headers may wait 40 ms for this.
        #[cfg(target_os = "linux")]
        self.socket.set_tcp_quickack(true)?;
        let status = response.status();
        if !status.is_success() {
            let said = response.collect().await?.to_bytes();
            bail!("{method} {uri} got {status}: {}", String::from_utf8_lossy(&said));
        }
        Ok(response.into_body())
    }

    pub async fn call(&mut self, request: Builder, body: impl Into<Bytes>) -> Result<Bytes> {
        Ok(self.send(request, body.into()).await?.collect().await?.to_bytes())
    }

    /// Compares the answer with `expected` as it comes.
    pub async fn expect(&mut self, request: Builder, mut expected: &[u8]) -> Result<()> {
        let mut body = self.send(request, Bytes::new()).await?;
        while let Some(frame) = timeout(PATIENCE, body.frame()).await? {
            let bytes = frame?.into_data().unwrap_or_default();
            expected = expected.strip_prefix(&*bytes).context("the wrong bytes came back")?;
        }
        ensure!(expected.is_empty(), "{} bytes too few came back", expected.len());
        Ok(())
    }
}

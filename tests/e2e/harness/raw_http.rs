//! HTTP/1.1 by hand, for what a library will not send.

use std::net::SocketAddr;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

use super::{Reply, in_time};

pub struct RawHttp(BufReader<TcpStream>);

impl RawHttp {
    pub async fn connect(address: SocketAddr) -> Self {
        let stream = TcpStream::connect(address).await.unwrap();
        stream.set_nodelay(true).unwrap();
        Self(BufReader::new(stream))
    }

    /// The head of a JSON request, with more header lines.
    pub fn post(path: &str, headers: &[&str]) -> String {
        let headers: String = headers.iter().map(|line| format!("{line}\r\n")).collect();
        format!(
            "POST {path} HTTP/1.1\r\nhost: test\r\ncontent-type: application/json\r\n{headers}\r\n"
        )
    }

    pub async fn send(&mut self, bytes: impl AsRef<[u8]>) {
        let sent = in_time("room to send", self.0.write_all(bytes.as_ref()));
        sent.await.unwrap();
    }

    /// Sends until the server stops listening, as HTTP libraries do before they read its reply.
    pub async fn offer(&mut self, bytes: &[u8]) {
        let _ = in_time("room to send", self.0.write_all(bytes)).await;
    }

    /// Sends one piece of a chunked body. An empty one ends it.
    pub async fn send_chunk(&mut self, piece: &[u8]) {
        let size = format!("{:x}\r\n", piece.len());
        self.send([size.as_bytes(), piece, b"\r\n"].concat()).await;
    }

    /// Reads a reply's head, and its body if it announces a length.
    pub async fn reply(&mut self) -> Reply {
        let status = self.line().await;
        let status = status.split(' ').nth(1).unwrap().parse().unwrap();
        let mut headers = http::HeaderMap::new();
        while let Some((name, value)) = self.line().await.split_once(": ") {
            let name: http::HeaderName = name.parse().unwrap();
            headers.append(name, value.trim_end().parse().unwrap());
        }
        let length = headers.get("content-length");
        let length = length.map_or(0, |length| length.to_str().unwrap().parse().unwrap());
        Reply {
            status,
            headers,
            body: self.read(length).await.into(),
        }
    }

    pub async fn read(&mut self, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        let read = in_time("bytes", self.0.read_exact(&mut bytes));
        read.await.unwrap();
        bytes
    }

    /// Reads up to the end of the line that holds `text`.
    pub async fn read_past(&mut self, text: &str) {
        while !self.line().await.contains(text) {}
    }

    /// Waits until the server closes the connection.
    pub async fn read_to_close(mut self) {
        let mut rest = Vec::new();
        let read = in_time("the end", self.0.read_to_end(&mut rest));
        read.await.unwrap();
    }

    /// Closes the connection with a TCP reset.
    pub fn reset(self) {
        self.0.get_ref().set_zero_linger().unwrap();
    }

    async fn line(&mut self) -> String {
        let mut line = String::new();
        let read = in_time("a line", self.0.read_line(&mut line)).await;
        assert!(read.unwrap() > 0, "the connection closed");
        line
    }
}

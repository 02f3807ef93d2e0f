//! The few S3 calls that the loads make. Headers are signed, and bodies are not.

use std::time::SystemTime;

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use chrono::{DateTime, Utc};
use hmac::{Hmac, KeyInit, Mac};
use http::{Method, Request, request::Builder};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use sha2::{Digest, Sha256};

use super::Connection;

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');
const SIGNED: &str = "host;x-amz-content-sha256;x-amz-date";
const UNSIGNED: &str = "UNSIGNED-PAYLOAD";

#[derive(Clone, serde::Deserialize)]
pub struct Key {
    #[serde(rename = "access_key")]
    pub access: String,
    #[serde(rename = "secret_key")]
    pub secret: String,
}

impl Key {
    /// As the HTTP API takes it, in `Authorization`.
    pub fn basic(&self) -> String {
        format!("Basic {}", BASE64_STANDARD.encode(format!("{}:{}", self.access, self.secret)))
    }
}

/// Its objects' names need no escaping.
#[derive(Clone)]
pub struct Bucket {
    pub name: String,
    pub key: Key,
}

fn mac(key: &[u8], message: &str) -> Vec<u8> {
    let mac = Hmac::<Sha256>::new_from_slice(key).expect("HMAC takes a key of any length");
    mac.chain_update(message).finalize().into_bytes().to_vec()
}

/// The text of each element of that name.
fn elements<'a>(xml: &'a str, name: &str) -> Vec<&'a str> {
    let start = format!("<{name}>");
    xml.split(&start).skip(1).filter_map(|rest| rest.split('<').next()).collect()
}

impl Bucket {
    pub fn random() -> Self {
        // Garage wants a key of this shape.
        let access = format!("GK{}", hex::encode(rand::random::<[u8; 12]>()));
        let key = Key { access, secret: hex::encode(rand::random::<[u8; 32]>()) };
        Self { name: format!("dunlin-bench-{:08x}", rand::random::<u32>()), key }
    }

    /// `query` is escaped and in order.
    fn request(&self, to: &Connection, method: Method, object: &str, query: &str) -> Builder {
        let time = DateTime::<Utc>::from(SystemTime::now()).format("%Y%m%dT%H%M%SZ").to_string();
        let path = format!("/{}/{object}", self.name);
        let path = path.trim_end_matches('/');
        let scope = format!("{}/us-east-1/s3/aws4_request", &time[..8]);
        let headers =
            format!("host:{}\nx-amz-content-sha256:{UNSIGNED}\nx-amz-date:{time}\n", to.host);
        let whole =
            Sha256::digest(format!("{method}\n{path}\n{query}\n{headers}\n{SIGNED}\n{UNSIGNED}"));
        let statement = format!("AWS4-HMAC-SHA256\n{time}\n{scope}\n{}", hex::encode(whole));
        let first = format!("AWS4{}", self.key.secret).into_bytes();
        let signature =
            scope.split('/').chain([&*statement]).fold(first, |key, part| mac(&key, part));
        let authorization = format!(
            "AWS4-HMAC-SHA256 Credential={}/{scope}, SignedHeaders={SIGNED}, Signature={}",
            self.key.access,
            hex::encode(signature)
        );
        Request::builder()
            .method(method)
            .uri(format!("{path}?{query}").trim_end_matches('?'))
            .header("x-amz-content-sha256", UNSIGNED)
            .header("x-amz-date", time)
            .header("authorization", authorization)
    }

    pub async fn create(&self, via: &mut Connection) -> Result<()> {
        self.put(via, "", Bytes::new()).await
    }

    pub async fn put(&self, via: &mut Connection, object: &str, bytes: Bytes) -> Result<()> {
        let request = self.request(via, Method::PUT, object, "");
        via.call(request.header("content-length", bytes.len()), bytes).await.map(drop)
    }

    pub async fn expect(&self, via: &mut Connection, object: &str, bytes: &[u8]) -> Result<()> {
        let request = self.request(via, Method::GET, object, "");
        via.expect(request, bytes).await.with_context(|| format!("cannot get {object}"))
    }

    /// With no name, it is the bucket that goes.
    pub async fn delete(&self, via: &mut Connection, object: &str) -> Result<()> {
        via.call(self.request(via, Method::DELETE, object, ""), "").await.map(drop)
    }

    pub async fn list(&self, via: &mut Connection) -> Result<Vec<String>> {
        let (mut names, mut resume) = (Vec::new(), String::new());
        loop {
            let request = self.request(via, Method::GET, "", &format!("{resume}list-type=2"));
            let page = via.call(request, "").await?;
            let page = str::from_utf8(&page)?;
            names.extend(elements(page, "Key").into_iter().map(String::from));
            match elements(page, "NextContinuationToken").pop().filter(|token| !token.is_empty()) {
                Some(token) => {
                    resume = format!("continuation-token={}&", utf8_percent_encode(token, ESCAPED))
                }
                None => return Ok(names),
            }
        }
    }
}

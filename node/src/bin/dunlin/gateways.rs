//! The flags of `dunlin node` that say where clients are let in.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use dunlin::{Gateway, GatewayOptions};
use serde::Deserialize;

use crate::exit::wrong_call;

#[derive(Args, Default, Deserialize)]
#[serde(default)]
#[command(next_help_heading = "Ways in for clients with an access key")]
pub struct GatewayArgs {
    /// The HTTP API, metrics and the console, or `off` [default: 127.0.0.1:7480; a free port unless the node's is 7400]
    #[arg(long, value_name = "HOST:PORT")]
    http: Option<String>,
    /// S3, or `off` [default: 127.0.0.1:7481, likewise]
    #[arg(long, value_name = "HOST:PORT")]
    s3: Option<String>,
    /// Arrow Flight SQL, or `off` [default: 127.0.0.1:7482, likewise]
    #[arg(long, value_name = "HOST:PORT")]
    flight: Option<String>,
    /// A chain of certificates in PEM, for all three or, as s3=FILE, for one
    #[arg(long, value_name = "[GATEWAY=]FILE")]
    #[serde(alias = "tls-cert", deserialize_with = "one_or_more")]
    tls_cert: Vec<String>,
    /// Its private key in PEM
    #[arg(long, value_name = "[GATEWAY=]FILE")]
    #[serde(alias = "tls-key", deserialize_with = "one_or_more")]
    tls_key: Vec<String>,
}

pub fn one_or_more<'de, D: serde::Deserializer<'de>>(from: D) -> Result<Vec<String>, D::Error> {
    match toml::Value::deserialize(from)? {
        toml::Value::String(one) => Ok(vec![one]),
        more => more.try_into().map_err(serde::de::Error::custom),
    }
}

/// The last of `given` that names `gateway`, or else the last that names none.
fn file_for(gateway: Gateway, given: &[String]) -> Option<PathBuf> {
    let split = |text: &String| match text.split_once('=').map(|(name, file)| (name.parse(), file))
    {
        Some((Ok(named), file)) => (Some(named), file.into()),
        _ => (None, text.into()),
    };
    let fitting = given
        .iter()
        .map(split)
        .filter(|(named, _): &(Option<Gateway>, _)| named.is_none_or(|it| it == gateway));
    fitting.max_by_key(|(named, _)| named.is_some()).map(|(_, file)| file)
}

impl GatewayArgs {
    pub fn or(self, file: Self) -> Self {
        Self {
            http: self.http.or(file.http),
            s3: self.s3.or(file.s3),
            flight: self.flight.or(file.flight),
            tls_cert: [file.tls_cert, self.tls_cert].concat(),
            tls_key: [file.tls_key, self.tls_key].concat(),
        }
    }

    /// Only a node on the usual port takes the usual ports, so that several can share a machine.
    pub fn options(&self, has_usual_port: bool) -> Result<GatewayOptions> {
        let mut options = GatewayOptions::default();
        for (gateway, address, usual) in [
            (Gateway::Http, &self.http, 7480),
            (Gateway::S3, &self.s3, 7481),
            (Gateway::Flight, &self.flight, 7482),
        ] {
            options = match address.as_deref() {
                Some("off") => continue,
                Some(address) => options.listen(gateway, address),
                None => options.listen(
                    gateway,
                    format!("127.0.0.1:{}", if has_usual_port { usual } else { 0 }),
                ),
            };
            options = match (file_for(gateway, &self.tls_cert), file_for(gateway, &self.tls_key)) {
                (Some(chain), Some(key)) => options.tls(gateway, chain, key),
                (None, None) => options,
                _ => {
                    return Err(wrong_call(format!(
                        "{gateway} needs both --tls-cert and --tls-key, or neither"
                    )));
                }
            };
        }
        Ok(options)
    }
}

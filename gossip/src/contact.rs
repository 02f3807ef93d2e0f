use std::{fmt, str::FromStr, sync::Arc};

use serde::{Deserialize, Serialize};

/// A node's identity: drawn at random when its folder is first used, and kept there.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct NodeId(pub u64);

impl fmt::Display for NodeId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

impl FromStr for NodeId {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let id = u64::from_str_radix(text, 16).ok().filter(|_| text.len() == 16);
        id.map(Self)
            .ok_or_else(|| format!("`{text}` is not a node's id; `dunlin status` shows them"))
    }
}

impl fmt::Debug for NodeId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// `HOST:PORT`. The host is resolved at each dial, so it may be a name.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Address(Arc<str>);

impl Address {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    fn host(&self) -> &str {
        self.0.rsplit_once(':').map_or(&self.0, |(host, _)| host)
    }

    #[must_use]
    pub fn with_port(&self, port: u16) -> Self {
        Self(format!("{}:{port}", self.host()).into())
    }

    /// Whether only this machine could dial it.
    pub fn is_loopback(&self) -> bool {
        let ip = self.0.parse::<std::net::SocketAddr>().map(|address| address.ip());
        ip.is_ok_and(|ip| ip.is_loopback()) || self.host() == "localhost"
    }
}

impl FromStr for Address {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        const MAX_BYTES: usize = 261;
        let text = text.trim();
        match text.rsplit_once(':') {
            Some((host, port))
                if !host.is_empty()
                    && !host.contains(['/', ',', ' '])
                    && port.parse::<u16>().is_ok()
                    && text.len() <= MAX_BYTES =>
            {
                Ok(Self(text.into()))
            }
            _ => Err(format!("`{text}` is not an address of the form HOST:PORT")),
        }
    }
}

impl From<std::net::SocketAddr> for Address {
    fn from(address: std::net::SocketAddr) -> Self {
        Self(address.to_string().into())
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// A node and where to find it. Another node at the same address refuses calls meant for this one.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Contact {
    pub id: NodeId,
    pub address: Address,
}

impl fmt::Display for Contact {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} at {}", self.id, self.address)
    }
}

//! The HTTP listener's settings: flags of `start`, and keys at the top of the config.

use super::values::{one_or_many, resolve_path, serialize_as_text};
use anyhow::{Result, ensure};
use serde::Deserialize;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};

const HTTP: &str = "HTTP";

/// The HTTP listener's settings.
#[derive(clap::Args, Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct Http {
    /// Serve /status, /healthz and /metrics at IP:PORT; a bare port means loopback
    #[arg(long, value_name = "ADDR", help_heading = HTTP)]
    pub listen: Option<Address>,
    /// Also answer other machines, when they ask for this host name or address; repeatable
    #[arg(long, value_name = "HOST", help_heading = HTTP)]
    #[serde(deserialize_with = "one_or_many")]
    pub public_host: Vec<String>,
    /// Accept GitHub webhooks that are signed with the secret in this file
    #[arg(long, value_name = "FILE", help_heading = HTTP)]
    pub webhook_secret_file: Option<PathBuf>,
}

impl Http {
    /// Returns these flags, completed by the `keys` of a config in the directory `base`.
    pub fn merge_keys(&self, keys: Self, base: &Path) -> Result<Self> {
        let secret = self
            .webhook_secret_file
            .as_ref()
            .map(|file| resolve_path(Path::new(""), file));
        let http = Self {
            listen: self.listen.or(keys.listen),
            public_host: if self.public_host.is_empty() {
                keys.public_host
            } else {
                self.public_host.clone()
            },
            webhook_secret_file: secret.or(keys
                .webhook_secret_file
                .map(|file| resolve_path(base, &file))),
        };
        ensure!(
            http.listen.is_some() || http == Self::default(),
            "public-host and webhook-secret-file apply only with listen; add that, or remove them"
        );
        Ok(http)
    }
}

/// A listening address. Host names are refused, so that DNS cannot change who may connect.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Address(pub SocketAddr);

impl std::str::FromStr for Address {
    type Err = String;
    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let on_loopback = text
            .trim_start_matches("localhost:")
            .parse()
            .map(|port| (Ipv4Addr::LOCALHOST, port).into());
        let address = on_loopback.or_else(|_| text.parse());
        address
            .map(Self)
            .map_err(|_| "write a port, or an address such as 0.0.0.0:8787 or [::1]:8787".into())
    }
}

impl std::fmt::Display for Address {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.0.fmt(f)
    }
}

serialize_as_text!(Address, "a port or an address");

//! Signature verification for GitHub webhook deliveries.

use super::payload::PayloadScanner;
use super::response::{Response, StatusCode};
use super::wire::Request;
use crate::config::http::Http;
use crate::util::text::{PathContext, escape_for_display};
use anyhow::{Result, ensure};
use hmac::{Hmac, KeyInit, Mac};
use std::io::Read;

const MAX_SECRET_BYTES: u64 = 4096;

/// The keyed HMAC state. It implements neither `Debug` nor `Display`, so it cannot be logged.
pub struct WebhookSecret(Hmac<sha2::Sha256>);

impl WebhookSecret {
    /// Reads `webhook-secret-file`. Returns `None` if it is not configured.
    pub fn load(settings: &Http) -> Result<Option<Self>> {
        let Some(path) = &settings.webhook_secret_file else {
            return Ok(None);
        };
        let mut text = String::new();
        std::fs::File::open(path)
            .and_then(|file| file.take(MAX_SECRET_BYTES + 1).read_to_string(&mut text))
            .with_path_context(
                "read the webhook secret",
                path,
                "check --webhook-secret-file",
            )?;
        // Editors add a byte-order mark or a newline, which the secret at GitHub does not have.
        let secret = text.trim_start_matches('\u{feff}').trim();
        ensure!(
            !secret.is_empty() && text.len() as u64 <= MAX_SECRET_BYTES,
            "the webhook secret {} is empty or over {MAX_SECRET_BYTES} bytes; make one with `openssl rand -hex 32`",
            escape_for_display(path)
        );
        Ok(Some(Self(Hmac::new_from_slice(secret.as_bytes())?)))
    }

    /// Verifies the signature of `request`, and returns the `OWNER/REPO` in its payload.
    /// Returns `None` for a payload with no repository, such as an organization's ping.
    pub fn verify_delivery(&self, request: Request) -> Result<Option<String>, Response> {
        let reject = || {
            Response::from_text(
                StatusCode::Forbidden,
                "X-Hub-Signature-256 is missing or wrong",
            )
        };
        let mut signature = [0; 32];
        request
            .headers
            .get_values("x-hub-signature-256")
            .find_map(|value| value.strip_prefix("sha256="))
            .and_then(|digits| hex::decode_to_slice(digits, &mut signature).ok())
            .ok_or_else(reject)?;
        let mut hmac = self.0.clone();
        let mut scanner = PayloadScanner::default();
        request.stream_body(|bytes| {
            hmac.update(bytes);
            scanner.scan_bytes(bytes);
        })?;
        hmac.verify_slice(&signature).map_err(|_| reject())?;
        scanner.into_repository().map_err(|_| {
            Response::from_text(StatusCode::BadRequest, "the payload is not a JSON object")
        })
    }
}

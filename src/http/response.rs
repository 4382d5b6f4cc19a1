//! HTTP responses.

use jiff::fmt::rfc2822::DateTimePrinter;
use std::fmt::Display;

/// A status code. It displays as its reason phrase.
#[derive(Clone, Copy, Debug, PartialEq, strum::Display)]
#[strum(serialize_all = "title_case")]
pub enum StatusCode {
    #[strum(to_string = "OK")]
    Ok = 200,
    Accepted = 202,
    BadRequest = 400,
    Forbidden = 403,
    NotFound = 404,
    MethodNotAllowed = 405,
    RequestTimeout = 408,
    LengthRequired = 411,
    ContentTooLarge = 413,
    #[strum(to_string = "Request Header Fields Too Large")]
    HeadersTooLarge = 431,
    NotImplemented = 501,
    ServiceUnavailable = 503,
}

pub struct Response {
    code: StatusCode,
    content_type: &'static str,
    allowed_methods: Option<&'static str>,
    body: String,
}

impl Response {
    /// A newline is appended to `body`.
    pub fn new(code: StatusCode, content_type: &'static str, body: impl Display) -> Self {
        Self {
            code,
            content_type,
            allowed_methods: None,
            body: format!("{body}\n"),
        }
    }

    pub fn from_text(code: StatusCode, body: impl Display) -> Self {
        Self::new(code, "text/plain; charset=utf-8", body)
    }

    /// Returns a 405 response with `allowed_methods` as its `Allow` header.
    pub fn reject_method(allowed_methods: &'static str) -> Self {
        let message = format!("use {allowed_methods}");
        Self {
            allowed_methods: Some(allowed_methods),
            ..Self::from_text(StatusCode::MethodNotAllowed, message)
        }
    }

    /// Returns the bytes to send. `includes_body` is false in response to `HEAD`.
    pub fn serialize(&self, includes_body: bool) -> String {
        let date = DateTimePrinter::new().timestamp_to_rfc9110_string(&crate::util::clock::now());
        let content_length = self.body.len().to_string();
        let headers = [
            ("Date", date.as_deref().ok()),
            ("Content-Type", Some(self.content_type)),
            ("Content-Length", Some(&content_length)),
            ("Allow", self.allowed_methods),
            ("Cache-Control", Some("no-store")),
            ("X-Content-Type-Options", Some("nosniff")),
            ("Connection", Some("close")),
        ];
        let mut text = format!("HTTP/1.1 {} {}\r\n", self.code as u16, self.code);
        for (name, value) in headers {
            if let Some(value) = value {
                text.extend([name, ": ", value, "\r\n"]);
            }
        }
        text.push_str("\r\n");
        if includes_body {
            text.push_str(&self.body);
        }
        text
    }
}

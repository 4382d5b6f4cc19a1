//! Parses the output of `gh api --include`.

use super::api_types::ApiError;
use crate::util::clock;
use crate::util::text::escape;
use anyhow::{Context, Result, bail};
use jiff::{Timestamp, fmt::rfc2822::DateTimeParser};
use serde::de::DeserializeOwned;

/// Quotas reset hourly.
pub const MAX_BACKOFF_SECONDS: i64 = 3600;

pub struct Response {
    pub status: u16,
    head: String,
    body: String,
}

impl Response {
    /// Returns `None` unless `output` has a status line and complete headers.
    pub fn parse_output(output: &[u8]) -> Option<Self> {
        let output = String::from_utf8_lossy(output);
        let (head, body) = output.split_once("\r\n\r\n")?;
        let status = head.strip_prefix("HTTP/")?.split_whitespace().nth(1)?;
        Some(Self {
            status: status.parse().ok()?,
            head: head.into(),
            body: body.into(),
        })
    }

    fn get_header(&self, name: &str) -> Option<&str> {
        let mut headers = self.head.lines().filter_map(|line| line.split_once(':'));
        let (_, value) = headers.find(|(key, _)| key.eq_ignore_ascii_case(name))?;
        Some(value.trim())
    }

    pub fn get_etag(&self) -> Option<String> {
        self.get_header("etag").map(Into::into)
    }

    pub fn is_not_modified(&self) -> bool {
        self.status == 304
    }

    /// Returns the `Date` header, or the local time if there is none.
    pub fn get_server_time(&self) -> Timestamp {
        self.get_header("date")
            .and_then(|date| DateTimeParser::new().parse_timestamp(date).ok())
            .unwrap_or_else(clock::now)
    }

    /// Returns only the query of the `next` link, so that no link can lead to another host.
    pub fn get_next_query(&self) -> Option<&str> {
        let mut links = self.get_header("link")?.split('<');
        let link = links.find(|link| link.contains("rel=\"next\""))?;
        Some(link.split_once('>')?.0.split_once('?')?.1)
    }

    /// Returns the status and GitHub's error message.
    pub fn format_error(&self) -> String {
        match serde_json::from_str::<ApiError>(&self.body) {
            Ok(error) => format!(
                "HTTP {} {:.200}",
                self.status,
                escape(error.message.as_bytes())
            ),
            Err(_) => format!("HTTP {}", self.status),
        }
    }

    /// Returns the seconds to wait if this response is a rate limit. `rate_limit_count` is the
    /// number of rate limits directly before it.
    pub fn get_backoff_seconds(&self, rate_limit_count: u32) -> Option<i64> {
        let get_number = |name| self.get_header(name)?.parse::<i64>().ok();
        let requested_seconds = match (get_number("retry-after"), get_number("x-ratelimit-reset")) {
            (None, Some(reset_at)) if get_number("x-ratelimit-remaining") == Some(0) => {
                Some(reset_at.saturating_sub(self.get_server_time().as_second()))
            }
            (retry_after, _) => retry_after,
        };
        let is_rate_limit = self.status == 429
            || self.status == 403
                && (requested_seconds.is_some() || self.body.contains("rate limit"));
        let seconds = requested_seconds.unwrap_or(60 << rate_limit_count.min(6));
        is_rate_limit.then_some(seconds.clamp(1, MAX_BACKOFF_SECONDS))
    }

    /// Deserializes the body of a 200 response. Any other status is an error.
    pub fn parse_json<T: DeserializeOwned>(&self) -> Result<T> {
        let hint = match self.status {
            200 => {
                return serde_json::from_str(&self.body)
                    .context("GitHub's response does not match its API description");
            }
            403 | 404 => {
                "check the name, and that gh's login may read its issues and pull requests"
            }
            410 => "check that the repository has issues enabled, and that gh is up to date",
            _ => "retrying at the next scan",
        };
        bail!("{}; {hint}", self.format_error())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_response(status: u16, headers: &str, body: &str) -> Response {
        let date = "Date: Thu, 01 Jan 1970 00:16:40 GMT";
        let output = format!("HTTP/2.0 {status} X\n{date}\r\n{headers}\r\n{body}");
        Response::parse_output(output.as_bytes()).unwrap()
    }

    #[test]
    fn backoff_follows_the_headers_and_the_server_clock() {
        let exhausted = "X-Ratelimit-Remaining: 0\r\nX-Ratelimit-Reset: 1300\r\n";
        for (status, headers, expected) in [
            (403, exhausted, Some(300)),
            (403, &format!("Retry-After: 7\r\n{exhausted}"), Some(7)),
            (429, "Retry-After: 9223372036854775807\r\n", Some(3600)),
            (200, exhausted, None),
            (
                403,
                "X-Ratelimit-Remaining: 9\r\nX-Ratelimit-Reset: 1300\r\n",
                None,
            ),
        ] {
            let actual = create_response(status, headers, "{}").get_backoff_seconds(0);
            assert_eq!(actual, expected, "{status} {headers}");
        }
    }

    #[test]
    fn backoff_doubles_without_headers() {
        let body = r#"{"message": "You have exceeded a secondary rate limit"}"#;
        let response = create_response(403, "", body);
        let actual = [0, 1, 2, 99].map(|count| response.get_backoff_seconds(count).unwrap());
        assert_eq!(actual, [60, 120, 240, 3600]);
    }

    #[test]
    fn only_the_query_of_the_next_link_is_used() {
        let links = "Link: <https://a.example/x?page=1>; rel=\"prev\", <https://b.example/y?after=Q%3D>; rel=\"next\"\r\n";
        assert_eq!(
            create_response(200, links, "[]").get_next_query(),
            Some("after=Q%3D")
        );
    }
}

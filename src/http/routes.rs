//! Maps each request to its response.

use super::access;
use super::response::{Response, StatusCode};
use super::webhook::WebhookSecret;
use super::wire::Request;
use crate::config::suggestion::find_close_match;
use crate::config::values::DurationArg;
use crate::control::{Health, Level, StatePaths, Status, metrics};
use crate::supervisor::{PollerHandle, socket};
use crate::util::text::{escape_for_display, format_error_chain};
use std::net::IpAddr;
use std::time::Duration;

pub struct Router {
    pub poller: PollerHandle,
    pub paths: StatePaths,
    pub secret: Option<WebhookSecret>,
    pub public_hosts: Vec<String>,
}

#[derive(Clone, Copy, PartialEq)]
enum Page {
    Status,
    Metrics,
    Health,
    /// `/healthz` for a peer that may not see job names, item names or errors.
    HealthLevel,
}

#[derive(Default)]
struct Query {
    max_idle: Option<Duration>,
    job_names: Vec<String>,
}

impl Router {
    pub fn handle_request(&self, request: Request, peer: IpAddr) -> Result<Response, Response> {
        let rejection = access::get_rejection_reason(peer, &request.headers, &self.public_hosts);
        let page = match (request.path.as_str(), rejection) {
            ("/webhook/github", _) if let Some(secret) = &self.secret => {
                return self.handle_webhook(request, secret);
            }
            ("/status" | "/metrics", Some(reason)) => {
                return Err(Response::from_text(StatusCode::Forbidden, reason));
            }
            ("/status", None) => Page::Status,
            ("/metrics", None) => Page::Metrics,
            ("/healthz", None) => Page::Health,
            ("/healthz", Some(_)) => Page::HealthLevel,
            _ => return Err(Response::from_text(StatusCode::NotFound, "not found")),
        };
        if request.method != "GET" && request.method != "HEAD" {
            return Err(Response::reject_method("GET, HEAD"));
        }
        let query = parse_query(&request.query)?;
        let mut status = self.get_status()?;
        if let Err(error) = status.select_jobs(&query.job_names) {
            let message = match page {
                Page::HealthLevel => "unknown job".to_owned(),
                _ => format_error_chain(&error),
            };
            return Err(Response::from_text(StatusCode::BadRequest, message));
        }
        let health = status.health(query.max_idle);
        Ok(render_page(page, status, health))
    }

    /// Does not call `control::status`: closing a descriptor of the pidfile would release the lock.
    fn get_status(&self) -> Result<Status, Response> {
        let Some(heartbeat) = self.poller.get_heartbeat() else {
            let message = "critical: the poller does not respond";
            return Err(Response::from_text(StatusCode::ServiceUnavailable, message));
        };
        Ok(Status::from_own_heartbeat(&self.paths, heartbeat))
    }

    fn handle_webhook(
        &self,
        request: Request,
        secret: &WebhookSecret,
    ) -> Result<Response, Response> {
        if request.method != "POST" {
            return Err(Response::reject_method("POST"));
        }
        let Some(repo) = secret.verify_delivery(request)? else {
            let message = "the payload names no repository, so no job was woken";
            return Ok(Response::from_text(StatusCode::Ok, message));
        };
        let result = self.poller.send_request(socket::Request::Wake {
            wait: false,
            repo: Some(repo),
            jobs: Vec::new(),
        });
        result.map_err(|error| Response::from_text(StatusCode::ServiceUnavailable, error))?;
        let message = "woke any job that reads this repository";
        Ok(Response::from_text(StatusCode::Accepted, message))
    }
}

/// Refuses a misspelled parameter. Other unknown ones, such as cache busters, are ignored.
fn parse_query(text: &str) -> Result<Query, Response> {
    let mut query = Query::default();
    for (key, value) in form_urlencoded::parse(text.as_bytes()) {
        match &*key {
            "job" => query.job_names.push(value.into_owned()),
            "max-idle" => {
                let duration = value.parse::<DurationArg>().map_err(|error| {
                    Response::from_text(StatusCode::BadRequest, format_args!("max-idle: {error}"))
                })?;
                query.max_idle = Some(duration.0);
            }
            unknown => check_spelling(unknown)?,
        }
    }
    Ok(query)
}

/// Fails if the unknown parameter `name` is close to a known one, apart from the punctuation around
/// it, as in `--job` and `job[]`.
fn check_spelling(name: &str) -> Result<(), Response> {
    let word = name.trim_matches(|character: char| !character.is_alphanumeric());
    let Some(expected) = find_close_match(word, ["job", "max-idle"]) else {
        return Ok(());
    };
    let name = escape_for_display(name);
    Err(Response::from_text(
        StatusCode::BadRequest,
        format_args!("unknown parameter '{name}'; write '{expected}'"),
    ))
}

fn render_page(page: Page, status: Status, health: Health) -> Response {
    // A warning is 200, because restarting the poller does not fix a failed item.
    let health_code = if health.level < Level::Critical {
        StatusCode::Ok
    } else {
        StatusCode::ServiceUnavailable
    };
    match page {
        Page::Status => {
            let json = serde_json::to_string_pretty(&Status { health, ..status });
            Response::new(StatusCode::Ok, "application/json", json.unwrap_or_default())
        }
        Page::Metrics => Response::new(
            StatusCode::Ok,
            "text/plain; version=0.0.4; charset=utf-8",
            metrics(Some(&status), &health),
        ),
        Page::Health => Response::from_text(health_code, health),
        Page::HealthLevel => {
            let reasons = Vec::new();
            Response::from_text(health_code, Health { reasons, ..health })
        }
    }
}

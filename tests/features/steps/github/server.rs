//! A mock of GitHub's REST API on a unix socket: routes, pagination, ETags and fault injection.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::{Arc, Mutex};

use jiff::{Timestamp, fmt::rfc2822::DateTimePrinter};
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};

use super::model::{IssueState, LABEL, Model, OWN_LOGIN, PostKind, Repos};

#[derive(Clone)]
pub enum Fault {
    /// The status code, and additional headers.
    Status(u16, String),
    NoResponse,
    Disconnect,
    TruncatedResponse,
}

pub struct Server {
    pub model: Model,
    /// Each fault applies to the requests whose target contains its string.
    pub faults: Vec<(String, Fault)>,
    /// If set, responses come from this outdated copy, as from a lagging replica.
    pub stale_repos: Option<Repos>,
    /// `STATUS PATH` for each request.
    pub requests: Vec<String>,
    /// A request that names this API version gets 410.
    pub retired_version: Option<String>,
}

struct Request {
    host: String,
    target: String,
    etag: Option<String>,
    api_version: Option<String>,
}

/// Status, headers, body.
type Response = (u16, String, Value);

fn create_error_response(status: u16, headers: String) -> Response {
    (
        status,
        headers,
        json!({"message": "Refused by the mock server"}),
    )
}

pub fn start_server(listener: UnixListener) -> Arc<Mutex<Server>> {
    let server = Server {
        model: Model::new(),
        faults: Vec::new(),
        stale_repos: None,
        requests: Vec::new(),
        retired_version: None,
    };
    let server = Arc::new(Mutex::new(server));
    let shared = server.clone();
    std::thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let server = shared.clone();
            std::thread::spawn(move || serve_connection(&stream, &server));
        }
    });
    server
}

fn serve_connection(mut stream: &UnixStream, server: &Mutex<Server>) -> Option<()> {
    let lines: Vec<_> = BufReader::new(stream)
        .lines()
        .map_while(Result::ok)
        .take_while(|line| !line.is_empty())
        .collect();
    let get_header = |name: &str| {
        Some(
            lines
                .iter()
                .find_map(|line| line.strip_prefix(name))?
                .to_owned(),
        )
    };
    // Anything but a GET is dropped, which fails the scenario.
    let target = get_header("GET ")?.split(' ').next()?.to_owned();
    let request = Request {
        host: get_header("Host: ")?,
        target,
        etag: get_header("If-None-Match: "),
        api_version: get_header("X-Github-Api-Version: "),
    };
    let (fault, mut text) = server.lock().ok()?.handle_request(&request);
    match fault {
        Some(Fault::NoResponse) => return stream.read(&mut [0]).ok().map(drop),
        Some(Fault::Disconnect) => return None,
        Some(Fault::TruncatedResponse) => text.truncate(text.len() - 20),
        _ => {}
    }
    stream.write_all(text.as_bytes()).ok()
}

impl Server {
    fn handle_request(&mut self, request: &Request) -> (Option<Fault>, String) {
        let fault = self
            .faults
            .iter()
            .find(|(text, _)| request.target.contains(text))
            .map(|(_, fault)| fault.clone());
        let (mut status, mut headers, body) = match &fault {
            Some(Fault::Status(status, headers)) => create_error_response(*status, headers.clone()),
            _ if request.api_version.is_some() && request.api_version == self.retired_version => {
                create_error_response(410, String::new())
            }
            _ => self
                .route_request(request)
                .unwrap_or_else(|| create_error_response(404, String::new())),
        };
        let mut body = if status >= 500 {
            "<html>Unicorn</html>".into()
        } else {
            body.to_string()
        };
        if status == 200 {
            // Of the body alone, so a full page stays the same when another appears behind it.
            let mut hasher = DefaultHasher::new();
            body.hash(&mut hasher);
            let etag = format!("W/\"{:x}\"", hasher.finish());
            if request.etag.as_ref() == Some(&etag) {
                (status, headers, body) = (304, String::new(), String::new());
            }
            headers += &format!("ETag: {etag}\r\n");
        }
        self.requests.push(format!(
            "{status} {}",
            request.target.split('?').next().unwrap_or_default()
        ));
        let date = DateTimePrinter::new()
            .timestamp_to_rfc9110_string(&self.model.now)
            .expect("a time near now");
        let kind = if status >= 500 {
            "text/html"
        } else {
            "application/json; charset=utf-8"
        };
        let head = format!(
            "HTTP/1.1 {status} Status\r\nDate: {date}\r\nContent-Type: {kind}\r\nConnection: close"
        );
        (
            fault,
            format!(
                "{head}\r\n{headers}Content-Length: {}\r\n\r\n{body}",
                body.len()
            ),
        )
    }

    fn route_request(&self, request: &Request) -> Option<Response> {
        let (host, target) = match request.host.as_str() {
            "api.github.com" => ("github.com", request.target.as_str()),
            enterprise => (enterprise, request.target.strip_prefix("/api/v3")?),
        };
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        let pairs = query.split('&').filter_map(|pair| pair.split_once('='));
        let parameters: HashMap<_, _> = pairs
            .map(|(key, value)| (key, percent_decode_str(value).decode_utf8_lossy()))
            .collect();
        let get_parameter = |key: &str| parameters.get(key).map(|value| &**value);
        let (repo, rest) = match path.split('/').collect::<Vec<_>>()[1..] {
            ["user"] => return Some((200, String::new(), json!({"login": OWN_LOGIN}))),
            ["repos", owner, name, ref rest @ ..] => (
                format!("{host}/{owner}/{name}").to_lowercase(),
                rest.to_vec(),
            ),
            _ => return None,
        };
        let issues = self
            .stale_repos
            .as_ref()
            .unwrap_or(&self.model.repos)
            .get(&repo)?;
        let size = get_parameter("per_page")
            .map_or(Some(30), |size| size.parse().ok())?
            .min(100);
        let number = get_parameter("page").map_or(Some(1), |page| page.parse::<usize>().ok())?;
        let paginate = |count: usize, get_entry: &dyn Fn(usize) -> Value| {
            let other_parameters: String = query
                .split('&')
                .filter(|pair| !pair.starts_with("page="))
                .flat_map(|pair| [pair, "&"])
                .collect();
            // GitHub's links name the repo by its id.
            let link = format!(
                "Link: <https://{}/repositories/1/{}?{other_parameters}page={}>; rel=\"next\"\r\n",
                request.host,
                rest.join("/"),
                number + 1
            );
            let entries = ((number - 1) * size..count.min(number * size))
                .map(get_entry)
                .collect();
            Some((
                200,
                if number * size < count {
                    link
                } else {
                    String::new()
                },
                entries,
            ))
        };
        if rest == ["issues"] {
            let state = get_parameter("state").unwrap_or("open");
            let mut matching_issues: Vec<_> = issues
                .iter()
                .filter(|(_, issue)| !issue.is_omitted_from_listings)
                .collect();
            matching_issues.retain(|(_, issue)| {
                get_parameter("labels")
                    .is_none_or(|label| issue.is_labelled && label.eq_ignore_ascii_case(LABEL))
            });
            matching_issues.retain(|(_, issue)| {
                !matches!(issue.state, IssueState::Deleted | IssueState::Transferred)
            });
            matching_issues.retain(|(_, issue)| state == "all" || state == issue.get_api_state());
            if get_parameter("sort") == Some("updated") {
                matching_issues.sort_by_key(|(_, issue)| issue.updated_at);
            }
            if get_parameter("direction") != Some("asc") {
                matching_issues.reverse();
            }
            return paginate(matching_issues.len(), &|index| {
                matching_issues[index]
                    .1
                    .to_json(&repo, *matching_issues[index].0)
            });
        }
        let issue_number = rest.get(1)?.parse().ok()?;
        let issue = issues.get(&issue_number)?;
        let is_requested_kind: fn(PostKind) -> bool = match (issue.state, &rest[..]) {
            (IssueState::Deleted, _) => return Some(create_error_response(410, String::new())),
            (IssueState::Transferred, _) => {
                return Some(create_error_response(
                    301,
                    "Location: /repos/acme/lib/issues/1\r\n".into(),
                ));
            }
            (_, ["issues", _]) => {
                return Some((200, String::new(), issue.to_json(&repo, issue_number)));
            }
            (_, ["issues", _, "events"]) => {
                return paginate(issue.history.len(), &|index| issue.history[index].clone());
            }
            (_, ["issues", _, "comments"]) => |kind| kind == PostKind::Comment,
            (_, ["pulls", _, "reviews"]) if issue.is_pull_request => {
                |kind| matches!(kind, PostKind::Review(_))
            }
            (_, ["pulls", _, "comments"]) if issue.is_pull_request => {
                |kind| matches!(kind, PostKind::Inline(_))
            }
            _ => return None,
        };
        let since =
            get_parameter("since").map_or(Some(Timestamp::MIN), |since| since.parse().ok())?;
        let posts: Vec<_> = issue
            .posts
            .iter()
            .filter(|post| {
                is_requested_kind(post.kind) && !post.is_delayed && post.created_at >= since
            })
            .collect();
        paginate(posts.len(), &|index| {
            posts[index].to_json(&repo, issue_number)
        })
    }
}

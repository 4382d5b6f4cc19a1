//! Steps that act on a mock GitHub server, which the real `gh` reaches through a unix socket.

mod model;
mod server;

use std::os::unix::net::UnixListener;
use std::sync::{Arc, Mutex, MutexGuard};

use cucumber::gherkin::Step;
use cucumber::{given, then, when};
use serde_json::{Value, json};

use daemon_check::check::ensure;
use daemon_check::{TextAssertion, get_docstring};
use daemon_check::{World, read_text};
use model::{Issue, IssueState, LABEL, PostKind};
use server::{Fault, Server};

/// Where the scenarios' command appends its stdin.
const RECEIVED: &str = "received.jsonl";

#[derive(Default)]
struct MockServer(Option<Arc<Mutex<Server>>>);

fn lock_server(world: &mut World) -> MutexGuard<'_, Server> {
    let server = world
        .get_state::<MockServer>()
        .0
        .as_ref()
        .expect("the scenario has started a mock GitHub server");
    server.lock().expect("the mock server has not panicked")
}

fn parse_author(text: &str) -> Option<String> {
    (text != "a deleted account").then(|| text.into())
}

#[given("a mock GitHub server")]
fn start_mock_server(world: &mut World) {
    let config = world.root.with_file_name("gh");
    let socket = config.join("api");
    world.write_file(
        config.join("config.yml"),
        format!("http_unix_socket: {}\n", socket.display()),
    );
    world.get_state::<MockServer>().0 = Some(server::start_server(
        UnixListener::bind(socket).expect("a short TMPDIR"),
    ));
    let env = [
        ("GH_CONFIG_DIR", &*config.to_string_lossy()),
        ("GH_TOKEN", "dummy"),
        ("GH_ENTERPRISE_TOKEN", "dummy"),
        ("GH_NO_UPDATE_NOTIFIER", "1"),
        ("GH_TELEMETRY", "0"),
        ("LABEL", LABEL),
    ];
    world
        .env
        .extend(env.map(|(name, value)| (name.into(), value.into())));
}

#[given(regex = r"^a job that records the events of (.+)$")]
fn configure_job(world: &mut World, repos: String) {
    let repos: Vec<_> = repos.split(" and ").collect();
    let source =
        format!("github = {repos:?}\nlabel = {LABEL:?}\nauthorized-user = ['maintainer', 'robot']");
    world.write_file(
        "poll.toml",
        format!("[[job]]\n{source}\nshell = 'cat >> {RECEIVED}'\n"),
    );
}

#[given(regex = r#"^the job also has `(.+)`$"#)]
fn set_job_key(world: &mut World, line: String) {
    let key = format!("{} =", line.split(' ').next().unwrap_or_default());
    let old = world.read_file("poll.toml");
    let other_lines: String = old
        .split_inclusive('\n')
        .filter(|line| !line.starts_with(&key))
        .collect();
    world.write_file("poll.toml", format!("{other_lines}{line}\n"));
}

#[given(
    regex = r"^(\S+|a deleted account) opens (issue|pull request) (\S*#\d+)( without the label|)$"
)]
fn open_issue(world: &mut World, login: String, kind: String, name: String, unlabelled: String) {
    let issue = Issue {
        author: parse_author(&login),
        is_pull_request: kind != "issue",
        is_labelled: unlabelled.is_empty(),
        ..Issue::default()
    };
    lock_server(world).model.open_issue(&name, issue);
}

#[given(regex = r"^(\S+) opens issues #1 to #(\d+)$")]
fn open_issues(world: &mut World, login: String, count: u64) {
    for number in 1..=count {
        open_issue(
            world,
            login.clone(),
            "issue".into(),
            format!("#{number}"),
            String::new(),
        );
    }
}

/// `<DEL>` stands for that control character.
#[when(
    regex = r#"^(\S+|a deleted account) comments "(.*)" on (\S*#\d+)( within the same second|, which is served late|)$"#
)]
fn add_comment(world: &mut World, login: String, body: String, name: String, modifier: String) {
    let model = &mut lock_server(world).model;
    if !modifier.contains("same second") {
        model.touch_issue(&name);
    }
    model.add_post(
        &name,
        PostKind::Comment,
        parse_author(&login),
        &body.replace("<DEL>", "\x7f"),
    );
    model
        .get_issue(&name)
        .posts
        .last_mut()
        .expect("just added")
        .is_delayed = modifier.contains("late");
}

#[when(regex = r"^(\S+) comments on (\S*#\d+):$")]
fn add_multiline_comment(world: &mut World, login: String, name: String, step: &Step) {
    add_comment(
        world,
        login,
        get_docstring(step).trim().into(),
        name,
        String::new(),
    );
}

#[when(regex = r#"^(\S+) comments "(.*)" repeated (\d+) times on (\S*#\d+)$"#)]
fn add_long_comment(world: &mut World, login: String, text: String, times: usize, name: String) {
    add_comment(world, login, text.repeat(times), name, String::new());
}

#[when(regex = r"^(\S+) adds (\d+) (comments|reviews) to (\S*#\d+)$")]
fn add_posts(world: &mut World, login: String, count: u64, kind: String, name: String) {
    for number in 1..=count {
        match kind.as_str() {
            "comments" => add_comment(
                world,
                login.clone(),
                number.to_string(),
                name.clone(),
                String::new(),
            ),
            _ => approve_pull_request(world, login.clone(), name.clone(), number.to_string()),
        }
    }
}

/// Reviews do not move `updated_at` here, as they need not on GitHub.
#[when(regex = r#"^(\S+) approves (\S*#\d+) with "(.*)"$"#)]
fn approve_pull_request(world: &mut World, login: String, name: String, body: String) {
    let model = &mut lock_server(world).model;
    model.advance_clock(1);
    model.add_post(
        &name,
        PostKind::Review("APPROVED"),
        parse_author(&login),
        &body,
    );
}

#[when(regex = r#"^(\S+) (comments|drafts) "(.*)" inline on (\S*#\d+)$"#)]
fn add_inline_comment(
    world: &mut World,
    login: String,
    action: String,
    body: String,
    name: String,
) {
    let model = &mut lock_server(world).model;
    model.advance_clock(1);
    let review = model.add_post(
        &name,
        PostKind::Review(if action == "drafts" {
            "PENDING"
        } else {
            "COMMENTED"
        }),
        parse_author(&login),
        "",
    );
    model.add_post(&name, PostKind::Inline(review), parse_author(&login), &body);
}

#[when(regex = r"^the draft on (\S*#\d+) is submitted$")]
fn submit_draft(world: &mut World, name: String) {
    let model = &mut lock_server(world).model;
    let now = model.advance_clock(1);
    let draft = model
        .get_issue(&name)
        .posts
        .iter_mut()
        .find(|post| post.kind == PostKind::Review("PENDING"))
        .expect("a draft");
    (draft.kind, draft.created_at) = (PostKind::Review("COMMENTED"), now);
}

#[when(regex = r#"^the first comment on (\S*#\d+) is (?:deleted|edited to "(.+)")$"#)]
fn edit_first_comment(world: &mut World, name: String, body: String) {
    let model = &mut lock_server(world).model;
    let issue = model.touch_issue(&name);
    if body.is_empty() {
        issue.posts.remove(0);
    } else {
        (issue.posts[0].body, issue.posts[0].created_at) = (body, issue.updated_at);
    }
}

#[when(
    regex = r"^(\S*#\d+) is (closed|merged|reopened|deleted|transferred|labelled|unlabelled|left out of listings)$"
)]
fn change_issue(world: &mut World, name: String, modifier: String) {
    let model = &mut lock_server(world).model;
    let issue = model.touch_issue(&name);
    match modifier.as_str() {
        "closed" => issue.state = IssueState::Closed,
        "merged" => issue.state = IssueState::Merged,
        "reopened" => issue.state = IssueState::Open,
        "deleted" => issue.state = IssueState::Deleted,
        "transferred" => issue.state = IssueState::Transferred,
        "labelled" | "unlabelled" => issue.is_labelled = modifier == "labelled",
        _ => issue.is_omitted_from_listings = true,
    }
}

#[when(regex = r"^(\S+) (closes|reopens) (\S*#\d+)$")]
fn change_state_as_user(world: &mut World, login: String, action: String, name: String) {
    let model = &mut lock_server(world).model;
    let issue = model.touch_issue(&name);
    let event;
    (issue.state, event) = match action.as_str() {
        "closes" => (IssueState::Closed, "closed"),
        _ => (IssueState::Open, "reopened"),
    };
    let entry = json!({"event": event, "actor": {"login": login}, "created_at": issue.updated_at});
    issue.history.push(entry);
}

#[when(regex = r"^(\S+) submits a review with (\d+) inline comments on (\S*#\d+)$")]
fn submit_review(world: &mut World, login: String, comment_count: usize, name: String) {
    let model = &mut lock_server(world).model;
    model.advance_clock(1);
    let review_id = model.add_post(
        &name,
        PostKind::Review("COMMENTED"),
        parse_author(&login),
        "summary",
    );
    for _ in 0..comment_count {
        model.add_post(
            &name,
            PostKind::Inline(review_id),
            parse_author(&login),
            "remark",
        );
    }
}

#[given(regex = r"^GitHub has retired the API version (\S+)$")]
fn retire_api_version(world: &mut World, version: String) {
    lock_server(world).retired_version = Some(version);
}

#[when(regex = r"^(\d+) minutes pass on GitHub$")]
fn advance_server_clock(world: &mut World, minutes: i64) {
    lock_server(world).model.advance_clock(minutes * 60);
}

#[when(
    regex = r#"^GitHub responds to requests for "(.+)" with (no response|a disconnect|a truncated response|\d+)(?: and "(.+)")?$"#
)]
fn inject_fault(world: &mut World, text: String, fault_name: String, header: String) {
    let fault = match fault_name.parse() {
        Ok(status) => Fault::Status(
            status,
            if header.is_empty() {
                header
            } else {
                header + "\r\n"
            },
        ),
        Err(_) if fault_name == "no response" => Fault::NoResponse,
        Err(_) if fault_name == "a disconnect" => Fault::Disconnect,
        Err(_) => Fault::TruncatedResponse,
    };
    lock_server(world).faults.push((text, fault));
}

#[when(regex = r"^GitHub responds from a replica that has not seen (\S*#\d+) closed$")]
fn serve_stale_replica(world: &mut World, name: String) {
    let mut server = lock_server(world);
    let current_repos = server.model.repos.clone();
    let issue = server.model.get_issue(&name);
    (issue.state, issue.updated_at) = (
        IssueState::Open,
        issue.updated_at - jiff::SignedDuration::from_secs(1),
    );
    server.stale_repos = Some(std::mem::replace(&mut server.model.repos, current_repos));
}

#[when("GitHub recovers")]
fn clear_faults(world: &mut World) {
    let mut server = lock_server(world);
    (server.faults, server.stale_repos) = (Vec::new(), None);
    let issues = server
        .model
        .repos
        .values_mut()
        .flat_map(|issues| issues.values_mut());
    for post in issues.flat_map(|issue| &mut issue.posts) {
        post.is_delayed = false;
    }
}

/// Each poll is a separate process, so every scenario also tests the stored state.
#[when(regex = r"^I poll(, which fails|)$")]
fn run_poller_once(world: &mut World, fails: String) {
    lock_server(world).requests.clear();
    world.write_file(RECEIVED, "");
    let (result, code) = (
        world.run_command("poll start --once"),
        i32::from(!fails.is_empty()),
    );
    ensure(
        result.get_exit_code() == code,
        format!("exit code {code}"),
        result,
    );
}

#[then(regex = r"^the list of requests (.+)$")]
fn assert_requests(world: &mut World, assertion: String, step: &Step) {
    let requests = lock_server(world).requests.join("\n");
    TextAssertion::parse(&assertion, step).assert_matches("the list of requests", &requests);
}

/// One line for each: `new acme/app#1 [THREAD, ...]`, `comment acme/app#1 BODY`, `closed acme/app#1`.
#[then(regex = r"^the list of events (.+)$")]
fn assert_events(world: &mut World, assertion: String, step: &Step) {
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let summary = |line: &str| {
        let event: Value = serde_json::from_str(line)
            .unwrap_or_else(|error| daemon_check::check::fail("a line of JSON", error));
        let thread = Vec::from_iter(
            event["thread"]
                .as_array()
                .into_iter()
                .flatten()
                .map(|post| text(&post["body"])),
        );
        let posts = if thread.is_empty() {
            text(&event["comment"]["body"])
        } else {
            format!("[{}]", thread.join(", "))
        };
        format!(
            "{} {}#{} {posts}",
            text(&event["event"]),
            text(&event["repo"]),
            event["number"]
        )
        .trim_end()
        .to_owned()
    };
    let events: Vec<_> = read_text(&world.resolve_path(RECEIVED))
        .unwrap_or_default()
        .lines()
        .map(summary)
        .collect();
    TextAssertion::parse(&assertion, step).assert_matches("the list of events", &events.join("\n"));
}

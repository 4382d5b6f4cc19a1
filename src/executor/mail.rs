//! Mails the output of a run through `sendmail`, for a crontab line with `MAILTO`.

use super::launcher::{Invocation, Launcher, create_command, create_input_file};
use super::process_table::ProcessTable;
use super::session::{Cleanup, Deadline, Session};
use super::status::TerminationReason;
use crate::config::Job;
use crate::config::mail::MailConfig;
use crate::model::{Failure, Outcome};
use crate::state::log::{Level, Log};
use crate::util::poll_set::{PollSet, ReadySet};
use crate::util::text::{escape_for_display, format_os_error};
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::AsFd;
use std::time::Duration;

/// Below the default message size limit of Postfix, 10,240,000 bytes.
const MAX_BODY_BYTES: usize = 8 << 20;
/// RFC 5322 limits a header line to 998 bytes.
const MAX_HEADER_BYTES: usize = 900;
const SENDMAIL_TIMEOUT: Duration = Duration::from_mins(5);

/// The start of a run's output, unescaped.
#[derive(Default)]
pub struct MailBody {
    bytes: Vec<u8>,
    omitted_byte_count: usize,
}

impl MailBody {
    pub fn append_bytes(&mut self, bytes: &[u8]) {
        let length = bytes.len().min(MAX_BODY_BYTES - self.bytes.len());
        self.bytes.extend_from_slice(&bytes[..length]);
        self.omitted_byte_count += bytes.len() - length;
    }
}

/// The `sendmail` processes of a job.
#[derive(Default)]
pub struct MailSender {
    sessions: Vec<Session>,
    warning: Option<Failure>,
}

impl MailSender {
    /// Starts `sendmail`, unless `body` is empty. A failure is logged.
    pub fn send_mail(&mut self, body: MailBody, outcome: Outcome, job: &Job, log: &Log) {
        if let Some(config) = &job.mail
            && !body.bytes.is_empty()
            && (outcome != Outcome::Success || !config.is_failure_only)
        {
            match spawn_sendmail(&body, config, job) {
                Ok(session) => self.sessions.push(session),
                Err(error) => self.record_failure(Failure::new(format_os_error(&error)), job, log),
            }
        }
    }

    pub fn register_fds<'a>(&'a self, poll_set: &mut PollSet<'a>) {
        for session in &self.sessions {
            session.register_fds(poll_set);
        }
    }

    pub fn handle_events(&mut self, ready: &ReadySet, table: &ProcessTable, job: &Job, log: &Log) {
        self.sessions.retain(|session| !session.is_stuck());
        // `sendmail` may leave a process that delivers the message.
        let is_over =
            |session: &mut Session| session.handle_events(ready, Cleanup::Ignore, table, log);
        for session in Vec::from_iter(self.sessions.extract_if(.., is_over)) {
            let result = session.finish(log).result;
            match result.outcome {
                Outcome::Success => self.warning = None,
                _ => self.record_failure(result.reason, job, log),
            }
        }
    }

    /// Returns why the last mail could not be sent, until one is.
    pub fn get_warning(&self) -> Option<&Failure> {
        self.warning.as_ref()
    }

    fn record_failure(&mut self, mut failure: Failure, job: &Job, log: &Log) {
        failure.summary = format!("cannot mail the output: sendmail: {}", failure.summary);
        log.line(Level::Warning, format_args!("[{}] {failure}", job.name));
        self.warning = Some(failure);
    }

    pub fn cancel_mails(&mut self, table: &ProcessTable) {
        for session in &mut self.sessions {
            session.terminate(TerminationReason::Cancelled, table);
        }
    }

    pub fn is_idle(&self) -> bool {
        self.sessions.is_empty()
    }
}

fn spawn_sendmail(body: &MailBody, config: &MailConfig, job: &Job) -> io::Result<Session> {
    let mut command = create_command(&config.sendmail, job);
    // With `-i`, a line that is a single dot does not end the message.
    command
        .args(["-i", "-f", &config.sender])
        .args(&config.recipients);
    let mut launcher = Launcher::new(&command, job.user.clone())?;
    let message = create_input_file(&format_message(&list_headers(job, config), body))?;
    let label = format!("[{}] sendmail", job.name);
    let stdin = Some(message.as_fd());
    let mut session = Session::spawn(&mut launcher, Invocation::default(), stdin, None, &label)?;
    session.deadline = Some(Deadline::from_timeout(SENDMAIL_TIMEOUT));
    Ok(session)
}

/// Returns the last value that the job assigns to the variable `name`.
fn get_job_variable<'a>(job: &'a Job, name: &str) -> Option<&'a OsStr> {
    let variable = job.environment.iter().rfind(|(other, _)| other == name);
    variable.map(|(_, value)| value.as_os_str())
}

/// Returns the headers. The subject is `Cron <USER@HOST> COMMAND`, as filters for cron expect.
fn list_headers(job: &Job, config: &MailConfig) -> Vec<(&'static str, OsString)> {
    let user = get_job_variable(job, "LOGNAME").map(OsStr::to_owned);
    let user = user.or_else(|| std::env::var_os("LOGNAME"));
    let user = user.map_or_else(|| config.sender.clone(), escape_for_display);
    let host = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
    let command = job.spec.shell.as_ref().unwrap_or(&job.name);
    let subject = format!("Cron <{user}@{}> {command}", host.trim_end());
    let get_value = |name, default: &str| {
        get_job_variable(job, name)
            .unwrap_or(default.as_ref())
            .into()
    };
    vec![
        ("From", config.sender.clone().into()),
        ("To", config.recipients.join(", ").into()),
        ("Subject", subject.into()),
        ("MIME-Version", "1.0".into()),
        (
            "Content-Type",
            get_value("CONTENT_TYPE", "text/plain; charset=UTF-8"),
        ),
        (
            "Content-Transfer-Encoding",
            get_value("CONTENT_TRANSFER_ENCODING", "8bit"),
        ),
        ("Auto-Submitted", "auto-generated".into()),
    ]
}

/// Control characters in a header's value are escaped, so that it cannot start another header.
fn format_message(headers: &[(&str, OsString)], body: &MailBody) -> Vec<u8> {
    let mut message = Vec::new();
    for (name, value) in headers {
        let value = escape_for_display(value);
        let value = &value[..value.floor_char_boundary(MAX_HEADER_BYTES)];
        message.extend_from_slice(format!("{name}: {value}\n").as_bytes());
    }
    message.push(b'\n');
    message.extend_from_slice(&body.bytes);
    if !message.ends_with(b"\n") {
        message.push(b'\n');
    }
    if body.omitted_byte_count > 0 {
        let note = format!("[{} more bytes are in the log]\n", body.omitted_byte_count);
        message.extend_from_slice(note.as_bytes());
    }
    message
}

#[cfg(test)]
mod tests {
    use super::*;

    fn format_text(output: &[u8], subject: &str) -> String {
        let mut body = MailBody::default();
        body.append_bytes(output);
        String::from_utf8(format_message(&[("Subject", subject.into())], &body)).unwrap()
    }

    #[test]
    fn neither_subject_nor_output_can_add_a_header() {
        let message = format_text(b"Cc: c@example.org", "x\r\nBcc: d@example.org");
        let (headers, body) = message.split_once("\n\n").unwrap();
        assert_eq!(headers, r"Subject: x\r\nBcc: d@example.org");
        assert_eq!(body, "Cc: c@example.org\n");
    }

    #[test]
    fn long_output_is_truncated_with_a_note() {
        let message = format_text(&vec![b'x'; MAX_BODY_BYTES + 7], "subject");
        assert!(message.ends_with("x\n[7 more bytes are in the log]\n"));
    }
}

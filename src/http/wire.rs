//! HTTP/1.1 framing: one request and one response per connection, under a deadline.

use super::response::{Response, StatusCode};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::time::{Duration, Instant};

/// Time allowed for a whole request. [`MIN_BODY_BYTES_PER_SECOND`] extends it.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
/// Each received body byte extends the deadline, so that a large body needs only this rate.
const MIN_BODY_BYTES_PER_SECOND: u32 = 1 << 20;
const MAX_HEAD_BYTES: usize = 16 * 1024;
const MAX_HEADER_COUNT: usize = 100;
/// GitHub caps a webhook payload at 25 MB.
const MAX_BODY_BYTES: u64 = 25 << 20;
/// Maximum length of a chunk-size line, with its extensions.
const MAX_CHUNK_LINE_BYTES: u64 = 1024;

impl From<io::Error> for Response {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::WouldBlock | io::ErrorKind::TimedOut => Self::from_text(
                StatusCode::RequestTimeout,
                format_args!("send the whole request within {REQUEST_TIMEOUT:?}"),
            ),
            _ => Self::from_text(StatusCode::BadRequest, "the request is truncated"),
        }
    }
}

/// Request headers, with names in lower case.
pub struct Headers(pub Vec<(String, String)>);

impl Headers {
    /// Returns the value of each header called `name`, which must be in lower case.
    pub fn get_values(&self, name: &str) -> impl Iterator<Item = &str> {
        self.0
            .iter()
            .filter(move |(header_name, _)| header_name == name)
            .map(|(_, value)| value.as_str())
    }
}

/// A request whose head has been read.
pub struct Request<'a> {
    pub method: String,
    pub path: String,
    pub query: String,
    pub headers: Headers,
    expects_continue: bool,
    connection: BufReader<DeadlineStream<'a>>,
}

impl<'a> Request<'a> {
    fn read_head(stream: DeadlineStream<'a>) -> Result<Self, Response> {
        let mut connection = BufReader::with_capacity(MAX_HEAD_BYTES, stream);
        let mut bytes = Vec::new();
        while bytes.len() < MAX_HEAD_BYTES {
            let previous_length = bytes.len();
            let available = fill_buffer(&mut connection)?;
            bytes.extend(&available[..available.len().min(MAX_HEAD_BYTES - previous_length)]);
            let mut headers = [httparse::EMPTY_HEADER; MAX_HEADER_COUNT];
            let mut head = httparse::Request::new(&mut headers);
            let parsed = head
                .parse(&bytes)
                .map_err(|error| Response::from_text(StatusCode::BadRequest, error))?;
            let httparse::Status::Complete(head_length) = parsed else {
                connection.consume(bytes.len() - previous_length);
                continue;
            };
            connection.consume(head_length.saturating_sub(previous_length));
            let target = head.path.unwrap_or_default();
            let (path, query) = target.split_once('?').unwrap_or((target, ""));
            let copy_header = |header: &httparse::Header| {
                let value = String::from_utf8_lossy(header.value);
                (header.name.to_ascii_lowercase(), value.into_owned())
            };
            let headers = Headers(head.headers.iter().map(copy_header).collect());
            // RFC 9110, section 10.1.1: the expectation is ignored in an HTTP/1.0 request.
            let expects_continue = head.version == Some(1)
                && headers
                    .get_values("expect")
                    .any(|value| value.eq_ignore_ascii_case("100-continue"));
            return Ok(Self {
                method: head.method.unwrap_or_default().into(),
                path: path.into(),
                query: query.into(),
                headers,
                expects_continue,
                connection,
            });
        }
        Err(Response::from_text(
            StatusCode::HeadersTooLarge,
            format_args!("the headers exceed {MAX_HEAD_BYTES} bytes"),
        ))
    }

    /// Passes the decoded body to `consume` piece by piece, in constant memory.
    ///
    /// `100 Continue` is sent here, so a request that is rejected by its head transfers no body.
    pub fn stream_body(mut self, mut consume: impl FnMut(&[u8])) -> Result<(), Response> {
        let encodings: Vec<_> = self.headers.get_values("transfer-encoding").collect();
        let content_length = match encodings[..] {
            [] => Some(self.parse_content_length()?),
            [encoding] if encoding.eq_ignore_ascii_case("chunked") => None,
            _ => {
                let message = "the only supported Transfer-Encoding is chunked";
                return Err(Response::from_text(StatusCode::NotImplemented, message));
            }
        };
        if self.expects_continue {
            let stream = self.connection.get_mut();
            stream.write_all(b"HTTP/1.1 100 Continue\r\n\r\n")?;
        }
        match content_length {
            Some(byte_count) => self.stream_bytes(byte_count, &mut consume),
            None => self.stream_chunks(&mut consume),
        }
    }

    fn parse_content_length(&self) -> Result<u64, Response> {
        let value = self.headers.get_values("content-length").next();
        let Some(byte_count) = value.and_then(|value| value.parse().ok()) else {
            let message = "send a Content-Length or a chunked body";
            return Err(Response::from_text(StatusCode::LengthRequired, message));
        };
        check_body_size(byte_count)?;
        Ok(byte_count)
    }

    fn stream_chunks(&mut self, consume: &mut dyn FnMut(&[u8])) -> Result<(), Response> {
        let malformed = || Response::from_text(StatusCode::BadRequest, "malformed chunked body");
        let mut body_size = 0_u64;
        loop {
            let size_line = self.read_line()?;
            let Ok(httparse::Status::Complete((_, chunk_size))) =
                httparse::parse_chunk_size(&size_line)
            else {
                return Err(malformed());
            };
            // Trailer fields are discarded with the rest of the connection.
            if chunk_size == 0 {
                return Ok(());
            }
            body_size = body_size.saturating_add(chunk_size);
            check_body_size(body_size)?;
            self.stream_bytes(chunk_size, consume)?;
            if self.read_line()? != b"\r\n" {
                return Err(malformed());
            }
        }
    }

    fn read_line(&mut self) -> io::Result<Vec<u8>> {
        let mut line = Vec::new();
        let mut limited = (&mut self.connection).take(MAX_CHUNK_LINE_BYTES);
        limited.read_until(b'\n', &mut line)?;
        Ok(line)
    }

    fn stream_bytes(
        &mut self,
        mut remaining_bytes: u64,
        consume: &mut dyn FnMut(&[u8]),
    ) -> Result<(), Response> {
        while remaining_bytes > 0 {
            let available = fill_buffer(&mut self.connection)?;
            let length = remaining_bytes.min(available.len() as u64);
            consume(&available[..length as usize]);
            self.connection.consume(length as usize);
            self.connection.get_mut().deadline +=
                Duration::from_secs(length) / MIN_BODY_BYTES_PER_SECOND;
            remaining_bytes -= length;
        }
        Ok(())
    }
}

fn check_body_size(byte_count: u64) -> Result<(), Response> {
    if byte_count > MAX_BODY_BYTES {
        return Err(Response::from_text(
            StatusCode::ContentTooLarge,
            format_args!("the body exceeds {MAX_BODY_BYTES} bytes"),
        ));
    }
    Ok(())
}

/// Returns at least one byte. The end of the stream is an error.
fn fill_buffer(reader: &mut impl BufRead) -> io::Result<&[u8]> {
    match reader.fill_buf()? {
        [] => Err(io::ErrorKind::UnexpectedEof.into()),
        available => Ok(available),
    }
}

/// A connection whose reads and writes share one deadline.
struct DeadlineStream<'a> {
    stream: &'a TcpStream,
    deadline: Instant,
}

impl<'a> DeadlineStream<'a> {
    fn new(stream: &'a TcpStream) -> Self {
        let deadline = Instant::now() + REQUEST_TIMEOUT;
        Self { stream, deadline }
    }

    fn get_remaining_time(&self) -> io::Result<Duration> {
        match self.deadline.saturating_duration_since(Instant::now()) {
            Duration::ZERO => Err(io::ErrorKind::TimedOut.into()),
            remaining => Ok(remaining),
        }
    }
}

impl Read for DeadlineStream<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            self.stream
                .set_read_timeout(Some(self.get_remaining_time()?))?;
            match self.stream.read(buffer) {
                // `SA_RESTART` does not apply to a socket with a timeout.
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                result => return result,
            }
        }
    }
}

impl Write for DeadlineStream<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.stream
            .set_write_timeout(Some(self.get_remaining_time()?))?;
        self.stream.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Reads one request from `stream`, and writes the response that `handle_request` returns.
pub fn serve_connection(
    stream: &TcpStream,
    handle_request: impl FnOnce(Request) -> Result<Response, Response>,
) -> io::Result<()> {
    let request = Request::read_head(DeadlineStream::new(stream));
    let is_head = request
        .as_ref()
        .is_ok_and(|request| request.method == "HEAD");
    let (Ok(response) | Err(response)) = request.and_then(handle_request);
    let mut connection = DeadlineStream::new(stream);
    connection.write_all(response.serialize(!is_head).as_bytes())?;
    // Closing with unread input sends a reset, which can discard the response at the client.
    stream.shutdown(Shutdown::Write)?;
    io::copy(&mut connection, &mut io::sink()).map(drop)
}

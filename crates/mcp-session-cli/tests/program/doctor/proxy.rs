//! A reverse proxy whose behaviour a test writes, so that each test adds one fault to a sound server.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;

use crate::support::Remote;

/// Starts a proxy that gives each request to `handle`, and returns its URL.
pub(super) fn start(handle: impl Fn(Visit) + Send + Sync + 'static) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/mcp", listener.local_addr().unwrap());
    let handle = Arc::new(handle);
    std::thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let handle = handle.clone();
            std::thread::spawn(move || Visit::read(client).map(&*handle));
        }
    });
    url
}

/// The head of a request or a response.
pub(super) struct Head {
    pub(super) line: String,
    headers: Vec<(String, String)>,
}

impl Head {
    fn read(reader: &mut impl BufRead) -> Option<Self> {
        let lines = reader.lines().map_while(Result::ok);
        let mut lines = lines.take_while(|line| !line.is_empty());
        let line = lines.next()?;
        let header = |line: String| {
            let (name, value) = line.split_once(':')?;
            Some((name.to_lowercase(), value.trim().to_owned()))
        };
        let headers = lines.filter_map(header).collect();
        Some(Self { line, headers })
    }

    pub(super) fn get(&self, name: &str) -> Option<&str> {
        let found = self.headers.iter().find(|(it, _)| it == name);
        found.map(|(_, value)| value.as_str())
    }

    pub(super) fn remove(&mut self, name: &str) {
        self.headers.retain(|(it, _)| it != name);
    }

    pub(super) fn set(&mut self, name: &str, value: &str) {
        self.remove(name);
        self.headers.push((name.to_owned(), value.to_owned()));
    }

    pub(super) fn text(&self) -> String {
        let mut text = format!("{}\r\n", self.line);
        for (name, value) in &self.headers {
            text += &format!("{name}: {value}\r\n");
        }
        text + "\r\n"
    }
}

/// A request, and the connection that it came on.
pub(super) struct Visit {
    pub(super) head: Head,
    pub(super) body: String,
    client: TcpStream,
}

impl Visit {
    fn read(client: TcpStream) -> Option<Self> {
        let mut reader = BufReader::new(&client);
        let head = Head::read(&mut reader)?;
        let length = head
            .get("content-length")
            .map_or(0, |it| it.parse().unwrap());
        let mut body = String::new();
        reader.take(length).read_to_string(&mut body).ok()?;
        client.set_nodelay(true).ok()?;
        Some(Self { head, body, client })
    }

    pub(super) fn is(&self, method: &str) -> bool {
        self.head.line.starts_with(method)
    }

    pub(super) fn target(&self) -> &str {
        self.head.line.split(' ').nth(1).unwrap()
    }

    /// The proxy's own origin, as the client wrote it.
    pub(super) fn origin(&self) -> String {
        format!("http://{}", self.head.get("host").unwrap())
    }

    /// Sends the request on as HTTP/1.0, so that the response's body is not chunked.
    pub(super) fn forward(&self, server: &Remote) -> Answer {
        let address = server.url.split('/').nth(2).unwrap();
        let mut connection = TcpStream::connect(address).unwrap();
        let request = self.head.text().replacen("HTTP/1.1", "HTTP/1.0", 1) + &self.body;
        connection.write_all(request.as_bytes()).unwrap();
        let mut body = BufReader::new(connection);
        let head = Head::read(&mut body).unwrap();
        Answer { head, body }
    }

    /// Does what a sound proxy does.
    pub(super) fn pass_to(&self, server: &Remote) {
        self.relay(self.forward(server));
    }

    pub(super) fn relay(&self, mut answer: Answer) {
        self.write(&answer.head.text());
        let _ = std::io::copy(&mut answer.body, &mut &self.client);
    }

    /// Answers in the server's place. `status` may go on with lines of headers.
    pub(super) fn answer(&self, status: &str, body: &str) {
        let length = body.len();
        self.write(&format!(
            "HTTP/1.1 {status}\r\ncontent-length: {length}\r\n\r\n{body}"
        ));
    }

    pub(super) fn write(&self, text: &str) {
        let _ = (&self.client).write_all(text.as_bytes());
    }

    /// Waits until the client hangs up.
    pub(super) fn hold(&self) {
        let _ = (&self.client).read(&mut [0]);
    }
}

/// The server's response.
pub(super) struct Answer {
    pub(super) head: Head,
    body: BufReader<TcpStream>,
}

impl Answer {
    pub(super) fn is_stream(&self) -> bool {
        self.head.get("content-type") == Some("text/event-stream")
    }

    /// The body, once it has ended.
    pub(super) fn rest(&mut self) -> String {
        let mut rest = String::new();
        let _ = self.body.read_to_string(&mut rest);
        rest
    }

    /// The next event, with its blank line.
    pub(super) fn event(&mut self) -> Option<String> {
        let mut event = String::new();
        while !event.ends_with("\n\n") {
            if self.body.read_line(&mut event).ok()? == 0 {
                return None;
            }
        }
        Some(event)
    }
}

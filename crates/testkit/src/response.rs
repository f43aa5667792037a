//! Reads responses, whole or cut short.

use serde_json::Value;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Response {
    pub status: u16,
    pub headers: Vec<(String, String)>,
    /// As much as has arrived, without any chunk framing.
    pub body: String,
    /// Whether its framing says that it has ended.
    pub complete: bool,
    /// How many of the bytes belong to it.
    pub len: usize,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SseEvent {
    pub id: Option<String>,
    pub name: Option<String>,
    pub data: Option<String>,
    pub retry: Option<String>,
}

impl Response {
    /// The first final response in `bytes`, once its head is there.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let mut headers = [httparse::EMPTY_HEADER; 32];
        let mut head = httparse::Response::new(&mut headers);
        let httparse::Status::Complete(head_len) = head.parse(bytes).expect("a valid head") else {
            return None;
        };
        let (status, rest) = (head.code?, &bytes[head_len..]);
        if status == 100 {
            return Self::parse(rest).map(|next| Self {
                len: head_len + next.len,
                ..next
            });
        }
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        let headers = head
            .headers
            .iter()
            .map(|header| (header.name.to_lowercase(), text(header.value)))
            .collect();
        let response = Self {
            status,
            headers,
            body: String::new(),
            complete: false,
            len: 0,
        };
        let declared = response
            .header("content-length")
            .map(|len| len.parse().expect("a number"));
        let (body, used, complete) = match declared.or((status == 204).then_some(0)) {
            Some(len) => (rest[..rest.len().min(len)].to_vec(), len, rest.len() >= len),
            None if response.header("transfer-encoding") == Some("chunked") => unchunk(rest),
            None => (rest.to_vec(), rest.len(), false),
        };
        Some(Self {
            body: text(&body),
            complete,
            len: head_len + used,
            ..response
        })
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers
            .iter()
            .find(|(other, _)| other == name)
            .map(|(_, value)| value.as_str())
    }

    pub fn is_stream(&self) -> bool {
        self.header("content-type") == Some("text/event-stream")
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap_or_else(|error| panic!("{error} in {self:?}"))
    }

    /// The events that have arrived whole.
    pub fn events(&self) -> Vec<SseEvent> {
        let whole = self.body.rsplit_once("\n\n").map(|(whole, _)| whole);
        let event = |block: &str| {
            let field = |name: &str| {
                let value = block
                    .lines()
                    .find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))?;
                Some(value.strip_prefix(' ').unwrap_or(value).to_owned())
            };
            SseEvent {
                id: field("id"),
                name: field("event"),
                data: field("data"),
                retry: field("retry"),
            }
        };
        whole
            .into_iter()
            .flat_map(|whole| whole.split("\n\n"))
            .map(event)
            .collect()
    }

    /// The JSON-RPC messages, from a body in either form.
    pub fn messages(&self) -> Vec<Value> {
        if !self.is_stream() {
            return match self.json() {
                Value::Array(batch) => batch,
                one => vec![one],
            };
        }
        let events = self
            .events()
            .into_iter()
            .filter(|event| event.name.as_deref() != Some("endpoint"));
        let data = events
            .filter_map(|event| event.data)
            .filter(|data| !data.is_empty());
        data.map(|data| serde_json::from_str(&data).expect("JSON in an event"))
            .collect()
    }

    #[track_caller]
    pub fn last(&self) -> Value {
        self.messages()
            .pop()
            .unwrap_or_else(|| panic!("no message in {self:?}"))
    }

    /// What each progress notification counted, or each log message held.
    pub fn numbers(&self) -> Vec<u64> {
        let number = |message: &Value| {
            message["params"]["progress"]
                .as_f64()
                .map(|number| number as u64)
                .or(message["params"]["data"].as_u64())
        };
        self.messages().iter().filter_map(number).collect()
    }

    /// The `Last-Event-ID` that a client would now send.
    pub fn cursor(&self) -> Option<String> {
        self.events().into_iter().rev().find_map(|event| event.id)
    }

    /// Where an HTTP+SSE stream says to POST.
    pub fn endpoint(&self) -> Option<String> {
        self.events()
            .into_iter()
            .find(|event| event.name.as_deref() == Some("endpoint"))?
            .data
    }

    /// Checks the status of a refusal, and that its message names the cause.
    #[track_caller]
    pub fn assert_refused(&self, status: u16, cause: &str) {
        assert_eq!(self.status, status, "{self:?}");
        let error = &self.json()["error"];
        assert!(
            error["code"].is_i64()
                && error["message"]
                    .as_str()
                    .is_some_and(|text| text.contains(cause)),
            "{error}"
        );
        assert_eq!(self.header("mcp-session-id"), None);
    }
}

fn unchunk(bytes: &[u8]) -> (Vec<u8>, usize, bool) {
    let (mut body, mut at) = (Vec::new(), 0);
    while let httparse::Status::Complete((line, size)) =
        httparse::parse_chunk_size(&bytes[at..]).expect("a valid chunk")
    {
        let (start, end) = (at + line, at + line + size as usize);
        body.extend_from_slice(&bytes[start..end.min(bytes.len())]);
        let Some(after) = bytes.get(end..end + 2) else {
            break;
        };
        assert_eq!(after, b"\r\n");
        at = end + 2;
        if size == 0 {
            return (body, at, true);
        }
    }
    (body, bytes.len(), false)
}

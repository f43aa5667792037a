//! A strict reader of the server's HTTP responses and events, which shares no code with the product.

#[derive(Debug)]
pub(crate) enum Piece<'a> {
    Head(Head),
    Event {
        id: Option<&'a str>,
        name: Option<&'a str>,
        data: &'a str,
    },
    /// The response has ended. The text is its body, which is empty for an event stream.
    End(&'a str),
}

#[derive(Debug, Default)]
pub(crate) struct Head {
    pub(crate) status: u16,
    pub(crate) session: Option<String>,
    pub(crate) missed: u64,
    pub(crate) is_forgotten: bool,
    pub(crate) is_stream: bool,
}

/// Reads the responses on one connection.
#[derive(Default)]
pub(crate) struct Reader {
    input: Vec<u8>,
    state: State,
    events: Vec<u8>,
}

#[derive(Clone, Copy, Default)]
enum State {
    #[default]
    Head,
    Sized(usize),
    ChunkSize,
    /// This many bytes of the chunk are left, including the line break after it.
    Chunk(usize),
    UntilClose,
}

impl Reader {
    pub(crate) fn read(&mut self, bytes: &[u8], mut emit: impl FnMut(Piece<'_>)) {
        let mut input = std::mem::take(&mut self.input);
        input.extend_from_slice(bytes);
        let mut rest = &input[..];
        while let Some(used) = self.step(rest, &mut emit) {
            rest = &rest[used..];
        }
        input.drain(..input.len() - rest.len());
        self.input = input;
    }

    fn step(&mut self, input: &[u8], emit: &mut impl FnMut(Piece<'_>)) -> Option<usize> {
        let (used, next) = match self.state {
            State::Head => {
                let (used, head, body) = head(input)?;
                emit(Piece::Head(head));
                (used, body)
            }
            State::Sized(len) => {
                emit(Piece::End(
                    str::from_utf8(input.get(..len)?).expect("the body is not UTF-8"),
                ));
                (len, State::Head)
            }
            State::ChunkSize => match httparse::parse_chunk_size(input).expect("a broken chunk") {
                httparse::Status::Partial => return None,
                httparse::Status::Complete((used, 0)) => {
                    assert_eq!(input.get(used..used + 2)?, b"\r\n");
                    emit(Piece::End(""));
                    (used + 2, State::Head)
                }
                httparse::Status::Complete((used, len)) => (used, State::Chunk(len as usize + 2)),
            },
            State::Chunk(2) => {
                assert_eq!(input.get(..2)?, b"\r\n");
                (2, State::ChunkSize)
            }
            State::Chunk(left) => {
                let len = Some(input.len().min(left - 2)).filter(|&len| len > 0)?;
                self.read_events(&input[..len], emit);
                (len, State::Chunk(left - len))
            }
            State::UntilClose if input.is_empty() => return None,
            State::UntilClose => {
                self.read_events(input, emit);
                (input.len(), State::UntilClose)
            }
        };
        self.state = next;
        Some(used)
    }

    fn read_events(&mut self, bytes: &[u8], emit: &mut impl FnMut(Piece<'_>)) {
        let (mut start, old) = (0, self.events.len());
        self.events.extend_from_slice(bytes);
        for end in memchr::memchr_iter(b'\n', bytes).map(|at| old + at) {
            if self.events[start..end].ends_with(b"\n") {
                if let Some(piece) = event(&self.events[start..end]) {
                    emit(piece);
                }
                start = end + 1;
            }
        }
        self.events.drain(..start);
    }
}

/// The head's length, what it says, and how the body is delimited.
fn head(input: &[u8]) -> Option<(usize, Head, State)> {
    let mut headers = [httparse::EMPTY_HEADER; 16];
    let mut response = httparse::Response::new(&mut headers);
    let httparse::Status::Complete(used) = response.parse(input).expect("a broken head") else {
        return None;
    };
    let (mut head, mut body) = (
        Head {
            status: response.code?,
            ..Head::default()
        },
        None,
    );
    for header in response.headers {
        let value = || str::from_utf8(header.value).unwrap();
        match header.name {
            "content-length" => assert!(
                body.replace(State::Sized(value().parse().unwrap()))
                    .is_none()
            ),
            "transfer-encoding" => assert!(body.replace(State::ChunkSize).is_none()),
            "content-type" => head.is_stream = header.value == b"text/event-stream",
            "mcp-session-id" | "x-connection-id" => head.session = Some(value().into()),
            "mcp-replay-missed" if header.value == b"unknown" => head.is_forgotten = true,
            "mcp-replay-missed" => head.missed = value().parse().unwrap(),
            _ => {}
        }
    }
    let unframed = if head.is_stream {
        State::UntilClose
    } else {
        State::Sized(0)
    };
    Some((used, head, body.unwrap_or(unframed)))
}

/// Parses one event. It panics if a field is unknown or repeated.
fn event(block: &[u8]) -> Option<Piece<'_>> {
    assert_eq!(
        memchr::memchr(b'\r', block),
        None,
        "a carriage return ends a line for SSE"
    );
    let [mut id, mut name, mut data, mut retry] = [None; 4];
    let text = str::from_utf8(block).expect("an event is not UTF-8");
    for line in text
        .split_terminator('\n')
        .filter(|line| !line.starts_with(':'))
    {
        let (field, value) = line.split_once(':').expect("a line is not a field");
        let slot = match field {
            "id" => &mut id,
            "event" => &mut name,
            "data" => &mut data,
            "retry" => &mut retry,
            _ => panic!("an event has the field {field:?}"),
        };
        assert_eq!(
            slot.replace(value.strip_prefix(' ').unwrap_or(value)),
            None,
            "{field} stands twice"
        );
    }
    Some(Piece::Event {
        id,
        name,
        data: data?,
    })
}

//! Sends the doctor's requests: each on a new connection, with no cookies, within a budget.

use std::cell::{Cell, RefCell};
use std::time::Duration;

use http::{HeaderMap, Method};
use mcp_session_core::client::USER_AGENT;
use mcp_session_core::mask;
use mcp_session_driver::client::fetch::{self, Body, FetchError};
use mcp_session_driver::client::net::Connector;
use mcp_session_driver::oauth::perform;
use mcp_session_oauth::{Fetch, Fetched};
use mcp_session_tokio::Tokio;
use mcp_session_tokio::client::Error;
use tokio::time::{Instant, timeout_at};
use url::Url;

use super::finding::Evidence;
use super::reply::{Failure, Reply};
use super::request::Request;
use super::secrets::Secrets;

/// How long a reply may take. It allows for a server that starts on demand.
const REPLY_TIME: Duration = Duration::from_secs(10);
/// How long something may take that a server sends at once, such as the head of a stream.
pub(super) const PATIENCE: Duration = Duration::from_secs(4);
const CLEAN_UP_TIME: Duration = Duration::from_secs(3);
const MAX_REQUESTS: usize = 100;
const MAX_REDIRECTS: usize = 3;
/// How often a request is sent to find the replica that has its session.
const MAX_TRIES: usize = 6;

/// A redirect that the endpoint answered with.
pub(super) struct Redirect {
    pub(super) from: Url,
    pub(super) to: Url,
    /// Whether clients would repeat the request there. After 301, 302 or 303 they turn a POST into a GET.
    pub(super) keeps_method: bool,
    pub(super) evidence: Evidence,
}

pub(super) struct Probe {
    /// The user's headers.
    headers: Vec<(String, String)>,
    deadline: Cell<Instant>,
    sent: Cell<usize>,
    allowed: Cell<usize>,
    secrets: RefCell<Secrets>,
    redirects: RefCell<Vec<Redirect>>,
    /// The DELETE for each session that is still open.
    endings: RefCell<Vec<Request>>,
}

impl Probe {
    pub(super) fn new(url: &Url, headers: Vec<(String, String)>, deadline: Instant) -> Self {
        let mut secrets = Secrets::default();
        secrets.add_url(url);
        for (name, value) in &headers {
            secrets.add_header(name, value);
        }
        Self {
            headers,
            deadline: Cell::new(deadline),
            sent: Cell::new(0),
            allowed: Cell::new(MAX_REQUESTS),
            secrets: RefCell::new(secrets),
            redirects: RefCell::default(),
            endings: RefCell::default(),
        }
    }

    pub(super) fn deadline(&self) -> Instant {
        self.deadline.get()
    }

    /// The time after `wait`, or the deadline if that is sooner.
    pub(super) fn after(&self, wait: Duration) -> Instant {
        self.deadline().min(Instant::now() + wait)
    }

    /// When to give up on the response to a request that is sent now.
    pub(super) fn reply_deadline(&self) -> Instant {
        self.after(REPLY_TIME)
    }

    pub(super) fn has_user_headers(&self) -> bool {
        !self.headers.is_empty()
    }

    pub(super) fn requests_sent(&self) -> usize {
        self.sent.get()
    }

    pub(super) fn secrets(&self) -> Secrets {
        self.secrets.borrow().clone()
    }

    pub(super) fn take_redirects(&self) -> Vec<Redirect> {
        self.redirects.take()
    }

    /// Sends a request and reads its response.
    pub(super) async fn ask(&self, request: Request) -> Reply {
        let until = self.reply_deadline();
        self.open(request, until).await.finish(until).await
    }

    /// Like [`Self::ask`], but tries again while the session is denied, so that one fault does not hide others.
    pub(super) async fn ask_until_known(&self, request: Request) -> Reply {
        let until = self.reply_deadline();
        let reply = self.open_until_known(request, until).await;
        reply.finish(until).await
    }

    /// Like [`Self::open`], but tries again while the session is denied.
    pub(super) async fn open_until_known(&self, request: Request, until: Instant) -> Reply {
        for _ in 1..MAX_TRIES {
            let reply = self.open(request.clone(), until).await;
            if !reply.denies_session() || request.header("mcp-session-id").is_none() {
                return reply;
            }
        }
        self.open(request, until).await
    }

    /// Sends a request, and leaves an event stream unread. It follows only redirects that stay on the origin,
    /// since the user's headers go along.
    pub(super) async fn open(&self, mut request: Request, until: Instant) -> Reply {
        for _ in 0..MAX_REDIRECTS {
            let reply = self.send(request.clone(), until).await;
            let Some(to) = reply.location() else {
                return reply;
            };
            let keeps_method =
                request.method != Method::POST || matches!(reply.status(), Some(307 | 308));
            self.redirects.borrow_mut().push(Redirect {
                from: request.url.clone(),
                to: to.clone(),
                keeps_method,
                evidence: reply.evidence(),
            });
            if !keeps_method || to.origin() != request.url.origin() {
                return reply;
            }
            request.url = to;
        }
        self.send(request, until).await
    }

    async fn send(&self, request: Request, until: Instant) -> Reply {
        let started = Instant::now();
        if self.sent.get() >= self.allowed.get() || started >= until {
            return Reply::failed(request, Failure::NotSent);
        }
        self.sent.set(self.sent.get() + 1);
        self.secrets.borrow_mut().add_url(&request.url);
        let reply = match timeout_at(until, self.transmit(&request)).await {
            Ok(Ok(response)) => Reply::read(request, response, until).await,
            Ok(Err(error)) => Reply::failed(request, Failure::Transport(error)),
            Err(_) => Reply::failed(request, Failure::Silent(started.elapsed())),
        };
        self.remember(&reply);
        reply
    }

    async fn transmit(&self, request: &Request) -> Result<http::Response<Body>, FetchError> {
        let mut builder = http::Request::builder()
            .method(&request.method)
            .uri(request.url.as_str());
        for (name, value) in &request.headers {
            builder = builder.header(*name, value);
        }
        for (name, value) in &self.headers {
            if !request.anonymous && request.header(&name.to_ascii_lowercase()).is_none() {
                builder = builder.header(name, value);
            }
        }
        if builder
            .headers_ref()
            .is_some_and(|it| !it.contains_key("user-agent"))
        {
            builder = builder.header("user-agent", format!("{USER_AGENT} (doctor)"));
        }
        let body = request.message.as_ref().map(ToString::to_string);
        let request = builder
            .body(body.unwrap_or_default().into_bytes())
            .map_err(|error| Error::Invalid(error.to_string()))?;
        fetch::send(&Tokio::current(), &Connector::new(), request).await
    }

    /// Gets a document of OAuth discovery, without the user's headers, from an address that it may be at.
    pub(super) async fn fetch_document(&self, document: &Fetch) -> (Fetched, Evidence) {
        self.sent.set(self.sent.get() + 1);
        let (runtime, connector) = (Tokio::current(), Connector::new());
        let no_headers = HeaderMap::new();
        let fetching = perform(&runtime, &connector, document, &no_headers);
        let fetched = timeout_at(self.reply_deadline(), fetching).await;
        let fetched = fetched.unwrap_or_else(|_| Err(document.failed("no response in time")));
        let evidence = Evidence {
            request: format!("GET {}", mask::url(document.url().as_str())),
            reply: match &fetched {
                Ok(response) => response.status().to_string(),
                Err(error) => error.to_string(),
            },
        };
        (fetched, evidence)
    }

    /// Notes a reply's credentials, and the sessions that it opened or ended.
    fn remember(&self, reply: &Reply) {
        for (name, value) in reply.headers() {
            if matches!(name, "mcp-session-id" | "x-connection-id" | "set-cookie") {
                self.secrets.borrow_mut().add_header(name, value);
            }
        }
        let request = reply.request();
        let sent_id = request.header("mcp-session-id");
        if request.method == Method::DELETE && !reply.denies_session() {
            self.endings.borrow_mut().retain(|ending| {
                ending.url != request.url || ending.header("mcp-session-id") != sent_id
            });
        }
        // Some servers open a session even for a request that they refuse.
        let issued_id = reply.header("mcp-session-id");
        if let Some(id) = issued_id
            && issued_id != sent_id
        {
            let ending = Request::new(Method::DELETE, &request.url);
            self.end_later(ending.with("mcp-session-id", id));
        }
    }

    /// Keeps the DELETE that ends a session, for [`Self::end_sessions`].
    pub(super) fn end_later(&self, ending: Request) {
        self.secrets.borrow_mut().add_url(&ending.url);
        self.endings.borrow_mut().push(ending);
    }

    /// Ends every session that is still open, with time and requests of its own.
    pub(super) async fn end_sessions(&self) {
        self.deadline.set(Instant::now() + CLEAN_UP_TIME);
        self.allowed.set(self.sent.get() + MAX_REQUESTS / 2);
        // They go one at a time, so that the tries of each visit every replica of a round-robin balancer.
        for ending in self.endings.take() {
            self.ask_until_known(ending).await;
        }
    }
}

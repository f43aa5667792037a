//! The checks that need only a request's head, and so run before its body is read.

use super::accept::parameters_of;
use super::{Gate, Resolution, Upgrade, Upload, cors, origin};
use crate::server::http::Header;
use crate::server::{Caller, Reason, Refusal, RequestHead, Response};

/// Where a request goes after its head has passed.
#[derive(Debug)]
pub enum Screened {
    /// It is for the endpoint. The host says next who sent it.
    Endpoint(Unidentified),
    /// It is for some other path, which is the host's to answer. Only its `Host` and sizes have
    /// been checked.
    OtherPath(Upload),
    /// It is a browser's preflight, which carries no credentials. Send this.
    Preflight(Response),
}

/// A request for the endpoint whose head has passed the gate, and whose sender is not yet known.
///
/// Only screening makes one, so no request reaches the endpoint with its `Host` or `Origin`
/// unchecked.
#[derive(Debug)]
pub struct Unidentified {
    head: RequestHead,
    body_len: Option<usize>,
}

impl Unidentified {
    /// The head, for the host to authenticate.
    pub fn head(&self) -> &RequestHead {
        &self.head
    }

    /// Says who sent the request. Its body is read next.
    #[inline]
    pub fn identify(self, gate: &Gate, caller: Caller) -> Upload {
        Upload::for_endpoint(gate, self.head, self.body_len, caller)
    }

    /// Like [`Self::identify`], for a request that
    /// [wants a WebSocket](RequestHead::wants_websocket) from a host that serves them.
    pub fn upgrade(&self, caller: Caller) -> Result<Upgrade, Refusal> {
        Upgrade::check(&self.head, caller)
    }
}

impl Gate {
    /// Checks the path, `Host`, `Origin`, HTTP method, media type and any declared length.
    pub fn screen(&self, head: &RequestHead, body_len: Option<usize>) -> Result<Screened, Refusal> {
        if self.is_endpoint(head.path()) {
            return self.screen_routed(head, body_len);
        }
        // A page can send to another path from anywhere, but it can read the reply only through a
        // rebound name. So `Host` is checked here, and `Origin` is not.
        origin::check_host(&self.config, head)?;
        self.check_head_size(head)?;
        let mut upload = Upload::for_other_path(head.clone());
        upload.expect(self, body_len.unwrap_or(0))?;
        Ok(Screened::OtherPath(upload))
    }

    /// [`Self::screen`], for a request that the host's own router has sent to the endpoint.
    pub fn screen_routed(
        &self,
        head: &RequestHead,
        body_len: Option<usize>,
    ) -> Result<Screened, Refusal> {
        if let Some(name) = head.conflicting_header() {
            return Err(Reason::DuplicateHeader.because(format!(
                "the {name} header appears twice, with different values"
            )));
        }
        origin::check_host(&self.config, head)?;
        origin::check_origin(&self.config, head)?;
        self.check_head_size(head)?;
        match head.method() {
            "POST" => check_media_type(head)?,
            "GET" | "DELETE" => {}
            "OPTIONS" => return Ok(Screened::Preflight(cors::preflight(head))),
            _ => return Err(Refusal::unserved_method()),
        }
        let limit = self.config.limits.message_bytes;
        if body_len.is_some_and(|len| len > limit) && !self.is_worth_skimming(head) {
            return Err(Refusal::message_too_large(limit));
        }
        Ok(Screened::Endpoint(Unidentified {
            head: head.clone(),
            body_len,
        }))
    }

    /// The refusal for a path that is not the endpoint, and that the host does not serve either.
    pub fn no_such_path(&self) -> Refusal {
        Reason::Path.because(format!(
            "nothing is served here: the MCP endpoint is {}",
            self.config.paths.join(" or ")
        ))
    }

    /// Whether a body that is too large may be the answer to one of the server's own requests. If
    /// so, it is searched for its ID before it is refused.
    pub(super) fn is_worth_skimming(&self, head: &RequestHead) -> bool {
        // A client that waits for `100 Continue` is better off never sending the body.
        if head.method() != "POST" || head.lists(Header::Expect, "100-continue") {
            return false;
        }
        let resolution = Resolution::of(&self.config.carriers, head, None);
        resolution.is_ok_and(|resolution| resolution.session().is_some())
    }

    fn is_endpoint(&self, path: &str) -> bool {
        let path = path.trim_end_matches('/');
        self.config
            .paths
            .iter()
            .any(|known| known.trim_end_matches('/') == path || known == "*")
    }

    fn check_head_size(&self, head: &RequestHead) -> Result<(), Refusal> {
        let limit = self.config.limits.head_bytes;
        if head.text_len() > limit {
            return Err(Refusal::head_too_large(limit, head.target().len() > limit));
        }
        Ok(())
    }
}

/// A web page can POST other types, or none, without a preflight.
fn check_media_type(head: &RequestHead) -> Result<(), Refusal> {
    let value = head.get(Header::ContentType).unwrap_or_default();
    if parameters_of(value.as_bytes(), "application/json").is_none() {
        return Err(Reason::MediaType.because("Content-Type must be application/json"));
    }
    if head
        .list(Header::ContentEncoding)
        .any(|coding| !coding.eq_ignore_ascii_case(b"identity"))
    {
        return Err(Reason::MediaType
            .because("the body must not be compressed: send it without Content-Encoding"));
    }
    Ok(())
}

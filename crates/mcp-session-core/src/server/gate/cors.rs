//! Lets pages on allowed origins read our responses.

use super::{Gate, origin};
use crate::server::http::Header;
use crate::server::{Refusal, RequestHead, Response, ResponseHead};

const EXPOSED: &str =
    "Mcp-Session-Id, X-Connection-ID, Mcp-Replay-Missed, WWW-Authenticate, Retry-After";
const ALLOWED: &str = "Accept, Authorization, Content-Type, Last-Event-ID, Mcp-Method, Mcp-Name, \
                       Mcp-Protocol-Version, Mcp-Session-Id, X-Connection-ID";

/// The origin has passed, and `Mcp-Param-*` cannot be listed, so any header that it asks for is allowed.
pub(super) fn preflight(head: &RequestHead) -> Response {
    let allowed = match head.header("access-control-request-headers") {
        Some(asked) => format!("{ALLOWED}, {asked}"),
        None => ALLOWED.into(),
    };
    Response::new(204)
        .header("allow", "GET, POST, DELETE, OPTIONS")
        .header("access-control-allow-methods", "GET, POST, DELETE")
        .header("access-control-allow-headers", allowed)
        .header("access-control-max-age", "7200")
}

impl Gate {
    /// `response`, made readable by the page that sent `request` if its origin is allowed. A host that
    /// frames HTTP itself passes its own responses and preflights through this.
    pub fn reply_to(&self, request: &RequestHead, mut response: Response) -> Response {
        self.allow_origin(request, response.head_mut());
        response
    }

    /// The response for `refusal`, for a host that frames HTTP itself.
    pub fn refuse(&self, request: &RequestHead, refusal: &Refusal) -> Response {
        self.reply_to(request, refusal.response())
    }

    pub(in crate::server) fn allow_origin(
        &self,
        request: &RequestHead,
        response: &mut ResponseHead,
    ) {
        let Some(page) = request.get(Header::Origin) else {
            return;
        };
        if !origin::is_allowed(&self.config, page) {
            return;
        }
        if response
            .headers()
            .any(|(name, _)| name.eq_ignore_ascii_case("access-control-allow-origin"))
        {
            return;
        }
        response.add("access-control-allow-origin", page.to_owned());
        response.add("access-control-expose-headers", EXPOSED);
        response.add("vary", "Origin");
        // Only an origin that was named may spend the user's cookies.
        if origin::is_listed(&self.config, page) {
            response.add("access-control-allow-credentials", "true");
        }
    }
}

//! Turns an exchange into a `Response`, whose body is pulled as the runtime has room for it.

use std::future::poll_fn;
use std::rc::Rc;
use std::task::{Context, Poll};

use futures_util::{StreamExt, stream};
use mcp_session_core::server::{Admitted, ExchangeId, Output, ResponseHead};
use worker::wasm_bindgen::JsCast;
use worker::wasm_bindgen::closure::Closure;
use worker::{Request, Response, Result, web_sys};

use crate::host::Host;
use crate::platform;

/// Dropping it before its end counts as a disconnect, and so does the request's abort signal.
struct Exchange {
    host: Rc<Host>,
    id: ExchangeId,
    signal: web_sys::AbortSignal,
    _on_abort: Closure<dyn FnMut()>,
}

impl Host {
    pub(crate) async fn serve(
        self: &Rc<Self>,
        request: &Request,
        mut admitted: Admitted,
    ) -> Result<Response> {
        let exchange = match self.with(|endpoint, now| endpoint.handle_request(now, &mut admitted))
        {
            Ok(id) => Exchange::new(self.clone(), id, request.inner().signal()),
            Err(refusal) => return platform::refuse(&self.gate, admitted.parts().0, &refusal),
        };
        let head = poll_fn(|cx| exchange.poll_head(cx))
            .await
            .ok_or("the client has left")?;
        let body = stream::poll_fn(move |cx| exchange.poll_chunk(cx));
        match head.content_length() {
            Some(_) => platform::whole_response(&head, body.concat().await),
            None => platform::start_response(&head)?.from_stream(body.map(Ok::<_, worker::Error>)),
        }
    }

    fn disconnect(self: &Rc<Self>, id: ExchangeId) {
        self.with(|endpoint, now| endpoint.handle_disconnect(now, id));
        self.wake_reader(id);
    }
}

impl Exchange {
    fn new(host: Rc<Host>, id: ExchangeId, signal: web_sys::AbortSignal) -> Self {
        let aborted = host.clone();
        let on_abort = Closure::wrap_assert_unwind_safe(
            Box::new(move || aborted.disconnect(id)) as Box<dyn FnMut()>
        );
        signal.set_onabort(Some(on_abort.as_ref().unchecked_ref()));
        Self {
            host,
            id,
            signal,
            _on_abort: on_abort,
        }
    }

    fn poll(&self, cx: &Context<'_>, out: &mut Vec<u8>) -> Output {
        // The waker is stored first, because a poll can cause more output for its own exchange.
        self.host.wait_for_output(self.id, cx.waker());
        self.host
            .with(|endpoint, now| endpoint.poll_output(now, self.id, out))
    }

    fn poll_head(&self, cx: &Context<'_>) -> Poll<Option<ResponseHead>> {
        match self.poll(cx, &mut Vec::new()) {
            Output::Head(head) => Poll::Ready(Some(head)),
            Output::Pending => Poll::Pending,
            Output::More | Output::End => Poll::Ready(None),
        }
    }

    fn poll_chunk(&self, cx: &Context<'_>) -> Poll<Option<Vec<u8>>> {
        let mut chunk = Vec::new();
        match self.poll(cx, &mut chunk) {
            Output::Pending if chunk.is_empty() => Poll::Pending,
            Output::End if chunk.is_empty() => Poll::Ready(None),
            _ => Poll::Ready(Some(chunk)),
        }
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        self.signal.set_onabort(None);
        self.host.disconnect(self.id);
    }
}

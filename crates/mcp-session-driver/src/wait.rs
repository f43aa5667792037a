//! Two ways to wait. `futures-lite` has both, but would take a minimal server past its budget of
//! crates.

use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;

/// Lets the executor's other tasks run.
pub(crate) async fn yield_now() {
    let mut has_yielded = false;
    poll_fn(|cx| {
        if has_yielded {
            return Poll::Ready(());
        }
        has_yielded = true;
        cx.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}

/// Waits for `work`, or gives `None` if `stop` finishes first. `stop` is not polled if `work` is
/// ready at once.
pub(crate) async fn unless<T>(stop: impl Future, work: impl Future<Output = T>) -> Option<T> {
    let mut stop = pin!(stop);
    let mut work = pin!(work);
    poll_fn(|cx| match work.as_mut().poll(cx) {
        Poll::Ready(outcome) => Poll::Ready(Some(outcome)),
        Poll::Pending => stop.as_mut().poll(cx).map(|_| None),
    })
    .await
}

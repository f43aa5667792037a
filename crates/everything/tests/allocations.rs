//! What a small call and an event allocate in steady state, counted on the server's one thread.

#![allow(unsafe_code, reason = "an allocator cannot be written without it")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicUsize, Ordering};

use everything::Runtime;
use mcp_session_driver::{Reply, Server, Tool, bind};
use serde::de::IgnoredAny;
use serde_json::json;
use testkit::{Request, Site, rpc};

static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);
thread_local!(static IS_SERVER: Cell<bool> = const { Cell::new(false) });

struct Counting;

// SAFETY: every request goes to the system's allocator unchanged. The default `realloc` calls `alloc`.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(IS_SERVER.get().into(), Ordering::Relaxed);
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn a_small_call_allocates_five_times_and_an_event_next_to_never() {
    // These tools allocate nothing of their own.
    let open = Tool::new("constant", "", json!({ "type": "object" }));
    let checked = Tool::new(
        "checked",
        "",
        json!({ "properties": { "a": { "type": "array" } } }),
    );
    let constant = async |_, _: IgnoredAny| Ok(Reply::text("ok"));
    let router = everything::router()
        .tool(open, constant)
        .tool(checked, constant);
    let builder = Server::builder(everything::config(), router);
    #[cfg(feature = "tasks")]
    let builder = builder.tasks(mcp_session_driver::TaskSettings::default());
    let server = builder.build();
    let listener = bind("127.0.0.1:0").unwrap();
    let site = Site(listener.local_addr().unwrap());
    std::thread::spawn(move || {
        IS_SERVER.set(true);
        Runtime::Tokio.serve(NonZeroUsize::MIN, listener, server)
    });
    let (session, mut wire) = (site.open(), site.connect());
    // The median leaves out the first calls, which fill the pools, and any that a timer falls into.
    let mut median = |request: Request, rounds: usize| {
        let mut counts = Vec::from_iter((0..rounds).map(|_| {
            let before = ALLOCATIONS.load(Ordering::Relaxed);
            wire.send(&request.bytes());
            assert!(wire.whole().last()["result"].is_object());
            ALLOCATIONS.load(Ordering::Relaxed) - before
        }));
        *counts.select_nth_unstable(rounds / 2).1
    };
    let (small, events) = (
        rpc::call(1, "constant", json!({ "a": [1] })),
        rpc::call(1, "count", json!({ "n": 2000 })),
    );
    // The text and its shared owner, the admitted request, the message, and the handler's future.
    assert_eq!(median(Request::stateless(&small), 51), 5);
    assert_eq!(median(Request::post(&small).session(&session), 51), 5);
    assert_eq!(median(testkit::tasks::declaring(small.clone()), 51), 5);
    // The validator adds an index of the arguments, which grows once, and three lists to build it.
    let checked = rpc::call(1, "checked", json!({ "a": [1] }));
    let count = median(Request::stateless(&checked), 51);
    assert!(count <= 10, "{count}");
    for request in [
        Request::stateless(&events),
        Request::post(&events).session(&session),
    ] {
        let per_event = median(request, 3) as f64 / 2000.0;
        assert!(per_event < 2.0, "{per_event}");
        println!("{per_event} allocations an event");
    }
}

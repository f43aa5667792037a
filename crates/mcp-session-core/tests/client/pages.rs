//! Gathering the pages of a list.

use crate::wire::*;

/// Lists everything from a server that gives `page(cursor)`.
fn list(max_bytes: usize, page: impl Fn(Option<&str>) -> Value) -> Result<Value, Error> {
    let mut wire = Wire::session(config(|_| ()));
    let mut listing = Listing::new("tools/list", max_bytes);
    while let Some(request) = listing.next_request() {
        wire.client.call(request, wire.now);
        let post = wire.expect("tools/list");
        wire.answer(&post, page(post.body["params"]["cursor"].as_str()));
        let Some(Output::Finished(_, outcome)) = wire.outputs.pop() else {
            panic!("the page has not arrived")
        };
        listing.push(outcome?)?;
    }
    Ok(listing.finish().parse().unwrap())
}

#[test]
fn all_pages_become_one_result() {
    let all = list(1000, |cursor| match cursor {
        None => json!({"tools": [1, 2], "nextCursor": "", "ttlMs": 5}),
        Some("") => json!({"tools": [], "nextCursor": "c"}),
        Some(_) => json!({"tools": [3], "nextCursor": null}),
    });
    assert_eq!(all, Ok(json!({"tools": [1, 2, 3], "ttlMs": 5})));
}

#[test]
fn a_cursor_that_repeats_ends_the_list_with_each_item_once() {
    let ignores_cursors = list(1000, |_| json!({"tools": [1], "nextCursor": "a"}));
    assert_eq!(ignores_cursors, Ok(json!({"tools": [1]})));
    let goes_round = list(1000, |cursor| match cursor {
        None => json!({"tools": [1], "nextCursor": "a"}),
        Some("a") => json!({"tools": [2], "nextCursor": "b"}),
        Some(_) => json!({"tools": [3], "nextCursor": "a"}),
    });
    assert_eq!(goes_round, Ok(json!({"tools": [1, 2, 3]})));
}

#[test]
fn an_endless_list_is_an_error() {
    let endless = list(
        1000,
        |cursor| json!({"tools": [], "nextCursor": format!("{}x", cursor.unwrap_or_default())}),
    );
    assert!(matches!(endless, Err(Error::BadReply(_))));
}

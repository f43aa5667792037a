//! A session file in which a byte has changed.

use testkit::rpc::{self, text_of};

use crate::node::{Node, count};

#[test]
fn a_changed_byte_loses_only_its_session_even_after_a_later_crash() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("sessions");
    let mut node = Node::start(0, &["--store", path.to_str().unwrap()]);
    let damaged = node.site.open();
    let sound = node.site.open();
    node.site.post(&damaged, &count(1, 77, 0));
    node.signal("TERM");
    node.await_exit();

    let mut bytes = std::fs::read(&path).unwrap();
    for at in 0..bytes.len() {
        if bytes[at..].starts_with(b"counted 77") {
            bytes[at] ^= 1;
        }
    }
    std::fs::write(&path, bytes).unwrap();
    // Each restart but the first is a crash.
    for _ in 0..3 {
        node.restart();
        let refused = node.site.post(&damaged, &rpc::ping(2));
        refused.assert_refused(404, "corrupt");
        let counted = node.site.post(&sound, &count(3, 2, 0));
        assert_eq!(text_of(&counted.last()), "counted 2");
    }
}

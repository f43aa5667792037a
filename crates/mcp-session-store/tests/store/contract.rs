//! What the `Store` trait promises, checked against each store.

use std::time::Duration;

use mcp_session_driver::store::{Claim, Edit, Key, Store, Verdict, Write};
use mcp_session_std::block_on;
use mcp_session_store::FileStore;
use testkit::eventually;

pub(crate) const HOUR: Duration = Duration::from_secs(3600);

pub(crate) fn write(key: u128, token: u64, sequence: u64, edit: Edit) -> Write {
    Write {
        key: Key(key),
        token,
        sequence,
        edit,
        keep_for: Some(HOUR),
        release: false,
    }
}

pub(crate) fn create(key: u128, bytes: &[u8]) -> Write {
    write(key, 0, 1, Edit::Replace(bytes.into()))
}

pub(crate) fn commit<const N: usize>(store: &impl Store, writes: [Write; N]) -> Vec<Verdict> {
    block_on(store.commit(writes.into())).unwrap()
}

pub(crate) fn claim(store: &impl Store, key: u128) -> Claim {
    block_on(store.claim(vec![Key(key)])).unwrap().remove(0)
}

#[track_caller]
pub(crate) fn granted(store: &impl Store, key: u128) -> (u64, u64, Vec<u8>) {
    match claim(store, key) {
        Claim::Granted {
            token,
            sequence,
            bytes,
        } => (token, sequence, bytes),
        other => panic!("{other:?}"),
    }
}

/// `open` gives the store as a new process would find it.
pub(crate) fn keeps_the_contract<S: Store>(open: impl Fn() -> S) {
    use Verdict::{Fenced, Stored};
    let store = open();
    assert!(!block_on(store.renew()).unwrap().lapsed);
    assert_eq!(claim(&store, 1), Claim::Absent);

    // Each write stands or falls alone, and a retry changes nothing.
    let append = |key, sequence, bytes: &[u8]| write(key, 0, sequence, Edit::Append(bytes.into()));
    assert_eq!(
        commit(
            &store,
            [create(1, b"a"), append(9, 2, b"?"), create(2, b"old")]
        ),
        [Stored, Fenced, Stored]
    );
    for _ in 0..2 {
        assert_eq!(
            commit(
                &store,
                [
                    append(1, 2, b"\0\xff"),
                    write(2, 0, 2, Edit::Replace(b"new".into()))
                ]
            ),
            [Stored; 2]
        );
    }
    assert_eq!(
        commit(&store, [create(1, b"late"), append(2, 4, b"gap")]),
        [Stored, Fenced]
    );
    assert_eq!(
        (granted(&store, 1).2, granted(&store, 2).2),
        (b"a\0\xff".into(), b"new".into())
    );

    // A deleted session stays deleted.
    for _ in 0..2 {
        assert_eq!(commit(&store, [write(2, 0, 3, Edit::Delete)]), [Stored]);
    }
    assert_eq!(
        (commit(&store, [append(2, 4, b"?")]), claim(&store, 2)),
        (vec![Fenced], Claim::Absent)
    );

    // A session expires, unless a write extends its life.
    let brief = Some(Duration::from_millis(1));
    let unchanged = Write {
        keep_for: None,
        ..write(3, 0, 2, Edit::Keep)
    };
    assert_eq!(
        commit(
            &store,
            [
                create(3, b"lasts"),
                Write {
                    keep_for: brief,
                    ..create(4, b"goes")
                }
            ]
        ),
        [Stored; 2]
    );
    assert_eq!(commit(&store, [unchanged]), [Stored]);
    eventually(|| claim(&store, 4) == Claim::Absent);
    assert_eq!(granted(&store, 3).2, b"lasts");

    // Many sessions and many bytes fit in one commit.
    let large = vec![7; 8 << 20];
    let many = (100..1100).map(|key| create(key, if key == 700 { &large } else { b"small" }));
    assert_eq!(
        block_on(store.commit(many.collect())).unwrap(),
        [Stored; 1000]
    );
    assert!(granted(&store, 700).2 == large);

    // What was released is there for the next process at once, under a token that fences the old one.
    let release = Write {
        release: true,
        ..append(1, 3, b"z")
    };
    for _ in 0..2 {
        assert_eq!(commit(&store, [release.clone()]), [Stored]);
    }
    let state_key = store.state_key();
    drop(store);
    let store = open();
    block_on(store.renew()).unwrap();
    let (token, sequence, bytes) = granted(&store, 1);
    assert_eq!(
        (sequence, &bytes[..], store.state_key().0),
        (3, &b"a\0\xffz"[..], state_key.0)
    );
    assert_eq!(commit(&store, [write(1, token, 4, Edit::Keep)]), [Stored]);
    assert_eq!(commit(&store, [append(1, 5, b"?")]), [Fenced]);
    assert_eq!(commit(&store, [create(1, b"?")]), [Fenced]);
}

#[test]
fn a_file_keeps_the_contract() {
    let folder = tempfile::tempdir().unwrap();
    keeps_the_contract(|| FileStore::open(folder.path().join("sessions")).unwrap());
}

#[test]
fn a_file_serves_one_process_and_is_its_owners_alone() {
    let folder = tempfile::tempdir().unwrap();
    let (path, notes) = (
        folder.path().join("sessions"),
        folder.path().join("notes.txt"),
    );
    let _store = FileStore::open(&path).unwrap();
    assert!(
        FileStore::open(&path)
            .unwrap_err()
            .to_string()
            .contains("is in use")
    );
    #[cfg(unix)]
    assert_eq!(
        std::os::unix::fs::MetadataExt::mode(&path.metadata().unwrap()) & 0o777,
        0o600
    );

    std::fs::write(&notes, "not a store").unwrap();
    assert!(
        FileStore::open(&notes)
            .unwrap_err()
            .to_string()
            .contains("notes.txt")
    );
    assert_eq!(std::fs::read_to_string(&notes).unwrap(), "not a store");
}

#[test]
fn a_full_file_drops_what_would_expire_soonest() {
    let folder = tempfile::tempdir().unwrap();
    let store = FileStore::with_capacity(folder.path().join("sessions"), 2).unwrap();
    commit(
        &store,
        [2, 1, 3].map(|hours| Write {
            keep_for: Some(HOUR * hours),
            ..create(hours.into(), b"x")
        }),
    );
    block_on(store.renew()).unwrap();
    assert_eq!(
        [1, 2, 3].map(|key| claim(&store, key) == Claim::Absent),
        [true, false, false]
    );
}

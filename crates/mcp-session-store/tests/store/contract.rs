//! What the `Store` trait promises, checked against each store.

use std::sync::Arc;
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

/// Offers the writes once.
fn offer(store: &impl Store, writes: &[Write]) -> Vec<Verdict> {
    block_on(store.commit(writes.into())).unwrap()
}

/// Offers each write until it has its final verdict.
pub(crate) fn commit(store: &impl Store, writes: impl IntoIterator<Item = Write>) -> Vec<Verdict> {
    let writes = Vec::from_iter(writes);
    let mut verdicts = offer(store, &writes);
    for (write, verdict) in writes.into_iter().zip(&mut verdicts) {
        let again: Arc<[Write]> = [write].into();
        while *verdict == Verdict::Partial {
            *verdict = block_on(store.commit(again.clone())).unwrap()[0];
        }
    }
    verdicts
}

fn claim_once(store: &impl Store, key: u128) -> Claim {
    block_on(store.claim(vec![Key(key)])).unwrap().remove(0)
}

pub(crate) fn claim(store: &impl Store, key: u128) -> Claim {
    let mut claims = std::iter::repeat_with(|| claim_once(store, key));
    claims.find(|claim| *claim != Claim::Partial).unwrap()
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
    assert_eq!(commit(&store, many), [Stored; 1000]);
    assert!(granted(&store, 700).2 == large);

    takes_large_writes_in_parts(&store);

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

/// A large write holds up no other, and changes nothing until the store has all of it.
fn takes_large_writes_in_parts(store: &impl Store) {
    use Verdict::{Partial, Stored};
    let large = |seed: u32| Vec::from_iter((seed..seed + (2 << 20)).map(|n| (n % 251) as u8));
    let first = create(10, &large(0));
    assert_eq!(
        offer(store, &[first.clone(), create(11, b"small")]),
        [Partial, Stored]
    );
    assert_eq!(commit(store, [first]), [Stored]);
    assert_eq!(claim_once(store, 10), Claim::Partial);
    assert!(granted(store, 10).2 == large(0));

    // These are never finished, as if their node had crashed.
    for edit in [Edit::Append(large(1)), Edit::Replace(large(2))] {
        let unfinished = [write(10, 0, 2, edit)];
        assert_eq!(offer(store, &unfinished), [Partial]);
        assert_eq!(offer(store, &unfinished), [Partial]);
        assert!(granted(store, 10).2 == large(0));
        assert_eq!(commit(store, [write(10, 0, 1, Edit::Keep)]), [Stored]);
    }
    let append = write(10, 0, 2, Edit::Append(b"end".into()));
    assert_eq!(commit(store, [append]), [Stored]);
    assert!(granted(store, 10).2 == [&large(0)[..], b"end"].concat());

    for sequence in [3, 5] {
        let replace = write(10, 0, sequence, Edit::Replace(large(3)));
        let append = write(10, 0, sequence + 1, Edit::Append(large(4)));
        assert_eq!(commit(store, [replace]), [Stored]);
        assert_eq!(commit(store, [append]), [Stored]);
        assert!(granted(store, 10).2 == [large(3), large(4)].concat());
    }
    let replace = write(10, 0, 7, Edit::Replace(b"small".into()));
    assert_eq!(commit(store, [replace]), [Stored]);
    assert_eq!(granted(store, 10).2, b"small");

    assert_eq!(offer(store, &[create(12, &large(5))]), [Partial]);
    assert_eq!(claim(store, 12), Claim::Absent);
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

#[test]
fn a_file_gives_back_the_space_of_a_session_that_is_deleted() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("sessions");
    let store = FileStore::open(&path).unwrap();
    // The second is written last, so that the file cannot simply be cut short.
    commit(&store, [create(1, &vec![7; 24 << 20])]);
    commit(&store, [create(2, &vec![8; 100_000])]);
    assert!(path.metadata().unwrap().len() > 24 << 20);
    commit(&store, [write(1, 0, 2, Edit::Delete)]);
    block_on(store.renew()).unwrap();
    assert!(path.metadata().unwrap().len() < 2 << 20);
    assert!(granted(&store, 2).2 == vec![8; 100_000]);
}

#[test]
fn a_file_that_cannot_be_opened_is_left_alone_with_advice() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("sessions");
    let store = FileStore::open(&path).unwrap();
    commit(&store, [create(1, b"a marker")]);
    commit(&store, [create(2, b"later")]);
    let mut after_a_crash = std::fs::read(&path).unwrap();
    drop(store);
    for at in 0..after_a_crash.len() {
        if after_a_crash[at..].starts_with(b"a marker") {
            after_a_crash[at] ^= 1;
        }
    }
    let closed = std::fs::read(&path).unwrap();
    let mut zeroed = closed.clone();
    zeroed[4096..].fill(0);
    for bytes in [&after_a_crash[..], &closed[..closed.len() / 2], &zeroed] {
        std::fs::write(&path, bytes).unwrap();
        let error = FileStore::open(&path).unwrap_err().to_string();
        assert!(error.contains("move it away"), "{error}");
        assert!(std::fs::read(&path).unwrap() == bytes, "{error}");
    }
}

//! Header values that a stack has added more than once.

/// Each value that `joined` could be two or more copies of, shortest first.
///
/// A proxy or an HTTP library that is given a header twice may join the copies with a comma. The
/// value can have commas of its own, so `a,b, a,b` is two copies of `a,b`.
pub(crate) fn copied_values(joined: &str) -> impl Iterator<Item = &str> {
    /// Each comma that is tried costs a pass over `joined`.
    const MAX_COMMAS: usize = 16;
    memchr::memchr_iter(b',', joined.as_bytes())
        .take(MAX_COMMAS)
        .map(|comma| joined[..comma].trim_ascii_end())
        .filter(move |value| is_copies_of(joined, value))
}

/// `value` itself, or one copy if it is several.
pub(crate) fn one_copy(value: &str) -> &str {
    copied_values(value).next().unwrap_or(value)
}

fn is_copies_of(joined: &str, value: &str) -> bool {
    let mut rest = joined;
    while let Some(after) = rest.strip_prefix(value) {
        match after.trim_ascii_start().strip_prefix(',') {
            Some(next) => rest = next.trim_ascii_start(),
            None => return after.is_empty(),
        }
    }
    false
}

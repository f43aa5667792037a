//! Splits a body into the data of its server-sent events.

use anyhow::Result;

#[derive(Default)]
pub struct Events {
    /// Bytes of the body that are not yet a whole line. The caller appends to it.
    pub input: Vec<u8>,
    /// How much of `input` is known to hold no line end, which keeps a long line linear.
    searched: usize,
    data: Vec<u8>,
    /// While this is set, it collects every event's ID.
    pub ids: Option<Vec<String>>,
}

impl Events {
    /// Passes on the data of each whole event, except the empty ones that only prime a cursor.
    pub fn drain(&mut self, mut each: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        let mut start = 0;
        for end in
            memchr::memchr_iter(b'\n', &self.input[self.searched..]).map(|at| at + self.searched)
        {
            let line = &self.input[start..end];
            let line = line.strip_suffix(b"\r").unwrap_or(line);
            start = end + 1;
            if let Some(data) = line.strip_prefix(b"data:") {
                self.data.extend_from_slice(data);
                self.data.push(b'\n');
            } else if let (Some(ids), Some(id)) = (&mut self.ids, line.strip_prefix(b"id:")) {
                ids.push(str::from_utf8(id)?.trim().into());
            } else if line.is_empty() {
                match self.data.trim_ascii() {
                    [] => {}
                    data => each(data)?,
                }
                self.data.clear();
            }
        }
        self.input.drain(..start);
        self.searched = self.input.len();
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::Events;

    #[test]
    fn events_are_the_same_however_the_body_is_split() {
        let body = b": hello\n\nid: 0\ndata:\n\nevent: message\r\ndata: 1\r\n\r\ndata:2\ndata:3\n\ndata: cut";
        for size in 1..=body.len() {
            let (mut events, mut seen) = (Events::default(), Vec::new());
            for piece in body.chunks(size) {
                events.input.extend(piece);
                let collect = |data: &[u8]| {
                    seen.push(String::from_utf8(data.into())?);
                    Ok(())
                };
                events.drain(collect).unwrap();
            }
            assert_eq!(seen, ["1", "2\n3"]);
        }
    }
}

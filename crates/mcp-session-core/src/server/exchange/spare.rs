//! The buffers of finished JSON replies, which are used again so that a call in steady state allocates none.

const MAX_COUNT: usize = 64;
const MAX_CAPACITY: usize = 4 << 20;

#[derive(Default)]
pub(crate) struct SpareBuffers {
    buffers: Vec<Vec<u8>>,
    capacity: usize,
}

impl SpareBuffers {
    pub(super) fn take(&mut self) -> Vec<u8> {
        let buffer = self.buffers.pop().unwrap_or_default();
        self.capacity -= buffer.capacity();
        buffer
    }

    pub(super) fn put(&mut self, mut buffer: Vec<u8>) {
        let capacity = self.capacity + buffer.capacity();
        if buffer.capacity() > 0 && capacity <= MAX_CAPACITY && self.buffers.len() < MAX_COUNT {
            buffer.clear();
            self.capacity = capacity;
            self.buffers.push(buffer);
        }
    }
}

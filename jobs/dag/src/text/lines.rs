//! Cutting a split's bytes into lines, however they arrive.

pub const MAX_LINE_BYTES: usize = 1 << 20;

/// A line without its line end, or `None` if it was longer than the limit.
pub type Line<'a> = Option<&'a [u8]>;

/// Tells where lines end. For a format with quotes, that is not at every line feed.
pub trait Framing {
    /// The position of the next byte that ends one. It is shown each byte once, in order.
    fn next_end(&mut self, bytes: &[u8]) -> Option<usize>;
}

pub struct LineFeeds;

impl Framing for LineFeeds {
    fn next_end(&mut self, bytes: &[u8]) -> Option<usize> {
        memchr::memchr(b'\n', bytes)
    }
}

pub struct Lines<F> {
    pub framing: F,
    /// Where the next byte that is fed lies in the file.
    offset: u64,
    /// Lines that begin here or later are another split's.
    end: u64,
    /// The line that is under way: its offset, or `None` if it is another split's.
    begun_at: Option<u64>,
    /// What has been fed of it, up to just past the limit.
    begun: Vec<u8>,
}

impl<F: Framing> Lines<F> {
    pub fn new(own: std::ops::Range<u64>, begins_mid_line: bool, framing: F) -> Self {
        Self {
            framing,
            offset: own.start,
            end: own.end,
            begun_at: (!begins_mid_line).then_some(own.start),
            begun: Vec::new(),
        }
    }

    /// Where the line begins that the next bytes belong to, unless that is another split's.
    pub fn begun_at(&self) -> Option<u64> {
        self.begun_at
    }

    /// Whether a line of this split has begun and not ended.
    pub fn is_mid_line(&self) -> bool {
        self.begun_at.is_some_and(|at| at < self.offset)
    }

    /// Calls `each` with the offset and bytes of every line of this split that `bytes` complete.
    pub fn feed(&mut self, bytes: &[u8], mut each: impl FnMut(u64, Line)) {
        let mut start = 0;
        while let Some(length) = self.framing.next_end(&bytes[start..]) {
            self.end_line(&bytes[start..start + length], &mut each);
            start += length + 1;
            self.begun_at = Some(self.offset + start as u64).filter(|next| *next < self.end);
        }
        self.keep(&bytes[start..]);
        self.offset += bytes.len() as u64;
        // At once, since it may have no end.
        if self.begun.len() > MAX_LINE_BYTES {
            self.finish(each);
        }
    }

    /// Ends the last line, for a file that has no line end after it.
    pub fn finish(&mut self, mut each: impl FnMut(u64, Line)) {
        if self.is_mid_line() {
            self.end_line(&[], &mut each);
            self.begun_at = None;
        }
    }

    fn keep(&mut self, part: &[u8]) {
        let room = (MAX_LINE_BYTES + 1).saturating_sub(self.begun.len());
        self.begun.extend_from_slice(&part[..part.len().min(room)]);
    }

    fn end_line(&mut self, last_part: &[u8], each: &mut impl FnMut(u64, Line)) {
        if let Some(offset) = self.begun_at {
            let line = if self.begun.is_empty() {
                last_part
            } else {
                self.keep(last_part);
                &self.begun
            };
            each(
                offset,
                (line.len() <= MAX_LINE_BYTES).then(|| line.strip_suffix(b"\r").unwrap_or(line)),
            );
        }
        self.begun.clear();
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, sample::select};

    use super::*;

    /// Reads `text` as splits of the given lengths, each fed in chunks of `chunk` bytes.
    fn read(text: &[u8], lengths: &[usize], chunk: usize) -> Vec<(u64, Option<Vec<u8>>)> {
        let (mut found, mut start) = (Vec::new(), 0);
        let mut each = |offset, line: Line| found.push((offset, line.map(<[u8]>::to_vec)));
        for length in lengths.iter().cycle() {
            let end = text.len().min(start + length);
            if start == end {
                break;
            }
            let mut lines = Lines::new(
                start as u64..end as u64,
                start > 0 && text[start - 1] != b'\n',
                LineFeeds,
            );
            text[start..end].chunks(chunk).for_each(|bytes| lines.feed(bytes, &mut each));
            let mut overrun = text[end..].chunks(chunk);
            while let Some(bytes) = overrun.next().filter(|_| lines.is_mid_line()) {
                lines.feed(bytes, &mut each);
            }
            lines.finish(&mut each);
            start = end;
        }
        found
    }

    #[test]
    fn a_line_over_the_limit_is_reported_once_and_its_neighbours_are_kept() {
        let text = ["a\n", &"x".repeat(MAX_LINE_BYTES + 1), "\nb"].concat();
        let expected =
            [(0, Some(b"a".to_vec())), (2, None), (text.len() as u64 - 1, Some(b"b".to_vec()))];
        assert_eq!(read(text.as_bytes(), &[300_000], 70_000), expected);
        assert_eq!(read(text.as_bytes(), &[text.len()], text.len()), expected);
    }

    proptest! {
        #[test]
        fn where_a_file_is_cut_never_changes_its_lines(
            text in vec(select(&["a", "bc", "\n", "\r\n"]), 0..40).prop_map(|parts| parts.concat()),
            lengths in vec(1..12_usize, 1..5),
            chunk in 1..9_usize,
        ) {
            let expected = text.lines().map(|line| ((line.as_ptr().addr() - text.as_ptr().addr()) as u64, Some(line.into())));
            prop_assert_eq!(read(text.as_bytes(), &lengths, chunk), expected.collect::<Vec<_>>());
        }
    }
}

//! Reading a request's headers.

use http::{HeaderMap, header::AsHeaderName};

/// The first value of a header, if it is UTF-8. `HeaderValue::to_str` takes only ASCII.
pub fn text(headers: &HeaderMap, name: impl AsHeaderName) -> Option<&str> {
    str::from_utf8(headers.get(name)?.as_bytes()).ok()
}

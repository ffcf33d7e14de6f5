//! Builds the HTTP responses: a line of text, an error or a document.

use axum::body::Body;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};

use crate::text::printable;

const TEXT: &str = "text/plain; charset=utf-8";
pub const JSON: &str = "application/json";
pub const HTML: &str = "text/html; charset=utf-8";
pub const METRICS: &str = "text/plain; version=0.0.4; charset=utf-8";

pub fn with(status: StatusCode, content_type: &'static str, body: impl Into<Body>) -> Response {
    let mut response = Response::new(body.into());
    *response.status_mut() = status;
    let headers = response.headers_mut();
    headers.insert(header::CONTENT_TYPE, HeaderValue::from_static(content_type));
    headers.insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
    headers.insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}

pub fn line(status: StatusCode, line: &str) -> Response {
    with(status, TEXT, format!("{}\n", printable(line.trim_end_matches('\n'))))
}

/// The line starts with `error`, which is not a status, so that no script mistakes it for a
/// verdict.
pub fn error(status: StatusCode, reason: &str) -> Response {
    line(status, &format!("error: {reason}"))
}

pub fn overloaded(reason: &str) -> Response {
    ([(header::RETRY_AFTER, "1")], error(StatusCode::TOO_MANY_REQUESTS, reason)).into_response()
}

pub fn json_line(value: &impl serde::Serialize) -> Vec<u8> {
    let mut json = serde_json::to_vec(value).expect("the answers' maps have only string keys");
    json.push(b'\n');
    json
}

//! An error as the API tells it: a status, and `{"error": {"kind": …, "message": …}}`.

use std::fmt::Display;

use axum::{
    Json,
    response::{IntoResponse, Response},
};
use http::{HeaderValue, StatusCode, header};
use serde_json::json;

use crate::{
    Error, ErrorKind,
    gateway::visit::{Breach, Visit},
};

pub type Reply<T> = Result<T, Problem>;

#[derive(Clone)]
pub struct Problem {
    status: StatusCode,
    kind: &'static str,
    message: String,
}

impl Problem {
    pub fn new(status: StatusCode, kind: &'static str, message: impl Display) -> Self {
        Self { status, kind, message: message.to_string() }
    }

    pub fn invalid(message: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "invalid", message)
    }

    pub fn other(message: impl Display) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, "other", message)
    }

    pub fn no_key() -> Self {
        let message = "the key is missing, wrong or revoked; give an access key as the user name, and its secret as the password; `dunlin keys create` makes one";
        Self::new(StatusCode::UNAUTHORIZED, "no_key", message)
    }

    pub fn no_route(status: StatusCode) -> Self {
        Self::new(status, "no_route", "there is no such route; /openapi.json lists them")
    }

    /// Of a job: one that fails for no fault of the swarm's fails for its script's or its data's.
    pub fn of_job(error: Error) -> Self {
        match error.kind() {
            ErrorKind::Other => Self::new(StatusCode::UNPROCESSABLE_ENTITY, "job_failed", error),
            _ => error.into(),
        }
    }

    pub fn json(&self) -> serde_json::Value {
        json!({ "error": { "kind": self.kind, "message": self.message } })
    }

    /// Has an error of this side logged.
    pub fn note(response: &Response, visit: &Visit) {
        if let Some(problem) =
            response.extensions().get::<Self>().filter(|it| it.status.is_server_error())
        {
            visit.failure.get_or_init(|| problem.message.clone());
        }
    }
}

impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        let (status, kind) = match error.kind() {
            ErrorKind::Invalid => (StatusCode::BAD_REQUEST, "invalid"),
            ErrorKind::Script => (StatusCode::BAD_REQUEST, "script"),
            ErrorKind::Denied => (StatusCode::FORBIDDEN, "denied"),
            ErrorKind::NotFound => (StatusCode::NOT_FOUND, "not_found"),
            ErrorKind::Sealed => (StatusCode::CONFLICT, "sealed"),
            ErrorKind::Cancelled => (StatusCode::CONFLICT, "cancelled"),
            ErrorKind::ConditionFailed => (StatusCode::PRECONDITION_FAILED, "condition_failed"),
            ErrorKind::Unavailable | ErrorKind::Stopped => {
                (StatusCode::SERVICE_UNAVAILABLE, "unavailable")
            }
            ErrorKind::Unknown => (StatusCode::GATEWAY_TIMEOUT, "unknown"),
            ErrorKind::Damaged => (StatusCode::INTERNAL_SERVER_ERROR, "damaged"),
            _ => return Self::other(error),
        };
        Self::new(status, kind, error)
    }
}

impl From<Breach> for Problem {
    fn from(breach: Breach) -> Self {
        match breach {
            Breach::TooSlow => Self::new(StatusCode::REQUEST_TIMEOUT, "too_slow", breach),
            _ => Self::new(StatusCode::PAYLOAD_TOO_LARGE, "too_large", breach),
        }
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        let mut response = (self.status, Json(self.json())).into_response();
        if self.status == StatusCode::UNAUTHORIZED {
            response.headers_mut().insert(
                header::WWW_AUTHENTICATE,
                HeaderValue::from_static("Basic realm=\"Dunlin\""),
            );
        }
        response.extensions_mut().insert(self);
        response
    }
}

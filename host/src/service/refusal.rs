//! Why the API did not do what it was asked.

use std::fmt::Display;

use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use cloister_protocol::host_api::{Code, Problem};

use super::LaunchError;
use crate::kvm::KvmError;
use crate::qemu::QemuError;

const RETRY_SECONDS: u16 = 2;

#[derive(Clone, Debug)]
pub struct Refusal {
    pub code: Code,
    pub message: String,
}

impl Refusal {
    pub fn new(code: Code, message: impl Display) -> Self {
        Self { code, message: message.to_string() }
    }

    /// For `map_err`: what could not be done, and then its cause.
    pub fn cannot<E: Display>(what: &str) -> impl FnOnce(E) -> Self {
        move |cause| Self::new(Code::Failed, format!("the host cannot {what}: {cause}; tell its operator"))
    }
}

impl From<LaunchError> for Refusal {
    fn from(error: LaunchError) -> Self {
        let code = match error {
            LaunchError::Malformed(_) | LaunchError::Image(cloister_image::Error::BadShape(_)) => Code::BadRequest,
            LaunchError::Qemu(QemuError::Start(_)) | LaunchError::Kvm(KvmError::Start(_)) | LaunchError::Process(_) => {
                Code::Failed
            }
            _ => Code::Unsupported,
        };
        Self::new(code, error)
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let Self { code, message } = self;
        let status = match code {
            Code::BadRequest => StatusCode::BAD_REQUEST,
            Code::Unauthenticated => StatusCode::UNAUTHORIZED,
            Code::Forbidden => StatusCode::FORBIDDEN,
            Code::NotFound => StatusCode::NOT_FOUND,
            Code::WrongState => StatusCode::CONFLICT,
            Code::NoSnapshots | Code::Unsupported => StatusCode::UNPROCESSABLE_ENTITY,
            Code::OverQuota => StatusCode::TOO_MANY_REQUESTS,
            Code::Full => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        let mut response = (status, Json(Problem { code, message })).into_response();
        if matches!(code, Code::OverQuota | Code::Full) {
            response.headers_mut().insert(header::RETRY_AFTER, HeaderValue::from(RETRY_SECONDS));
        }
        response
    }
}

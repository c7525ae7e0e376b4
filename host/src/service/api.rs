//! The routes of [`cloister_protocol::host_api`].

use std::sync::Arc;

use aws_lc_rs::constant_time::verify_slices_are_equal;
use axum::extract::rejection::JsonRejection;
use axum::extract::{DefaultBodyLimit, Path, Request, State};
use axum::http::{StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{delete, get, post};
use axum::{Json, Router};
use cloister_protocol::host_api::{self, CHANNEL_PROTOCOL, Ended, Launch, Problem, SANDBOXES};
use hyper_util::rt::TokioIo;

use super::sandbox::Sandbox;
use super::{LaunchError, Service};

const MAX_BODY: usize = 16 << 10;

struct Refusal(StatusCode, String);

pub fn router(service: Arc<Service>) -> Router {
    Router::new()
        .route(SANDBOXES, post(create))
        .route(&format!("{SANDBOXES}/{{id}}"), delete(destroy))
        .route(&format!("{SANDBOXES}/{{id}}/channel"), get(channel))
        .layer(DefaultBodyLimit::max(MAX_BODY))
        .layer(middleware::from_fn_with_state(service.clone(), authenticate))
        .with_state(service)
}

async fn authenticate(State(service): State<Arc<Service>>, request: Request, next: Next) -> Result<Response, Refusal> {
    let given =
        request.headers().get(header::AUTHORIZATION).and_then(|value| value.as_bytes().strip_prefix(b"Bearer "));
    match given.map(|given| verify_slices_are_equal(given, service.config.token.as_bytes())) {
        Some(Ok(())) => Ok(next.run(request).await),
        _ => Err(Refusal(
            StatusCode::UNAUTHORIZED,
            "the token is missing or wrong; set CLOISTER_HOST_TOKEN to the host's".into(),
        )),
    }
}

async fn create(
    State(service): State<Arc<Service>>,
    launch: Result<Json<Launch>, JsonRejection>,
) -> Result<(StatusCode, Json<host_api::Sandbox>), Refusal> {
    let Json(launch) = launch.map_err(|rejection| Refusal(rejection.status(), rejection.body_text()))?;
    Ok((StatusCode::CREATED, Json(host_api::Sandbox { id: service.launch(launch).await? })))
}

async fn destroy(State(service): State<Arc<Service>>, Path(id): Path<String>) -> Result<Json<Ended>, Refusal> {
    let how = find(&service, &id)?.end().await;
    service.sandboxes().remove(&id);
    Ok(Json(Ended { how }))
}

async fn channel(
    State(service): State<Arc<Service>>,
    Path(id): Path<String>,
    request: Request,
) -> Result<Response, Refusal> {
    let sandbox = find(&service, &id)?;
    if request.headers().get(header::UPGRADE).is_none_or(|protocol| protocol != CHANNEL_PROTOCOL) {
        return Err(Refusal(StatusCode::UPGRADE_REQUIRED, format!("upgrade this request to {CHANNEL_PROTOCOL}")));
    }
    tokio::spawn(async move {
        if let Ok(owner) = hyper::upgrade::on(request).await {
            sandbox.attach(TokioIo::new(owner)).await;
        }
    });
    Ok((StatusCode::SWITCHING_PROTOCOLS, [(header::CONNECTION, "upgrade"), (header::UPGRADE, CHANNEL_PROTOCOL)])
        .into_response())
}

fn find(service: &Service, id: &str) -> Result<Arc<Sandbox>, Refusal> {
    service
        .sandboxes()
        .get(id)
        .cloned()
        .ok_or_else(|| Refusal(StatusCode::NOT_FOUND, "there is no such sandbox".into()))
}

impl From<LaunchError> for Refusal {
    fn from(error: LaunchError) -> Self {
        let status = match error {
            LaunchError::Full(_) => StatusCode::SERVICE_UNAVAILABLE,
            LaunchError::Malformed(_) => StatusCode::BAD_REQUEST,
            _ => StatusCode::UNPROCESSABLE_ENTITY,
        };
        Self(status, error.to_string())
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        (self.0, Json(Problem { message: self.1 })).into_response()
    }
}

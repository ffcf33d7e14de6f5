//! The HTTP routes.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use axum::body::Body;
use axum::extract::{FromRequestParts, State};
use axum::http::request::Parts;
use axum::http::{HeaderMap, StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Extension, Router};
use serde::Serialize;

use super::pool::Peer;
use super::query::{QueryParser, Refusal, check_launcher};
use super::reload::Reloader;
use super::snapshot::View;
use super::worker::{Stale, Worker};
use super::{notices, reply};
use crate::node::rules::{Judgement, Verdict};
use crate::report::notice::{NOTICE_PATH, Receipt};
use crate::report::{Finding, Launcher, Status};
use crate::server::metrics;

/// How long the sender of a trusted notice waits to see it in the report.
const NOTICE_WAIT: Duration = Duration::from_secs(8);

struct App {
    worker: Worker,
    parser: QueryParser,
    reloader: Arc<Reloader>,
}

type Shared = State<Arc<App>>;

pub fn router(worker: Worker, parser: QueryParser, reloader: Arc<Reloader>) -> Router {
    Router::new()
        .route("/", get(status_page))
        .route("/healthz", get(healthz))
        .route("/metrics", get(metrics))
        .route("/v1/check", get(check))
        .route("/v1/history", get(history))
        .route(NOTICE_PATH, post(notice))
        .route("/v1/report", get(report))
        .route("/v1/schema", get(schema))
        .fallback(async || reply::error(StatusCode::NOT_FOUND, "no such route; / lists them"))
        .with_state(Arc::new(App { worker, parser, reloader }))
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        match self.0 {
            StatusCode::TOO_MANY_REQUESTS => reply::overloaded(&self.1),
            status => reply::error(status, &self.1),
        }
    }
}

/// The report and the verdict that answer one request.
struct Evaluation {
    view: Arc<View>,
    launcher: Option<String>,
    age: Option<Duration>,
}

impl FromRequestParts<Arc<App>> for Evaluation {
    type Rejection = Refusal;

    async fn from_request_parts(request: &mut Parts, app: &Arc<App>) -> Result<Self, Refusal> {
        let peer = *request.extensions.get::<Peer>().expect("the connection adds its peer");
        let query = app.parser.parse(&request.uri, peer, &app.worker.config()).await?;
        let snapshot = match query.lookup_error {
            Some(reason) => {
                let last = app.worker.latest().map_or_else(|stale| stale.last, Some);
                Err(("users", Stale { reason, last }))
            }
            None => if query.fresh { app.worker.fresh().await? } else { app.worker.latest() }
                .map_err(|stale| ("cycle", stale)),
        };
        let question = &query.question;
        let (view, age) = match snapshot {
            Ok(snapshot) => {
                // A reload may have removed the launcher while this request waited for the cycle.
                check_launcher(question.launcher.as_deref(), &snapshot.config)?;
                (snapshot.view(question), Some(snapshot.age()))
            }
            Err((source, Stale { reason, last })) => {
                let old = last.as_ref().map(|last| last.view(question).report.clone());
                let host = rustix::system::uname().nodename().to_string_lossy().into();
                let judgement = Judgement::withheld(old, host, source, reason);
                let view = View::new(judgement, last.as_ref().map(|last| &last.events));
                (view.into(), last.map(|last| last.age()))
            }
        };
        Ok(Self { view, launcher: query.question.launcher, age })
    }
}

fn with_age(mut response: Response, age: Option<Duration>) -> Response {
    response.headers_mut().extend(age.map(|age| (header::AGE, age.as_secs().into())));
    response
}

async fn healthz(State(app): Shared) -> Response {
    match app.worker.latest() {
        Ok(snapshot) => with_age(reply::line(StatusCode::OK, "ok"), Some(snapshot.age())),
        Err(stale) => {
            reply::line(StatusCode::SERVICE_UNAVAILABLE, &Verdict::unknown(stale.reason).line())
        }
    }
}

async fn metrics(State(app): Shared) -> Response {
    let (text, snapshot) = match app.worker.latest() {
        Ok(snapshot) => (snapshot.metrics.clone(), Some(snapshot)),
        Err(Stale { last, .. }) => {
            let view = last.as_ref().map(|last| last.public());
            let report = view.as_ref().map(|view| &view.report);
            (metrics::render_stale(report, &app.worker.config()).into(), last)
        }
    };
    let text = [text, app.reloader.metric()].concat();
    with_age(reply::with(StatusCode::OK, reply::METRICS, text), snapshot.map(|it| it.age()))
}

/// Answers even when the last cycle is stale, because past events remain true.
async fn history(State(app): Shared, uri: Uri) -> Response {
    if uri.query().is_some_and(|query| !query.is_empty()) {
        return reply::error(StatusCode::BAD_REQUEST, "this route takes no parameter");
    }
    let snapshot = match app.worker.latest() {
        Ok(snapshot) | Err(Stale { last: Some(snapshot), .. }) => snapshot,
        Err(stale) => return reply::error(StatusCode::SERVICE_UNAVAILABLE, &stale.reason),
    };
    let json = reply::json_line(&snapshot.events.timeline(&snapshot.public().report.host));
    with_age(reply::with(StatusCode::OK, reply::JSON, json), Some(snapshot.age()))
}

/// Only a trusted sender waits for the cycle, so that users cannot tie up connections.
async fn notice(
    State(app): Shared,
    Extension(peer): Extension<Peer>,
    body: Body,
) -> Result<Response, Refusal> {
    let delivery = notices::read(body, peer, &app.parser, &app.worker.config()).await?;
    let trusted = delivery.is_trusted;
    if let Some(applied) = app.worker.deliver(delivery)?.filter(|_| trusted)
        && !matches!(tokio::time::timeout(NOTICE_WAIT, applied).await, Ok(Ok(())))
    {
        let why = "the daemon's cycle is slow, so this takes effect only when that has ended";
        return Err(Refusal(StatusCode::SERVICE_UNAVAILABLE, why.into()));
    }
    Ok(reply::with(StatusCode::OK, reply::JSON, reply::json_line(&Receipt { trusted })))
}

async fn schema() -> Response {
    static SCHEMA: LazyLock<Vec<u8>> =
        LazyLock::new(|| reply::json_line(&crate::report::Report::json_schema()));
    reply::with(StatusCode::OK, reply::JSON, SCHEMA.as_slice())
}

async fn report(Evaluation { view, age, .. }: Evaluation) -> Response {
    with_age(reply::with(StatusCode::OK, reply::JSON, view.json()), age)
}

async fn status_page(State(app): Shared, Evaluation { view, age, .. }: Evaluation) -> Response {
    let page = reply::with(StatusCode::OK, reply::HTML, view.page(app.worker.config().interval));
    let policy = [(header::CONTENT_SECURITY_POLICY, crate::text::html::POLICY)];
    with_age((policy, page).into_response(), age)
}

#[derive(Serialize)]
struct CheckJson<'a> {
    status: Status,
    has_unknown: bool,
    codes: &'a [crate::report::FindingCode],
    summary: &'a str,
    age_seconds: Option<u64>,
    launcher: Option<&'a Launcher>,
    findings: Vec<&'a Finding>,
}

async fn check(headers: HeaderMap, Evaluation { view, launcher, age }: Evaluation) -> Response {
    let answer = &view.verdict;
    let status = if answer.drains { StatusCode::SERVICE_UNAVAILABLE } else { StatusCode::OK };
    if !wants_json(&headers) {
        return with_age(reply::line(status, &answer.line()), age);
    }
    let bears = |finding: &&Finding| launcher.as_ref().is_none_or(|name| finding.bears_on(name));
    let json = reply::json_line(&CheckJson {
        status: answer.status,
        has_unknown: answer.has_unknown,
        codes: &answer.codes,
        summary: &answer.summary,
        age_seconds: age.map(|age| age.as_secs()),
        launcher: launcher.as_ref().and_then(|name| view.report.launcher(name)),
        findings: view.report.findings.iter().filter(bears).collect(),
    });
    with_age(reply::with(status, reply::JSON, json), age)
}

/// True if `Accept` names JSON explicitly, with a quality no lower than that of plain text.
fn wants_json(headers: &HeaderMap) -> bool {
    let quality = |wanted: &str| {
        let lists = headers.get_all(header::ACCEPT).iter().filter_map(|value| value.to_str().ok());
        lists.flat_map(|list| list.split(',')).find_map(|range| {
            let mut parts = range.split(';').map(str::trim);
            parts.next().filter(|name| name.eq_ignore_ascii_case(wanted))?;
            Some(parts.find_map(|part| part.strip_prefix("q=")?.parse().ok()).unwrap_or(1.0_f32))
        })
    };
    quality(reply::JSON).is_some_and(|json| json > 0.0 && Some(json) >= quality("text/plain"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn json_is_given_only_to_those_who_ask_for_it() {
        let cases = [
            ("application/json", true),
            ("Application/JSON; charset=utf-8", true),
            ("application/json, text/plain, */*", true),
            ("*/*", false),
            ("application/json;q=0", false),
            ("text/plain, application/json;q=0.5", false),
        ];
        for (accept, json) in cases {
            let headers = HeaderMap::from_iter([(header::ACCEPT, accept.parse().unwrap())]);
            assert_eq!(wants_json(&headers), json, "{accept}");
        }
    }
}

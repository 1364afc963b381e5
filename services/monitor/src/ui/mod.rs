//! The read-only page. The server draws all of it, and a small script fetches it again while it is open.

mod live;
mod pages;

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use anyhow::Context;
use axum::Router;
use axum::extract::{Path, Query, Request, State};
use axum::http::StatusCode;
use axum::http::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, HOST, X_CONTENT_TYPE_OPTIONS};
use axum::http::uri::Authority;
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{Html, IntoResponse, Response};
use axum::routing::get;
use maud::Markup;
use pillion_client::Client;
use pillion_schemas::Key;
use tokio::net::TcpListener;

use live::Live;

const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; \
                      form-action 'self'; base-uri 'none'; frame-ancestors 'none'";

#[derive(clap::Args)]
#[command(next_help_heading = "Page")]
pub(crate) struct UiArgs {
    /// Serve a read-only page on this address, such as 127.0.0.1:8080. It has no login
    #[arg(long, env = "PILLION_UI", value_name = "ADDRESS", value_parser = pillion_sys::listen_address)]
    ui: Option<SocketAddr>,
    /// A host name by which the page may be reached, beside `localhost` and any IP address. It can be repeated
    #[arg(long, env = "PILLION_UI_HOST", value_name = "NAME", value_delimiter = ',')]
    ui_host: Vec<String>,
}

struct App {
    live: Live,
    hosts: Vec<String>,
}

/// Starts to serve in the background, if an address was given.
pub(crate) async fn start(args: &UiArgs, client: Client) -> anyhow::Result<()> {
    let Some(address) = args.ui else { return Ok(()) };
    let listener = TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address} (--ui)"))?;
    let app = Arc::new(App { live: Live::new(client), hosts: args.ui_host.clone() });
    let routes = Router::new()
        .route("/", get(fleet))
        .route("/nodes", get(nodes))
        .route("/resources", get(resources))
        .route("/resources/{key}", get(resource))
        .route("/page.css", get(([(CONTENT_TYPE, "text/css")], include_str!("page.css"))))
        .route("/page.js", get(([(CONTENT_TYPE, "text/javascript")], include_str!("page.js"))))
        .layer(from_fn_with_state(app.clone(), guard))
        .with_state(app.clone());
    tokio::spawn(async move { app.live.follow().await });
    tokio::spawn(axum::serve(listener, routes).into_future());
    tracing::info!("the page is at http://{address}/");
    Ok(())
}

/// Any web site can point a name of its own at this address, and would then read the page through a visitor's browser.
async fn guard(State(app): State<Arc<App>>, request: Request, next: Next) -> Response {
    let authority = request.headers().get(HOST).and_then(|host| Authority::try_from(host.as_bytes()).ok());
    let host = authority.as_ref().map_or("", Authority::host);
    let mut names = app.hosts.iter().map(String::as_str).chain(["localhost"]);
    if host.trim_matches(['[', ']']).parse::<IpAddr>().is_err() && !names.any(|name| name.eq_ignore_ascii_case(host)) {
        return (StatusCode::FORBIDDEN, "to reach the page by this name, give it to the monitor as --ui-host\n")
            .into_response();
    }
    let headers = [(CONTENT_SECURITY_POLICY, POLICY), (X_CONTENT_TYPE_OPTIONS, "nosniff"), (CACHE_CONTROL, "no-store")];
    (headers, next.run(request).await).into_response()
}

fn html(page: Markup) -> Html<String> {
    Html(page.into_string())
}

async fn fleet(State(app): State<Arc<App>>) -> Html<String> {
    html(app.live.draw(pages::fleet))
}

async fn nodes(State(app): State<Arc<App>>, Query(search): Query<pages::Search>) -> Html<String> {
    html(app.live.draw(|view| pages::nodes(view, &search)))
}

async fn resources(State(app): State<Arc<App>>, Query(search): Query<pages::Search>) -> Html<String> {
    html(app.live.draw(|view| pages::resources(view, &search)))
}

async fn resource(State(app): State<Arc<App>>, Path(key): Path<String>) -> Html<String> {
    // Only a valid name may become part of a subject.
    let history = match key.parse::<Key>() {
        Ok(_) => app.live.history(&key).await,
        Err(invalid) => Err(invalid.to_string()),
    };
    html(app.live.draw(|view| pages::resource(view, &key, &history)))
}

//! The client's logins and refreshes.

use std::io;
use std::net::TcpListener;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use mcp_session_driver::client::Client;
use mcp_session_driver::client::prelude::*;
use mcp_session_driver::oauth::{self, FileStore, MemoryStore};
use mcp_session_oauth::discovery::{Discovery, Progress};
use mcp_session_oauth::{Challenge, Network};
use mcp_session_smol::smol::future;

use crate::issuer::{Issuer, browse};
use crate::{Adapter, Served, on_each_adapter};

on_each_adapter!(
    logs_in_and_steps_up_in_every_dialect,
    clients_that_share_a_folder_log_in_once,
    a_stream_is_resumed_across_expiries_with_nothing_lost,
    a_change_is_heard_of_after_an_expiry_in_every_dialect,
    a_revoked_grant_leads_to_a_new_login,
    a_login_that_fails_is_a_typed_error,
    a_login_outlives_the_client_that_began_it,
    a_saved_client_has_no_token_and_is_restored_with_one,
    a_name_that_resolves_inwards_is_not_connected_to,
);

/// In seconds.
const SHORT_LIFETIME: u64 = 3;
/// A revision, and whether to use HTTP+SSE.
const DIALECTS: [(Revision, bool); 3] = [
    (Revision::PreferSession, false),
    (Revision::Newest, false),
    (Revision::PreferSession, true),
];

fn in_memory() -> OAuth {
    OAuth::new().store(MemoryStore::default()).open_with(browse)
}

async fn connect<R: Adapter>(served: &Served, oauth: OAuth) -> Result<Client<R>, Error> {
    Client::connect_with(&served.url, Options::new().oauth(oauth)).await
}

async fn connect_in<R: Adapter>(served: &Served, revision: Revision, is_sse: bool) -> Client<R> {
    let options = Options::new()
        .oauth(in_memory())
        .revision(revision)
        .configure(|config| config.force_http_sse = is_sse);
    Client::connect_with(&served.url, options).await.unwrap()
}

async fn echo<R: Adapter>(client: &Client<R>) {
    let reply = client.call_tool("echo", json!({"text": "hello"})).await;
    assert_eq!(reply.unwrap().text(), "hello");
}

async fn sleep<R: Adapter>(time: Duration) {
    R::default().sleep_until(Instant::now() + time).await;
}

async fn logs_in_and_steps_up_in_every_dialect<R: Adapter>() {
    for (revision, is_sse) in DIALECTS {
        let issuer = Issuer::start();
        let served = Served::protected::<R>(&issuer);
        let client = connect_in::<R>(&served, revision, is_sse).await;
        echo(&client).await;
        let info = client.call_tool("request_info", json!({})).await.unwrap();
        assert_eq!(info.text().parse::<Value>().unwrap()["principal"], "alice");
        assert_eq!(issuer.state().logins, ["read", "admin read"]);
        client.close().await;
    }
}

async fn clients_that_share_a_folder_log_in_once<R: Adapter>() {
    let issuer = Issuer::start();
    let served = Served::protected::<R>(&issuer);
    let home = tempfile::tempdir().unwrap();
    let folder = home.path().join("tokens");
    let oauth = || {
        OAuth::new()
            .store(FileStore::new(&folder))
            .open_with(browse)
    };
    let (one, other) = future::zip(
        connect::<R>(&served, oauth()),
        connect::<R>(&served, oauth()),
    )
    .await;
    echo(&one.unwrap()).await;
    echo(&other.unwrap()).await;
    assert_eq!(issuer.state().logins.len(), 1);

    let paths = || {
        std::fs::read_dir(&folder)
            .unwrap()
            .map(|entry| entry.unwrap().path())
    };
    #[cfg(unix)]
    for path in paths().chain([folder.clone()]) {
        use std::os::unix::fs::PermissionsExt;
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o077, 0);
    }
    let options = Options::new().oauth(oauth());
    oauth::log_out(R::default(), &served.url, &options)
        .await
        .unwrap();
    assert!(paths().all(|path| path.extension().unwrap() == "lock"));
}

async fn a_stream_is_resumed_across_expiries_with_nothing_lost<R: Adapter>() {
    let issuer = Issuer::start();
    let served = Served::protected::<R>(&issuer);
    issuer.state().lifetime = SHORT_LIFETIME;
    let client = connect::<R>(&served, in_memory()).await.unwrap();
    let mut seen = Vec::new();
    let arguments = json!({"n": 100, "interval_ms": 50});
    let reply =
        client.call_tool_with_progress("count", arguments, |step| seen.push(step.progress()));
    assert_eq!(reply.await.unwrap().text(), "counted 100");
    assert_eq!(seen, (1..=100).map(f64::from).collect::<Vec<_>>());
    assert!(served.server.stats().resumes >= 1);
    assert!(issuer.state().issued.len() >= 2);
    assert_eq!(issuer.state().logins.len(), 1);
}

async fn a_change_is_heard_of_after_an_expiry_in_every_dialect<R: Adapter>() {
    for (revision, is_sse) in DIALECTS {
        let issuer = Issuer::start();
        let served = Served::protected::<R>(&issuer);
        issuer.state().lifetime = SHORT_LIFETIME;
        let client = connect_in::<R>(&served, revision, is_sse).await;
        let tools = Subscription {
            tools: true,
            ..Subscription::default()
        };
        client.subscribe(tools).await.unwrap();
        issuer.state().lifetime = 3600;
        // Only the end of its stream gives an idle client a reason to refresh.
        while issuer.state().issued.len() == 1 {
            sleep::<R>(Duration::from_millis(10)).await;
        }
        served.server.announce(&mcp_session_driver::Change::Tools);
        // 2026-07-28 cannot replay, so there the application is told that it may have missed something.
        match client.next_event().await.unwrap() {
            Event::Notification(it) => assert_eq!(it.method(), "notifications/tools/list_changed"),
            Event::Missed { .. } if revision == Revision::Newest => {}
            event => panic!("{event:?}"),
        }
        assert_eq!(issuer.state().logins.len(), 1);
    }
}

async fn a_revoked_grant_leads_to_a_new_login<R: Adapter>() {
    let issuer = Issuer::start();
    let served = Served::protected::<R>(&issuer);
    issuer.state().lifetime = SHORT_LIFETIME;
    let client = connect::<R>(&served, in_memory()).await.unwrap();
    issuer.state().refresh_token = None;
    issuer.state().lifetime = 3600;
    sleep::<R>(Duration::from_secs(SHORT_LIFETIME)).await;
    echo(&client).await;
    assert_eq!(issuer.state().logins.len(), 2);
}

async fn a_login_that_fails_is_a_typed_error<R: Adapter>() {
    let issuer = Issuer::start();
    let served = Served::protected::<R>(&issuer);
    let failure = async |oauth| match connect::<R>(&served, oauth).await.unwrap_err() {
        Error::Token(error) => error.downcast_ref::<oauth::Error>().unwrap().clone(),
        error => panic!("{error}"),
    };
    issuer.state().denies = true;
    assert!(matches!(
        failure(in_memory()).await,
        oauth::Error::Denied(_)
    ));
    assert_eq!(issuer.state().logins.len(), 1);

    let ignored = in_memory()
        .open_with(|_| Ok(()))
        .configure(|config| config.login_timeout = Duration::from_millis(50));
    assert_eq!(failure(ignored).await, oauth::Error::TimedOut);

    let headless = in_memory().open_with(|_| Err(io::Error::other("no screen")));
    assert!(matches!(failure(headless).await, oauth::Error::Browser(_)));
}

async fn a_login_outlives_the_client_that_began_it<R: Adapter>() {
    let issuer = Issuer::start();
    let served = Served::protected::<R>(&issuer);
    let (tab, tabs) = mpsc::channel();
    let oauth =
        in_memory().open_with(move |login| tab.send(login.clone()).map_err(io::Error::other));
    let next_tab = async || loop {
        match tabs.try_recv() {
            Ok(login) => break login,
            Err(_) => sleep::<R>(Duration::from_millis(5)).await,
        }
    };
    let given_up = async { panic!("{:?}", connect::<R>(&served, oauth.clone()).await.err()) };
    let first = future::or(next_tab(), given_up).await;

    let user = async {
        assert!(next_tab().await.is_resumed());
        std::thread::spawn(move || browse(&first))
    };
    let (client, _) = future::zip(connect::<R>(&served, oauth), user).await;
    echo(&client.unwrap()).await;
}

async fn a_saved_client_has_no_token_and_is_restored_with_one<R: Adapter>() {
    let issuer = Issuer::start();
    let served = Served::protected::<R>(&issuer);
    let oauth = in_memory();
    let client = connect::<R>(&served, oauth.clone()).await.unwrap();
    let saved = client.suspend().unwrap();
    let token = issuer.state().issued[0].clone();
    assert!(!String::from_utf8_lossy(&saved).contains(&token));
    let (client, _) = Client::<R>::restore(&saved, Options::new().oauth(oauth)).unwrap();
    echo(&client).await;
    assert_eq!(issuer.state().issued.len(), 1);
}

async fn a_name_that_resolves_inwards_is_not_connected_to<R: Adapter>() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    listener.set_nonblocking(true).unwrap();
    let address = listener.local_addr().unwrap();
    let connector = Connector::new()
        .proxy(Proxy::none())
        .resolver(async move |_, _| Ok(vec![address]));
    let server = "https://notes.test/mcp".parse().unwrap();
    let (_, progress) = Discovery::start(&server, Network::Public, &Challenge::default(), None);
    let Progress::Fetch(fetch) = progress else {
        panic!("{progress:?}");
    };
    let runtime = R::default();
    let fetched = oauth::perform(&runtime, &connector, &fetch, &Default::default()).await;
    assert!(matches!(fetched, Err(oauth::Error::PrivateAddress { .. })));
    assert_eq!(
        listener.accept().unwrap_err().kind(),
        io::ErrorKind::WouldBlock
    );

    // Nor does the name count as private, since nothing there has its certificate.
    let connector = connector.timeout(Duration::from_millis(50));
    assert_eq!(
        oauth::network_of(&runtime, &connector, &server).await,
        Network::Public
    );
}

#[cfg(feature = "websocket")]
#[test]
fn a_websocket_logs_in_and_a_missing_scope_fails_only_its_call() {
    type Tokio = mcp_session_tokio::Tokio;
    Tokio::block_on(async {
        let issuer = Issuer::start();
        let served = Served::protected::<Tokio>(&issuer);
        let url = served.url.replace("http", "ws");
        let client = Client::<Tokio>::connect_with(&url, Options::new().oauth(in_memory()));
        let client = client.await.unwrap();
        let error = client
            .call_tool("request_info", json!({}))
            .await
            .unwrap_err();
        assert!(
            error.to_string().contains("needs the scope admin"),
            "{error}"
        );
        echo(&client).await;
    });
}

//! `rdma-health cluster` against stand-in hosts on loopback.

mod kubernetes;
mod saved;
mod tls;

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Command, Output};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use serde_json::{Value, json};

fn cluster(args: &[&str]) -> Output {
    Command::new(env!("CARGO_BIN_EXE_rdma-health")).arg("cluster").args(args).output().unwrap()
}

fn summary(args: &[&str]) -> Value {
    let output = cluster(&[&["--json"], args].concat());
    assert_eq!(String::from_utf8_lossy(&output.stderr), "");
    let summary: Value = serde_json::from_slice(&output.stdout).unwrap();
    let codes = ["ok", "warn", "fail", "unknown"];
    assert_eq!(summary["status"], codes[output.status.code().unwrap() as usize]);
    summary
}

/// A healthy node's report, with unknown fields and values as a later release might add.
fn report(host: &str) -> String {
    let launcher = json!({"name": "flux", "status": "ok", "novel": [1]});
    json!({"schema": 1, "host": host, "status": "ok", "roles": ["compute", "storage"],
           "launchers": [launcher], "novel": {"a": null}})
    .to_string()
}

fn response(status: &str, body: &str) -> String {
    format!("HTTP/1.1 {status}\r\nContent-Length: {}\r\n\r\n{body}", body.len())
}

fn read_request(stream: &mut impl Read) -> String {
    let lines = BufReader::new(stream).lines().map_while(Result::ok);
    lines.take_while(|line| !line.is_empty()).map(|line| line + "\n").collect()
}

/// A host that takes one connection. Returns its address.
fn host(serve: impl FnOnce(TcpStream) + Send + 'static) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    std::thread::spawn(move || serve(listener.accept().unwrap().0));
    address
}

fn answering(answer: String) -> String {
    host(move |mut stream| {
        assert!(read_request(&mut stream).starts_with("GET /v1/report HTTP/1.1\n"));
        let _ = stream.write_all(answer.as_bytes());
    })
}

/// Starts a host that sends `start` and then stalls until the client leaves. Returns its address.
fn stalling(start: &'static str) -> String {
    host(move |mut stream| {
        read_request(&mut stream);
        stream.write_all(start.as_bytes()).unwrap();
        let _ = stream.read(&mut [0]);
    })
}

#[test]
fn a_bad_answer_costs_only_its_own_host() {
    // A client socket's port refuses connections, and no other test can take it meanwhile.
    let peer = TcpListener::bind("127.0.0.1:0").unwrap();
    let closed = TcpStream::connect(peer.local_addr().unwrap()).unwrap();
    let ok = |body: &str| answering(response("200 OK", body));
    let bad = [
        (closed.local_addr().unwrap().to_string(), "Connection refused"),
        (stalling(""), "no answer within 3s"),
        (stalling("HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\n{"), "no answer within 3s"),
        (stalling("HTTP/1.1 200 OK\r\nContent-Length: 99999999999\r\n\r\n"), "larger than"),
        (answering(format!("HTTP/1.1 200 OK\r\n\r\n{}", " ".repeat(3 << 20))), "larger than"),
        (answering("HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\n{".into()), "end of file"),
        (answering("SSH-2.0-OpenSSH_9.2\r\n".into()), "invalid HTTP"),
        (answering(response("404 Not Found", "")), "it answered 404"),
        (ok("<html>Node Exporter</html>"), "not an rdma-health report"),
        (ok(r#"{"status": "ok"}"#), "not an rdma-health report"),
        (ok(r#"{"schema": 2, "host": {}}"#), "schema 2"),
        (ok(&"[".repeat(100_000)), "not an rdma-health report"),
        ("./no-such-report.json".into(), "No such file"),
        ("/dev/zero".into(), "larger than"),
    ];
    let good = [ok(&report("n1")), format!("http://{}", ok(&report("n2")))];
    let targets = bad.iter().map(|(target, _)| target).chain(&good).map(String::as_str);
    let summary = summary(&targets.chain(["--timeout", "3"]).collect::<Vec<_>>());

    assert_eq!(summary["status"], "unknown");
    assert_eq!(summary["groups"][0]["hosts"], json!({"list": "n[1-2]", "count": 2}));
    let unread = summary["unread"].as_array().unwrap();
    for (target, reason) in &bad {
        let lists = |entry: &&Value| {
            let list = entry["hosts"]["list"].as_str().unwrap();
            let hosts = |list: &str| rdma_health::hostlist::Hostlist::parse(&list.replace('/', ""));
            hosts(list).unwrap().contains(&target.replace('/', ""))
        };
        let given = unread.iter().find(lists).unwrap()["reason"].as_str().unwrap();
        assert!(given.contains(reason), "{target}: {given}");
    }
}

#[test]
fn hosts_are_asked_together_but_no_more_than_allowed() {
    let [open, most] = [(); 2].map(|()| Arc::new(AtomicUsize::new(0)));
    let slow = |number| {
        let (open, most) = (Arc::clone(&open), Arc::clone(&most));
        host(move |mut stream| {
            most.fetch_max(open.fetch_add(1, Ordering::SeqCst) + 1, Ordering::SeqCst);
            read_request(&mut stream);
            std::thread::sleep(Duration::from_millis(200));
            open.fetch_sub(1, Ordering::SeqCst);
            let answer = response("200 OK", &report(&format!("n{number}")));
            stream.write_all(answer.as_bytes()).unwrap();
        })
    };
    let hostlist = (1..=12).map(slow).collect::<Vec<_>>().join(",");
    let summary = summary(&["--parallel", "4", &hostlist]);
    assert_eq!(summary["groups"][0]["hosts"]["list"], "n[1-12]");
    assert!((2..=4).contains(&most.load(Ordering::SeqCst)));
}

#[test]
fn wrong_usage_is_refused_before_any_host_is_asked() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    listener.set_nonblocking(true).unwrap();
    let address = listener.local_addr().unwrap().to_string();
    for (wrong, cause) in [
        (&["127.0.0.[1-"][..], "not closed"),
        (&["127.[0-255].[0-255].[0-255]"], "more than 200000 hosts"),
        (&["--tls.ca-file", "/dev/null"], "no PEM certificate"),
        (&["--auth.user", "admin"], "--auth.password-file"),
        (&["--timeout", "soon"], "such as 5s"),
    ] {
        let output = cluster(&[&[address.as_str()], wrong].concat());
        let message = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.code() == Some(64) && message.contains(cause), "{message}");
    }
    assert!(listener.accept().is_err());
}

#[test]
fn a_password_file_may_come_from_windows() {
    let address = host(|mut stream| {
        // The header's value is `admin:secret` in base64.
        let is_right = read_request(&mut stream).contains("Basic YWRtaW46c2VjcmV0\n");
        let status = if is_right { "200 OK" } else { "401 Unauthorized" };
        stream.write_all(response(status, &report("n1")).as_bytes()).unwrap();
    });
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "\u{feff}secret\r\n").unwrap();
    let file = file.path().to_str().unwrap();
    let summary = summary(&[&address, "--auth.user=admin", "--auth.password-file", file]);
    assert_eq!(summary["status"], "ok");
}

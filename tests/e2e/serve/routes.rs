//! The daemon's HTTP routes, on a compute node where each test sets slurmd's memlock limit.

use super::daemon::{Host, eventually, exchange, get, is_root};

const JSON: &str = "Accept: application/json\r\n";
const HOSTILE: &str = "<script>\"\\\u{1b}[2J\u{202e}";

fn node(memlock: &str) -> Host {
    let host = Host::new();
    host.process(812, "slurmd", memlock);
    host.write("root/etc/slurm/slurm.conf", "ClusterName=alpha\n");
    host.write("root/etc/passwd", "alice:x:54321:54321::/:/bin/sh\n");
    for (file, text) in [
        ("infiniband/mlx5_0/fw_ver", HOSTILE),
        ("infiniband/mlx5_0/node_desc", HOSTILE),
        ("infiniband/mlx5_0/ports/1/state", "4: ACTIVE"),
        ("infiniband/mlx5_0/ports/1/link_layer", "InfiniBand"),
        ("infiniband_verbs/uverbs0/ibdev", "mlx5_0"),
    ] {
        host.write(&format!("root/sys/class/{file}"), text);
    }
    host
}

#[test]
fn every_route_answers_on_both_listeners() {
    let daemon = node("unlimited").serve();
    for (path, content_type, holds) in [
        ("/", "text/html", "mlx5_0"),
        ("/healthz", "text/plain", "ok"),
        ("/metrics", "text/plain; version=0.0.4", "rdma_health_cycles_total"),
        ("/v1/check?launcher=slurm", "text/plain", "ok"),
        ("/v1/report", "application/json", "\"cluster\":\"alpha\""),
        ("/v1/schema", "application/json", "\"$schema\""),
    ] {
        for reply in [daemon.remote(path), daemon.local(path)] {
            assert!(reply.status == 200 && reply.body.contains(holds), "{path}: {reply:?}");
            assert!(reply.header("content-type").unwrap().starts_with(content_type));
            assert_eq!(reply.header("age").is_some(), path != "/v1/schema");
        }
    }
    let head = exchange(daemon.tcp(), "HEAD /metrics HTTP/1.0\r\n\r\n").unwrap();
    assert_eq!((head.status, head.body.as_str()), (200, ""));
    assert_eq!(daemon.remote("/v2/check").status, 404);
}

#[test]
fn a_broken_launcher_gives_503_on_its_own_check_until_it_is_mended() {
    let host = node("65536");
    host.write("config.toml", "interval = '100ms'");
    let daemon = host.serve();
    for path in ["/v1/check", "/v1/check?launcher=slurm"] {
        let reply = daemon.remote(path);
        assert!(reply.status == 503 && reply.body.starts_with("fail"), "{reply:?}");
        assert_eq!(reply.body.matches('\n').count(), 1);
    }
    for path in ["/v1/check?launcher=ssh", "/v1/report?launcher=slurm", "/healthz", "/"] {
        assert_eq!(daemon.remote(path).status, 200, "{path}");
    }
    let reply = get(daemon.tcp(), "/v1/check?launcher=slurm", JSON).unwrap();
    let json = reply.json();
    assert_eq!((reply.status, &json["status"]), (503, &"fail".into()));
    assert_eq!(json["codes"][0], "memlock_low");
    assert_eq!(json["launcher"]["job"]["memlock"]["hard"], 65536);
    assert_eq!(json["findings"][0]["scope"], "node");

    daemon.host.process(812, "slurmd", "unlimited");
    eventually("the next cycle", || (daemon.remote("/v1/check").status == 200).then_some(()));
}

#[test]
fn a_submitters_low_limit_fails_the_job_and_not_the_node() {
    let daemon = node("unlimited").serve();
    let doomed = daemon.remote("/v1/check?launcher=slurm&submitter_memlock=65536");
    assert!(doomed.status == 200 && doomed.body.starts_with("fail"), "{doomed:?}");
    let next = daemon.remote("/v1/check?launcher=slurm&user=&submitter_memlock=&fresh=");
    assert!(next.body.starts_with("ok"), "{next:?}");
    let report = daemon.remote("/v1/report?submitter_memlock=64KiB").json();
    assert_eq!(report["assumed"]["submitter_memlock"], 65536);
}

#[test]
fn a_bad_query_is_400_and_names_its_fault() {
    let daemon = node("65536").serve();
    for (query, names) in [
        ("lancher=slurm", "lancher"),
        ("launcher=slrum", "slrum"),
        ("launcher=ssh&launcher=slurm", "duplicate"),
        ("launcher=%0Afail%1b", "launcher"),
        ("submitter_memlock=64K", "64K"),
        ("fresh=please", "please"),
        ("user=a%00b", "user"),
    ] {
        let reply = daemon.local(&format!("/v1/check?{query}"));
        assert!(reply.status == 400 && reply.body.contains(names), "{reply:?}");
        assert!(reply.body.starts_with("error: "));
        assert_eq!(reply.body.matches(char::is_control).count(), 1);
    }
}

#[test]
fn fresh_and_other_users_are_for_root_on_the_socket() {
    let host = node("unlimited");
    host.write("config.toml", "interval = '1h'");
    let daemon = host.serve();
    daemon.host.process(812, "slurmd", "65536");
    for (query, for_root) in
        [("user=nemo", 400), ("user=alice&launcher=ssh", 200), ("fresh=1", 503)]
    {
        let path = format!("/v1/check?{query}");
        assert_eq!(daemon.remote(&path).status, 403, "{query}");
        assert_eq!(daemon.local(&path).status, if is_root() { for_root } else { 403 }, "{query}");
    }
}

#[test]
fn a_devices_text_stays_text() {
    let daemon = node("unlimited").serve();
    let page = daemon.remote("/");
    assert!(page.body.contains("&lt;script&gt;") && !page.body.contains("<script"));
    assert!(page.header("content-security-policy").unwrap().starts_with("default-src 'none'"));
    assert_eq!(daemon.remote("/v1/report").json()["devices"][0]["description"], HOSTILE);
    let metrics = daemon.remote("/metrics").body;
    assert!(!metrics.contains("<script>\"") && !metrics.contains('\u{1b}'), "{metrics}");
}

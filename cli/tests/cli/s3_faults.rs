//! `put` from an S3 server that throttles or lets keys expire, and the choice of keys.
//!
//! One mock on loopback is both the bucket and the machine's metadata service.

use std::{
    fs,
    io::{BufRead, BufReader, Write},
    net::TcpListener,
    process::Command,
    sync::{Arc, Mutex},
    thread,
};

use crate::harness::*;

const LISTING: &str = "<ListBucketResult><IsTruncated>false</IsTruncated><Contents><Key>a</Key>\
    <Size>3</Size><LastModified>2020-01-01T00:00:00Z</LastModified><ETag>1</ETag></Contents>\
    </ListBucketResult>";
const ROLE_KEYS: &str = r#"{"AccessKeyId": "role-key", "SecretAccessKey": "s", "Token": "t",
    "Expiration": "2999-01-01T00:00:00Z"}"#;
/// More attempts than fit in a second.
const MANY: usize = 11;

struct Mock {
    url: String,
    /// The head of each request.
    requests: Arc<Mutex<Vec<String>>>,
}

impl Mock {
    /// `refuse` sees each read of the object, and may answer it with a status and an error code.
    /// The status 0 drops the connection, and 200 sends the object with that code as its ETag.
    fn start(mut refuse: impl FnMut(&str) -> Option<(u16, &'static str)> + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let requests = Arc::<Mutex<Vec<String>>>::default();
        let seen = requests.clone();
        thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let lines = BufReader::new(&stream).lines().map_while(Result::ok);
                let head = lines.take_while(|line| !line.is_empty()).collect::<Vec<_>>().join("\n");
                seen.lock().unwrap().push(head.clone());
                let mut etag = String::new();
                let (status, body) = match head.split(' ').nth(1).unwrap_or_default() {
                    "/bucket/a" => match refuse(&head) {
                        None => (200, "one".into()),
                        Some((0, _)) => continue,
                        Some((200, tag)) => {
                            etag = format!("\r\netag: \"{tag}\"");
                            (200, "one".into())
                        }
                        Some((status, code)) => {
                            (status, format!("<Error><Code>{code}</Code></Error>"))
                        }
                    },
                    path if path.starts_with("/bucket") => (200, LISTING.into()),
                    path if path.ends_with("/role") => (200, ROLE_KEYS.into()),
                    _ => (200, "role".into()),
                };
                let len = body.len();
                let head =
                    format!("HTTP/1.1 {status} X\r\nconnection: close\r\ncontent-length: {len}");
                let _ = write!(stream, "{head}{etag}\r\n\r\n{body}");
            }
        });
        Self { url, requests }
    }

    /// A `put` that has nothing of this machine's environment, and no endpoint but the mock.
    fn put(&self, dev: &Dev, target: &str) -> Command {
        let mut command = dev.command(&["put", "s3://bucket", target]);
        for (name, _) in std::env::vars().filter(|(name, _)| name.starts_with("AWS_")) {
            command.env_remove(name);
        }
        for service in ["ENDPOINT_URL", "ENDPOINT_URL_STS", "METADATA_ENDPOINT"] {
            command.env(format!("AWS_{service}"), &self.url);
        }
        command.env("AWS_EC2_METADATA_SERVICE_ENDPOINT", &self.url).env("NO_PROXY", "*");
        command.env("AWS_CONFIG_FILE", dev.path("config"));
        command.env("AWS_SHARED_CREDENTIALS_FILE", dev.path("credentials"));
        command
    }

    fn take_requests(&self) -> String {
        std::mem::take(&mut *self.requests.lock().unwrap()).join("\n")
    }
}

fn keys(id: &str) -> String {
    format!("[default]\naws_access_key_id = {id}\naws_secret_access_key = secret\n")
}

#[test]
fn put_waits_out_throttling_and_dropped_connections_but_not_a_bad_request() {
    let dev = Dev::start(1);
    fs::write(dev.path("credentials"), keys("key")).unwrap();
    let mut faults =
        [(503, "SlowDown"), (429, ""), (500, ""), (0, "")].into_iter().cycle().take(MANY);
    let mock = Mock::start(move |_| faults.next());
    assert!(run(&mut mock.put(&dev, "/ds")).ok().stderr.contains("trying again for up to 300s"));
    assert_eq!(dev.run(&["cat", "/ds/a"]).ok().text(), "one");

    let mock = Mock::start(|_| Some((400, "InvalidRequest")));
    run(&mut mock.put(&dev, "/bad")).fails_with("400 InvalidRequest");
    assert_eq!(mock.take_requests().matches("GET /bucket/a").count(), 1);
}

#[test]
fn an_object_that_has_changed_since_its_listing_is_noticed_even_if_the_server_sends_no_etag() {
    let dev = Dev::start(1);
    fs::write(dev.path("credentials"), keys("key")).unwrap();
    let mock = Mock::start(|_| Some((200, "1")));
    run(&mut mock.put(&dev, "/same")).ok();
    assert_eq!(mock.take_requests().matches("GET /bucket/a").count(), 1);

    let with_etag = Mock::start(|_| Some((200, "2")));
    let without = Mock::start(|head| head.contains("if-match: 1").then_some((412, "")));
    for mock in [with_etag, without] {
        run(&mut mock.put(&dev, "/changed")).fails_with("has been changed or removed");
    }
}

#[test]
fn keys_that_expire_during_a_put_are_read_again_once_they_are_renewed() {
    let dev = Dev::start(1);
    let (file, mut refusals) = (dev.path("credentials"), 0);
    fs::write(&file, keys("old-key")).unwrap();
    let mock = Mock::start(move |head| {
        refusals += 1;
        if refusals == MANY {
            fs::write(&file, keys("new-key")).unwrap();
        }
        head.contains("old-key").then_some((400, "ExpiredToken"))
    });
    run(&mut mock.put(&dev, "/ds")).ok();
    assert_eq!(dev.run(&["cat", "/ds/a"]).ok().text(), "one");

    // Those of the environment can never be renewed.
    let fixed = [("AWS_ACCESS_KEY_ID", "old-key"), ("AWS_SECRET_ACCESS_KEY", "secret")];
    run(mock.put(&dev, "/fixed").envs(fixed)).fails_with("ExpiredToken");
}

#[test]
fn a_way_to_sign_in_that_cannot_be_followed_never_gives_way_to_the_machines_role() {
    let (dev, mock) = (Dev::start(1), Mock::start(|_| None));
    let config = "[profile sso]\nsso_session = lab\n[profile process]\ncredential_process = x\n\
                  [profile assumed]\nrole_arn = arn\naws_access_key_id = a\naws_secret_access_key = b\n\
                  [profile half]\naws_acess_key_id = a\naws_secret_access_key = b\n\
                  [profile plain]\nregion = eu-west-1\n";
    fs::write(dev.path("config"), config).unwrap();
    for (name, value, message) in [
        ("AWS_PROFILE", "plian", "has the profile \"plian\""),
        ("AWS_DEFAULT_PROFILE", "plian", "has the profile \"plian\""),
        ("AWS_PROFILE", "sso", "`sso_session`"),
        ("AWS_PROFILE", "process", "`credential_process`"),
        ("AWS_PROFILE", "assumed", "`role_arn`"),
        ("AWS_PROFILE", "half", "has only one of"),
        ("AWS_ACCESS_KEY_ID", "a", "has only one of"),
        ("AWS_SHARED_CREDENTIALS_FILE", "cluster", "cannot read"),
        ("AWS_WEB_IDENTITY_TOKEN_FILE", "token", "AWS_ROLE_ARN is not"),
        ("AWS_CONTAINER_CREDENTIALS_FULL_URI", &mock.url, "TOKEN_FILE is not"),
    ] {
        run(mock.put(&dev, "/ds").env(name, value)).fails_with(message);
        assert_eq!(mock.take_requests(), "", "{name}={value}");
    }
    // An empty variable is as good as none.
    for profile in ["", "plain"] {
        run(mock.put(&dev, "/ds").env("AWS_PROFILE", profile).env("AWS_ACCESS_KEY_ID", "")).ok();
        assert!(mock.take_requests().contains("Credential=role-key"));
    }
}

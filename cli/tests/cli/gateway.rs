//! Starting and stopping the gateway. What it serves is tested in `tests/`, `hadoop/` and `python/tests/s3/`.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::TcpStream,
    process::{Command, Stdio},
};

use rustix::process::{Pid, Signal, kill_process};

use crate::harness::{Background, Dev, phdfs, run, wait_until};

#[test]
fn sigterm_lets_an_upload_finish_and_bad_settings_are_named() {
    let dev = Dev::start(1);
    let mut command = dev.command(&["gateway", "--listen", "127.0.0.1:0"]);
    let mut gateway = Background::spawn(command.stdout(Stdio::piped()));
    let mut line = String::new();
    BufReader::new(gateway.0.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
    let address = line.trim().strip_prefix("Serving webhdfs://").unwrap();

    dev.run(&["gateway", "--listen", address]).fails_with("already in use");
    dev.run(&["gateway", "--tls-key", "key.pem"]).fails_with("--tls-certificate");
    let missing = ["gateway", "--tls-key", "key.pem", "--tls-certificate", "none.pem"];
    dev.run(&missing).fails_with("cannot use the certificate \"none.pem\"");

    let mut socket = TcpStream::connect(address).unwrap();
    let head = "Host: localhost\r\nContent-Length: 4\r\nExpect: 100-continue\r\n\r\n";
    write!(socket, "PUT /webhdfs/v1/ds/file?op=CREATE&data=true HTTP/1.1\r\n{head}").unwrap();
    socket.read_exact(&mut [0; "HTTP/1.1 100".len()]).unwrap();
    kill_process(Pid::from_child(&gateway.0), Signal::TERM).unwrap();
    wait_until("it stops listening", || TcpStream::connect(address).is_err());
    socket.write_all(b"late").unwrap();
    let mut answer = String::new();
    socket.read_to_string(&mut answer).unwrap();
    assert!(answer.contains("201 Created"), "{answer}");
    assert!(gateway.0.wait().unwrap().success());
    assert_eq!(dev.run(&["cat", "/ds/file"]).ok().text(), "late");
}

#[test]
fn dev_serves_s3_with_keys_that_outlast_a_restart() {
    let dir = tempfile::tempdir().unwrap();
    let start = || {
        let mut command =
            phdfs(&["dev", "--datanodes=1", "--s3-listen=127.0.0.1:0", "--json", "--dir"]);
        let mut dev = Background::spawn(command.arg(dir.path()).stdout(Stdio::piped()));
        let mut line = String::new();
        BufReader::new(dev.0.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
        let row: serde_json::Value = serde_json::from_str(&line).unwrap();
        let [url, id, secret] =
            ["s3_url", "access_key", "secret_key"].map(|key| row[key].as_str().unwrap().to_owned());
        let mut curl = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/s3"));
        curl.env("AWS_ACCESS_KEY_ID", &id).env("AWS_SECRET_ACCESS_KEY", secret);
        assert!(run(curl.args(["curl", &format!("{url}/")])).ok().text().contains("<Buckets>"));
        assert!(dev.end(Signal::INT).success());
        id
    };
    assert_eq!(start(), start());
}

//! Starting and stopping the gateway. What it serves is tested in `tests/` and `hadoop/`.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::TcpStream,
    process::Stdio,
};

use rustix::process::{Pid, Signal, kill_process};

use crate::harness::{Background, Dev, wait_until};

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

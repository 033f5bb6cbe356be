//! Callers of other accounts, and callers who stall.

use std::{fs, time::Duration};

use phdfs_client::{NewUser, Right};
use phdfs_gateway::Gateway;
use phdfs_tests::{contents, wait_until};
use rustix::{process::Uid, thread::set_thread_res_uid};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use super::{Served, outcome};

/// The whole answer to a request from the account `nobody`. `line` is like `GET /ds/file?op=OPEN`.
async fn ask_as_nobody(served: &Served, line: &str) -> String {
    let address = served.address;
    // On Linux each thread has its own uid, and a socket belongs to the one that made it.
    let connect = std::thread::spawn(move || {
        let nobody = Uid::from_raw(65_534);
        set_thread_res_uid(nobody, nobody, nobody).unwrap();
        std::net::TcpStream::connect(address).unwrap()
    });
    let socket = connect.join().unwrap();
    socket.set_nonblocking(true).unwrap();
    let mut socket = TcpStream::from_std(socket).unwrap();
    let line = line.replacen(' ', " /webhdfs/v1", 1);
    let request = format!("{line} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n");
    socket.write_all(request.as_bytes()).await.unwrap();
    let mut answer = String::new();
    socket.read_to_string(&mut answer).await.unwrap();
    answer
}

#[tokio::test(flavor = "multi_thread")]
async fn another_account_needs_a_token_and_gets_only_its_users_rights() {
    let served = Served::start().await;
    served.store([("file".into(), b"secret".to_vec())]).await;
    for line in ["GET /ds/file?op=OPEN&data=true&user.name=root", "DELETE /ds/file?op=DELETE"] {
        let answer = ask_as_nobody(&served, line).await;
        assert!(answer.starts_with("HTTP/1.1 401") && answer.contains("uid 65534"), "{answer}");
    }
    assert_eq!(outcome(served.request("GET /ds/file?op=OPEN")).await, "200 secret");

    let dir = served.cluster.dir();
    let alice = NewUser::new("alice", dir.join("authority"), dir.join("alice"));
    served.client.add_user(alice).await.unwrap();
    let token = fs::read_to_string(dir.join("alice/token")).unwrap();
    let open = format!("GET /ds/file?op=OPEN&data=true&delegation={}", token.trim());
    assert!(ask_as_nobody(&served, &open).await.contains("alice may not read /ds"));
    served.client.set_right("/ds", "alice", Some(Right::Read)).await.unwrap();
    assert!(ask_as_nobody(&served, &open).await.ends_with("\r\n\r\nsecret"));
    assert!(ask_as_nobody(&served, &format!("{open}0")).await.starts_with("HTTP/1.1 403"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_download_that_is_not_read_is_cut_off() {
    let served = Served::start().await;
    served.store([("file".into(), contents(1, 32 << 20))]).await;
    let gateway = Gateway::bind(served.client.clone(), "127.0.0.1:0".parse().unwrap()).unwrap();
    let gateway = gateway.stall_timeout(Duration::from_millis(300)).unwrap();
    let mut socket = TcpStream::connect(gateway.address()).await.unwrap();
    let serving = gateway.serve(std::future::pending());
    tokio::spawn(serving);
    let line = "GET /webhdfs/v1/ds/file?op=OPEN&data=true HTTP/1.1";
    socket.write_all(format!("{line}\r\nHost: localhost\r\n\r\n").as_bytes()).await.unwrap();
    socket.read_exact(&mut [0; 12]).await.unwrap();
    // Empty lines between requests mean nothing. Sending one fails once the other end is gone.
    wait_until("it is cut off", async || socket.write_all(b"\r\n").await.is_err()).await;
}

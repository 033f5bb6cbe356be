//! The status page.

use phdfs_client::acceleration::SlotOptions;
use phdfs_tests::{Cluster, contents, wait_until};
use serde_json::json;

use super::{browser::Browser, get_as};

#[tokio::test(flavor = "multi_thread")]
async fn the_page_follows_the_cluster_in_a_browser_and_names_stay_text() {
    const NAME: &str = "<img src=x onerror=\"document.title='x'\">&amp;";
    const RACK: &str = "</td><script>document.title='x'</script>";
    let mut cluster = Cluster::start(2).await;
    cluster.stop_datanode(0).await;
    cluster.datanodes[0].config.rack = RACK.into();
    cluster.start_all().await;
    let (client, address) = (cluster.client().await, cluster.namenodes[0].config.listen);
    let file = format!("/{NAME}/file");
    client.write(&file, contents(1, 3 << 20)).await.unwrap();

    let mut browser = Browser::open(&format!("http://{address}/")).await;
    wait_until("it is healthy", async || browser.text("#verdict").await == "Healthy").await;
    assert_eq!(browser.text("#namenodes tbody").await.trim(), format!("{address}\tleader"));
    assert!(browser.text("#datanodes tbody").await.contains(&format!("\t{RACK}\tlive\t")));
    let datasets = browser.text("#datasets tbody").await;
    assert!(datasets.starts_with(&format!("/{NAME}\t\t1\t3.0 MiB\t2\t")), "{datasets}");

    // From here on the page is never loaded again.
    client.create_accelerator(NAME, 1 << 30, &["datanode-1"]).await.unwrap();
    client.create_slot(&format!("/{NAME}"), SlotOptions::new(NAME)).await.unwrap();
    let row = format!("{NAME}\t{NAME}\t/{NAME}\tloaded\t3.0 MiB of 3.0 MiB\t1.0 GiB");
    wait_until("the slot shows", async || browser.text("#slots").await.contains(&row)).await;
    let state = "[document.title, document.querySelectorAll('body img, body script').length, \
                 getComputedStyle(document.querySelector('dl')).display]";
    assert_eq!(browser.evaluate(state).await, json!(["phdfs: namenode-1", 0, "flex"]));

    wait_until("reading shows", async || {
        cluster.client().await.read(&file).await.unwrap();
        browser.text("#read").await.ends_with("MiB/s") && browser.text("#written").await == "0 B/s"
    })
    .await;
    cluster.stop_datanode(1).await;
    wait_until("the loss shows", async || browser.text("#verdict").await.contains("lack")).await;
    assert!(browser.text("#datanodes tbody tr:last-child").await.contains("\tdead\t"));
    let repair = browser.text("#repair tbody").await;
    assert!(repair.contains(&format!("\t/{NAME}\twaiting\t1 of 2\t")), "{repair}");

    let warns = "document.getElementById('stale').checkVisibility()";
    assert_eq!(browser.evaluate(warns).await, false);
    cluster.stop_namenode(0).await;
    wait_until("it is called stale", async || browser.evaluate(warns).await == true).await;
    browser.close().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_page_is_for_localhost_unless_it_is_made_public() {
    let mut cluster = Cluster::start(0).await;
    let address = cluster.namenodes[0].config.listen;
    for is_public in [false, true] {
        for (host, is_local) in [
            ("localhost:1", true),
            ("[::1]", true),
            ("localhost.example", false),
            ("10.0.0.1", false),
        ] {
            let (status, body) = get_as(host, address, "/").await;
            assert_eq!(status, if is_local || is_public { 200 } else { 403 }, "{host}: {body}");
            assert_eq!(get_as(host, address, "/metrics").await.0, 200);
        }
        cluster.stop_namenode(0).await;
        cluster.namenodes[0].config.public_status_page = true;
        cluster.start_namenode(0).await;
    }
}

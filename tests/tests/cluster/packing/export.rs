//! Datasets written out as tars.

use std::{io, time::Duration};

use phdfs_client::{Fields, Layout};

use super::*;

async fn export(desk: &Desk, source: &str, name: &str) -> phdfs_client::Result<Report> {
    desk.client.export(source, desk.path(name), Default::default()).await
}

#[tokio::test(flavor = "multi_thread")]
async fn tar_unpacks_a_snapshot_to_the_tree_that_was_stored() {
    let desk = Desk::new().await;
    desk.write_awkward_tree();
    desk.write("src/large", contents(9, LARGE));
    desk.sh("find src -exec touch -d 2001-02-03 {} +; touch -d 1960-01-01 src/empty");
    let put = desk.client.put(desk.path("src"), "/ds/in", options()).await;
    assert_failures(&put.unwrap(), &[]);
    desk.client.create_snapshot("/ds", "v1").await.unwrap();
    desk.client.remove("/ds/in/large").await.unwrap();

    assert_eq!(export(&desk, "/ds@v1/in", "a.tar").await.unwrap().files, 8);
    desk.sh("mkdir out; tar -C out -xpf a.tar");
    assert!(desk.local("out") == desk.local("src"));
    let attributes =
        |dir| desk.sh(&format!("find {dir}/ -mindepth 1 -printf '%P %m %T@\\n' | sort"));
    assert_eq!(attributes("out"), attributes("src"));
    assert_failures(&desk.import(&["a.tar"], "/again", options()).await, &[]);
    desk.assert_stored("/again", "src").await;
    let mtime = async |path| desk.client.stat(path).await.unwrap().mtime;
    assert_eq!(mtime("/again/empty").await, mtime("/ds/in/empty").await);

    assert_eq!(export(&desk, "/ds/in/日本/画像.png", "a.tar").await.unwrap().files, 1);
    assert_eq!(desk.sh("tar -tf a.tar"), "画像.png\n");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_samples_files_are_side_by_side_in_the_tar() {
    let desk = Desk::new().await;
    desk.sh("mkdir -p src/{i,l,x/1.d}; cd src; touch i/{1,2}.{jpg,json} l/{1,2}.txt x/{1,1-b,1.a,1.z,1.d/f}");
    let fields = Fields::parse(["image=i/{}.jpg", "label=l/{}.txt"]).unwrap();
    let options = options().fields(fields).layout(Layout::Mixed { seed: 1 });
    assert_failures(&desk.client.put(desk.path("src"), "/ds", options).await.unwrap(), &[]);
    assert_eq!(export(&desk, "/ds", "a.tar").await.unwrap().files, 11);
    assert_eq!(
        desk.sh("tar -tf a.tar | grep -v /$ | xargs"),
        "i/1.jpg l/1.txt i/1.json i/2.jpg l/2.txt i/2.json x/1 x/1.a x/1.z x/1-b x/1.d/f\n"
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn an_export_that_fails_leaves_the_old_file_and_nothing_else() {
    let mut desk = Desk::new().await;
    desk.write("src/large", contents(1, 2 * LARGE));
    assert_failures(&desk.client.put(desk.path("src"), "/ds", options()).await.unwrap(), &[]);
    desk.write("out/a.tar", "old");
    let message = export(&desk, "/ds", "out/a.tar.gz").await.unwrap_err().to_string();
    assert!(message.contains("plain tar"), "{message}");
    let full = io::Cursor::new([0; 1000]);
    assert!(desk.client.export_to("/ds", full, Default::default()).await.is_err());

    let blocks = walk(desk.cluster.dir()).into_iter();
    for block in blocks.filter(|path| path.extension().is_some_and(|e| e == "blk")) {
        let mut bytes = fs::read(&block).unwrap();
        bytes[6 << 20] ^= 1;
        fs::write(block, bytes).unwrap();
    }
    let impatient = desk.cluster.config().timeout(Duration::from_secs(2));
    desk.client = Client::connect(impatient).await.unwrap();
    let message = export(&desk, "/ds", "out/a.tar").await.unwrap_err().to_string();
    assert!(message.contains("/ds/large"), "{message}");
    assert_eq!(desk.local("out"), [("a.tar".to_owned(), b"old".to_vec())].into());
}

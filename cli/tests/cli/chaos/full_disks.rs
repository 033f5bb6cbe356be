//! Disks with no free byte, or that take no more writes.

use anyhow::ensure;
use phdfs_client::ErrorKind;
use rustix::mount::{MountFlags, mount_remount};

use super::{eventually, has_healed, leader, on_site, site::DATANODES};
use crate::harness::{phdfs, run};

#[test]
fn full_datanodes_are_passed_over_serve_reads_and_are_named_when_too_few_are_left() {
    on_site("filling datanodes", |site, runtime| {
        runtime.block_on(async {
            let client = site.client().await;
            let write = async |path| Ok(client.write(path, path).await?);
            eventually(async || write("/ds/before").await).await;
            DATANODES.take(3).for_each(|node| site.fill_disk(node));
            eventually(async || write("/ds/during").await).await;

            DATANODES.for_each(|node| site.fill_disk(node));
            let error = client.write("/ds/refused", "").await.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Unavailable);
            let said = error.to_string();
            assert!(said.contains("are full") || said.contains("no disk has room"), "{said}");
            assert_eq!(client.stat("/ds/refused").await.unwrap_err().kind(), ErrorKind::NotFound);
            for node in DATANODES {
                site.kill(node);
                site.revive(node);
            }
            assert_eq!(
                eventually(async || Ok(client.read("/ds/during").await?)).await,
                "/ds/during"
            );
            client.remove("/ds/before").await.unwrap();
            eventually(async || {
                ensure!(site.replicas().len() == 1, "the deleted block is still there");
                Ok(())
            })
            .await;

            DATANODES.for_each(|node| site.free_disk(node));
            eventually(async || has_healed(site, &client).await).await;
        });
    });
}

#[test]
fn a_full_namenode_stops_and_says_why_while_the_others_go_on() {
    on_site("filling the leader", |site, runtime| {
        runtime.block_on(async {
            let client = site.client().await;
            let full = eventually(async || leader(&client).await).await;
            site.fill_disk(full);
            // RocksDB has set some room aside, which long names soon use up.
            let (long, mut files) = ("x".repeat(250), 0);
            while !site.has_exited(full) {
                eventually(async || {
                    let mut writer = client.writer("/ds", Default::default()).await?;
                    for file in files..files + 500 {
                        writer.add(&format!("{file}{long}"), "").await?;
                    }
                    Ok(writer.finish().await?.into_result().map(drop)?)
                })
                .await;
                files += 500;
                assert!(files < 99_000, "it never ran out of room");
            }
            let log = site.log(full);
            assert!(log.lines().last().unwrap().contains("No space left on device"), "{log}");

            site.free_disk(full);
            site.kill(full);
            site.revive(full);
            site.kill(eventually(async || leader(&client).await).await);
            eventually(async || Ok(client.write("/ds/last", "").await?)).await;
            assert_eq!(eventually(async || Ok(client.usage("/ds").await?)).await.files, files + 1);
        });
    });
}

#[test]
fn a_write_with_too_few_replicas_names_the_full_datanodes_and_read_only_disks_still_serve() {
    on_site("a warning of full disks", |site, runtime| {
        runtime.block_on(async {
            let client = site.client().await;
            DATANODES.take(3).for_each(|node| site.fill_disk(node));
            eventually(async || {
                ensure!(client.status().await?.datanodes[..3].iter().all(|n| n.free_bytes == 0));
                Ok(())
            })
            .await;
            let config = site.path(DATANODES.start, "../client.toml");
            let mut put = phdfs(&["put", "--config"]);
            let said = run(put.args([&config, &config]).arg("/ds/")).ok().stderr.clone();
            assert!(
                said.contains("the disks of datanode-1, datanode-2, datanode-3 are full"),
                "{said}"
            );

            for node in DATANODES {
                site.kill(node);
                mount_remount(site.path(node, "data"), MountFlags::RDONLY, "").unwrap();
                site.revive(node);
            }
            let read = eventually(async || Ok(client.read("/ds/client.toml").await?)).await;
            assert_eq!(read, std::fs::read(config).unwrap());
        });
    });
}

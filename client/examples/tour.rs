//! Writes a dataset, opens it, and reads an epoch as one of two ranks.

use phdfs_client::{Config, Epoch, ErrorKind, Result, WriteOptions, blocking::Client};

fn main() -> Result<()> {
    // PHDFS_CONFIG names the client.toml that `phdfs dev` or `phdfs init` wrote.
    tour(&Client::connect(Config::from_env()?)?)
}

pub(crate) fn tour(client: &Client) -> Result<()> {
    // A writer packs files into piles. `Client::put` does that for a whole folder.
    let mut writer = client.writer("/tour", WriteOptions::default())?;
    for number in 0..100 {
        writer.add(&format!("digits/{number}.txt"), number.to_string())?;
    }
    writer.finish()?.into_result()?;
    assert_eq!(client.read("/tour/digits/42.txt")?, "42");

    // An open dataset is one version, whatever is changed afterwards.
    let dataset = client.open("/tour")?;
    client.remove("/tour/digits/42.txt")?;
    assert!(client.stat("/tour/digits/42.txt").is_err_and(|e| e.kind() == ErrorKind::NotFound));
    assert_eq!(dataset.read("digits/42.txt")?, "42");

    // Each rank works out its own share of the order, and fetches it ahead of the loop.
    let epoch = Epoch::new(0).seed(7).rank(0, 2);
    for sample in dataset.epoch(&epoch)? {
        let sample = sample?;
        println!("{}: {} bytes", sample.key(), sample.data().len());
    }

    // After 40 samples in all, the job goes on with three ranks.
    assert_eq!(dataset.epoch(&epoch.rank(0, 3).start_at(40))?.count(), 20);
    client.remove_all("/tour")
}

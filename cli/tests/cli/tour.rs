//! The example on the front page of the client's documentation, which needs a cluster.

#[expect(dead_code, reason = "its `main` reads the environment")]
#[path = "../../../client/examples/tour.rs"]
mod example;

use phdfs_client::{Config, blocking::Client};

use crate::harness::Dev;

#[test]
fn the_tour_runs_and_can_run_again() {
    let dev = Dev::start(1);
    let client = Client::connect(Config::load(dev.path("cluster/client.toml")).unwrap()).unwrap();
    for _ in 0..2 {
        example::tour(&client).unwrap();
    }
}

//! Feeding a training job: which samples each rank takes at each step, and fetching them in time.
//!
//! ```no_run
//! use phdfs_client::{Epoch, training::{Join, Planner}};
//!
//! # async fn train(client: phdfs_client::Client) -> phdfs_client::Result<()> {
//! let (images, captions) = (client.open("/images").await?, client.open("/captions").await?);
//! let pairs = Join::new([("image", images), ("caption", captions)], false)?;
//!
//! let steps = Planner::new(pairs.len(), 32).steps(&Epoch::new(0).seed(7).rank(0, 8))?;
//! let batches = steps.map(|batch| batch.samples);
//! let mut consumers = pairs.consumers(batches, 4, [["image"], ["caption"]])?;
//! let mut text_tower = consumers.remove(1);
//! # drop(consumers);
//! while let Some(batch) = text_tower.next().await {
//!     for row in batch? {
//!         println!("{}: {:?}", row.key(), row.item("caption").next());
//!     }
//! }
//! # Ok(()) }
//! ```

mod balance;
mod consumers;
mod join;
mod lookahead;
mod mix;
mod node;
mod pool;
mod position;
mod request;
mod rows;
mod schedule;
mod slices;
mod steps;
mod weights;
mod windows;

pub use consumers::Consumer;
pub use join::{Item, Join};
pub use lookahead::Lookahead;
pub use mix::{Mix, MixSource};
pub use pool::Sizes;
#[doc(hidden)]
pub use position::{Pass, Place, Position};
pub use request::{Request, Row};
pub use schedule::{Drawn, PartitionedDataset, Scheduler, ShardedDataset, scheduler};
pub use steps::{Balance, Batch, Cursor, Phase, Planner, Steps, Tail, sample_seed};
pub use weights::Weights;
pub use windows::WindowOptions;

//! `dataset create` and `info`.

use std::fmt::Display;

use anyhow::Result;
use bytesize::ByteSize;
use clap::{Args, Subcommand};
use indicatif::HumanCount;
use phdfs_client::{ClassMix, SizeClass, Survey, acceleration::DatasetOptions};
use serde_json::{Value, json};

use super::{
    packing::{self, PileBy},
    slot::{self, SlotArgs},
};
use crate::{
    context::Context,
    output::{Output, count, note},
};

const BAR_WIDTH: u64 = 30;

/// Create a dataset, or look at one as a whole
#[derive(Subcommand)]
pub enum Dataset {
    Create(Box<Create>),
    /// Show its layout: files, piles, sizes, dead bytes, and how well `piles` order mixes classes
    Info {
        /// /dataset or /dataset@snapshot
        dataset: String,
    },
}

/// Create an empty dataset, or a read-only view of S3, HDFS or a shared filesystem
///
/// With --source, the accelerator's datanodes read the source with their own credentials. The
/// command ends once it is listed, and the dataset can be read while it loads.
#[derive(Args)]
pub struct Create {
    /// /dataset
    dataset: String,
    /// The replicas of each block [default: the cluster's]
    #[arg(long, value_name = "N", conflicts_with = "source")]
    replication: Option<u8>,
    /// Give it a slot on this accelerator
    #[arg(long, value_name = "NAME")]
    accelerator: Option<String>,
    /// The slot's name [default: the dataset's]
    #[arg(long, value_name = "NAME", requires = "accelerator")]
    slot: Option<String>,
    #[command(flatten)]
    slot_args: SlotArgs,
    /// Where its files lie: s3://BUCKET/PREFIX, hdfs://HOST:PORT/DIR or file:///DIR
    #[arg(long, value_name = "URL", requires = "accelerator")]
    source: Option<String>,
    /// Which of the source's files share a pile [default: dir]
    #[arg(long, value_name = "LAYOUT", ignore_case = true, requires = "source")]
    pile_by: Option<PileBy>,
    /// Declare one of a sample's files in the source, as for `put`
    #[arg(long = "field", value_name = "NAME=PATTERN", requires = "source")]
    fields: Vec<String>,
}

impl Create {
    async fn run(self, cx: &Context) -> Result<()> {
        let mut options = DatasetOptions::default();
        options =
            self.pile_by.map(|by| by.layout(0)).into_iter().fold(options, DatasetOptions::layout);
        options = self.replication.into_iter().fold(options, DatasetOptions::replication);
        options = self.source.into_iter().fold(options, DatasetOptions::source);
        options = packing::fields(&self.fields)?.into_iter().fold(options, DatasetOptions::fields);
        let client = cx.client().await?;
        let Some(accelerator) = self.accelerator else {
            return Ok(client.create_dataset(&self.dataset, options).await?);
        };
        let name = self.slot.unwrap_or_else(|| self.dataset.trim_matches('/').into());
        let slot = self.slot_args.options(accelerator, &name)?;
        client.create_dataset(&self.dataset, options.slot(slot)).await?;
        slot::follow(cx, &client, &name, self.slot_args.wait).await
    }
}

impl Dataset {
    pub async fn run(self, cx: &Context) -> Result<()> {
        let dataset = match self {
            Self::Create(create) => return create.run(cx).await,
            Self::Info { dataset } => dataset,
        };
        let survey = cx.client().await?.survey(&dataset).await?;
        cx.out.json(|| as_json(&survey))?;
        print(&cx.out, &survey)?;
        cx.out.flush()?;
        survey.class_mix.warning().into_iter().for_each(|why| note(format_args!("Note: {why}")));
        Ok(())
    }
}

fn fields(survey: &Survey) -> Vec<String> {
    survey.fields.iter().flat_map(|fields| fields.iter()).map(ToString::to_string).collect()
}

fn as_json(survey: &Survey) -> Value {
    let size = |s: &SizeClass| json!({ "below": s.below, "files": s.files, "bytes": s.bytes });
    let ClassMix { batch_size, classes, uniform_classes, .. } = survey.class_mix;
    json!({
        "path": survey.path,
        "version": survey.version,
        "files": survey.files,
        "bytes": survey.bytes,
        "stored_bytes": survey.stored_bytes,
        "samples": survey.samples,
        "incomplete_samples": survey.incomplete_samples,
        "fields": fields(survey),
        "layout": survey.layout,
        "piles": survey.piles,
        "blocks": survey.blocks,
        "fill": survey.fill(),
        "dead_bytes": survey.dead_bytes,
        "sizes": survey.sizes.iter().map(size).collect::<Vec<_>>(),
        "class_mix": { "batch_size": batch_size, "piles": classes, "global": uniform_classes },
    })
}

fn print(out: &Output, survey: &Survey) -> Result<()> {
    let line = |label: &str, value: &dyn Display| out.text(format_args!("{label:<11}{value}"));
    line("dataset", &format_args!("{}, version {}", survey.path, survey.version))?;
    line("files", &format_args!("{} ({})", HumanCount(survey.files), ByteSize(survey.bytes)))?;
    if survey.stored_bytes < survey.bytes {
        line("stored", &format_args!("{}, compressed", ByteSize(survey.stored_bytes)))?;
    }
    if survey.fields.is_some() {
        let (complete, others) =
            (HumanCount(survey.samples), HumanCount(survey.incomplete_samples));
        line("samples", &format_args!("{complete} complete, {others} incomplete"))?;
    }
    fields(survey).iter().try_for_each(|field| line("field", field))?;
    line("layout", &survey.layout.unwrap_or("as written"))?;
    let (piles, blocks) = (HumanCount(survey.piles), count(survey.blocks, "block"));
    line("piles", &format_args!("{piles} in {blocks}, {:.0}% full", survey.fill() * 100.0))?;
    line("dead", &ByteSize(survey.dead_bytes))?;
    let ClassMix { batch_size, classes, uniform_classes, .. } = survey.class_mix;
    let mix = format!(
        "{classes:.1} classes in a batch of {batch_size} in `piles` order, \
         {uniform_classes:.1} in a uniform shuffle"
    );
    line("class mix", &mix)?;
    let most = survey.sizes.iter().map(|class| class.files).max().unwrap_or(1);
    for (row, SizeClass { below, files, bytes, .. }) in survey.sizes.iter().enumerate() {
        let bar = "#".repeat((files * BAR_WIDTH).div_ceil(most) as usize);
        let (below, bytes) = (format!("{:.0}", ByteSize(*below)), ByteSize(*bytes).to_string());
        let text =
            format!("< {below:<7} {:>11} {bytes:>10}  {bar}", HumanCount(*files).to_string());
        line(if row == 0 { "sizes" } else { "" }, &text.trim_end())?;
    }
    Ok(())
}

//! `dataset info`.

use std::fmt::Display;

use anyhow::Result;
use bytesize::ByteSize;
use clap::{Args, Subcommand};
use indicatif::HumanCount;
use phdfs_client::{ClassMix, SizeClass, Survey};
use serde_json::{Value, json};

use crate::{
    context::Context,
    output::{Output, count, note},
};

const BAR_WIDTH: u64 = 30;

/// Look at a dataset as a whole
#[derive(Args)]
pub struct Dataset {
    #[command(subcommand)]
    action: Action,
}

#[derive(Subcommand)]
enum Action {
    /// Show its layout: files, piles, sizes, dead bytes, and how well `piles` order mixes classes
    Info {
        /// /dataset or /dataset@snapshot
        dataset: String,
    },
}

impl Dataset {
    pub async fn run(self, cx: &Context) -> Result<()> {
        let Action::Info { dataset } = self.action;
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
        "samples": survey.samples,
        "incomplete_samples": survey.incomplete_samples,
        "fields": fields(survey),
        "layout": survey.layout,
        "piles": survey.piles,
        "blocks": survey.blocks,
        "fill": survey.fill(),
        "dead_bytes": survey.dead_bytes,
        "sizes": survey.sizes.iter().map(size).collect::<Vec<_>>(),
        "class_mix": { "batch_size": batch_size, "piles": classes, "uniform": uniform_classes },
    })
}

fn print(out: &Output, survey: &Survey) -> Result<()> {
    let line = |label: &str, value: &dyn Display| out.text(format_args!("{label:<11}{value}"));
    line("dataset", &format_args!("{}, version {}", survey.path, survey.version))?;
    line("files", &format_args!("{} ({})", HumanCount(survey.files), ByteSize(survey.bytes)))?;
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

//! `doctor`.

use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Args;
use phdfs_client::internal::{Finding, Verdict, diagnose};
use phdfs_common::wire::datanode::MAX_FILLER_TIME;
use serde_json::json;

use crate::{context::Context, output::count, progress::with_bar};

/// Check this machine against its cluster, and say what to do about each fault
///
/// It checks the config, certificates and their expiry, clocks, versions, every node's ports,
/// limits on open files, and the rate from each datanode. The status is 1 if a check has failed,
/// and 0 if there are only warnings.
#[derive(Args)]
pub struct Doctor {
    /// How long each datanode sends from its memory, one after the other; 0s measures no rates
    #[arg(long, value_name = "TIME", default_value = "500ms")]
    #[arg(value_parser = humantime::parse_duration)]
    rate_time: Duration,
}

impl Doctor {
    pub async fn run(self, cx: &Context) -> Result<()> {
        ensure!(
            self.rate_time <= MAX_FILLER_TIME,
            "--rate-time must be at most {MAX_FILLER_TIME:?}"
        );
        let config = cx.config_path()?;
        let check = |progress| diagnose(&config, self.rate_time, progress);
        let (findings, _) = with_bar("Checking", check).await?;
        let printed = print(cx, &findings);
        let with = |status| findings.iter().filter(|one| one.status == status).count() as u64;
        let (failed, warnings) = (with(Verdict::Failed), count(with(Verdict::Warning), "warning"));
        // Before a closed pipe can turn the verdict into a success.
        ensure!(failed == 0, "{} failed; {warnings}", count(failed, "check"));
        printed?;
        cx.out.text(format_args!("No check failed; {warnings}"))
    }
}

/// As text, all that is well with one machine is one line.
fn print(cx: &Context, findings: &[Finding]) -> Result<()> {
    findings.iter().try_for_each(|finding| cx.out.json(|| json!(finding)))?;
    for of_one in findings.chunk_by(|a, b| a.subject == b.subject) {
        let subject = &of_one[0].subject;
        let (well, unwell): (Vec<_>, Vec<_>) =
            of_one.iter().partition(|one| one.status == Verdict::Ok);
        if !well.is_empty() {
            let details = Vec::from_iter(well.iter().map(|one| one.detail.as_str()));
            cx.out.text(format_args!("ok       {subject}: {}", details.join(", ")))?;
        }
        for Finding { status, detail, remedy, .. } in unwell {
            let status = if *status == Verdict::Failed { "failed" } else { "warning" };
            // The error of a config quotes its line.
            let text = format!(
                "{subject}: {}\nRemedy: {}",
                detail.trim_end(),
                remedy.as_deref().unwrap_or_default()
            );
            for (line, label) in text.lines().zip([status].into_iter().chain(std::iter::repeat("")))
            {
                cx.out.text(format_args!("{label:9}{line}"))?;
            }
        }
    }
    cx.out.flush()
}

//! The last two minutes of throughput, drawn.

use std::time::Duration;

use bytesize::ByteSize;
use maud::{Markup, html};

use crate::pile_manager::{HISTORY, Rate};

/// So that a trickle does not fill the chart.
const LEAST_SCALE_BYTES: u64 = 1 << 20;

/// The picture is one unit wide for each second, and 100 high.
pub(super) fn throughput(history: &[(Duration, Rate)]) -> Markup {
    let peak = history.iter().map(|(_, rate)| rate.read.max(rate.written)).max().unwrap_or(0);
    let scale = peak.max(LEAST_SCALE_BYTES).checked_next_power_of_two().unwrap_or(u64::MAX);
    let points = |bytes: fn(&Rate) -> u64| -> String {
        let point = |(age, rate): &(Duration, Rate)| {
            let x = HISTORY.saturating_sub(*age).as_secs_f64();
            format!("{x:.1},{:.1} ", 100.0 - 100.0 * bytes(rate) as f64 / scale as f64)
        };
        history.iter().map(point).collect()
    };
    let seconds = HISTORY.as_secs();
    html! {
        figure {
            .axis { span { (ByteSize(scale)) "/s" } }
            svg viewBox={ "0 0 " (seconds) " 100" } preserveAspectRatio="none"
                role="img" aria-label="Bytes read and written in each second" {
                polyline.written points=(points(|rate| rate.written)) {}
                polyline.read points=(points(|rate| rate.read)) {}
            }
            .axis { span { (seconds) " s ago" } span { "now" } }
        }
    }
}

//! The status page. `html!` escapes every value that it is given, so names stay text.

use bytesize::ByteSize;
use maud::{DOCTYPE, Markup, Render, html};
use phdfs_common::{
    stored::DatasetRecord,
    wire::{
        namenode::Page,
        slot_states::{Accelerator, Slot, SlotState},
        stripes::Redundancy,
    },
};

use super::{
    chart,
    overview::{DatanodeOverview, Overview},
};
use crate::consensus::MemberRole;

const MAX_BLOCKS_LISTED: usize = 20;

/// A number with its thousands set apart.
struct Count(u64);

impl Render for Count {
    fn render_to(&self, html: &mut String) {
        let digits = self.0.to_string();
        for (at, digit) in digits.char_indices() {
            if at > 0 && (digits.len() - at).is_multiple_of(3) {
                html.push(',');
            }
            html.push(digit);
        }
    }
}

/// The class that colours a state. The words say the same.
const GOOD: &str = "good";
const WEAK: &str = "weak";
const BAD: &str = "bad";

pub(super) fn render(
    name: &str,
    readiness: Result<(), &str>,
    overview: &Overview,
    first_datasets: &Page<DatasetRecord>,
    accelerators: Option<&[Accelerator]>,
) -> Markup {
    let (class, verdict) = verdict(readiness, overview, accelerators.unwrap_or_default());
    html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { "phdfs: " (name) }
                link rel="icon" href="data:,";
                link rel="stylesheet" href="page.css";
                script src="page.js" defer {}
            }
            body {
                p #stale .verdict .bad role="alert" hidden {
                    (name) " does not answer. This is what it last showed."
                }
                main {
                    header {
                        h1 { "phdfs" }
                        p { "Cluster " (overview.cluster) ", as " (name) " sees it" }
                    }
                    p #verdict .verdict .(class) { (verdict) }
                    (summary(overview))
                    .pair {
                        section #throughput { h2 { "Throughput" } (chart::throughput(&overview.history)) }
                        section #namenodes { h2 { "Namenodes" } (namenodes(overview)) }
                    }
                    section #datanodes { h2 { "Datanodes" } (datanodes(&overview.datanodes)) }
                    section #repair { h2 { "Blocks under repair" } (repair(overview)) }
                    section #datasets { h2 { "Datasets" } (datasets(first_datasets, &overview.datasets)) }
                    section #slots { h2 { "Slots" } (slots(accelerators)) }
                }
            }
        }
    }
}

/// The worst thing that there is to say.
fn verdict(
    readiness: Result<(), &str>,
    overview: &Overview,
    accelerators: &[Accelerator],
) -> (&'static str, String) {
    let Overview { health, datanodes, group, .. } = overview;
    let dead = overview.dead_datanodes();
    let silent = group.silent_members();
    let mut slots = accelerators.iter().flat_map(|accelerator| &accelerator.slots);
    let has_troubled_slot = slots.any(|slot| slot.problem.is_some());
    let mut live = datanodes.iter().map(|node| &node.status).filter(|node| node.is_live);
    let (missing, lacking) = (health.missing, health.under_replicated);
    let (class, verdict) = match readiness {
        Err(why) => return (BAD, format!("This namenode is not ready: {why}")),
        _ if missing + lacking > 0 && !overview.has_heard_all => {
            (WEAK, "Just started, and waiting for the datanodes to report")
        }
        _ if missing > 0 => (BAD, "Some files cannot be read: their blocks have no live replica"),
        _ if live.clone().next().is_none() => (BAD, "No datanode is live"),
        _ if lacking > 0 => (WEAK, "Every file can be read, but some blocks lack replicas"),
        _ if dead > 0 => (WEAK, "Every block has its replicas, but a datanode is dead"),
        _ if live.any(|node| node.capacity_bytes == 0) => {
            (WEAK, "A datanode has no disk that it can write to")
        }
        _ if silent > 0 => (WEAK, "Every block has its replicas, but a namenode does not answer"),
        _ if has_troubled_slot => (WEAK, "Every block has its replicas, but a slot has a problem"),
        _ if overview.is_restored => {
            (WEAK, "Restored from a backup: nothing is deleted until `phdfs admin recover`")
        }
        _ => (GOOD, "Healthy"),
    };
    (class, verdict.into())
}

fn summary(Overview { datanodes, health, piles, rate, .. }: &Overview) -> Markup {
    let live = datanodes.iter().map(|node| &node.status).filter(|node| node.is_live);
    let capacity: u64 = live.clone().map(|node| node.capacity_bytes).sum();
    let free: u64 = live.clone().map(|node| node.free_bytes).sum();
    html! {
        dl {
            div { dt { "Datanodes" } dd { (live.count()) small { " of " (datanodes.len()) " live" } } }
            div { dt { "Free" } dd { (ByteSize(free)) small { " of " (ByteSize(capacity)) } } }
            div { dt { "Blocks" } dd { (Count(health.blocks)) small { " with " (Count(*piles)) @if *piles == 1 { " pile" } @else { " piles" } } } }
            div { dt.read { "Reading" } dd #read { (ByteSize(rate.read)) "/s" } }
            div { dt.written { "Writing, all replicas" } dd #written { (ByteSize(rate.written)) "/s" } }
        }
    }
}

/// Columns after the first `words` hold numbers.
fn table(titles: &[&str], words: usize, rows: Markup) -> Markup {
    html! {
        .scroll {
            table {
                thead { tr { @for (at, title) in titles.iter().enumerate() { th.n[at >= words] { (title) } } } }
                tbody { (rows) }
            }
        }
    }
}

fn namenodes(Overview { group, .. }: &Overview) -> Markup {
    let rows = html! {
        @for (address, role) in &group.members {
            @let (class, role) = match role {
                MemberRole::Leader => (GOOD, "leader"),
                MemberRole::Follower => (GOOD, "follower"),
                MemberRole::Silent => (BAD, "does not answer"),
                MemberRole::Unknown => ("", "not known here"),
            };
            tr { td { (address) } td { span.state.(class) { (role) } } }
        }
    };
    table(&["Address", "State"], 2, rows)
}

fn datanodes(datanodes: &[DatanodeOverview]) -> Markup {
    if datanodes.is_empty() {
        return html! { p.none { "None has reported since this namenode started." } };
    }
    let rows = html! {
        @for DatanodeOverview { status, is_stopping, rate } in datanodes {
            @let (class, state) = match (status.is_live, is_stopping) {
                _ if status.blocks_to_leave == Some(0) => ("", "decommissioned"),
                (true, false) if status.blocks_to_leave.is_some() => (WEAK, "leaving"),
                (true, false) if status.capacity_bytes == 0 => (BAD, "no disk"),
                (true, false) => (GOOD, "live"),
                (true, true) => (WEAK, "stopping"),
                (false, true) => (BAD, "stopped"),
                (false, false) => (BAD, "dead"),
            };
            @let used = status.capacity_bytes.saturating_sub(status.free_bytes);
            tr {
                td { bdi { (status.name) } }
                td { bdi { (status.peer.address) } }
                td { bdi { (status.rack) } }
                td { span.state.(class) { (state) } }
                td { progress value=(used) max=(status.capacity_bytes) {} }
                td.n { (ByteSize(status.free_bytes)) }
                td.n { (ByteSize(status.capacity_bytes)) }
                td.n { (Count(status.blocks)) }
                td.n { (ByteSize(rate.read)) "/s" }
                td.n { (ByteSize(rate.written)) "/s" }
            }
        }
    };
    let titles = [
        "Name", "Address", "Rack", "State", "Used", "Free", "Capacity", "Blocks", "Reading",
        "Writing",
    ];
    html! {
        (table(&titles, 5, rows))
        p.none { small { "One that has been down since before this namenode started is not listed." } }
    }
}

fn repair(Overview { health, in_repair, group, .. }: &Overview) -> Markup {
    if health.problems.is_empty() {
        return html! { p.none { "No block lacks a replica." } };
    }
    let rows = html! {
        @for problem in health.problems.iter().take(MAX_BLOCKS_LISTED) {
            @let (class, state) = match problem.replicas + problem.damaged {
                0 if !problem.can_be_rebuilt => (BAD, "missing"),
                _ if in_repair.contains(&problem.block) => (WEAK, "being repaired"),
                _ if group.is_leader => (WEAK, "waiting"),
                _ => (WEAK, "lacks replicas"),
            };
            tr {
                td { code { (problem.block) } }
                td { "/" bdi { (problem.dataset) } }
                td { span.state.(class) { (state) } }
                td.n { (problem.replicas) " of " (problem.wanted) }
                td.n { (problem.damaged) }
            }
        }
    };
    html! {
        p.none {
            (Count(health.under_replicated)) " under-replicated, " (Count(health.missing)) " missing. "
            "A block waits for a datanode to spare, or until a silent one is given up."
            @if health.problems.len() > MAX_BLOCKS_LISTED { " These are the worst." }
        }
        (table(&["Block", "Dataset", "State", "Replicas", "Damaged"], 3, rows))
    }
}

fn datasets(Page { rows: datasets, is_last }: &Page<DatasetRecord>, all: &[Redundancy]) -> Markup {
    if datasets.is_empty() {
        return html! { p.none { "None yet. " code { "phdfs put" } " makes one." } };
    }
    let rows = html! {
        @for dataset in datasets {
            @let (space, quota) = (dataset.space, dataset.access.quota);
            tr {
                td { "/" bdi { (dataset.name) } }
                td { bdi { (dataset.access.owner.as_deref().unwrap_or_default()) } }
                td.n {
                    (Count(space.files))
                    @if let Some(most) = quota.files { small { " of " (Count(most)) } }
                }
                td.n {
                    (ByteSize(space.pile_bytes))
                    @if let Some(most) = quota.bytes { small { " of " (ByteSize(most)) } }
                }
                @let own = all.binary_search_by_key(&&dataset.name, |one| &one.dataset).ok().map(|at| &all[at]);
                td.n {
                    @if let Some(code) = own.and_then(|own| own.code) { (code) } @else { (dataset.replication) }
                }
                td.n { @if let Some(own) = own { (ByteSize(own.disk_bytes)) } }
                td.n {
                    @match own.map(|own| own.failures_tolerated) {
                        Some(Some(failures)) => (failures),
                        Some(None) => span.state.(BAD) { "incomplete" },
                        None => {}
                    }
                }
                td.n { (ByteSize(space.held_bytes)) }
                td.n { (Count(space.piles)) }
            }
        }
    };
    let titles = [
        "Name",
        "Owner",
        "Files",
        "Size",
        "Replicas or code",
        "On disk",
        "Failures tolerated",
        "Held by old versions",
        "Piles",
    ];
    html! {
        (table(&titles, 2, rows))
        @if !is_last {
            p.none { "These are the first " (datasets.len()) ". " code { "phdfs ls /" } " lists all." }
        }
    }
}

fn slots(accelerators: Option<&[Accelerator]>) -> Markup {
    let Some(accelerators) = accelerators else {
        return html! { p.none { "Only the leader knows how the slots are doing." } };
    };
    let slots: Vec<_> = accelerators.iter().flat_map(|accelerator| &accelerator.slots).collect();
    let titles = ["Name", "Accelerator", "Dataset", "State", "Loaded", "Capacity", "Hit rate"];
    html! {
        @for Accelerator { name, capacity_bytes, allotted_bytes, datanodes, .. } in accelerators {
            p.none {
                "Accelerator " bdi { (name) } ": " (ByteSize(*allotted_bytes)) " of "
                (ByteSize(*capacity_bytes)) " allotted, on " bdi { (datanodes.join(", ")) }
            }
        }
        @if slots.is_empty() {
            p.none { "No dataset has a slot." }
        } @else {
            (table(&titles, 4, html! { @for own in slots { (slot(own)) } }))
        }
    }
}

fn slot(slot: &Slot) -> Markup {
    let class = match slot.state {
        _ if slot.problem.is_some() => BAD,
        SlotState::Loaded | SlotState::Full => GOOD,
        SlotState::Stopped => "",
        _ => WEAK,
    };
    let (loaded, total) = (slot.loaded_bytes, slot.bytes);
    html! {
        tr {
            td { bdi { (slot.name) } }
            td { bdi { (slot.accelerator) } }
            td {
                bdi dir="ltr" { (slot.dataset) }
                @if let Some(source) = &slot.source { br; small { bdi { (source) } } }
            }
            td {
                span.state.(class) { (slot.state) }
                @if let Some(problem) = &slot.problem { br; small { bdi { (problem) } } }
            }
            td.n { (ByteSize(loaded)) small { " of " (ByteSize(total)) } }
            td.n { (ByteSize(slot.capacity_bytes)) }
            td.n { @if let Some(rate) = slot.hit_rate() { (format!("{:.0}%", 100.0 * rate)) } }
        }
    }
}

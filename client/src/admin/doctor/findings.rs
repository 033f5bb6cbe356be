//! What each observation means, and what to do about it. Nothing here looks at a clock or a socket.

use std::{fmt::Display, ops::Range, time::Duration};

use bytesize::ByteSize;
use phdfs_common::{
    clock::Timestamp,
    limits::BLOCK_DATA_BYTES,
    transport::{Role, TransportError},
    wire::{
        Refusal,
        namenode::{ClusterStatus, DatanodeStatus},
        stripes::Redundancy,
    },
};
use serde::Serialize;

use super::nodes::{Answer, Failure, Http, Visit};
use crate::Error;

/// The same as for the alert in `deploy/alerts.yml`.
const RENEW_WITHIN: Duration = Duration::from_secs(30 * 24 * 3600);
/// More than a machine whose clock is being set ever drifts.
const NOTABLE_SKEW: Duration = Duration::from_secs(2);
/// Grants are renewed this long before they expire, with the default `timing.grant`.
const HARMFUL_SKEW: Duration = Duration::from_secs(11 * 60);
/// A little under what gigabit Ethernet carries.
const SLOW_BYTES_A_SECOND: u64 = 100_000_000;
/// A process's own files, and its connections to each datanode in a burst.
const OWN_FILES: (u64, u64) = (512, 4);
/// What a datanode takes for each loader worker, and the workers that it should hold.
const DATANODE_FILES: (u64, u64) = (3, 4096);
const SET_CLOCKS: &str = "keep the clocks of all machines set, with chrony or systemd-timesyncd";
const RENEW: &str = "have an admin run `phdfs admin renew` on the certificate, and put it back";
const SEE_LOG: &str = "see the node's log, and `phdfs status`";

/// How a check came out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    /// Nothing needs doing.
    Ok,
    /// Jobs run, but slowly or not for long.
    Warning,
    /// Jobs fail, or the cluster has less to spare than it should.
    Failed,
}

/// One check of one machine. `phdfs doctor --json` prints it as it is.
#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    /// This machine, the cluster, or a node.
    pub subject: String,
    /// The kind of check, such as `clock`.
    pub check: &'static str,
    /// How it came out.
    pub status: Verdict,
    /// What was seen.
    pub detail: String,
    /// What to do, unless it is ok.
    pub remedy: Option<String>,
    /// For the check `rate`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bytes_per_second: Option<u64>,
}

#[derive(Default)]
pub(super) struct Findings {
    subject: String,
    all: Vec<Finding>,
}

fn date(time: Timestamp) -> String {
    format!("{:.10}", humantime::format_rfc3339(time.max(Timestamp(0)).into()).to_string())
}

impl Findings {
    pub fn into_vec(self) -> Vec<Finding> {
        self.all
    }

    /// Says what the next findings are about.
    pub fn about(&mut self, subject: impl Into<String>) {
        self.subject = subject.into();
    }

    fn add(
        &mut self,
        check: &'static str,
        status: Verdict,
        detail: impl Display,
        remedy: Option<String>,
    ) {
        let (subject, detail) = (self.subject.clone(), detail.to_string());
        self.all.push(Finding { subject, check, status, detail, remedy, bytes_per_second: None });
    }

    pub fn ok(&mut self, check: &'static str, detail: impl Display) {
        self.add(check, Verdict::Ok, detail, None);
    }

    pub fn warn(&mut self, check: &'static str, detail: impl Display, remedy: impl Into<String>) {
        self.add(check, Verdict::Warning, detail, Some(remedy.into()));
    }

    pub fn fail(&mut self, check: &'static str, detail: impl Display, remedy: impl Into<String>) {
        self.add(check, Verdict::Failed, detail, Some(remedy.into()));
    }

    pub fn certificate(&mut self, valid: Range<Timestamp>, now: Timestamp) {
        let (check, end) = ("certificate", date(valid.end));
        if now >= valid.end {
            self.fail(check, format!("the certificate expired on {end}"), RENEW);
        } else if now < valid.start {
            let (start, today) = (date(valid.start), date(now));
            let detail = format!("the certificate starts on {start}, and the clock says {today}");
            self.fail(check, detail, SET_CLOCKS);
        } else if now.after(RENEW_WITHIN) > valid.end {
            self.warn(check, format!("the certificate expires on {end}"), RENEW);
        } else {
            self.ok(check, format!("certified until {end}"));
        }
    }

    pub fn own_file_limit(&mut self, limit: u64, datanodes: usize) {
        let needed = OWN_FILES.0 + OWN_FILES.1 * datanodes as u64;
        if limit >= needed {
            return self.ok("open_files", format!("{limit} open files"));
        }
        let detail =
            format!("a process may have {limit} open files, and a reader can need {needed}");
        self.warn("open_files", detail, format!("run `ulimit -n {}` before a job", 2 * needed));
    }

    pub fn no_leader(&mut self, error: &Error) {
        let remedy =
            "start more than half of the namenodes, and let them reach each other over UDP";
        self.fail("leader", error, error.refusal().and_then(remedy_for).unwrap_or(remedy));
    }

    /// `configured` is how many namenodes the config names.
    pub fn cluster(&mut self, status: &ClusterStatus, configured: usize) {
        self.ok("leader", format!("{} is led by {}", status.cluster, status.leader));
        let members = Vec::from_iter(status.namenodes.iter().map(|member| &member.address));
        if configured < members.len() {
            let detail = format!("the config names {configured} of {} namenodes", members.len());
            self.warn("config", detail, format!("set `namenodes = {members:?}`"));
        }
        if status.is_restored || status.lacks_files {
            self.fail(
                "namespace",
                "the namespace was lost or restored",
                "run `phdfs admin recover`",
            );
        }
        if status.datanodes.is_empty() {
            let remedy = "start the datanodes, and let them reach the namenodes over UDP";
            self.fail("heartbeats", "no datanode has reported", remedy);
        }
    }

    /// This also shows the loss of a datanode that the leader has never heard from.
    pub fn datasets(&mut self, datasets: &[Redundancy]) {
        let remedy = "start the datanodes that are down; `phdfs status` and `phdfs fsck` say more";
        for Redundancy { dataset, replication, code, failures_tolerated, .. } in datasets {
            // Blocks are replicated until they are encoded.
            let usual = replication.saturating_sub(1).min(code.map_or(u8::MAX, |code| code.parity));
            match failures_tolerated {
                None => {
                    self.fail("replicas", format!("files of /{dataset} are out of reach"), remedy)
                }
                Some(left) if *left < usual => {
                    let detail =
                        format!("/{dataset} can lose {left} more datanodes, and not {usual}");
                    self.warn("replicas", detail, remedy);
                }
                Some(_) => {}
            }
        }
    }

    pub fn visit(&mut self, role: Role, Visit { answer, http }: &Visit) {
        let (check, protocol) = own_protocol(role);
        let Answer { info, during } = match answer {
            Ok(answer) => answer,
            Err(failure) => {
                let is_running = matches!(http, Some(Http::Ready | Http::NotReady(_)));
                return self.unanswered(role, failure, is_running);
            }
        };
        let millis = (during.end.0 - during.start.0) as f64 / 1e6;
        self.ok(check, format!("{protocol} in {millis:.1} ms"));
        http.iter().for_each(|http| self.http(http));
        match env!("CARGO_PKG_VERSION") {
            own if own == info.version => self.ok("version", format!("version {own}")),
            own => self.warn(
                "version",
                format!("it runs version {}, and this is {own}", info.version),
                "upgrade the older side, so that all nodes and clients are of one release",
            ),
        }
        self.clock(info.now, during);
        self.certificate(Timestamp(0)..info.certificate_expiry, during.end);
        if role == Role::Datanode {
            self.datanode_file_limit(info.max_open_files);
        }
    }

    fn unanswered(&mut self, role: Role, failure: &Failure, is_running: bool) {
        let (check, protocol) = own_protocol(role);
        match failure {
            Failure::Name(_) => {
                self.fail(check, failure, "correct the name, or add it to DNS or /etc/hosts")
            }
            Failure::OtherNode(_) => {
                self.fail(check, failure, "correct `advertise` in its config, or its name in DNS");
            }
            Failure::Transport(TransportError::Untrusted(why))
                if why.contains("certificate expired") =>
            {
                self.fail("certificate", "its certificate has expired", RENEW);
            }
            Failure::Refused(refusal) => {
                self.fail(check, failure, remedy_for(refusal).unwrap_or(SEE_LOG))
            }
            Failure::Transport(TransportError::OtherProtocol { .. }) => {
                self.fail("version", failure, "install one release on all nodes and clients");
            }
            Failure::Transport(TransportError::Untrusted(_)) => self.fail(
                "certificate",
                failure,
                "use this cluster's own config and `tls`, and see that both clocks are set",
            ),
            Failure::Transport(_) if is_running => self.fail(
                check,
                format!("HTTP answers at its port, but phdfs's own {protocol} does not: {failure}"),
                format!(
                    "let {protocol} through to that port, and see that it is a {}'s",
                    role.as_str()
                ),
            ),
            Failure::Transport(TransportError::Silent | TransportError::Stalled) => self.fail(
                check,
                format!("{protocol}: no answer"),
                format!(
                    "start the node if it is down or hangs, or let {protocol} through to its port"
                ),
            ),
            Failure::Transport(_) => self.fail(
                check,
                format!("{protocol}: {failure}"),
                "start the node, or correct its address",
            ),
        }
    }

    fn http(&mut self, http: &Http) {
        match http {
            Http::Ready => self.ok("http", "HTTP says ready"),
            Http::Private => self.ok("http", "HTTP only on its own loopback"),
            Http::NotReady(reason) => self.warn("http", format!("it is not ready: {reason}"), SEE_LOG),
            Http::Absent => self.warn(
                "http",
                "it serves no health or metrics, since their port was taken",
                "set `http_listen` in its config",
            ),
            Http::Unreachable(address, cause) => self.warn(
                "http",
                format!("cannot get its health at {address}: {cause}"),
                "if this machine is to monitor it, let TCP through to that port; jobs do not need it",
            ),
        }
    }

    fn clock(&mut self, theirs: Timestamp, during: &Range<Timestamp>) {
        // It was read at some moment of the exchange, so only what lies outside that is known.
        let ahead = theirs.0.saturating_sub(theirs.max(during.start).min(during.end).0);
        let skew = Duration::from_secs(ahead.unsigned_abs() / 1_000_000_000);
        let side = if ahead > 0 { "ahead of" } else { "behind" };
        let detail =
            format!("its clock is {} {side} this machine's", humantime::format_duration(skew));
        if skew >= HARMFUL_SKEW {
            self.fail("clock", detail, SET_CLOCKS);
        } else if skew >= NOTABLE_SKEW {
            self.warn("clock", detail, SET_CLOCKS);
        } else {
            self.ok("clock", "clock agrees");
        }
    }

    fn datanode_file_limit(&mut self, limit: u64) {
        let workers = limit / DATANODE_FILES.0;
        if workers >= DATANODE_FILES.1 {
            return self.ok("open_files", format!("{limit} open files"));
        }
        let detail =
            format!("it may have {limit} open files, so over {workers} loader workers take turns");
        self.warn(
            "open_files",
            detail,
            "raise its hard limit, as `LimitNOFILE=131072` does under systemd",
        );
    }

    /// For a datanode that answers this machine.
    pub fn datanode(&mut self, node: &DatanodeStatus) {
        if !node.is_live {
            let remedy = "let it reach the namenodes over UDP, and see its log";
            self.fail("heartbeats", "it runs, but the leading namenode does not hear it", remedy);
        } else if node.free_bytes < BLOCK_DATA_BYTES {
            let remedy = "delete data with `--purge`, add a disk, or lower its `reserve`";
            self.warn("space", "it has no room for another block", remedy);
        }
    }

    /// `median` is that of all datanodes.
    pub fn rate(&mut self, rate: Result<u64, &Failure>, median: u64) {
        let rate = match rate {
            Ok(rate) => rate,
            Err(failure) => {
                let remedy = "measure again, since the node may have stopped; if only this check fails, \
                     look for a link whose MTU is too small";
                return self.fail("rate", format!("sending many bytes failed: {failure}"), remedy);
            }
        };
        let detail = format!("sends {}/s", ByteSize(rate));
        if rate < median / 2 {
            let detail = format!("{detail}, and the typical datanode {}/s", ByteSize(median));
            self.warn("rate", detail, "look at that node's link and load, and measure again");
        } else if rate < SLOW_BYTES_A_SECOND {
            let remedy = "look at the link and at both machines' load; over a slow link, keep a copy \
                          on this machine with `phdfs stage`";
            self.warn("rate", format!("{detail}, which is under a gigabit"), remedy);
        } else {
            self.ok("rate", detail);
        }
        self.all.last_mut().into_iter().for_each(|last| last.bytes_per_second = Some(rate));
    }
}

/// The check of what phdfs itself speaks to such a node, and its name in text.
fn own_protocol(role: Role) -> (&'static str, &'static str) {
    if role == Role::Namenode { ("udp", "UDP") } else { ("tcp", "TCP") }
}

fn remedy_for(refusal: &Refusal) -> Option<&'static str> {
    match refusal {
        Refusal::Revoked(_) => Some("ask an admin for a new certificate"),
        Refusal::Forbidden { .. } => Some("use a client's config and certificate, not a node's"),
        Refusal::AwaitsRecovery => {
            Some("have an admin start the datanodes and run `phdfs admin recover`")
        }
        Refusal::Stopping => Some("wait until it has restarted"),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use phdfs_common::wire::about::NodeInfo;

    use super::{Verdict::*, *};

    const SECOND: i64 = 1_000_000_000;
    const DAY: i64 = 86_400 * SECOND;

    fn judged(look: impl FnOnce(&mut Findings)) -> (Verdict, String) {
        let mut found = Findings::default();
        look(&mut found);
        let [Finding { status, detail, remedy, .. }] = found.all.try_into().unwrap();
        assert_eq!(remedy.is_none(), status == Ok);
        (status, detail)
    }

    #[test]
    fn a_slow_answer_is_not_taken_for_a_wrong_clock() {
        let during = Timestamp(1000 * SECOND)..Timestamp(1004 * SECOND);
        let clock = |seconds| judged(|found| found.clock(Timestamp(seconds * SECOND), &during));
        assert_eq!([999, 1000, 1004, 1005].map(|seconds| clock(seconds).0), [Ok; 4]);
        assert_eq!(clock(1010), (Warning, "its clock is 6s ahead of this machine's".into()));
        assert_eq!(clock(100), (Failed, "its clock is 15m behind this machine's".into()));
    }

    #[test]
    fn a_certificate_is_judged_by_both_its_dates() {
        let valid = Timestamp(10 * DAY)..Timestamp(100 * DAY);
        let on = |day| judged(|found| found.certificate(valid.clone(), Timestamp(day * DAY)));
        assert_eq!([9, 10, 70, 71, 100].map(|day| on(day).0), [Failed, Ok, Ok, Warning, Failed]);
        assert_eq!(on(100).1, "the certificate expired on 1970-04-11");
    }

    #[test]
    fn a_rate_is_judged_beside_the_others_and_beside_a_gigabit() {
        let rate = |own: u64, median: u64| {
            judged(|found| found.rate(Result::Ok(own << 20), median << 20)).0
        };
        assert_eq!([rate(110, 110), rate(600, 1000)], [Ok; 2]);
        assert_eq!([rate(11, 11), rate(110, 1100)], [Warning; 2]);
    }

    #[test]
    fn a_reader_needs_more_open_files_in_a_larger_cluster() {
        let limit = |datanodes| judged(|found| found.own_file_limit(1024, datanodes)).0;
        assert_eq!([limit(3), limit(500)], [Ok, Warning]);
    }

    #[test]
    fn another_version_and_a_low_limit_of_a_datanode_are_warned_of() {
        let (now, certificate_expiry) = (Timestamp(0), Timestamp(100 * DAY));
        let info = NodeInfo {
            name: "datanode-1".into(),
            version: "9.9.9".into(),
            now,
            certificate_expiry,
            max_open_files: 4096,
            http: None,
        };
        let mut found = Findings::default();
        let answer = Result::Ok(Answer { info, during: now..now });
        found.visit(Role::Datanode, &Visit { answer, http: Some(Http::Private) });
        let warned = found.all.iter().filter(|one| one.status != Ok).map(|one| one.check);
        assert_eq!(Vec::from_iter(warned), ["version", "open_files"]);
    }
}

//! HDFS as a source, with no JVM. A file's tag is its mtime.
//!
//! `HADOOP_CONF_DIR`, `HADOOP_USER_NAME` and Kerberos tickets count as they do for `hdfs dfs`.

use std::ops::Range;

use bytes::Bytes;
use hdfs_native::{Client, ClientBuilder, HdfsError};
use phdfs_common::{clock::Timestamp, stored::Attributes, wire::slots::SourceFault};

use super::{Address, Contents, Failure, Object, with_timeout};

/// By default a namenode that is down is tried for minutes. Outages are for the caller to report.
const FEW_ATTEMPTS: [(&str, &str); 2] =
    [("dfs.client.failover.max.attempts", "5"), ("dfs.client.failover.sleep.base.millis", "25")];

pub(super) struct Hdfs {
    client: Client,
    address: Address,
}

impl From<HdfsError> for Failure {
    fn from(error: HdfsError) -> Self {
        // The rest of a message is a stack trace.
        let first_line = |message: &str| message.lines().next().unwrap_or_default().to_owned();
        match error {
            HdfsError::FileNotFound(_) | HdfsError::IsADirectoryError(_) => {
                Self(SourceFault::Missing, "it does not exist".into())
            }
            HdfsError::RPCError(class, message) | HdfsError::FatalRPCError(class, message) => {
                let fault = match class.rsplit('.').next().unwrap_or_default() {
                    "FileNotFoundException" | "ParentNotDirectoryException" => SourceFault::Missing,
                    "AccessControlException" | "AuthorizationException" => SourceFault::Denied,
                    _ => SourceFault::Unreachable,
                };
                Self(fault, first_line(&message))
            }
            HdfsError::SASLError(_) | HdfsError::GSSAPIError(..) | HdfsError::NoSASLMechanism => {
                Self(
                    SourceFault::Denied,
                    "authentication failed; is there a Kerberos ticket?".into(),
                )
            }
            HdfsError::IOError(cause) => Self::unreachable(cause),
            other => Self::unreachable(first_line(&format!("{other:?}"))),
        }
    }
}

impl Hdfs {
    pub fn new(address: &Address) -> Result<Self, Failure> {
        let mut builder = ClientBuilder::new().with_config(FEW_ATTEMPTS);
        if !address.host.is_empty() {
            builder = builder.with_url(format!("hdfs://{}", address.host));
        }
        Ok(Self { client: builder.build()?, address: address.clone() })
    }

    fn path_of(&self, below: &str) -> String {
        format!("/{}", self.address.path_of(below))
    }

    pub async fn list(&self) -> Result<Contents, Failure> {
        let root = self.path_of("");
        let mut contents = Contents::default();
        let statuses = self.client.list_status_iter(&root, true);
        while let Some(status) =
            with_timeout(async { Ok(statuses.next().await.transpose()?) }).await?
        {
            let path = status.path.strip_prefix(&root).unwrap_or(&status.path);
            let path = path.trim_start_matches('/');
            let mtime = Timestamp((status.modification_time as i64).saturating_mul(1_000_000));
            let attributes = Attributes { mtime, mode: u32::from(status.permission) & 0o777 };
            let tag = status.modification_time.to_string();
            match status.isdir {
                true => contents.add_dir(path, attributes),
                false => contents.add_file(path, status.length as u64, tag, attributes),
            }
        }
        Ok(contents)
    }

    pub async fn read(&self, object: &Object, span: Range<u64>) -> Result<Bytes, Failure> {
        let path = self.path_of(object.path.as_str());
        let read = async {
            let file = self.client.read(&path).await?;
            if file.file_length() as u64 != object.size {
                return Err(Failure::changed());
            }
            let bytes =
                file.read_range(span.start as usize, (span.end - span.start) as usize).await;
            // Checked after the read, so that a change during the read shows too.
            let now = self.client.get_file_info(&path).await?;
            if now.length as u64 != object.size || now.modification_time.to_string() != object.tag {
                return Err(Failure::changed());
            }
            Ok(bytes?)
        };
        match read.await {
            Err(Failure(SourceFault::Missing, _)) => {
                self.client.get_file_info(&self.path_of("")).await?;
                Err(Failure::changed())
            }
            outcome => outcome,
        }
    }
}

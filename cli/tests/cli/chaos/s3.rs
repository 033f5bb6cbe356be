//! An S3 client of the fault runs. It is curl, since an SDK would hide a failure by trying again.

use std::{process::Stdio, sync::OnceLock};

use fastrand::Rng;
use phdfs_client::AccessKey;
use tokio::{io::AsyncWriteExt, process::Command};

use super::{
    ledger::{Seen, Text},
    site::GATEWAY_ADDRESS,
    workload::{Workload, whole},
};

#[derive(Default)]
pub struct S3Client {
    pub key: OnceLock<AccessKey>,
}

/// The text of the first element `name`.
fn element(xml: &[u8], name: &str) -> String {
    let rest = str::from_utf8(xml).unwrap().split_once(&format!("<{name}>")).unwrap().1;
    rest.split_once('<').unwrap().0.to_owned()
}

impl S3Client {
    /// The status and the body of the answer. The status is 0 if the gateway gave none.
    async fn request(
        &self,
        method: &str,
        target: &str,
        header: &str,
        body: &[u8],
    ) -> (u16, Vec<u8>) {
        let AccessKey { id, secret, .. } = self.key.get().unwrap();
        let mut curl = Command::new("curl");
        curl.args([
            "--silent",
            "--noproxy",
            "*",
            "--max-time",
            "8",
            "--aws-sigv4",
            "aws:amz:us-east-1:s3",
        ]);
        curl.args([
            "--user",
            &format!("{id}:{secret}"),
            "--write-out",
            "%{http_code}",
            "--data-binary",
            "@-",
        ]);
        curl.args(["--header", "x-amz-content-sha256: UNSIGNED-PAYLOAD"]);
        curl.args(["--header", header].into_iter().filter(|_| !header.is_empty()));
        curl.args(["--request", method, &format!("http://{GATEWAY_ADDRESS}{}", whole(target))]);
        let mut curl = curl.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        curl.stdin.take().unwrap().write_all(body).await.unwrap();
        let mut output = curl.wait_with_output().await.unwrap();
        let status = output.stdout.split_off(output.stdout.len() - 3);
        let status = if output.status.success() { str::from_utf8(&status).unwrap() } else { "0" };
        (status.parse().unwrap(), output.stdout)
    }
}

impl Workload {
    /// The body of a success. Any other answer but that the cluster is unavailable is a violation.
    async fn change(
        &self,
        method: &str,
        target: &str,
        header: &str,
        body: &[u8],
    ) -> Option<Vec<u8>> {
        let (status, answer) = self.s3.request(method, target, header, body).await;
        if !matches!(status, 0 | 200 | 204 | 503) {
            let answer = String::from_utf8_lossy(&answer);
            self.ledger().violations.push(format!("{method} {target} gave {status}: {answer}"));
        }
        matches!(status, 200 | 204).then_some(answer)
    }

    async fn upload_in_one_part(&self, path: &str, header: &str, bytes: &[u8]) -> Option<Vec<u8>> {
        let id =
            element(&self.change("POST", &format!("{path}?uploads="), "", b"").await?, "UploadId");
        self.change("PUT", &format!("{path}?partNumber=1&uploadId={id}"), "", bytes).await?;
        let upload = format!("{path}?uploadId={id}");
        let etag = element(&self.change("GET", &upload, "", b"").await?, "ETag");
        let part = format!("<Part><PartNumber>1</PartNumber><ETag>{etag}</ETag></Part>");
        let list = format!("<CompleteMultipartUpload>{part}</CompleteMultipartUpload>");
        self.change("POST", &upload, header, list.as_bytes()).await
    }

    /// Stores, replaces or deletes an object, and reads it back.
    pub async fn change_through_s3(&self, random: &mut Rng) -> Option<()> {
        let old = random.bool().then(|| self.ledger().take_settled(random)).flatten();
        // If a retry within the gateway were applied again, it would fail this condition.
        let header = if old.is_some() { "" } else { "if-none-match: *" };
        let text = Text { seed: random.u64(..), len: random.usize(..40_000) };
        let text = Some(text).filter(|_| old.is_none() || random.u8(..3) > 0);
        let path = old.unwrap_or_else(|| format!("s3/{:x}/object", random.u64(..)));
        self.ledger().ask(&path, text);
        match text.map(Text::bytes) {
            None => self.change("DELETE", &path, "", b"").await?,
            Some(bytes) if random.bool() => self.change("PUT", &path, header, &bytes).await?,
            Some(bytes) => self.upload_in_one_part(&path, header, &bytes).await?,
        };
        self.ledger().acknowledge(&path);

        let start = self.ledger().now();
        let seen = match self.s3.request("GET", &path, "", b"").await {
            (200, bytes) => Seen::Bytes(bytes),
            (404, _) => Seen::Absent,
            _ => return None,
        };
        let mut ledger = self.ledger();
        let during = start..ledger.now();
        ledger.judge(&path, &seen, &during);
        Some(())
    }
}

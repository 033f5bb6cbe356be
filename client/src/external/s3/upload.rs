//! Writing one object: in one request if it is small, and otherwise as a multipart upload.

use bytes::{Bytes, BytesMut};
use futures::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use percent_encoding::utf8_percent_encode;
use quick_xml::escape::escape;
use reqwest::Method;
use serde::Deserialize;

use super::{Bucket, Call, ErrorBody, Failure, IN_PATH, IN_QUERY, OnOutage};
use crate::{Error, Result};

const MIN_PART_BYTES: u64 = 8 << 20;
/// S3 takes 10,000, which leaves room for a size that was guessed too low.
const PLANNED_PARTS: u64 = 8000;
const PARTS_AT_ONCE: usize = 3;

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Started {
    upload_id: String,
}

/// At least `bytes` of `parts`, or all that are left.
async fn take(parts: &mut BoxStream<'_, Result<Bytes>>, bytes: u64) -> Result<Bytes> {
    let mut taken = BytesMut::new();
    while (taken.len() as u64) < bytes
        && let Some(part) = parts.try_next().await?
    {
        taken.extend_from_slice(&part);
    }
    Ok(taken.freeze())
}

impl Bucket {
    pub async fn write(
        &self,
        below: &str,
        about: u64,
        parts: BoxStream<'_, Result<Bytes>>,
    ) -> Result<()> {
        let failed = |Failure(_, why)| {
            Error::local(
                self.address.url_of(below),
                std::io::Error::other(format!("cannot write it: {why}")),
            )
        };
        let key = utf8_percent_encode(&self.address.path_of(below), IN_PATH).to_string();
        let send = |method, query: String, body: Bytes| {
            let headers = vec![("content-length", body.len().to_string())];
            let call = Call { headers, body, ..Call::new(method, format!("{key}{query}")) };
            async move { self.send(call, self.on_outage).await.map_err(failed) }
        };
        let (mut parts, part_bytes) =
            (parts.fuse().boxed(), MIN_PART_BYTES.max(about / PLANNED_PARTS));
        let first = take(&mut parts, part_bytes).await?;
        if (first.len() as u64) < part_bytes {
            return send(Method::PUT, String::new(), first).await.map(drop);
        }
        let (answer, _) = send(Method::POST, "?uploads=".into(), Bytes::new()).await?;
        let unreadable = |_| failed(Failure::unreachable("the server's answer is not that of S3"));
        let Started { upload_id } = quick_xml::de::from_reader(&answer[..]).map_err(unreadable)?;
        let id = format!("uploadId={}", utf8_percent_encode(&upload_id, IN_QUERY));

        let rest = stream::try_unfold(parts, move |mut parts| async move {
            let part = take(&mut parts, part_bytes).await?;
            Ok((!part.is_empty()).then_some((part, parts)))
        });
        let (send, id) = (&send, &id);
        let send_part = |(at, part): (usize, Result<Bytes>)| async move {
            let number = at + 1;
            let (_, tag) = send(Method::PUT, format!("?partNumber={number}&{id}"), part?).await?;
            let tag = escape(tag.unwrap_or_default());
            Result::<_>::Ok(format!(
                "<Part><PartNumber>{number}</PartNumber><ETag>{tag}</ETag></Part>"
            ))
        };
        let sent = stream::iter([Ok(first)])
            .chain(rest)
            .enumerate()
            .map(send_part)
            .buffered(PARTS_AT_ONCE)
            .boxed();
        let complete = async {
            let list: String = sent.try_collect().await?;
            let list = format!("<CompleteMultipartUpload>{list}</CompleteMultipartUpload>");
            // This answers 200 before it knows whether it has succeeded.
            let (answer, _) = send(Method::POST, format!("?{id}"), list.into()).await?;
            match quick_xml::de::from_reader(&answer[..]) {
                Ok(ErrorBody { code }) => {
                    Err(failed(Failure::unreachable(format!("the server answered {code:.64}"))))
                }
                Err(_) => Ok(()),
            }
        };
        let completed = complete.await;
        if completed.is_err() {
            let _ =
                self.send(Call::new(Method::DELETE, format!("{key}?{id}")), OnOutage::Fail).await;
        }
        completed
    }
}

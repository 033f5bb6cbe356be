//! Making, moving and removing paths. Where HDFS answers `false` and not an exception, so does this.

use axum::{
    Json,
    http::StatusCode,
    response::{IntoResponse, Response},
};
use phdfs_client::{Client, ErrorKind};
use serde_json::json;

use super::{
    call::Call,
    exception::{Exception, Result},
    status::find,
};
use crate::shared::path::{join, normal, split};

fn boolean(answer: bool) -> Response {
    Json(json!({ "boolean": answer })).into_response()
}

pub(super) async fn mkdirs(client: &Client, Call { path, .. }: &Call) -> Result<Response> {
    if path != "/"
        && let Err(error) = client.create_dir_all(path).await
    {
        let is_file =
            error.kind() == ErrorKind::NotDirectory && find(client, path).await?.is_some();
        return Err(if is_file {
            Exception::AlreadyExists(error.to_string())
        } else {
            error.into()
        });
    }
    Ok(boolean(true))
}

pub(super) async fn rename(client: &Client, call: &Call) -> Result<Response> {
    let (from, to) = (&call.path, call.required("destination")?);
    if !to.starts_with('/') {
        let why = format!("the destination {to:?} is not an absolute path");
        return Err(Exception::IllegalArgument(why));
    }
    let mut to = normal(to);
    if call.text("renameoptions").is_some() {
        return rename_exactly(client, call, &to).await;
    }
    if from == "/" {
        return Ok(boolean(false));
    }
    if find(client, &to).await?.is_some_and(|target| target.is_dir) {
        to = join(&to, split(from).1);
    }
    if to == *from {
        return Ok(boolean(find(client, from).await?.is_some()));
    }
    if to.starts_with(&join(from, "")) {
        return Ok(boolean(false));
    }
    use ErrorKind::{AlreadyExists, NotDirectory, NotFound};
    match client.rename(from, &to).await {
        Ok(()) => Ok(boolean(true)),
        Err(error) if matches!(error.kind(), NotFound | AlreadyExists | NotDirectory) => {
            Ok(boolean(false))
        }
        Err(error) => Err(error.into()),
    }
}

/// The rename of Hadoop's `FileContext`: to the very path, and every failure is an exception.
async fn rename_exactly(client: &Client, call: &Call, to: &str) -> Result<Response> {
    match client.rename(&call.path, to).await {
        Ok(()) => Ok(StatusCode::OK.into_response()),
        Err(error)
            if error.kind() == ErrorKind::AlreadyExists
                && call.lists("renameoptions", "overwrite") =>
        {
            let why = format!("{error}, and phdfs does not support a rename that replaces it");
            Err(Exception::Unsupported(why))
        }
        Err(error) => Err(error.into()),
    }
}

pub(super) async fn delete(client: &Client, call: &Call) -> Result<Response> {
    let (path, is_recursive) = (&call.path, call.flag("recursive", false)?);
    let outcome = match path.as_str() {
        "/" if !is_recursive && client.list(path).await?.next().await.transpose()?.is_some() => {
            return Err(Exception::NotEmpty("/ is not empty".into()));
        }
        "/" => return Ok(boolean(false)),
        _ if is_recursive => client.remove_all(path).await,
        _ => match client.remove(path).await {
            Err(error) if error.kind() == ErrorKind::IsDirectory => client.remove_dir(path).await,
            outcome => outcome,
        },
    };
    match outcome {
        Ok(()) => Ok(boolean(true)),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(boolean(false)),
        Err(error) => Err(error.into()),
    }
}

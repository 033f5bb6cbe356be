//! Failures in Hadoop's words. Its clients throw the Java class that the body names.

use axum::{
    Json,
    http::{StatusCode, header},
    response::{IntoResponse, Response},
};
use phdfs_client::ErrorKind;
use serde_json::json;

pub(super) type Result<T, E = Exception> = std::result::Result<T, E>;

macro_rules! exceptions {
    ($($name:ident => $status:ident $class:literal,)*) => {
        #[derive(Debug, thiserror::Error)]
        pub(super) enum Exception {
            $(#[error("{0}")] $name(String),)*
        }

        impl Exception {
            fn status_and_class(&self) -> (StatusCode, &'static str) {
                match self {
                    $(Self::$name(_) => (StatusCode::$status, $class),)*
                }
            }
        }
    };
}

// The specification gives every IOException but one the status 403.
exceptions! {
    IllegalArgument => BAD_REQUEST "java.lang.IllegalArgumentException",
    Unsupported => BAD_REQUEST "java.lang.UnsupportedOperationException",
    Security => UNAUTHORIZED "java.lang.SecurityException",
    FileNotFound => NOT_FOUND "java.io.FileNotFoundException",
    Io => FORBIDDEN "java.io.IOException",
    AlreadyExists => FORBIDDEN "org.apache.hadoop.fs.FileAlreadyExistsException",
    ParentNotDirectory => FORBIDDEN "org.apache.hadoop.fs.ParentNotDirectoryException",
    NotEmpty => FORBIDDEN "org.apache.hadoop.fs.PathIsNotEmptyDirectoryException",
    AccessControl => FORBIDDEN "org.apache.hadoop.security.AccessControlException",
    QuotaExceeded => FORBIDDEN "org.apache.hadoop.hdfs.protocol.QuotaExceededException",
    Retriable => FORBIDDEN "org.apache.hadoop.ipc.RetriableException",
}

impl From<phdfs_client::Error> for Exception {
    fn from(error: phdfs_client::Error) -> Self {
        if matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::Corrupt | ErrorKind::Io) {
            tracing::warn!("{error}");
        }
        let exception = match error.kind() {
            ErrorKind::NotFound => Self::FileNotFound,
            ErrorKind::AlreadyExists | ErrorKind::IsDirectory => Self::AlreadyExists,
            ErrorKind::NotDirectory => Self::ParentNotDirectory,
            ErrorKind::NotEmpty => Self::NotEmpty,
            ErrorKind::PermissionDenied => Self::AccessControl,
            ErrorKind::QuotaExceeded => Self::QuotaExceeded,
            ErrorKind::Unavailable => Self::Retriable,
            // Also for invalid input, since callers of a filesystem catch only IOException.
            _ => Self::Io,
        };
        exception(error.to_string())
    }
}

impl IntoResponse for Exception {
    fn into_response(self) -> Response {
        let (status, class) = self.status_and_class();
        let exception = json!({
            "exception": class.rsplit('.').next(),
            "javaClassName": class,
            "message": self.to_string(),
        });
        let challenge =
            (status == StatusCode::UNAUTHORIZED).then_some([(header::WWW_AUTHENTICATE, "Bearer")]);
        (status, challenge, Json(json!({ "RemoteException": exception }))).into_response()
    }
}

impl From<std::io::Error> for Exception {
    fn from(error: std::io::Error) -> Self {
        Self::Io(error.to_string())
    }
}

//! The keys that sign requests to S3: those in the environment, else a profile's, else those of the
//! role of the pod or machine.
//!
//! A way to sign in that is chosen but cannot be followed is an error. Passing on to the next would
//! read the bucket as someone whom the user did not mean, and who may have other rights.

use std::{sync::Arc, time::Duration};

use object_store::{
    RetryConfig,
    aws::{AmazonS3Builder, AmazonS3ConfigKey, AwsCredential, AwsCredentialProvider},
};
use parking_lot::Mutex;
use tokio::task::spawn_blocking;

use super::{
    Failure,
    settings::{Profile, denied, variable},
};

/// The settings of a profile that gets its keys in a way that only AWS's own tools can follow.
const UNSUPPORTED: [&str; 7] = [
    "role_arn",
    "sso_session",
    "sso_start_url",
    "login_session",
    "credential_process",
    "web_identity_token_file",
    "source_profile",
];
/// Each variable names a role only together with the second.
const ROLE_VARIABLES: [[&str; 2]; 3] = [
    ["AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ROLE_ARN"],
    ["AWS_CONTAINER_CREDENTIALS_RELATIVE_URI", "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI"],
    ["AWS_CONTAINER_CREDENTIALS_FULL_URI", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"],
];

pub(super) enum Credentials {
    /// For a public bucket.
    Anonymous,
    Environment(Arc<AwsCredential>),
    /// The profile's keys, as they were last read.
    Profile(Mutex<Arc<AwsCredential>>),
    /// It fetches new keys before the last ones expire.
    Role(AwsCredentialProvider),
}

/// The libraries' own errors are not passed on, since they may quote a token.
pub(super) fn no_credentials() -> Failure {
    denied(
        "no credentials were found; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, fill in \
         ~/.aws/credentials, or for a public bucket set AWS_SKIP_SIGNATURE=true",
    )
}

fn is_set(name: &str) -> bool {
    variable(name).is_some_and(|value| value.eq_ignore_ascii_case("true") || value == "1")
}

/// The keys that `get` finds in `place`, if it has any.
fn keys_in(
    place: &str,
    get: impl Fn(&str) -> Option<String>,
) -> Result<Option<Arc<AwsCredential>>, Failure> {
    let (key_id, secret_key) = match (get("AWS_ACCESS_KEY_ID"), get("AWS_SECRET_ACCESS_KEY")) {
        (Some(key_id), Some(secret_key)) => (key_id, secret_key),
        (None, None) => return Ok(None),
        _ => {
            return Err(denied(format!(
                "{place} has only one of AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
            )));
        }
    };
    let token = get("AWS_SESSION_TOKEN");
    let sent = [key_id.as_str(), token.as_deref().unwrap_or_default()];
    if !sent.iter().all(|text| text.bytes().all(|byte| byte.is_ascii_graphic())) {
        return Err(denied(
            "the access key id or session token holds a space or a stray character",
        ));
    }
    Ok(Some(Arc::new(AwsCredential { key_id, secret_key, token })))
}

fn keys_of(profile: &Profile) -> Result<Option<Arc<AwsCredential>>, Failure> {
    let place = format!("the AWS profile {:?}", profile.name);
    let keys = keys_in(&place, |key| profile.get(key))?;
    match UNSUPPORTED.into_iter().find(|key| profile.get(key).is_some()) {
        // Tools for single sign-on put their keys in the profile. Keys beside a role are not the
        // role's, and serve only to assume it.
        Some(setting) if keys.is_none() || setting == "role_arn" => Err(denied(format!(
            "{place} signs in by `{setting}`, which phdfs does not support; use the keys that \
             `aws configure export-credentials` prints"
        ))),
        _ => Ok(keys),
    }
}

fn role(bucket: &str) -> Result<AwsCredentialProvider, Failure> {
    match ROLE_VARIABLES.into_iter().find(|[name, _]| variable(name).is_some()) {
        Some([name, needed]) if variable(needed).is_none() => {
            return Err(denied(format!("{name} is set, but {needed} is not")));
        }
        None if is_set("AWS_EC2_METADATA_DISABLED") => return Err(no_credentials()),
        _ => {}
    }
    let retry_timeout = Duration::from_secs(5);
    let retry = RetryConfig { max_retries: 2, retry_timeout, ..RetryConfig::default() };
    let mut builder = AmazonS3Builder::new().with_bucket_name(bucket).with_retry(retry);
    // Unlike `AmazonS3Builder::from_env`, this takes an empty variable for one that is not set.
    for name in std::env::vars_os().filter_map(|(name, _)| name.into_string().ok()) {
        let key = name.to_ascii_lowercase().parse::<AmazonS3ConfigKey>().ok();
        if let (Some(key), Some(value), true) = (key, variable(&name), name.starts_with("AWS_")) {
            builder = builder.with_config(key, value);
        }
    }
    // The name that AWS's own tools know.
    if let Some(endpoint) = variable("AWS_EC2_METADATA_SERVICE_ENDPOINT") {
        builder = builder.with_metadata_endpoint(endpoint.trim_end_matches('/'));
    }
    Ok(builder.build().map_err(|_| no_credentials())?.credentials().clone())
}

impl Credentials {
    pub fn find(profile: &Profile, bucket: &str) -> Result<Self, Failure> {
        if is_set("AWS_SKIP_SIGNATURE") {
            return Ok(Self::Anonymous);
        }
        if let Some(keys) = keys_in("the environment", variable)? {
            return Ok(Self::Environment(keys));
        }
        match keys_of(profile)? {
            Some(keys) => Ok(Self::Profile(keys.into())),
            None => role(bucket).map(Self::Role),
        }
    }

    /// The keys for the next request, unless it is to go unsigned.
    pub async fn keys(&self) -> Result<Option<Arc<AwsCredential>>, Failure> {
        Ok(Some(match self {
            Self::Anonymous => return Ok(None),
            Self::Environment(keys) => keys.clone(),
            Self::Profile(keys) => keys.lock().clone(),
            Self::Role(role) => role.get_credential().await.map_err(|_| no_credentials())?,
        }))
    }

    /// Looks for newer keys where the last came from, and says whether any can appear there.
    pub async fn renew(&self) -> bool {
        if let Self::Profile(keys) = self {
            // A file that is being rewritten may be incomplete. The next attempt reads it again.
            if let Ok(Ok(Some(newer))) = spawn_blocking(|| keys_of(&Profile::load()?)).await {
                *keys.lock() = newer;
            }
        }
        matches!(self, Self::Profile(_) | Self::Role(_))
    }
}

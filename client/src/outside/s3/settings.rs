//! Finding S3's credentials, region and endpoint where AWS's own tools do: in the environment,
//! then in `~/.aws/credentials` and `~/.aws/config`, then in the role of the pod or machine.

use std::{collections::HashMap, env, fs, path::PathBuf, sync::Arc, time::Duration};

use object_store::{
    RetryConfig, StaticCredentialProvider,
    aws::{AmazonS3Builder, AwsCredential, AwsCredentialProvider},
};
use phdfs_common::wire::slots::SourceFault;

use super::Failure;

const ROLE_VARIABLES: [&str; 3] = [
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
];

pub(super) struct Settings {
    /// Absent for a public bucket.
    pub credentials: Option<AwsCredentialProvider>,
    pub region: String,
    /// Absent for AWS itself.
    pub endpoint: Option<String>,
}

/// The libraries' own errors are not passed on, since they may quote a token.
pub(super) fn no_credentials() -> Failure {
    let hint = "no credentials were found; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, fill in \
                ~/.aws/credentials, or for a public bucket set AWS_SKIP_SIGNATURE=true";
    Failure(SourceFault::Denied, hint.into())
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

fn is_set(name: &str) -> bool {
    variable(name).is_some_and(|value| value.eq_ignore_ascii_case("true") || value == "1")
}

/// The settings of one profile in a file of AWS's.
fn section(text: &str, profile: &str) -> HashMap<String, String> {
    let (mut settings, mut is_inside) = (HashMap::new(), false);
    for line in text.trim_start_matches('\u{feff}').lines().map(str::trim) {
        if let Some((header, _)) = line.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
            is_inside = header.trim().trim_start_matches("profile ").trim() == profile;
        } else if let Some((key, value)) = line.split_once('=').filter(|_| is_inside) {
            settings.insert(key.trim().to_ascii_lowercase(), value.trim().to_owned());
        }
    }
    settings
}

fn profile() -> HashMap<String, String> {
    let name = variable("AWS_PROFILE").unwrap_or_else(|| "default".into());
    let files = [("AWS_CONFIG_FILE", "config"), ("AWS_SHARED_CREDENTIALS_FILE", "credentials")];
    let texts = files.into_iter().filter_map(|(named_by, usual)| {
        let usual = || Some(env::home_dir()?.join(".aws").join(usual));
        fs::read_to_string(variable(named_by).map(PathBuf::from).or_else(usual)?).ok()
    });
    texts.flat_map(|text| section(&text, &name)).collect()
}

fn keys(get: impl Fn(&str) -> Option<String>) -> Option<AwsCredential> {
    let (key_id, secret_key) = (get("AWS_ACCESS_KEY_ID")?, get("AWS_SECRET_ACCESS_KEY")?);
    Some(AwsCredential { key_id, secret_key, token: get("AWS_SESSION_TOKEN") })
}

fn role(bucket: &str) -> Result<AwsCredentialProvider, Failure> {
    let is_named = ROLE_VARIABLES.iter().any(|name| variable(name).is_some());
    if !is_named && is_set("AWS_EC2_METADATA_DISABLED") {
        return Err(no_credentials());
    }
    let retry_timeout = Duration::from_secs(5);
    let retry = RetryConfig { max_retries: 2, retry_timeout, ..RetryConfig::default() };
    let store = AmazonS3Builder::from_env().with_bucket_name(bucket).with_retry(retry).build();
    Ok(store.map_err(|_| no_credentials())?.credentials().clone())
}

impl Settings {
    /// This blocks.
    pub fn find(bucket: &str) -> Result<Self, Failure> {
        let profile = profile();
        let of_profile = |key: &str| profile.get(&key.to_ascii_lowercase()).cloned();
        let credentials = match keys(variable).or_else(|| keys(of_profile)) {
            _ if is_set("AWS_SKIP_SIGNATURE") => None,
            Some(keys) => {
                let sent = [keys.key_id.as_str(), keys.token.as_deref().unwrap_or_default()];
                if !sent.iter().all(|text| text.bytes().all(|byte| byte.is_ascii_graphic())) {
                    let why =
                        "the access key id or session token holds a space or a stray character";
                    return Err(Failure(SourceFault::Denied, why.into()));
                }
                Some(Arc::new(StaticCredentialProvider::new(keys)) as AwsCredentialProvider)
            }
            None => Some(role(bucket)?),
        };
        let first = |variables: &[&str], key| {
            variables.iter().find_map(|name| variable(name)).or_else(|| of_profile(key))
        };
        let region = first(&["AWS_REGION", "AWS_DEFAULT_REGION"], "region");
        let endpoint =
            first(&["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"], "endpoint_url");
        Ok(Self { credentials, region: region.unwrap_or_else(|| "us-east-1".into()), endpoint })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_profile_is_found_however_the_file_was_saved() {
        let text = "\u{feff}[default]\r\nregion=a\r\n\r\n[ profile lab ] # ours\r\n# region = b\r\n  Region = c\r\nkey = x=y\r\n[other]\r\nregion = d";
        assert_eq!(section(text, "default")["region"], "a");
        let lab = section(text, "lab");
        assert_eq!((lab["region"].as_str(), lab["key"].as_str()), ("c", "x=y"));
    }
}

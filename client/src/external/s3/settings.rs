//! Finding S3's settings where AWS's own tools do: in the environment, and then in a profile of
//! `~/.aws/credentials` and `~/.aws/config`.

use std::{collections::HashMap, env, io, path::Path};

use phdfs_common::{config::read_small_file, local_path, wire::slots::SourceFault};

use super::Failure;

pub(super) fn denied(why: impl Into<String>) -> Failure {
    Failure(SourceFault::Denied, why.into())
}

pub(super) fn variable(name: &str) -> Option<String> {
    env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

/// The settings of one profile in a file of AWS's, if it has that profile.
fn section(text: &str, profile: &str) -> Option<HashMap<String, String>> {
    let (mut settings, mut is_inside, mut exists) = (HashMap::new(), false, false);
    for line in text.trim_start_matches('\u{feff}').lines().map(str::trim) {
        if let Some((header, _)) = line.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
            let name = header.trim().trim_start_matches("profile ").trim();
            is_inside = name.trim_matches(['"', '\'']) == profile;
            exists |= is_inside;
        } else if let Some((key, value)) = line.split_once('=').filter(|_| is_inside) {
            settings.insert(key.trim().to_ascii_lowercase(), value.trim().to_owned());
        }
    }
    exists.then_some(settings)
}

/// The text of one of AWS's two files, which is empty if there is no such file.
fn read_file(named_by: &str, usual_name: &str) -> Result<String, Failure> {
    let named = variable(named_by);
    let typed = named.clone().unwrap_or_else(|| format!("~/.aws/{usual_name}"));
    let path = local_path::resolve(Path::new(&typed));
    // A service may have no home directory, or be kept out of it.
    if named.is_none() && !path.as_ref().is_ok_and(|path| path.exists()) {
        return Ok(String::new());
    }
    match path.and_then(|path| read_small_file(&path)) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(String::new()),
        text => text.map_err(|cause| denied(format!("cannot read {typed:?}: {cause}"))),
    }
}

/// The profile that the environment chooses.
pub(super) struct Profile {
    pub name: String,
    settings: HashMap<String, String>,
}

impl Profile {
    /// Fails if a profile is named and does not exist. This blocks.
    pub fn load() -> Result<Self, Failure> {
        let named = variable("AWS_PROFILE").or_else(|| variable("AWS_DEFAULT_PROFILE"));
        let name = named.unwrap_or_else(|| "default".into());
        let config = read_file("AWS_CONFIG_FILE", "config")?;
        let credentials = read_file("AWS_SHARED_CREDENTIALS_FILE", "credentials")?;
        let sections = [config, credentials].map(|text| section(&text, &name));
        if name != "default" && sections.iter().all(Option::is_none) {
            return Err(denied(format!(
                "neither AWS's config file nor its credentials file has the profile {name:?}; \
                 correct or unset AWS_PROFILE"
            )));
        }
        Ok(Self { name, settings: sections.into_iter().flatten().flatten().collect() })
    }

    pub fn get(&self, key: &str) -> Option<String> {
        self.settings.get(&key.to_ascii_lowercase()).filter(|value| !value.is_empty()).cloned()
    }

    /// The first of `variables` that is set, or else the profile's `key`.
    fn setting(&self, variables: &[&str], key: &str) -> Option<String> {
        variables.iter().find_map(|name| variable(name)).or_else(|| self.get(key))
    }

    pub fn region(&self) -> String {
        self.setting(&["AWS_REGION", "AWS_DEFAULT_REGION"], "region").unwrap_or("us-east-1".into())
    }

    pub fn endpoint(&self) -> Option<String> {
        self.setting(&["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"], "endpoint_url")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_profile_is_found_however_the_file_was_saved() {
        let text = "\u{feff}[default]\r\nregion=a\r\n\r\n[ profile lab ] # ours\r\n# region = b\r\n  Region = c\r\nkey = x=y\r\n[other]\r\nregion = d";
        assert_eq!(section(text, "default").unwrap()["region"], "a");
        let lab = section(text, "lab").unwrap();
        assert_eq!((lab["region"].as_str(), lab["key"].as_str()), ("c", "x=y"));
    }
}

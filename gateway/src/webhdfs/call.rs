//! What a request's URL and headers say.

use std::{collections::HashMap, str::FromStr};

use axum::{
    Json,
    extract::Query,
    http::{HeaderMap, StatusCode, Uri, header, uri::Authority},
    response::{IntoResponse, Response},
};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use serde_json::json;

use super::exception::{Exception, Result};
use crate::shared::path::normal;

const PREFIX: &str = "/webhdfs/v1";
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'-').remove(b'_');

pub(super) struct Call {
    /// Normal, as the paths that the client gives back are.
    pub path: String,
    /// The gateway, as the caller named it.
    pub host: Authority,
    pub headers: HeaderMap,
    pub scheme: &'static str,
    uri: Uri,
    /// By name in lower case. An empty value counts as none.
    parameters: HashMap<String, String>,
}

impl Call {
    pub fn parse(uri: Uri, headers: HeaderMap, scheme: &'static str) -> Result<Self> {
        let illegal = |why: &str| Exception::IllegalArgument(why.into());
        let named = || headers.get(header::HOST)?.to_str().ok()?.parse().ok();
        let host = uri.authority().cloned().or_else(named);
        let host = host.ok_or_else(|| illegal("the request has no valid Host header"))?;
        let path = uri.path().strip_prefix(PREFIX);
        let Some(path) = path.filter(|path| path.is_empty() || path.starts_with('/')) else {
            return Err(Exception::FileNotFound(format!("WebHDFS paths start with {PREFIX}/")));
        };
        // The query too, whose parser would put other characters in place of the bad ones.
        let decode = |text| {
            percent_decode_str(text).decode_utf8().map_err(|_| illegal("the URL is not UTF-8"))
        };
        decode(uri.query().unwrap_or_default())?;
        let Query(pairs) = Query::<Vec<(String, String)>>::try_from_uri(&uri)
            .map_err(|rejection| illegal(&rejection.body_text()))?;
        let parameters = pairs.into_iter().filter(|(_, value)| !value.is_empty());
        let parameters = parameters.map(|(name, value)| (name.to_lowercase(), value)).collect();
        let path = normal(&decode(path)?);
        Ok(Self { path, host, headers, scheme, uri, parameters })
    }

    pub fn text(&self, name: &str) -> Option<&str> {
        self.parameters.get(name).map(String::as_str)
    }

    pub fn required(&self, name: &str) -> Result<&str> {
        let missing = || Exception::IllegalArgument(format!("the parameter {name:?} is missing"));
        self.text(name).ok_or_else(missing)
    }

    /// A parameter that `parse` makes sense of. `expected` says what it accepts.
    pub fn parsed<T>(
        &self,
        name: &str,
        expected: &str,
        parse: impl FnOnce(&str) -> Option<T>,
    ) -> Result<Option<T>> {
        let Some(text) = self.text(name).filter(|&text| text != "null") else { return Ok(None) };
        parse(text).map(Some).ok_or_else(|| {
            Exception::IllegalArgument(format!(
                "Invalid value for webhdfs parameter {name:?}: {text:?} is not {expected}"
            ))
        })
    }

    pub fn flag(&self, name: &str, default: bool) -> Result<bool> {
        let parse = |text: &str| bool::from_str(&text.to_ascii_lowercase()).ok();
        Ok(self.parsed(name, "true or false", parse)?.unwrap_or(default))
    }

    pub fn bytes(&self, name: &str) -> Result<Option<u64>> {
        self.parsed(name, "a number of bytes", |text| text.parse().ok())
    }

    /// Whether a parameter that is a list holds `word`.
    pub fn lists(&self, name: &str, word: &str) -> bool {
        let mut words = self.text(name).unwrap_or_default().split(',');
        words.any(|listed| listed.trim().eq_ignore_ascii_case(word))
    }

    /// Whether this is the second step of an open, create or append.
    pub fn is_redirected(&self) -> Result<bool> {
        self.flag("data", false)
    }

    /// The answer to the first step.
    pub fn redirect(&self) -> Result<Response> {
        let pairs = self.uri.query().unwrap_or_default().split('&');
        let kept = pairs.filter(|pair| !pair.to_ascii_lowercase().starts_with("noredirect="));
        let query = kept.chain(["data=true"]).collect::<Vec<_>>().join("&");
        let location = format!("{}://{}{PREFIX}{}?{query}", self.scheme, self.host, self.escaped());
        Ok(match self.flag("noredirect", false)? {
            true => Json(json!({ "Location": location })).into_response(),
            false => {
                (StatusCode::TEMPORARY_REDIRECT, [(header::LOCATION, location)]).into_response()
            }
        })
    }

    /// The path as Hadoop's programs name it.
    pub fn hadoop_url(&self) -> String {
        let scheme = if self.scheme == "https" { "swebhdfs" } else { "webhdfs" };
        format!("{scheme}://{}{}", self.host, self.escaped())
    }

    fn escaped(&self) -> String {
        utf8_percent_encode(&self.path, ESCAPED).to_string()
    }
}

//! A user's token, wrapped so that Hadoop's clients can carry it.
//!
//! ```text
//! delegation: identifier | password | kind | service, in URL-safe base64
//! identifier: format 0 | owner | renewer | real user | issued | expires | sequence | key id
//! ```
//!
//! Texts and byte strings start with their length, and numbers are Hadoop's variable-length ones.
//! The password is the user's token. The rest is only for Hadoop to show and to select by.

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};

/// Hadoop sends a token only to the URLs that its kind is for.
const TLS_KIND: &str = "SWEBHDFS delegation";
const PLAIN_KIND: &str = "WEBHDFS delegation";
/// A number above 127 starts with this, less the count of the big-endian bytes that follow.
const LONG: u8 = 0x90;

fn put_number(out: &mut Vec<u8>, number: u64) {
    let bytes = number.to_be_bytes();
    let bytes = &bytes[(number | 1).leading_zeros() as usize / 8..];
    if number > 127 {
        out.push(LONG - bytes.len() as u8);
    }
    out.extend(bytes);
}

fn put_bytes(out: &mut Vec<u8>, bytes: &[u8]) {
    put_number(out, bytes.len() as u64);
    out.extend(bytes);
}

fn take_bytes<'a>(input: &mut &'a [u8]) -> Option<&'a [u8]> {
    let len: usize = match *input.split_off_first()? {
        short @ ..=127 => short.into(),
        long @ 0x8c..LONG => {
            let bytes = input.split_off(..usize::from(LONG - long))?;
            bytes.iter().fold(0_usize, |len, &byte| len << 8 | usize::from(byte))
        }
        _ => return None,
    };
    input.split_off(..len)
}

pub(super) fn wrap(user: &str, token: &str, service: &str, has_tls: bool) -> String {
    let kind = if has_tls { TLS_KIND } else { PLAIN_KIND };
    let (mut identifier, mut whole) = (vec![0], Vec::new());
    [user, "", ""].iter().for_each(|text| put_bytes(&mut identifier, text.as_bytes()));
    [0, i64::MAX as u64, 0, 0].into_iter().for_each(|number| put_number(&mut identifier, number));
    put_bytes(&mut whole, &identifier);
    [token, kind, service].iter().for_each(|text| put_bytes(&mut whole, text.as_bytes()));
    URL_SAFE_NO_PAD.encode(whole)
}

/// The token inside, if this is a delegation.
pub(super) fn unwrap(delegation: &str) -> Option<String> {
    let whole = URL_SAFE_NO_PAD.decode(delegation).ok()?;
    let input = &mut &whole[..];
    let (_identifier, token, kind) = (take_bytes(input)?, take_bytes(input)?, take_bytes(input)?);
    let is_delegation = [TLS_KIND, PLAIN_KIND].map(str::as_bytes).contains(&kind);
    String::from_utf8(token.to_vec()).ok().filter(|_| is_delegation)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_of_any_length_comes_back_and_a_cut_one_does_not() {
        for len in [1, 127, 128, 255, 256, 70_000] {
            let token = "t".repeat(len);
            let delegation = wrap(&"u".repeat(len), &token, "", len % 2 == 0);
            assert_eq!(unwrap(&delegation), Some(token));
            assert_eq!(unwrap(&delegation[..delegation.len() / 8 * 4]), None);
        }
    }
}

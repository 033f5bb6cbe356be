//! Comparing paths, and telling a dataset's own from others. No I/O.

use std::cmp::Ordering;

pub(crate) use phdfs_common::path::is_within;
use phdfs_common::path::{Label, StorePath};

use crate::{Error, Result};

/// The name in a path that must be a dataset's own.
pub(crate) fn dataset_name(path: &str) -> Result<Label> {
    let StorePath { tree, inner } = path.parse()?;
    if !inner.is_root() || tree.snapshot.is_some() {
        let why = format!("this works on a whole dataset, such as /{}", tree.dataset);
        return Err(Error::invalid(format!("dataset {path:?}"), why));
    }
    Ok(tree.dataset)
}

/// Orders text with runs of digits taken as numbers, so that `frame2` comes before `frame10`.
/// Only equal texts are equal.
pub(crate) fn natural_order(a: &str, b: &str) -> Ordering {
    fn number<'a>(text: &mut &'a [u8]) -> (usize, &'a [u8]) {
        let (digits, rest) = text.split_at(text.iter().take_while(|c| c.is_ascii_digit()).count());
        *text = rest;
        let digits = &digits[digits.iter().take_while(|&&c| c == b'0').count()..];
        (digits.len(), digits)
    }
    let (mut x, mut y) = (a.as_bytes(), b.as_bytes());
    loop {
        let order = match (x.first(), y.first()) {
            (None, None) => return a.cmp(b),
            (Some(c), Some(d)) if c.is_ascii_digit() && d.is_ascii_digit() => {
                number(&mut x).cmp(&number(&mut y))
            }
            (Some(c), Some(d)) if c == d => {
                (x, y) = (&x[1..], &y[1..]);
                continue;
            }
            // `/` first, so that a directory's subdirectories follow it.
            (c, d) => c.map(|&c| (c != b'/', c)).cmp(&d.map(|&d| (d != b'/', d))),
        };
        if order.is_ne() {
            return order;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn natural_order_is_a_total_order() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut text =
            || (0..random.usize(..5)).map(|_| b"001a/.:9"[random.usize(..8)] as char).collect();
        let mut texts: Vec<String> = (0..300).map(|_| text()).collect();
        texts.sort_by(|a, b| natural_order(a, b));
        for (at, a) in texts.iter().enumerate() {
            assert!(texts[at..].iter().all(|b| natural_order(a, b).is_lt() || a == b));
        }
    }
}

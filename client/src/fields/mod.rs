//! Fields: the patterns that join files into samples.

mod pattern;

use std::{cmp::Ordering, collections::BTreeSet, fmt, sync::Arc};

use pattern::{Pattern, in_root};
use phdfs_common::{codec, limits::MAX_SCHEMA_BYTES, stored::FieldRecord, wire::Refusal};

use crate::{
    Error, Result,
    error::Detail,
    paths::{is_within, natural_order},
};

/// One of the files that make up a sample, such as its image.
///
/// In a pattern, `{}` stands for the sample's key and may span `/`. A `*` stands for any part of
/// one name, and makes the field a list, in natural order. Everything else stands for itself,
/// but an extension matches in any letter case.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Field(FieldRecord);

impl Field {
    /// A field that every sample must have.
    pub fn new(name: impl Into<String>, pattern: impl Into<String>) -> Self {
        let (name, patterns) = (name.into(), vec![pattern.into()]);
        Self(FieldRecord { name, root: String::new(), patterns, optional: false })
    }

    /// Adds an alternative. Unless the field is a list, a sample may match only one.
    pub fn or(mut self, pattern: impl Into<String>) -> Self {
        self.0.patterns.push(pattern.into());
        self
    }

    /// Lets a sample lack the field.
    pub fn optional(mut self) -> Self {
        self.0.optional = true;
        self
    }

    /// The field's name.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The directory, below the dataset, from which the patterns of a remembered field start.
    pub fn dir(&self) -> &str {
        &self.0.root
    }

    /// Whether a sample can have several files in this field.
    pub fn is_list(&self) -> bool {
        self.0.patterns.iter().any(|pattern| pattern.contains('*'))
    }

    /// Whether a sample may lack the field.
    pub fn is_optional(&self) -> bool {
        self.0.optional
    }

    fn invalid(&self, why: impl fmt::Display) -> Error {
        Error::invalid(format!("field {self}"), why)
    }
}

/// Writes what [`Fields::parse`] reads, and the directory that the patterns start from.
impl fmt::Display for Field {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let FieldRecord { name, root, patterns, optional } = &self.0;
        write!(f, "{name}{}={}", if *optional { "?" } else { "" }, patterns.join("|"))?;
        if root.is_empty() { Ok(()) } else { write!(f, " (in {root})") }
    }
}

/// The fields of a dataset's samples. A file that matches none belongs to no sample.
///
/// A file that matches several patterns goes to the one that spells out most of its path, so
/// `{}.seg.png` wins over `{}.png`. Among equals it goes to one that has its extension in the
/// same letter case, and then to the first.
///
/// ```
/// let fields = phdfs_client::Fields::parse([
///     "image=images/{}.jpg|images/{}.png",
///     "label?=labels/{}.txt",
///     "frames=video/{}/*.jpg",
/// ])?;
/// assert!(fields.iter().map(|field| field.is_list()).eq([false, false, true]));
/// # Ok::<(), phdfs_client::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Fields {
    fields: Arc<[Field]>,
    /// The most specific first.
    patterns: Arc<[Pattern]>,
    is_case_sensitive: bool,
}

impl Fields {
    /// Checks the fields. Those with the same name become alternatives of one field.
    pub fn new(fields: impl IntoIterator<Item = Field>) -> Result<Self> {
        let mut merged: Vec<Field> = Vec::new();
        for field in fields {
            if field.name().is_empty() || field.name() == "key" {
                return Err(field.invalid("it needs a name, other than `key`"));
            }
            let is_same = |f: &&mut Field| f.name() == field.name() && f.0.root == field.0.root;
            match merged.iter_mut().find(is_same) {
                Some(Field(known)) => {
                    known.patterns.extend(field.0.patterns);
                    known.optional |= field.0.optional;
                }
                None => merged.push(field),
            }
        }
        if merged.is_empty() {
            return Err(Error::invalid("fields", "there are none"));
        }
        let mut patterns = Vec::new();
        for (number, field) in merged.iter().enumerate() {
            for text in &field.0.patterns {
                let is_rival = |f: &&Field| f.0.root == field.0.root && f.0.patterns.contains(text);
                if let Some(rival) = merged[..number].iter().find(is_rival) {
                    return Err(field.invalid(format!("{:?} has the same pattern", rival.name())));
                }
                patterns.push(Pattern::new(number, field, text)?);
            }
        }
        patterns.sort_by_key(|pattern| std::cmp::Reverse(pattern.literal_bytes));
        let fields =
            Self { fields: merged.into(), patterns: patterns.into(), is_case_sensitive: false };
        let bytes = codec::encode(&fields.records()).len();
        Refusal::check_range("the bytes of all field patterns", bytes, 0..=MAX_SCHEMA_BYTES)?;
        Ok(fields)
    }

    /// Reads fields written as `name=pattern`. `|` separates alternatives, and `name?=pattern` is
    /// optional.
    pub fn parse<S: AsRef<str>>(texts: impl IntoIterator<Item = S>) -> Result<Self> {
        let parse = |text: &str| {
            let hint = "write it as name=pattern, such as image=images/{}.jpg";
            let (name, patterns) = (text.split_once('='))
                .ok_or_else(|| Error::invalid(format!("field {text:?}"), hint))?;
            Ok(Field(FieldRecord {
                name: name.trim().trim_end_matches('?').to_owned(),
                root: String::new(),
                patterns: patterns.split('|').map(|pattern| pattern.trim().to_owned()).collect(),
                optional: name.trim().ends_with('?'),
            }))
        };
        Self::new(texts.into_iter().map(|text| parse(text.as_ref())).collect::<Result<Vec<_>>>()?)
    }

    /// The fields, in the order given. A name comes once for each directory that declared it.
    pub fn iter(&self) -> std::slice::Iter<'_, Field> {
        self.fields.iter()
    }

    /// The same fields, with extensions that match only in their own letter case if so asked.
    pub(crate) fn case_sensitive(self, is_case_sensitive: bool) -> Self {
        Self { is_case_sensitive, ..self }
    }

    pub(crate) fn get(&self, number: usize) -> &Field {
        &self.fields[number]
    }

    #[doc(hidden)]
    pub fn from_records(records: Vec<FieldRecord>) -> Result<Option<Self>> {
        (!records.is_empty()).then(|| Self::new(records.into_iter().map(Field))).transpose()
    }

    pub(crate) fn records(&self) -> Vec<FieldRecord> {
        self.iter().map(|field| field.0.clone()).collect()
    }

    /// These fields with patterns that start from the directory `root`, in place of any of `known`
    /// that start there. Keys begin with `root`, so `train/0001` and `val/0001` stay apart.
    pub(crate) fn declared_in(&self, root: &str, mut known: Vec<FieldRecord>) -> Result<Self> {
        let goes_up = |pattern: &String| pattern.split('/').any(|name| name == "..");
        if let Some(field) = self.iter().find(|field| field.0.patterns.iter().any(goes_up)) {
            return Err(field.invalid("`..` matches nothing; declare fields in a directory above"));
        }
        let place = known.iter().position(|field| field.root == root).unwrap_or(known.len());
        known.retain(|field| field.root != root);
        let own = self.iter().map(|field| FieldRecord { root: root.to_owned(), ..field.0.clone() });
        known.splice(place..place, own);
        Self::new(known.into_iter().map(Field))
    }

    /// The directory that declared the sample of the file at `path`, and its key from there.
    pub(crate) fn key<'a>(&'a self, path: &'a str) -> Option<(&'a str, &'a str)> {
        self.matching(path).map(|(key, field)| (&*self.get(field).0.root, key))
    }

    /// The key of the file at `path`, and the number of its field.
    fn matching<'a>(&self, path: &'a str) -> Option<(&'a str, usize)> {
        let mut in_other_case: Option<(&str, &Pattern)> = None;
        for pattern in self.patterns.iter() {
            if in_other_case.is_some_and(|(_, best)| best.literal_bytes > pattern.literal_bytes) {
                break;
            }
            let Some(key) = pattern.key(path) else { continue };
            if pattern.has_case_of(path) {
                return Some((key, pattern.field));
            }
            if !self.is_case_sensitive {
                in_other_case.get_or_insert((key, pattern));
            }
        }
        in_other_case.map(|(key, pattern)| (key, pattern.field))
    }

    /// Whether any was declared in the directory `top` or below it.
    pub(crate) fn are_declared_within(&self, top: &str) -> bool {
        self.iter().any(|field| is_within(&field.0.root, top))
    }

    /// Directories that hold all the files outside `top` which can share a sample with one inside.
    /// They need not exist, and may contain `top` or each other.
    pub(crate) fn dirs_beside(&self, top: &str) -> Vec<String> {
        if top.is_empty() {
            return Vec::new();
        }
        let mut dirs = BTreeSet::new();
        for keys in self.patterns.iter().flat_map(|pattern| pattern.keys_within(top)) {
            dirs.extend(self.patterns.iter().filter_map(|pattern| pattern.dir_of(&keys)));
        }
        dirs.into_iter().filter(|dir| !is_within(dir, top)).collect()
    }

    /// Names the fields just declared in `root` that match none of `paths`, which is how a typo
    /// shows. If none were declared, says so only if no field at all does.
    pub(crate) fn unmatched<'a>(
        &self,
        root: Option<&str>,
        paths: impl Iterator<Item = &'a str>,
    ) -> Vec<String> {
        let (mut is_matched, mut stray) = (vec![false; self.fields.len()], None);
        for path in paths {
            match self.matching(path) {
                Some((_, field)) => is_matched[field] = true,
                None => stray = Some(stray.unwrap_or(path).min(path)),
            }
        }
        let Some(stray) = stray else { return Vec::new() };
        let Some(root) = root else {
            let warning = format!(
                "no field of the dataset matches these files, such as {stray:?}, so they are not samples"
            );
            return Vec::from_iter((!is_matched.contains(&true)).then_some(warning));
        };
        let idle = self.iter().zip(is_matched).filter(|(f, matched)| !matched && f.0.root == root);
        idle.map(|(field, _)| {
            format!("the field {field} matches none of these files, and {stray:?} is in no field")
        })
        .collect()
    }

    /// A field that the sample of the files at `paths` must have, and lacks.
    pub(crate) fn missing_among<'a>(&self, paths: impl Iterator<Item = &'a str>) -> Option<&Field> {
        let member = |path| Some(Member { field: self.matching(path)?.1 as u32, file: 0 });
        self.missing(&paths.filter_map(member).collect::<Vec<_>>())
    }

    /// Joins files into samples. `path` gives each of `files` paths, below the dataset.
    pub(crate) fn samples<'a>(
        &self,
        files: usize,
        path: impl Fn(usize) -> &'a str,
    ) -> Result<SampleTable> {
        let table = self.unchecked_samples(files, &path);
        self.check_all_rivals(&table, path)?;
        Ok(table)
    }

    /// [`Fields::check_rivals`] for each sample of `table`.
    pub(crate) fn check_all_rivals<'a>(
        &self,
        table: &SampleTable,
        path: impl Fn(usize) -> &'a str,
    ) -> Result<(), Detail> {
        table.iter().try_for_each(|(key, members)| self.check_rivals(key, members, &path))
    }

    /// Fails if a sample has two files in a field that is no list.
    pub(crate) fn check_rivals<'a>(
        &self,
        key: &str,
        members: &[Member],
        path: impl Fn(usize) -> &'a str,
    ) -> Result<(), Detail> {
        for pair in members.windows(2).filter(|pair| pair[0].field == pair[1].field) {
            let field = self.get(pair[0].field as usize);
            if !field.is_list() {
                let [first, second] = [0, 1].map(|at| path(pair[at].file as usize).to_owned());
                let (key, field) = (key.to_owned(), field.name().to_owned());
                return Err(Detail::TwoMatches { key, field, first, second });
            }
        }
        Ok(())
    }

    /// [`Fields::samples`] without [`Fields::check_rivals`].
    pub(crate) fn unchecked_samples<'a>(
        &self,
        files: usize,
        path: impl Fn(usize) -> &'a str,
    ) -> SampleTable {
        let mut matches: Vec<(&str, Member)> = (0..files)
            .filter_map(|file| {
                let (key, field) = self.matching(path(file))?;
                Some((key, Member { field: field as u32, file: file as u32 }))
            })
            .collect();
        let root = |member: &Member| self.get(member.field as usize).0.root.as_str();
        let key_order = |(a, a_member): &(&str, Member), (b, b_member): &(&str, Member)| {
            let (a_root, b_root) = (root(a_member), root(b_member));
            if a_root == b_root { a.cmp(b) } else { in_root(a_root, a).cmp(&in_root(b_root, b)) }
        };
        let path_of = |member: &Member| path(member.file as usize);
        matches.sort_unstable_by(|a, b| {
            (key_order(a, b).then(a.1.field.cmp(&b.1.field)))
                .then_with(|| natural_order(path_of(&a.1), path_of(&b.1)))
        });

        let mut table = SampleTable::default();
        for sample in matches.chunk_by(|a, b| key_order(a, b) == Ordering::Equal) {
            let key = in_root(root(&sample[0].1), sample[0].0);
            table.push(&key, sample.iter().map(|(_, member)| *member));
        }
        table
    }

    /// A field that the sample with these members must have, and lacks.
    pub(crate) fn missing(&self, members: &[Member]) -> Option<&Field> {
        let root = &self.get(members.first()?.field as usize).0.root;
        let is_present = |number: u32| members.iter().any(|member| member.field == number);
        let mut fields = self.iter().zip(0..);
        let missing =
            fields.find(|(f, n)| !f.is_optional() && f.0.root == *root && !is_present(*n));
        missing.map(|(field, _)| field)
    }
}

/// A file of a sample.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Member {
    pub field: u32,
    pub file: u32,
}

/// Samples and their files, in three flat arrays that forked workers can share.
#[derive(Debug, Default)]
pub(crate) struct SampleTable {
    keys: String,
    members: Vec<Member>,
    /// Where each sample's key and members end.
    ends: Vec<(usize, usize)>,
}

impl SampleTable {
    fn push(&mut self, key: &str, members: impl IntoIterator<Item = Member>) {
        self.keys.push_str(key);
        self.members.extend(members);
        self.ends.push((self.keys.len(), self.members.len()));
    }

    /// The samples that have a file which `is_wanted`.
    pub fn having(&self, is_wanted: impl Fn(usize) -> bool) -> Self {
        let mut kept = Self::default();
        for (key, members) in self.iter() {
            if members.iter().any(|member| is_wanted(member.file as usize)) {
                kept.push(key, members.iter().copied());
            }
        }
        kept
    }

    /// In order, each of `files` files that `is_wanted`, or shares a sample with one that is.
    pub fn widen(&self, files: usize, is_wanted: impl Fn(usize) -> bool) -> Vec<usize> {
        let mut is_taken: Vec<_> = (0..files).map(is_wanted).collect();
        let samples = self.having(|file| is_taken[file]);
        samples.members.iter().for_each(|member| is_taken[member.file as usize] = true);
        (0..files).filter(|&file| is_taken[file]).collect()
    }

    pub fn len(&self) -> usize {
        self.ends.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &[Member])> {
        (0..self.len()).map(|sample| self.get(sample))
    }

    /// A sample's key, and its files by field and then in natural order.
    pub fn get(&self, sample: usize) -> (&str, &[Member]) {
        let start = sample.checked_sub(1).map_or((0, 0), |before| self.ends[before]);
        let end = self.ends[sample];
        (&self.keys[start.0..end.0], &self.members[start.1..end.1])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn samples(fields: &Fields, paths: &[&str]) -> Result<Vec<String>> {
        let table = fields.samples(paths.len(), |file| paths[file])?;
        let describe = |(key, members): (&str, &[Member])| {
            let files: Vec<_> = members.iter().map(|member| paths[member.file as usize]).collect();
            format!("{key}: {}", files.join(" "))
        };
        Ok((0..table.len()).map(|sample| describe(table.get(sample))).collect())
    }

    #[test]
    fn joins_parallel_folders_and_the_most_specific_pattern_wins() {
        let fields =
            Fields::parse(["image=i/{}.png", "mask=i/{}.seg.png", "label=l/{}.txt"]).unwrap();
        let paths = ["l/v1.0/a.txt", "i/v1.0/a.seg.png", "i/v1.0/a.png", "README", "i/2.0.png"];
        assert_eq!(
            samples(&fields, &paths).unwrap(),
            ["2.0: i/2.0.png", "v1.0/a: i/v1.0/a.png i/v1.0/a.seg.png l/v1.0/a.txt"]
        );
    }

    #[test]
    fn an_extension_matches_in_any_case_and_its_own_case_breaks_a_tie() {
        let fields =
            Fields::parse(["image=i/{}.jpg", "c={}.c", "cpp={}.C", "v={}/*.nii.gz"]).unwrap();
        let paths = ["i/a.JPG", "i/b.jpg", "I/c.jpg", "i/éé", "x.C", "x.c", "y/1.NII.gz"];
        assert_eq!(
            samples(&fields, &paths).unwrap(),
            ["a: i/a.JPG", "b: i/b.jpg", "x: x.c x.C", "y: y/1.NII.gz"]
        );
        let message = samples(&fields, &["i/a.JPG", "i/a.jpg"]).unwrap_err().to_string();
        assert!(message.contains("i/a.JPG") && message.contains("i/a.jpg"), "{message}");
        let exact = fields.case_sensitive(true);
        assert_eq!(samples(&exact, &paths).unwrap(), ["b: i/b.jpg", "x: x.c x.C"]);
    }

    #[test]
    fn the_directories_beside_a_path_hold_the_rest_of_its_samples() {
        let patterns =
            ["a/{}.x", "b/{}.y", "{}.z", "a/{}/*.w", "c*/{}.v", "{}_l/m/n.u", "b/p{}*q/r"];
        let mut fields =
            Fields::parse(patterns.map(|text| format!("{}={text}", text.len()))).unwrap();
        fields = Fields::parse(["own={}.t"]).unwrap().declared_in("d", fields.records()).unwrap();
        let mut paths = vec!["d/k.t".to_owned(), "d/e/k.t".to_owned()];
        for key in ["k", "d", "d/k", "d/e/k", "a/k"] {
            paths.extend(patterns.map(|text| text.replace("{}", key).replace('*', "1")));
        }
        let table = fields.unchecked_samples(paths.len(), |file| &paths[file]);
        for (_, members) in (0..table.len()).map(|sample| table.get(sample)) {
            let files: Vec<_> = members.iter().map(|m| paths[m.file as usize].as_str()).collect();
            for file in &files {
                for top in file.match_indices('/').map(|(end, _)| &file[..end]).chain([*file]) {
                    let dirs = fields.dirs_beside(top);
                    let is_found =
                        |path| is_within(path, top) || dirs.iter().any(|dir| is_within(path, dir));
                    assert!(files.iter().copied().all(is_found), "{files:?} from {top}: {dirs:?}");
                }
            }
        }

        let parallel = Fields::parse(["image=images/{}.jpg", "label=labels/{}.txt"]).unwrap();
        assert_eq!(parallel.dirs_beside("images/train"), ["labels/train"]);
        for together in [["image={}.jpg", "label={}.txt"], ["frames={}/*.jpg", "label={}/l.txt"]] {
            assert_eq!(Fields::parse(together).unwrap().dirs_beside("train"), [""; 0]);
        }
    }

    #[test]
    fn alternatives_written_as_in_a_shell_are_refused() {
        let message = Fields::parse(["image={}.{jpg,png}"]).unwrap_err().to_string();
        assert!(message.ends_with("{}.jpg|{}.png"), "{message}");
        Fields::parse(["image={v1}/a,{},b.jpg"]).unwrap();
    }

    #[test]
    fn a_list_is_in_natural_order() {
        let fields = Fields::parse(["frames={}/*.jpg"]).unwrap();
        let paths = ["a/v/f10.jpg", "a/v/f2.jpg", "top.jpg"];
        assert_eq!(samples(&fields, &paths).unwrap(), ["a/v: a/v/f2.jpg a/v/f10.jpg"]);
    }

    #[test]
    fn two_alternatives_in_one_sample_are_both_named() {
        let fields = Fields::parse(["image={}.jpg", "image={}.png"]).unwrap();
        let message = samples(&fields, &["a.jpg", "a.png"]).unwrap_err().to_string();
        assert!(message.ends_with("a.jpg and a.png"), "{message}");
    }

    #[test]
    fn directories_that_declare_the_same_fields_keep_their_samples_apart() {
        let fields = Fields::parse(["image={}.jpg"]).unwrap();
        let train = fields.declared_in("train", Vec::new()).unwrap();
        let both = fields.declared_in("val", train.records()).unwrap();
        assert_eq!(
            samples(&both, &["val/1.jpg", "train/1.jpg"]).unwrap(),
            ["train/1: train/1.jpg", "val/1: val/1.jpg"]
        );
    }
}

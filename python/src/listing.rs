//! A table's files by directory, for `ImageFolder`.

use std::collections::BTreeMap;

use phdfs_common::path::split_name;
use pyo3::{prelude::*, types::PyBytes};

use crate::table::Table;

/// Whether macOS made this file or directory for itself.
#[pyfunction]
pub fn is_macos_file(name: &str) -> bool {
    name.starts_with("._") || [".DS_Store", "__MACOSX"].contains(&name)
}

/// The rows of each directory's files, in order of their names. What macOS made is left out.
#[pyclass(frozen, module = "phdfs._native")]
pub struct Listing {
    table: Py<Table>,
    rows: BTreeMap<String, Vec<u32>>,
}

#[pymethods]
impl Listing {
    /// The directories at and above `top` may have any name.
    #[new]
    fn new(table: Bound<'_, Table>, top: &str) -> PyResult<Self> {
        let join = table.get().loaded(table.py())?;
        let list = || {
            let (mut rows, mut previous) = (BTreeMap::<String, Vec<u32>>::new(), None);
            let mut is_sorted = true;
            for row in 0..join.len() {
                let key = join.full_key(row);
                let (dir, name) = split_name(&key);
                match rows.get_mut(dir) {
                    _ if is_macos_file(name) => {}
                    Some(own) => own.push(row as u32),
                    None => drop(rows.insert(dir.into(), vec![row as u32])),
                }
                is_sorted &= previous.is_none_or(|previous| previous <= key);
                previous = Some(key);
            }
            rows.retain(|dir, _| {
                !dir.get(top.len()..).unwrap_or_default().split('/').any(is_macos_file)
            });
            for own in rows.values_mut() {
                own.shrink_to_fit();
                // A list of keys has an order of its own.
                if !is_sorted {
                    own.sort_by_cached_key(|&row| join.full_key(row as usize));
                }
            }
            rows
        };
        Ok(Self { rows: table.py().detach(list), table: table.unbind() })
    }

    /// Those that hold files, in order.
    fn dirs(&self) -> Vec<&str> {
        self.rows.keys().map(String::as_str).collect()
    }

    /// The rows in `dirs`, as the bytes of an `array("I")`. With `endings`, only those whose keys
    /// have one of them once they are in lower case.
    fn rows(
        &self,
        py: Python<'_>,
        dirs: Vec<String>,
        endings: Option<Vec<String>>,
    ) -> PyResult<Py<PyBytes>> {
        let join = self.table.get().loaded(py)?;
        let is_taken = |&&row: &&u32| {
            endings.as_ref().is_none_or(|endings| {
                let key = join.full_key(row as usize).to_lowercase();
                endings.iter().any(|ending| key.ends_with(ending))
            })
        };
        let rows = || dirs.iter().filter_map(|dir| self.rows.get(dir)).flatten().filter(is_taken);
        let packed = py.detach(|| rows().flat_map(|row| row.to_ne_bytes()).collect::<Vec<_>>());
        Ok(PyBytes::new(py, &packed).unbind())
    }
}

//! How samples look in Python.

use std::{ffi::c_int, sync::Arc};

use phdfs_client::{
    Bytes,
    training::{Item, Row},
};
use pyo3::{
    IntoPyObjectExt,
    exceptions::PyValueError,
    ffi, intern,
    prelude::*,
    types::{PyByteArray, PyBytes, PyDict, PyList, PyMemoryView, PyString},
};
use rmpv::ValueRef;

/// While a row is copied, the one this far ahead is brought into the processor's cache.
pub const ROWS_PREFETCHED: usize = 3;

/// Keeps fetched bytes alive for a `memoryview`.
#[pyclass(frozen, module = "phdfs._native")]
struct Buffer(Bytes);

#[pymethods]
impl Buffer {
    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let bytes = &this.get().0;
        let (start, len) = (bytes.as_ptr().cast_mut().cast(), bytes.len() as isize);
        // SAFETY: Python gives a valid `view`. The call marks it read-only and makes it own a
        // reference to this frozen object, so the bytes neither change nor go while it lives.
        let status = unsafe { ffi::PyBuffer_FillInfo(view, this.as_ptr(), start, len, 1, flags) };
        if status == 0 { Ok(()) } else { Err(PyErr::fetch(this.py())) }
    }
}

/// What a sample's contents become.
pub enum Contents {
    Bytes,
    Views,
    /// The cells of a row.
    Values,
    /// What this function makes of a `bytearray`.
    Arrays(Py<PyAny>),
}

#[derive(Clone)]
pub struct Shape {
    items: Arc<[(Item, Py<PyString>)]>,
    pub contents: Arc<Contents>,
    /// One more item's name, and its value in every sample.
    pub label: Option<Arc<[Py<PyString>; 2]>>,
}

type Object<'py> = Bound<'py, PyAny>;

fn unpacked<'py>(py: Python<'py>, value: &ValueRef) -> PyResult<Object<'py>> {
    match value {
        ValueRef::Nil => Ok(py.None().into_bound(py)),
        ValueRef::Boolean(truth) => truth.into_bound_py_any(py),
        ValueRef::Integer(number) => match number.as_i64() {
            Some(number) => number.into_bound_py_any(py),
            None => number.as_u64().into_bound_py_any(py),
        },
        ValueRef::F32(number) => number.into_bound_py_any(py),
        ValueRef::F64(number) => number.into_bound_py_any(py),
        ValueRef::String(text) => Ok(PyString::from_bytes(py, text.as_bytes())?.into_any()),
        ValueRef::Binary(bytes) | ValueRef::Ext(_, bytes) => Ok(PyBytes::new(py, bytes).into_any()),
        ValueRef::Array(items) => {
            let items = items.iter().map(|item| unpacked(py, item));
            items.collect::<PyResult<Vec<_>>>()?.into_bound_py_any(py)
        }
        ValueRef::Map(members) => {
            let map = PyDict::new(py);
            for (name, member) in members {
                map.set_item(unpacked(py, name)?, unpacked(py, member)?)?;
            }
            Ok(map.into_any())
        }
    }
}

impl Shape {
    pub fn new(py: Python<'_>, items: &[Item], contents: Arc<Contents>) -> Self {
        let named = |item: &Item| (item.clone(), PyString::intern(py, &item.name).unbind());
        Self { items: items.iter().map(named).collect(), contents, label: None }
    }

    pub fn has_lists(&self) -> bool {
        self.items.iter().any(|(item, _)| item.is_list)
    }

    /// A row has only its columns, of which one may be called `key`.
    fn has_key(&self) -> bool {
        !matches!(*self.contents, Contents::Values)
    }

    /// Those of a sample's items.
    pub fn names(&self) -> Vec<&str> {
        let items = self.items.iter().map(|(item, _)| item.name.as_str());
        self.has_key().then_some("key").into_iter().chain(items).collect()
    }

    pub fn contents<'py>(&self, py: Python<'py>, bytes: &Bytes) -> PyResult<Object<'py>> {
        match &*self.contents {
            Contents::Bytes => Ok(PyBytes::new(py, bytes).into_any()),
            Contents::Views => {
                Ok(PyMemoryView::from(Bound::new(py, Buffer(bytes.clone()))?.as_any())?.into_any())
            }
            Contents::Values => {
                let value = rmpv::decode::read_value_ref(&mut &bytes[..]);
                unpacked(
                    py,
                    &value.map_err(|why| PyValueError::new_err(format!("bad cell: {why}")))?,
                )
            }
            Contents::Arrays(make) => make.bind(py).call1((PyByteArray::new(py, bytes),)),
        }
    }

    /// A dict of those items of `row` that are wanted.
    pub fn sample<'py>(
        &self,
        py: Python<'py>,
        row: &Row,
        wanted: impl Iterator<Item = usize>,
    ) -> PyResult<Object<'py>> {
        let sample = PyDict::new(py);
        if self.has_key() {
            sample.set_item(intern!(py, "key"), row.join().full_key(row.index()))?;
        }
        for (item, name) in wanted.map(|item| &self.items[item]) {
            sample.set_item(name, item.is_list.then(|| PyList::empty(py)))?;
        }
        for (item, bytes) in row.contents() {
            let ((item, name), contents) = (&self.items[*item], self.contents(py, bytes)?);
            match item.is_list {
                true => sample.as_any().get_item(name)?.cast::<PyList>()?.append(contents)?,
                false => sample.set_item(name, contents)?,
            }
        }
        if let Some([name, label]) = self.label.as_deref() {
            sample.set_item(name, label)?;
        }
        Ok(sample.into_any())
    }

    pub fn whole_sample<'py>(&self, py: Python<'py>, row: &Row) -> PyResult<Object<'py>> {
        self.sample(py, row, 0..self.items.len())
    }

    /// A list for each item of `rows`, which have no lists and differ at most in their `labels`.
    /// Windows are one array, end to end.
    pub fn columns<'py, 'a>(
        &self,
        py: Python<'py>,
        rows: &[Row],
        labels: impl Iterator<Item = &'a Py<PyString>>,
    ) -> PyResult<Bound<'py, PyDict>> {
        let columns = PyDict::new(py);
        if self.has_key() {
            let keys = rows.iter().map(|row| row.join().full_key(row.index()));
            columns.set_item(intern!(py, "key"), PyList::new(py, keys)?)?;
        }
        if let Contents::Arrays(make) = &*self.contents {
            let windows = || rows.iter().flat_map(Row::contents).map(|(_, bytes)| bytes);
            let joined = PyByteArray::new_with(py, windows().map(Bytes::len).sum(), |mut rest| {
                windows().try_for_each(|bytes| Ok(std::io::Write::write_all(&mut rest, bytes)?))
            })?;
            columns.set_item(&self.items[0].1, make.bind(py).call1((joined,))?)?;
        } else {
            let mut lists: Vec<Vec<Option<Object>>> =
                vec![vec![None; rows.len()]; self.items.len()];
            for (at, row) in rows.iter().enumerate() {
                rows.get(at + ROWS_PREFETCHED).into_iter().for_each(Row::prefetch);
                for (item, bytes) in row.contents() {
                    lists[*item][at] = Some(self.contents(py, bytes)?);
                }
            }
            self.items
                .iter()
                .zip(lists)
                .try_for_each(|((_, name), all)| columns.set_item(name, all))?;
        }
        if let Some([name, _]) = self.label.as_deref() {
            columns.set_item(name, labels.collect::<Vec<_>>())?;
        }
        Ok(columns)
    }
}

//! From what a user names to whole archives: objects at a URL, and the parts of split ones.

use std::{
    io::{self, Read},
    path::PathBuf,
    sync::Arc,
};

use bytes::{Buf, Bytes};
use futures::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use phdfs_common::{local_path::split_url, path::InnerPath};
use tokio::{runtime::Handle, task::spawn_blocking};

use crate::{
    Archive, Result,
    external::{Address, OnOutage, Scheme, Source},
    transfer::{archive::later_parts, put_url::Objects},
    write::FileList,
};

pub(in crate::transfer) fn names(archives: &[Archive]) -> Vec<PathBuf> {
    archives.iter().map(|archive| archive.name.clone()).collect()
}

/// Reads objects from a thread outside the runtime.
struct ObjectReader {
    runtime: Handle,
    parts: BoxStream<'static, Result<Bytes>>,
    unread: Bytes,
}

impl Read for ObjectReader {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        while self.unread.is_empty() {
            match self.runtime.block_on(self.parts.try_next()) {
                Ok(Some(part)) => self.unread = part,
                Ok(None) => return Ok(0),
                // This kind is passed on as it is, and not taken for damage to the archive.
                Err(cause) => return Err(io::Error::new(io::ErrorKind::Unsupported, cause)),
            }
        }
        (&mut self.unread).reader().read(into)
    }
}

/// The archive at a URL, or all those below it. There the parts of a split one are joined.
async fn at_url(settings: Archive, address: Address) -> Result<Vec<Archive>> {
    let source = Source::connect(address.clone(), OnOutage::Wait).await?;
    let found = source.list().await?.objects;
    let names: Vec<_> = found.iter().map(|object| object.path.as_str().to_owned()).collect();
    let files = found.into_iter().map(|object| (InnerPath::default(), object)).collect();
    let (objects, mut archives, mut next) = (Objects::new(Arc::new(source), files), Vec::new(), 0);
    while let Some(name) = names.get(next) {
        let later =
            later_parts(name).zip(&names[next + 1..]).take_while(|(part, name)| part == *name);
        let (files, objects) = (next..next + 1 + later.count(), objects.clone());
        next = files.end;
        let parts = stream::iter(files).then(move |file| objects.clone().open(file));
        let parts = parts.map_ok(|file| file.parts).try_flatten().fuse().boxed();
        let reader = ObjectReader { runtime: Handle::current(), parts, unread: Bytes::new() };
        archives.push(settings.with_stream(address.url_of(name), reader));
    }
    Ok(archives)
}

pub(super) async fn gather(named: Vec<Archive>) -> Result<Vec<Archive>> {
    let mut archives = Vec::new();
    for mut archive in named {
        let url =
            archive.name.to_str().filter(|name| split_url(name).is_some() && !archive.is_stream());
        match url.map(str::parse::<Address>).transpose()? {
            Some(Address { scheme: Scheme::File, path, .. }) => {
                archive.name = format!("/{path}").into()
            }
            Some(address) => {
                archives.extend(at_url(archive, address).await?);
                continue;
            }
            None => {}
        }
        archives.push(archive);
    }
    Ok(spawn_blocking(move || Archive::join_parts(archives)).await?)
}

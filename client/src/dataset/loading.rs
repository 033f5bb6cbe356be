//! Having the pages of a large manifest at hand before they are used.

use futures::FutureExt;
use tokio::sync::oneshot;

use super::{Dataset, Origin};
use crate::{
    Error, Result,
    error::Detail,
    fetch::{Planned, Step},
};

/// Files are looked up this many at a time.
const RUN_FILES: usize = 32;
/// While pages may be missing, runs grow from the first of these to the second. A short one gets
/// the first files soon, and a long one has many pages fetched together.
const WAITING_RUN_FILES: [usize; 2] = [256, 4096];

impl Dataset {
    async fn load_pages(&self, pages: impl IntoIterator<Item = usize>) -> Result<()> {
        match &self.origin {
            Origin::Cluster { routes, .. } if !self.is_loaded() => {
                let pages = self.manifest().unchecked(pages);
                Box::pin(routes.source().load_pages(self.manifest(), pages)).await
            }
            _ => Ok(()),
        }
    }

    /// Whether all of the manifest is at hand.
    #[doc(hidden)]
    pub fn is_loaded(&self) -> bool {
        self.manifest().is_loaded()
    }

    /// Fetches all of the manifest that this machine lacks, so that no method blocks for it later.
    /// Only that of a dataset of millions of files is not fetched whole when it is opened.
    pub async fn load_manifest(&self) -> Result<()> {
        self.load_pages(0..self.manifest().root().pages()).await
    }

    fn pages_of(&self, files: impl Iterator<Item = usize>) -> Vec<usize> {
        self.manifest().unchecked(files.map(|file| self.manifest().root().place_of(file).0))
    }

    /// The part of [`Dataset::load_manifest`] that these samples need, unless they need nothing.
    #[doc(hidden)]
    pub fn load_samples(
        &self,
        samples: impl Iterator<Item = usize>,
    ) -> Option<impl Future<Output = Result<()>> + Send + 'static> {
        let files = samples.flat_map(|sample| self.catalog.members(sample));
        let pages =
            (!self.is_loaded()).then(|| self.pages_of(files.map(|member| member.file as usize)));
        let (pages, own) = (pages.filter(|pages| !pages.is_empty())?, self.clone());
        Some(async move { own.load_pages(pages).await })
    }

    /// The part of it that looking up these paths needs.
    #[doc(hidden)]
    pub async fn load_paths(&self, paths: &[impl AsRef<str>]) -> Result<()> {
        let pages = paths.iter().filter_map(|path| self.manifest().root().page_for(path.as_ref()));
        let pages: Vec<_> = if self.is_loaded() { Vec::new() } else { pages.collect() };
        self.load_pages(pages).await
    }

    /// The plan that reads `files`. It waits for the pages that they need. A file whose page cannot
    /// be had fails.
    pub(super) fn plan_of<I: Iterator<Item = usize> + Send>(
        &self,
        mut files: I,
    ) -> impl Iterator<Item = Planned> + Send + use<I> {
        let (own, mut waiting_run) = (self.clone(), WAITING_RUN_FILES[0]);
        let mut waiting = None::<(Vec<_>, oneshot::Receiver<Error>)>;
        let next_run = move || {
            if let Some((run, mut failure)) = waiting.take() {
                return Some(own.steps_of(run, failure.try_recv().ok()));
            }
            let is_loaded = own.is_loaded();
            let run: Vec<_> =
                files.by_ref().take(if is_loaded { RUN_FILES } else { waiting_run }).collect();
            let pages = if is_loaded { Vec::new() } else { own.pages_of(run.iter().copied()) };
            if pages.is_empty() {
                return (!run.is_empty()).then(|| own.steps_of(run, None));
            }
            let ((fail, failure), loader) = (oneshot::channel(), own.clone());
            (waiting, waiting_run) =
                (Some((run, failure)), WAITING_RUN_FILES[1].min(2 * waiting_run));
            let load =
                async move { _ = loader.load_pages(pages).await.map_err(|error| fail.send(error)) };
            Some(vec![Planned::Wait(load.boxed())])
        };
        std::iter::from_fn(next_run).flatten()
    }

    fn steps_of(&self, run: Vec<usize>, failure: Option<Error>) -> Vec<Planned> {
        let (manifest, mut steps) = (self.manifest(), Vec::with_capacity(run.len()));
        manifest.preload(run.iter().copied(), false);
        for file in run {
            if !manifest.is_loaded() && !manifest.has(file) {
                steps.push(
                    Step::failed(file, failure.clone().unwrap_or(Detail::Cancelled.into())).into(),
                );
                continue;
            }
            steps.extend(self.steps(file).map(Planned::from));
        }
        steps
    }
}

//! Progress bars on stderr, drawn only when that is a terminal.

use std::{
    sync::{
        LazyLock,
        mpsc::{self, RecvTimeoutError},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use indicatif::{HumanCount, MultiProgress, ProgressBar, ProgressStyle};
use phdfs_client::{Progress, Result};

const REDRAW_EVERY: Duration = Duration::from_millis(100);
const WITH_TOTAL: &str =
    "{prefix} [{wide_bar}] {percent}% {msg}, {binary_bytes_per_sec}, {eta} left";
const WITHOUT_TOTAL: &str = "{prefix} {msg}, {binary_bytes}, {binary_bytes_per_sec}";

static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

/// Takes the bars off the screen while `print` runs.
pub fn hidden<T>(print: impl FnOnce() -> T) -> T {
    BARS.suspend(print)
}

/// Runs `job` with a bar for its progress. Gives its result, and how long it took. `verb` is like
/// "Storing".
pub async fn with_bar<T, F: Future<Output = Result<T>>>(
    verb: &'static str,
    job: impl FnOnce(Progress) -> F,
) -> Result<(T, Duration)> {
    let (progress, start) = (Progress::default(), Instant::now());
    let job = job(progress.clone());
    let _bar =
        Bar::polling(verb, move || Counts { files: progress.files(), bytes: progress.bytes() });
    Ok((job.await?, start.elapsed()))
}

/// How far a job has come: each amount done, and in all.
#[derive(Clone, Copy, Default)]
pub struct Counts {
    pub files: (u64, u64),
    pub bytes: (u64, u64),
}

/// A bar that shows until it is dropped. A thread of its own looks at the job and draws, so the
/// job pays nothing for it.
#[must_use]
pub struct Bar(Option<(mpsc::Sender<()>, JoinHandle<()>)>);

impl Bar {
    /// Follows whatever `read` looks at.
    pub fn polling(verb: &'static str, mut read: impl FnMut() -> Counts + Send + 'static) -> Self {
        if BARS.is_hidden() {
            return Self(None);
        }
        let (stop, stopped) = mpsc::channel();
        let drawing = thread::spawn(move || {
            let bar = BARS.add(ProgressBar::no_length().with_prefix(verb));
            while stopped.recv_timeout(REDRAW_EVERY) == Err(RecvTimeoutError::Timeout) {
                draw(&bar, read());
            }
            bar.finish_and_clear();
            BARS.remove(&bar);
        });
        Self(Some((stop, drawing)))
    }
}

fn draw(bar: &ProgressBar, Counts { files, bytes }: Counts) {
    let template = if bytes.0 <= bytes.1 && bytes.1 > 0 { WITH_TOTAL } else { WITHOUT_TOTAL };
    let style = ProgressStyle::with_template(template).expect("the templates are well formed");
    bar.set_style(style.progress_chars("=> "));
    bar.update(|state| {
        state.set_len(bytes.1);
        state.set_pos(bytes.0);
    });
    bar.set_message(match files {
        (done, all) if done < all => format!("{}/{} files", HumanCount(done), HumanCount(all)),
        (done, _) => format!("{} files", HumanCount(done)),
    });
}

impl Drop for Bar {
    fn drop(&mut self) {
        if let Some((stop, drawing)) = self.0.take() {
            drop(stop);
            let _ = drawing.join();
        }
    }
}

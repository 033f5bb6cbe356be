//! `completions`.

use std::time::Duration;

use anyhow::Result;
use clap::Args;
use clap_complete::Shell;
use phdfs_common::path::split_name;

use crate::context::Context;

/// Print a script that makes a shell complete phdfs's commands, options and stored paths
#[derive(Args)]
pub struct Completions {
    #[arg(ignore_case = true)]
    shell: Shell,
}

impl Completions {
    pub async fn run(self, cx: &Context) -> Result<()> {
        // Straight to stdout, a closed pipe would make it panic.
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut (cx.grammar)(), "phdfs", &mut script);
        cx.out.bytes(&script)?;
        cx.out.bytes(stored_paths(self.shell).as_bytes())
    }
}

/// What adds the answers of [`Complete`] to those of the generated script.
fn stored_paths(shell: Shell) -> &'static str {
    match shell {
        Shell::Bash => {
            r#"
_phdfs_with_paths() {
    local typed=${COMP_WORDS[COMP_CWORD]} path
    _phdfs "$@"
    [[ $typed == /* ]] || return 0
    while IFS= read -r path; do
        printf -v path %q "$path"
        COMPREPLY+=("$path")
        [[ $path == */ ]] && compopt -o nospace 2>/dev/null
    done < <(phdfs complete -- "$typed" 2>/dev/null)
    return 0
}
complete -F _phdfs_with_paths -o bashdefault -o default phdfs
"#
        }
        Shell::Zsh => {
            r#"
_phdfs_with_paths() {
    [[ $PREFIX == /* ]] && compadd -S '' -- ${(f)"$(phdfs complete -- $PREFIX 2>/dev/null)"}
    _phdfs "$@"
}
compdef _phdfs_with_paths phdfs
"#
        }
        Shell::Fish => "complete -c phdfs -a '(phdfs complete -- (commandline -ct) 2>/dev/null)'\n",
        _ => "",
    }
}

/// A shell is waiting.
const PATIENCE: Duration = Duration::from_millis(900);
const MAX_CANDIDATES: usize = 1000;

/// Print the stored paths that start with some text
#[derive(Args)]
pub struct Complete {
    typed: String,
}

impl Complete {
    pub async fn run(self, cx: &Context) -> Result<()> {
        let Some((dir, start)) =
            self.typed.rsplit_once('/').filter(|_| self.typed.starts_with('/'))
        else {
            return Ok(());
        };
        let list = async {
            let client = cx.client().await?;
            // A listing starts after a name, so this starts a little before the first that is wanted.
            let before = &start[..start.floor_char_boundary(start.len().saturating_sub(1))];
            let (mut entries, mut found) =
                (client.list(&format!("{dir}/")).await?.after(before), 0);
            while let Some(entry) =
                entries.next().await.transpose()?.filter(|_| found < MAX_CANDIDATES)
            {
                let name =
                    format!("{}{}", split_name(&entry.path).1, if entry.is_dir { "/" } else { "" });
                if name.starts_with(start) && !name.contains(char::is_control) {
                    cx.out.text(format_args!("{dir}/{name}"))?;
                    found += 1;
                } else if !name.starts_with(before) && !dir.is_empty() {
                    break;
                }
            }
            anyhow::Ok(())
        };
        tokio::time::timeout(PATIENCE, list).await.unwrap_or(Ok(()))
    }
}

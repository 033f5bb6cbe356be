//! The mount, under the real tools.

use std::{
    fs::{self, File, Permissions},
    io::{self, BufRead, BufReader, ErrorKind, Read},
    os::unix::{
        fs::{FileExt, MetadataExt, PermissionsExt},
        process::CommandExt,
    },
    path::{Path, PathBuf},
    process::{Command, Stdio},
    time::{Duration, SystemTime},
};

use rustix::process::Signal;

use crate::harness::{
    Background, Dev, assert_same_tree, contents, phdfs, run, wait_until, write_tree,
};

/// `phdfs mount`, in the background.
pub struct Mounted {
    process: Background,
    dir: PathBuf,
}

impl Mounted {
    fn start(mut command: Command, dir: PathBuf) -> Self {
        let mut process = Background::spawn(command.stdout(Stdio::piped()));
        let mut line = String::new();
        BufReader::new(process.0.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
        assert!(line.starts_with("Mounted"), "{command:?} said {line:?}");
        Self { process, dir }
    }

    pub fn at_mnt(dev: &Dev, path: &str) -> Self {
        Self::start(dev.command(&["mount", path, "mnt"]), dev.path("mnt"))
    }
}

impl Drop for Mounted {
    fn drop(&mut self) {
        let _ = Command::new("fusermount3").arg("-uzq").arg(&self.dir).status();
    }
}

fn is_mounted(dir: &Path) -> bool {
    let dir = format!(" {} ", dir.display());
    fs::read_to_string("/proc/self/mounts").unwrap().contains(&dir)
}

fn shell(dir: &Path, script: &str) -> String {
    let mut command = Command::new("bash");
    command.args(["-eo", "pipefail", "-c", script]).current_dir(dir).env("LC_ALL", "C");
    String::from_utf8_lossy(&run(&mut command).ok().stdout).into_owned()
}

/// Names that sort between a directory and its contents, files of awkward sizes, and a directory
/// that takes many replies to list.
fn write_source(root: &Path) {
    let names = ["a/x", "a-b/x", "a.txt", "a0", "a/b/c/d", "a/b!", "a/c", "é 猫\n*", "-", "empty/"];
    write_tree(root, names.map(|name| (name, name)));
    let sizes = [0, 1, 4096, 4097, 300_000, 4 << 20, (9 << 20) + 5];
    write_tree(root, sizes.map(|size| (format!("sizes/{size}"), contents(size as u64, size))));
    write_tree(root, (0..1500).map(|file| (format!("many/{file}"), contents(file, 100))));
    write_tree(root, (0..300).map(|dir| (format!("many/{dir}d/x"), "x")));
    write_tree(root, [("n".repeat(255), "long")]);
    fs::set_permissions(root.join("a0"), Permissions::from_mode(0o750)).unwrap();
    let before_1970 = SystemTime::UNIX_EPOCH - Duration::new(86_400, 123);
    File::open(root.join("a.txt")).unwrap().set_modified(before_1970).unwrap();
}

fn stored_source() -> Dev {
    let dev = Dev::start(1);
    write_source(&dev.path("src"));
    dev.run(&["put", "src", "/ds"]).ok();
    dev
}

#[test]
fn ls_find_diff_tar_and_mmap_see_what_they_see_in_the_source() {
    let dev = stored_source();
    let _mounted = Mounted::at_mnt(&dev, "/ds");
    let large = File::open(dev.path("mnt/sizes/9437189")).unwrap();
    // SAFETY: the mount is read-only, and outlives the map.
    let map = unsafe { memmap2::Mmap::map(&large) }.unwrap();
    let (expected, mut random) = (contents(9_437_189, 9_437_189), fastrand::Rng::with_seed(1));
    for at in (0..20).map(|_| random.usize(..expected.len())) {
        assert_eq!(map[at], expected[at], "at {at}");
    }
    assert!(*map == expected);
    assert_eq!(large.read_at(&mut [0; 8], 9_437_186).unwrap(), 3);
    assert_eq!(large.read_at(&mut [0; 8], 1 << 40).unwrap(), 0);

    for script in [
        "tar -cf - --sort=name --numeric-owner . | sha256sum",
        "find . -type f -printf '%p %s %m %n %T@\\0' -o -printf '%p %y %m %T@\\0' | sort -z",
        // The sizes and link counts of directories differ from one filesystem to the next.
        "ls -lR --time-style=full-iso | awk '/^total/ { next } /^d/ { $2 = $5 = 0 } { $1 = $1 } 1'",
        "ls -a a/b empty; cd a/b/c/../..; ls",
    ] {
        assert_eq!(shell(&dev.path("mnt"), script), shell(&dev.path("src"), script), "{script}");
    }
    shell(&dev.path(""), "diff -r src mnt");
    assert_eq!(shell(&dev.path("mnt"), "find . -printf '%i\\n' | sort | uniq -d"), "");
    assert_eq!(fs::metadata(dev.path("mnt/many")).unwrap().nlink(), 302);
    assert_eq!(fs::metadata(dev.path("mnt/a/none")).unwrap_err().kind(), ErrorKind::NotFound);
}

#[test]
fn a_mount_refuses_every_write_and_keeps_its_version() {
    let dev = Dev::start(1);
    write_tree(&dev.path("src"), [("train/cat/1", "one"), ("train-2/x", "x"), ("val/2", "two")]);
    dev.run(&["put", "src", "/ds"]).ok();
    let _mounted = Mounted::at_mnt(&dev, "/ds/train");
    let (file, new) = (dev.path("mnt/cat/1"), dev.path("mnt/new"));
    let writes: [io::Result<()>; 9] = [
        fs::write(&file, "other"),
        fs::write(&new, "new"),
        File::options().append(true).open(&file).map(drop),
        fs::create_dir(&new),
        fs::remove_file(&file),
        fs::remove_dir(dev.path("mnt/cat")),
        fs::rename(&file, &new),
        fs::set_permissions(&file, Permissions::from_mode(0o600)),
        std::os::unix::fs::symlink("cat", &new),
    ];
    assert_eq!(writes.map(|write| write.unwrap_err().kind()), [ErrorKind::ReadOnlyFilesystem; 9]);

    dev.run(&["rm", "-r", "/ds/train"]).ok();
    assert_same_tree(&dev.path("src/train"), &dev.path("mnt"));

    dev.run(&["mount", "/ds", "mnt"]).fails_with("it is not empty");
    dev.run(&["mount", "/ds", "src/val/2"]).fails_with("Not a directory");
    dev.run(&["mount", "/ds/val/2", "other"]).fails_with("/ds/val/2 is a file");
    dev.run(&["mount", "/none", "other"]).fails_with("/none does not exist");
    assert!(!dev.path("other").exists());
}

#[test]
fn a_listing_goes_on_through_a_restart_of_the_namenode() {
    let dev = stored_source();
    let _mounted = Mounted::at_mnt(&dev, "/ds");
    let mut listing = fs::read_dir(dev.path("mnt/many")).unwrap().map(|e| e.unwrap().file_name());
    let mut names: Vec<_> = listing.by_ref().take(10).collect();
    dev.kill("namenode-1");
    names.extend(listing.by_ref().take(900));
    let config = "cluster/namenode-1/config.toml";
    let mut restart = dev.command(&["namenode", "--config", config]);
    let _namenode = Background::spawn(restart.stderr(Stdio::null()));
    dev.run(&["ls", "/"]).ok();
    names.extend(listing);

    let expected = fs::read_dir(dev.path("src/many")).unwrap().map(|e| e.unwrap().file_name());
    let mut expected: Vec<_> = expected.collect();
    names.sort();
    expected.sort();
    assert_eq!(names, expected);
    assert_same_tree(&dev.path("src"), &dev.path("mnt"));
}

#[test]
fn it_unmounts_on_ctrl_c_even_when_in_use_and_mounts_again_after_a_kill() {
    let dev = Dev::start(1);
    write_tree(&dev.path("src"), [("a/1", "one")]);
    dev.run(&["put", "src", "/ds"]).ok();
    let dir = dev.path("mnt");

    let mut killed = Mounted::at_mnt(&dev, "/ds");
    let _in_use = File::open(dir.join("a/1")).unwrap();
    killed.process.end(Signal::KILL);
    assert!(is_mounted(&dir));
    for signal in [Signal::INT, Signal::TERM, Signal::HUP] {
        // The tests themselves may run under `nohup`.
        let mut command = Command::new("env");
        command.args(["--default-signal=HUP", env!("CARGO_BIN_EXE_phdfs"), "mount", "/ds", "mnt"]);
        command.args(["--config", "cluster/client.toml"]).current_dir(dev.path(""));
        let mut mounted = Mounted::start(command, dir.clone());
        assert_same_tree(&dev.path("src"), &dir);
        let _in_use = File::open(dir.join("a/1")).unwrap();
        assert!(mounted.process.end(signal).success());
        assert!(!is_mounted(&dir));
    }

    let mut replaced = Mounted::at_mnt(&dev, "/ds");
    let _in_use = File::open(dir.join("a/1")).unwrap();
    run(Command::new("fusermount3").arg("-uz").arg(&dir)).ok();
    let mut mounted = Mounted::at_mnt(&dev, "/ds");
    assert!(replaced.process.end(Signal::TERM).success());
    assert_same_tree(&dev.path("src"), &dir);

    run(Command::new("fusermount3").arg("-u").arg(&dir)).ok();
    wait_until("mount ends", || mounted.process.0.try_wait().unwrap().is_some());
    assert!(mounted.process.0.wait().unwrap().success());
}

#[test]
fn a_damaged_file_gives_eio_and_is_named_and_its_neighbour_can_be_read() {
    let dev = Dev::start(1);
    write_tree(&dev.path("src"), [("bad", contents(1, 999)), ("good", contents(2, 999))]);
    dev.run(&["put", "src", "/ds"]).ok();
    let block = dev.path(shell(&dev.path(""), "find cluster -name '*.blk'").trim());
    let bytes = fs::read(&block).unwrap();
    let at = bytes.windows(999).position(|window| window == contents(1, 999)).unwrap();
    let block = File::options().write(true).open(block).unwrap();
    block.write_all_at(&[!bytes[at]], at as u64).unwrap();

    let mut command = dev.command(&["mount", "/ds", "mnt"]);
    command.stderr(Stdio::piped());
    let mut mounted = Mounted::start(command, dev.path("mnt"));
    let error = fs::read(dev.path("mnt/bad")).unwrap_err();
    assert_eq!(error.raw_os_error(), Some(rustix::io::Errno::IO.raw_os_error()));
    assert_eq!(fs::read(dev.path("mnt/good")).unwrap(), contents(2, 999));
    mounted.process.end(Signal::INT);
    let mut log = String::new();
    mounted.process.0.stderr.take().unwrap().read_to_string(&mut log).unwrap();
    assert!(log.contains("cannot read /ds/bad"), "{log}");
}

#[test]
fn a_packed_directory_mounts_with_no_cluster() {
    let dir = tempfile::tempdir().unwrap();
    write_source(&dir.path().join("src"));
    run(phdfs(&["pack", "src", "packed"]).current_dir(&dir)).ok();
    let url = format!("file://{}/packed", dir.path().display());
    let mut command = phdfs(&["mount", &url, "mnt"]);
    command.current_dir(&dir);
    let _mounted = Mounted::start(command, dir.path().join("mnt"));
    shell(dir.path(), "diff -r src mnt");
}

#[test]
fn it_unmounts_after_the_link_that_led_to_its_directory_is_gone() {
    let dir = tempfile::tempdir().unwrap();
    let (link, mnt) = (dir.path().join("link"), dir.path().join("mnt"));
    write_tree(dir.path(), [("src/a", "one"), ("mnt/", "")]);
    run(phdfs(&["pack", "src", "packed"]).current_dir(&dir)).ok();
    std::os::unix::fs::symlink(&mnt, &link).unwrap();
    let mut command = phdfs(&["mount", "file://packed", "link"]);
    command.current_dir(&dir);
    let mut mounted = Mounted::start(command, mnt.clone());
    fs::remove_file(link).unwrap();
    assert!(is_mounted(&mnt));
    assert!(mounted.process.end(Signal::TERM).success());
    assert!(!is_mounted(&mnt));
}

#[test]
fn a_slot_of_an_outside_source_mounts_at_its_target() {
    let dev = Dev::start(1);
    write_tree(&dev.path("src"), [("a/1", contents(1, 10)), ("b", contents(2, 300_000))]);
    let (source, target) = (format!("file://{}", dev.path("src").display()), dev.path("mnt"));
    dev.run(&["accelerator", "create", "fast", "--capacity", "1GiB"]).ok();
    let room = ["--accelerator", "fast", "--capacity", "10MiB", "--wait"];
    let create =
        ["dataset", "create", "/ds", "--source", &source, "--mount", target.to_str().unwrap()];
    dev.run(&[&create[..], &room].concat()).ok();
    let _mounted = Mounted::start(dev.command(&["mount", "--slot", "ds"]), target.clone());
    assert_same_tree(&dev.path("src"), &target);

    dev.run(&["mkdir", "/other"]).ok();
    dev.run(&[&["slot", "create", "plain", "/other"][..], &room].concat()).ok();
    dev.run(&["mount", "--slot", "plain"]).fails_with("has no mount target");
    dev.run(&["mount", "--slot", "none"]).fails_with("none");
}

#[test]
fn another_account_reads_a_mount_only_if_that_was_asked_for() {
    let dev = Dev::start(1);
    write_tree(&dev.path("src"), [("file", "secret")]);
    dev.run(&["put", "src", "/ds"]).ok();
    fs::set_permissions(dev.path(""), Permissions::from_mode(0o755)).unwrap();
    for (dir, options) in [("own", &[][..]), ("shared", &["--allow-other"])] {
        let command = dev.command(&[&["mount", "/ds", dir], options].concat());
        let mounted = Mounted::start(command, dev.path(dir));
        // The kernel then has the file in its cache, and need not ask the mount.
        assert_eq!(fs::read(mounted.dir.join("file")).unwrap(), b"secret");
        let other = run(Command::new("cat").arg(mounted.dir.join("file")).uid(65_534).gid(65_534));
        match options {
            [] => assert!(other.stderr.contains("Permission denied") && other.stdout.is_empty()),
            _ => assert_eq!(other.ok().text(), "secret"),
        }
    }
}

//! Lets binaries find a shared RocksDB that `ROCKSDB_LIB_DIR` names. Link arguments do not pass
//! from a library to its users, so every package that links the namenode uses this script.

use std::env;

fn main() {
    println!("cargo::rerun-if-env-changed=ROCKSDB_LIB_DIR");
    println!("cargo::rerun-if-env-changed=ROCKSDB_STATIC");
    if let (Ok(dir), None) = (env::var("ROCKSDB_LIB_DIR"), env::var_os("ROCKSDB_STATIC")) {
        println!("cargo::rustc-link-arg=-Wl,-rpath,{dir}");
        if env!("CARGO_PKG_NAME") == "phdfs" {
            println!(
                "cargo::warning=this binary loads RocksDB from {dir}, so it will not start on \
                 another machine, or for a user who cannot read that directory. `scripts/release` \
                 builds one that runs for anyone"
            );
        }
    }
}

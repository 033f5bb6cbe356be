//! Lets binaries find a shared RocksDB that `ROCKSDB_LIB_DIR` names. Link arguments do not pass
//! from a library to its users, so every package that links the namenode uses this script.

fn main() {
    println!("cargo::rerun-if-env-changed=ROCKSDB_LIB_DIR");
    println!("cargo::rerun-if-env-changed=ROCKSDB_STATIC");
    if let (Ok(dir), None) = (std::env::var("ROCKSDB_LIB_DIR"), std::env::var_os("ROCKSDB_STATIC"))
    {
        println!("cargo::rustc-link-arg=-Wl,-rpath,{dir}");
    }
}

//! What is measured: phdfs, its peers, and the limits that the transport and the disk set.

pub mod disk;
pub mod hdfs;
pub mod http;
pub mod phdfs;
pub mod s3;
pub mod s3_client;
pub mod seaweedfs;
pub mod tls;

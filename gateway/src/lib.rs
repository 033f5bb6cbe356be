//! Other ways into a phdfs cluster, built on the client's public API.

# Sourced after setup.sh: installs the S3 and HDFS servers that tests and benchmarks start.

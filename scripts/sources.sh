# Sourced after setup.sh: installs the S3 and HDFS servers that tests and benchmarks start.
# `scripts/s3` and `scripts/hdfs` run them.

hadoop_version=3.5.0

need_hadoop() {
  local prefix=$tools/hdfs-$hadoop_version artifact
  [ ! -e "$prefix/.installed" ] || return 0
  command -v javac >/dev/null || need_packages default-jdk-headless
  command -v mvn >/dev/null || need_packages maven
  echo "Installing Hadoop $hadoop_version from Maven Central" >&2
  # The servers insist on these, which Maven's jars lack.
  mkdir -p "$prefix"/conf/webapps/{hdfs,datanode,static}
  echo '<configuration/>' >"$prefix/conf/core-site.xml"
  printf 'log4j.%s\n' rootLogger=WARN,err appender.err=org.apache.log4j.ConsoleAppender \
    appender.err.{target=System.err,layout=org.apache.log4j.SimpleLayout} >"$prefix/conf/log4j.properties"
  {
    echo '<project><modelVersion>4.0.0</modelVersion><groupId>phdfs</groupId>'
    echo '<artifactId>hdfs</artifactId><version>0</version><dependencies>'
    for artifact in hadoop-common hadoop-hdfs hadoop-hdfs-client; do
      echo "<dependency><groupId>org.apache.hadoop</groupId><artifactId>$artifact</artifactId>"
      echo "<version>$hadoop_version</version></dependency>"
    done
    echo '</dependencies></project>'
  } >"$prefix/pom.xml"
  mvn -q -B -f "$prefix/pom.xml" dependency:copy-dependencies -DoutputDirectory=lib >&2 &&
    touch "$prefix/.installed"
}

need_packages curl
need_conda minio minio-server=2025.01.20.14.49.07
need_hadoop

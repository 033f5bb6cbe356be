import os
import random
import subprocess

import pytest
from pyspark.sql import SparkSession, functions


@pytest.fixture(scope="module")
def spark(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPARK_LOCAL_IP", "127.0.0.1")
        patch.setenv("SPARK_LOCAL_HOSTNAME", "localhost")
        patch.setenv("LC_ALL", "C.UTF-8")
        patch.delenv("CLASSPATH")  # Spark brings its own Hadoop
        settings = {
            "spark.driver.bindAddress": "127.0.0.1",
            "spark.driver.host": "127.0.0.1",
            "spark.driver.extraJavaOptions": "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC",
            "spark.ui.enabled": "false",
            "spark.sql.shuffle.partitions": "2",
            "spark.sql.warehouse.dir": str(tmp_path_factory.mktemp("warehouse")),
        }
        session = SparkSession.builder.master("local[2]").config(map=settings).getOrCreate()
    yield session
    session.stop()


def test_binary_file_reads_a_folder_of_images(spark, gateway, tmp_path):
    noise = random.Random(0)
    images = {
        f"{['cat', 'hot dog'][number % 2]}/{number}.ppm": b"P6 16 16 255\n" + noise.randbytes(768)
        for number in range(200)
    }
    for name, image in (images | {"cat/notes.txt": b"not an image"}).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(image)
    subprocess.run(["phdfs", "put", tmp_path, "/images"], check=True)

    reader = spark.read.format("binaryFile")
    rows = reader.load(f"{gateway}/images", recursiveFileLookup=True, pathGlobFilter="*.ppm")
    found = [(os.path.relpath(r.path, f"{gateway}/images"), r.content) for r in rows.collect()]
    assert sorted(found) == sorted(images.items())


def test_parquet_is_written_overwritten_and_read_back(spark, gateway):
    def table(rows):
        digest = functions.sha2(functions.col("id").cast("string"), 256).alias("digest")
        label = (functions.col("id") % 3).cast("int").alias("label")
        return spark.range(rows, numPartitions=2).select("id", digest, label)

    url = f"{gateway}/tables/digests"
    table(10).write.parquet(url)
    # Each file is over a megabyte, and has several row groups to seek among.
    table(150_000).write.option("parquet.block.size", 1 << 20).parquet(
        url, mode="overwrite", partitionBy="label"
    )
    back = spark.read.parquet(url)
    assert back.count() == 150_000
    assert back.exceptAll(table(150_000)).isEmpty()

    listing = subprocess.check_output(["phdfs", "ls", "-R", "/tables/digests"], text=True)
    assert "_SUCCESS" in listing
    assert "_temporary" not in listing

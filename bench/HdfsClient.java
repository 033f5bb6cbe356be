// The client of src/contestants/hdfs.rs. Arguments: URL [KEY=VALUE]...
//
// Each line of input has, between tabs: an action, a directory in HDFS, the workload's local
// directory, how many of its files to take, and a seed. The answer is the median microseconds that
// a file took. Any wrong, missing or repeated file ends the process.

import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.net.URI;
import java.nio.file.Files;
import java.nio.file.Paths;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Collections;
import java.util.List;
import java.util.Random;
import java.util.concurrent.Callable;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.Future;
import java.util.concurrent.atomic.AtomicInteger;
import java.util.concurrent.atomic.AtomicIntegerArray;
import java.util.zip.CRC32C;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.fs.FileSystem;
import org.apache.hadoop.fs.Path;
import org.apache.hadoop.io.BytesWritable;
import org.apache.hadoop.io.IntWritable;
import org.apache.hadoop.io.SequenceFile;

public class HdfsClient {
  static final int THREADS = 16;
  // Storing is not timed, and mostly waits.
  static final int STORING_THREADS = 64;
  static final ExecutorService pool = Executors.newCachedThreadPool();
  static final Configuration conf = new Configuration();
  static FileSystem hdfs;

  record Sample(int number, String path, int size, long crc) {}

  interface Work {
    void run(int thread) throws Exception;
  }

  final String dir;
  final String local;
  final List<Sample> samples = new ArrayList<>();
  final List<Sample> shuffled;
  final AtomicInteger next = new AtomicInteger();
  final AtomicIntegerArray deliveries;
  final long[] nanos;
  final int largest;

  HdfsClient(String dir, String local, int files, long seed) throws Exception {
    this.dir = dir;
    this.local = local;
    for (String line : Files.readAllLines(Paths.get(local, "files.tsv")).subList(0, files)) {
      String[] fields = line.split("\t");
      int size = Integer.parseInt(fields[1]);
      samples.add(new Sample(samples.size(), fields[0], size, Long.parseLong(fields[2])));
    }
    shuffled = new ArrayList<>(samples);
    Collections.shuffle(shuffled, new Random(seed));
    deliveries = new AtomicIntegerArray(files);
    nanos = new long[files];
    largest = samples.stream().mapToInt(Sample::size).max().orElse(0);
  }

  public static void main(String[] args) {
    try {
      conf.set("fs.defaultFS", args[0]);
      conf.set("dfs.replication", "1");
      conf.set("dfs.client.socketcache.capacity", String.valueOf(2 * THREADS));
      for (String setting : Arrays.copyOfRange(args, 1, args.length)) {
        conf.set(setting.split("=")[0], setting.split("=")[1]);
      }
      hdfs = FileSystem.get(URI.create(args[0]), conf);
      BufferedReader input = new BufferedReader(new InputStreamReader(System.in));
      HdfsClient turn = null;
      for (String line; (line = input.readLine()) != null; ) {
        String[] words = line.split("\t");
        if (words[0].equals("prepare")) {
          turn = new HdfsClient(words[1], words[2], Integer.parseInt(words[3]), Long.parseLong(words[4]));
          System.gc();
          System.out.println(0);
        } else {
          System.out.println(turn.perform(words[0]));
        }
      }
    } catch (Exception failure) {
      failure.printStackTrace();
    }
    System.exit(1);
  }

  double perform(String action) throws Exception {
    switch (action) {
      case "store" -> onThreads(STORING_THREADS, this::store);
      case "read" -> onThreads(THREADS, this::read);
      case "read-one-by-one" -> onThreads(1, this::read);
      case "pack" -> onThreads(THREADS, this::pack);
      case "read-packed" -> onThreads(THREADS, this::readPacked);
      default -> throw new IllegalArgumentException(action);
    }
    for (Sample sample : samples) {
      if (deliveries.get(sample.number) != 1) {
        throw new IllegalStateException(sample.path + " did not arrive exactly once");
      }
    }
    Arrays.sort(nanos);
    return nanos[nanos.length / 2] / 1e3;
  }

  static void onThreads(int threads, Work work) throws Exception {
    List<Callable<Void>> tasks = new ArrayList<>();
    for (int thread = 0; thread < threads; thread++) {
      int own = thread;
      tasks.add(() -> {
        work.run(own);
        return null;
      });
    }
    for (Future<Void> task : pool.invokeAll(tasks)) {
      task.get();
    }
  }

  void check(Sample sample, byte[] bytes, int size) {
    CRC32C crc = new CRC32C();
    crc.update(bytes, 0, size);
    if (size != sample.size || crc.getValue() != sample.crc) {
      throw new IllegalStateException(sample.path + " arrived with the wrong bytes");
    }
    deliveries.incrementAndGet(sample.number);
  }

  byte[] original(Sample sample) throws Exception {
    byte[] bytes = Files.readAllBytes(Paths.get(local, "tree", sample.path));
    check(sample, bytes, bytes.length);
    return bytes;
  }

  void store(int thread) throws Exception {
    for (int at; (at = next.getAndIncrement()) < samples.size(); ) {
      try (var output = hdfs.create(new Path(dir + "/" + samples.get(at).path))) {
        output.write(original(samples.get(at)));
      }
    }
  }

  void read(int thread) throws Exception {
    byte[] bytes = new byte[largest];
    for (int at; (at = next.getAndIncrement()) < samples.size(); ) {
      Sample sample = shuffled.get(at);
      Path path = new Path(dir + "/" + sample.path);
      long start = System.nanoTime();
      try (var input = hdfs.open(path)) {
        input.readFully(bytes, 0, sample.size);
      }
      nanos[at] = System.nanoTime() - start;
      check(sample, bytes, sample.size);
    }
  }

  void pack(int thread) throws Exception {
    try (var writer = SequenceFile.createWriter(
        conf,
        SequenceFile.Writer.file(new Path(dir + "/" + thread)),
        SequenceFile.Writer.keyClass(IntWritable.class),
        SequenceFile.Writer.valueClass(BytesWritable.class),
        SequenceFile.Writer.compression(SequenceFile.CompressionType.NONE))) {
      for (int at = thread; at < samples.size(); at += THREADS) {
        writer.append(new IntWritable(at), new BytesWritable(original(samples.get(at))));
      }
    }
  }

  void readPacked(int thread) throws Exception {
    IntWritable key = new IntWritable();
    BytesWritable value = new BytesWritable();
    try (var reader = new SequenceFile.Reader(conf, SequenceFile.Reader.file(new Path(dir + "/" + thread)))) {
      while (reader.next(key, value)) {
        check(samples.get(key.get()), value.getBytes(), value.getLength());
      }
    }
  }
}
